"""The launches of a call that takes the tile kernel, from the ids to y.

plain:       dispatch -> gate/up -> down -> combine
overlapped:  dispatch -> gate/up -> down, first columns -> down, the rest, beside the combine of the first -> combine
by cohorts:  sort tokens -> dispatch -> gate/up -> spread -> down

With an adapter, `shrink` comes before each of the routed GEMMs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from moe_layer.config import Activation
from moe_layer.jit.queues import Queue
from moe_layer.kernels.cached import Cache, Spare, launch_groups
from moe_layer.kernels.cohorts import launch_sort, launch_spread, lists_at
from moe_layer.kernels.dispatching import launch_dispatch
from moe_layer.kernels.gemms import Addresses
from moe_layer.kernels.layer_plan import LayerPlan, Scratch, Shape
from moe_layer.kernels.low_ranks import Factors, launch_shrink
from moe_layer.kernels.memory import Matrix
from moe_layer.kernels.narrowing import launch_narrow, launch_units
from moe_layer.kernels.packing import launch_quantize
from moe_layer.kernels.source import COUNTERS
from moe_layer.kernels.tiled import launch_tile
from moe_layer.weights import is_decode


@dataclass
class Prefill:
    shape: Shape
    plan: LayerPlan
    at: Scratch
    x: Matrix
    quantized: bool  # whether the logits kernel has written x in FP8
    weights: Sequence[Addresses]  # gate/up and down, then the shared expert's
    factors: Sequence[Factors]  # with an adapter, gate/up's and down's
    activation: Activation
    ids: dict[str, int]  # their address and dtype
    combine: dict[str, Any]  # that kernel's arguments
    early: bool  # whether what reads only x and the weights may run beside the routing

    def __post_init__(self) -> None:
        self.tokens, self.dtype, self.packing = self.x[1], self.shape.dtype, self.shape.down.packing
        self.slots, self.claims, self.source = self.tokens * self.shape.top_k, 0, self.x

    def launch(self, queue: Queue, cache: Cache | None, spares: Sequence[Spare]) -> None:
        shape, plan, at, tokens = self.shape, self.plan, self.at, self.tokens
        groups = cache.groups(tokens, shape.top_k) if cache else range(0)
        if plan.by_cohorts:
            sizes = {"top_k": shape.top_k, "experts": shape.down.experts}
            launch_sort(queue, lists_at(at.cohorts, tokens), tokens, **self.ids, **sizes)
        launch_dispatch(
            queue, self.slots, shape.down.experts, **self.ids, divisor=shape.top_k, block_counts=at.block_counts,
            offsets=at.offsets, sources=at.sources, rows=at.rows,
            counters=COUNTERS.pack(data=at.counters, size=plan.tile_launches(len(groups))),
        )  # fmt: skip
        if self.quantized:
            self.source = at.quantized, tokens, self.packing.token_bytes(shape.gate_up.depth)
        elif self.packing.fp8_tokens:
            self.source = self._round(queue, self.x, shape.gate_up.depth, at.quantized, early=self.early)
        if len(self.weights) > 2:  # first, since the combine may start before the routed experts end
            self._shared(queue)
        if cache is None:
            self._routed(queue, self.weights, range(shape.down.experts))
        else:
            lists, counted = {"offsets": at.offsets, "absent": at.absent}, not is_decode(tokens, shape.top_k)
            launch_groups(queue, cache, groups, self.weights, spares, self._routed, counted, **lists)
        if plan.combine is not None:
            rest = range(plan.overlap.columns // 8 if plan.overlap else 0, plan.combine.vectors)
            plan.combine.launch(queue, tokens, rest, **self.combine)

    def _tile(self, queue: Queue, index: int, weights: Addresses, source: Matrix, out: int, **fields: Any) -> None:
        """Each launch claims its tiles from a counter of its own."""
        activation = None if index % 2 else self.activation
        claimed, self.claims = self.at.counters + 4 * self.claims, self.claims + 1
        launch_tile(queue, self.plan.tiles[index], weights, source, out, activation, claimed=claimed, **fields)

    def _round(self, queue: Queue, rows: Matrix, width: int, out: int, **fields: int) -> Matrix:
        """To FP8."""
        launch = launch_narrow if self.packing.narrows else launch_quantize
        return launch(queue, rows, width, self.dtype, self.packing, out, **fields)

    def _shrink(self, queue: Queue, index: int, source: Matrix, places: range, **fields: int) -> bytes:
        """Returns that GEMM's `low_rank`."""
        if not self.factors:
            return b""
        at, factors, depth = self.at, self.factors[index], self.weights[index].gemm.depth
        owners = at.owners + 4 * places.start if self.plan.place else 0
        return launch_shrink(queue, factors, self.dtype, source, depth, at.thin, owners, self.slots, **fields)

    def _shared(self, queue: Queue) -> None:
        at, (gate_up, down) = self.at, self.weights[2:]
        launch = partial(self._tile, queue, rows=self.tokens, experts=1)
        launch(2, gate_up, self.x, at.shared_activations)
        launch(3, down, (at.shared_activations, self.tokens, 2 * down.gemm.depth), at.shared_outputs)

    def _routed(self, queue: Queue, weights: Sequence[Addresses], places: range) -> None:
        """Both GEMMs of a run of experts."""
        at, plan, packing, (gate_up, down) = self.at, self.plan, self.packing, weights[:2]
        runs: dict[str, Any] = {"offsets": at.offsets + 4 * places.start, "experts": len(places)}
        width = down.gemm.depth
        middle = (at.activations, self.slots, self.shape.activation_bytes)
        if packing.narrows:
            launch_units(queue, gate_up, at.gate_up_units, self.early)
        low_rank = self._shrink(queue, 0, self.x, places, **runs, sources=at.sources)
        self._tile(
            queue, 0, gate_up, self.source, at.activations, **runs, rows=self.slots, sources=at.sources,
            inverses=at.gate_up_units, leads=packing.narrows, low_rank=low_rank,
        )  # fmt: skip
        if packing.narrows:
            launch_units(queue, down, at.down_units, early=True)  # on the SMs that end first
        low_rank = self._shrink(queue, 1, middle, places, **runs)
        if self.shape.rounds_apart:
            middle = self._round(queue, middle, width, at.narrowed, **runs)
        if plan.by_cohorts:
            return self._by_cohorts(queue, down, middle)
        launch = partial(
            self._tile, queue, 1, down, middle, at.outputs, **runs, rows=self.slots, inverses=at.down_units,
            low_rank=low_rank,
        )  # fmt: skip
        if plan.overlap is None:
            return launch()
        assert plan.combine is not None
        launch(columns=range(plan.overlap.columns))
        launch(columns=range(plan.overlap.columns, down.gemm.columns), blocks=plan.overlap.blocks, leads=True)
        plan.combine.launch(queue, self.tokens, range(plan.overlap.columns // 8), **self.combine, early=True)

    def _by_cohorts(self, queue: Queue, down: Addresses, activations: Matrix) -> None:
        at, tile, tokens = self.at, self.plan.tiles[1], self.tokens
        source, cohorts = launch_spread(
            queue, lists_at(at.cohorts, tokens), down.gemm, tile.variant, self.dtype, activations, at.outputs, tokens,
            **self.ids, weights=self.combine["weights"], weights_dtype=self.combine["weights_dtype"], rows=at.rows,
            top_k=self.shape.top_k, cohort_tokens=tile.tile_rows,
        )  # fmt: skip
        self._tile(queue, 1, down, source, self.combine["y"], rows=tokens, experts=1, cohorts=cohorts)
