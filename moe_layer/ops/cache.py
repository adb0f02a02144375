"""One layer's expert cache: its slots, and their agreement with the weights in host memory."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from moe_layer.errors import InputError, UnsupportedError
from moe_layer.jit.pinning import pinned_bytes
from moe_layer.ops.turns import in_turn
from moe_layer.torch_internals import version_of
from moe_layer.weights import (
    CachedWeights,
    ExpertWeights,
    LowRanks,
    adapted,
    in_format,
    low_ranks_in,
    room_for,
    tensors_of,
)

# An operator cannot take an object, so it takes a number.
CACHES: WeakValueDictionary[int, "ExpertCache"] = WeakValueDictionary()
_handles = itertools.count()


def host_like(blank: Tensor, device: torch.device) -> Tensor:
    """Uninitialised host memory of that shape and dtype, which kernels on `device` can read."""
    with torch.inference_mode(False):  # or torch would not count its changes
        if device.type != "cuda":
            return torch.empty(blank.shape, dtype=blank.dtype, device="cpu")
        memory = pinned_bytes(blank.nbytes, torch.cuda.current_device() if device.index is None else device.index)
        return torch.empty(0, dtype=blank.dtype, device="cpu").set_(memory.untyped_storage()).resize_(blank.shape)


def at_home(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor's values in memory such as `host_like` gives: where they are, or else a copy."""
    if tensor.ndim == 3 and not tensor.is_contiguous() and tensor.mT.is_contiguous():
        return at_home(tensor.mT, device).mT
    usable = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_inference()
    if usable and (device.type != "cuda" or tensor.is_pinned()):
        return tensor.detach()
    return host_like(tensor, device).copy_(tensor.detach())


def _layout(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


class ExpertCache:
    """It holds `slots` experts on `device`, from its first use on."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self.slots, self.device, self.handle = slots, device, next(_handles)
        self.weights: CachedWeights | None = None
        self._given: list[Tensor] = []  # held, so that no other tensor comes to lie where they do
        self._marks: Any = None
        CACHES[self.handle] = self

    @contextmanager
    def using(self, experts: ExpertWeights, device: torch.device) -> Iterator[CachedWeights]:
        """A turn at the cache, whose slots then hold values of `experts` as they are now, and have their format.

        They have an adapter's factors too, which are never cached: those go by the expert, not by the slot.
        """
        if device != self.device:
            raise InputError(f"x is on {device}, but the expert cache is on {self.device}; move them to one device")
        given = tensors_of(experts)
        with in_turn(device):
            marks = _layout(given), [version_of(tensor) for tensor in given], device
            if self.weights is None or marks != self._marks:
                self._marks = None  # in case of an interrupt
                self._fill(adapted(experts, LowRanks()))
                self._marks, self._given = marks, [tensor.detach() for tensor in given]
            assert self.weights is not None
            own, format = self.weights, experts.down.format
            if own.slots.down.format != format:  # with `fp8_activations`, it goes by the call
                own = own._replace(host=in_format(own.host, format), slots=in_format(own.slots, format))
            if any(low_ranks := low_ranks_in(experts)):
                own = own._replace(slots=adapted(own.slots, low_ranks))
            yield own

    def _fill(self, experts: ExpertWeights) -> None:
        """With the first experts. Weights that changed in place keep their slots, for a graph that reads those."""
        device, old = self.device, self.weights
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("cached experts have changed or are new, so call them once before a capture")
        self.wait()
        with torch.inference_mode(False), torch.no_grad():
            host = ExpertWeights(*(each.map(lambda tensor: at_home(tensor, device)) for each in experts))
            count, counts = len(host.down.weight), torch.zeros(2, dtype=torch.int64, device=device)
            if count < self.slots:
                raise InputError(f"the expert cache has {self.slots} slots, but there are now only {count} experts")
            if old is None or old.table.device != device or _layout(tensors_of(old.host)) != _layout(tensors_of(host)):
                counts = counts if old is None else old.counts.to(device)
                old = self.weights = None  # before the new slots are allocated
                table = torch.empty(2 * count + 1, dtype=torch.int32, device=device)
                old = CachedWeights(host, room_for(host, self.slots, device), table, counts)
            for slots, source in zip(tensors_of(old.slots), tensors_of(host), strict=True):
                slots.copy_(source[: self.slots])
            old.table.zero_()[:count] = -1
            old.table[: self.slots] = torch.arange(self.slots, device=device)
        self.weights = old

    def assumed(self) -> tuple[Any, ...]:
        """While this stays the same, so do the addresses that a call reads."""
        return self.handle, self.device, self.weights, [version_of(tensor) for tensor in self._given]

    def wait(self) -> None:
        """Until no kernel reads the host's memory, so that it may change or be freed."""
        if self.weights is not None and self.weights.table.is_cuda:
            torch.cuda.synchronize(self.weights.table.device)

    def counts(self, reset: bool) -> tuple[int, int, int]:
        """The hits, the misses and the bytes that those moved."""
        if (weights := self.weights) is None:
            return 0, 0, 0
        with in_turn(weights.counts.device):
            hits, misses = weights.counts.tolist()
            if reset:
                weights.counts.zero_()
        return hits, misses, misses * sum(tensor.nbytes for tensor in tensors_of(weights.host)) // weights.experts
