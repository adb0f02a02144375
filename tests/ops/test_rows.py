"""dispatch, grouped_gemm, ffn and combine."""

import itertools
import math
import random

import pytest
import torch

from moe_layer import Activation, ops
from moe_layer.ops import fused
from tests import oracle
from tests.builders import (
    EXPERTS,
    HIDDEN,
    make_experts,
    make_routing,
    misaligned,
    poison,
    randn,
    strided,
    transposed,
)
from tests.oracle import assert_tokens_close

INT32_MAX = 2**31 - 1


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, device=device, dtype=dtype)


def offsets_of(counts, device):
    return ints([0, *itertools.accumulate(counts)], device)


def check_dispatch(ids, experts):
    poison(ids.device)
    result = ops.dispatch(ids, experts)
    assert result._fields == ("offsets", "slots", "rows")
    assert result.rows.shape == ids.shape
    for actual, expected in zip(result, oracle.dispatch(ids, experts), strict=True):
        assert actual.dtype == torch.int32
        assert actual.flatten().tolist() == expected


@pytest.mark.parametrize("experts", [1, 16, 513, 4096])
def test_dispatch_is_a_stable_sort_that_skips_foreign_ids(device, experts):
    generator = torch.Generator(device).manual_seed(experts)
    for tokens, top_k in [(0, 2), (1, 1), (3, 33), (64, 8), (257, 6), (1025, 1), (9001, 8)]:
        ids = torch.randint(-2, experts + 2, (tokens, top_k), device=device, generator=generator)
        check_dispatch(ids if tokens % 2 else ids.int(), experts)


@pytest.mark.parametrize("experts", [16, 513, 4096])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_dispatch_on_both_sides_of_each_size_at_which_it_splits_differently(device, dtype, experts):
    generator = torch.Generator(device).manual_seed(experts)
    for size, more in itertools.product((256, 512, 1024, 4096, 8192, 16_384), (-1, 0, 1)):
        ids = torch.randint(-2, experts + 2, (size + more, 1), device=device, dtype=dtype, generator=generator)
        ids[::3] = experts // 2  # a run that takes slots from every warp
        if dtype == torch.int64:
            ids[1::7] += 2**32
        check_dispatch(ids, experts)


def test_dispatch_of_awkward_ids(device):
    check_dispatch(ints([[2**32 + 1, 1], [-(2**32) + 2, 2**63 - 1]], device, torch.int64), EXPERTS)
    check_dispatch(torch.full((5000, 2), EXPERTS - 1, device=device), EXPERTS)
    check_dispatch(torch.full((70, 2), -1, device=device), EXPERTS)
    ids, _ = make_routing(70, device)
    check_dispatch(strided(ids, 3), EXPERTS)
    check_dispatch(transposed(ids), EXPERTS)


@pytest.mark.parametrize("layout", ["rows", "transposed"])
@pytest.mark.parametrize(
    ("dtype", "width", "depth"), [(torch.bfloat16, 128, 128), (torch.float16, 328, 72)], ids=["bf16", "ragged_fp16"]
)
def test_grouped_gemm_on_random_runs(device, layout, dtype, width, depth):
    weight = randn(8, width, depth, device=device, dtype=dtype, seed=1, std=depth**-0.5)
    weight = transposed(weight) if layout == "transposed" else weight
    bias = randn(8, width, device=device, dtype=dtype, seed=2)
    rng = random.Random(0)
    cases = [[0, 0, 129, 0, 1, 0, 127, 0], [0] * 8, [0] * 7 + [1], [1500, 0, 0, 3, 0, 0, 700, 256]]
    cases += [[rng.choice([0, 1, rng.randint(0, most)]) for _ in range(8)] for most in (9, 70, 300)]
    for counts in cases:
        offsets, rows = offsets_of(counts, device), sum(counts)
        x = randn(rows, depth, device=device, dtype=dtype, seed=rows)
        gather = ints([rng.randrange(rows) for _ in range(rows)], device)
        poison(device)
        assert_tokens_close(ops.grouped_gemm(x, weight, offsets), oracle.grouped_gemm(x, weight, offsets))
        poison(device)
        y = ops.grouped_gemm(x, weight, offsets, bias=bias, gather=gather)
        assert_tokens_close(y, oracle.grouped_gemm(x[gather], weight, offsets, bias))


@pytest.fixture
def product(device):
    return randn(8, 128, 128, device=device, seed=1, std=0.1), randn(8, 128, device=device, seed=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_grouped_gemm_of_a_few_rows_on_the_cpu(dtype):
    """Some of these shapes and layouts go to torch's own loop, which refuses the others."""
    rng = random.Random(0)
    for seed in range(300):
        experts, columns, depth = rng.choice([1, 5]), rng.choice([1, 4, 8, 24]), rng.choice([1, 4, 8, 16])
        offsets = torch.tensor([rng.choice([0, 0, 0, 1, 3]) for _ in range(experts + 1)]).cumsum(0).int()
        x = randn(int(offsets[-1]) + rng.choice([0, 0, 2]), depth, device="cpu", dtype=dtype, seed=seed)
        weight = randn(experts, columns, depth, device="cpu", dtype=dtype, seed=seed + 1)
        x, weight = (rng.choice([torch.clone, transposed, misaligned])(tensor) for tensor in (x, weight))
        x = strided(x, 1e4, extra=1) if rng.random() < 0.3 else x
        torch.testing.assert_close(
            ops.grouped_gemm(x, weight, offsets), oracle.grouped_gemm(x, weight, offsets).to(dtype)
        )


@pytest.mark.parametrize("rows", [20, 1200])
def test_rows_in_no_run_are_zero_and_offsets_are_clamped(device, product, rows):
    weight, bias = product
    x = randn(rows, 128, device=device)
    for offsets in (
        ints([3, 3, 5, 5, 9, 9, 9, 12, 15], device),
        ints([-INT32_MAX, -4, 2, 2, 7, rows - 1, rows + 5, INT32_MAX, INT32_MAX], device),
        ints([-(2**40), 0, 2, 2, 7, 7, 7, 2**32 + 9, 2**40], device, torch.int64),
        ints([0] * 9, device),
    ):
        poison(device)
        y = ops.grouped_gemm(x, weight, offsets, bias=bias)
        assert_tokens_close(y, oracle.grouped_gemm(x, weight, offsets, bias))


@pytest.mark.parametrize("rows", [20, 1200])
def test_an_offset_below_an_earlier_one_counts_as_equal_to_it(device, product, rows):
    weight, _ = product
    x = randn(rows, 128, device=device)
    for given, meant in (
        ([rows, 0, rows, 0, rows, 5, INT32_MAX, -INT32_MAX, 9], [rows] * 9),
        ([2, 7, 0, 9, -INT32_MAX, rows - 3, 5, 11, 1], [2, 7, 7, 9, 9] + [rows - 3] * 4),
    ):
        poison(device)
        y = ops.grouped_gemm(x, weight, ints(given, device))
        assert_tokens_close(y, oracle.grouped_gemm(x, weight, ints(meant, device)))


def test_random_offsets_of_many_experts(device):
    x, weight = randn(900, 128, device=device), randn(100, 64, 128, device=device)
    for seed in range(5):
        offsets = (8 * torch.arange(101, device=device) + randn(101, device=device, seed=seed, std=40)).int()
        poison(device)
        y = ops.grouped_gemm(x, weight, offsets)
        assert_tokens_close(y, oracle.grouped_gemm(x, weight, offsets.clamp(0, len(x)).cummax(0).values))


@pytest.mark.parametrize("repeats", [1, 200])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_gather_index_outside_x_reads_zeros(device, product, repeats, dtype):
    weight, bias = product
    x, far = randn(5, 128, device=device), INT32_MAX if dtype == torch.int32 else 2**32 + 1
    offsets = offsets_of([2 * repeats, 0, 0, 4 * repeats, 0, 0, 0, 0], device)
    gather = ints([4, -1, 5, far, -far, 0] * repeats, device, dtype)
    rows = torch.cat([x[4:], x.new_zeros(4, 128), x[:1]]).repeat(repeats, 1)
    for source, expected in ((x, rows), (x[:0], torch.zeros_like(rows))):
        poison(device)
        y = ops.grouped_gemm(source, weight, offsets, bias=bias, gather=gather)
        assert_tokens_close(y, oracle.grouped_gemm(expected, weight, offsets, bias))


@pytest.mark.parametrize("rows", [20, 1200])
def test_grouped_gemm_gives_the_same_bits_for_any_layout_of_x(device, product, rows):
    weight, _ = product
    x, offsets = randn(rows, 128, device=device), offsets_of([3, 0, 0, rows - 4, 0, 0, 1, 0], device)
    expected = ops.grouped_gemm(x, weight, offsets)
    for view in (strided(x, math.nan), misaligned(x), transposed(x)):
        assert torch.equal(ops.grouped_gemm(view, weight, offsets.repeat_interleave(2)[::2]), expected)


@pytest.mark.parametrize("most", [3, 300])
def test_ffn_runs_both_projections_on_sorted_rows(device, most):
    experts, activation = make_experts(device, expert_bias=True), Activation(name="swiglu")
    rng = random.Random(most)
    counts = [rng.randint(0, most) for _ in range(EXPERTS)]
    x = randn(sum(counts) + 5, HIDDEN, device=device)
    ids = ints([[expert] for expert, count in enumerate(counts) for _ in range(count)] + [[-1]] * 5, device)
    poison(device)
    y = fused.ffn(x, offsets_of(counts, device), experts, activation)
    assert_tokens_close(y, oracle.experts(x, ids, torch.ones_like(ids), experts, activation))


@pytest.mark.parametrize(("dtype", "hidden"), [(torch.bfloat16, HIDDEN), (torch.float16, 72)], ids=str)
def test_combine_matches_a_weighted_sum(device, dtype, hidden):
    bias = randn(EXPERTS, hidden, device=device, dtype=dtype, seed=1)
    for tokens in (0, 1, 65, 2000):
        ids, weights = make_routing(tokens, device)
        rows = ops.dispatch(ids, EXPERTS).rows
        x = randn(4 * tokens, hidden, device=device, dtype=dtype)
        one_rounding = torch.finfo(dtype).eps / 2
        poison(device)
        assert_tokens_close(ops.combine(x, rows, weights), (x[rows] * weights[..., None]).sum(1), one_rounding)
        y = ops.combine(strided(x, math.nan), strided(rows, 0), strided(weights, math.nan), bias=bias, ids=ids.long())
        assert_tokens_close(y, ((x[rows].float() + bias[ids]) * weights[..., None]).sum(1), one_rounding)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_combine_skips_rows_outside_x_whatever_their_weight(device, dtype):
    x, far = randn(3, HIDDEN, device=device), INT32_MAX if dtype == torch.int32 else 2**32 + 1
    x[0] = math.nan
    rows = ints([[2, -1, 3, far], [-far, 3, -1, -2]], device, dtype)
    weights = torch.tensor([[1, math.nan, math.inf, 1], [1, 1, math.nan, 1]], device=device)
    poison(device)
    assert torch.equal(ops.combine(x, rows, weights), torch.stack([x[2], torch.zeros_like(x[2])]))
    assert not ops.combine(x[:0], rows, weights).any()


def test_combine_sums_in_fp32_and_in_slot_order(device):
    x = torch.tensor([2.0**30, -(2.0**30), 1, 256], device=device, dtype=torch.bfloat16)[:, None].repeat(1, HIDDEN)
    rows = ints([[0, 1, 2, -1], [2, 0, 1, -1], [3, 2, 2, -1]], device)
    assert ops.combine(x, rows, torch.ones(3, 4, device=device))[:, 0].tolist() == [1, 0, 258]
