"""Launches the sort of the slots by expert."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, device_at
from moe_layer.kernels.memory import ceil_div, current_queue
from moe_layer.kernels.source import COUNTERS, DTYPE_CODES, define

# Each block reads every block's histogram, so more blocks soon cost more than they save.
MAX_BLOCKS = 64
# An SM places 32 slots in a time that grows with the experts among them. Up to this product, one block is soonest done.
_SINGLE_BLOCK_WORK = 1024 * 32
# If a thread need not count more slots than this, each block counts them all, which saves a launch.
_COUNTED_IN_A_THREAD = 32
_TABLE_BYTES = 96 * 1024
_ARGS = Struct(
    ("P", "ids block_counts offsets sources rows"),
    (COUNTERS, "counters?"),
    ("i", "ids_dtype slots experts divisor slots_per_warp count_only"),
)


@cache
def dispatch_kernel(device: Device) -> Kernel:
    return define("Dispatch", "routing/dispatch.cuh", device.arch, _ARGS, {}, threads=1024, shared_bytes=_TABLE_BYTES)


def launch_dispatch(queue: Queue, slots: int, experts: int, block_counts: int, **fields: Any) -> None:
    """`fields` are the kernel's other arguments. `block_counts` has room for [MAX_BLOCKS, experts]."""
    warps = min(32, _TABLE_BYTES // (4 * experts) - 2, ceil_div(max(slots, experts), 32))
    few = slots <= _COUNTED_IN_A_THREAD * 32 * min(warps, 16)
    if few and slots * min(max(experts, 8), 32) <= _SINGLE_BLOCK_WORK:
        blocks = 1
    else:
        warps = min(warps, 16) if few else warps
        blocks = min(MAX_BLOCKS, ceil_div(slots, 32 * warps))
    for count_only in (False,) if few else (True, False):
        queue.launch(
            dispatch_kernel(device_at(queue.device)), blocks,
            threads=32 * warps, shared_bytes=4 * experts * (1 if count_only else 2 + warps), count_only=count_only,
            slots=slots, experts=experts, slots_per_warp=32 * ceil_div(slots, 32 * warps * blocks),
            block_counts=0 if few else block_counts, **fields,
        )  # fmt: skip


def dispatch(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots, ids = ids.numel(), ids.contiguous()
    sizes = (MAX_BLOCKS * num_experts, num_experts + 1, slots, ids.shape)
    counts, offsets, sources, rows = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
    launch_dispatch(
        current_queue(ids.get_device()), slots, num_experts, ids=ids.data_ptr(), ids_dtype=DTYPE_CODES[ids.dtype],
        block_counts=counts.data_ptr(), offsets=offsets.data_ptr(), sources=sources.data_ptr(), rows=rows.data_ptr(),
        divisor=1,
    )  # fmt: skip
    return offsets, sources, rows
