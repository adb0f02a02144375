import math
import random

import pytest
import torch

from moe_layer import RouterConfig, ops
from moe_layer.ops import fused
from moe_layer.weights import RouterWeights
from tests import oracle
from tests.builders import EXPERTS, GROUPED_ROUTER, HIDDEN, PLAIN_ROUTER, RULES, make_layer, poison, randn, strided


def route(device, logits, bias=None, **fields):
    bias = None if bias is None else torch.tensor(bias, dtype=torch.float32, device=device)
    config = RouterConfig(**fields)  # a bias that is given counts, whatever the config says
    ids, weights = ops.route(torch.tensor(logits, dtype=torch.float32, device=device), config, bias)
    return ids.tolist(), weights.tolist()


def check_random_logits(device, config, experts, tokens=67, dtype=torch.float32):
    logits = randn(tokens, experts, device=device, dtype=dtype, std=2.0)
    bias = randn(experts, device=device, dtype=torch.float32, seed=1, std=0.1) if config.selection_bias else None
    poison(device)
    oracle.assert_routing(*ops.route(logits, config, bias), logits, config, bias)


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_the_oracle(device, rule):
    check_random_logits(device, RULES[rule], EXPERTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_logits_of_other_dtypes(device, dtype):
    check_random_logits(device, PLAIN_ROUTER, EXPERTS, tokens=1025, dtype=dtype)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (3, 3), (60, 6), (60, 60), (384, 10), (513, 33), (2304, 6)])
def test_odd_counts(device, experts, top_k):
    check_random_logits(device, RouterConfig(top_k=top_k), experts)


def test_random_rules(device):
    rng = random.Random(0)
    for _ in range(60 if device == "cpu" else 4):  # on a GPU each one is compiled
        groups, size = rng.choice([1, 2, 3, 8]), rng.choice([2, 5, 32, 48])
        kept = rng.randint(1, groups)
        config = RouterConfig(
            top_k=rng.randint(1, min(12, kept * size)),
            score=rng.choice(["softmax", "sigmoid", "sqrt_softplus"]),
            score_after_top_k=rng.random() < 0.3,
            renormalize=rng.random() < 0.5,
            scale=rng.choice([1.0, 2.5]),
            selection_bias=rng.random() < 0.5,
            num_groups=groups,
            top_groups=kept,
            group_score_experts=rng.randint(1, min(3, size)),
        )
        check_random_logits(device, config, groups * size, tokens=rng.randint(1, 40))


def test_the_oracle_rejects_a_wrong_choice():
    logits = torch.tensor([[0.0, 1.0, 2.0, 3.0]])
    config = RouterConfig(top_k=2)
    ids = torch.tensor([[3, 1]], dtype=torch.int32)
    with pytest.raises(AssertionError, match="token 0"):
        oracle.assert_routing(ids, oracle.slot_weights(logits, ids, config).float(), logits, config)


def test_ties_go_to_the_lower_expert(device):
    assert route(device, [[0] * 384] * 3, top_k=8)[0] == [list(range(8))] * 3
    assert route(device, [[1, 5, 5, 5]], top_k=2)[0] == [[1, 2]]
    zeros = [[-0.0, 0.0, -0.0, 0.0], [0.0, -0.0, 0.0, -1.0]]
    assert route(device, zeros, top_k=2, score_after_top_k=True)[0] == [[0, 1], [0, 1]]


def test_groups_tie_to_the_lower_and_dropped_ones_stay_dropped(device):
    rule = {"top_k": 2, "score": "sigmoid", "num_groups": 2, "top_groups": 1}
    assert route(device, [[0, 1, 0, 2, 2, 1, 0, 0]], [0] * 8, **rule)[0] == [[3, 1]]
    assert route(device, [[0] * 8], [-6, -6.1, -6.2, -6.3, -7, -7, -7, -7], **rule)[0] == [[0, 1]]


def test_a_kept_key_of_minus_infinity_beats_a_dropped_group(device):
    rule = {"top_k": 2, "score": "sigmoid", "num_groups": 2, "top_groups": 1, "group_score_experts": 1}
    assert route(device, [[0, 0, 0, 0]], [0, 0, -math.inf, 1], **rule)[0] == [[3, 2]]


def test_renormalising_tiny_scores(device):
    _, (underflowed, tiny) = route(device, [[-200] * 4, [-20] * 4], top_k=2, score="sigmoid")
    assert underflowed == [0, 0]
    assert tiny == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("rule", ["softmax", "after_top_k", "grouped_sigmoid", "sqrt_softplus"])
def test_nan_and_infinite_logits_give_valid_ids_and_spare_other_tokens(device, rule):
    config = RULES[rule]
    clean = randn(9, EXPERTS, device=device, dtype=torch.float32)
    bias = torch.zeros(EXPERTS, device=device) if config.selection_bias else None
    logits = clean.clone()
    logits[0], logits[1, 5], logits[2], logits[3, 9] = math.nan, math.inf, -math.inf, math.nan
    ids, weights = ops.route(logits, config, bias)
    for row in ids.tolist():
        assert len(set(row) & set(range(EXPERTS))) == config.top_k
    assert weights[0].isnan().all()
    for actual, expected in zip((ids, weights), ops.route(clean, config, bias), strict=True):
        assert torch.equal(actual[4:], expected[4:])


def test_strided_logits_give_the_same_bits(device):
    logits, config = randn(4, 60, device=device, dtype=torch.float32), RouterConfig(top_k=6)
    expected = ops.route(logits, config)
    compiled = torch.compile(ops.route, fullgraph=True, backend="aot_eager")
    for view in (strided(logits, 1e9), logits.T.contiguous().T):
        for route_with in (ops.route, compiled):
            assert all(map(torch.equal, route_with(view, config), expected))


def test_no_tokens(device):
    ids, weights = ops.route(
        torch.empty(0, EXPERTS, device=device), GROUPED_ROUTER, torch.zeros(EXPERTS, device=device)
    )
    assert (ids.shape, ids.dtype, weights.shape, weights.dtype) == ((0, 4), torch.int32, (0, 4), torch.float32)


@pytest.mark.parametrize(
    ("rule", "dtype", "weight_dtype"),
    [
        ("softmax", torch.bfloat16, torch.bfloat16),
        ("softmax", torch.float16, torch.float16),
        ("after_top_k", torch.bfloat16, torch.bfloat16),
        ("after_top_k", torch.bfloat16, torch.float32),
        ("grouped_sigmoid", torch.bfloat16, torch.bfloat16),
        ("grouped_sigmoid", torch.bfloat16, torch.float32),
    ],
    ids=str,
)
def test_the_router_differs_from_the_oracle_only_at_near_ties(device, rule, dtype, weight_dtype):
    config = RULES[rule]
    router = make_layer(device, weight_dtype, router=config).router._weights()
    for tokens in (1, 8, 9, 65, 1500):
        x = randn(tokens, HIDDEN, device=device, dtype=dtype, seed=tokens)
        logits = oracle.logits(x, router)
        rounding = torch.finfo(dtype).eps / 2 * logits.abs().max().item() if config.logits_dtype == "input" else 0
        poison(device)
        ids, weights = fused.router(x, router, config)
        oracle.assert_routing(ids, weights, logits, config, router.selection_bias, logit_error=rounding + 1e-4)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(("logits_dtype", "best"), [("input", 2), ("float32", 5)])
def test_logits_dtype_decides_whether_close_logits_tie(device, tokens, logits_dtype, best):
    weight = torch.zeros(EXPERTS, HIDDEN, device=device, dtype=torch.bfloat16)
    weight[2, 0], weight[5, 0], weight[5, 1] = 1, 1, 2**-10
    x = torch.ones(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    ids, _ = fused.router(x, RouterWeights(weight), RouterConfig(top_k=4, logits_dtype=logits_dtype))
    assert ids[:, 0].tolist() == [best] * tokens
