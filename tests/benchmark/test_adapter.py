import pytest

from scripts.benchmark import adapter, random_models, report
from tests.benchmark.test_generate import SIZES, TINY

pytest.importorskip("peft")


def test_each_side_is_timed_and_checked(monkeypatch):
    tiny = random_models.CONFIGS[adapter.MODEL] | SIZES | TINY[adapter.MODEL]
    monkeypatch.setitem(random_models.CONFIGS, adapter.MODEL, tiny)
    for name, value in {"TOKENS": (70,), "TRAINED_LAYERS": 1, "TRAINED_TOKENS": 16}.items():
        monkeypatch.setattr(adapter, name, value)
    rows = [case.row(case.measure()) | {"run": ""} for case in adapter.cases(adapter.PARTS)]
    assert [sorted(row.keys() - {*report.KEYS, "run"}) for row in rows] == [
        ["error", "fp32_us", "over_plain", "peft_us", "plain_us", "us"],
        ["error", "ms", "stock_ms"],
        ["fp32_us", "over_plain", "plain_us", "us"],
        ["ms"],
    ]
    assert all(0 < row["error"] < 0.1 for row in rows[:2])
    assert "### adapter: train" in report.markdown(rows)
