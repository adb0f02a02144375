"""The stages chained into a router, the experts and the whole layer."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from moe_layer import settings
from moe_layer.config import Activation, RouterConfig
from moe_layer.formats import LowRank, Projection
from moe_layer.reference.activations import activate
from moe_layer.reference.linear import linear
from moe_layer.reference.routing import route, router_logits
from moe_layer.reference.rows import add_weighted, dispatch, grouped_gemm, map_runs, products, take_rows, weighted_sum
from moe_layer.weights import ExpertWeights, RouterWeights, SharedWeights, low_ranks_in


def _pieces(tensors: tuple[Tensor, ...], width: int, batch_invariant: bool) -> Iterator[list[Tensor]]:
    """Cuts tensors with a row for each token, so that temporaries of `width` values a token stay under the cap.

    The plain path is batch invariant by taking each token alone, in fresh memory. Fixed-size blocks would not do:
    torch's products, and even its sigmoid, round by a row's position and alignment.
    """
    step = 1 if batch_invariant else max(1, settings.scratch_bytes() // (width * max(4, tensors[0].itemsize)))
    for start in range(0, max(1, len(tensors[0])), step):
        piece = [tensor[start : start + step] for tensor in tensors]
        yield [tensor.clone(memory_format=torch.contiguous_format) for tensor in piece] if batch_invariant else piece


def in_pieces(function: Callable[..., Tensor], width: int, *tensors: Tensor, batch_invariant: bool = False) -> Tensor:
    """`function(*tensors)`, which has the shape and dtype of the first of them, computed in `_pieces`."""
    y, done = None, 0
    for piece in _pieces(tensors, width, batch_invariant):
        if len(piece[0]) == len(tensors[0]):
            return function(*piece)
        y = tensors[0].new_empty(tensors[0].shape) if y is None else y
        y[done : done + len(piece[0])] = function(*piece)
        done += len(piece[0])
    assert y is not None
    return y


def scratch_width(down: Tensor | Projection) -> int:
    """The most values that one row holds at once, on its way through an expert."""
    return 6 * down.shape[-2] + 8 * down.shape[-1]


def _router_width(router: RouterWeights) -> int:
    return 2 * router.weight.shape[1] + 8 * router.weight.shape[0]


def _router(x: Tensor, weights: RouterWeights, config: RouterConfig) -> tuple[Tensor, Tensor]:
    return route(router_logits(x.contiguous(), weights, config), config, weights.selection_bias)


def router(x: Tensor, weights: RouterWeights, config: RouterConfig, batch_invariant: bool) -> tuple[Tensor, Tensor]:
    pieces = _pieces((x,), _router_width(weights), batch_invariant)
    ids, slot_weights = zip(*(_router(tokens, weights, config) for (tokens,) in pieces), strict=True)
    return torch.cat(ids), torch.cat(slot_weights)


def add_low_rank(y: Tensor, share: Tensor, low_rank: LowRank, interleaved: bool, scale: float = 1.0) -> Tensor:
    """`share` has its columns in the order of the factors, and `interleaved` is that of `y`."""
    if low_rank.interleaved and not interleaved:
        share = torch.cat([share[:, 0::2], share[:, 1::2]], 1)
    return y.add(share, alpha=scale)


def _project_one(x: Tensor, projection: Projection) -> Tensor:
    """By one expert's matrix. With a format, the result is wide."""
    if projection.format is None:
        y = linear(x, projection.weight, projection.bias)
    else:
        wide = torch.promote_types(x.dtype, torch.float32)
        y = projection.format.round_input(x.to(wide)).to(wide) @ projection.dequantize().to(wide).mT
        y = y if projection.bias is None else y + projection.bias
    if (low_rank := projection.low_rank) is None:
        return y
    a, b = (
        factor.to(x.dtype).contiguous() for factor in (low_rank.a, low_rank.b)
    )  # so that their strides change no bit
    return add_low_rank(y, linear(low_rank.scale * linear(x, a), b), low_rank, projection.interleaved)


def project(x: Tensor, offsets: Tensor, projection: Projection) -> Tensor:
    def outputs(runs: list[Tensor], experts: list[int]) -> list[Tensor]:
        return [_project_one(run, projection.select(e)).to(x.dtype) for run, e in zip(runs, experts, strict=True)]

    return map_runs(x.contiguous(), offsets, projection.shape[1], outputs)


def _one_expert(x: Tensor, expert: int, experts: ExpertWeights, activation: Activation) -> Tensor:
    """Like the kernels, packed experts round only the activation and the output: more would flip FP8's roundings."""
    projected = _project_one(x, experts.gate_up.select(expert))
    activated = activate(projected, activation, experts.gate_up.interleaved).to(x.dtype)
    return _project_one(activated, experts.down.select(expert)).to(x.dtype)


def _is_plain(experts: ExpertWeights) -> bool:
    return experts.down.format is None and not any(low_ranks_in(experts))


def ffn(x: Tensor, offsets: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    gate_up, down = experts
    if not _is_plain(experts):  # a packed expert that has rows is expanded to fp32, used and dropped
        one = partial(_one_expert, experts=experts, activation=activation)
        return map_runs(x.contiguous(), offsets, x.shape[1], lambda runs, chosen: list(map(one, runs, chosen)))
    activated = activate(grouped_gemm(x, gate_up.weight, offsets, gate_up.bias), activation, gate_up.interleaved)
    return grouped_gemm(activated, down.weight, offsets, down.bias)


def _routed_output(x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    (gate_up, down), count = experts, len(experts.down.weight)
    if x.shape[0] == 1 and _is_plain(experts) and all(0 <= expert < count for expert in ids.tolist()[0]):
        # A lone token needs no sorting, and in decoding that saving shows.
        (chosen,) = ids.tolist()
        projected = torch.cat(products([x.contiguous()] * len(chosen), chosen, gate_up.weight, gate_up.bias))
        inputs = activate(projected, activation, gate_up.interleaved).split(1)
        return add_weighted(products(inputs, chosen, down.weight, down.bias), weights)
    offsets, slots, rows = dispatch(ids, count)
    return weighted_sum(ffn(take_rows(x, slots // ids.shape[1]), offsets, experts, activation), rows, weights)


def _shared_output(x: Tensor, shared: SharedWeights, activation: Activation) -> Tensor:
    x = x.contiguous()
    gate_up = linear(x, shared.gate_up)
    if shared.up is not None:
        gate_up = torch.cat([gate_up, linear(x, shared.up)], dim=-1)
    y = linear(activate(gate_up, activation), shared.down)
    if shared.gate is None:
        return y
    wide = torch.promote_types(x.dtype, torch.float32)
    return y * linear(x.to(wide), shared.gate.to(wide)).sigmoid()


def shared(x: Tensor, shared: SharedWeights, activation: Activation, batch_invariant: bool) -> Tensor:
    width, piece = scratch_width(shared.down), lambda x: _shared_output(x, shared, activation).to(x.dtype)
    return in_pieces(piece, width, x, batch_invariant=batch_invariant)


def routed_and_shared(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    shared: SharedWeights | None,
    activation: Activation,
    routed: Callable[..., Tensor] = _routed_output,
) -> Tensor:
    """The layer after its router."""
    y = routed(x, ids, weights, experts, activation)
    return (y if shared is None else y + _shared_output(x, shared, activation)).to(x.dtype)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, activation: Activation, batch_invariant: bool
) -> Tensor:
    piece = partial(routed_and_shared, experts=experts, shared=None, activation=activation)
    width = ids.shape[1] * scratch_width(experts.down)
    return in_pieces(piece, width, x, ids, weights, batch_invariant=batch_invariant)


def moe(
    x: Tensor,
    router: RouterWeights,
    config: RouterConfig,
    experts: ExpertWeights,
    shared: SharedWeights | None,
    activation: Activation,
    batch_invariant: bool,
) -> Tensor:
    def piece(x: Tensor) -> Tensor:
        return routed_and_shared(x, *_router(x, router, config), experts, shared, activation)

    width = _router_width(router) + config.top_k * scratch_width(experts.down)
    width += 0 if shared is None else scratch_width(shared.down)
    return in_pieces(piece, width, x, batch_invariant=batch_invariant)
