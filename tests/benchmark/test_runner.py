import os
import signal
from functools import partial

from scripts.benchmark import harness, runner, warm
from scripts.benchmark.runner import Case


def case(name, measure, tokens=1):
    return Case("ops", name, "tiny", tokens, measure)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def pid():
    return {"pid": os.getpid()}


def test_a_failure_costs_only_its_own_row(tmp_path):
    out = tmp_path / "rows.jsonl"

    def spoil():
        runner._healthy = lambda: False
        raise RuntimeError("illegal memory access")

    steps = [pid, lambda: 1 / 0, pid, crash, pid, spoil, pid, lambda: {"saved": len(runner.read([out]))}]
    card, *rows = runner.run([case(str(i), step) for i, step in enumerate(steps)], out, timeout=600)
    assert card["gpu"] == "Fake"
    assert ["failed" in row for row in rows] == [False, True, False, True, False, True, False, False]
    assert rows[0]["pid"] == rows[2]["pid"] != rows[4]["pid"] != rows[6]["pid"]
    assert rows[-1]["saved"] >= 7
    assert runner.read([out]) == [card, *rows]


def test_a_hang_is_ended():
    assert [row["failed"] for row in runner._rows([case("hang", signal.pause)], timeout=0.1)] == ["no result in 0.1 s"]


def test_a_name_that_keeps_crashing_is_skipped():
    cases = [case(name, step, tokens) for tokens in range(5) for name, step in [("bad", crash), ("good", pid)]]
    rows = list(runner._rows(cases, timeout=600))
    assert sum("pid" in row for row in rows) == 5
    assert [row["failed"].startswith("skipped") for row in rows if row["name"] == "bad"] == [False] * 3 + [True] * 2


def test_warming_runs_every_job_despite_a_crash(tmp_path):
    jobs = [crash, *(partial((tmp_path / str(i)).touch) for i in range(4))]
    assert warm.run(jobs, workers=2, timeout=600) == 1
    assert len(list(tmp_path.iterdir())) == 4


def test_humming_is_warmed_once_for_each_format_and_size():
    jobs = warm.jobs(["humming-fp8", "humming-nvfp4"], ["qwen3-30b", "qwen3-30b-skewed"], [1, 512])
    assert [job.args for job in jobs] == [(variant, (2048, 768, 128, 8), [1, 512]) for variant in ("fp8", "nvfp4")]


def test_fp8_activations_are_warmed_along_with_the_layer_that_checks_them():
    jobs = warm.jobs(["ours-int4-a8", "ours-int4", "ours-mxfp4-a8", "humming-mxfp4-a8"], ["mixtral"], [512])
    sizes = harness.SHAPES["mixtral"]
    assert [job.args for job in jobs] == [
        (sizes, "ours-int4-a8"),
        (sizes, "int4"),
        (sizes, "ours-mxfp4-a8"),
        ("mxfp4-a8", sizes, [512]),
        (sizes, "mxfp4"),
    ]
