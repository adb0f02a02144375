"""Plans and launches the strip kernel. See cutlass_kernels/strip."""

from functools import cache
from typing import Any, NamedTuple

import torch

from moe_layer.config import Activation, RouterConfig
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device
from moe_layer.kernels.gemms import ACTIVATION, GEMM, PLAIN, SLAB_ROW_BYTES, Gemm, Op, activation_args
from moe_layer.kernels.memory import ceil_div
from moe_layer.kernels.packing import Packing
from moe_layer.kernels.routing import rule_constants
from moe_layer.kernels.source import ELEMENTS, RULE_ARGS, Constants, define
from moe_layer.kernels.streamed import Bank, head_start
from moe_layer.kernels.variants import HEAD_START

STRIP_TOKENS, STRIP_SLOTS, STRIP_ROWS = 8, 128, 16
TUNE = dict(warps=12, stages=3, late=1, hint=2, ahead=0, stamps=0, head=5 << 20, policy=0x12F0000000000000, head_down=False, on=True, regs=0, address=0)
_LOGITS_BYTES = 6144  # of shared memory, left for the logits kernel so that this one can start beside it

_CUT = Struct(("i", "strips steps task_steps staged_stride"), alignment=16)
_ARGS = Struct(
    (GEMM, "gemms[4]"), (_CUT, "cuts[4]"), (HEAD_START, "head_start"), (RULE_ARGS, "rule"),
    ("P", "ids weights gate claimed stamps"), (ACTIVATION, "activation"), ("i", "ids_dtype weights_dtype experts top_k ahead"),
)  # fmt: skip


class Cut(NamedTuple):
    strips: int = 0
    steps: int = 0
    task_steps: int = 0
    staged_stride: int = 0


class StripPlan(NamedTuple):
    kernel: Kernel
    blocks: int
    cuts: tuple[Cut, ...]  # in the kernel's order
    head_start: int  # bytes


def _step_depth(packing: Packing) -> int:
    return SLAB_ROW_BYTES * 8 // packing.bits


def _fixed_bytes(packing: Packing, warps: int, stages: int) -> int:
    """The shared memory before the staged input."""
    groups = ceil_div(_step_depth(packing), packing.group) if packing.group else 0
    stage = STRIP_ROWS * (SLAB_ROW_BYTES + groups * packing.group_bytes) + 16
    return warps * (stages * stage + (stages + 1) * 96 + 2 * 512) + 16 * STRIP_SLOTS + 256


@cache
def _kernel(
    op: Op, packing: Packing, shared: bool, rule: tuple[RouterConfig, int] | None, dtype: torch.dtype, device: Device,
    warps: int, stages: int, hint: int, ahead: int, stamps: int, regs: int, late: int,
) -> Kernel:
    constants: Constants = {
        "Element": ELEMENTS[dtype],
        "Format": packing.source,
        "GateUp": op.source,
        "Router": "void" if rule is None else rule_constants(*rule),
        "kShared": shared,
        "kGroup": packing.group or 1,
        "kStages": stages,
        "kHint": hint, "kLate": late, "kAhead": ahead, "kStamps": stamps,
        "kMaxSlots": STRIP_SLOTS,
        "kFixedBytes": _fixed_bytes(packing, warps, stages),
    }
    return define(
        "StripGemms", f"strip/strip.cuh {packing.header}", device.arch, _ARGS, constants, threads=32 * warps,
        registers=regs or 40960 // (32 * warps) // 8 * 8, shared_bytes=device.shared_bytes - _LOGITS_BYTES, facts=packing.facts,
    )  # fmt: skip


def _cut(gemm: Gemm, rows: int, room: int, unit: int = 1) -> Cut | None:
    """None if not even one step of the input's `rows` fits in `room`. Staged rows have a multiple of `unit` columns."""
    op, _, columns, depth, packing = gemm
    step_depth = _step_depth(packing)
    steps, step_bytes = ceil_div(depth, step_depth), step_depth * packing.token_item + 4 * packing.fp8_tokens
    if (most := (room // rows - 144) // step_bytes) < 1:
        return None
    task_steps = ceil_div(steps, ceil_div(steps, most))
    stride = packing.token_bytes(task_steps * step_depth) + 16  # which puts neighbouring rows in different banks
    return Cut(ceil_div(columns * (1 + op.gated), STRIP_ROWS), ceil_div(steps, task_steps) * task_steps, task_steps, stride)


def plan_strips(
    gemms: tuple[Gemm | None, Gemm, Gemm | None, Gemm],
    tokens: int,
    top_k: int,
    router: RouterConfig | None,
    dtype: torch.dtype,
    device: Device,
) -> StripPlan | None:
    """None if the kernel cannot serve the call. `gemms` are in the kernel's order; `router` is None if ids are given."""
    shared, gate_up, _, down = gemms
    if not TUNE["on"] or tokens > STRIP_TOKENS or top_k > 32 or tokens * top_k > STRIP_SLOTS:
        return None
    if any(gemm and gemm.op.transposed for gemm in gemms):  # a strip would take 16 or 32 bytes from each line
        return None
    warps, stages = TUNE["warps"], TUNE["stages"]
    room = device.shared_bytes - _LOGITS_BYTES - _fixed_bytes(down.packing, warps, stages)
    rows = (tokens, tokens, tokens, tokens * top_k)
    cuts = [_cut(gemm, count, room) if gemm else Cut() for gemm, count in zip(gemms, rows, strict=True)]
    if None in cuts:
        return None
    if shared and not down.packing.fp8_tokens and cuts[1].steps == cuts[1].task_steps:
        steps = ceil_div(shared.depth, _step_depth(shared.packing))
        cuts[0] = cuts[0]._replace(steps=steps, task_steps=steps, staged_stride=cuts[1].staged_stride)
    rule = None if router is None else (router, down.experts)
    kernel = _kernel(gate_up.op, down.packing, shared is not None, rule, dtype, device, warps, stages, TUNE["hint"], 0, TUNE["stamps"], TUNE["regs"], TUNE["late"])
    return StripPlan(kernel, device.sms, tuple(filter(None, cuts)), TUNE["head"])


def launch_strips(
    queue: Queue, plan: StripPlan, routed: Bank, shared: Bank | None, activation: Activation, **fields: Any
) -> None:
    """`fields` are the kernel's arguments that follow neither from the plan nor from the banks."""
    gemms = [bytes(GEMM.size)] * 4
    for i, bank in enumerate((shared, routed)):
        if bank is not None:
            middle = bank.activations, bank.rows, 2 * bank.down.gemm.depth
            gemms[i] = bank.gate_up.arguments(PLAIN, bank.x, bank.activations)
            gemms[2 + i] = bank.down.arguments(PLAIN, middle, bank.outputs)
    queue.launch(
        plan.kernel, plan.blocks, gemms=b"".join(gemms), cuts=b"".join(_CUT.pack(**cut._asdict()) for cut in plan.cuts),
        head_start=head_start(plan.head_start, plan.blocks, routed.down if TUNE["head_down"] else routed.gate_up), activation=activation_args(activation),
        experts=routed.down.gemm.experts, top_k=routed.rows // routed.x[1], stamps=TUNE["address"], ahead=TUNE["ahead"], **fields,
    )  # fmt: skip
