"""ExpertParallel against the single layer. Each test starts one group, whose ranks run a list of checks."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_layer import MoEError, RouterConfig, quantize
from moe_layer.errors import ConfigError, InputError, UnsupportedError
from moe_layer.formats import FORMATS
from moe_layer.parallel import ExpertParallel
from tests import oracle
from tests.builders import EXPERTS, FULL, HIDDEN, make_layer, randn, strided
from tests.parallel import building, ranks, rounding

MODES = ("all_to_all", "all_reduce")


def tokens_for(place, mode, count, dtype=torch.bfloat16):
    """The same tokens on all ranks for an all-reduce; else other ones, and more, on each."""
    own = place.rank if mode == "all_to_all" else 0
    return randn(count * (1 + own), HIDDEN, device=place.device, dtype=dtype, seed=count + own)


def assert_matches(sharded, layer, x):
    y = sharded(x)
    assert y.dtype == x.dtype and y.device == x.device
    oracle.assert_tokens_close(y, layer(x))
    return y


def each_mode_matches(place):
    layer = make_layer(place.device, **FULL)
    for mode in MODES:
        sharded = ExpertParallel(layer, mode=mode)
        for count in (0, 1, 7, 257):
            x = tokens_for(place, mode, count)
            y = assert_matches(sharded, layer, x)
            oracle.assert_tokens_close(y.float(), oracle.layer(layer, x, *layer.router(x)), oracle.TOLERANCE)
            assert torch.equal(sharded(x), y)
        if mode == "all_reduce":
            first = y.float()
            dist.broadcast(first, 0)
            assert torch.equal(y.float(), first)


def a_rank_may_have_no_tokens(place):
    layer = make_layer(place.device, **FULL)
    sharded = ExpertParallel(layer)
    for idle in range(place.ranks):
        assert_matches(sharded, layer, tokens_for(place, "all_to_all", 0 if place.rank == idle else 7))


def all_tokens_may_choose_one_rank(place):
    layer = make_layer(place.device, **FULL)
    layer.router.selection_bias[-4:] += 10
    for mode in MODES:
        x = tokens_for(place, mode, 7)
        assert layer.router(x)[0].min() == EXPERTS - 4
        assert_matches(ExpertParallel(layer, mode=mode), layer, x)


def other_layers_match(place):
    """In fp32, where a shared expert or a bias that counted twice cannot hide. One expert leaves ranks with none."""
    for fields in (
        FULL,
        {"num_experts": 1, "router": RouterConfig(top_k=1), "shared_intermediate_size": 32},
        {"num_experts": 2, "router": RouterConfig(top_k=2)},
        {"num_experts": 7, "router": RouterConfig(top_k=3, bias=True), "activation": "gpt_oss", "expert_bias": True},
        {"router": RouterConfig(top_k=2, score="sigmoid", renormalize=False), "weight_inputs": True},
        {"activation": "relu2"},
    ):
        layer = make_layer(place.device, torch.float32, **fields)
        for mode in MODES:
            sharded = ExpertParallel(layer, mode=mode)
            x = tokens_for(place, mode, 12, torch.float32)
            y = assert_matches(sharded, layer, x)
            assert torch.equal(sharded(strided(x, 1e9).unflatten(0, (3, -1))), y.unflatten(0, (3, -1)))
            assert_matches(sharded, layer, x[0])


def packed_layers_match(place):
    """Also where a rank has none of them, under autocast, and after a cast."""
    for format in FORMATS:
        for fields in (FULL, {"num_experts": 2, "router": RouterConfig(top_k=1)}):
            layer = quantize(make_layer(place.device, intermediate_size=128, **fields), format)
            for mode in MODES:
                sharded, x = ExpertParallel(layer, mode=mode), tokens_for(place, mode, 7)
                building.assert_part_of(sharded, layer)
                y = assert_matches(sharded, layer, x)
                with torch.autocast(place.device, torch.bfloat16):
                    assert torch.equal(sharded(x.float()), y)
                assert_matches(sharded.float(), copy.deepcopy(layer).float(), x.float())


def fp16_does_not_overflow_on_one_rank(place):
    """Experts on different ranks give 40,000 and -32,000, each with the weight 2."""
    layer = make_layer(
        place.device, torch.float16, num_experts=2, router=RouterConfig(top_k=2, scale=4), expert_bias=True
    )
    layer.router.weight.zero_()
    layer.experts.down_proj.zero_()
    layer.experts.down_proj_bias.copy_(torch.tensor([[40_000], [-32_000]]))
    for mode in MODES:
        assert ExpertParallel(layer, mode=mode)(tokens_for(place, mode, 3, torch.float16)).unique().tolist() == [16_000]


def a_nan_token_stays_alone(place):
    layer = make_layer(place.device, **FULL)
    for mode in MODES:
        x = tokens_for(place, mode, 7)
        x[2] = torch.nan
        y = ExpertParallel(layer, mode=mode)(x)
        assert y[2].isnan().all()
        oracle.assert_tokens_close(y[3:], layer(x)[3:])


def a_token_travels_once_to_each_rank_that_needs_it(place):
    layer = make_layer(place.device)
    sharded, x = ExpertParallel(layer), tokens_for(place, "all_to_all", 20)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        sharded(x)
    held, ids = [None] * place.ranks, layer.router(x)[0]
    dist.all_gather_object(held, sharded.local_experts)
    needed = [x[((ids >= share.start) & (ids < share.stop)).any(1)] for share in held]
    (_, rows, _, counts, _), _ = (call.args for call in spy.call_args_list if call.args[1].dtype == x.dtype)
    assert counts == [len(part) for part in needed] and sum(counts) < len(x) * place.ranks
    assert torch.equal(rows, torch.cat(needed))


def all_to_all_is_batch_invariant(place):
    layer = make_layer(place.device, batch_invariant=True, **FULL)
    sharded, x = ExpertParallel(layer), tokens_for(place, "all_to_all", 9)
    assert torch.equal(sharded(x)[4:6], sharded(x[4:6]))
    with pytest.raises(UnsupportedError, match="use 'all_to_all'"):
        ExpertParallel(layer, mode="all_reduce")


def all_reduce_compiles_to_one_graph(place):
    layer = make_layer(place.device, **FULL)
    sharded = ExpertParallel(layer, mode="all_reduce")
    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    for count in (7, 20, 1):
        x = tokens_for(place, "all_reduce", count)
        assert torch.equal(compiled(x), sharded(x))


def a_backward_raises(place):
    layer = make_layer(place.device, **FULL)
    for mode in MODES:
        sharded, x = ExpertParallel(layer, mode=mode), tokens_for(place, mode, 3)
        assert not sharded(x).requires_grad
        for thawed in (x, sharded.router.weight):
            thawed.requires_grad_()
            with pytest.raises(UnsupportedError, match="no backward"):
                (assert_matches(sharded, layer, x) + thawed.sum()).sum().backward()
            thawed.requires_grad_(False)


def autocast_takes_the_layers_dtype(place):
    layer = make_layer(place.device, **FULL)
    for mode in MODES:
        sharded, x = ExpertParallel(layer, mode=mode), tokens_for(place, mode, 3)
        with torch.autocast(place.device, torch.bfloat16):
            y = sharded(x.float())
        assert y.dtype == x.dtype and torch.equal(y, sharded(x))


def one_bad_input_fails_everywhere(place):
    layer = make_layer(place.device, num_experts=1, router=RouterConfig(top_k=1))  # rank 0 has no expert to object
    layer.router.float()
    sharded, x = ExpertParallel(layer), tokens_for(place, "all_to_all", 3)
    for bad, message in ((x.half(), "x is torch.float16"), (x[:, :8], "hidden size of 8"), (None, "must be a tensor")):
        with pytest.raises(InputError, match=message if place.rank == 0 else "rank 0 could not route"):
            sharded(bad if place.rank == 0 else x)
        assert_matches(sharded, layer, x)


def a_group_may_be_some_of_the_ranks(place):
    group, layer = dist.new_group([1, 2]), make_layer(place.device, **FULL)
    for mode in MODES:
        if place.rank == 0:
            with pytest.raises(ConfigError, match="that this process belongs to"):
                ExpertParallel(layer, group, mode=mode)
        else:
            sharded = ExpertParallel(layer, group, mode=mode)
            assert sharded.local_experts == (range(8) if place.rank == 1 else range(8, 16))
            assert_matches(sharded, layer, tokens_for(place, mode, 7))


def all_reduce_replays_in_a_graph(place):
    layer = make_layer(place.device, **FULL)
    sharded = ExpertParallel(layer, mode="all_reduce")
    for count in (7, 257):
        x = tokens_for(place, "all_reduce", count)
        sharded(x)
        torch.cuda.set_sync_debug_mode("error")
        sharded(x)
        torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls the events of earlier collectives, which a global capture would forbid.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            y = sharded(x)
        x.neg_()
        graph.replay()
        assert torch.equal(y, assert_matches(sharded, layer, x))
    del graph  # NCCL does not shut down while a graph holds its work
    gc.collect()


ON_ANY_DEVICE = [each_mode_matches, a_rank_may_have_no_tokens, all_tokens_may_choose_one_rank, *rounding.CHECKS]
ON_THE_CPU = [
    *ON_ANY_DEVICE,
    other_layers_match,
    fp16_does_not_overflow_on_one_rank,
    a_nan_token_stays_alone,
    a_token_travels_once_to_each_rank_that_needs_it,
    all_to_all_is_batch_invariant,
    a_backward_raises,
    autocast_takes_the_layers_dtype,
    one_bad_input_fails_everywhere,
]


def test_two_ranks(tmp_path):
    ranks.run([*ON_THE_CPU, all_reduce_compiles_to_one_graph], tmp_path, 2)


def test_three_ranks(tmp_path):
    """Their shares are uneven, so the slow checks of how those are cut and read run here."""
    pytest.importorskip("transformers")
    from tests.formats.writers import checkpoints

    building.write_files(tmp_path)
    for writer in ("block fp8", "gptq", "awq", "gpt-oss"):
        checkpoints(tmp_path / writer, writer)
    ranks.run([*ON_THE_CPU, packed_layers_match, *building.CHECKS, a_group_may_be_some_of_the_ranks], tmp_path, 3)


@pytest.mark.gpu
@pytest.mark.large
def test_two_ranks_on_one_gpu_over_gloo(tmp_path):
    ranks.run(ON_ANY_DEVICE, tmp_path, 2, "cuda")


@pytest.mark.gpu
@pytest.mark.large
def test_one_rank_over_nccl(tmp_path):
    ranks.run([*ON_ANY_DEVICE, all_reduce_replays_in_a_graph], tmp_path, 1, "cuda", "nccl")


def test_it_needs_a_process_group():
    with pytest.raises(MoEError, match="call init_process_group"):
        ExpertParallel(make_layer("cpu"))
