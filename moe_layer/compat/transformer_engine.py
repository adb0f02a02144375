"""TransformerEngine's fused router. All three functions compute in fp32 and are differentiable."""

import math

import torch
from torch import Tensor

from moe_layer import ops
from moe_layer.compat._translation import FLOATS, as_rows, check_count, rule
from moe_layer.errors import InputError
from moe_layer.ops import balancing, checks

__all__ = ["fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"]

_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def _scoring(logits: Tensor, topk: int, score_function: str) -> dict[str, object]:
    check_count("topk", topk, logits.shape[1])
    if score_function not in _SCORES:
        raise InputError(f"score_function must be one of {', '.join(map(repr, _SCORES))}, not {score_function!r}")
    return {"top_k": topk, "score": _SCORES[score_function], "renormalize": score_function != "softmax"}


def _groups(experts: int, topk: int, num_groups: int | None, group_topk: int | None) -> dict[str, int]:
    if group_topk is None:
        return {}
    if num_groups is None:
        raise InputError(f"group_topk={group_topk} needs num_groups")
    check_count("num_groups", num_groups, experts)
    check_count("group_topk", group_topk, min(num_groups, topk))
    if experts % num_groups:
        raise InputError(f"num_groups={num_groups} does not divide the {experts} experts")
    if topk > group_topk * experts // num_groups:
        raise InputError(f"topk={topk} exceeds group_topk={group_topk} groups of {experts // num_groups} experts")
    return {"num_groups": num_groups, "top_groups": group_topk, "group_score_experts": topk // group_topk}


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    *,
    topk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose and weigh each token's experts.

    Args:
        logits: [..., E].
        topk: Experts for each token.
        use_pre_softmax: Take the softmax over all experts, rather than over the chosen. Other scores ignore it.
        num_groups: The experts form this many equal groups. Ignored without `group_topk`.
        group_topk: Choose within the best so many groups, each scored by its best `topk // group_topk` experts.
        scaling_factor: Multiplies the weights last.
        score_function: "softmax", "sigmoid" or "sqrtsoftplus". The last two are renormalised unless `topk` is 1.
        expert_bias: [E], added to those two scores for the choice alone.
        topk_indices: An int16, int32 or int64 buffer [..., k] or [T, k], to fill with the chosen experts, best first.

    Returns:
        The weights in the logits' shape and dtype, zero where not chosen; and the choice, bool [T, E], or that buffer.
    """
    rows = as_rows("logits", logits)
    experts = rows.shape[1]
    if scaling_factor is not None and not 0 < scaling_factor < math.inf:
        raise InputError(f"scaling_factor must be None or a finite number above 0, not {scaling_factor!r}")
    config = rule(
        **_scoring(rows, topk, score_function) | ({"renormalize": False} if topk == 1 else {}),
        **_groups(experts, topk, num_groups, group_topk),
        score_after_top_k=score_function == "softmax" and not use_pre_softmax,
        scale=1.0 if scaling_factor is None else float(scaling_factor),
        selection_bias=expert_bias is not None,
    )
    if expert_bias is not None:
        if score_function == "softmax":
            raise InputError('expert_bias must be None with score_function="softmax"; it steers the other scores only')
        checks.tensor("expert_bias", expert_bias, (experts,), FLOATS, logits.device)
    probs, choice = balancing.route_dense(rows, config, expert_bias)
    if topk_indices is not None:
        is_flat = isinstance(topk_indices, Tensor) and topk_indices.dim() == 2
        shape = (*(rows if is_flat else logits).shape[:-1], topk)
        checks.tensor("topk_indices", topk_indices, shape, (torch.int16, *checks.INDICES), logits.device)
        choice = topk_indices.copy_(ops.route(rows.detach(), config, expert_bias)[0].view(shape))
    return probs if logits.dim() == 2 else probs.view(logits.shape), choice


def fused_compute_score_for_moe_aux_loss(logits: Tensor, topk: int, score_function: str) -> tuple[Tensor, Tensor]:
    """The map of each token's `topk` best scores, bool [T, E]; and every expert's score, fp32 [T, E].

    Scores other than the softmax are divided by their row's sum.
    """
    rows = as_rows("logits", logits)
    all_scores, routing_map = balancing.route_dense(rows, rule(**_scoring(rows, topk, score_function)), keep_all=True)
    return routing_map, all_scores


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """The balancing loss, `sum(probs * tokens_per_expert) * num_experts * coeff / (topk * total_num_tokens**2)`."""
    rows = as_rows("probs", probs)
    checks.tensor("tokens_per_expert", tokens_per_expert, (rows.shape[1],), checks.INDICES, probs.device)
    check_count("num_experts", num_experts)
    check_count("topk", topk)
    if not isinstance(total_num_tokens, Tensor):
        check_count("total_num_tokens", total_num_tokens)
        return balancing.aux_loss(rows, tokens_per_expert, num_experts * coeff / (topk * total_num_tokens**2))
    count = total_num_tokens.detach().squeeze()
    device = count.device if count.is_cpu else probs.device
    checks.tensor("total_num_tokens", count, (), (*checks.INDICES, *checks.FLOATS), device)
    # In fp32, since the sum may not fit 16 bits before it is divided.
    loss = balancing.aux_loss(rows.float(), tokens_per_expert, num_experts * coeff / topk)
    return (loss / count.float().square()).to(probs.dtype)
