"""Launches the router: its logits, and top-k."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layer.config import SCORES, RouterConfig
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel, setting_up
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, NotCovered, device_at
from moe_layer.kernels.memory import (
    Matrix,
    address,
    ceil_div,
    current_queue,
    dense,
    dense_address,
    held_address,
    matrix,
    vector_rows,
)
from moe_layer.kernels.source import COUNTERS, DTYPE_CODES, ELEMENTS, RULE_ARGS, Constants, define
from moe_layer.weights import RouterWeights

ROUTE_THREADS = 128
# Up to here our logits kernel beats cuBLAS, which takes longer to start but reads the operands less often.
_OWN_LOGITS_TOKENS = 64
# With 8 experts it is as fast for any number. With 16 it is a little slower, which FP8 repays for so many.
_OWN_LOGITS_MANY = 8192


class Linear(NamedTuple):
    """A router's weight and bias, as the logits kernel's arguments."""

    weight: int
    weight_stride: int
    experts: int
    bias: int
    round: bool  # whether to round the logits to x's dtype


def lanes_per_token(experts: int) -> int:
    """A whole warp has single instructions for its reductions; with few experts, sharing a warp gains more."""
    return 32 if experts > 32 else max(1, (1 << (experts - 1).bit_length()) // 4)


def rule_constants(config: RouterConfig, experts: int) -> Constants:
    grouped = config.top_groups < config.num_groups
    return {
        "kExperts": experts,
        "kTopK": config.top_k,
        "kLanes": lanes_per_token(experts),
        "kScore": f"Score::{SCORES[SCORES.index(config.score)]}",
        "kScoreAfterTopK": config.score_after_top_k,
        "kRenormalize": config.renormalize,
        "kSelectionBias": config.selection_bias,
        "kGroups": config.num_groups if grouped else 1,
        "kTopGroups": config.top_groups if grouped else 1,
        "kGroupScoreExperts": config.group_score_experts if grouped else 1,
    }


def rule_args(config: RouterConfig, **fields: int) -> bytes:
    return RULE_ARGS.pack(scale=config.scale, epsilon=config.epsilon, **fields)


def rule_on(logits: Tensor, config: RouterConfig, selection_bias: Tensor | None) -> bytes:
    """`logits` has adjacent columns, and `selection_bias` is dense."""
    place = {"logits": logits.data_ptr(), "stride": logits.stride(0), "dtype": DTYPE_CODES[logits.dtype]}
    return rule_args(config, **place, tokens=len(logits), selection_bias=address(selection_bias))


def adjacent_columns(logits: Tensor) -> Tensor:
    if logits.dtype not in ELEMENTS:
        raise NotCovered(f"the routing kernels take float32, bfloat16 and float16, not {logits.dtype}")
    return logits if logits.stride(1) == 1 else logits.contiguous()


def route_blocks(tokens: int, experts: int) -> int:
    return ceil_div(tokens * lanes_per_token(experts), ROUTE_THREADS)


@cache
def route_kernel(config: RouterConfig, experts: int, device: Device) -> Kernel:
    arguments, constants = (
        Struct((RULE_ARGS, "rule"), ("P", "ids weights"), ("i", "leads?")),
        rule_constants(config, experts),
    )
    return define("Route", "routing/route.cuh", device.arch, arguments, constants, threads=ROUTE_THREADS)


@cache
def logits_kernel(dtype: torch.dtype, block_tokens: int, device: Device, quantizes: bool) -> Kernel:
    """For 8 tokens it takes few registers, so that the stream kernel can start beside it."""
    arguments = Struct(
        ("P", "x weight? bias? gate logits? gate_logits? quantized?"), ("q", "x_stride weight_stride?"),
        (COUNTERS, "counters?"), ("I", "across"), ("i", "tokens hidden experts? experts_per_block round?"),
    )  # fmt: skip
    registers = 48 if block_tokens == 8 and device.hopper else 0
    constants: Constants = {"Element": ELEMENTS[dtype], "kTokens": block_tokens, "kQuantizes": quantizes}
    return define(
        "Logits", "routing/logits.cuh", device.arch, arguments, constants, threads=512, registers=registers,
        carve_out=block_tokens == 8,  # many tokens need L1 for their loads in flight
    )  # fmt: skip


def logits_block_tokens(tokens: int) -> int:
    return 8 if tokens <= _OWN_LOGITS_TOKENS else 16


def logits_quantize(tokens: int) -> bool:
    """Whether our logits kernel writes FP8 tokens too. For a few, a launch with more blocks is sooner done."""
    return tokens > _OWN_LOGITS_TOKENS


def _beats_cublas(tokens: int, experts: int) -> bool:
    return tokens <= _OWN_LOGITS_TOKENS or experts <= (16 if tokens >= _OWN_LOGITS_MANY else 8)


def own_linear(
    x: Tensor, router: RouterWeights, config: RouterConfig, batch_invariant: bool, copies: list[Tensor]
) -> Linear | None:
    """The router as our logits kernel takes it, or None if cuBLAS is to compute the logits."""
    tokens, hidden = x.shape
    able = router.weight.dtype is x.dtype is not torch.float32 and hidden % 8 == 0
    if batch_invariant and not able:
        raise NotCovered("a batch-invariant router needs a 16-bit weight in x's dtype, and a width that 8 divides")
    if not able or not (batch_invariant or _beats_cublas(tokens, len(router.weight))):
        return None
    weight, bias = vector_rows(router.weight), dense_address(router.bias, copies)
    start = held_address(router.weight, weight, copies)
    return Linear(start, weight.stride(0), weight.shape[0], bias, config.logits_dtype == "input")


def launch_logits(
    queue: Queue, x: Matrix, hidden: int, dtype: torch.dtype, linear: Linear | None, gate: int = 0, **fields: Any
) -> None:
    """Writes the router's fp32 `logits`, the `gate_logits` of the shared expert's gate, and x `quantized`, as asked."""
    device, (start, tokens, stride) = device_at(queue.device), x
    block_tokens, experts = logits_block_tokens(tokens), linear.experts if linear else 0
    token_blocks = ceil_div(tokens, block_tokens)
    experts_per_block = min(block_tokens, experts * token_blocks // (device.sms + 1) + 1)
    across = ceil_div(experts, experts_per_block) + bool(gate)
    queue.launch(
        logits_kernel(dtype, block_tokens, device, bool(fields.get("quantized"))), token_blocks * across, across=across,
        x=start, x_stride=stride // 2, tokens=tokens, hidden=hidden, gate=gate, experts_per_block=experts_per_block,
        **(linear._asdict() if linear else {}), **fields,
    )  # fmt: skip


def cublas_logits(x: Tensor, router: RouterWeights, config: RouterConfig) -> Tensor:
    weight, bias = router.weight, router.bias
    if torch.cuda.is_current_stream_capturing():
        with setting_up(x.get_device()):  # a thread's first use of cuBLAS allocates, which a capture forbids
            torch.cuda.current_blas_handle()
    if weight.dtype != x.dtype:
        logits = torch.mm(x.float(), weight.float().T)
    elif config.logits_dtype == "input" or x.dtype == torch.float32:
        return torch.nn.functional.linear(x, weight, bias if bias is None else bias.to(x.dtype))
    else:
        logits = torch.mm(x, weight.T, out_dtype=torch.float32)
    if bias is not None:
        logits += bias
    return logits.to(x.dtype) if config.logits_dtype == "input" else logits


def route(logits: Tensor, config: RouterConfig, selection_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    index, (tokens, experts) = logits.get_device(), logits.shape
    kernel = route_kernel(config, experts, device_at(index))
    logits, selection_bias = adjacent_columns(logits), dense(selection_bias)
    ids = logits.new_empty((tokens, config.top_k), dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    if tokens:
        rule, blocks = rule_on(logits, config, selection_bias), route_blocks(tokens, experts)
        current_queue(index).launch(kernel, blocks, rule=rule, ids=ids.data_ptr(), weights=weights.data_ptr())
    return ids, weights


def router(x: Tensor, weights: RouterWeights, config: RouterConfig, batch_invariant: bool) -> tuple[Tensor, Tensor]:
    if x.dtype not in ELEMENTS:
        raise NotCovered(f"the routing kernels take float32, bfloat16 and float16, not {x.dtype}")
    x, copies = vector_rows(x), list[Tensor]()
    if len(x) and (linear := own_linear(x, weights, config, batch_invariant, copies)):
        logits = x.new_empty((len(x), linear.experts), dtype=torch.float32)
        launch_logits(current_queue(x.get_device()), matrix(x), x.shape[1], x.dtype, linear, logits=logits.data_ptr())
    else:
        logits = cublas_logits(x, weights, config)
    return route(logits, config, weights.selection_bias)
