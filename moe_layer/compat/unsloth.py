"""Unsloth's MoE operators. Gradients flow through them as through the plain-torch originals."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer import ops
from moe_layer.compat._translation import FLOATS, as_rows, check_count, largest, normalized, take_rows
from moe_layer.config import MAX_EXPERTS
from moe_layer.errors import InputError
from moe_layer.ops import checks
from moe_layer.ops.checks import INDICES

__all__ = ["calculate_topk", "get_routing_indices", "permute", "torch_grouped_gemm", "unpermute"]


def _score(logits: Tensor, use_sigmoid: bool) -> Tensor:
    wide = logits.float()
    return (wide.sigmoid() if use_sigmoid else wide.softmax(-1)).to(logits.dtype)


def calculate_topk(
    gating_output: Tensor,
    top_k: int,
    use_sigmoid: bool,
    renormalize: bool,
    pre_act: bool = True,
    post_act: bool = False,
) -> tuple[Tensor, Tensor]:
    """Weights in the dtype of `gating_output` [T, E] and int64 ids, both [T, k] and best first.

    `pre_act` scores, rounds to that dtype and then chooses; `post_act` chooses and then scores.
    """
    check_count("top_k", top_k, checks.sizes("gating_output", gating_output, "TE", FLOATS)[1])
    if bool(pre_act) == bool(post_act):
        raise InputError(f"exactly one of pre_act={pre_act} and post_act={post_act} must be true")
    keys = _score(gating_output, use_sigmoid) if pre_act else gating_output
    ids = largest(keys, top_k).long()
    weights = keys.gather(1, ids)
    if post_act:
        weights = _score(weights, use_sigmoid)
    return normalized(weights).to(weights.dtype) if renormalize else weights, ids


def get_routing_indices(
    selected_experts: Tensor, num_experts: int, return_scatter_indices: bool = False
) -> tuple[Tensor, ...]:
    """Each expert's count, the stable argsort of the flattened ids and, on request, its inverse; all int64."""
    check_count("num_experts", num_experts, MAX_EXPERTS)
    offsets, slots, rows = ops.dispatch(
        as_rows("selected_experts", selected_experts, INDICES).reshape(-1, 1), num_experts
    )
    results = offsets.diff().long(), slots.long()
    return (*results, rows.flatten().long()) if return_scatter_indices else results


def permute(X: Tensor, gather_indices: Tensor, topk: int) -> Tensor:
    """Row j of the result is token `gather_indices[j] // topk` of X [..., H]."""
    tokens = as_rows("X", X, checks.FLOATS)
    checks.sizes("gather_indices", gather_indices, ("rows",), INDICES, X.device)
    check_count("topk", topk)
    return take_rows(tokens, gather_indices // topk)


def unpermute(X: Tensor, gather_indices: Tensor) -> Tensor:
    """Row j of X [..., H] moves to place `gather_indices[j]`, which should be a permutation."""
    rows = as_rows("X", X, checks.FLOATS)
    count = rows.shape[0]
    checks.tensor("gather_indices", gather_indices, (count,), INDICES, X.device)
    # A spare place at each end takes the indices that are out of range. A place named twice gets the later row.
    places = gather_indices.long().clamp(-1, count) + 1
    sources = places.new_full((count + 2,), -1).scatter_reduce(0, places, torch.arange(count, device=X.device), "amax")
    return take_rows(rows, sources[1:-1])


def torch_grouped_gemm(X: Tensor, W: Tensor, m_sizes: Tensor, transpose: bool = True) -> Tensor:
    """Consecutive runs of `m_sizes[e]` rows of X times `W[e].T`, or `W[e]` without `transpose`. Later rows are zero."""
    rows = as_rows("X", X, checks.FLOATS)
    count, depth = rows.shape
    shape = checks.sizes("W", W, "ENK" if transpose else "EKN", (X.dtype,), X.device)
    if shape[2 if transpose else 1] != depth:
        raise InputError(f"W {list(shape)} with transpose={transpose} cannot multiply X's rows of {depth}")
    checks.tensor("m_sizes", m_sizes, (shape[0],), (*INDICES, torch.float32), X.device)
    # Clamped before the sum, which then cannot overflow.
    sizes = m_sizes.detach().nan_to_num().clamp(0, count).long()
    return ops.grouped_gemm(rows, W if transpose else W.mT, F.pad(sizes.cumsum(0), (1, 0)))
