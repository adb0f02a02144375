"""Launches what comes before a GEMM of 4-bit weights on FP8 tensor cores. See cutlass_kernels/formats/narrowing.cuh."""

from functools import cache

import torch

from moe_layer.formats.fp8_block import BLOCK
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, device_at
from moe_layer.kernels.gemms import Addresses
from moe_layer.kernels.memory import Matrix, ceil_div
from moe_layer.kernels.packing import Packing
from moe_layer.kernels.source import ELEMENTS, define

_HEADER = "formats/narrowing.cuh"
_UNIT_THREADS, _TOKEN_THREADS = 256, 512


@cache
def units_kernel(packing: Packing, device: Device) -> Kernel:
    arguments = Struct(("P", "scales inverses"), ("i", "octets all_octets depth early"))
    return define("FindUnits", _HEADER, device.arch, arguments, {"Format": packing.source}, threads=_UNIT_THREADS)


@cache
def narrow_kernel(packing: Packing, dtype: torch.dtype, device: Device) -> Kernel:
    arguments = Struct(("P", "x out offsets?"), ("q", "stride"), ("i", "rows width experts? lanes each early?"))
    constants = {"Element": ELEMENTS[dtype], "Format": packing.source}
    return define("NarrowTokens", _HEADER, device.arch, arguments, constants, threads=_TOKEN_THREADS, registers=64)


def launch_units(queue: Queue, weights: Addresses, out: int, early: bool) -> None:
    gemm = weights.gemm
    rows = gemm.experts * gemm.weight_rows
    queue.launch(
        units_kernel(gemm.packing, device_at(queue.device)), ceil_div(rows, _UNIT_THREADS), scales=weights.others[0],
        inverses=out, octets=gemm.weight_rows // 8, all_octets=rows // 8, depth=gemm.depth, early=early,
    )  # fmt: skip


def launch_narrow(
    queue: Queue, x: Matrix, width: int, dtype: torch.dtype, packing: Packing, out: int, **fields: int
) -> Matrix:
    """Writes the rows of `x` as such weights multiply them."""
    (start, rows, stride), lanes = x, min(4 * ceil_div(width, BLOCK), _TOKEN_THREADS)
    each = max(1, 128 // lanes)
    queue.launch(
        narrow_kernel(packing, dtype, device_at(queue.device)), ceil_div(rows, each), 32 * ceil_div(each * lanes, 32),
        x=start, out=out, stride=stride // 2, rows=rows, width=width, lanes=lanes, each=each, **fields,
    )  # fmt: skip
    return out, rows, packing.token_bytes(width)
