import copy
import math
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

from moe_layer import MoEError, MoELayer, RouterConfig, load_layer, quantize, save_layer
from tests import oracle
from tests.builders import (
    FULL,
    HIDDEN,
    TOKEN_COUNTS,
    constant_layer,
    make_config,
    make_layer,
    make_routing,
    misaligned,
    poison,
    randn,
    strided,
)
from tests.kernels.forcing import each_decoder
from tests.oracle import assert_tokens_close

LAYERS = {
    "plain": {},
    "full": FULL,
    "llama4": {
        "router": RouterConfig(top_k=1, score="sigmoid", score_after_top_k=True, renormalize=False),
        "shared_intermediate_size": 64,
        "weight_inputs": True,
    },
    "ragged": {"hidden_size": 72, "intermediate_size": 40, "shared_intermediate_size": 24},
}


@each_decoder()
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.bfloat16) for kind in LAYERS), ("full", torch.float16)], ids=str
)
def test_the_layer_is_its_router_then_the_oracle(device, kind, dtype):
    layer = make_layer(device, dtype, **LAYERS[kind])
    for tokens in TOKEN_COUNTS:
        x = randn(tokens, layer.config.hidden_size, device=device, dtype=dtype, seed=tokens)
        before = x.clone()
        poison(device)
        y = layer(x)
        assert y.dtype == dtype
        assert torch.equal(x, before)
        assert_tokens_close(y, oracle.layer(layer, x, *layer.router(x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes_on_the_cpu(dtype):
    layer, x = make_layer("cpu", dtype, **FULL), randn(33, HIDDEN, device="cpu", dtype=dtype)
    assert layer(x).dtype == dtype
    assert_tokens_close(layer(x), oracle.layer(layer, x, *layer.router(x)))


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_any_leading_dimensions(device, shape):
    layer, x = make_layer(device, **FULL), randn(*shape, HIDDEN, device=device)
    flat = x.reshape(-1, HIDDEN)
    ids, weights = layer.router(x)
    assert ids.shape == weights.shape == (len(flat), 4)
    assert torch.equal(layer(x), layer(flat).view(x.shape))
    assert torch.equal(layer.experts(x, ids, weights), layer.experts(flat, ids, weights).view(x.shape))
    assert torch.equal(layer.shared(x), layer.shared(flat).view(x.shape))


@each_decoder(4, 40, 700)
def test_strided_and_misaligned_tokens_give_the_same_bits(device, tokens):
    layer, x = make_layer(device, **FULL), randn(tokens, HIDDEN, device=device)
    assert torch.equal(layer(strided(x, 1e9)), layer(x))
    assert torch.equal(layer(misaligned(x)), layer(x))
    assert torch.equal(layer(x[:1].expand_as(x)), layer(x[:1].repeat(tokens, 1)))


@pytest.mark.parametrize("kind", ["plain", "full"])
@each_decoder(4, 40, 700)
def test_a_nan_token_gives_nan_and_spares_the_others(device, kind, tokens):
    layer, x = make_layer(device, **LAYERS[kind]), randn(tokens, HIDDEN, device=device)
    expected = layer(x)
    x[0, 5], x[1] = math.nan, math.inf
    y = layer(x)
    assert y[:2].isnan().all()
    assert_tokens_close(y[2:], expected[2:])


@each_decoder(1, 40, 700)
def test_the_scale_spares_the_shared_expert(device, tokens):
    layer = constant_layer(device, torch.bfloat16, [1, 1], shared=10, scale=2.5)
    x = torch.ones(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    assert (layer(x) == 12.5).all()
    assert (layer.experts(x, *layer.router(x)) + layer.shared(x) == 12.5).all()


@each_decoder(1, 40, 700)
def test_weighted_outputs_may_exceed_the_range_of_fp16(device, tokens):
    layer = constant_layer(device, torch.float16, [40_000, -32_000], scale=4)
    x = torch.ones(tokens, HIDDEN, device=device, dtype=torch.float16)
    assert (layer(x) == 16_000).all()
    assert (layer.experts(x, *layer.router(x)) == 16_000).all()


# The logits and the selection bias; then the ids and weights that the rule of FULL takes from them.
HARD_CHOICES = {
    "ties": (0, 0, [0, 1, 2, 3], [0.625] * 4),
    "negative keys": (0, [-6, -6.1, -6.2, -6.3] * 2 + [-7] * 8, [0, 4, 1, 5], [0.625] * 4),
    "a close bias": (0, [7 + 0.005 * expert for expert in range(16)], [15, 14, 13, 12], [0.625] * 4),
    "tiny scores": (-20, 0, [0, 1, 2, 3], [0.625] * 4),
    "scores of zero": (-200, 0, [0, 1, 2, 3], [0] * 4),
    "minus infinity": (-math.inf, 0, [0, 1, 2, 3], [0] * 4),
    "infinity": ([0] * 5 + [math.inf] + [0] * 10, 0, [5, 0, 1, 2], [1, 0.5, 0.5, 0.5]),
}


@each_decoder(1, 3)
@pytest.mark.parametrize("case", HARD_CHOICES)
def test_hard_choices_within_the_whole_layer(device, case, tokens):
    layer = make_layer(device, **FULL | {"router": replace(FULL["router"], bias=True)})
    logits, bias, ids, weights = (torch.tensor(values, device=device) for values in HARD_CHOICES[case])
    layer.router.weight.zero_()
    layer.router.bias.copy_(logits)
    layer.router.selection_bias.copy_(bias)
    x = randn(tokens, HIDDEN, device=device)
    poison(device)
    assert_tokens_close(layer(x), oracle.layer(layer, x, ids.expand(tokens, 4), weights.expand(tokens, 4)))


def test_the_selection_bias_keeps_its_precision(device):
    config = make_config(num_experts=4, router=RouterConfig(top_k=2, score="sigmoid", selection_bias=True))
    layer = MoELayer(config)
    layer.router.selection_bias.copy_(torch.tensor([7, 7.005, 7.01, 7.015]))
    reloaded = MoELayer(config, device=device, dtype=torch.bfloat16)
    reloaded.load_state_dict(nn.Sequential(layer).half().to(device, torch.bfloat16)[0].state_dict())
    for module in (layer, reloaded):
        assert module.router.selection_bias.dtype == torch.float32
        assert module.router(torch.zeros(1, HIDDEN, device=device, dtype=torch.bfloat16))[0].tolist() == [[3, 2]]


def test_an_assigned_selection_bias_becomes_fp32():
    layer = make_layer("cpu", **FULL)
    state = {name: tensor.bfloat16() for name, tensor in layer.state_dict().items()}
    layer.load_state_dict(state, assign=True)
    assert layer.router.selection_bias.dtype == torch.float32
    assert state["router.selection_bias"].dtype == torch.bfloat16


def test_names_and_shapes_of_the_weights():
    router = RouterConfig(top_k=2, bias=True, selection_bias=True)
    layer = MoELayer(make_config(**FULL | {"router": router, "shared_intermediate_size": 24}), device="meta")
    assert {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "router.weight": (16, 128),
        "router.bias": (16,),
        "router.selection_bias": (16,),
        "experts.gate_up_proj": (16, 128, 128),
        "experts.down_proj": (16, 128, 64),
        "experts.gate_up_proj_bias": (16, 128),
        "experts.down_proj_bias": (16, 128),
        "shared.gate_up_proj": (48, 128),
        "shared.down_proj": (128, 24),
        "shared.gate": (1, 128),
    }
    assert all(tensor.is_meta for tensor in layer.state_dict().values())
    assert layer(torch.empty(2, 3, HIDDEN, device="meta")).shape == (2, 3, HIDDEN)
    assert list(MoELayer(make_config()).state_dict()) == ["router.weight", "experts.gate_up_proj", "experts.down_proj"]


def test_a_new_layer_is_frozen_and_gives_outputs_of_ordinary_size():
    torch.manual_seed(0)
    layer = MoELayer(make_config(**FULL))
    y = layer(torch.randn(64, HIDDEN))
    assert not y.requires_grad
    assert 0.01 < y.std() < 10
    assert layer.router(torch.randn(64, HIDDEN))[0].unique().numel() == 16


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"dtype": "bfloat16"}, {"batch_invariant": "yes"}])
def test_bad_options_are_named(options):
    with pytest.raises(MoEError, match=next(iter(options))):
        MoELayer(make_config(), **options)


@each_decoder(3, 700)
def test_weights_are_read_on_every_call(device, tokens):
    layer, x = make_layer(device, **FULL), randn(tokens, HIDDEN, device=device)
    first = layer(x)
    for parameter in layer.parameters():
        parameter.data.copy_(parameter.flip(0))  # the same address and version
    assert_tokens_close(layer(x), oracle.layer(layer, x, *layer.router(x)))
    for parameter in layer.parameters():
        parameter.data = parameter.flip(0)
    assert torch.equal(layer(x), first)


def test_copies_compute_the_same(device):
    layer, x = make_layer(device, **FULL), randn(5, HIDDEN, device=device)
    expected = layer(x)
    assert torch.equal(copy.deepcopy(layer)(x), expected)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)


def test_hooks_on_the_parts_run_and_take_effect(device):
    layer, x = make_layer(device, **FULL), randn(5, HIDDEN, device=device)
    ids, weights = layer.router(x)
    with layer.router.register_forward_hook(lambda module, args, output: (output[0] ^ 1, output[1])):
        assert_tokens_close(layer(x), oracle.layer(layer, x, ids ^ 1, weights))
    with layer.experts.register_forward_pre_hook(lambda module, args: (args[0], args[1], 0 * args[2])):
        assert torch.equal(layer(x), layer.shared(x))
    with layer.shared.register_forward_hook(lambda module, args, output: 0 * output):
        assert torch.equal(layer(x), layer.experts(x, ids, weights))
    called = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: called.append(module)):
        layer(x)
    assert called == [layer.router, layer.experts, layer.shared, layer]


def test_a_replaced_part_is_called():
    layer, x = make_layer("cpu", **FULL), randn(5, HIDDEN, device="cpu")
    routed = layer.experts(x, *layer.router(x))
    layer.shared.forward = torch.zeros_like
    assert torch.equal(layer(x), routed)
    layer.shared = nn.Identity()
    assert torch.equal(layer(x), routed + x)


REPLACEMENTS = {
    "another rule": ("router", {"router": RouterConfig(top_k=2, score="sigmoid", scale=3)}),
    "more experts to choose from": ("router", {"num_experts": 32}),
    "another activation": ("experts", {"activation": "geglu"}),
    "weighted inputs": ("experts", {"weight_inputs": True}),
    "another shared activation": ("shared", {"activation": "geglu"}),
    "another shared expert": ("shared", {"shared_intermediate_size": 64, "shared_gate": False}),
}


@pytest.mark.parametrize("case", REPLACEMENTS)
def test_a_part_from_another_layer_keeps_its_own_config(device, case, tmp_path):
    (name, fields), layer, x = REPLACEMENTS[case], make_layer(device, **FULL), randn(5, HIDDEN, device=device)
    before = layer(x)
    setattr(layer, name, getattr(make_layer(device, **FULL | fields), name))
    expected = layer.experts(x, *layer.router(x)) + layer.shared(x)
    assert_tokens_close(layer(x), expected)
    assert oracle.token_errors(before, expected).median() > 0.02
    assert oracle.token_errors(quantize(layer, "fp8_block")(x), expected).median() < 0.1
    if case in ("another rule", "weighted inputs", "another shared expert"):
        save_layer(layer, tmp_path / "layer")
        assert torch.equal(load_layer(tmp_path / "layer", device=device)(x), layer(x))
    else:
        with pytest.raises(MoEError, match="cannot describe"):
            save_layer(layer, tmp_path / "layer")


def test_a_new_config_reaches_every_part(device):
    layer, x, rule = make_layer(device), randn(5, HIDDEN, device=device), RouterConfig(top_k=2)
    layer(x)
    layer.config = make_config(router=rule)
    assert layer.config.router == rule and layer.router(x)[0].shape == (5, 2)
    assert torch.equal(layer(x), make_layer(device, router=rule)(x))


def test_a_patched_class_is_called(monkeypatch):
    layer, x = make_layer("cpu"), randn(5, HIDDEN, device="cpu")
    replayed = make_routing(5, "cpu")
    monkeypatch.setattr(type(layer.router), "forward", lambda self, x: replayed)
    assert torch.equal(layer(x), layer.experts(x, *replayed))


def test_backward_hooks_run():
    layer, x, seen = make_layer("cpu"), randn(5, HIDDEN, device="cpu").requires_grad_(), []
    for register in (layer.experts.register_full_backward_hook, nn.modules.module.register_module_full_backward_hook):
        seen.clear()
        with register(lambda module, *_: seen.append(module)):
            layer(x).sum().backward()
        assert layer.experts in seen


@pytest.mark.parametrize("tokens", [3, 700])
def test_autocast_changes_no_bits(device, tokens):
    layer, x = make_layer(device, **FULL), randn(tokens, HIDDEN, device=device)
    expected = layer(x)
    with torch.autocast(device, torch.float16):
        assert torch.equal(layer(x), expected)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(x.float()), expected)


@pytest.mark.parametrize("kind", ["plain", "full", "llama4"])
def test_batch_invariance(device, kind):
    layer = make_layer(device, batch_invariant=True, **LAYERS[kind])
    most = 4096 if device == "cuda" or kind == "plain" else 130
    x = randn(most, HIDDEN, device=device)
    y, (ids, weights) = layer(x), layer.router(x)
    routed = layer.experts(x, ids, weights)
    assert_tokens_close(y, oracle.layer(layer, x, ids, weights))
    for tokens in (*TOKEN_COUNTS, most) if device == "cuda" else (1, 2, 9, 65):
        pick = torch.randperm(most, generator=torch.Generator().manual_seed(tokens))[:tokens].to(device)
        poison(device)
        assert torch.equal(layer(x[pick]), y[pick]), tokens
        assert all(map(torch.equal, layer.router(x[pick]), (ids[pick], weights[pick]))), tokens
        assert torch.equal(layer.experts(x[pick], ids[pick], weights[pick]), routed[pick]), tokens


def test_batch_invariance_at_real_widths(device):
    """Here a product is long enough to be split, and in fp32 a CPU's every change of order shows."""
    dtype, most = (torch.bfloat16, 4096) if device == "cuda" else (torch.float32, 24)
    layer = make_layer(device, dtype, hidden_size=2048, intermediate_size=768, **FULL)
    layer.batch_invariant = True
    x = randn(most, 2048, device=device, dtype=dtype)
    y, (_, weights) = layer(x), layer.router(x)
    for tokens in (1, 8, 17, 300):
        assert torch.equal(layer(x[-tokens:]), y[-tokens:]), tokens
        assert torch.equal(layer.router(x[-tokens:])[1], weights[-tokens:]), tokens
