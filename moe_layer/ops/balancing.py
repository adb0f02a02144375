"""Routing as dense [T, E] tensors, and the load-balancing loss. Internal; here the backward is a kernel too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer.config import RouterConfig
from moe_layer.kernels import dense_routing as launchers
from moe_layer.ops import checks
from moe_layer.ops.operator import LIBRARY, Forward, empty_like, refuse_second_derivative
from moe_layer.reference import routing as plain


def _empty_routing(logits: Tensor, config: RouterConfig, bias: Tensor | None, keep_all: bool) -> tuple[Tensor, Tensor]:
    dtype = torch.float32 if keep_all else logits.dtype
    return logits.new_empty(logits.shape, dtype=dtype), logits.new_empty(logits.shape, dtype=torch.bool)


def _empty_loss_gradient(grad: Tensor, counts: Tensor, factor: float, tokens: int) -> Tensor:
    return grad.new_empty(tokens, counts.shape[0])


_ROUTE_DENSE = Forward(launchers.route_dense, plain.route_dense, _empty_routing)
_ROUTE_DENSE_BACKWARD = Forward(launchers.route_dense_backward, plain.route_dense_backward, empty_like)
_AUX_LOSS = Forward(launchers.aux_loss, plain.aux_loss, lambda probs, *_: probs.new_empty(()))
_AUX_LOSS_BACKWARD = Forward(launchers.aux_loss_backward, plain.aux_loss_backward, _empty_loss_gradient)


def _save_routing(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    logits, ctx.config, _, keep_all = _ROUTE_DENSE.schema.rebuild(inputs)
    ctx.save_for_backward(logits, None if keep_all else output[1])


def _routing_gradient(ctx: Any, grad_probs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, chosen = ctx.saved_tensors
    return _ROUTE_DENSE_BACKWARD(logits, chosen, grad_probs, ctx.config), None, None, None


def _save_loss(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    probs, counts, ctx.factor = inputs
    ctx.tokens = probs.shape[0]
    ctx.save_for_backward(counts)


def _loss_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _AUX_LOSS_BACKWARD(grad, ctx.saved_tensors[0], ctx.factor, ctx.tokens), None, None


torch.library.register_autograd("moe_layer::route_dense", _routing_gradient, setup_context=_save_routing, lib=LIBRARY)
torch.library.register_autograd("moe_layer::aux_loss", _loss_gradient, setup_context=_save_loss, lib=LIBRARY)
torch.library.register_autograd("moe_layer::route_dense_backward", refuse_second_derivative, lib=LIBRARY)
torch.library.register_autograd("moe_layer::aux_loss_backward", refuse_second_derivative, lib=LIBRARY)


def route_dense(
    logits: Tensor, config: RouterConfig, selection_bias: Tensor | None = None, *, keep_all: bool = False
) -> tuple[Tensor, Tensor]:
    """The weights [T, E] in the logits' dtype, zero where not chosen, and the choice as a bool [T, E].

    With `keep_all` the weights are fp32 and none is zeroed: they are renormalised over the whole row, and the choice is
    made on the result.
    """
    tokens, experts = checks.sizes("logits", logits, "TE", checks.FLOATS)
    selection_bias = checks.routing(config, tokens, experts, selection_bias, logits.device)
    return _ROUTE_DENSE(logits, config, selection_bias, keep_all)


def aux_loss(probs: Tensor, counts: Tensor, factor: float) -> Tensor:
    """The scalar `factor * sum(probs * counts)` in the dtype of `probs` [T, E]. `counts` is [E]."""
    _, experts = checks.sizes("probs", probs, "TE", checks.FLOATS)
    checks.tensor("counts", counts, (experts,), checks.INDICES, probs.device)
    return _AUX_LOSS(probs, counts.contiguous(), factor)
