"""Runs a whole layer, with its router or on given ids."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from moe_layer import jit
from moe_layer.config import Activation, MoEConfig, RouterConfig
from moe_layer.formats import Format
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Listing, Ready, Recording
from moe_layer.kernels import layer_plan, planner
from moe_layer.kernels.cached import Cache, locate_cache, spares_for
from moe_layer.kernels.call import ADDRESSES, Call, Given, Routed, enqueue, shape_with
from moe_layer.kernels.combining import slot_weights
from moe_layer.kernels.device import NotCovered, device_at
from moe_layer.kernels.gemms import Addresses, locate_experts, locate_shared
from moe_layer.kernels.layer_plan import LayerPlan, Scratch, Shape
from moe_layer.kernels.low_ranks import Factors, locate_factors
from moe_layer.kernels.memory import current_queue, dense_address, held_address, vector_rows
from moe_layer.kernels.remembered import Key, Launches, key_of, remember
from moe_layer.kernels.routing import cublas_logits, own_linear
from moe_layer.kernels.source import DTYPE_CODES
from moe_layer.torch_internals import current_stream
from moe_layer.weights import CachedWeights, ExpertWeights, RouterWeights, SharedWeights, low_ranks_in

_kernels_of = lru_cache(maxsize=64)(layer_plan.kernels_of)


@lru_cache(maxsize=1024)
def _plan(shape: Shape, size_class: int, router: RouterConfig | None, batch_invariant: bool, index: int) -> LayerPlan:
    plan = layer_plan.plan_layer(shape, size_class, router, batch_invariant, device_at(index))
    jit.build([kernel.spec for kernel in plan.kernels])  # together, so that they compile in parallel
    return plan


@lru_cache(maxsize=4096)
def _prepare(call: Call) -> tuple[LayerPlan, Scratch, Recording | None]:
    shape, tokens = call.shape, call.tokens
    size_class = tokens if tokens <= planner.STREAM_TOKENS else planner.size_class(tokens)
    router = call.routing.config if isinstance(call.routing, Routed) else None
    plan = _plan(shape, size_class, router, call.batch_invariant, call.device)
    scratch = layer_plan.scratch_for(shape, plan, tokens, call.own_logits, len(call.groups))
    # The tile kernel's tensor maps hold scratch addresses, which a recording cannot move.
    recording = None if plan.tiles else Recording(call.device, ADDRESSES, partial(enqueue, call, plan, scratch))
    return plan, scratch, recording


@lru_cache(maxsize=1024)  # a loop's allocations tend to come back to the same addresses
def _listed(call: Call, addresses: tuple[int, ...]) -> list[Ready]:
    return Listing(call.device, partial(enqueue, call, *_prepare(call)[:2]), addresses).launches


def _run(
    call: Call, x: Tensor, y: Tensor, given: tuple[int, int], experts: ExpertWeights,
    key: Callable[[], Key | None] | None,
) -> None:  # fmt: skip
    """`key` gives the one to remember the call by. It is None if the call does more than launch kernels."""
    plan, offsets, recording = _prepare(call)
    scratch = x.new_empty(offsets.size // 2)
    addresses = (x.data_ptr(), y.data_ptr(), scratch.data_ptr(), *given)
    if call.cache and (groups := call.groups):  # no list can hold its two streams
        spares = spares_for(call.cache, groups, experts, call.activation, call.dtype)
        return enqueue(call, plan, offsets, current_queue(call.device), addresses, spares)
    if recording is None:
        queue = current_queue(call.device)
        for ready in _listed(call, addresses):
            queue.submit(ready)
        return
    recording.repeat(current_stream(call.device), addresses)
    if key is not None and call.cache is None and not call.factors:
        remember(key(), Launches(recording, len(scratch), call.device))


def _pieces(
    weights: tuple[Addresses, ...], top_k: int, cache: Cache | None, factors: tuple[Factors, ...], *tensors: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors with a row for each token, x first, so that each piece's scratch memory stays under the cap."""
    tokens, count = tensors[0].shape[0], 1
    if tokens > planner.STREAM_TOKENS:
        count = layer_plan.count_pieces(shape_with(tensors[0].dtype, top_k, weights, cache, factors), tokens)
    if count > 1:
        yield from zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True)
    elif tokens:
        yield tensors


def _factors(experts: ExpertWeights, dtype: torch.dtype, copies: list[Tensor]) -> tuple[Factors, ...]:
    low_ranks = low_ranks_in(experts)
    return tuple(locate_factors(each, dtype, copies) for each in low_ranks) if any(low_ranks) else ()


def _tokens(x: Tensor) -> tuple[int, torch.dtype, int, int]:
    """The fields of a Call that come from x."""
    return x.get_device(), x.dtype, x.shape[0], 2 * x.stride(0)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, activation: Activation, batch_invariant: bool,
    cached: CachedWeights | None = None,
) -> Tensor:  # fmt: skip
    """With `cached`, `experts` are its slots. So they are in `moe` and `layer_kernels`."""
    copies: list[Tensor] = []
    located, top_k, y = locate_experts(experts, activation, x.dtype, copies), ids.shape[1], x.new_empty(x.shape)
    key, cache = partial(key_of, (x, ids, weights), experts, activation), cached and locate_cache(cached)
    factors = _factors(experts, x.dtype, copies)
    for rows, out, chosen, shares in _pieces(
        located, top_k, cache, factors, vector_rows(x), y, ids.contiguous(), slot_weights(weights)
    ):
        given = Given(top_k, DTYPE_CODES[chosen.dtype], DTYPE_CODES[shares.dtype])
        call = Call(*_tokens(rows), located, 0, activation, batch_invariant, given, cache, factors)
        as_is = shares is weights
        _run(call, rows, out, (chosen.data_ptr(), shares.data_ptr()), experts, key if as_is and not copies else None)
    return y


def moe(
    x: Tensor,
    router: RouterWeights,
    config: RouterConfig,
    experts: ExpertWeights,
    shared: SharedWeights | None,
    activation: Activation,
    batch_invariant: bool,
    cached: CachedWeights | None = None,
) -> Tensor:
    copies: list[Tensor] = []
    located, gate = locate_experts(experts, activation, x.dtype, copies), 0
    if shared is not None:
        located += locate_shared(shared, activation)
        gate = 0 if shared.gate is None else held_address(shared.gate, vector_rows(shared.gate), copies)
    selection_bias, y = dense_address(router.selection_bias, copies), x.new_empty(x.shape)
    key, cache = partial(key_of, (x,), experts, activation, router, config, shared), cached and locate_cache(cached)
    factors = _factors(experts, x.dtype, copies)
    for rows, out in _pieces(located, config.top_k, cache, factors, vector_rows(x), y):
        if linear := own_linear(rows, router, config, batch_invariant, copies):
            routed, given = Routed(config, selection_bias, linear), 0
        else:
            logits = cublas_logits(rows, router, config)
            routed, given = Routed(config, selection_bias, None, DTYPE_CODES[logits.dtype]), logits.data_ptr()
        call = Call(*_tokens(rows), located, gate, activation, batch_invariant, routed, cache, factors)
        _run(call, rows, out, (given, 0), experts, key if linear and not copies else None)
    return y


def layer_kernels(
    config: RouterConfig,
    experts: ExpertWeights,
    shared: SharedWeights | None,
    activation: Activation,
    dtype: torch.dtype,
    batch_invariant: bool,
    cached: CachedWeights | None = None,
) -> tuple[Kernel, ...]:
    """All that `moe` can launch with these weights; none if it would raise `NotCovered`."""
    try:
        located = locate_experts(experts, activation, dtype, []) + (locate_shared(shared, activation) if shared else ())
    except NotCovered:
        return ()
    shape = shape_with(dtype, config.top_k, located, cached and locate_cache(cached), _factors(experts, dtype, []))
    return _kernels_of(shape, config, batch_invariant, device_at(experts.down.weight.get_device()))


def warmup(config: MoEConfig, dtype: torch.dtype, device: torch.device, format: Format | None = None) -> None:
    """Compiles and loads every kernel that this layer can need."""
    index = torch.cuda.current_device() if device.index is None else device.index
    kernels = layer_plan.kernels_for(config, dtype, device_at(index), format)
    jit.build([kernel.spec for kernel in kernels])
    for kernel in kernels:
        kernel.load(index)
