"""Launches the weighted sum of each token's rows."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, NotCovered, device_at
from moe_layer.kernels.memory import address, ceil_div, current_queue, dense
from moe_layer.kernels.source import DTYPE_CODES, ELEMENTS, Constants, define

_THREADS = 128
_LOADS_IN_FLIGHT = 8  # in each thread
_MAX_BATCH = 10
_ARGS = Struct(
    ("P", "x rows weights bias? ids? shared? gate? ready? y"),
    ("i", "rows_dtype weights_dtype ids_dtype? x_rows experts? top_k vectors spans first_vector end_vector early?"),
)


class Combine(NamedTuple):
    kernel: Kernel
    top_k: int
    vectors: int  # in a row
    span: int  # the vectors of a block

    def launch(self, queue: Queue, tokens: int, part: range | None = None, **fields: int) -> None:
        """`part` is the vectors to sum, if not all."""
        part = part or range(self.vectors)
        spans = ceil_div(len(part), self.span)
        threads = min(_THREADS, 32 * ceil_div(len(part) * _THREADS, 32 * spans * self.span))
        queue.launch(
            self.kernel, tokens * spans, threads, top_k=self.top_k, vectors=self.vectors, spans=spans,
            first_vector=part.start, end_vector=part.stop, **fields,
        )  # fmt: skip


@cache
def plan_combine(dtype: torch.dtype, hidden: int, top_k: int, vectorized: bool, bias: bool, device: Device) -> Combine:
    width = 16 // dtype.itemsize if vectorized else 1
    batch = ceil_div(top_k, ceil_div(top_k, _MAX_BATCH)) if top_k else 1
    vectors = max(1, min(4, _LOADS_IN_FLIGHT // batch))
    constants: Constants = {
        "Element": ELEMENTS[dtype],
        "kWidth": width,
        "kBatch": batch,
        "kVectors": vectors,
        "kBias": bias,
    }
    kernel = define("Combine", "combine.cuh", device.arch, _ARGS, constants, threads=_THREADS, carve_out=False)
    return Combine(kernel, top_k, hidden // width, vectors * _THREADS)


def combine(x: Tensor, rows: Tensor, weights: Tensor, bias: Tensor | None = None, ids: Tensor | None = None) -> Tensor:
    if x.dtype not in ELEMENTS:
        raise NotCovered(f"the combine kernel takes float32, bfloat16 and float16, not {x.dtype}")
    index, hidden, (tokens, top_k) = x.get_device(), x.shape[1], rows.shape
    x, rows, weights, bias, ids = x.contiguous(), rows.contiguous(), slot_weights(weights), dense(bias), dense(ids)
    vectorized = (hidden * x.itemsize | x.data_ptr() | address(bias)) % 16 == 0
    plan = plan_combine(x.dtype, hidden, top_k, vectorized, bias is not None, device_at(index))
    y = x.new_empty((tokens, hidden))
    if y.numel():
        plan.launch(
            current_queue(index), tokens, x=x.data_ptr(), x_rows=len(x), y=y.data_ptr(),
            rows=rows.data_ptr(), rows_dtype=DTYPE_CODES[rows.dtype],
            weights=weights.data_ptr(), weights_dtype=DTYPE_CODES[weights.dtype],
            ids=address(ids), ids_dtype=0 if ids is None else DTYPE_CODES[ids.dtype],
            bias=address(bias), experts=0 if bias is None else len(bias),
        )  # fmt: skip
    return y


def slot_weights(weights: Tensor) -> Tensor:
    """`weights` as the kernel can read them."""
    return (weights if weights.dtype in ELEMENTS else weights.float()).contiguous()
