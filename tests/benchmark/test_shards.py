from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

from moe_layer.parallel.shard import Shard
from scripts.benchmark import harness, runner, shards
from scripts.benchmark.__main__ import main


def test_the_estimate_is_the_time_plus_the_link_and_is_marked(tmp_path, capsys, monkeypatch, card):
    def priced(mode, us):
        def step(shard, x):
            run, link_bytes = mode(shard, x)
            return shards.Step(card.priced(run, us + len(x), host_us=32), link_bytes)

        return step

    for name, us in {"all_reduce": 100, "all_to_all": 300}.items():
        monkeypatch.setitem(shards.MODES, name, priced(shards.MODES[name], us))
    monkeypatch.setitem(harness.SHAPES, "deepseek-v3", harness.SHAPES["tiny"])
    monkeypatch.setattr(shards, "NVLINK", 100)
    out = tmp_path / "rows.jsonl"
    assert main(["shards", "--tokens", "1", "600", "--out", str(out)]) == 0
    rows = runner.read([out])[1:]
    assert [(row["name"], row["us"], row["eager_us"]) for row in rows] == [
        ("all_reduce", 101, 103),
        ("all_reduce", 700, 716),
        ("all_to_all", 301, 303),
        ("all_to_all", 900, 916),
    ]
    ring_bytes = 2 * 7 / 8 * 600 * 64 * 4
    assert (rows[1]["link_mb"], rows[1]["estimate_us"]) == (round(ring_bytes / 1e6, 3), 700 + ring_bytes / 100)
    assert "is an estimate, not a measurement" in capsys.readouterr().out


def test_the_link_takes_the_mean_inputs_bytes_at_450_gb_a_second(monkeypatch, card):
    sizes = cycle([0, 0, 0, 36e6])
    step = card.priced(lambda: None, 50)
    monkeypatch.setitem(shards.MODES, "all_reduce", lambda shard, x: shards.Step(step, next(sizes)))
    assert shards.cases("tiny", [8])[0].measure() == {"us": 50, "eager_us": 50, "link_mb": 9, "estimate_us": 70}


@pytest.mark.parametrize(("ids", "busiest"), [([0, 0, 0, 0, 8, 9], 2), ([0, 1, 20, 21, 21, 28, 29], 5)])
def test_the_busiest_rank_has_the_most_experts_and_then_the_most_rows(ids, busiest):
    common = {"router": lambda x: (torch.tensor(ids), None), "config": SimpleNamespace(num_experts=32)}
    ranks = [SimpleNamespace(rank=rank, **common) for rank in range(shards.RANKS)]
    assert shards._busiest(ranks, None).rank == busiest


def test_all_to_all_counts_the_rows_that_leave_the_rank():
    ranks, layer = shards.build("tiny")
    x = layer.inputs(64)[0]
    owners = [set(ids) for ids in (ranks[0].router(x)[0] // 4).tolist()]
    for rank in range(shards.RANKS):
        sent, received = sum(len(each - {rank}) for each in owners[:8]), sum(rank in each for each in owners[8:])
        assert shards.all_to_all(ranks[rank], x).link_bytes == max(sent, received) * (2 * 64 * 2 + 8 * 8)


def test_wrong_shards_fail_the_row(monkeypatch):
    monkeypatch.setattr(Shard, "_routed", lambda self, x, ids, weights: self.experts(x, ids, weights))
    with pytest.raises(ArithmeticError, match="do not add up"):
        shards.cases("tiny", [8])[0].measure()
