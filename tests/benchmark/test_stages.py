import pytest
import torch

from scripts.benchmark import ops, stages

INPUTS = [torch.ones(2, 2)]


@pytest.mark.parametrize("name", [name for name in ops.OPERATORS if name != "route"])  # which needs vLLM
def test_each_stage_agrees_with_what_it_is_timed_beside(name):
    assert all("us" in case.measure() for case in ops.cases([name], ["tiny"], [1, 70]))


def test_a_stage_that_disagrees_fails_its_row():
    with pytest.raises(ArithmeticError, match="2 of 2 rows"):
        stages._beside(lambda x: 1.02 * x, "torch", torch.clone, INPUTS)


def test_the_speedup_is_the_others_time_over_ours(card, monkeypatch):
    monkeypatch.setattr(stages.ops, "grouped_gemm", card.priced(stages.ops.grouped_gemm, 40))
    monkeypatch.setattr(torch, "_grouped_mm", card.priced(torch._grouped_mm, 50))
    assert stages.gemm_down("tiny", 4) == {"us": 40, "torch_us": 50, "speedup": 1.25}


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([1000, 4000, *[1, 1] * 7], {"us": 1000, "torch_us": 4000, "speedup": 4}),
        ([1000, 6000, *[1800, 2000] * 7], {"us": 1700, "torch_us": 2500, "speedup": 1.47}),
    ],
)
def test_only_long_calls_get_the_mean_of_alternating_rounds(monkeypatch, times, expected):
    times = iter(times)
    monkeypatch.setattr(stages.harness, "graph_us", lambda forward, inputs: next(times))
    assert stages._beside(torch.clone, "torch", torch.clone, INPUTS) == expected


def test_top_k_keeps_the_two_sides_apart(card, monkeypatch):
    from moe_layer.compat import transformer_engine

    fused = card.priced(transformer_engine.fused_topk_with_score_function, 10, host_us=4)
    monkeypatch.setattr(transformer_engine, "fused_topk_with_score_function", fused)
    monkeypatch.setattr(stages, "grouped_top_k", card.priced(stages.grouped_top_k, 80, host_us=20))
    assert stages.top_k("tiny", 4) == {"us": 10, "torch_us": 80, "speedup": 8, "eager_us": 11, "torch_eager_us": 85}


@pytest.mark.parametrize("faster", ["clone", "neg"])
def test_the_combine_is_set_beside_the_faster_copy_of_as_many_bytes(card, monkeypatch, faster):
    monkeypatch.setattr(stages.ops, "combine", card.priced(stages.ops.combine, 1440))
    for name in ("clone", "neg"):
        per_element = 1 if name == faster else 1.5
        monkeypatch.setattr(torch, name, lambda x, us=per_element: card.spend(us * x.numel()))
    # The combine reads 8 rows of 64 for each of 4 tokens and writes 1. A copy moves each element twice.
    assert stages.combine("tiny", 4) == {"us": 1440, "copy_us": 4 * 9 * 64 / 2, "of_copy_rate": 0.8}
