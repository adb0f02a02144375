"""The routed and shared experts, judged on fixed routing."""

import math
import random

import pytest
import torch

from moe_layer import Activation
from moe_layer.config import ACTIVATIONS
from moe_layer.ops import fused
from tests import oracle
from tests.builders import (
    EXPERTS,
    HIDDEN,
    TOKEN_COUNTS,
    changed,
    dense_experts,
    interleaved,
    make_experts,
    make_routing,
    make_shared,
    misaligned,
    poison,
    randn,
    stored_in_out,
    strided,
    transposed,
)
from tests.kernels.forcing import each_decoder
from tests.oracle import assert_tokens_close

SWIGLU = Activation(name="swiglu")
# The limits are low enough to bind on many values.
PARAMETERS = {"clamp_swiglu": {"limit": 0.5}, "swiglu_clamp": {"limit": 0.5}, "gpt_oss": {"limit": 0.75, "slope": 2.5}}
FEW_AND_MANY = (3, 40, 700)


def check(experts, activation=SWIGLU, token_counts=FEW_AND_MANY, top_k=4, **options):
    count, hidden, _ = experts.down.shape
    device, dtype = experts.down.weight.device, experts.down.weight.dtype
    for tokens in token_counts:
        x = randn(tokens, hidden, device=device, dtype=dtype, seed=tokens)
        ids, weights = make_routing(tokens, device, top_k, count, seed=tokens)
        poison(device)
        y = fused.experts(x, ids, weights, experts, activation, **options)
        assert y.dtype == dtype and y.is_contiguous()
        assert_tokens_close(y, oracle.experts(x, ids, weights, experts, activation, **options))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_decoder()
def test_every_token_count(device, dtype, bias):
    check(make_experts(device, dtype, expert_bias=bias), token_counts=(0, *TOKEN_COUNTS))


@pytest.mark.parametrize("name", ACTIVATIONS)
@each_decoder()
def test_every_activation(device, name):
    activation = Activation(name=name, **PARAMETERS.get(name, {}))
    check(make_experts(device, activation=activation, expert_bias=True), activation)


@each_decoder()
def test_interleaved_weights(device):
    check(interleaved(make_experts(device, expert_bias=True)))


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_transposed_weights(device, is_interleaved):
    experts = stored_in_out(make_experts(device, expert_bias=True))
    check(interleaved(experts) if is_interleaved else experts)


@each_decoder()
def test_misaligned_biases(device):
    experts = make_experts(device, expert_bias=True)
    check(changed(experts, **{name: {"bias": misaligned(each.bias)} for name, each in experts._asdict().items()}))


@pytest.mark.parametrize("top_k", [1, 4])
@each_decoder()
def test_weights_on_the_inputs(device, top_k):
    check(make_experts(device), token_counts=(2, *FEW_AND_MANY), top_k=top_k, weight_inputs=True)


@pytest.mark.parametrize(("hidden", "intermediate"), [(72, 40), (2880, 2880)])
@each_decoder()
def test_odd_widths(device, hidden, intermediate):
    on_cpu = device == "cpu"
    dtype = torch.float32 if on_cpu and hidden > 1000 else torch.bfloat16  # many CPUs multiply bf16 very slowly
    experts = make_experts(device, dtype, hidden_size=hidden, intermediate_size=intermediate, num_experts=4)
    check(experts, token_counts=(3, 40) if on_cpu else FEW_AND_MANY, top_k=2)


@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (3, 3), (60, 60), (384, 10), (513, 33), (2304, 6)])
@each_decoder()
def test_odd_counts(device, count, top_k):
    shapes = ((count, 128, 64), (count, 64, 64))
    experts = dense_experts(*(randn(*shape, device=device, seed=shape[1], std=0.125) for shape in shapes))
    check(experts, token_counts=(2, 150), top_k=top_k)
    check(experts, token_counts=[4], top_k=min(top_k, 32))  # the most that the strip kernel takes


@each_decoder()
def test_random_skewed_routing_with_repeated_and_foreign_ids(device):
    experts, rng = make_experts(device, expert_bias=True), random.Random(0)
    for seed in range(16):
        tokens, busy = rng.randint(1, rng.choice([8, 64, 900])), rng.sample(range(-2, EXPERTS + 2), rng.randint(1, 9))
        ids = torch.tensor([rng.choices(busy, k=4) for _ in range(tokens)], device=device)
        x, (_, weights) = randn(tokens, HIDDEN, device=device, seed=seed), make_routing(tokens, device, seed=seed)
        poison(device)
        y = fused.experts(x, ids, weights, experts, SWIGLU)
        assert_tokens_close(y, oracle.experts(x, ids, weights, experts, SWIGLU))


@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@each_decoder()
def test_foreign_slots_are_skipped_whatever_their_weight(device, dtype, weight_inputs):
    experts = make_experts(device, num_experts=4, expert_bias=True)
    far = 2**31 - 1 if dtype == torch.int32 else 2**32 + 1
    for repeats in (1, 200):
        ids = torch.tensor([[0, -1], [-1, -1], [4, 2], [far, 1]] * repeats, device=device, dtype=dtype)
        weights = torch.where((ids >= 0) & (ids < 4), 0.5, math.nan)
        x = randn(len(ids), HIDDEN, device=device)
        poison(device)
        y = fused.experts(x, ids, weights, experts, SWIGLU, weight_inputs=weight_inputs)
        assert not y[1].any()
        assert_tokens_close(y, oracle.experts(x, ids, weights, experts, SWIGLU, weight_inputs))
    poison(device)
    assert not fused.experts(x[:2], ids[[1, 1]], weights[[1, 1]], experts, SWIGLU, weight_inputs=weight_inputs).any()


@each_decoder()
def test_a_repeated_id_counts_twice(device):
    experts, x = make_experts(device, num_experts=4, expert_bias=True), randn(1, HIDDEN, device=device)
    ids, weights = torch.tensor([[3, 3]], device=device), torch.tensor([[0.25, 0.75]], device=device)
    assert_tokens_close(fused.experts(x, ids, weights, experts, SWIGLU), oracle.one_expert(x, experts, 3, SWIGLU))


@each_decoder(*FEW_AND_MANY)
def test_layouts_and_dtypes_of_the_arguments_do_not_change_the_bits(device, tokens):
    experts, x = make_experts(device), randn(tokens, HIDDEN, device=device)
    ids, weights = make_routing(tokens, device)
    weights = weights.clamp(min=0.01).bfloat16().float()  # exact in every float dtype
    expected = fused.experts(x, ids, weights, experts, SWIGLU)
    views = (strided(x, 1e9), strided(ids, 1), strided(weights, 1e9))
    for arguments in (
        views,
        (misaligned(x), misaligned(ids), misaligned(weights)),
        (transposed(x), transposed(ids), transposed(weights)),
        (x, ids.long(), weights.bfloat16()),
        (x, ids, weights.half()),
        (x, ids, weights.double()),
    ):
        assert torch.equal(fused.experts(*arguments, experts, SWIGLU), expected)
    compiled = torch.compile(fused.experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*views, experts, SWIGLU), expected)


@each_decoder(*FEW_AND_MANY)
def test_nan_in_an_unchosen_expert_stays_there(device, tokens):
    experts, x = make_experts(device, expert_bias=True), randn(tokens, HIDDEN, device=device)
    ids, weights = make_routing(tokens, device, experts=EXPERTS // 2)
    expected = fused.experts(x, 2 * ids, weights, experts, SWIGLU)
    for tensor in (*experts.gate_up.tensors().values(), *experts.down.tensors().values()):
        tensor[1::2] = math.nan
    assert torch.equal(fused.experts(x, 2 * ids, weights, experts, SWIGLU), expected)


@pytest.mark.parametrize("kind", ["plain", "gated", "split", "ungated_activation"])
def test_the_shared_expert(device, kind):
    activation = Activation(name="relu2") if kind == "ungated_activation" else SWIGLU
    shared = make_shared(device, shared_gate=kind in ("gated", "split"), activation=activation)
    if kind == "split":
        gate, up = shared.gate_up.chunk(2)
        shared = shared._replace(gate_up=gate.clone(), up=up.clone())
    for tokens in (0, *FEW_AND_MANY):
        x = randn(tokens, HIDDEN, device=device, seed=tokens)
        poison(device)
        assert_tokens_close(fused.shared(x, shared, activation), oracle.shared(x, shared, activation))


@pytest.mark.parametrize("tokens", [8192, 70_000])
def test_more_rows_than_a_grid_has_blocks(device, tokens):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    check(make_experts(device, dtype, hidden_size=64), token_counts=[tokens], top_k=8)


@pytest.mark.gpu
@pytest.mark.large
def test_activations_past_32_bit_offsets():
    tokens, experts = 40_960, make_experts("cuda", hidden_size=7168, intermediate_size=128)
    x, (ids, weights) = randn(tokens, 7168, device="cuda"), make_routing(tokens, "cuda", top_k=8)
    sample = torch.cat([torch.arange(0, tokens, 401), torch.arange(tokens - 16, tokens)]).cuda()
    y = fused.experts(x, ids, weights, experts, SWIGLU)[sample]
    assert_tokens_close(y, oracle.experts(x[sample], ids[sample], weights[sample], experts, SWIGLU))


@pytest.mark.large
@each_decoder(cpu=False)
def test_weights_past_32_bit_offsets(device):
    shapes = ((288, 8192, 1024), (288, 1024, 4096))
    experts = dense_experts(*(torch.zeros(shape, device=device, dtype=torch.bfloat16) for shape in shapes))
    for weight in (experts.gate_up.weight, experts.down.weight):
        weight[287] = randn(*weight.shape[1:], device=device, std=0.02)
    for tokens in (2, 300, 20_000):
        x = randn(tokens, 1024, device=device, seed=tokens)
        ids, weights = torch.full((tokens, 1), 287, device=device), torch.ones(tokens, 1, device=device)
        y = fused.experts(x, ids, weights, experts, SWIGLU)
        assert_tokens_close(y[-300:], oracle.one_expert(x[-300:], experts, 287, SWIGLU))
