"""Cached experts in the graphs of `fast_generate`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_layer
from moe_layer.hf.generating.marks import Marker
from moe_layer.hf.running.cached_module import keep_on_host
from tests.generating import calling
from tests.generating.calling import NEW, assert_like_stock, assert_same, generate, prompts, stock_model, watch

pytestmark = calling.never_falls_back


def cached_model(device, kind="plain"):
    model = stock_model(device, kind)
    for layer in model.model.layers:
        keep_on_host(layer.mlp.experts, 4, torch.device(device))
    moe_layer.swap(model, fast_generate=device == "cuda")
    return model


@pytest.mark.parametrize("batch", [1, 5], ids=["fits", "more experts than slots"])
@pytest.mark.parametrize("kind", calling.KINDS)
def test_the_logits_are_stocks_whatever_the_cache_holds(kind, batch, device, monkeypatch):
    seen, model, inputs = watch(monkeypatch), cached_model(device, kind), prompts(device, batch)
    first = assert_like_stock(model, stock_model(device, kind), inputs, max_new_tokens=16)
    generate(model, prompts(device, batch, seed=2))
    assert_same(generate(model, inputs, max_new_tokens=16), first)
    assert (seen.captures, seen.replays) == ((1, 30 + NEW - 1) if device == "cuda" else (0, 0))
    stats = moe_layer.cache_stats(model)
    assert stats.hits and stats.misses and stats.slots == 8


def test_new_weights_reach_the_graphs(device):
    model, stock, inputs = cached_model(device), stock_model(device), prompts(device)
    before = generate(model, inputs)
    for change in (lambda m: setattr(m, "down_proj", torch.nn.Parameter(-m.down_proj)), lambda m: m.down_proj.mul_(2)):
        with torch.no_grad():
            for layer in (*model.model.layers, *stock.model.layers):
                change(layer.mlp.experts)
        for _ in range(2):
            after = assert_like_stock(model, stock, inputs, before.sequences)
            assert_same(after, generate(copy.deepcopy(model), inputs, before.sequences))


def test_a_graph_is_dropped_when_its_slots_are_about_to_move():
    experts = cached_model("cpu").model.layers[0].mlp.experts
    before = Marker().modules([experts])
    assert Marker().modules([experts]) == before
    experts.down_proj.data.neg_()
    assert Marker().modules([experts]) != before


def test_two_threads(device):
    model = cached_model(device)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda seed: generate(model, prompts(device, 1, seed=seed), max_new_tokens=20), (1, 2)))
    for seed, result in enumerate(results, 1):
        assert_same(result, generate(model, prompts(device, 1, seed=seed), max_new_tokens=20))


def test_a_hook_on_the_activation_is_refused():
    model = cached_model("cpu")
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: None)
    with pytest.raises(moe_layer.MoEError, match=r"expert_cache.*activation"):
        model(**prompts("cpu"))


def test_a_lora_on_the_experts_is_applied_and_merged(device):
    peft, inputs, models = pytest.importorskip("peft"), prompts(device), []
    targets = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    for model in (cached_model(device), stock_model(device)):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets)).eval())
    assert_like_stock(*models, inputs)
    assert_like_stock(*(model.merge_and_unload() for model in models), inputs)
