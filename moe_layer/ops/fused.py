"""Several stages in one call, which lets the kernels fuse them. Internal: the layer and the adapters build on these."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_layer import kernels, reference
from moe_layer.config import Activation, RouterConfig
from moe_layer.errors import InputError
from moe_layer.formats import Projection, with_fp8_tokens
from moe_layer.kernels import key_of, repeat
from moe_layer.ops import checks, gradients, stages
from moe_layer.ops.cache import CACHES, ExpertCache
from moe_layer.ops.operator import Operator, empty_like
from moe_layer.reference import cached, pipeline
from moe_layer.torch_internals import is_traced
from moe_layer.weights import (
    FP8_THIN,
    ExpertWeights,
    Fields,
    LowRanks,
    RouterWeights,
    SharedWeights,
    adapted,
    expert_weights,
    in_format,
    low_ranks_in,
    tensors_of,
    uses_fp8,
)

_experts_with_grad = partial(reference.routed_and_shared, routed=gradients.routed)


def _routing_with_grad(
    x: Tensor, weights: RouterWeights, config: RouterConfig, batch_invariant: bool
) -> tuple[Tensor, Tensor]:
    # The ids come from the forward's own backend: another might break a near-tie the other way.
    ids, _ = _ROUTER.run(x, weights, config, batch_invariant)
    return ids, reference.weigh(reference.router_logits(x, weights, config), ids, config)


def _moe_with_grad(x: Tensor, router: RouterWeights, config: RouterConfig, *others: Any) -> Tensor:
    *experts, batch_invariant = others
    return _experts_with_grad(x, *_routing_with_grad(x, router, config, batch_invariant), *experts)


_ROUTER: Operator[[Tensor, RouterWeights, RouterConfig, bool], tuple[Tensor, Tensor]] = Operator(
    kernels.router,
    reference.router,
    lambda x, weights, config, _: stages.empty_routing(x, config),
    lambda *args: _routing_with_grad(*args)[1],
)
_PROJECT = Operator(
    kernels.project, pipeline.project, lambda x, _, given: x.new_empty(x.shape[0], given.shape[1]), gradients.project
)
_FFN = Operator(kernels.ffn, reference.ffn, empty_like, gradients.ffn)
# Gradients are not batch invariant.
_EXPERTS = Operator(
    kernels.experts,
    reference.experts,
    empty_like,
    lambda x, ids, weights, experts, act, _: _experts_with_grad(x, ids, weights, experts, None, act),
)
_SHARED = Operator(
    kernels.shared, reference.shared, empty_like, lambda x, own, act, _: reference.shared(x, own, act, False)
)
_MOE = Operator(kernels.moe, reference.moe, empty_like, _moe_with_grad)


# With a cache, `experts` lie in host memory. A result never depends on the cache, so to torch these change nothing.
def cached_experts(
    x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, activation: Activation, batch_invariant: bool,
    cache: int,
) -> Tensor:  # fmt: skip
    with CACHES[cache].using(experts, x.device) as own:
        return cached.experts(x, ids, weights, own, None, activation, batch_invariant)


def cached_moe(
    x: Tensor, router: RouterWeights, config: RouterConfig, experts: ExpertWeights, shared: SharedWeights | None,
    activation: Activation, batch_invariant: bool, cache: int,
) -> Tensor:  # fmt: skip
    with CACHES[cache].using(experts, x.device) as own:
        ids, weights = reference.router(x, router, config, batch_invariant)
        return cached.experts(x, ids, weights, own, shared, activation, batch_invariant)


def _with_cache(resident: Operator[..., Tensor], plain: Callable[..., Tensor]) -> Operator[..., Tensor]:
    def launch(x: Tensor, first: Any, second: Any, experts: ExpertWeights, *others: Any) -> Tensor:
        with CACHES[others[-1]].using(experts, x.device) as own:
            return resident.launch(x, first, second, own.slots, *others[:-1], own)

    def differentiable(x: Tensor, first: Any, second: Any, experts: ExpertWeights, *others: Any) -> Tensor:
        moved = (each.map(lambda tensor: tensor.to(x.device)) for each in experts)
        return resident.differentiable(x, first, second, ExpertWeights(*moved), *others[:-1])

    return Operator(launch, plain, empty_like, differentiable)


_CACHED_EXPERTS, _CACHED_MOE = _with_cache(_EXPERTS, cached_experts), _with_cache(_MOE, cached_moe)


def _only_adapter_learns(x: Tensor, experts: ExpertWeights) -> bool:
    if not torch.is_grad_enabled() or is_traced(x):
        return False
    learns = any(each and (each.a.requires_grad or each.b.requires_grad) for each in low_ranks_in(experts))
    return learns and not any(each.requires_grad for each in tensors_of(experts))


def _experts(
    cache: ExpertCache | None, x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, activation: Activation,
    batch_invariant: bool,
) -> Tensor:  # fmt: skip
    args = x, ids, weights, experts, activation
    if cache is not None:
        return _CACHED_EXPERTS(*args, batch_invariant, cache.handle)
    if batch_invariant or not _only_adapter_learns(x, experts):
        return _EXPERTS(*args, batch_invariant)
    with torch.autocast(x.device.type, enabled=False):  # the host bounds such a step, so nothing is computed twice
        return gradients.routed(*args)


def _checked(tokens: Tensor, experts: ExpertWeights, activation: Activation, cache: ExpertCache | None) -> int:
    beside = tokens if cache is None else tokens.new_empty((0, tokens.shape[1]), device=experts.down.weight.device)
    return checks.experts(beside, experts, activation)


def with_fp8(experts: ExpertWeights) -> ExpertWeights:
    """The experts of a call that has FP8 activations."""
    _, hidden, width = experts.down.shape
    return experts if hidden >= FP8_THIN * width else in_format(experts, with_fp8_tokens(experts.down.format))


def _shaped_like(x: Tensor, y: Tensor) -> Tensor:
    return y if x.dim() == 2 else y.view(*x.shape)


def router(
    x: Tensor, weights: RouterWeights, config: RouterConfig, *, batch_invariant: bool = False
) -> tuple[Tensor, Tensor]:
    """The ids and weights [T, k] of x [..., H]."""
    tokens = checks.tokens(x, weights.weight)
    return _ROUTER(tokens, checks.router(tokens, weights, config), config, batch_invariant)


def ffn(x: Tensor, offsets: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    """Both projections, on x [rows, H] that is already in expert order. Rows that are in no run are zero."""
    rows, _ = checks.sizes("x", x, ("rows", "H"), checks.FLOATS)
    checks.slots(rows, 1)
    count = checks.experts(x, experts, activation)
    checks.tensor("offsets", offsets, (count + 1,), checks.INDICES, x.device)
    return _FFN(x, checks.as_int32(offsets).contiguous(), experts, activation)


def project(x: Tensor, offsets: Tensor, projection: Projection, gather: Tensor | None = None) -> Tensor:
    """`grouped_gemm` with a projection in any format, adapted or not. `offsets` and `gather` come from `dispatch`."""
    if (low_rank := projection.low_rank) is not None:
        x, multiply = x if gather is None else x[gather], partial(stages.grouped_gemm, offsets=offsets)
        y = project(x, offsets, projection._replace(low_rank=None))
        return gradients.add_low_rank(y, x, low_rank, projection.interleaved, multiply)
    if projection.format is None:
        return stages.grouped_gemm(x, projection.weight, offsets, bias=projection.bias, gather=gather)
    checks.projection(x, "the projection", projection, (offsets.shape[0] - 1, projection.shape[1], x.shape[1]))
    return _PROJECT(x if gather is None else x[gather], offsets, projection)


def in_pieces(
    function: Callable[..., Tensor], experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """`function(x, ids, weights)`, which builds the experts' rows in torch, under the scratch cap if not traced."""
    if is_traced(x):
        return function(x, ids, weights)
    return pipeline.in_pieces(function, ids.shape[1] * pipeline.scratch_width(experts.down), x, ids, weights)


def _weighted_inputs(
    x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, activation: Activation, batch_invariant: bool,
    cache: ExpertCache | None,
) -> Tensor:  # fmt: skip
    """The experts' unweighted sum on weighted inputs. Each slot runs as a token of its own."""

    def piece(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        weights = torch.where((ids >= 0) & (ids < experts.down.weight.shape[0]), weights.float(), 0)
        inputs = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
        ones = weights.new_ones(inputs.shape[0], 1)
        outputs = _experts(cache, inputs, ids.reshape(-1, 1), ones, experts, activation, batch_invariant)
        if ids.shape[1] == 1:
            return outputs
        first, *others = outputs.unflatten(0, ids.shape).unbind(1)
        return sum(others, first.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)

    return in_pieces(piece, experts, x, ids, weights)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Fields,
    activation: Activation,
    *,
    batch_invariant: bool = False,
    fp8_activations: bool = False,
    weight_inputs: bool = False,
    cache: ExpertCache | None = None,
    low_ranks: LowRanks | None = None,
) -> Tensor:
    """The routed experts' weighted sum for x [..., H], given ids and weights [T, k]."""
    may_repeat = cache is None and low_ranks is None and not (weight_inputs or batch_invariant or is_traced(x))
    if may_repeat and (y := repeat(key_of((x, ids, weights), experts, activation))) is not None:
        return y
    experts = expert_weights(experts)
    tokens = checks.expert_tokens(x, experts.down)
    count = _checked(tokens, experts, activation, cache)
    if low_ranks is not None:
        checks.low_ranks(tokens, experts := adapted(experts, low_ranks))
    shape = checks.sizes("ids", ids, "Tk", checks.INDICES, x.device)
    if shape[0] != tokens.shape[0]:
        raise InputError(f"ids has shape {list(shape)}, but x holds {tokens.shape[0]} tokens")
    checks.slots(*shape)
    weights = checks.slot_weights(weights, shape, tokens)
    if fp8_activations and uses_fp8(shape[0], shape[1], count, batch_invariant):
        experts = with_fp8(experts)
    if weight_inputs:
        return _shaped_like(x, _weighted_inputs(tokens, ids, weights, experts, activation, batch_invariant, cache))
    return _shaped_like(x, _experts(cache, tokens, ids, weights, experts, activation, batch_invariant))


def shared(x: Tensor, shared: SharedWeights, activation: Activation, *, batch_invariant: bool = False) -> Tensor:
    """The shared expert's output for x [..., H]."""
    tokens = checks.tokens(x, shared.down)
    checks.shared(tokens, shared, activation)
    return _shaped_like(x, _SHARED(tokens, shared, activation, batch_invariant))


def moe(
    x: Tensor,
    router: Fields,
    config: RouterConfig,
    experts: Fields,
    shared: Fields | None,
    activation: Activation,
    *,
    batch_invariant: bool = False,
    fp8_activations: bool = False,
    weight_inputs: bool = False,
    cache: ExpertCache | None = None,
    low_ranks: LowRanks | None = None,
) -> Tensor:
    """The whole layer on x [..., H]."""
    may_repeat = cache is None and low_ranks is None and not (weight_inputs or batch_invariant or is_traced(x))
    if may_repeat and (y := repeat(key_of((x,), experts, activation, router, config, shared))) is not None:
        return y
    experts, shared = expert_weights(experts), None if shared is None else SharedWeights(*shared)
    tokens = checks.expert_tokens(x, experts.down)
    count = _checked(tokens, experts, activation, cache)
    if low_ranks is not None:
        checks.low_ranks(tokens, experts := adapted(experts, low_ranks))
    router = checks.router(tokens, RouterWeights(*router), config)
    if router.weight.shape[0] != count:
        raise InputError(f"router.weight {list(router.weight.shape)} does not have a row for each of {count} experts")
    if shared is not None:
        checks.shared(tokens, shared, activation)
    if fp8_activations and uses_fp8(tokens.shape[0], config.top_k, count, batch_invariant):
        experts = with_fp8(experts)
    if not weight_inputs:
        args = tokens, router, config, experts, shared, activation, batch_invariant
        return _shaped_like(x, _MOE(*args) if cache is None else _CACHED_MOE(*args, cache.handle))
    ids, weights = _ROUTER(tokens, router, config, batch_invariant)
    y = _weighted_inputs(tokens, ids, weights, experts, activation, batch_invariant, cache)
    return _shaped_like(x, y if shared is None else y + _SHARED(tokens, shared, activation, batch_invariant))
