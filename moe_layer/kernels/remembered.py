"""Remembers a call of few tokens, and repeats it without checking or planning it again.

Without a CUDA graph, the host's time is most of a decode step's. A call's checks and launches depend only on where the
weights lie and on shapes, dtypes and options, so a later call that agrees in all of those needs neither. No tensor and
no data is kept.

A call is found by its description. That takes long to build, so it is built only when torch's guards cannot tell that
the call is like the last one on the same weights.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layer.config import Activation, RouterConfig
from moe_layer.jit.queues import Recording
from moe_layer.kernels import planner
from moe_layer.torch_internals import allocator, current_stream, tensor_guard
from moe_layer.weights import Fields

_MOST_CALLS = 4096


class Launches(NamedTuple):
    recording: Recording
    scratch: int  # its length, in x's dtype
    device: int


class _Last(NamedTuple):
    """The last call that was repeated on some weights."""

    settings: Hashable
    are_alike: Callable[..., bool]
    requires_grad: bool
    allocate: Callable[[Tensor], tuple[Tensor, Tensor]]  # the result and the scratch
    recording: Recording
    device: int


# A call's inputs; its weights; x's size and the weights' addresses, with None for an absent one; and its settings.
Key = tuple[tuple[Tensor, ...], list[Tensor], tuple[int | None, ...], Hashable]

_described: dict[Hashable, Launches] = {}
_last: dict[Hashable, _Last] = {}


def key_of(
    inputs: tuple[Tensor, ...],
    experts: Fields,
    activation: Activation,
    router: Fields = (),
    config: RouterConfig | None = None,
    shared: Fields | None = None,
) -> Key | None:
    """`inputs` are x [..., H], and the ids and weights unless there is a router. They may move between calls."""
    (gate_up, down), weights = experts, []
    try:
        places: list[int | None] = [inputs[0].numel()]
        for weight in router + gate_up[:5] + down[:5] + (shared or ()):
            if weight is None:
                places.append(None)
            else:
                weights.append(weight)
                places.append(weight.data_ptr())
    except (AttributeError, RuntimeError):  # the checks will name what is wrong
        return None
    return inputs, weights, tuple(places), (config, activation, gate_up[5:8], down[5:8])


def _description(key: Key) -> Hashable | None:
    """What a call's checks and launches depend on, if it could be repeated."""
    inputs, weights, places, settings = key
    try:
        x, hidden = inputs[0], inputs[0].shape[-1]
        if x.numel() > planner.STREAM_TOKENS * hidden:
            return None
        parts: list[Any] = [places, settings, hidden]
        for tensor in inputs:
            if not tensor.is_contiguous():
                return None
            parts += tensor is x or tensor.shape, tensor.dtype, tensor.get_device()
        for weight in weights:
            parts += weight.shape, weight.stride(), weight.dtype
    except (AttributeError, IndexError, RuntimeError):
        return None
    return tuple(parts)


def _keep(calls: dict[Hashable, Any], name: Hashable, call: object) -> None:
    if len(calls) >= _MOST_CALLS:
        calls.clear()
    calls[name] = call


def remember(key: Key | None, launches: Launches) -> None:
    if key is not None and (description := _description(key)) is not None:
        _keep(_described, description, launches)


def forget() -> None:
    _described.clear()
    _last.clear()


def _look_up(key: Key) -> _Last | None:
    """A guard also holds the thread's modes, such as autocast. So it is made here, and not inside a launcher."""
    inputs, weights, places, settings = key
    if not _described or (launches := _described.get(_description(key))) is None:
        return None
    tensors, (recording, scratch, device) = (*inputs, *weights), launches
    requires_grad = any(tensor.requires_grad for tensor in tensors)
    last = _Last(settings, tensor_guard(tensors), requires_grad, allocator(inputs[0], scratch), recording, device)
    _keep(_last, places, last)
    return last


def repeat(key: Key | None) -> Tensor | None:
    """The result of a call whose arguments nobody has checked, if such a call is remembered."""
    if key is None:
        return None
    inputs, weights, places, settings = key
    last = _last.get(places)
    if last is None or last.settings != settings or not last.are_alike(*inputs, *weights):
        last = _look_up(key)
        if last is None:
            return None
    (_, _, requires_grad, allocate, recording, device), x = last, inputs[0]
    if (requires_grad and torch.is_grad_enabled()) or (start := x.data_ptr()) % 16:
        return None
    y, scratch = allocate(x)
    ids, shares = (inputs[1].data_ptr(), inputs[2].data_ptr()) if len(inputs) > 1 else (0, 0)
    recording.repeat(current_stream(device), (start, y.data_ptr(), scratch.data_ptr(), ids, shares))
    return y
