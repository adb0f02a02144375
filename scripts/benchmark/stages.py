"""Single stages, each timed beside what it replaces. A wrong result raises."""

from functools import partial
from statistics import mean

import torch
from torch import Tensor

from moe_layer import RouterConfig, ops
from scripts.benchmark import harness
from scripts.benchmark.harness import SHAPES, Forward
from scripts.benchmark.shared import GROUPS, SCALE, TOP_GROUPS, grouped_top_k

# A call this long meets the card's power limit, under which one side's time varies by about 10% from round to round.
_LONG_US, _MORE_ROUNDS = 5000, 7


def _draw(*shape: int, count: int = 4, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    torch.manual_seed(shape[0])
    return [torch.randn(shape, device=harness.DEVICE, dtype=dtype) for _ in range(count)]


def _check(got: Tensor, want: Tensor) -> None:
    """All but a thousandth of the rows, which leaves room for ties, must agree to 1%."""
    got, want = got.float(), want.float()
    wrong = ~((got - want).norm(dim=1) <= 0.01 * want.norm(dim=1))
    if wrong.sum() > len(wrong) // 1000:
        raise ArithmeticError(f"wrong output in {wrong.sum()} of {len(wrong)} rows")


def _beside(ours: Forward, name: str, other: Forward, inputs: list[Tensor]) -> dict[str, float]:
    _check(ours(inputs[0]), other(inputs[0]))
    rounds = [[harness.graph_us(side, inputs) for side in (ours, other)]]
    if max(rounds[0]) > _LONG_US:
        rounds += [[harness.graph_us(side, inputs) for side in (ours, other)] for _ in range(_MORE_ROUNDS)]
    us, other_us = map(mean, zip(*rounds, strict=True))
    return {"us": round(us, 2), f"{name}_us": round(other_us, 2), "speedup": round(other_us / us, 2)}


def top_k(shape: str, tokens: int) -> dict[str, float]:
    """TransformerEngine's fused router, with groups, beside the same steps in torch."""
    from moe_layer.compat.transformer_engine import fused_topk_with_score_function

    experts, k = SHAPES[shape][2:4]
    bias = 0.05 * _draw(experts, dtype=torch.float32)[0]

    def fused(logits: Tensor) -> Tensor:
        return fused_topk_with_score_function(logits, k, False, GROUPS, TOP_GROUPS, SCALE, "sigmoid", bias)[0]

    def steps(logits: Tensor) -> Tensor:
        weights, ids = grouped_top_k(logits, bias, k)
        torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
        return torch.zeros_like(logits).scatter_(1, ids, weights)

    inputs = _draw(tokens, experts, dtype=torch.float32)
    row = _beside(fused, "torch", steps, inputs)
    wall, torch_wall = harness.eager_us(fused, inputs), harness.eager_us(steps, inputs)
    return row | {"eager_us": round(wall, 1), "torch_eager_us": round(torch_wall, 1)}


def route(shape: str, tokens: int) -> dict[str, float]:
    from scripts.benchmark.peers.vllm import topk_softmax

    experts, k = SHAPES[shape][2:4]
    config, inputs = RouterConfig(top_k=k), _draw(tokens, experts, count=16)
    return _beside(lambda x: ops.route(x, config)[1], "vllm", lambda x: topk_softmax(x, k)[0], inputs)


def route_dispatch(shape: str, tokens: int) -> dict[str, float]:
    experts, k = SHAPES[shape][2:4]
    config, inputs = RouterConfig(top_k=k), _draw(tokens, experts, count=16)

    def both(logits: Tensor) -> Tensor:
        return ops.dispatch(ops.route(logits, config)[0], experts).slots

    if not both(inputs[0]).long().equal(ops.route(inputs[0], config)[0].flatten().argsort(stable=True)):
        raise ArithmeticError("wrong output: the slots are not in expert order")
    return {"us": round(harness.graph_us(both, inputs), 2)}


def combine(shape: str, tokens: int) -> dict[str, float]:
    """The combine beside a copy that moves as many bytes, counting those read and those written."""
    hidden, _, experts, k = SHAPES[shape][:4]
    ids, weights = ops.route(_draw(tokens, experts)[0], RouterConfig(top_k=k))
    rows, inputs = ops.dispatch(ids, experts).rows, _draw(tokens * k, hidden, count=2)

    def forward(x: Tensor) -> Tensor:
        return ops.combine(x, rows, weights)

    _check(forward(inputs[0])[-64:], (inputs[0][rows[-64:]] * weights[-64:, :, None]).sum(1))
    us = harness.graph_us(forward, inputs)
    halves = [x.flatten()[: tokens * (k + 1) * hidden // 2] for x in inputs]
    # At some sizes the driver's copy is up to a third slower than a kernel that moves the same bytes.
    copy_us = min(harness.graph_us(copy, halves) for copy in (torch.clone, torch.neg))
    return {"us": round(us, 1), "copy_us": round(copy_us, 1), "of_copy_rate": round(copy_us / us, 3)}


def grouped_gemm(projection: str, shape: str, tokens: int) -> dict[str, float]:
    """One of the layer's GEMMs on rows already in expert order, each input with a routing of its own."""
    layer = harness.load(SHAPES[shape])
    weight = getattr(layer, projection)
    offsets = [ops.dispatch(layer.route(x)[1].int(), len(weight)).offsets for x in layer.inputs(tokens)]
    inputs = _draw(tokens * layer.top_k, weight.shape[2], count=len(offsets))
    starts = dict(zip(inputs, offsets, strict=True))
    ends = {x: runs[1:].clone() for x, runs in starts.items()}
    return _beside(
        lambda x: ops.grouped_gemm(x, weight, starts[x]),
        "torch",
        lambda x: torch._grouped_mm(x, weight.mT, offs=ends[x]),
        inputs,
    )


gemm_gate_up = partial(grouped_gemm, "gate_up")
gemm_down = partial(grouped_gemm, "down")
