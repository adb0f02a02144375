"""FastDeploy's MoE operators on torch tensors. Weights are [in, out], and the experts' GEMMs read them in place."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer import ops
from moe_layer.compat._translation import FLOATS, as_rows, check_count, largest, normalized, rule, take_rows
from moe_layer.config import Activation
from moe_layer.errors import InputError, UnsupportedError
from moe_layer.formats import Projection
from moe_layer.ops import checks, fused
from moe_layer.ops.checks import INDICES
from moe_layer.weights import ExpertWeights, RouterWeights

__all__ = ["ep_moe_expert_combine", "fused_expert_moe", "moe_expert_dispatch", "moe_expert_ffn", "moe_expert_reduce"]

_SWIGLU = Activation(name="swiglu")


def _refuse_quantization(quant_method: str = "None", **scales: Tensor | None) -> None:
    if quant_method not in ("None", "none"):
        raise UnsupportedError(f'quant_method={quant_method!r} is not implemented; pass "None" and dense weights')
    for name, scale in scales.items():
        if scale is not None:
            raise UnsupportedError(f"{name} must be None, as quantized experts are not implemented")


def _tokens(input: Tensor) -> Tensor:
    tokens = as_rows("input", input)
    if input.dim() not in (2, 3):
        raise InputError(f"input has shape {list(input.shape)}, but must be [T, H] or [batch, sequence, H]")
    return tokens


def _bias(name: str, bias: Tensor | None, experts: int, width: int, x: Tensor) -> Tensor | None:
    if bias is None:
        return None
    checks.tensor(name, bias, (experts, 1, width), (x.dtype,), x.device)
    return bias[:, 0]


def _experts(
    x: Tensor, up_gate: Tensor, down: Tensor, up_gate_bias: Tensor | None, down_bias: Tensor | None
) -> ExpertWeights:
    hidden, dtypes = x.shape[1], (x.dtype,)
    experts, intermediate, _ = checks.sizes("down_proj_weight", down, "EIH", dtypes, x.device)
    checks.tensor("down_proj_weight", down, (experts, intermediate, hidden), dtypes, x.device)
    checks.tensor("up_gate_proj_weight", up_gate, (experts, hidden, 2 * intermediate), dtypes, x.device)
    return ExpertWeights(
        Projection(up_gate.mT, bias=_bias("up_gate_proj_bias", up_gate_bias, experts, 2 * intermediate, x), halves=2),
        Projection(down.mT, bias=_bias("down_proj_bias", down_bias, experts, hidden, x)),
    )


def _winner_of_each_run(logits: Tensor, runs: int, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The ids and weights of `group_moe`."""
    experts = logits.shape[1]
    if experts % runs:
        raise InputError(f"group_moe needs moe_topk={runs} to divide the {experts} experts")
    size = experts // runs
    scores = logits.float().unflatten(1, (runs, size)).softmax(-1).flatten(1)
    winners = largest((scores if bias is None else scores + bias).reshape(-1, size), 1).view(-1, runs)
    ids = winners + torch.arange(0, experts, size, dtype=torch.int32, device=logits.device)
    return ids, scores.gather(1, ids.long())


def fused_expert_moe(
    input: Tensor,
    gate_weight: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_bias: Tensor | None,
    down_proj_scale: Tensor | None,
    quant_method: str,
    moe_topk: int,
    norm_topk_prob: bool,
    group_moe: bool,
) -> Tensor:
    """The whole layer, in the shape of `input`: fp32 logits, softmax, top-k and SwiGLU experts.

    `gate_weight` is [H, E]; the projections are [E, H, 2I], gate first, and [E, I, H]; their biases are [E, 1, out].
    """
    _refuse_quantization(quant_method, up_gate_proj_scale=up_gate_proj_scale, down_proj_scale=down_proj_scale)
    x = _tokens(input)
    experts = _experts(x, up_gate_proj_weight, down_proj_weight, up_gate_proj_bias, down_proj_bias)
    count = experts.down.shape[0]
    checks.tensor("gate_weight", gate_weight, (x.shape[1], count), (torch.float32, x.dtype), x.device)
    check_count("moe_topk", moe_topk, count)
    if group_moe:
        with torch.autocast(x.device.type, enabled=False):
            ids, weights = _winner_of_each_run(x.float() @ gate_weight.float(), moe_topk, None)
        return fused.experts(input, ids, normalized(weights) if norm_topk_prob else weights, experts, _SWIGLU)
    config = rule(top_k=moe_topk, renormalize=bool(norm_topk_prob), logits_dtype="float32")
    return fused.moe(input, RouterWeights(gate_weight.T.contiguous()), config, experts, None, _SWIGLU)


def moe_expert_dispatch(
    input: Tensor,
    gating_output: Tensor,
    gating_correction_bias: Tensor | None,
    w4a8_in_scale: Tensor | None,
    moe_topk: int,
    group_moe: bool,
    topk_only_mode: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Route the tokens and copy them into expert order.

    `topk_only_mode` takes `gating_output` as scores. Otherwise they are its softmax, which `group_moe` takes within
    each of k runs of experts, to pick each run's winner. The bias, [E] or [1, E], steers the choice alone.

    Returns:
        The rows [T * k, H]; the inclusive prefix sum of their counts, int64 [E]; each slot's row, int32 [k, T];
        the weights, fp32 [T, k], not renormalised; the ids, int32 [T, k]; and each row's expert, int32 [T * k].
    """
    _refuse_quantization(w4a8_in_scale=w4a8_in_scale)
    x = _tokens(input)
    logits = as_rows("gating_output", gating_output)
    experts = logits.shape[1]
    checks.tensor("gating_output", logits, (x.shape[0], experts), FLOATS, x.device)
    check_count("moe_topk", moe_topk, experts)
    bias = gating_correction_bias
    if bias is not None:
        bias = as_rows("gating_correction_bias", bias).squeeze(0)
        checks.tensor("gating_correction_bias", bias, (experts,), FLOATS, x.device)

    if topk_only_mode:
        scores = logits.float()
        ids = largest(scores if bias is None else scores + bias, moe_topk)
        weights = scores.gather(1, ids.long())
    elif group_moe:
        ids, weights = _winner_of_each_run(logits, moe_topk, bias)
    else:
        ids, weights = ops.route(logits, rule(top_k=moe_topk, renormalize=False, selection_bias=bias is not None), bias)
    offsets, slots, rows = ops.dispatch(ids, experts)
    row_experts = ids.flatten().index_select(0, slots)
    return take_rows(x, slots // moe_topk), offsets[1:].long(), rows.T.contiguous(), weights, ids, row_experts


def moe_expert_ffn(
    permute_input: Tensor,
    tokens_expert_prefix_sum: Tensor,
    up_gate_proj_weight: Tensor,
    down_proj_weight: Tensor,
    up_gate_proj_bias: Tensor | None,
    up_gate_proj_scale: Tensor | None,
    down_proj_scale: Tensor | None,
    down_proj_in_scale: Tensor | None,
    expert_idx_per_token: Tensor | None,
    quant_method: str,
    used_in_ep_low_latency: bool,
) -> Tensor:
    """Each row through its expert, unweighted and without the second bias.

    `expert_idx_per_token` is not read, since the prefix sum says the same.
    """
    _refuse_quantization(
        quant_method,
        up_gate_proj_scale=up_gate_proj_scale,
        down_proj_scale=down_proj_scale,
        down_proj_in_scale=down_proj_in_scale,
    )
    if used_in_ep_low_latency:
        raise UnsupportedError("used_in_ep_low_latency is not implemented; pass rows [T * k, H] and their prefix sum")
    checks.sizes("permute_input", permute_input, ("rows", "H"), FLOATS)
    experts = _experts(permute_input, up_gate_proj_weight, down_proj_weight, up_gate_proj_bias, None)
    shape = (experts.down.shape[0],)
    checks.tensor("tokens_expert_prefix_sum", tokens_expert_prefix_sum, shape, INDICES, permute_input.device)
    return fused.ffn(permute_input, F.pad(tokens_expert_prefix_sum, (1, 0)), experts, _SWIGLU)


def moe_expert_reduce(
    ffn_out: Tensor,
    top_k_weight: Tensor,
    permute_indices_per_token: Tensor,
    top_k_indices: Tensor,
    down_proj_bias: Tensor | None,
    norm_topk_prob: bool,
    routed_scaling_factor: float,
) -> Tensor:
    """[T, H], the weighted sum of each token's rows plus their biases. `permute_indices_per_token` is [k, T]."""
    _, hidden = checks.sizes("ffn_out", ffn_out, ("rows", "H"), FLOATS)
    device = ffn_out.device
    tokens, top_k = checks.sizes("top_k_weight", top_k_weight, "Tk", FLOATS, device)
    checks.tensor("permute_indices_per_token", permute_indices_per_token, (top_k, tokens), INDICES, device)
    checks.tensor("top_k_indices", top_k_indices, (tokens, top_k), INDICES, device)
    weights = normalized(top_k_weight) if norm_topk_prob else top_k_weight
    if routed_scaling_factor != 1:
        weights = weights.float() * routed_scaling_factor
    if down_proj_bias is None:
        return ops.combine(ffn_out, permute_indices_per_token.T, weights)
    experts = checks.sizes("down_proj_bias", down_proj_bias, "E1H", FLOATS)[0]
    bias = _bias("down_proj_bias", down_proj_bias, experts, hidden, ffn_out)
    return ops.combine(ffn_out, permute_indices_per_token.T, weights, bias=bias, ids=top_k_indices)


def ep_moe_expert_combine(
    ffn_out: Tensor,
    moe_index: Tensor,
    weights: Tensor,
    recv_token_num: int,
    expand_token_num: int,
    hidden_dim: int,
    topk: int,
) -> Tensor:
    """[T, H], the weighted sum of each token's rows. `moe_index` is [T, k]; -1 skips a slot, whatever its weight."""
    shape = (recv_token_num, topk)
    checks.sizes("ffn_out", ffn_out, ("expand_token_num", "hidden_dim"), FLOATS)
    device = ffn_out.device
    checks.tensor("ffn_out [expand_token_num, hidden_dim]", ffn_out, (expand_token_num, hidden_dim), FLOATS, device)
    checks.tensor("moe_index [recv_token_num, topk]", moe_index, shape, INDICES, device)
    return ops.combine(ffn_out, moe_index, weights)
