"""All the kernels of one call of a layer, and where they keep their scratch memory. It touches no GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moe_layer import settings
from moe_layer.config import MoEConfig, RouterConfig
from moe_layer.formats import Format
from moe_layer.jit import KernelSpec
from moe_layer.jit.launch import Kernel
from moe_layer.kernels import planner
from moe_layer.kernels.cached import fetch_kernel, overflows, place_kernel, place_routes
from moe_layer.kernels.cohorts import keys_kernel, lists_at, spread_kernel
from moe_layer.kernels.combining import Combine, plan_combine
from moe_layer.kernels.device import H100, Device, check_gemm
from moe_layer.kernels.dispatching import MAX_BLOCKS, dispatch_kernel
from moe_layer.kernels.gemms import Gemm, Op
from moe_layer.kernels.low_ranks import shrink_kernel, thin_bytes
from moe_layer.kernels.memory import ceil_div, lay_out
from moe_layer.kernels.narrowing import narrow_kernel, units_kernel
from moe_layer.kernels.packing import DENSE, packing_of, quantize_kernel
from moe_layer.kernels.planner import Overlap, StreamPlan, TilePlan
from moe_layer.kernels.routing import logits_block_tokens, logits_kernel, logits_quantize, route_kernel
from moe_layer.kernels.strips import StripPlan, plan_strips
from moe_layer.kernels.variants import STREAM_SLOTS, clear_kernel


class Shape(NamedTuple):
    """What the planner knows of a layer."""

    dtype: torch.dtype
    top_k: int
    gate_up: Gemm
    down: Gemm
    shared_gate_up: Gemm | None = None
    shared_down: Gemm | None = None
    slots: int = 0  # of an expert cache
    down_bias: bool = False
    ranks: tuple[int, ...] = ()  # with an adapter, gate/up's and down's

    def with_ranks(self, ranks: tuple[int, ...]) -> "Shape":
        gate_up, down = (gemm._replace(op=gemm.op._replace(adapted=bool(ranks))) for gemm in (self.gate_up, self.down))
        return self._replace(gate_up=gate_up, down=down, ranks=ranks)

    @property
    def rounds_apart(self) -> bool:
        """Whether a launch of its own turns the activations into FP8.

        No tile sees enough of a row to give it one scale, and an adapter reads the 16-bit values.
        """
        return self.down.packing.narrows or (self.down.packing.promotes and bool(self.ranks))

    @property
    def activation_bytes(self) -> int:
        """Of a row that the first GEMM writes."""
        return 2 * self.down.depth if self.rounds_apart else self.down.packing.token_bytes(self.down.depth)


class LayerPlan(NamedTuple):
    strips: StripPlan | None  # which leaves no streams, tiles, route or combine
    streams: tuple[StreamPlan, ...]  # one; or, for packed experts, a second for the dense shared expert
    tiles: tuple[TilePlan, ...]  # without streams: gate/up and down, then the shared expert's
    route: Kernel | None  # if top-k is a launch of its own
    combine: Combine | None
    counters: int  # of each launch of the strip or the stream kernel
    kernels: tuple[Kernel, ...]  # all that a call may launch
    place: Kernel | None = None  # with an expert cache
    overlap: Overlap | None = None

    @property
    def by_cohorts(self) -> bool:
        """Which leaves no combine."""
        return any(tile.variant.cohorts for tile in self.tiles)

    def tile_launches(self, groups: int) -> int:
        """`groups` are those of the experts that a cache lacks."""
        return len(self.tiles) + bool(self.overlap) + 2 * groups

    @property
    def cleared(self) -> int:
        """The ints that a call's first kernel clears. The tile kernel's counters are left to the dispatch."""
        return self.counters * (1 if self.strips else len(self.streams))


class Scratch(NamedTuple):
    """Byte offsets into a call's one allocation."""

    counters: int
    logits: int
    gate_logits: int
    ids: int
    weights: int
    absent: int
    owners: int
    rows: int
    sources: int
    offsets: int
    block_counts: int
    partials: int
    cohorts: int
    gate_up_units: int
    down_units: int
    quantized: int
    thin: int
    narrowed: int
    activations: int
    outputs: int
    shared_activations: int
    shared_outputs: int
    size: int


def _plan_streams(shape: Shape, tokens: int, router: RouterConfig | None, device: Device) -> tuple[StreamPlan, ...]:
    dtype, top_k, gate_up, down, shared_gate_up, shared_down, *_ = shape
    calls = [((gate_up, gate_up, down, down), top_k, router)]
    if shared_gate_up and shared_down and down.packing is DENSE:
        calls = [((shared_gate_up, gate_up, shared_down, down), top_k, router)]
    elif shared_gate_up and shared_down:
        calls.append(((shared_gate_up, shared_gate_up, shared_down, shared_down), 0, None))
    plans = [planner.plan_stream(gemms, tokens, top_k, rule, dtype, device) for gemms, top_k, rule in calls]
    return () if None in plans else tuple(filter(None, plans))


def _plan_cached(
    shape: Shape, tokens: int, router: RouterConfig | None, batch_invariant: bool, device: Device
) -> LayerPlan:
    """The experts get places in place of ids. If some may have no slot, the tile kernel takes them in groups."""
    experts = shape.down.experts
    if not (grouped := overflows(experts, shape.slots, tokens, shape.top_k)):
        gate_up, down = (gemm._replace(experts=shape.slots) for gemm in (shape.gate_up, shape.down))
        # With a slot each, no expert ever moves.
        shape = shape._replace(gate_up=gate_up, down=down, slots=shape.slots * (shape.slots < experts))
    plan = _plan_experts(shape, tokens, None, batch_invariant or grouped, device)
    routes = router is not None and place_routes(experts, tokens, shape.top_k)
    place = place_kernel((router, experts) if router and routes else None, device)
    route = route_kernel(router, experts, device) if router and not routes else None
    return plan._replace(route=route, place=place, kernels=(*plan.kernels, place, fetch_kernel(device)))


def _plan_tiles(shape: Shape, tokens: int, batch_invariant: bool, combine: Combine, device: Device) -> LayerPlan:
    dtype, top_k, gate_up, down, shared_gate_up, shared_down, slots, down_bias, ranks = shape
    gemms = [(gate_up, tokens * top_k, True), (down, tokens * top_k, False)]
    gemms += [(gemm, tokens, False) for gemm in (shared_gate_up, shared_down) if gemm]
    tiles = [planner.plan_tile(gemm, rows, gather, dtype, device) for gemm, rows, gather in gemms]
    # A cohort's bits depend on the batch and on the experts' numbers, and its sums take nothing of one expert's own.
    apart = batch_invariant or slots or shared_down or down_bias or ranks or down.packing.scales_sums
    if not apart and (joined := planner.plan_cohorts(down, tokens, top_k, dtype, device)):
        more = keys_kernel(device), spread_kernel(dtype, down.packing.fp8_tokens, device), dispatch_kernel(device)
        return LayerPlan(None, (), (tiles[0], joined), None, None, 0, (tiles[0].kernel, joined.kernel, *more))
    kernels = (dispatch_kernel(device), *(tile.kernel for tile in tiles), combine.kernel)
    kernels += (shrink_kernel(dtype, device),) if ranks else ()
    overlap = None if slots else planner.plan_overlap(down, tokens, top_k, tiles[1], device)
    return LayerPlan(None, (), tuple(tiles), None, combine, 0, kernels, overlap=overlap)


def _plan_experts(
    shape: Shape, tokens: int, router: RouterConfig | None, batch_invariant: bool, device: Device
) -> LayerPlan:
    """The decode kernels cut the depth according to the batch, so a batch-invariant call takes the tile kernel.

    So does an adapted one that is too long for the strip kernel, since the rows are shrunk between the two GEMMs.
    """
    dtype, top_k, gate_up, down, shared_gate_up, shared_down, *_ = shape
    four, packing = (shared_gate_up, gate_up, shared_down, down), down.packing
    may_decode = not (batch_invariant or packing.narrows)
    strips = plan_strips(four, tokens, top_k, router, dtype, device, *shape.ranks[1:]) if may_decode else None
    if strips and (shape.ranks or planner.choose_strips(four, tokens, top_k, device)):
        return LayerPlan(strips, (), (), None, None, strips.cleared_bytes // 4, (clear_kernel(device), strips.kernel))
    combine = plan_combine(dtype, down.columns, top_k, True, False, device)
    if streams := _plan_streams(shape, tokens, router, device) if may_decode and not shape.ranks else ():
        kernels = (clear_kernel(device), *(stream.kernel for stream in streams), combine.kernel)
        plan = LayerPlan(None, streams, (), None, combine, 3 + STREAM_SLOTS + 2 * streams[0].max_parts, kernels)
    else:
        plan = _plan_tiles(shape, tokens, batch_invariant, combine, device)
    route = None if router is None or (streams and streams[0].routes) else route_kernel(router, down.experts, device)
    rounding = [quantize_kernel(dtype, device)] * packing.promotes
    rounding += [units_kernel(packing, device), narrow_kernel(packing, dtype, device)] if packing.narrows else []
    return plan._replace(route=route, kernels=(*plan.kernels, *rounding))


def plan_layer(
    shape: Shape, tokens: int, router: RouterConfig | None, batch_invariant: bool, device: Device
) -> LayerPlan:
    """`tokens` is a size class, and `router` None if the ids are given."""
    plan = (_plan_cached if shape.slots else _plan_experts)(shape, tokens, router, batch_invariant, device)
    quantizes = shape.down.packing.promotes and logits_quantize(tokens)
    kinds = dict.fromkeys((False, quantizes)) if router else {}  # the first serves a shared gate beside cuBLAS
    logits = [logits_kernel(shape.dtype, logits_block_tokens(tokens), device, kind) for kind in kinds]
    return plan._replace(kernels=(*plan.kernels, *filter(None, [plan.route]), *logits))


def _token_bytes(shape: Shape) -> tuple[int, ...]:
    """A token's share of the buffers from `quantized` on. A spread row takes the place of its outputs."""
    _, _, hidden, width, packing = shape.down
    routed = (
        packing.token_bytes(hidden) * packing.fp8_tokens,
        shape.top_k * thin_bytes(max(shape.ranks, default=0)),
        shape.top_k * packing.token_bytes(width) * shape.rounds_apart,
        shape.top_k * shape.activation_bytes,
        2 * shape.top_k * hidden,
    )
    return (*routed, 2 * shape.shared_down.depth, 2 * hidden) if shape.shared_down else (*routed, 0, 0)


def _unit_bytes(shape: Shape) -> list[int]:
    return [4 * gemm.experts * gemm.weight_rows * gemm.packing.narrows for gemm in (shape.gate_up, shape.down)]


def scratch_for(shape: Shape, plan: LayerPlan, tokens: int, own_logits: bool, groups: int = 0) -> Scratch:
    """`groups` are those of the experts that a cache lacks."""
    experts, slots, counters = shape.down.experts, tokens * shape.top_k, plan.cleared or plan.tile_launches(groups)
    owners = experts * bool(plan.place and shape.ranks)
    if plan.strips:
        used = {"counters": counters, "logits": tokens * experts * own_logits, "gate_logits": tokens}
        used |= {"ids": slots, "weights": slots, "owners": owners} if plan.place else {}
        return Scratch(*lay_out(*(4 * used.get(name, 0) for name in Scratch._fields[:-1])))
    partial_rows = max((2 * stream.max_parts * stream.variant.weight_rows for stream in plan.streams), default=0)
    words: tuple[int, ...] = (counters, tokens * experts * own_logits, tokens, slots, slots, experts * bool(groups))
    words += (owners, slots, slots, experts + 1)
    sizes = [4 * count for count in (*words, MAX_BLOCKS * experts, partial_rows * ceil_div(tokens, 8) * 8)]
    sizes.append(lists_at(0, tokens).end * plan.by_cohorts)
    return Scratch(*lay_out(*sizes, *_unit_bytes(shape), *(tokens * size for size in _token_bytes(shape))))


def count_pieces(shape: Shape, tokens: int) -> int:
    """The equal pieces that an input is cut into, so that scratch memory stays under MOE_LAYER_SCRATCH_MIB."""
    experts = shape.down.experts
    fixed = 4 * (MAX_BLOCKS + 3) * experts + sum(_unit_bytes(shape)) + lists_at(0, 0).end + 12288
    each = sum(_token_bytes(shape)) + 4 * (experts + 4 * shape.top_k + 5)
    # Smaller pieces would go to the stream kernel, which has scratch of its own.
    most = min(max((settings.scratch_bytes() - fixed) // each, 2 * planner.STREAM_TOKENS + 2), 2**30 // shape.top_k)
    return ceil_div(tokens, most)


def shape_of(config: MoEConfig, dtype: torch.dtype, format: Format | None = None) -> Shape:
    """The shape of a `MoELayer`."""
    hidden, op = config.hidden_size, Op(config.resolved_activation.name)
    packing = DENSE if format is None else packing_of(format, format.scale_dtype(dtype))
    banks = [(config.num_experts, config.intermediate_size, packing)]
    if config.shared_intermediate_size:
        banks.append((1, config.shared_intermediate_size, DENSE))
    gemms: list[Any] = []
    for experts, width, packing in banks:
        check_gemm(dtype, hidden, width)
        gemms += [
            Gemm(op, experts, width, hidden, packing),
            Gemm(Op(), experts, hidden, width, packing),
        ]
    return Shape(dtype, config.router.top_k, *gemms)._replace(down_bias=config.expert_bias)


def size_classes(most: int) -> Iterator[int]:
    tokens = 1
    while tokens <= most:
        yield tokens
        tokens = planner.size_class(tokens + 1)


def kernels_of(shape: Shape, router: RouterConfig | None, batch_invariant: bool, device: Device) -> tuple[Kernel, ...]:
    """Those of such a call on any number of tokens."""
    plans = (plan_layer(shape, tokens, router, batch_invariant, device) for tokens in size_classes(2**20))
    return tuple(dict.fromkeys(kernel for plan in plans for kernel in plan.kernels))


def kernels_for(config: MoEConfig, dtype: torch.dtype, device: Device, format: Format | None = None) -> list[Kernel]:
    """Every kernel that the planner can pick for this layer and for each of its parts alone, cached or not."""
    shape = shape_of(config, dtype, format)
    routed = shape._replace(top_k=1 if config.weight_inputs else shape.top_k, shared_gate_up=None, shared_down=None)
    kernels = [
        kernel
        for call, router in ((shape, config.router), (routed, None))
        for batch_invariant in (False, True)
        for kernel in kernels_of(call, router, batch_invariant, device)
    ]
    for call, router in ((shape, config.router), (routed, None)):
        kernels += kernels_of(call._replace(slots=config.num_experts), router, False, device)
    if config.shared_gate:
        kernels.append(plan_combine(dtype, config.hidden_size, 1, True, False, device).kernel)
    return list(dict.fromkeys(kernels))


def specs_for(
    config: MoEConfig, dtype: torch.dtype, device: Device = H100, format: Format | None = None
) -> list[KernelSpec]:
    """What to compile ahead of time. It serves every card of this architecture, on which the costs may differ."""
    cards = (device._replace(option=option) for option in range(planner.MOST_OPTIONS))
    return list(dict.fromkeys(kernel.spec for card in cards for kernel in kernels_for(config, dtype, card, format)))
