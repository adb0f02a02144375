import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from moe_layer import MoEError
from moe_layer.compat.transformer_engine import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)
from tests.compat.choices import SCORE_ERROR, assert_best_chosen, best, mark

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}
RULES = {  # score_function, use_pre_softmax, whether there is a bias
    "pre_softmax": ("softmax", True, False),
    "post_softmax": ("softmax", False, False),
    "sigmoid": ("sigmoid", False, False),
    "sigmoid_bias": ("sigmoid", True, True),
    "sqrtsoftplus": ("sqrtsoftplus", True, False),
    "sqrtsoftplus_bias": ("sqrtsoftplus", False, True),
}
SIZES = [(2048, 32), (7168, 128), (14234, 256)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ramp(tokens, experts, score_function, device):
    if score_function == "softmax":  # up to 182, and 1e-4 apart
        return (torch.arange(tokens * experts, device=device) - tokens * experts // 2).view(tokens, experts) * 1e-4
    along = (torch.arange(experts, device=device) - experts // 2) * 1e-2
    return along + (torch.arange(tokens, device=device) - tokens // 2)[:, None] * 1e-4


def ramp_and_random(tokens, experts, score_function, device):
    """Tokens are routed one by one, so the CPU saves time with a sample that spans the whole ramp."""
    rows = ramp(tokens, experts, score_function, device)[:: 1 if torch.device(device).type == "cuda" else 89]
    return rows, 2 * torch.randn_like(rows)


def assert_same_with_gradient(result, source, expected, exact_source):
    assert_close(result, expected.to(result.dtype))
    upstream = torch.randn_like(result)
    (gradient,) = torch.autograd.grad(result, source, upstream)
    (expected_gradient,) = torch.autograd.grad(expected, exact_source, upstream.double())
    assert_close(gradient, expected_gradient.to(source.dtype))


def check_topk(logits, rule, topk, num_groups=None, group_topk=None, scale=None):
    score_function, pre_softmax, biased = RULES[rule]
    experts = logits.shape[-1]
    bias = 0.2 * torch.randn(experts, device=logits.device) if biased else None
    logits = logits.detach().requires_grad_()
    probs, chosen = fused_topk_with_score_function(
        logits, topk, pre_softmax, num_groups, group_topk, scale, score_function, bias
    )
    assert (probs.shape, probs.dtype) == (logits.shape, logits.dtype)

    exact = logits.detach().double().requires_grad_()
    rows = exact.reshape(-1, experts)
    if rule == "post_softmax":
        keys, slack = rows.detach(), 0.0
        expected = rows.masked_fill(~chosen, -torch.inf).softmax(-1)
    else:
        scores = SCORES[score_function](rows)
        shift = bias.double() if biased else 0.0
        keys, slack = scores.detach() + shift, SCORE_ERROR * (scores.detach() + abs(shift))
        expected = scores * chosen
        if score_function != "softmax" and topk > 1:
            expected = expected / (expected.sum(-1, keepdim=True) + 1e-20)
    assert_best_chosen(chosen, keys, slack, topk, *((num_groups, group_topk) if group_topk else ()))
    assert not probs.reshape(-1, experts).masked_fill(chosen, 0).any()
    expected = expected.view(logits.shape) * (1 if scale is None else scale)
    assert_same_with_gradient(probs, logits, expected, exact)


def check_scores(logits, topk, score_function):
    logits = logits.detach().requires_grad_()
    chosen, scores = fused_compute_score_for_moe_aux_loss(logits, topk, score_function)
    assert scores.dtype == torch.float32
    exact = logits.detach().double().requires_grad_()
    expected = SCORES[score_function](exact.reshape(-1, logits.shape[-1]))
    if score_function != "softmax":
        expected = expected / (expected.sum(-1, keepdim=True) + 1e-20)
    assert torch.equal(chosen, mark(best(scores, topk), logits.shape[-1]))
    assert_best_chosen(chosen, expected.detach(), SCORE_ERROR * expected.detach(), topk)
    assert_same_with_gradient(scores, logits, expected, exact)


@pytest.mark.parametrize("group_topk", [None, 4])
@pytest.mark.parametrize("topk", [4, 8])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("tokens", "experts"), SIZES)
def test_topk_with_every_option(device, tokens, experts, rule, topk, group_topk):
    for logits in ramp_and_random(tokens, experts, RULES[rule][0], device):
        for scale in (None, 1.2):
            check_topk(logits, rule, topk, 8, group_topk, scale)


@pytest.mark.parametrize("rule", ["pre_softmax", "sigmoid_bias"])
def test_topk_on_every_row_of_the_largest_ramp(device, rule):
    check_topk(ramp(14234, 256, RULES[rule][0], device), rule, 8, 8, 4, 1.2)


@pytest.mark.parametrize("rule", RULES)
def test_a_single_choice_keeps_its_score(device, rule):
    check_topk(torch.randn(33, 60, device=device), rule, 1, scale=2.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", ["post_softmax", "sigmoid_bias"])
def test_topk_of_16_bit_logits_with_leading_dimensions(device, rule, dtype):
    check_topk(torch.randn(3, 17, 32, device=device).to(dtype), rule, 4)


def test_topk_of_strided_logits(device):
    buffer = torch.full((9, 40), 1e9, device=device)
    buffer[:, 1:33] = torch.randn(9, 32, device=device)
    check_topk(buffer[:, 1:33], "pre_softmax", 4)
    check_topk(torch.randn(32, 9, device=device).T, "pre_softmax", 4)


def test_a_group_is_scored_by_its_share_of_the_top_k(device):
    # Its best two would keep the first group; its best three keep the second.
    logits = torch.tensor([[5.0, 5.0, -9.0, -9.0, 0.0, 3.0, 3.0, 3.0]], device=device)
    _, chosen = fused_topk_with_score_function(logits, 3, False, 2, 1, None, "softmax", None)
    assert chosen[0].nonzero().flatten().tolist() == [5, 6, 7]


def test_ties_go_to_the_lower_group_and_expert(device):
    probs, chosen = fused_topk_with_score_function(
        torch.zeros(1, 32, device=device), 8, False, 8, 4, None, "sigmoid", None
    )
    assert chosen[0].nonzero().flatten().tolist() == list(range(8))
    assert probs[0].tolist() == [0.125] * 8 + [0.0] * 24


@pytest.mark.parametrize("rule", ["pre_softmax", "post_softmax", "sigmoid", "sqrtsoftplus"])
def test_extreme_logits(device, rule):
    score_function, pre_softmax, _ = RULES[rule]
    logits = torch.randn(6, 32, device=device)
    logits[1], logits[2], logits[3], logits[4], logits[5, 7] = 180, -200, torch.nan, -torch.inf, torch.inf
    options = (4, pre_softmax, None, None, None, score_function, None)
    probs, chosen = fused_topk_with_score_function(logits.requires_grad_(), *options)
    assert chosen.sum(1).tolist() == [4] * 6
    assert not probs.masked_fill(chosen, 0).any()
    assert torch.equal(probs[:1], fused_topk_with_score_function(logits[:1], *options)[0])
    (gradient,) = torch.autograd.grad(probs, logits, torch.randn_like(probs))
    assert probs[:3].isfinite().all()
    assert gradient[:3].isfinite().all()


@pytest.mark.parametrize("topk", [1, 8])
@pytest.mark.parametrize("score_function", SCORES)
@pytest.mark.parametrize(("tokens", "experts"), SIZES[1:])
def test_scores_for_the_loss(device, tokens, experts, score_function, topk):
    for logits in ramp_and_random(tokens, experts, score_function, device):
        check_scores(logits, topk, score_function)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_of_16_bit_logits_with_leading_dimensions(device, dtype):
    check_scores(torch.randn(3, 17, 32, device=device).to(dtype), 4, "sigmoid")


@pytest.mark.parametrize(
    ("shape", "dtype", "count_dtype"),
    [
        ((2048, 32), torch.float32, torch.int32),
        ((14234, 256), torch.float32, torch.int64),
        ((3, 67, 60), torch.bfloat16, torch.int32),
        ((1, 3), torch.float16, torch.int64),
    ],
)
def test_loss(device, shape, dtype, count_dtype):
    experts, tokens, topk, coeff = shape[-1], torch.Size(shape[:-1]).numel(), 2, 7.0
    probs = torch.rand(shape, device=device).to(dtype).requires_grad_()
    counts = torch.randint(1, 1000, (experts,), device=device, dtype=count_dtype)
    loss = fused_moe_aux_loss(probs, counts, tokens, experts, topk, coeff)
    assert (loss.shape, loss.dtype) == ((), dtype)
    exact = probs.detach().double().requires_grad_()
    expected = (exact * counts).sum() * experts * coeff / (topk * tokens**2)
    assert_same_with_gradient(loss, probs, expected, exact)


@pytest.mark.parametrize("score_function", SCORES)
def test_scores_for_the_loss_sum_to_one_with_a_single_choice(device, score_function):
    _, scores = fused_compute_score_for_moe_aux_loss(torch.zeros(3, 4, device=device), 1, score_function)
    torch.testing.assert_close(scores, torch.full_like(scores, 0.25))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 4), (15, 4)], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_indices_go_to_a_buffer_in_place_of_the_map(device, dtype, shape, compiled):
    logits, bias = torch.randn(3, 5, 32, device=device, requires_grad=True), torch.randn(32, device=device)
    arguments = (logits, 4, False, 4, 2, 2.5, "sigmoid", bias)
    buffer = torch.full((*shape[:-1], 8), -1, dtype=dtype, device=device)[..., ::2]
    function = fused_topk_with_score_function
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    probs, indices = function(*arguments, topk_indices=buffer)
    expected, chosen = fused_topk_with_score_function(*arguments)
    assert indices is buffer and torch.equal(probs, expected)
    assert torch.equal(mark(buffer.reshape(15, 4).long(), 32), chosen)
    assert ((logits.sigmoid() + bias).gather(2, buffer.reshape(3, 5, 4).long()).diff() <= 0).all()
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), logits)[0] for each in (probs, expected)))


@pytest.mark.parametrize("count", [torch.tensor(60_000), torch.tensor([60_000.0]), torch.tensor(60_000).int()], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_token_count_may_be_a_tensor(device, count, dtype):
    """Its square is past int32, and the sum before the division past fp16."""
    probs = torch.full((600, 2), 0.5, device=device, dtype=dtype, requires_grad=True)
    counts = torch.tensor([45_000, 15_000], device=device)
    for total in (count, count.to(device)):
        loss = fused_moe_aux_loss(probs, counts, total, 2, 1, 100.0)
        assert (loss.shape, loss.dtype) == ((), dtype) and loss.item() == pytest.approx(1, rel=1e-6)
        (gradient,) = torch.autograd.grad(loss, probs)
        torch.testing.assert_close(gradient, (counts / 18e6).to(dtype).expand(600, 2))


def test_the_loss_reaches_the_logits(device):
    logits = torch.randn(50, 128, device=device, requires_grad=True)
    chosen, scores = fused_compute_score_for_moe_aux_loss(logits, 8, "softmax")
    loss = fused_moe_aux_loss(scores, chosen.sum(0), 200, 64, 8, 1e3)  # totals need not be this call's own sizes
    exact = logits.detach().double().requires_grad_()
    expected = (exact.softmax(-1) * chosen.sum(0)).sum() * 64 * 1e3 / (8 * 200**2)
    assert_same_with_gradient(loss, logits, expected, exact)


def test_no_tokens(device):
    logits = torch.zeros(2, 0, 128, device=device, requires_grad=True)
    probs, chosen = fused_topk_with_score_function(logits, 8, True, None, None, None, "softmax", None)
    assert (probs.shape, chosen.shape) == ((2, 0, 128), (0, 128))
    chosen, scores = fused_compute_score_for_moe_aux_loss(logits, 8, "softmax")
    loss = fused_moe_aux_loss(scores, chosen.sum(0), 16, 128, 8, 0.01)
    assert loss.item() == 0
    (loss + probs.sum()).backward()
    assert logits.grad.shape == logits.shape


def test_a_second_derivative_is_refused(device):
    logits = torch.randn(4, 32, device=device, requires_grad=True)
    probs, _ = fused_topk_with_score_function(logits, 4, True, None, None, None, "softmax", None)
    (gradient,) = torch.autograd.grad(probs.square().sum(), logits, create_graph=True)
    with pytest.raises(MoEError, match="first derivatives"):
        (gradient.square().sum() + logits.sum()).backward()


CALLS = {
    fused_topk_with_score_function: {
        "logits": torch.zeros(2, 8),
        "topk": 2,
        "use_pre_softmax": False,
        "num_groups": None,
        "group_topk": None,
        "scaling_factor": None,
        "score_function": "sigmoid",
        "expert_bias": None,
    },
    fused_compute_score_for_moe_aux_loss: {"logits": torch.zeros(2, 8), "topk": 2, "score_function": "sigmoid"},
    fused_moe_aux_loss: {
        "probs": torch.zeros(2, 8),
        "tokens_per_expert": torch.ones(8, dtype=torch.int32),
        "total_num_tokens": 2,
        "num_experts": 8,
        "topk": 2,
        "coeff": 0.01,
    },
}


@pytest.mark.parametrize(
    ("function", "change", "cause"),
    [
        (fused_topk_with_score_function, {"logits": torch.zeros(2, 8).double()}, "logits.*float64"),
        (fused_topk_with_score_function, {"logits": torch.tensor(0.0)}, "logits"),
        (fused_topk_with_score_function, {"score_function": "tanh"}, "score_function.*tanh"),
        (fused_topk_with_score_function, {"topk": 9}, "topk.*9"),
        (fused_topk_with_score_function, {"topk": 0}, "topk.*0"),
        (fused_topk_with_score_function, {"group_topk": 1}, "num_groups"),
        (fused_topk_with_score_function, {"num_groups": 3, "group_topk": 1}, "num_groups"),
        (fused_topk_with_score_function, {"num_groups": 2, "group_topk": 3, "topk": 3}, "group_topk"),
        (fused_topk_with_score_function, {"num_groups": 4, "group_topk": 3}, "group_topk"),
        (fused_topk_with_score_function, {"num_groups": 8, "group_topk": 1}, "topk"),
        (fused_topk_with_score_function, {"expert_bias": torch.zeros(7)}, "expert_bias"),
        (fused_topk_with_score_function, {"expert_bias": torch.zeros(8, device="meta")}, "expert_bias.*meta"),
        (fused_topk_with_score_function, {"expert_bias": torch.zeros(8), "score_function": "softmax"}, "expert_bias"),
        (fused_compute_score_for_moe_aux_loss, {"logits": torch.zeros(2, 8).double()}, "logits.*float64"),
        (fused_compute_score_for_moe_aux_loss, {"score_function": "identity"}, "score_function"),
        (fused_compute_score_for_moe_aux_loss, {"topk": 9}, "topk"),
        (fused_moe_aux_loss, {"probs": torch.zeros(2, 8).double()}, "probs.*float64"),
        (fused_moe_aux_loss, {"tokens_per_expert": torch.ones(8)}, "tokens_per_expert.*float32"),
        (fused_moe_aux_loss, {"tokens_per_expert": torch.ones(7).int()}, "tokens_per_expert"),
        (fused_moe_aux_loss, {"total_num_tokens": 0}, "total_num_tokens"),
        (fused_moe_aux_loss, {"total_num_tokens": torch.ones(2)}, "total_num_tokens"),
        (fused_topk_with_score_function, {"topk_indices": torch.zeros(2, 2)}, "topk_indices.*float32"),
        (fused_topk_with_score_function, {"topk_indices": torch.zeros(2, 3).int()}, "topk_indices has shape"),
    ],
)
def test_errors_name_the_cause(function, change, cause):
    function(**CALLS[function])
    with pytest.raises(ValueError, match=cause) as error:
        function(**CALLS[function] | change)
    assert isinstance(error.value, MoEError)
