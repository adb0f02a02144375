"""What a backward differentiates in place of the experts: stages whose gradients run in our kernels too.

Autograd would follow the reference's loops over the experts and the slots, with several launches for each.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer import kernels, reference
from moe_layer.config import Activation
from moe_layer.formats import LowRank, Projection
from moe_layer.formats.base import chunks
from moe_layer.ops.choice import run_backward
from moe_layer.ops.operator import refuse_second_derivative
from moe_layer.reference import pipeline
from moe_layer.reference.rows import run_bounds, take_rows
from moe_layer.weights import ExpertWeights

_MOST_GROUPS = 1023  # of torch's grouped GEMM
_RANK_STEP = 8  # the GEMM kernels take widths that are multiples of this


class _Runs(NamedTuple):
    """Each expert's rows, worked out once for all of a call's products."""

    bounds: Tensor  # [E + 1], ascending
    empty: Tensor  # [E, 1, 1]


def _runs(bounds: Tensor) -> _Runs:
    return _Runs(bounds, bounds.diff().eq(0).view(-1, 1, 1))


def _multiply(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    return run_backward(kernels.grouped_gemm, reference.grouped_gemm, x, weight, offsets, bias, None)


def _input_gradient(grad: Tensor, bounds: Tensor, projection: Projection) -> Tensor:
    """No kernel sums over the rows of packed weights, so a few experts at a time are expanded."""
    if projection.format is None:
        return _multiply(grad, projection.weight.mT, bounds)
    found, starts = grad.new_zeros(len(grad), projection.shape[2]), bounds.tolist()
    for experts in chunks(projection.weight):
        own = slice(experts.start, experts.stop + 1)
        if (first := starts[own][0]) < (end := starts[own][-1]):
            dense = projection.select(experts).dequantize().to(grad.dtype)
            found[first:end] = _multiply(grad[first:end], dense.mT, bounds[own] - first)
    return found


def _weight_gradient(grad: Tensor, x: Tensor, runs: _Runs) -> Tensor:
    """`grad[run].T @ x[run]` of each run. Our kernels have one depth for all experts, so this is torch's product."""
    bounds, empty = runs
    aligned = not (grad.data_ptr() | x.data_ptr() | x.itemsize * (grad.shape[1] | x.shape[1])) % 16
    if aligned and len(x) > 1 and len(bounds) <= _MOST_GROUPS and x.dtype is torch.bfloat16:
        found = F.grouped_mm(grad.mT, x, offs=bounds)[1:]  # the first group is the rows before any run
        return found.masked_fill_(empty, 0)
    return torch.stack([grad[first:end].mT @ x[first:end] for first, end in pairwise(bounds.tolist())])


class _Product(torch.autograd.Function):
    """`weight` and `bias` are the projection's, where autograd can see them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, runs: _Runs, projection: Projection, read: bool
    ) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None)
        ctx.projection, ctx.runs = projection, runs
        if not read:
            return x.new_empty(len(x), weight.shape[1])
        if projection.format is None:
            return _multiply(x, weight, runs.bounds, bias)
        return run_backward(kernels.project, pipeline.project, x, runs.bounds, projection)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        grad, runs = grad.contiguous(), ctx.runs
        return (
            _input_gradient(grad, runs.bounds, ctx.projection) if for_x else None,
            _weight_gradient(grad, x.contiguous(), runs) if for_weight else None,
            _weight_gradient(grad, grad.new_ones(len(x), 8), runs)[..., 0] if for_bias else None,
            None, None, None,
        )  # fmt: skip


def _project(x: Tensor, runs: _Runs, projection: Projection, read: bool = True) -> Tensor:
    """Unless the values are `read`, the result serves only to be differentiated."""
    if projection.format and any(each.requires_grad for each in projection._replace(bias=None).tensors().values()):
        return pipeline.project(x, runs.bounds, projection)  # its scales learn
    result: Tensor = _Product.apply(x, projection.weight, projection.bias, runs, projection, read)
    return result


def project(x: Tensor, offsets: Tensor, projection: Projection) -> Tensor:
    return _project(x, _runs(run_bounds(offsets, len(x))), projection, read=False)


def grouped_gemm(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, gather: Tensor | None) -> Tensor:
    return project(x if gather is None else take_rows(x, gather), offsets, Projection(weight, bias=bias))


def _dense(factor: Tensor, like: Tensor) -> Tensor:
    """In one copy at most: `to` alone keeps the strides of a tensor that has the dtype."""
    return factor.to(like, memory_format=torch.contiguous_format).contiguous()


def add_low_rank(
    y: Tensor, x: Tensor, low_rank: LowRank | None, interleaved: bool, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`y`, a projection of `x`, with an adapter's share. `multiply(rows, weight)` is a grouped GEMM."""
    if low_rank is None:
        return y
    a, b, scale, _ = low_rank
    if spare := -a.shape[1] % _RANK_STEP:
        a, b = F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, spare))
    share = multiply(multiply(x, _dense(a, x)), _dense(b, x))
    return pipeline.add_low_rank(y, share, low_rank, interleaved, scale)


def _ffn(x: Tensor, runs: _Runs, experts: ExpertWeights, activation: Activation) -> Tensor:
    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        return _project(rows, runs, Projection(weight))

    def adapted(rows: Tensor, projection: Projection) -> Tensor:
        y = _project(rows, runs, projection._replace(low_rank=None))
        return add_low_rank(y, rows, projection.low_rank, projection.interleaved, multiply)

    gate_up, down = experts
    return adapted(reference.activate(adapted(x, gate_up), activation, gate_up.interleaved), down)


def ffn(x: Tensor, offsets: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    return _ffn(x, _runs(run_bounds(offsets, len(x))), experts, activation)


class _Gather(torch.autograd.Function):
    """Each row's token. Its gradient is a combine."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        ones = torch.ones(rows.shape, device=rows.device)
        return run_backward(kernels.combine, reference.combine, grad, rows, ones, None, None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, weights: Tensor, slots: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(outputs, weights, slots, tokens, rows)
        return run_backward(kernels.combine, reference.combine, outputs, rows, weights, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative(ctx)
        (outputs, weights, slots, tokens, rows), (for_outputs, for_weights, *_) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        spread = grad.index_select(0, tokens).to(torch.promote_types(grad.dtype, torch.float32))
        return (
            (spread * weights.flatten().index_select(0, slots)[:, None]).to(grad.dtype) if for_outputs else None,
            torch.where(rows >= 0, (spread * outputs).sum(1)[rows], 0) if for_weights else None,
            None, None, None,
        )  # fmt: skip


def routed(x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    offsets, slots, rows = run_backward(kernels.dispatch, reference.dispatch, ids, len(experts.down.weight))
    slots = slots.clamp(min=0)  # no product reads the rows past the last run
    tokens = slots // ids.shape[1]
    outputs = _ffn(_Gather.apply(x, tokens, rows), _runs(offsets), experts, activation)
    result: Tensor = _Combine.apply(outputs, weights, slots, tokens, rows)
    return result
