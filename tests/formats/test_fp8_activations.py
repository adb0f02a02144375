"""`fp8_activations` on a layer: what it rounds, in which calls, and beside the other options."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from moe_layer import MoELayer, RouterConfig, cache_stats, formats, load_layer, quantize, save_layer
from moe_layer.cli import main, prepare
from moe_layer.errors import ConfigError, UnsupportedError
from moe_layer.formats import Fp8Tokens, Int4, Mxfp4, Nvfp4
from moe_layer.ops import choice
from moe_layer.ops.cache import ExpertCache
from moe_layer.weights import FP8_ROWS_PER_EXPERT, FP8_THIN, uses_fp8
from tests import oracle
from tests.builders import FULL, capture, make_config, make_layer, make_routing, poison, randn
from tests.formats.cases import (
    assert_fp8_close,
    assert_same_bits,
    decode,
    decode_for_fp8,
    dense_twin,
    e4m3_rounded,
    each,
    expected_at_once,
    expected_with_fp8,
    fewest_for_fp8,
    packed_layer,
)

HIDDEN, EXPERTS = 256, 8
LARGE = fewest_for_fp8(4, EXPERTS)
each_format = each([Int4(), Int4(group_size=32, zero_points=True), Mxfp4(), Nvfp4()])


def pair(device, format="int4", dtype=torch.bfloat16, **fields):
    """A layer with the option, and the same without."""
    shape = {"hidden_size": HIDDEN, "intermediate_size": 128, "num_experts": EXPERTS}
    plain = packed_layer(device, format, dtype, **shape | fields)
    return quantize(plain, format, fp8_activations=True), plain


def tokens(count, device, dtype=torch.bfloat16):
    x = randn(count, HIDDEN, device=device, dtype=dtype, seed=count)
    x[:, 128:] *= 3  # a scale for each 128 channels would round otherwise
    return x


def assert_rounded(y, layer, x, routing=None):
    """y is the oracle's with FP8 activations, and clearly not the one without."""
    experts, (ids, weights) = layer.experts, routing or layer.router(x)
    shared = 0 if routing or not layer.shared else oracle.shared(x, layer.shared._weights(), experts.activation)
    rows = x
    if layer.config.weight_inputs:
        rows = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
        ids, weights = ids.reshape(-1, 1), torch.ones(len(rows), 1, device=x.device)
    rounded, unrounded = (
        each.unflatten(0, (len(x), -1)).sum(1) + shared
        for each in (
            expected_with_fp8(experts, rows, ids, weights),
            expected_at_once(rows, ids, weights, dense_twin(experts), experts.activation),
        )
    )
    assert y.dtype == x.dtype
    assert_fp8_close(y, rounded)
    assert 2 * oracle.token_errors(y, rounded).median() < oracle.token_errors(y, unrounded).median()


@each_format
def test_the_weights_that_the_product_sees(format):
    dense = make_layer("cpu", intermediate_size=128, hidden_size=HIDDEN, num_experts=4)
    weight = dense.experts.gate_up_proj
    weight[1, :, :128] *= 2.0**-13  # these fall among e4m3's subnormals, or to zero
    weight[2, 0], weight[2, 1], weight[3, :128] = 0, weight[2, 1] * 2.0**-105, weight[3, :128] / 3
    stored = quantize(dense, format).experts._weights().gate_up
    seen = stored._replace(format=Fp8Tokens(base=format)).dequantize()
    torch.testing.assert_close(seen, decode_for_fp8(stored), rtol=2e-7 * (format == Nvfp4()), atol=0)
    assert torch.equal(seen[0], stored.dequantize()[0]) == (format == Mxfp4())
    assert not torch.equal(seen[1], stored.dequantize()[1])


def test_an_input_has_one_scale_and_its_gradient_passes():
    x = tokens(9, "cpu", torch.float32)
    x[0] = 0
    rounded = Fp8Tokens(base=Int4()).round_input(x.requires_grad_())
    assert torch.equal(rounded, e4m3_rounded(x, HIDDEN)) and not torch.equal(rounded, e4m3_rounded(x))
    assert torch.equal(torch.autograd.grad(rounded, x, x)[0], x)


@pytest.mark.parametrize(("top_k", "experts"), [(1, 1), (8, 8), (4, 16), (7, 30), (8, 256)])
def test_the_rule(top_k, experts):
    for count in (0, 1, 64, 65, *(FP8_ROWS_PER_EXPERT * experts // top_k + step for step in (-1, 0, 1))):
        assert uses_fp8(count, top_k, experts, False) == (count > 64 and count * top_k >= FP8_ROWS_PER_EXPERT * experts)
        assert uses_fp8(count, top_k, experts, True)


def test_thin_experts_keep_their_activations(device):
    layer, plain = pair(device, "mxfp4", hidden_size=32 * FP8_THIN, intermediate_size=32)
    x = randn(LARGE, 32 * FP8_THIN, device=device)
    assert torch.equal(layer(x), plain(x))


@each_format
def test_a_large_call_is_rounded_and_a_smaller_one_is_not(device, format):
    (layer, plain), x = pair(device, format), tokens(LARGE, device)
    ids, weights = make_routing(LARGE, device, 4, EXPERTS)
    poison(device)
    assert_rounded(layer(x.view(1, LARGE, HIDDEN))[0], layer, x)
    assert_rounded(layer.experts(x, ids, weights), layer, x, (ids, weights))
    for count in (1, 1, LARGE - 1):  # on a GPU, the second is a remembered call
        assert torch.equal(layer(x[:count]), plain(x[:count]))
    assert torch.equal(layer.experts(x[1:], ids[1:], weights[1:]), plain.experts(x[1:], ids[1:], weights[1:]))


def test_a_decode_call_is_never_rounded(device):
    (layer, plain), x = pair(device, num_experts=4), tokens(fewest_for_fp8(4, 4), device)
    assert torch.equal(layer(x[:64]), plain(x[:64]))
    assert_rounded(layer(x), layer, x)


LAYERS = {
    "shared expert and biases": FULL,
    "weight_inputs": {"weight_inputs": True, "router": RouterConfig(top_k=2, score="sigmoid")},
    "no gate": {"activation": "relu2", "format": Nvfp4()},
    "fp16": {"dtype": torch.float16},
    "ragged": {"intermediate_size": 96, "format": Mxfp4(), "activation": "gpt_oss", "expert_bias": True},
}


@pytest.mark.parametrize("name", LAYERS)
def test_other_layers(device, name):
    layer, plain = pair(device, **LAYERS[name])
    x = tokens(fewest_for_fp8(layer.config.router.top_k, EXPERTS), device, layer.experts.dtype)
    assert_rounded(layer(x), layer, x)
    assert torch.equal(layer(x[1:]), plain(x[1:]))
    layer.router.register_forward_hook(lambda *_: None)  # the parts are then called one by one
    assert_rounded(layer(x), layer, x)


@pytest.mark.parametrize("weight_inputs", [False, True])
def test_the_rule_counts_the_call_and_not_its_pieces(device, weight_inputs, monkeypatch):
    (layer, _), x = pair(device, weight_inputs=weight_inputs), tokens(LARGE, device)
    monkeypatch.setattr("moe_layer.settings.scratch_bytes", lambda: 2**21 if device == "cpu" else 2**18)
    assert_rounded(layer(x), layer, x)


def test_with_batch_invariant_every_call_is_rounded(device):
    layer, _ = pair(device, batch_invariant=True, **FULL)
    x = tokens(12 if device == "cpu" else LARGE + 1, device)
    y = layer(x)
    assert_rounded(y, layer, x)
    assert torch.equal(layer(x[3:4]), y[3:4]) and torch.equal(layer(x[5:12]), y[5:12])


@pytest.mark.parametrize("fields", [FULL, {"weight_inputs": True}], ids=["full", "weight_inputs"])
def test_with_an_expert_cache(device, fields, monkeypatch, tmp_path):
    (resident, plain), x = pair(device, **fields), tokens(LARGE, device)
    save_layer(plain, tmp_path / "layer.safetensors")
    cached = load_layer(tmp_path / "layer.safetensors", device=device, expert_cache=0.5, fp8_activations=True)
    copied = copy.deepcopy(cached)
    assert_rounded(copied(x), resident, x)  # which fills its slots
    monkeypatch.setattr(ExpertCache, "_fill", lambda *_: pytest.fail("the slots were filled again"))
    for layer in (cached, copied):
        for count in (1, LARGE - 1):  # the rule counts the experts, and not the slots
            oracle.assert_tokens_close(layer(x[:count]), plain(x[:count]))
        assert_rounded(layer(x), resident, x)
    assert cache_stats(cached).slots == EXPERTS // 2


def test_torch_compile_makes_a_graph_for_each_side_of_the_rule(device):
    (layer, _), counter = pair(device), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for x in (tokens(count, device) for count in (5, LARGE, LARGE - 1, LARGE + 7)):
        assert torch.equal(compiled(x), layer(x))
    assert counter.frame_count == 2


@pytest.mark.gpu
def test_a_cuda_graph():
    (layer, _), x = pair("cuda"), tokens(LARGE, "cuda")
    wanted = layer(x)
    graph, y = capture(layer, x)
    graph.replay()
    assert torch.equal(y, wanted)


@pytest.mark.parametrize("cached", [False, True])
def test_backward_passes_through_the_rounding_of_inputs(device, cached):
    (layer, _), (ids, weights) = pair(device), make_routing(LARGE, device, 4, EXPERTS)
    x, bundle = tokens(LARGE, device).requires_grad_(), dense_twin(layer.experts, decode_for_fp8)

    def rounded(rows):
        return rows + (e4m3_rounded(rows.to(x.dtype), HIDDEN) - rows).detach()

    middle = oracle.activate((rounded(x.float()) @ bundle.gate_up.weight.mT).flatten(0, 1), layer.experts.activation)
    outputs = rounded(middle).unflatten(0, (EXPERTS, -1)) @ bundle.down.weight.mT
    wanted = (outputs[ids, torch.arange(LARGE, device=device)[:, None]] * weights[..., None]).sum(1)
    if cached:
        layer.experts.keep_on_host(5, torch.device(device))
    y, grad = layer.experts(x, ids, weights), randn(LARGE, HIDDEN, device=device, seed=1)
    assert_fp8_close(y, wanted)
    oracle.assert_tokens_close(*(torch.autograd.grad(each, x, grad.to(each.dtype))[0] for each in (y, wanted)))


@each_format
def test_nothing_stored_changes(format, tmp_path):
    layer, plain = pair("cpu", format, num_experts=4, batch_invariant=True)
    layer(tokens(1, "cpu"))
    assert_same_bits(layer, plain)
    assert layer.experts.format == format
    torch.testing.assert_close(layer.experts.dequantize("down_proj"), decode(plain.experts._weights().down))
    files = [tmp_path / f"{name}.safetensors" for name in ("with", "without")]
    save_layer(layer, files[0]), save_layer(plain, files[1])
    assert sorted(files[0].read_bytes()) == sorted(files[1].read_bytes())  # a header's keys have no fixed order
    assert not load_layer(files[0]).fp8_activations


def test_the_attribute_can_be_set_and_copies_keep_it(device):
    (layer, plain), x = pair(device), tokens(LARGE, device)
    on, off = layer(x), plain(x)
    torch.save(layer, file := io.BytesIO())
    assert b"Fp8Tokens" not in file.getvalue()
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert other.fp8_activations and torch.equal(other(x), on)
    layer.fp8_activations, plain.fp8_activations = False, True
    assert torch.equal(layer(x), off) and torch.equal(plain(x), on) and not torch.equal(on, off)
    assert not quantize(plain, "int4").fp8_activations
    assert MoELayer(layer.config, device="meta", format="int4", fp8_activations=True).fp8_activations


def test_fp8_block_accepts_it_and_stays_as_it_is(device):
    (layer, plain), x = pair(device, formats.Fp8Block()), tokens(LARGE, device)
    assert torch.equal(layer(x), plain(x))


@pytest.mark.parametrize("format", [None, "int8"])
def test_other_formats_refuse_it(format, tmp_path):
    layer = MoELayer(make_config(), format=format)
    save_layer(layer, file := tmp_path / "layer.safetensors")
    for ask in (
        lambda: MoELayer(layer.config, format=format, fp8_activations=True),
        lambda: setattr(layer, "fp8_activations", True),
        lambda: load_layer(file, fp8_activations=True),
        lambda: load_layer(file, expert_cache=0.5, fp8_activations=True),
        *([lambda: quantize(layer, format, fp8_activations=True)] if format else []),
    ):
        with pytest.raises(UnsupportedError, match=f"`fp8_activations` needs .*`format`.* are {format or 'dense'}"):
            ask()
    assert not layer.fp8_activations


def test_bad_uses():
    layer = MoELayer(make_config(), format="mxfp4")
    with pytest.raises(ConfigError, match="fp8_activations must be True or False, not 1"):
        layer.fp8_activations = 1
    layer.experts = torch.nn.Identity()
    with pytest.raises(UnsupportedError, match="not a Identity"):
        layer.fp8_activations = True
    with pytest.raises(ConfigError, match="not 'fp8_tokens'"):  # as a file would name it
        formats.from_dict(Fp8Tokens(base=Mxfp4()).to_dict())


def test_warmup_and_build_ask_for_both_sets_of_kernels(monkeypatch, capsys):
    asked, both = [], [Mxfp4(), Fp8Tokens(base=Mxfp4())]
    layer = MoELayer(make_config(), device="meta", format="mxfp4", fp8_activations=True)
    layer.experts.cache = ExpertCache(1, torch.device("cuda"))
    monkeypatch.setattr(choice, "warmup", lambda *args: asked.append(args[3]))
    layer.warmup()
    assert asked == both

    asked.clear()
    monkeypatch.setattr(prepare.kernels, "specs_for", lambda *args: asked.append(args[3]) or [])
    monkeypatch.setattr(prepare.jit, "build", lambda specs: specs)
    command = ["build", "qwen3-30b", "--arch", "sm_80", "--fp8-activations"]
    assert main([*command, "--format", "mxfp4"]) == 0 and asked == both
    assert main(command) == 2 and "these are dense" in capsys.readouterr().err
