"""From tokens to logits, from logits to each token's experts and weights, and the load-balancing loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.config import RouterConfig
from moe_layer.weights import RouterWeights


def router_logits(x: Tensor, weights: RouterWeights, config: RouterConfig) -> Tensor:
    rounded = config.logits_dtype == "input"
    dtype = torch.promote_types(x.dtype, weights.weight.dtype if rounded else torch.float32)
    logits = F.linear(x.to(dtype), weights.weight.to(dtype), None if weights.bias is None else weights.bias.to(dtype))
    return logits.to(x.dtype) if rounded else logits


def score(logits: Tensor, name: str) -> Tensor:
    if name == "softmax":
        return logits.softmax(-1)
    if name == "sigmoid":
        return logits.sigmoid()
    softplus = F.softplus(logits)
    underflowed = softplus == 0  # the root's slope is infinite there, which would make the gradient NaN
    return softplus.masked_fill(underflowed, 1).sqrt().masked_fill(underflowed, 0)


def _best(keys: Tensor, count: int) -> Tensor:
    """Indices of the largest keys, best first. Unlike topk, a stable sort gives ties to the lower index."""
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def choose(keys: Tensor, config: RouterConfig) -> Tensor:
    """The int64 ids of each token's best `top_k` keys within its best groups."""
    if config.top_groups == config.num_groups:
        return _best(keys, config.top_k)
    groups = keys.unflatten(-1, (config.num_groups, -1))
    group_scores = groups.topk(config.group_score_experts).values.sum(-1)
    kept = _best(group_scores, config.top_groups).sort().values
    # The others are left out rather than masked, since no mask value ranks below a kept key of -inf.
    size = groups.shape[-1]
    candidates = (kept[..., None] * size + torch.arange(size, device=keys.device)).flatten(-2)
    return candidates.gather(-1, _best(keys.gather(-1, candidates), config.top_k))


def weigh(logits: Tensor, ids: Tensor, config: RouterConfig) -> Tensor:
    """The fp32 weights of the experts `ids`: the part of routing that has a gradient."""
    if config.score_after_top_k or config.score != "softmax":
        weights = score(logits.float().gather(-1, ids.long()), config.score)
    else:
        weights = score(logits.float().contiguous(), config.score).gather(-1, ids.long())
    if config.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + config.epsilon)
    return weights * config.scale


def route(logits: Tensor, config: RouterConfig, selection_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    logits = logits.float().contiguous()  # torch's vector and scalar loops differ in the last bit
    keys = logits if config.score_after_top_k else score(logits, config.score)
    ids = choose(keys if selection_bias is None else keys + selection_bias, config)
    return ids.int().contiguous(), weigh(logits, ids, config)


def route_dense(
    logits: Tensor, config: RouterConfig, selection_bias: Tensor | None, keep_all: bool
) -> tuple[Tensor, Tensor]:
    if keep_all:
        probs = score(logits.float().contiguous(), config.score)
        if config.renormalize:
            probs = probs / (probs.sum(-1, keepdim=True) + config.epsilon)
        probs = probs * config.scale
        ids = choose(probs if selection_bias is None else probs + selection_bias, config)
    else:
        ids, weights = route(logits, config, selection_bias)
        probs = logits.new_zeros(logits.shape).scatter_(1, ids.long(), weights.to(logits.dtype))
    return probs, logits.new_zeros(logits.shape, dtype=torch.bool).scatter_(1, ids.long(), True)


def route_dense_backward(logits: Tensor, chosen: Tensor | None, grad_probs: Tensor, config: RouterConfig) -> Tensor:
    """`chosen` is None when the forward kept all the scores."""
    wide = logits.float().contiguous()
    kept = torch.ones_like(wide, dtype=torch.bool) if chosen is None else chosen
    scores = score(wide.where(kept, -torch.inf) if config.score_after_top_k else wide, config.score)
    grad = grad_probs.float().contiguous().where(kept, 0) * config.scale
    if config.renormalize:
        weights = scores.where(kept, 0)
        total = weights.sum(-1, keepdim=True) + config.epsilon
        grad = ((grad - (grad * (weights / total)).sum(-1, keepdim=True)) / total).where(kept, 0)
    if config.score == "softmax":
        grad = scores * (grad - (grad * scores).sum(-1, keepdim=True))
    elif config.score == "sigmoid":
        grad = grad * scores * (1 - scores)
    else:  # the slope of sqrt(softplus) vanishes with the score
        grad = grad * (wide.sigmoid() / (2 * scores)).where(scores != 0, 0)
    return grad.to(logits.dtype)


def aux_loss(probs: Tensor, counts: Tensor, factor: float) -> Tensor:
    return ((probs.sum(0, dtype=torch.float32) * counts).sum() * factor).to(probs.dtype)


def aux_loss_backward(grad: Tensor, counts: Tensor, factor: float, tokens: int) -> Tensor:
    return (counts.float() * (grad.float() * factor)).to(grad.dtype).repeat(tokens, 1)
