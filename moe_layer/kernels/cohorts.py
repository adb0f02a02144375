"""The plan for thin experts, whose down GEMM sums over a token's experts. See cutlass_kernels/gemm/spread.cuh."""

from functools import cache
from typing import Any, NamedTuple

import torch

from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, device_at
from moe_layer.kernels.dispatching import MAX_BLOCKS, launch_dispatch
from moe_layer.kernels.gemms import Gemm
from moe_layer.kernels.memory import Matrix, ceil_div, lay_out
from moe_layer.kernels.source import DTYPE_CODES, ELEMENTS, Constants, define
from moe_layer.kernels.variants import COHORTS, Variant

MOST_EXPERTS = 32  # and slots of a token: each has a lane
_KEYS, _KEY_THREADS, _SPREAD_TOKENS = 256, 128, 8
_HEADER = "gemm/spread.cuh"


class Lists(NamedTuple):
    """Where the sort and the cohorts' members lie in scratch memory."""

    keys: int
    order: int
    places: int
    members: int
    offsets: int
    block_counts: int
    end: int


def lists_at(start: int, tokens: int) -> Lists:
    words = (tokens, tokens, tokens, ceil_div(tokens, _SPREAD_TOKENS), _KEYS + 1, MAX_BLOCKS * _KEYS)
    return Lists(*(start + offset for offset in lay_out(*(4 * count for count in words))))


@cache
def keys_kernel(device: Device) -> Kernel:
    arguments = Struct(("P", "ids keys"), ("i", "ids_dtype tokens top_k experts"))
    return define("CohortKeys", _HEADER, device.arch, arguments, {}, threads=_KEY_THREADS)


@cache
def spread_kernel(dtype: torch.dtype, fp8: bool, device: Device) -> Kernel:
    arguments = Struct(
        ("P", "activations ids weights rows order out members"),
        ("i", "ids_dtype weights_dtype tokens top_k experts cohort_tokens in_bytes in_stride part_bytes out_stride"),
    )
    constants: Constants = {"Element": ELEMENTS[dtype], "kFp8": fp8}
    return define("Spread", _HEADER, device.arch, arguments, constants, threads=32 * _SPREAD_TOKENS)


def launch_sort(queue: Queue, at: Lists, tokens: int, **fields: int) -> None:
    kernel = keys_kernel(device_at(queue.device))
    queue.launch(kernel, ceil_div(tokens, _KEY_THREADS), keys=at.keys, tokens=tokens, **fields)
    launch_dispatch(
        queue, tokens, _KEYS, at.block_counts, ids=at.keys, ids_dtype=DTYPE_CODES[torch.int32], divisor=1,
        offsets=at.offsets, sources=at.order, rows=at.places,
    )  # fmt: skip


def launch_spread(
    queue: Queue, at: Lists, down: Gemm, variant: Variant, dtype: torch.dtype, activations: Matrix, out: int,
    tokens: int, **fields: Any,
) -> tuple[Matrix, bytes]:  # fmt: skip
    """The down GEMM's input, and its argument `cohorts`."""
    packing, depth = down.packing, variant.padded(down.depth)
    stride = packing.token_bytes(down.experts * depth)
    queue.launch(
        spread_kernel(dtype, packing.fp8_tokens, device_at(queue.device)), ceil_div(tokens, _SPREAD_TOKENS),
        activations=activations[0], in_stride=activations[2], in_bytes=down.depth * packing.token_item, out=out,
        part_bytes=depth * packing.token_item, out_stride=stride, order=at.order, members=at.members, tokens=tokens,
        experts=down.experts, **fields,
    )  # fmt: skip
    return (out, tokens, stride), COHORTS.pack(members=at.members, order=at.order, experts=down.experts)
