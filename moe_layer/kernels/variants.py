"""The compile-time variants of the two GEMM kernels, and the shared memory that each takes."""

from functools import cache
from typing import NamedTuple

import torch

from moe_layer.config import RouterConfig
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.kernels.device import Device
from moe_layer.kernels.gemms import BLOCK_ROWS, GEMM, HEAD_START, SLAB_DEPTH, TENSOR_MAP, TUNING, Op
from moe_layer.kernels.low_ranks import LOW_RANK
from moe_layer.kernels.memory import ceil_div
from moe_layer.kernels.packing import Packing
from moe_layer.kernels.routing import rule_constants
from moe_layer.kernels.source import COUNTERS, ELEMENTS, RULE_ARGS, Constants, define

_STAGING_BYTES = 8192  # a consumer's
_QUEUE_BYTES = 640
_WALK_BYTES = 768  # the multistage scheduler's state
_MAX_STAGES = 12

STREAM_SLOTS = 1024
STREAM_BYTES = 6 * STREAM_SLOTS  # for the block's own dispatch
TOKEN_BOX = 32

COHORTS = Struct(("P", "members order"), ("i", "experts"))
_TILE_ARGS = Struct(
    (GEMM, "gemm"), (TENSOR_MAP, "tokens"), (TUNING, "tuning"), (HEAD_START, "head_start"),
    (COHORTS, "cohorts?"), ("P", "inverses? offsets? sources? claimed"),
    ("i", "experts rows first_column columns tile_rows band sweeps zero_rest? leads?"),
    (LOW_RANK, "low_rank?"),
)  # fmt: skip
_STREAM_ARGS = Struct(
    (GEMM, "gemms[4]"), (TUNING, "tuning"), (HEAD_START, "head_start"), (RULE_ARGS, "rule"),
    ("P", "ids weights rows counters partials"),
    ("i", "ids_dtype experts top_k max_parts in_flight stagger shortest_part longest_part"),
)  # fmt: skip


class Variant(NamedTuple):
    """See cutlass_kernels/gemm/pipeline.cuh."""

    tokens: int
    consumers: int = 1
    cluster: int = 1
    slabs: int = 1
    token_step: int = 16
    gather: bool = True
    claim_lead: int = 3
    turned: bool = False  # see gemm/turned.cuh
    cohorts: bool = False  # see gemm/spread.cuh
    multistage: bool = False  # see gemm/multistage.cuh

    @property
    def weight_rows(self) -> int:
        """In a tile."""
        return 2 * BLOCK_ROWS * self.consumers

    def padded(self, depth: int) -> int:
        """To whole steps."""
        return ceil_div(depth, self.slabs * SLAB_DEPTH) * self.slabs * SLAB_DEPTH

    def weight_bytes(self, packing: Packing) -> int:
        """In a stage."""
        return self.weight_rows * self.slabs * SLAB_DEPTH * packing.bits // 8

    def stage_bytes(self, packing: Packing) -> int:
        """With its scales and barriers."""
        tokens = self.tokens * self.slabs * SLAB_DEPTH * packing.token_item
        if packing.narrows:  # see gemm/row_factors.cuh
            tokens += 4 * (self.tokens + self.weight_rows)
        elif packing.promotes:  # see gemm/scale_products.cuh
            tokens += self.tokens * self.slabs // 2 * (16 if self.tokens > 64 and not self.multistage else 4)
        groups = ceil_div(self.slabs * SLAB_DEPTH, packing.group) if packing.group else 0
        return self.weight_bytes(packing) + tokens + self.weight_rows * groups * packing.group_bytes + 128

    @property
    def fixed_bytes(self) -> int:
        return (_WALK_BYTES if self.multistage else self.consumers * _STAGING_BYTES) + _QUEUE_BYTES

    def stages(self, packing: Packing, shared_bytes: int) -> int:
        return min(_MAX_STAGES, (shared_bytes - self.fixed_bytes) // self.stage_bytes(packing))


def _define(
    variant: Variant, ops: tuple[Op, ...], packing: Packing, dtype: torch.dtype, device: Device, stream: Constants
) -> Kernel:
    """`stream` holds the constants that the stream kernel alone has. Without any, this is the tile kernel."""
    template, header = ("StreamGemms", "gemm/stream.cuh") if stream else ("TileGemm", "gemm/tile.cuh")
    arguments, extra_bytes = (_STREAM_ARGS, STREAM_BYTES) if stream else (_TILE_ARGS, 0)
    stages = variant.stages(packing, device.shared_bytes - extra_bytes)
    constants = {
        "Element": ELEMENTS[dtype],
        "Format": packing.source,
        "Ops": f"moe::Ops<{', '.join(op.source for op in ops)}>",
        "kTokens": variant.tokens,
        "kTokenStep": variant.token_step,
        "kTokenBox": TOKEN_BOX,
        "kSlabs": variant.slabs,
        "kStages": stages,
        "kConsumers": variant.consumers,
        "kCluster": variant.cluster,
        "kGather": variant.gather,
        "kTurned": variant.turned,
        "kCohorts": variant.cohorts,
        "kAdapted": ops[0].adapted,
        "kClaimLead": variant.claim_lead,
        "kPaced": device.hopper and variant.claim_lead < 0,
        **stream,
    }
    threads = 128 * (variant.consumers + (not variant.multistage))
    return define(
        template, f"{header} {packing.header}", device.arch, arguments, constants,
        threads=threads, cluster=variant.cluster, facts=packing.facts,
        shared_bytes=stages * variant.stage_bytes(packing) + variant.fixed_bytes + extra_bytes,
        # The narrowest kernel leaves room for the logits kernel, so that it can start before that one ends.
        registers=40960 // threads // 8 * 8 if variant.tokens == 8 and device.hopper else 0,
    )  # fmt: skip


@cache
def tile_kernel(variant: Variant, op: Op, packing: Packing, dtype: torch.dtype, device: Device) -> Kernel:
    return _define(variant, (op,), packing, dtype, device, {})


@cache
def stream_kernel(
    variant: Variant,
    ops: tuple[Op, ...],
    router: tuple[RouterConfig, int] | None,
    packing: Packing,
    dtype: torch.dtype,
    device: Device,
) -> Kernel:
    """`router` is the rule and the number of experts, if the kernel routes."""
    extra: Constants = {"kMaxSlots": STREAM_SLOTS, "Router": "void" if router is None else rule_constants(*router)}
    return _define(variant, ops, packing, dtype, device, extra)


@cache
def clear_kernel(device: Device) -> Kernel:
    return define("Clear", "common/clear.cuh", device.arch, COUNTERS, {}, threads=256)
