"""The launches of one call of a layer, from sizes and addresses alone.

up to 8 tokens:   logits -> strip (top-k, dispatch, GEMMs, combine)
            or:   logits -> stream (top-k, dispatch, GEMMs) -> combine
up to 64 tokens:  logits -> route -> stream (dispatch, GEMMs) -> combine
more:             logits -> route -> prefill.py's launches

With an expert cache, `place` follows the logits or the routing, and the rest is as for given ids.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moe_layer.config import Activation, RouterConfig
from moe_layer.jit.queues import Queue
from moe_layer.kernels.cached import Cache, Spare, launch_place
from moe_layer.kernels.device import device_at
from moe_layer.kernels.gemms import Addresses
from moe_layer.kernels.layer_plan import LayerPlan, Scratch, Shape
from moe_layer.kernels.low_ranks import Factors
from moe_layer.kernels.memory import Matrix, ceil_div
from moe_layer.kernels.packing import launch_quantize
from moe_layer.kernels.prefill import Prefill
from moe_layer.kernels.routing import Linear, launch_logits, logits_quantize, route_blocks, rule_args
from moe_layer.kernels.source import COUNTERS, DTYPE_CODES, RULE_ARGS
from moe_layer.kernels.streamed import Bank, launch_stream
from moe_layer.kernels.strips import launch_strips
from moe_layer.kernels.variants import clear_kernel

_FLOAT32, _INT32 = DTYPE_CODES[torch.float32], DTYPE_CODES[torch.int32]

ADDRESSES = 5  # x, y, scratch, then the given ids and weights, or cuBLAS's logits


class Routed(NamedTuple):
    config: RouterConfig
    selection_bias: int
    linear: Linear | None  # None if the logits are given, dense and in `logits_dtype`
    logits_dtype: int = _FLOAT32


class Given(NamedTuple):
    top_k: int
    ids_dtype: int
    weights_dtype: int


def shape_with(
    dtype: torch.dtype, top_k: int, weights: Sequence[Addresses], cache: Cache | None, factors: Sequence[Factors] = ()
) -> Shape:
    shape = Shape(dtype, top_k, *(each.gemm for each in weights))  # type: ignore[arg-type]
    if factors:
        shape = shape.with_ranks(tuple(each.rank for each in factors))
    if cache is None:
        return shape._replace(down_bias=bool(weights[1].others[2]))
    gate_up, down = (gemm._replace(experts=cache.experts) for gemm in (shape.gate_up, shape.down))
    return shape._replace(gate_up=gate_up, down=down, slots=cache.slots)


class Call(NamedTuple):
    """All that stays the same when a layer is called again on as many tokens."""

    device: int  # its index
    dtype: torch.dtype
    tokens: int
    x_stride: int
    weights: tuple[Addresses, ...]  # gate/up and down, then the shared expert's
    shared_gate: int  # an address
    activation: Activation
    batch_invariant: bool
    routing: Routed | Given
    cache: Cache | None = None  # whose slots `weights` then are
    factors: tuple[Factors, ...] = ()  # with an adapter, gate/up's and down's

    @property
    def shape(self) -> Shape:
        top_k = self.routing.top_k if isinstance(self.routing, Given) else self.routing.config.top_k
        return shape_with(self.dtype, top_k, self.weights, self.cache, self.factors)

    @property
    def groups(self) -> range:
        return self.cache.groups(self.tokens, self.shape.top_k) if self.cache else range(0)

    @property
    def own_logits(self) -> bool:
        return isinstance(self.routing, Routed) and self.routing.linear is not None


def _launch_streams(
    queue: Queue, call: Call, plan: LayerPlan, at: Scratch, x: Matrix, rule: bytes, ids: dict[str, int]
) -> None:
    """From the ids, or the logits, to each expert's outputs and each slot's row among them."""
    shape, (gate_up, down, *shared_weights) = call.shape, call.weights
    (_, _, hidden, _, packing), slots = shape.down, call.tokens * shape.top_k
    source = launch_quantize(queue, x, hidden, call.dtype, packing, at.quantized) if packing.fp8_tokens else x
    routed, shared = Bank(gate_up, down, source, slots, at.activations, at.outputs), None
    if shared_weights:
        shared = Bank(shared_weights[0], shared_weights[1], x, call.tokens, at.shared_activations, at.shared_outputs)
    banks = ((routed, shared),) if len(plan.streams) == 1 else ((routed, None), (None, shared))
    for i, (stream, (first, second)) in enumerate(zip(plan.streams, banks, strict=True)):
        launch_stream(
            queue, stream, first, second, call.activation, rule=rule, **ids, weights=at.weights, rows=at.rows,
            counters=at.counters + 4 * i * plan.counters, partials=at.partials,
        )  # fmt: skip


def enqueue(
    call: Call, plan: LayerPlan, offsets: Scratch, queue: Queue, addresses: Sequence[int], spares: Sequence[Spare] = ()
) -> None:
    start, y, scratch, first, second = addresses
    at = Scratch(*(scratch + offset for offset in offsets))
    routing, tokens, gate = call.routing, call.tokens, call.shared_gate
    _, experts, hidden, _, packing = (shape := call.shape).down
    x, counters = (start, tokens, call.x_stride), {"data": at.counters, "size": plan.cleared}
    quantized = packing.promotes and call.own_logits and logits_quantize(tokens)
    early = bool(plan.tiles and plan.route and packing.fp8_tokens) and not (quantized or call.cache)
    owners = at.owners if call.cache and call.factors else 0

    if isinstance(routing, Given):
        ids, weights = {"ids": first, "ids_dtype": routing.ids_dtype}, (second, routing.weights_dtype)
        rule = RULE_ARGS.pack(tokens=tokens)
    else:
        ids, weights = {"ids": at.ids, "ids_dtype": _INT32}, (at.weights, _FLOAT32)
        config, selection_bias, linear, dtype = routing
        if linear is not None or gate:
            results = {"logits": at.logits, "gate_logits": at.gate_logits, "counters": COUNTERS.pack(**counters)}
            launch_logits(
                queue, x, hidden, call.dtype, linear, gate, **results, quantized=at.quantized if quantized else 0
            )
        logits = first if linear is None else at.logits
        rule = rule_args(
            config, logits=logits, stride=experts, dtype=dtype, tokens=tokens, selection_bias=selection_bias
        )
        if plan.route is not None:
            queue.launch(
                plan.route, route_blocks(tokens, experts), rule=rule, ids=at.ids, weights=at.weights, leads=early
            )

    if plan.place is not None:
        assert call.cache is not None
        launch_place(
            queue, plan.place, call.cache, tokens, shape.top_k, rule=rule, **ids, weights=at.weights, places=at.ids,
            absent=at.absent if call.groups else 0, owners=owners,
            counters=b"" if call.own_logits else COUNTERS.pack(**counters),
        )  # fmt: skip
        ids = {"ids": at.ids, "ids_dtype": _INT32}
    elif plan.cleared and not call.own_logits:
        queue.launch(clear_kernel(device_at(call.device)), ceil_div(plan.cleared, 4096), **counters)
    if plan.strips:
        launch_strips(
            queue, plan.strips, call.weights, x, y, at.counters, call.activation, top_k=shape.top_k, rule=rule,
            **ids, weights=weights[0], weights_dtype=weights[1], gate=at.gate_logits if gate else 0,
            factors=call.factors, owners=owners,
        )  # fmt: skip
        return
    combine: dict[str, Any] = {
        "x": at.outputs, "x_rows": tokens * shape.top_k, "rows": at.rows, "rows_dtype": _INT32, "y": y,
        "weights": weights[0], "weights_dtype": weights[1], "gate": at.gate_logits if gate else 0,
        "shared": at.shared_outputs if len(call.weights) > 2 else 0,
    }  # fmt: skip
    if plan.tiles:
        prefill = Prefill(
            shape, plan, at, x, quantized, call.weights, call.factors, call.activation, ids, combine, early
        )
        return prefill.launch(queue, call.cache, spares)
    assert plan.combine is not None
    _launch_streams(queue, call, plan, at, x, rule, ids)
    plan.combine.launch(queue, tokens, **combine, ready=at.counters + 4 * (plan.counters - 1))
