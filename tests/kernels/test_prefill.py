"""The plans for many tokens, each forced on shapes at which the planner might not pick it."""

import pytest
import torch

from moe_layer import MoEConfig, RouterConfig, quantize
from moe_layer.formats import Fp8Block, Fp8Tokens, Int4, Int8, Mxfp4, Nvfp4
from moe_layer.kernels import H100, planner
from moe_layer.kernels.layer_plan import plan_layer, shape_of
from moe_layer.ops import fused
from tests import oracle
from tests.builders import FULL, capture, make_config, make_layer, make_routing, poison, randn, stored_in_out
from tests.formats import cases
from tests.kernels.forcing import by_cohorts, overlapped

THIN = {"hidden_size": 8192, "intermediate_size": 128}
FOUR_BITS = [Int4(group_size=32), Int4(group_size=32, zero_points=True), Mxfp4(), Nvfp4()]


def make(format, dtype=torch.bfloat16, **fields):
    return (
        make_layer("cuda", dtype, **fields) if format is None else cases.packed_layer("cuda", format, dtype, **fields)
    )


@pytest.mark.parametrize(
    ("format", "fields", "joins"),
    [
        *((format, {}, True) for format in (None, Fp8Block(), Int4(zero_points=True), Int8(group_size=64), Mxfp4())),
        *((format, {}, False) for format in (Fp8Block(per_row=True), Int8(), Nvfp4(), Fp8Tokens(base=Mxfp4()))),
        (None, {"expert_bias": True}, False),
        (None, {"shared_intermediate_size": 128}, False),
        (None, {"intermediate_size": 1024}, False),
        (None, {"num_experts": 33}, False),
    ],
    ids=str,
)
def test_which_layers_go_by_cohorts(format, fields, joins):
    config = make_config(**THIN | fields)
    shape = shape_of(config, torch.bfloat16, format)
    assert plan_layer(shape, 8192, config.router, False, H100).by_cohorts is joins
    assert not plan_layer(shape, 8192, config.router, True, H100).by_cohorts
    in_fp16 = plan_layer(shape_of(config, torch.float16, format), 8192, config.router, False, H100)
    assert in_fp16.by_cohorts is (joins and format == Fp8Block())
    assert not plan_layer(shape._replace(slots=config.num_experts - 1), 8192, config.router, False, H100).by_cohorts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "dtype", "width", "experts", "top_k"),
    [
        (None, torch.bfloat16, 40, 32, 9),
        (None, torch.bfloat16, 200, 3, 1),
        (Fp8Block(), torch.bfloat16, 128, 32, 4),
        (Fp8Block(), torch.float16, 336, 13, 2),
        (Int4(group_size=32, zero_points=True), torch.bfloat16, 160, 16, 4),
        (Int8(group_size=64), torch.bfloat16, 192, 7, 3),
        (Mxfp4(), torch.bfloat16, 96, 16, 2),
    ],
    ids=str,
)
def test_cohorts_on_any_ids(format, dtype, width, experts, top_k):
    layer = make(
        format, dtype, hidden_size=2752, intermediate_size=width, num_experts=experts, router=RouterConfig(top_k=1)
    )
    for tokens in (65, 1501):
        x = randn(tokens, 2752, device="cuda", dtype=dtype)
        ids, weights = make_routing(tokens, "cuda", top_k, experts)
        ids[::5, -1] = ids[::5, 0]
        ids[1::7, 0], ids[2::11, -1], ids[900:1200] = -1, experts, -5  # whole cohorts have no expert
        weights[(ids < 0) | (ids >= experts)] = torch.nan
        weights[3::13] *= -1
        with by_cohorts():
            poison("cuda")
            y = layer.experts(x, ids, weights)
            assert torch.equal(layer.experts(x, ids.long(), weights), y)
            x[4] = torch.nan
            others = torch.arange(tokens, device="cuda") != 4
            assert torch.equal(layer.experts(x, ids, weights)[others], y[others])
        cases.assert_close(format, y[others], cases.expected(layer.experts, x, ids, weights)[others])
        assert not y[900:1200].any()


@pytest.mark.gpu
def test_cohorts_on_transposed_weights_and_in_a_graph():
    layer = make_layer("cuda", hidden_size=1024, intermediate_size=72)
    x, turned = randn(700, 1024, device="cuda"), stored_in_out(layer.experts._weights())
    with by_cohorts():
        graph, y = capture(layer, x)
        x.copy_(x.flip(0) * 2)
        graph.replay()
        routing = layer.router(x)
        assert torch.equal(y, layer(x))
        transposed = fused.experts(x, *routing, turned, layer.experts.activation)
    for each in (y, transposed):
        oracle.assert_tokens_close(each, oracle.layer(layer, x, *routing))


@pytest.mark.gpu
def test_cohorts_with_a_slot_for_every_expert():
    layer, x = make_layer("cuda", hidden_size=1024, intermediate_size=72), randn(700, 1024, device="cuda")
    with by_cohorts():
        expected = layer(x)
        layer.experts.keep_on_host(layer.config.num_experts, x.device)
        assert torch.equal(layer(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [Fp8Block(per_row=True), Int8(), Nvfp4()], ids=str)
def test_scales_of_finished_sums_keep_a_layer_from_cohorts(format):
    layer, x = make(format, hidden_size=2048, intermediate_size=128), randn(300, 2048, device="cuda")
    with by_cohorts(taken=False):
        cases.assert_close(format, layer(x), cases.expected_of_layer(layer, x, *layer.router(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, Fp8Block(), Int4()], ids=str)
def test_a_combine_beside_the_down_gemm_changes_no_bit(format):
    layer, x = make(format, hidden_size=2944, intermediate_size=128, **FULL), randn(3001, 2944, device="cuda")
    expected = layer(x)
    for columns, blocks in [(256, 2), (1536, 120), (2816, 132)]:
        with overlapped(planner.Overlap(columns, blocks)):
            poison("cuda")
            assert torch.equal(layer(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(65, 5), (1000, 8), (8201, 13)])
def test_the_logits_kernel_quantises_as_the_quantiser_does(tokens, experts):
    layer = make(Fp8Block(), hidden_size=2192, intermediate_size=128, num_experts=experts, expert_bias=True)
    x = randn(tokens, 2192, device="cuda") * randn(tokens, 2192, device="cuda", seed=1).exp()
    poison("cuda")
    routing = layer.router(x)
    assert torch.equal(layer(x), layer.experts(x, *routing))
    layer.batch_invariant = True
    assert torch.equal(layer.router(x[-3:])[1], routing[1][-3:])


@pytest.mark.gpu
@pytest.mark.parametrize("format", [Fp8Block(), Mxfp4()], ids=str)
@pytest.mark.parametrize("experts", [8, 24])
def test_what_runs_beside_the_routing_sees_the_layer_before(format, experts):
    layer = quantize(
        make_layer("cuda", hidden_size=1024, intermediate_size=256, num_experts=experts, expert_bias=True),
        format,
        fp8_activations=True,
    )
    x = expected = randn(6000, 1024, device="cuda")
    for _ in range(4):
        expected = layer(expected)
        torch.cuda.synchronize()
    graph, y = capture(lambda x: layer(layer(layer(layer(x)))), x)
    for _ in range(3):
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FOUR_BITS, ids=str)
@pytest.mark.parametrize(("hidden", "width"), [(96, 160), (672, 32), (17440, 576), (224, 17440)])
def test_fp8_activations_at_any_width(format, hidden, width):
    layer = make(format, hidden_size=hidden, intermediate_size=width, num_experts=4, expert_bias=True)
    layer.fp8_activations, x = True, randn(333, hidden, device="cuda")
    ids, weights = make_routing(len(x), "cuda", 3, 4)
    ids[::3, 1] = -1
    poison("cuda")
    cases.assert_fp8_close(layer.experts(x, ids, weights), cases.expected_with_fp8(layer.experts, x, ids, weights))


@pytest.mark.parametrize(
    ("model", "format", "tokens", "overlaps"),
    [
        ("qwen3-30b", Fp8Block(), 16384, True),
        ("qwen3-30b", Fp8Block(), 4096, False),
        ("qwen3-30b", None, 16384, False),
        ("mixtral", Fp8Block(), 4096, False),
    ],
    ids=str,
)
def test_which_calls_overlap_their_combine(model, format, tokens, overlaps):
    config = MoEConfig.from_pretrained(model)
    overlap = plan_layer(shape_of(config, torch.bfloat16, format), tokens, config.router, False, H100).overlap
    assert bool(overlap) is overlaps
    assert not overlap or (0 < overlap.columns < config.hidden_size and 0 < overlap.blocks < H100.sms)
