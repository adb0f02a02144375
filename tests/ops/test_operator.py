"""The operators under torch.compile, torch.export and autograd."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

from moe_layer import Activation, MoEError, RouterConfig, ops
from moe_layer.formats import LowRank
from moe_layer.ops import fused
from tests import oracle
from tests.builders import (
    EXPERTS,
    FULL,
    HIDDEN,
    PLAIN_ROUTER,
    dense_experts,
    make_experts,
    make_layer,
    make_routing,
    randn,
    transposed,
)
from tests.oracle import assert_tokens_close

SWIGLU = Activation(name="swiglu")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def staged(x, logits, weight, bias):
    ids, weights = ops.route(logits, PLAIN_ROUTER)
    offsets, slots, rows = ops.dispatch(ids, EXPERTS)
    return ops.combine(ops.grouped_gemm(x, weight, offsets, bias=bias, gather=slots // 4), rows, weights)


def staged_inputs(tokens, device):
    experts = make_experts(device, expert_bias=True)
    logits = randn(tokens, EXPERTS, device=device, dtype=torch.float32, seed=1)
    return randn(tokens, HIDDEN, device=device), logits, experts.gate_up.weight.data, experts.gate_up.bias.data


def assert_same_gradients(actual, expected, leaves, tolerance):
    grad = randn(*actual.shape, device=actual.device, dtype=actual.dtype, seed=9)
    found, wanted = torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, leaves, grad.float())
    for ours, theirs in zip(found, wanted, strict=True):
        assert theirs.any()
        assert_tokens_close(ours.flatten(), theirs.flatten(), tolerance)


@pytest.mark.parametrize("trainable", [False, True])
def test_the_layer_is_one_graph_for_every_token_count(device, trainable):
    layer = make_layer(device, **FULL).requires_grad_(trainable)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for batch, length in ((2, 3), (5, 9), (3, 300)):
        x = randn(batch, length, HIDDEN, device=device)
        assert torch.equal(compiled(x), layer(x))
    assert counter.frame_count == 1


def test_the_stages_are_one_graph_for_every_token_count(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(staged, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (3, 40, 700):
        inputs = staged_inputs(tokens, device)
        assert torch.equal(compiled(*inputs), staged(*inputs))
    assert counter.frame_count == 1


def test_weighted_inputs_and_hooked_parts_compile():
    layer, x = make_layer("cpu", weight_inputs=True, **FULL), randn(2, 3, HIDDEN, device="cpu")
    assert torch.equal(torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x), layer(x))
    torch._dynamo.reset()
    layer.shared.register_forward_hook(lambda module, args, output: 2 * output)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_a_config_may_be_made_inside_the_compiled_function():
    def route(logits, top_k, scale):
        return ops.route(logits, RouterConfig(top_k=top_k, scale=scale))

    compiled, logits = torch.compile(route, fullgraph=True, dynamic=True, backend="aot_eager"), torch.randn(5, 8)
    for arguments in ((2, 2.5), (3, 2.5), (3, 1.5)):
        assert all(map(torch.equal, compiled(logits, *arguments), route(logits, *arguments)))


def test_inductor_does_not_copy_transposed_weights(device):
    experts = make_experts(device)
    gate_up, down = (projection.weight.mT.contiguous() for projection in experts)
    x, routing = randn(5, HIDDEN, device=device), make_routing(5, device)

    def run(x, gate_up, down):
        return fused.experts(x, *routing, dense_experts(gate_up.mT, down.mT), SWIGLU)

    y, (code,) = run_and_get_code(torch.compile(run, fullgraph=True), x, gate_up, down)
    assert torch.equal(y, run(x, gate_up, down))
    assert "torch.ops.moe_layer.experts" in code
    assert "= empty_strided_" not in code[code.index("def call(") :]


@pytest.mark.gpu
def test_reduce_overhead_replays_with_changed_routing():
    layer = make_layer("cuda", **FULL)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for tokens in (2, 700):
        for seed in range(4):
            x = randn(tokens, HIDDEN, device="cuda", seed=seed)
            assert torch.equal(compiled(x), layer(x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_export_records_one_operator():
    layer, x = make_layer("cpu", **FULL), randn(5, HIDDEN, device="cpu")
    program = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert [node.target for node in program.graph.nodes].count(torch.ops.moe_layer.moe.default) == 1
    assert torch.equal(program.module()(x[:3]), layer(x[:3]))


def test_fake_results_and_schemas_match_the_real_ones(device):
    x, logits, weight, bias = staged_inputs(5, device)
    ids, weights = ops.route(logits, PLAIN_ROUTER)
    offsets, slots, rows = ops.dispatch(ids, EXPERTS)
    layer = make_layer(device, **FULL)
    router, experts, shared = (part._weights() for part in layer.children())
    rule, x = layer.config.router._key, transposed(x)
    flat = [value for projection in experts for value in (*projection[:-1], *[None] * len(LowRank._fields))]
    for name, arguments in {
        "route": (transposed(logits), PLAIN_ROUTER._key, None),
        "dispatch": (transposed(ids), EXPERTS),
        "grouped_gemm": (x, weight, offsets, bias, slots // 4),
        "combine": (x, transposed(rows), weights, None, None),
        "router": (x, *router, rule, False),
        "ffn": (x, offsets, *flat, SWIGLU._key),
        "experts": (x, ids, weights, *flat, SWIGLU._key, False),
        "shared": (x, *shared, SWIGLU._key, False),
        "moe": (x, *router, rule, *flat, *shared, SWIGLU._key, False),
    }.items():
        operator = getattr(torch.ops.moe_layer, name).default
        results = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("options", [{}, {"weight_inputs": True}, {"batch_invariant": True}], ids=str)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_layers_gradients_match_the_oracles(device, compiled, options):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.03)
    layer = make_layer(device, dtype, **FULL, **options).requires_grad_()
    x = randn(40, HIDDEN, device=device, dtype=dtype).requires_grad_()
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    with torch.no_grad():
        assert torch.equal(y, layer(x))
    ids, _ = layer.router(x)
    weights = oracle.slot_weights(oracle.logits(x, layer.router), ids, layer.config.router)
    assert_same_gradients(y, oracle.layer(layer, x, ids, weights), [x, *layer.parameters()], tolerance)


def test_the_stages_gradients_match_the_oracles(device):
    x, logits, weight, bias = leaves = [tensor.requires_grad_() for tensor in staged_inputs(40, device)]
    ids, _ = ops.route(logits, PLAIN_ROUTER)
    outputs = torch.einsum("th,tknh->tkn", x.float(), weight.float()[ids]) + bias.float()[ids]
    expected = (outputs * oracle.slot_weights(logits, ids, PLAIN_ROUTER)[..., None]).sum(1).float()
    assert_same_gradients(staged(*leaves), expected, leaves, oracle.TOLERANCE)


def test_foreign_slots_have_a_zero_gradient():
    layer, x = make_layer("cpu").requires_grad_(), randn(2, HIDDEN, device="cpu").requires_grad_()
    weights = torch.tensor([[0.5, torch.nan], [torch.nan, torch.nan]], requires_grad=True)
    layer.experts(x, torch.tensor([[3, -1], [EXPERTS, -1]]), weights).sum().backward()
    assert weights.grad.bool().tolist() == [[True, False], [False, False]]
    assert x.grad.any(1).tolist() == [True, False]
    assert layer.experts.down_proj.grad.flatten(1).any(1).nonzero().tolist() == [[3]]


def test_an_underflowed_score_has_a_finite_gradient():
    logits = torch.tensor([[1.0, -200.0]], requires_grad=True)
    ops.route(logits, RouterConfig(top_k=2, score="sqrt_softplus", renormalize=False))[1].sum().backward()
    assert logits.grad.tolist() == [[pytest.approx(0.31897, abs=1e-5), 0]]


def test_the_gradient_of_no_tokens_is_zero():
    layer = make_layer("cpu", **FULL).requires_grad_()
    layer(randn(0, HIDDEN, device="cpu")).sum().backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_a_second_derivative_is_a_clear_error():
    layer, x = make_layer("cpu"), randn(2, HIDDEN, device="cpu").requires_grad_()
    (grad,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(MoEError, match="first derivatives only"):
        grad.sum().backward()


def test_a_forward_mode_derivative_is_a_clear_error(device):
    layer, x = make_layer(device), randn(2, HIDDEN, device=device)
    with pytest.raises(MoEError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
