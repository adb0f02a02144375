"""FlashInfer's tuning and kernel cache, with stand-ins for its kernels."""

import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from scripts.benchmark import harness, warm
from scripts.benchmark.peers import flashinfer
from scripts.benchmark.peers.flashinfer import Tactic


def test_tuning_keeps_each_best_choice_and_passes_over_a_tactic_that_fails(card, monkeypatch):
    def path(tactic):
        def forward(x):
            if tactic.down_cluster == 2:
                raise ValueError("cannot implement")
            card.spend(1000 + tactic.gate_up_columns - tactic.down_columns - tactic.gate_up_swizzle)
            return tactic

        return forward

    monkeypatch.setattr(flashinfer, "_paths", lambda layer: path)
    layer = harness.load(harness.SHAPES["tiny"])
    assert flashinfer.tuned(layer, 256)(torch.zeros(1)) == Tactic(128, 128, 256, gate_up_swizzle=8)
    assert flashinfer.tuned(layer, 255)(torch.zeros(1)) == Tactic(64, 64, 128)


@pytest.mark.parametrize(("tokens", "count"), [(1, 2), (4096, 8)])
def test_warming_compiles_every_kernel_that_tuning_can_reach_once_for_a_top_k(tokens, count):
    def kernels(tactics):
        return (
            {(t.rows, t.gate_up_columns, t.gate_up_swizzle) for t in tactics},
            {(t.rows, t.down_columns, t.down_along_rows, t.down_cluster) for t in tactics},
        )

    start, choices = flashinfer.search_space(tokens, 128, 8)
    reachable = [start._replace(**dict(zip(choices, values, strict=True))) for values in product(*choices.values())]
    jobs = warm.jobs(["flashinfer"], ["qwen3-30b", "deepseek-v3", "mixtral"], [tokens])
    assert [job.args[1] for job in jobs] == [8] * count + [2] * count
    assert kernels([job.args[0] for job in jobs[:count]]) == kernels(reachable)


def test_a_saved_kernel_is_found_by_another_table(tmp_path, monkeypatch):
    def load_module(file, enable_tvm_ffi):
        return {Path(file).read_text(): "loaded"}

    monkeypatch.setitem(sys.modules, "cutlass.cute.runtime", SimpleNamespace(load_module=load_module))
    first, second = (flashinfer.KernelCache(tmp_path / "kernels") for _ in range(2))
    first[128, 8] = SimpleNamespace(export_to_c=lambda file, function_name: Path(file).write_text(function_name))
    assert second.get((128, 8)) is None
    first.save()
    assert (second.get((128, 8)), second.get((128, 2))) == ("loaded", None)
    second.save()
    assert len(list(tmp_path.glob("kernels/*"))) == 1
