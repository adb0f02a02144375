"""Chooses kernels and tiles from shapes and the device. It touches no GPU, and knows no model by name."""

from functools import lru_cache
from typing import NamedTuple

import torch

from moe_layer.config import RouterConfig
from moe_layer.jit.launch import Kernel
from moe_layer.kernels.cohorts import MOST_EXPERTS
from moe_layer.kernels.costs import (
    cohort_cycles,
    combine_cycles,
    gemm_cycles,
    head_start_bytes,
    stream_cycles,
    strip_cycles,
    traffic_cycles,
)
from moe_layer.kernels.device import Device
from moe_layer.kernels.gemms import BLOCK_ROWS, KEEP_IN_L2, READ_ONCE, Gemm, LayerGemms
from moe_layer.kernels.memory import ceil_div
from moe_layer.kernels.packing import Packing
from moe_layer.kernels.variants import STREAM_BYTES, STREAM_SLOTS, Variant, stream_kernel, tile_kernel

MOST_OPTIONS = 3  # of any choice between kernels

_OUTPUT_PART_OF_L2 = 0.36
_EXPERT_PART_OF_L2 = 0.16
_HEAD_START_BYTES = 10 << 20  # what an H100's HBM gives during routing and dispatch; L2 does not keep twice as much
_COHORT_TOKENS, _COHORT_BAND = 128, 32
# To run beside the down GEMM, a combine must take this long, and that GEMM may use only this share of HBM's rate.
_OVERLAP_CYCLES, _OVERLAP_TRAFFIC = 260_000, 0.7
_MAX_SWEEPS = 16  # times an expert's row tiles, it must fit 32 bits

FEW_TOKENS, STREAM_TOKENS = 8, 64

NARROW = Variant(64, slabs=2, claim_lead=1)
WIDE = Variant(160, consumers=2)
PAIRED = Variant(160, consumers=2, cluster=2)


class TilePlan(NamedTuple):
    kernel: Kernel
    variant: Variant
    blocks: int
    tile_rows: int
    band: int
    sweeps: int
    weight_policy: int
    head_start: int  # bytes


class Overlap(NamedTuple):
    """The down GEMM finishes some columns first. While fewer blocks compute the rest, the other SMs combine those."""

    columns: int
    blocks: int


class StreamPlan(NamedTuple):
    kernel: Kernel
    variant: Variant
    routes: bool
    blocks: int
    ops: tuple[int, ...]  # each GEMM's index among the kernel's, in the kernel's order
    max_parts: int
    shortest_part: int
    longest_part: int
    weight_policy: int
    in_flight: int
    stagger: int
    head_start: int  # bytes


def size_class(rows: int) -> int:
    """`rows`, rounded up to four significant bits."""
    unit = 1 << max(0, rows.bit_length() - 4)
    return ceil_div(rows, unit) * unit


def _shallower(variant: Variant, packing: Packing, shared_bytes: int) -> Variant:
    """`variant`, with stages that are shallow enough for three to fit, if there are such."""
    while variant.stages(packing, shared_bytes) < 3 and variant.slabs > (2 if packing.fp8_tokens else 1):
        variant = variant._replace(slabs=variant.slabs // 2)
    return variant


def _most_tokens(packing: Packing, device: Device) -> int:
    """That a multistage tile's registers hold, beside the fragments."""
    if packing.fp8_tokens and not device.multiplies_fp8:
        return 96
    return 112 if packing.narrows else 128 if packing.planes else 144


def _multistage_variants(packing: Packing, device: Device) -> tuple[Variant, ...]:
    """A wide tile and a narrow one: with deeper stages if weights expand, and with half the weight rows if dense."""
    room, slabs = device.shared_bytes, 2 if packing.fp8_tokens or packing.bits == 4 else 1

    def fitted(variant: Variant, stages: int) -> Variant:
        while variant.stages(packing, room) < stages:
            variant = variant._replace(tokens=variant.tokens - variant.token_step)
        return variant

    wide = fitted(_shallower(Variant(_most_tokens(packing, device), 2, slabs=slabs, multistage=True), packing, room), 2)
    if packing.fp8_tokens:
        return (wide,)
    if not packing.expands:
        return wide._replace(tokens=64, consumers=1), wide
    narrow = _shallower(wide._replace(tokens=64, slabs=2 * slabs, token_step=8), packing, room)
    return fitted(narrow._replace(slabs=max(narrow.slabs, slabs)), 3), wide  # memory is slow at 32 bytes of each row


def tile_variants(packing: Packing, gather: bool, device: Device) -> tuple[Variant, ...]:
    """All that `choose_tile` picks from, narrowest first."""
    if not device.hopper:
        return _multistage_variants(packing, device)
    if packing.narrows:
        return (Variant(160, consumers=2, slabs=2, gather=gather, claim_lead=2),)
    if packing.fp8_tokens:
        wide = Variant(128, consumers=2, slabs=2, gather=gather)
        return wide, wide._replace(cluster=2), wide._replace(token_step=BLOCK_ROWS, turned=True)
    if packing.expands:
        slabs = 8 // packing.bits
        narrow = Variant(64, consumers=2, slabs=2 * slabs, gather=gather, claim_lead=1)
        wide = Variant(160, consumers=2, slabs=slabs, gather=gather, claim_lead=2)
        # Half as many weight rows make twice the tiles, for idle SMs. One warpgroup can keep up with 8-bit weights.
        return (narrow._replace(consumers=1), narrow, wide) if packing.bits == 8 else (narrow, wide)
    # Rows that are in order come by TMA. Consumers that take turns with a tile each were no faster, even at depth 128.
    return NARROW._replace(gather=gather), WIDE._replace(gather=gather), PAIRED._replace(gather=gather)


def _prefers(cycles: float, others: float, device: Device) -> bool:
    return cycles < others if device.option is None else device.option == 0


def choose_tile(gemm: Gemm, rows: int, gather: bool, device: Device) -> tuple[Variant, int]:
    """The variant, and the most rows in a block's tile. Fewer than it can hold make more tiles, for idle SMs."""
    variants = [each for each in tile_variants(gemm.packing, gather, device) if not (each.turned and gemm.op.adapted)]
    if device.option is not None:
        variants = [variants[device.option % len(variants)]]
    choices = [(each, tile_rows) for each in variants for tile_rows in range(each.tokens, 0, -each.token_step)]
    return min(choices, key=lambda choice: gemm_cycles(gemm, rows, choice[0], choice[1], device))


@lru_cache(maxsize=4096)
def plan_tile(gemm: Gemm, rows: int, gather: bool, dtype: torch.dtype, device: Device) -> TilePlan:
    """`rows` is the size class of the rows of all experts together."""
    op, experts, columns, depth, packing = gemm
    # The shared expert gathers too, so that it needs no kernels of its own.
    variant, tile_rows = choose_tile(gemm, rows, gather or op.activation != "none", device)
    weight_rows = gemm.weight_rows
    expert_bytes = weight_rows * depth * packing.bits // 8
    band = 2 if expert_bytes <= _EXPERT_PART_OF_L2 * device.rates.l2_bytes else 16 // variant.cluster

    # With a sweep for each wave, every wave reads all the weights, but a token's experts share one read of it.
    column_tiles = ceil_div(weight_rows, variant.weight_rows)
    waves = ceil_div(rows * column_tiles, tile_rows * device.sms)
    thin = gather and 2 * waves * experts * expert_bytes <= rows * packing.token_bytes(depth)
    sweeps = min(waves, _MAX_SWEEPS) if thin else 1

    once = rows / experts <= 0.75 * tile_rows * variant.cluster
    # Weights that leave L2 first let it fill with unwritten outputs, which slows HBM unless they all fit.
    once = once and (op.activation != "none" or 2 * rows * columns <= _OUTPUT_PART_OF_L2 * device.rates.l2_bytes)
    kernel, blocks = tile_kernel(variant, op, packing, dtype, device), device.sms // variant.cluster * variant.cluster
    # The first experts must be likely to have rows, and the blocks that then end early must find more to do.
    tiles = max(experts, rows // tile_rows) * column_tiles
    head_start = head_start_bytes(_HEAD_START_BYTES, device) if rows >= 4 * experts and tiles > 2 * device.sms else 0
    return TilePlan(kernel, variant, blocks, tile_rows, band, sweeps, READ_ONCE if once else KEEP_IN_L2, head_start)


def plan_cohorts(down: Gemm, tokens: int, top_k: int, dtype: torch.dtype, device: Device) -> TilePlan | None:
    """A down GEMM that leaves nothing to combine, if that is faster. Only WGMMA is fast enough for all its zeros."""
    if not device.hopper or max(down.experts, top_k) > MOST_EXPERTS:
        return None
    if dtype is torch.float16 and not down.packing.fp8_tokens:
        return None  # an activation times its weight could leave fp16's range
    widest = [each for each in tile_variants(down.packing, False, device) if each.cluster == 1][-1]
    variant, rows = widest._replace(tokens=_COHORT_TOKENS, token_step=_COHORT_TOKENS, cohorts=True), tokens * top_k
    if down.packing.token_bytes(down.experts * variant.padded(down.depth)) > 2 * top_k * down.columns:
        return None  # a spread row takes the place of a token's outputs
    apart = gemm_cycles(down, rows, *choose_tile(down, rows, False, device), device)
    apart += combine_cycles(down, tokens, top_k, device)
    if not _prefers(cohort_cycles(down, tokens, top_k, variant, device), apart, device):
        return None
    kernel = tile_kernel(variant, down.op, down.packing, dtype, device)
    return TilePlan(kernel, variant, device.sms, variant.tokens, _COHORT_BAND, 1, KEEP_IN_L2, 0)


def plan_overlap(down: Gemm, tokens: int, top_k: int, tile: TilePlan, device: Device) -> Overlap | None:
    """Two launches read the activations twice, which only FP8's repay. And HBM must have room for the combine."""
    rows, half = tokens * top_k, down.columns // 2 // tile.variant.weight_rows * tile.variant.weight_rows
    gemm = gemm_cycles(down, rows, tile.variant, tile.tile_rows, device)
    combine = combine_cycles(down, tokens, top_k, device)
    pays = combine > _OVERLAP_CYCLES and traffic_cycles(down, rows, device) < _OVERLAP_TRAFFIC * gemm
    if not (pays and half and device.hopper and down.packing.fp8_tokens):
        return None
    spared = 2 * round(device.sms / 2 * min(1 / 8, combine / gemm / 2))
    return Overlap(half, tile.blocks - spared) if spared else None


def plan_stream(
    gemms: tuple[Gemm, ...],
    tokens: int,
    top_k: int,
    router: RouterConfig | None,
    dtype: torch.dtype,
    device: Device,
) -> StreamPlan | None:
    """None if the tokens are too many. `gemms` are four, in the kernel's order; `router` is None if ids are given."""
    packing, few = gemms[0].packing, tokens <= FEW_TOKENS
    if tokens > STREAM_TOKENS or tokens * top_k > STREAM_SLOTS:
        return None
    # One warpgroup cannot expand weights as fast as they arrive, and holds only half of an FP8 block's channels.
    consumers = 2 if packing.expands or packing.fp8_tokens else 1
    # With mma.sync, those warps also spend cycles on each idle column.
    width = FEW_TOKENS if few else STREAM_TOKENS
    step = FEW_TOKENS if few or (packing.expands and not device.hopper) else 16
    variant = Variant(width, consumers, slabs=2 * consumers, token_step=step, claim_lead=-1)
    variant = _shallower(variant, packing, device.shared_bytes - STREAM_BYTES)
    if variant.stages(packing, device.shared_bytes - STREAM_BYTES) < 2:
        return None
    rule = (router, gemms[1].experts) if router is not None and few else None
    ops = tuple(dict.fromkeys(gemm.op for gemm in gemms))
    return StreamPlan(
        stream_kernel(variant, ops, rule, packing, dtype, device),
        variant,
        routes=rule is not None,
        blocks=device.sms,
        ops=tuple(ops.index(gemm.op) for gemm in gemms),
        max_parts=4 * device.sms,
        shortest_part=max(1, (128 if consumers == 1 else 64) * 1024 // variant.weight_bytes(packing)),
        longest_part=2048 * 1024 // variant.weight_bytes(packing),
        weight_policy=READ_ONCE,
        in_flight=3 if consumers == 1 else 2,  # more only lengthens the queues that everything else must pass
        stagger=16 if tokens == 1 and device.hopper else 0,
        head_start=head_start_bytes(_HEAD_START_BYTES, device),
    )


def choose_strips(gemms: LayerGemms, tokens: int, top_k: int, device: Device) -> bool:
    """Whether the strip kernel is to take a call that it can serve, in place of the stream kernel."""
    return _prefers(strip_cycles(gemms, tokens, top_k, device), stream_cycles(gemms, tokens, top_k, device), device)
