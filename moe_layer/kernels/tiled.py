"""Launches the tile kernel, alone and as both GEMMs of an expert."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from moe_layer.config import Activation
from moe_layer.formats import Projection
from moe_layer.formats.fp8_block import BLOCK
from moe_layer.jit.launch import tensor_map
from moe_layer.jit.queues import Queue
from moe_layer.kernels import planner
from moe_layer.kernels.combining import combine
from moe_layer.kernels.device import NotCovered, device_at
from moe_layer.kernels.gemms import SLAB_ROW_BYTES, Addresses, locate, locate_experts, locate_shared, tuning
from moe_layer.kernels.memory import Matrix, address, current_queue, dense, matrix, vector_rows
from moe_layer.kernels.narrowing import launch_narrow, launch_units
from moe_layer.kernels.packing import launch_quantize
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
    weights: Addresses,
    source: Matrix,
    out: int,
    activation: Activation | None = None,
    columns: range | None = None,
    blocks: int = 0,
    **fields: Any,
) -> None:
    """`fields` are the kernel's other arguments. `claimed` is the address of an int that an earlier kernel cleared."""
    (_, experts, all_columns, depth, packing), (_, source_rows, stride) = weights.gemm, source
    if plan.variant.cohorts or packing.narrows:  # whose inputs are padded to whole steps
        depth = plan.variant.padded(depth) * (experts if plan.variant.cohorts else 1)
    columns = columns or range(all_columns)
    if source_rows * stride >= _MAX_INPUT_BYTES:
        raise NotCovered("the GEMM kernels need an input that spans less than 64 GiB")
    queue.launch(
        plan.kernel, blocks or plan.blocks, gemm=weights.arguments(plan.variant.slabs, source, out),
        tokens=b"" if plan.variant.gather else _token_map(queue.device, source, depth * packing.token_item),
        tuning=tuning(plan.weight_policy, activation), tile_rows=plan.tile_rows, band=plan.band,
        sweeps=plan.sweeps, head_start=weights.head_start(plan.head_start * (len(columns) == all_columns), plan.blocks),
        first_column=columns.start, columns=len(columns), **fields,
    )  # fmt: skip


def _gemm(
    x: Tensor,
    weights: Addresses,
    offsets: Tensor | None,
    gather: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    index, rows = x.get_device(), len(x if gather is None else gather)
    out = x.new_empty((rows, weights.gemm.columns))
    if not rows:
        return out
    device, queue = device_at(index), current_queue(index)
    plan = planner.plan_tile(weights.gemm, planner.size_class(rows), gather is not None, x.dtype, device)
    x, offsets, gather, counter = vector_rows(x), dense(offsets), dense(gather), x.new_empty(1, dtype=torch.int32)
    source, packing, units = matrix(x), weights.gemm.packing, None
    if packing.fp8_tokens:
        quantized = x.new_empty((len(x), packing.token_bytes(x.shape[1])), dtype=torch.uint8)
        quantize = launch_narrow if packing.narrows else launch_quantize
        source = quantize(queue, source, x.shape[1], x.dtype, packing, quantized.data_ptr())
    if packing.narrows:
        units = x.new_empty((weights.gemm.experts, weights.gemm.weight_rows), dtype=torch.float32)
        launch_units(queue, weights, units.data_ptr(), early=False)
    queue.launch(clear_kernel(device), 1, data=counter.data_ptr(), size=1)
    launch_tile(
        queue, plan, weights, source, out.data_ptr(), activation,
        rows=rows, claimed=counter.data_ptr(), offsets=address(offsets), sources=address(gather), zero_rest=True,
        experts=weights.gemm.experts, inverses=address(units),
    )  # fmt: skip
    return out


def grouped_gemm(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, gather: Tensor | None) -> Tensor:
    copies: list[Tensor] = []
    return _gemm(x, locate(Projection(weight, bias=bias), x.dtype, copies), offsets, gather)


def project(x: Tensor, offsets: Tensor, projection: Projection) -> Tensor:
    copies: list[Tensor] = []
    weights = locate(projection, x.dtype, copies)
    ragged = weights.gemm.packing.promotes and weights.gemm.columns % (2 * BLOCK)
    if projection.halves > 1 and (ragged or projection.global_scales is not None):
        raise NotCovered("the GEMM kernels keep a gate's scales apart from its up's only under an activation of ours")
    return _gemm(x, weights, offsets)


def ffn(x: Tensor, offsets: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    if experts.down.format is not None:
        raise NotCovered("packed experts run on the kernels only as a whole layer")
    copies: list[Tensor] = []
    gate_up, down = locate_experts(experts, activation, x.dtype, copies)
    return _gemm(_gemm(x, gate_up, offsets, None, activation), down, offsets)


def shared(x: Tensor, shared: SharedWeights, activation: Activation, batch_invariant: bool) -> Tensor:
    """The tile kernel is batch-invariant in any case."""
    gate_up, down = locate_shared(shared, activation)
    x = vector_rows(x)
    y = _gemm(_gemm(x, gate_up, None, None, activation), down, None)
    if shared.gate is None or not len(x):
        return y
    gate, gates = vector_rows(shared.gate), x.new_empty((len(x), 1), dtype=torch.float32)
    queue = current_queue(x.get_device())
    launch_logits(queue, matrix(x), x.shape[1], x.dtype, None, gate=gate.data_ptr(), gate_logits=gates.data_ptr())
    return combine(y, torch.arange(len(x), device=x.device)[:, None], gates.sigmoid())
