"""Launches the routing kernels that have dense results and gradients, and the load-balancing loss."""

from functools import cache

import torch
from torch import Tensor

from moe_layer.config import RouterConfig
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.kernels.device import Device, device_at
from moe_layer.kernels.memory import address, ceil_div, current_queue, dense
from moe_layer.kernels.routing import ROUTE_THREADS, adjacent_columns, route_blocks, rule_constants, rule_on
from moe_layer.kernels.source import DTYPE_CODES, RULE_ARGS, define

_LOSS_THREADS = 512
_LOSS_SIZES = ("q", "size"), ("d", "factor"), ("i", "experts")


@cache
def dense_kernel(config: RouterConfig, experts: int, keep_all: bool, device: Device) -> Kernel:
    arguments = Struct((RULE_ARGS, "rule"), ("P", "weights chosen"), ("i", "weights_dtype"))
    constants = {**rule_constants(config, experts), "kKeepAll": keep_all}
    return define("RouteDense", "routing/dense.cuh", device.arch, arguments, constants, threads=ROUTE_THREADS)


@cache
def dense_backward_kernel(config: RouterConfig, experts: int, device: Device) -> Kernel:
    # The gradient does not depend on how the experts were chosen.
    scoring = RouterConfig(
        top_k=1, score=config.score, score_after_top_k=config.score_after_top_k, renormalize=config.renormalize
    )
    arguments = Struct((RULE_ARGS, "rule"), ("P", "chosen grad_weights grad_logits"), ("i", "grad_weights_dtype"))
    constants = rule_constants(scoring, experts)
    return define("RouteDenseBackward", "routing/dense.cuh", device.arch, arguments, constants, threads=ROUTE_THREADS)


@cache
def loss_kernel(device: Device) -> Kernel:
    arguments = Struct(("P", "values counts? out"), *_LOSS_SIZES, ("i", "values_dtype counts_dtype? out_dtype"))
    return define("AuxLoss", "routing/aux_loss.cuh", device.arch, arguments, {}, threads=_LOSS_THREADS)


@cache
def loss_backward_kernel(device: Device) -> Kernel:
    arguments = Struct(("P", "grad_loss counts grad_probs"), *_LOSS_SIZES, ("i", "dtype counts_dtype"))
    return define("AuxLossBackward", "routing/aux_loss.cuh", device.arch, arguments, {}, threads=_LOSS_THREADS)


def route_dense(
    logits: Tensor, config: RouterConfig, selection_bias: Tensor | None, keep_all: bool
) -> tuple[Tensor, Tensor]:
    index, (tokens, experts) = logits.get_device(), logits.shape
    kernel = dense_kernel(config, experts, keep_all, device_at(index))
    logits, selection_bias = adjacent_columns(logits), dense(selection_bias)
    probs = logits.new_empty(logits.shape, dtype=torch.float32 if keep_all else logits.dtype)
    chosen = torch.empty_like(probs, dtype=torch.bool)
    if tokens:
        current_queue(index).launch(
            kernel, route_blocks(tokens, experts), rule=rule_on(logits, config, selection_bias),
            weights=probs.data_ptr(), weights_dtype=DTYPE_CODES[probs.dtype], chosen=chosen.data_ptr(),
        )  # fmt: skip
    return probs, chosen


def route_dense_backward(logits: Tensor, chosen: Tensor | None, grad_probs: Tensor, config: RouterConfig) -> Tensor:
    index, (tokens, experts) = logits.get_device(), logits.shape
    kernel = dense_backward_kernel(config, experts, device_at(index))
    logits, chosen, grad_probs = adjacent_columns(logits), dense(chosen), grad_probs.contiguous()
    grad = logits.new_empty(logits.shape)
    if tokens:
        current_queue(index).launch(
            kernel, route_blocks(tokens, experts), rule=rule_on(logits, config, None), chosen=address(chosen),
            grad_weights=grad_probs.data_ptr(), grad_weights_dtype=DTYPE_CODES[grad_probs.dtype],
            grad_logits=grad.data_ptr(),
        )  # fmt: skip
    return grad


def _loss_blocks(size: int, device: Device) -> int:
    return max(1, min(ceil_div(size, 4 * _LOSS_THREADS), 4 * device.sms))


def aux_loss(probs: Tensor, counts: Tensor, factor: float) -> Tensor:
    index = probs.get_device()
    device, queue = device_at(index), current_queue(index)
    probs, counts = probs.contiguous(), counts.contiguous()
    blocks, dtype, fp32 = _loss_blocks(probs.numel(), device), DTYPE_CODES[probs.dtype], DTYPE_CODES[torch.float32]
    sums, loss = probs.new_empty(blocks, dtype=torch.float32), probs.new_empty(())
    queue.launch(
        loss_kernel(device), blocks, values=probs.data_ptr(), values_dtype=dtype, size=probs.numel(), factor=1.0,
        counts=counts.data_ptr(), counts_dtype=DTYPE_CODES[counts.dtype], experts=len(counts),
        out=sums.data_ptr(), out_dtype=fp32,
    )  # fmt: skip
    queue.launch(
        loss_kernel(device), 1, values=sums.data_ptr(), values_dtype=fp32, size=blocks, factor=factor, experts=1,
        out=loss.data_ptr(), out_dtype=dtype,
    )  # fmt: skip
    return loss


def aux_loss_backward(grad: Tensor, counts: Tensor, factor: float, tokens: int) -> Tensor:
    index, counts = grad.get_device(), counts.contiguous()
    device = device_at(index)
    out = grad.new_empty((tokens, len(counts)))
    current_queue(index).launch(
        loss_backward_kernel(device), _loss_blocks(out.numel(), device), grad_loss=grad.data_ptr(), factor=factor,
        counts=counts.data_ptr(), counts_dtype=DTYPE_CODES[counts.dtype], experts=len(counts),
        grad_probs=out.data_ptr(), size=out.numel(), dtype=DTYPE_CODES[grad.dtype],
    )  # fmt: skip
    return out
