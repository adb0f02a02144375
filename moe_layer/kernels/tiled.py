"""Launches the tile kernel, alone and as both GEMMs of an expert."""

from functools import lru_cache

import torch
from torch import Tensor

from moe_layer.config import Activation
from moe_layer.jit.launch import tensor_map
from moe_layer.jit.queues import Queue
from moe_layer.kernels import planner
from moe_layer.kernels.arguments import Matrix, address, current_queue, dense, matrix, vector_rows
from moe_layer.kernels.combining import combine
from moe_layer.kernels.device import NotCovered, device_at
from moe_layer.kernels.projections import SLAB_ROW_BYTES, Bound, bind, bind_experts, bind_shared
from moe_layer.kernels.routing import launch_logits
from moe_layer.kernels.variants import TOKEN_BOX, clear_kernel
from moe_layer.weights import ExpertWeights, SharedWeights

_MAX_INPUT_BYTES = 2**36  # the gather counts 16-byte units in 32 bits


@lru_cache(maxsize=1024)
def _token_map(index: int, source: Matrix, row_bytes: int) -> bytes:
    start, rows, stride = source
    return tensor_map(index, start, (row_bytes, rows), (stride,), (SLAB_ROW_BYTES, TOKEN_BOX))


def launch_tile(
    queue: Queue,
    plan: planner.TilePlan,
    weight: Bound,
    bias: int,
    source: Matrix,
    out: int,
    rows: int,
    counter: int,
    *,
    offsets: int = 0,
    gather: int = 0,
    activation: Activation | None = None,
    zero_rest: bool = False,
) -> None:
    """`counter` is the address of an int that an earlier kernel has cleared."""
    _, experts, columns, depth, packing = weight.projection
    start, source_rows, stride = source
    if source_rows * stride >= _MAX_INPUT_BYTES:
        raise NotCovered("the GEMM kernels need an input that spans less than 64 GiB")
    tokens = b"" if plan.variant.gather else _token_map(queue.device, source, depth * (2 - packing.fp8))
    limit, slope = (0.0, 0.0) if activation is None else (activation.limit or 0.0, activation.slope or 0.0)
    queue.launch(
        plan.kernel, plan.blocks, weight.descriptions[plan.variant.slabs],
        start, out, bias, stride, source_rows, columns, depth, 0,
        tokens, plan.weight_policy, limit, slope, offsets, gather, counter, experts, rows, plan.tile_rows, plan.band,
        plan.sweeps, zero_rest,
    )  # fmt: skip


def _gemm(
    x: Tensor,
    weight: Bound,
    bias: Tensor | None,
    offsets: Tensor | None,
    gather: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    index, rows = x.get_device(), len(x if gather is None else gather)
    out = x.new_empty((rows, weight.projection.columns))
    if not rows:
        return out
    device, queue = device_at(index), current_queue(index)
    plan = planner.plan_tile(weight.projection, planner.size_class(rows), gather is not None, x.dtype, device)
    x, bias, offsets, gather = vector_rows(x), dense(bias), dense(offsets), dense(gather)
    counter = x.new_empty(1, dtype=torch.int32)
    queue.launch(clear_kernel(device), 1, counter.data_ptr(), 1)
    launch_tile(
        queue, plan, weight, address(bias), matrix(x), out.data_ptr(), rows, counter.data_ptr(),
        offsets=address(offsets), gather=address(gather), activation=activation, zero_rest=True,
    )  # fmt: skip
    return out


def grouped_gemm(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, gather: Tensor | None) -> Tensor:
    return _gemm(x, bind(weight), bias, offsets, gather)


def ffn(x: Tensor, offsets: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    if experts.format is not None:
        raise NotCovered("packed experts run on the kernels only as a whole layer")
    gate_up, down = bind_experts(experts, activation, x.dtype)
    return _gemm(_gemm(x, gate_up, experts.gate_up_bias, offsets, None, activation), down, experts.down_bias, offsets)


def shared(x: Tensor, shared: SharedWeights, activation: Activation, batch_invariant: bool) -> Tensor:
    """The tile kernel is batch-invariant in any case."""
    gate_up, down = bind_shared(shared, activation)
    x = vector_rows(x)
    y = _gemm(_gemm(x, gate_up, None, None, None, activation), down, None, None)
    if shared.gate is None or not len(x):
        return y
    gate, gates = vector_rows(shared.gate), x.new_empty((len(x), 1), dtype=torch.float32)
    queue = current_queue(x.get_device())
    launch_logits(queue, matrix(x), x.shape[1], x.dtype, None, 0, gate.data_ptr(), gates.data_ptr())
    return combine(y, torch.arange(len(x), device=x.device)[:, None], gates.sigmoid())
