"""The fused calls with an adapter's factors, against an fp32 loop."""

import random

import pytest
import torch

from moe_layer import Activation, jit, quantize
from moe_layer.errors import InputError, KernelError, UnsupportedError
from moe_layer.formats import Fp8Block, Int4
from moe_layer.kernels import planner
from moe_layer.ops import fused
from moe_layer.ops.choice import lacks_adapter_kernels
from moe_layer.weights import LowRanks
from tests import oracle
from tests.builders import (
    EXPERTS,
    FULL,
    capture,
    interleaved,
    make_layer,
    make_low_ranks,
    make_routing,
    misaligned,
    poison,
    randn,
    stored_in_out,
)
from tests.formats import cases
from tests.kernels.forcing import forced
from tests.kernels.pretend import forget_plans

SHAPE = {"hidden_size": 384, "intermediate_size": 128}
few_and_many = pytest.mark.parametrize("tokens", [1, 7, 40, 700])


def make(device, format=None, dtype=torch.bfloat16, **fields):
    layer = make_layer(device, dtype, **SHAPE | fields)
    return layer if format is None else quantize(layer, format)


def inputs(layer, tokens):
    weight, config = layer.router.weight, layer.config
    x = randn(tokens, config.hidden_size, device=weight.device, dtype=weight.dtype, seed=tokens)
    return x, *make_routing(tokens, weight.device, config.router.top_k, config.num_experts)


def run(experts, low_ranks, *given, bundle=None, **options):
    poison(given[0].device)
    bundle = bundle or experts._weights()
    return fused.experts(*given, bundle, experts.activation, cache=experts.cache, low_ranks=low_ranks, **options)


def expected(experts, low_ranks, x, ids, weights, bundle=None, narrowed=False):
    """The adapter sees the tokens and the activations before they are rounded to FP8."""
    decode = cases.decode_for_fp8 if narrowed else cases.decode
    bundle = bundle or (cases.dense_twin(experts, decode) if experts.format else experts._weights())
    size = 2**31 if narrowed else 128 if isinstance(experts.format, Fp8Block) else 0

    def project(rows, projection, low_rank, expert):
        seen = cases.e4m3_rounded(rows.to(x.dtype), size) if size else rows.float()
        y = oracle._affine(seen, projection.weight, projection.bias, expert)
        if low_rank is None:
            return y
        b = low_rank.b[expert].float()
        b = torch.cat([b[0::2], b[1::2]]) if low_rank.interleaved > projection.interleaved else b
        return y + low_rank.scale * rows.float() @ low_rank.a[expert].float().T @ b.T

    y = torch.zeros(x.shape, device=x.device)
    for expert in range(len(bundle.down.weight)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        projected = project(x[tokens], bundle.gate_up, low_ranks.gate_up, expert)
        middle = oracle.activate(projected, experts.activation, bundle.gate_up.interleaved)
        y = y.index_add(0, tokens, weights[tokens, slots, None] * project(middle, bundle.down, low_ranks.down, expert))
    return y


def check(layer, low_ranks, tokens, bundle=None):
    experts, given = layer.experts, inputs(layer, tokens)
    y = run(experts, low_ranks, *given, bundle=bundle)
    cases.assert_close(experts.format, y, expected(experts, low_ranks, *given, bundle))
    assert torch.equal(y, run(experts, low_ranks, *given, bundle=bundle))


@few_and_many
@pytest.mark.parametrize("format", [None, "fp8_block", "int8", "int4", "mxfp4", "nvfp4"])
def test_every_format(device, format, tokens):
    layer = make(device, format, expert_bias=True)
    check(layer, make_low_ranks(layer.experts._weights(), interleaved=format == "mxfp4"), tokens)


@pytest.mark.parametrize("seed", range(12))
def test_any_ranks_widths_and_dtypes(device, seed):
    pick = random.Random(seed).choice
    hidden, width = pick([(72, 40), (2600, 24), (136, 2504), (520, 264)])
    layer = make(device, hidden_size=hidden, intermediate_size=width)
    ranks = pick([(1, 0), (0, 5), (17, 128), (128, 8), (32, 33)])
    low_ranks = make_low_ranks(layer.experts._weights(), ranks, pick([torch.bfloat16, torch.float32, torch.float16]))
    for tokens in (1, pick([2, 5, 8]), pick([9, 33, 150])):
        check(layer, low_ranks, tokens)


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("layout", ["interleaved", "transposed", "ungated", "fp16", "ragged FP8"])
def test_layouts(device, layout, tokens):
    fields = {
        "interleaved": {"activation": Activation(name="gpt_oss"), "expert_bias": True},
        "ungated": {"activation": "relu2", "intermediate_size": 72},
        "fp16": {"dtype": torch.float16},
        "ragged FP8": {"format": "fp8_block", "intermediate_size": 176},
    }
    layer = make(device, **fields.get(layout, {}))
    own = layer.experts._weights()
    bundle = {"interleaved": interleaved, "transposed": stored_in_out}.get(layout, lambda _: None)(own)
    check(layer, make_low_ranks(bundle or own, (16, 24), torch.float32), tokens, bundle)


@pytest.mark.parametrize("tokens", [3, 100])
def test_the_factors_may_lie_in_any_way(device, tokens):
    layer = make(device)
    low_ranks, given = make_low_ranks(layer.experts._weights()), inputs(layer, tokens)
    y = run(layer.experts, low_ranks, *given)
    for move in (misaligned, lambda factor: factor.permute(1, 2, 0).contiguous().permute(2, 0, 1)):
        moved = LowRanks(*(each._replace(a=move(each.a), b=move(each.b)) for each in low_ranks))
        assert torch.equal(run(layer.experts, moved, *given), y)


@few_and_many
@pytest.mark.parametrize("format", [None, "int4"])
def test_the_whole_layer(device, format, tokens):
    layer = make(device, format, **FULL)
    experts, x = layer.experts, inputs(layer, tokens)[0]
    low_ranks, parts = make_low_ranks(experts._weights()), (layer.router._weights(), layer.config.router)
    parts += experts._weights(), layer.shared._weights(), experts.activation
    bare = layer(x), layer(x)  # a call that is remembered must not stand in for the adapted one, nor the other way
    poison(device)
    wanted = expected(experts, low_ranks, x, *layer.router(x)) + oracle.shared(x, parts[3], experts.activation)
    oracle.assert_tokens_close(fused.moe(x, *parts, low_ranks=low_ranks), wanted)
    assert torch.equal(layer(x), bare[0])


@pytest.mark.parametrize("tokens", [8, 700])
def test_awkward_tokens_and_slots(device, tokens):
    layer = make(device)
    experts, (x, ids, weights) = layer.experts, inputs(layer, tokens)
    low_ranks = make_low_ranks(experts._weights())
    ids[ids == 9], ids[:, 0] = 8, 3
    ids[1], ids[2, 1], ids[3] = -1, EXPERTS, 5
    y = run(experts, low_ranks, x, ids, weights)
    oracle.assert_tokens_close(y, expected(experts, low_ranks, x, ids, weights))
    x[-1, 7] = weights[1] = weights[2, 1] = torch.nan
    for each in low_ranks:
        each.a[9] = each.b[9] = torch.nan
    spoilt = run(experts, low_ranks, x, ids, weights)
    assert spoilt[-1].isnan().all() and torch.equal(spoilt[:-1], y[:-1])
    assert not run(experts, low_ranks, x, torch.full_like(ids, -1), weights).any()
    assert run(experts, low_ranks, x[:0], ids[:0], weights[:0]).shape == (0, x.shape[1])


def test_fp8_activations(device):
    layer = make(device, Int4())
    low_ranks, given = make_low_ranks(layer.experts._weights()), inputs(layer, cases.fewest_for_fp8())
    y = run(layer.experts, low_ranks, *given, fp8_activations=True)
    cases.assert_fp8_close(y, expected(layer.experts, low_ranks, *given, narrowed=True))


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_batch_invariance_and_the_scratch_cap(device, format, monkeypatch):
    layer = make(device, format)
    low_ranks, given = make_low_ranks(layer.experts._weights()), inputs(layer, 9 if device == "cpu" else 3001)
    y = run(layer.experts, low_ranks, *given, batch_invariant=True)
    monkeypatch.setenv("MOE_LAYER_SCRATCH_MIB", "2")
    for count in (1, 5, len(y)):
        assert torch.equal(run(layer.experts, low_ranks, *(t[:count] for t in given), batch_invariant=True), y[:count])


@pytest.mark.parametrize("slots", [4, 9, EXPERTS])
@pytest.mark.parametrize("format", [None, "fp8_block", "int4"])
def test_with_an_expert_cache(device, format, slots):
    resident, cached = make(device, format), make(device, format)
    low_ranks = make_low_ranks(resident.experts._weights())
    cached.experts.keep_on_host(slots, torch.device(device))
    for tokens in (1, 2, 300, 3, 1, 30):
        given = inputs(resident, tokens)
        y = run(cached.experts, low_ranks, *given)
        cases.assert_close(resident.experts.format, y, expected(resident.experts, low_ranks, *given))


@pytest.mark.parametrize("batch_invariant", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_gradients(device, format, batch_invariant):
    layer = make(device, format, torch.float32 if device == "cpu" else torch.bfloat16)
    low_ranks = make_low_ranks(layer.experts._weights(), (5, 16), torch.float32, interleaved=bool(format))
    x, ids, weights = inputs(layer, 50)
    leaves = [each.requires_grad_() for each in (x, weights, *low_ranks.gate_up[:2], *low_ranks.down[:2])]
    given = layer.experts, low_ranks, x, ids, weights
    ids[1], ids[2, 1] = -1, EXPERTS
    with pytest.raises(UnsupportedError, match="first derivatives only"):
        torch.autograd.grad(run(*given, batch_invariant=batch_invariant).sum(), x, create_graph=True)[
            0
        ].sum().backward()
    ys = run(*given, batch_invariant=batch_invariant), expected(*given)
    oracle.assert_tokens_close(*ys)
    found, wanted = (torch.autograd.grad(y, leaves, x.detach().flip(0).to(y)) for y in ys)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).float().norm() < (1e-4 if device == "cpu" else 0.03) * theirs.float().norm()


def test_factors_that_do_not_fit():
    layer = make("cpu")
    gate_up, down = make_low_ranks(layer.experts._weights())
    for message, wrong in {
        "A of gate_up_proj has shape": LowRanks(down, None),
        "B of down_proj has shape": LowRanks(gate_up, down._replace(b=down.b[..., 1:])),
        "A of down_proj is on meta": LowRanks(None, down._replace(a=down.a.to("meta"))),
        "gate and up rows": LowRanks(None, down._replace(interleaved=True)),
    }.items():
        with pytest.raises(InputError, match=message):
            run(layer.experts, wrong, *inputs(layer, 2))


@pytest.mark.parametrize(
    ("tokens", "ranks", "launches"),
    [
        (8, (16, 16), "clear strip_gemms"),
        (9, (16, 16), "dispatch shrink tile_gemm shrink tile_gemm combine"),
        (9, (0, 16), "dispatch tile_gemm shrink tile_gemm combine"),
    ],
)
def test_the_launches(card, tokens, ranks, launches):
    experts = (layer := make("cpu")).experts
    run(experts, make_low_ranks(experts._weights(), ranks), *inputs(layer, tokens))
    assert [name.removeprefix("moe_") for name, _ in card.launches] == launches.split()


@pytest.mark.parametrize("place", ["cuda", "cuda:0"])
def test_whether_a_build_lacks_the_kernels(card, place, monkeypatch):
    def refuse(specs):
        raise KernelError("not built")

    monkeypatch.setenv("MOE_LAYER_NO_COMPILE", "1")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", [card].__getitem__)
    assert not lacks_adapter_kernels(torch.bfloat16, torch.device(place))
    monkeypatch.setattr(jit, "build", refuse)
    assert lacks_adapter_kernels(torch.bfloat16, torch.device(place))
    assert not lacks_adapter_kernels(torch.float32, torch.device(place))  # which takes plain torch anyway


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [1, 7, 1000], ids=lambda blocks: f"{blocks} blocks")
def test_the_strip_kernel_with_any_grid(blocks):
    """With more blocks than run at once, those that own the thin values start only after the others have ended."""
    layer = make("cuda", hidden_size=4224)
    low_ranks = make_low_ranks(layer.experts._weights(), (20, 20))
    with forced("strip", blocks=blocks, task_steps=2):
        for tokens in (1, 6):
            check(layer, low_ranks, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8_block", "int8", "int4"])
def test_every_tile_variant_gives_the_same_right_bits(format, monkeypatch):
    layer, outputs, variants = make("cuda", format), [], planner.tile_variants
    low_ranks, given = make_low_ranks(layer.experts._weights(), (16, 40)), inputs(layer, 900)
    given[1][:, 0], given[1][20:][given[1][20:] == 2] = 1, 3
    for index in range(planner.MOST_OPTIONS):

        def choose(gemm, rows, gather, device, index=index):
            choices = [each for each in variants(gemm.packing, gather, device) if not each.turned]
            return choices[index % len(choices)], choices[index % len(choices)].tokens

        monkeypatch.setattr(planner, "choose_tile", choose)
        forget_plans()
        outputs.append(run(layer.experts, low_ranks, *given))
    forget_plans()
    cases.assert_close(layer.experts.format, outputs[0], expected(layer.experts, low_ranks, *given))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_graph_reads_the_factors_afresh(tokens):
    layer = make("cuda")
    experts, (x, *routing) = layer.experts, inputs(layer, tokens)
    low_ranks = make_low_ranks(experts._weights())
    run(experts, low_ranks, x, *routing)
    graph, y = capture(
        lambda x: fused.experts(x, *routing, experts._weights(), experts.activation, low_ranks=low_ranks), x
    )
    low_ranks.gate_up.a.neg_(), low_ranks.down.b.mul_(2)
    graph.replay()
    oracle.assert_tokens_close(y, expected(experts, low_ranks, x, *routing))
