"""Where an adapter's factors lie, and the kernel that shrinks a GEMM's rows by them. See cutlass_kernels/adapter."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.formats import LowRank
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, device_at
from moe_layer.kernels.memory import Matrix, ceil_div, held_address
from moe_layer.kernels.source import ELEMENTS, Constants, define

_CHUNK_RANKS = 16
_OCTETS = 8

_FACTOR = Struct(("P", "data"), ("q", "expert_stride"), ("i", "rank_stride"))
LOW_RANK = Struct((_FACTOR, "a b"), ("P", "owners thin"), ("f", "scale"), ("i", "rank wide interleaved"))


class Factors(NamedTuple):
    """Where a `LowRank` lies. By default, that of a projection that the adapter leaves out."""

    a: bytes = b""
    b: bytes = b""
    scale: float = 0.0
    rank: int = 0
    wide: bool = False
    interleaved: bool = False

    def arguments(self, thin: int, owners: int) -> bytes:
        return LOW_RANK.pack(**self._asdict(), thin=thin, owners=owners)


def thin_bytes(rank: int) -> int:
    """Of one row."""
    return 2 * _CHUNK_RANKS * ceil_div(rank, _CHUNK_RANKS)


def _locate(factor: Tensor, dtype: torch.dtype, copies: list[Tensor]) -> bytes:
    """`factor` is [E, rank, width]."""
    (across, down, along), item = factor.stride(), factor.itemsize
    fits = factor.dtype is dtype and along == 1 and not (factor.data_ptr() | item * (across | down)) % 16
    usable = factor if fits and down < 2**31 else factor.new_empty(factor.shape, dtype=dtype).copy_(factor)
    start = held_address(factor, usable, copies)
    return _FACTOR.pack(data=start, expert_stride=usable.stride(0), rank_stride=usable.stride(1))


def locate_factors(low_rank: LowRank | None, dtype: torch.dtype, copies: list[Tensor]) -> Factors:
    """The kernels read `dtype` and fp32 in place, if each rank's values are adjacent. Any other factor is copied."""
    if low_rank is None:
        return Factors()
    a, b, scale, interleaved = low_rank
    wide = a.dtype is torch.float32
    places = (_locate(factor, torch.float32 if wide else dtype, copies) for factor in (a, b.mT))
    return Factors(next(places), next(places), scale, a.shape[1], wide, interleaved)


@cache
def shrink_kernel(dtype: torch.dtype, device: Device) -> Kernel:
    arguments = Struct(
        (LOW_RANK, "low_rank"), ("P", "input sources offsets"), ("I", "in_stride"), ("i", "depth experts")
    )
    constants: Constants = {"Element": ELEMENTS[dtype], "kOctets": _OCTETS}
    # Loads in flight need room in L1.
    return define("Shrink", "adapter/shrink.cuh", device.arch, arguments, constants, threads=256, carve_out=False)


def launch_shrink(
    queue: Queue, factors: Factors, dtype: torch.dtype, source: Matrix, depth: int, thin: int, owners: int, rows: int,
    offsets: int, experts: int, sources: int = 0,
) -> bytes:  # fmt: skip
    """Returns the argument with which a GEMM of the same rows expands the thin values."""
    low_rank = factors.arguments(thin, owners)
    if blocks := (experts + ceil_div(rows, 8 * _OCTETS)) * ceil_div(factors.rank, _CHUNK_RANKS):
        queue.launch(
            shrink_kernel(dtype, device_at(queue.device)), blocks, low_rank=low_rank, input=source[0], sources=sources,
            offsets=offsets, in_stride=source[2], depth=depth, experts=experts,
        )  # fmt: skip
    return low_rank
