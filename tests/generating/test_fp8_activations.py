"""`fast_generate` beside `fp8_activations`."""

import torch

import moe_layer
from tests.formats.cases import fewest_for_fp8
from tests.generating import calling
from tests.generating.calling import assert_like_stock, generate, prompts, watch
from tests.hf import tiny

pytestmark = calling.never_falls_back


def swapped(device, **options):
    moe_layer.swap(model := calling.stock_model(device, num_hidden_layers=1), format="mxfp4", **options)
    return model


def test_a_long_prompt_is_rounded(device, monkeypatch):
    seen, inputs = watch(monkeypatch), prompts(device, 1, fewest_for_fp8(tiny.TOP_K, tiny.EXPERTS))
    ours = swapped(device, fast_generate=True, fp8_activations=True)
    got = assert_like_stock(ours, swapped(device, fp8_activations=True), inputs)
    assert seen.replays == calling.NEW - 1
    assert not torch.equal(got.logits[0], generate(swapped(device, fast_generate=True), inputs).logits[0])


def test_a_graph_does_not_outlive_the_setting(device, monkeypatch):
    seen, inputs = watch(monkeypatch), prompts(device, 1, 3)
    model = swapped(device, fast_generate=True, batch_invariant=True, fp8_activations=True)
    rounded = generate(model, inputs, max_new_tokens=3)
    model.model.layers[0].mlp.experts.fp8_activations = False
    unrounded = generate(model, inputs, rounded.sequences, max_new_tokens=3)
    assert seen.captures == 2 and not torch.equal(rounded.logits[-1], unrounded.logits[-1])
