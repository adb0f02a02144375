"""Launches the expert cache's kernels. See cutlass_kernels/cache."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from moe_layer.config import Activation, RouterConfig
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.pinning import device_address
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, device_at
from moe_layer.kernels.gemms import Addresses, locate_experts
from moe_layer.kernels.memory import ceil_div
from moe_layer.kernels.routing import lanes_per_token, rule_constants
from moe_layer.kernels.source import COUNTERS, RULE_ARGS, Constants, define
from moe_layer.weights import (
    DECAY_SHIFT,
    DECODE_IDS,
    USE,
    CachedWeights,
    ExpertWeights,
    is_decode,
    room_for,
    tensors_of,
)

_THREADS, _MOST_PLANES, _CHUNK_UNITS = 512, 10, 256
_COPYING_BLOCKS = 16  # an SM reads about 10 GB/s from the host
_SPARE_BYTES = 256 << 20

_PLANE = Struct(("P", "host? slots?"), ("q", "units?"), ("i", "vectors? first_chunk"))
_PLANES = Struct((_PLANE, f"planes[{_MOST_PLANES}]"), ("i", "chunks"))
_PLACE = Struct(
    (_PLANES, "planes"), (RULE_ARGS, "rule"), ("P", "ids weights places absent owners table counts"),
    (COUNTERS, "counters"), ("i", "ids_dtype experts slots top_k admits"),
)  # fmt: skip
_FETCH = Struct((_PLANES, "planes"), ("P", "offsets absent counts"), ("i", "experts slots first size"))


def overflows(experts: int, slots: int, tokens: int, top_k: int) -> bool:
    """Whether some of a call's experts may get no slot."""
    return slots < experts and (tokens * top_k > slots or not is_decode(tokens, top_k))


def place_routes(experts: int, tokens: int, top_k: int) -> bool:
    """Whether `place` routes too. Each of its blocks routes every token, which pays only if that takes one round."""
    return is_decode(tokens, top_k) and tokens * lanes_per_token(experts) <= _THREADS


class Cache(NamedTuple):
    """Where a `CachedWeights` lies."""

    experts: int
    slots: int
    host: tuple[tuple[int, int], ...]  # each tensor's address, and its bytes for one expert
    planes: bytes  # from the host to the slots
    table: int
    counts: int

    @property
    def spare_experts(self) -> int:
        """As many as a call's scratch memory may hold."""
        return max(2, min(_SPARE_BYTES // sum(size for _, size in self.host), self.slots))

    def groups(self, tokens: int, top_k: int) -> range:
        """Where a call cuts the absent experts.

        The last group's GEMMs overlap no copy, so a prompt has several. In decode, each one's launches cost more.
        """
        if not overflows(self.experts, self.slots, tokens, top_k):
            return range(0)
        absent = self.experts - self.slots
        size = absent if is_decode(tokens, top_k) else ceil_div(absent, 4)
        most = self.spare_experts if size == absent <= self.spare_experts else self.spare_experts // 2
        return range(0, absent, min(size, most, _THREADS))


class Spare(NamedTuple):
    """Scratch memory for one group of absent experts."""

    tensors: ExpertWeights
    located: tuple[Addresses, ...]
    planes: bytes


def _planes(host: Sequence[tuple[int, int]], slots: ExpertWeights) -> bytes:
    packed, chunks = b"", 0
    for (start, size), tensor in zip(host, tensors_of(slots), strict=True):
        vectors = (start | size | tensor.data_ptr()) % 16 == 0
        units = size // 16 if vectors else size
        packed += _PLANE.pack(host=start, slots=tensor.data_ptr(), units=units, vectors=vectors, first_chunk=chunks)
        chunks += ceil_div(units, _CHUNK_UNITS)
    return _PLANES.pack(planes=packed + _PLANE.pack(first_chunk=chunks) * (_MOST_PLANES - len(host)), chunks=chunks)


_located = WeakIdKeyDictionary()  # by the table, which is made anew whenever a tensor moves


def locate_cache(weights: CachedWeights) -> Cache:
    if (at := _located.get(weights.table)) is None:
        index = weights.table.get_device()
        host = tuple((device_address(t.data_ptr(), index), t.nbytes // len(t)) for t in tensors_of(weights.host))
        slots, addresses = len(weights.slots.down.weight), (weights.table.data_ptr(), weights.counts.data_ptr())
        at = _located[weights.table] = Cache(weights.experts, slots, host, _planes(host, weights.slots), *addresses)
    return at


def spares_for(
    at: Cache, groups: range, slots: ExpertWeights, activation: Activation, dtype: torch.dtype
) -> list[Spare]:
    """Some are filled while another is read. More than two keep the link busy while the slots' own GEMMs run."""
    rooms = [room_for(slots, groups.step, slots.down.weight.device) for _ in groups[: at.spare_experts // groups.step]]
    return [Spare(room, locate_experts(room, activation, dtype, []), _planes(at.host, room)) for room in rooms]


@cache
def place_kernel(router: tuple[RouterConfig, int] | None, device: Device) -> Kernel:
    """`router` is the rule and the number of experts, if the kernel routes."""
    constants: Constants = {"kMaxIds": DECODE_IDS, "kUse": USE, "kDecayShift": DECAY_SHIFT}
    constants = {**constants, "Router": "void" if router is None else rule_constants(*router)}
    return define("Place", "cache/place.cuh", device.arch, _PLACE, constants, threads=_THREADS)


@cache
def fetch_kernel(device: Device) -> Kernel:
    return define("Fetch", "cache/fetch.cuh", device.arch, _FETCH, {}, threads=_THREADS, registers=64)


def launch_place(queue: Queue, kernel: Kernel, at: Cache, tokens: int, top_k: int, **fields: Any) -> None:
    admits = is_decode(tokens, top_k)
    blocks = _COPYING_BLOCKS if admits else min(ceil_div(tokens * top_k, _THREADS), device_at(queue.device).sms)
    queue.launch(
        kernel, blocks, planes=at.planes, table=at.table, counts=at.counts, experts=at.experts, slots=at.slots,
        top_k=top_k, admits=admits, **fields,
    )  # fmt: skip


def _launch_fetch(queue: Queue, at: Cache, planes: bytes, group: range, counted: bool, **fields: int) -> None:
    queue.launch(
        fetch_kernel(device_at(queue.device)), _COPYING_BLOCKS, planes=planes, counts=at.counts if counted else 0,
        experts=at.experts, slots=at.slots, first=group.start, size=len(group), **fields,
    )  # fmt: skip


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def launch_groups(
    queue: Queue,
    at: Cache,
    groups: range,
    slots: Sequence[Addresses],
    spares: Sequence[Spare],
    multiply: Callable[[Queue, Sequence[Addresses], range], None],
    counted: bool,
    **fields: int,
) -> None:
    """Calls `multiply(queue, weights, places)` for the slots, then for each group of absent experts.

    The copies stay on the caller's stream, so that each gets its SMs before the GEMMs beside it take them all.
    """
    if not groups:
        if counted:
            _launch_fetch(queue, at, at.planes, groups, counted, **fields)
        return multiply(queue, slots, range(at.slots))
    own, side = torch.cuda.current_stream(queue.device), _side_stream(queue.device)
    beside, read = Queue(queue.device, side.cuda_stream), list[torch.cuda.Event]()
    side.wait_stream(own)
    try:
        for turn, first in enumerate(groups):
            spare, group = spares[turn % len(spares)], range(first, min(first + groups.step, groups.stop))
            if turn >= len(spares):
                own.wait_event(read[turn - len(spares)])
            _launch_fetch(queue, at, spare.planes, group, counted and not turn, **fields)
            if not turn:
                multiply(beside, slots, range(at.slots))
            side.wait_stream(own)
            multiply(beside, spare.located, range(at.slots + group.start, at.slots + group.stop))
            read.append(side.record_event())
    finally:
        own.wait_stream(side)
