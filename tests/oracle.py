"""Loops in fp32 and Python floats that share no code with the package, and the comparisons that the tests use."""

import itertools
import math

import torch

TOLERANCE = 0.015  # relative L2 error of one token in a 16-bit dtype


def token_errors(actual, expected):
    """Each token's relative L2 error. A token that should be zero has error 0 only if it is."""
    actual, expected = (t.detach().double().reshape(-1, t.shape[-1]) for t in (actual, expected))
    return (actual - expected.to(actual.device)).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-300).to(
        actual.device
    )


def assert_tokens_close(actual, expected, tolerance=None):
    if tolerance is None:
        tolerance = TOLERANCE if actual.element_size() == 2 else 1e-4
    assert actual.shape == expected.shape
    errors = token_errors(actual, expected)
    wrong = (~(errors <= tolerance)).nonzero().flatten().tolist()
    assert not wrong, f"{len(wrong)} of {len(errors)} tokens are wrong: {wrong[:8]} by {errors[wrong[:8]].tolist()}"


def activate(gate_up, activation, interleaved=False):
    name, limit = activation.name, activation.limit
    if name == "relu2":
        return gate_up.clamp(min=0) ** 2
    half = gate_up.shape[-1] // 2
    gate, up = (gate_up[:, 0::2], gate_up[:, 1::2]) if interleaved else (gate_up[:, :half], gate_up[:, half:])
    if name == "swiglu":
        return gate * gate.sigmoid() * up
    if name == "geglu":
        return gate / 2 * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) * up
    up = up.clamp(-limit, limit)
    if name == "swiglu_clamp":
        return (gate * gate.sigmoid()).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if name == "clamp_swiglu":
        return gate * gate.sigmoid() * up
    assert name == "gpt_oss", f"the oracle does not know {name}"
    return gate * (activation.slope * gate).sigmoid() * (up + 1)


def _affine(x, weight, bias, expert):
    return x @ weight[expert].float().T + (0 if bias is None else bias[expert].float())


def one_expert(x, experts, expert, activation):
    gate_up = _affine(x.float(), experts.gate_up.weight, experts.gate_up.bias, expert)
    middle = activate(gate_up, activation, experts.gate_up.interleaved)
    return _affine(middle, experts.down.weight, experts.down.bias, expert)


def experts(x, ids, weights, bundle, activation, weight_inputs=False):
    y = torch.zeros(x.shape, device=x.device)
    for expert in ids.unique().tolist():
        if 0 <= expert < len(bundle.down.weight):
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            weight = weights[tokens, slots, None].float()
            before, after = (weight, 1) if weight_inputs else (1, weight)
            y = y.index_add(0, tokens, after * one_expert(before * x[tokens].float(), bundle, expert, activation))
    return y


def shared(x, bundle, activation):
    x = x.float()
    gate_up = bundle.gate_up if bundle.up is None else torch.cat([bundle.gate_up, bundle.up])
    y = activate(x @ gate_up.float().T, activation) @ bundle.down.float().T
    return y if bundle.gate is None else y * (x @ bundle.gate.float().T).sigmoid()


def layer(module, x, ids, weights):
    """A MoELayer's output on fixed routing."""
    activation = module.config.resolved_activation
    y = experts(x, ids, weights, module.experts._weights(), activation, module.config.weight_inputs)
    return y if module.shared is None else y + shared(x, module.shared._weights(), activation)


def grouped_gemm(x, weight, offsets, bias=None):
    y = torch.zeros(len(x), weight.shape[1], device=x.device)
    bounds = offsets.clamp(0, len(x)).tolist()
    for expert in range(len(weight)):
        run = slice(bounds[expert], bounds[expert + 1])
        y[run] = _affine(x[run].float(), weight, bias, expert)
    return y


def dispatch(ids, num_experts):
    """offsets, slots and rows as flat lists."""
    flat = ids.flatten().tolist()
    runs = [[] for _ in range(num_experts)]
    for slot, expert in enumerate(flat):
        if 0 <= expert < num_experts:
            runs[expert].append(slot)
    offsets, slots, rows = [0], [], [-1] * len(flat)
    for run in runs:
        slots += run
        offsets.append(len(slots))
    for row, slot in enumerate(slots):
        rows[slot] = row
    return offsets, slots + [-1] * (len(flat) - len(slots)), rows


def logits(x, router):
    """Unrounded, in fp64."""
    return x.double() @ router.weight.double().T + (0 if router.bias is None else router.bias.double())


def _scores(values, name):
    if name == "softmax":
        return values.exp() / values.exp().sum(-1, keepdim=True)
    return 1 / (1 + (-values).exp()) if name == "sigmoid" else values.exp().log1p().sqrt()


def slot_weights(values, ids, config):
    """The fp64 weights of `ids`, given logits of moderate size."""
    values, ids = values.double(), ids.long()
    if config.score_after_top_k:
        weights = _scores(values.gather(1, ids), config.score)
    else:
        weights = _scores(values, config.score).gather(1, ids)
    return config.scale * weights / (weights.sum(-1, keepdim=True) + config.epsilon if config.renormalize else 1)


def _choice(keys, config):
    """One token's ids, and the least gap between two keys, or two groups' scores, that decided them."""
    size, gaps = len(keys) // config.num_groups, [math.inf]
    allowed = range(len(keys))
    if config.top_groups < config.num_groups:
        sums = [sum(sorted(keys[g : g + size])[-config.group_score_experts :]) for g in range(0, len(keys), size)]
        order = sorted(range(config.num_groups), key=lambda group: -sums[group])
        gaps.append((sums[order[config.top_groups - 1]] - sums[order[config.top_groups]]) / config.group_score_experts)
        allowed = [expert for expert in allowed if expert // size in order[: config.top_groups]]
    ranked = sorted(allowed, key=lambda expert: -keys[expert])[: config.top_k + 1]
    gaps += [keys[a] - keys[b] for a, b in itertools.pairwise(ranked)]
    return ranked[: config.top_k], min(gaps)


def assert_routing(ids, weights, values, config, selection_bias=None, logit_error=2e-6):
    """Check a routing against the logits `values`, of which the router saw each to within `logit_error`.

    A token's ids may differ from ours only if two of the keys that decided them are within that error of each other.
    """
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.shape == weights.shape == (len(values), config.top_k)
    ids, weights, values = ids.cpu(), weights.detach().cpu(), values.detach().double().cpu()
    scores = values if config.score_after_top_k else _scores(values, config.score)
    keys = scores if selection_bias is None else scores + selection_bias.double().cpu()
    # No score changes faster than its logit, and a softmax changes in proportion to itself.
    is_softmax = config.score == "softmax" and not config.score_after_top_k
    slack = 2 * logit_error * (scores.amax(-1) if is_softmax else torch.ones(len(keys))) + 3e-7 * keys.abs().amax(-1)
    for token, (row, chosen, allowed_gap) in enumerate(zip(keys.tolist(), ids.tolist(), slack.tolist(), strict=True)):
        expected, gap = _choice(row, config)
        assert len(set(chosen)) == config.top_k and min(chosen) >= 0 and max(chosen) < len(row), (token, chosen)
        assert chosen == expected or gap <= allowed_gap, f"token {token}: {chosen}, not {expected}, at a gap of {gap}"
    torch.testing.assert_close(weights.double(), slot_weights(values, ids, config), rtol=3 * logit_error + 1e-5, atol=0)
