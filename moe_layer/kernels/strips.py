"""Plans and launches the strip kernel. See cutlass_kernels/strip."""

from functools import cache
from typing import Any, NamedTuple

import torch

from moe_layer.config import Activation, RouterConfig
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.costs import head_start_bytes
from moe_layer.kernels.device import Device
from moe_layer.kernels.gemms import (
    ACTIVATION,
    GEMM,
    HEAD_START,
    PLAIN,
    READ_ONCE,
    SLAB_ROW_BYTES,
    Addresses,
    Gemm,
    LayerGemms,
    Op,
    activation_args,
)
from moe_layer.kernels.low_ranks import LOW_RANK, Factors, thin_bytes
from moe_layer.kernels.memory import Matrix, ceil_div
from moe_layer.kernels.packing import Packing
from moe_layer.kernels.routing import rule_constants
from moe_layer.kernels.source import ELEMENTS, RULE_ARGS, Constants, define

STRIP_TOKENS, STRIP_SLOTS = 8, 128
_MAX_TOP_K = 32
_MAX_DIVIDEND = 2**31  # times its divisor; see `Divisor` in common/numeric.cuh
_ROWS = 16
_WARPS = 12
_LOGITS_BYTES = 6144  # left for the logits kernel, so that this one can start beside it where registers allow
_HEAD_START_BYTES = 5 << 20  # on an H100
_COUNTER_BYTES = 256

_CUT = Struct(("i", "strips steps task_steps staged_stride"))
_ROUTING = Struct(
    (HEAD_START, "head_start"), (RULE_ARGS, "rule"), ("P", "ids weights gate"),
    ("i", "ids_dtype weights_dtype experts top_k"),
)  # fmt: skip
_ARGS = Struct(
    (GEMM, "gemms[4]"), (_CUT, "cuts[4]"), (_ROUTING, "routing"), ("P", "claimed"), (ACTIVATION, "activation"),
    (LOW_RANK, "low_ranks[2]"),
)  # fmt: skip


class Cut(NamedTuple):
    """See strip/schedule.cuh. An absent GEMM has no strips."""

    strips: int = 0
    steps: int = 0
    task_steps: int = 0
    staged_stride: int = 0


class StripPlan(NamedTuple):
    kernel: Kernel
    blocks: int
    cuts: tuple[Cut, ...]  # in the kernel's order
    cleared_bytes: int  # of scratch memory: the counter, the routed and the shared activations, and thin values
    head_start: int  # bytes


def _step_depth(packing: Packing) -> int:
    return SLAB_ROW_BYTES * 8 // packing.bits


def _fixed_bytes(packing: Packing, stages: int) -> int:
    """The shared memory before the staged input: each warp's ring and partial sums, and the block's tables."""
    groups = ceil_div(_step_depth(packing), packing.group) if packing.group else 0
    stage = _ROWS * (SLAB_ROW_BYTES + groups * packing.group_bytes) + 16
    return _WARPS * (stages * stage + (stages + 1) * 6 * _ROWS + 1024) + 16 * STRIP_SLOTS + 256


@cache
def _kernel(
    op: Op,
    packing: Packing,
    shared: bool,
    router: tuple[RouterConfig, int] | None,
    stages: int,
    dtype: torch.dtype,
    device: Device,
) -> Kernel:
    """`router` is the rule and the number of experts, if the kernel routes."""
    constants: Constants = {
        "Element": ELEMENTS[dtype],
        "Format": packing.source,
        "GateUp": op.source,
        "Router": "void" if router is None else rule_constants(*router),
        "kGroup": packing.group or 1,
        "kShared": shared,
        "kAdapted": op.adapted,
        "kStages": stages,
        "kWeightPolicy": READ_ONCE,
        "kFixedBytes": _fixed_bytes(packing, stages),
    }
    return define(
        "StripGemms", f"strip/strip.cuh {packing.header}", device.arch, _ARGS, constants, threads=32 * _WARPS,
        shared_bytes=device.shared_bytes - _LOGITS_BYTES, facts=packing.facts,
    )  # fmt: skip


def _cut(gemm: Gemm, row_room: int) -> Cut | None:
    """None if not even one step of an input's row fits in `row_room` bytes."""
    packing, step_depth = gemm.packing, _step_depth(gemm.packing)
    steps, step_bytes = ceil_div(gemm.depth, step_depth), step_depth * packing.token_item + 4 * packing.fp8_tokens
    strips, most = ceil_div(gemm.weight_rows, _ROWS), (row_room - 16 - 128 * packing.fp8_tokens) // step_bytes
    if most < 1:
        return None
    task_steps = ceil_div(steps, ceil_div(steps, most))
    stride = packing.token_bytes(task_steps * step_depth) + 16  # which puts neighbouring rows in different banks
    return Cut(strips, ceil_div(steps, task_steps) * task_steps, task_steps, stride)


def plan_strips(
    gemms: LayerGemms, tokens: int, top_k: int, router: RouterConfig | None, dtype: torch.dtype, device: Device,
    down_rank: int = 0,
) -> StripPlan | None:  # fmt: skip
    """None if the kernel cannot serve the call. `router` is None if ids are given."""
    shared, gate_up, shared_down, down = gemms
    if tokens > STRIP_TOKENS or top_k > _MAX_TOP_K or tokens * top_k > STRIP_SLOTS:
        return None
    if any(gemm and gemm.op.transposed for gemm in gemms):  # a strip would take only 16 or 32 bytes of each line
        return None
    packing, memory = down.packing, device.shared_bytes - _LOGITS_BYTES
    stages = 3 if _fixed_bytes(packing, 3) <= 0.75 * memory else 2  # more only lengthen the queues
    room, rows = memory - _fixed_bytes(packing, stages), (tokens, tokens, tokens, tokens * top_k)
    fitted = [_cut(gemm, room // count) if gemm else Cut() for gemm, count in zip(gemms, rows, strict=True)]
    cuts, groups = list(filter(None, fitted)), min(down.experts, tokens * top_k)
    if None in fitted or max(cut.strips for cut in cuts) ** 2 * groups >= _MAX_DIVIDEND:
        return None
    if shared and not packing.fp8_tokens and cuts[1].steps == cuts[1].task_steps:  # both read the same staged x
        steps = ceil_div(shared.depth, _step_depth(shared.packing))
        cuts[0] = Cut(cuts[0].strips, steps, steps, cuts[1].staged_stride)
    rule = None if router is None else (router, down.experts)
    cleared = _COUNTER_BYTES + 2 * tokens * (top_k * down.depth + (shared_down.depth if shared_down else 0))
    cleared += groups * STRIP_TOKENS * thin_bytes(down_rank)
    kernel = _kernel(gate_up.op, packing, shared is not None, rule, stages, dtype, device)
    return StripPlan(kernel, device.sms, tuple(cuts), cleared, head_start_bytes(_HEAD_START_BYTES, device))


def launch_strips(
    queue: Queue,
    plan: StripPlan,
    weights: tuple[Addresses, ...],
    x: Matrix,
    y: int,
    cleared: int,
    activation: Activation,
    /,
    top_k: int,
    factors: tuple[Factors, ...],
    owners: int,
    **routing: Any,
) -> None:
    """`weights` are gate/up and down, then the shared expert's. `cleared` is the address of `plan.cleared_bytes`."""
    gemms, start, tokens = [bytes(GEMM.size)] * 4, cleared + _COUNTER_BYTES, x[1]
    for i, rows, gate_up, down in zip((1, 0), (tokens * top_k, tokens), weights[::2], weights[1::2], strict=False):
        gemms[i] = gate_up.arguments(PLAIN, x, start)
        gemms[2 + i] = down.arguments(PLAIN, (start, rows, 2 * down.gemm.depth), y)
        start += rows * 2 * down.gemm.depth
    head_start, experts = weights[0].head_start(plan.head_start, plan.blocks), weights[0].gemm.experts
    queue.launch(
        plan.kernel, plan.blocks, gemms=b"".join(gemms), cuts=b"".join(_CUT.pack(**cut._asdict()) for cut in plan.cuts),
        routing=_ROUTING.pack(head_start=head_start, experts=experts, top_k=top_k, **routing), claimed=cleared,
        activation=activation_args(activation), low_ranks=b"".join(each.arguments(start, owners) for each in factors),
    )  # fmt: skip
