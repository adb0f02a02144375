from dataclasses import replace
from functools import cache

import pytest
import torch

from moe_layer import MoELayer
from scripts.benchmark import harness, model, ours, runner, shared, sweep
from scripts.benchmark.__main__ import main
from scripts.benchmark.layer import Implementation, cases
from scripts.benchmark.random_models import CONFIGS


@pytest.fixture
def layer():
    return harness.load(harness.SHAPES["tiny"])


@pytest.fixture
def prices(card, monkeypatch):
    """Takes each implementation's time, as a function of the tokens, by the name of its builder."""
    table, build = {}, Implementation.build

    def priced(self, layer, tokens):
        return card.priced(build(self, layer, tokens), table[self.builder.partition(":")[2]](tokens))

    monkeypatch.setattr(Implementation, "build", priced)
    return table


def test_layer_mode_saves_rows_that_report_reads(tmp_path, capsys, prices):
    prices |= {
        "default": {1: 200, 600: 1000}.get,
        "invariant": {1: 300, 600: 1100}.get,
        "qwen3_block": {1: 1600, 600: 2000}.get,
        "cublas": {1: 100, 600: 900}.get,
    }
    out, names = tmp_path / "rows.jsonl", ["ours", "ours-invariant", "transformers", "cublas-gemms"]
    assert main(["layer", *names, "--shapes", "tiny", "--tokens", "1", "600", "--out", str(out)]) == 0
    rows = runner.read([out])[1:]
    assert [(row["name"], row["tokens"]) for row in rows] == [(name, tokens) for tokens in (1, 600) for name in names]
    assert [row["us"] for row in rows] == [200, 300, 1600, 100, 1000, 1100, 2000, 900]
    assert rows[0]["floor_us"] == round((8 * 3 * 64 * 32 * 2 + 2 * (32 * 64 + 2 * 64)) / 1e3, 1)
    assert rows[4]["floor_us"] == round(2 * 600 * (8 * 3 * 64 * 32 + 32 * 64) / 1e5, 1)
    printed = capsys.readouterr().out
    main(["report", str(out)])
    text = capsys.readouterr().out
    assert "| best peer / ours | 2 | 4 | 8 | 2 | 2 | 8 |" in text
    assert "| tiny | ours-invariant / ours | 1.5 | 1.1 |" in text
    assert "| tiny | ours / floor | 1.95 | 1.63 |" in text
    assert printed.endswith(text)


def test_packed_formats_are_checked_and_have_their_own_floors(tmp_path, monkeypatch):
    monkeypatch.setitem(harness.SHAPES, "tiny", (128, 128, 4, 2))
    out, names = tmp_path / "rows.jsonl", ["ours", "ours-fp8", "ours-mxfp4", "ours-int4"]
    assert main(["layer", *names, "--shapes", "tiny", "--tokens", "16", "--out", str(out)]) == 0
    rows = runner.read([out])[1:]
    assert [row["name"] for row in sorted(rows, key=lambda row: -row["floor_us"])] == names
    assert all(row["error"] > 0.02 for row in rows[1:])


@pytest.mark.parametrize("factor", [1.05, 1.1])
def test_fp8_activations_are_checked_against_the_same_weights_without_them(monkeypatch, factor):
    def forward(self, x, real=MoELayer.forward):
        rounds, self.fp8_activations = self.fp8_activations, False
        y = real(self, x)
        self.fp8_activations = rounds
        return y * factor if rounds else y

    monkeypatch.setattr(MoELayer, "forward", forward)
    monkeypatch.setitem(harness.SHAPES, "tiny", (128, 128, 4, 2))
    before, rounded, after = cases(["ours-int4", "ours-int4-a8", "ours-int4"], ["tiny"], [16])
    error = before.measure()["error"]
    if factor < 1.08:
        assert rounded.measure()["activation_error"] == pytest.approx(0.05, abs=0.005)
    else:
        with pytest.raises(ArithmeticError, match=r"wrong output: relative error 0\.(09|10)"):
            rounded.measure()
    assert after.measure()["error"] == error


def test_layer_mode_takes_two_to_four_tokens(tmp_path, capsys, prices):
    prices["default"] = {2: 300, 3: 400, 4: 500}.get
    out = tmp_path / "rows.jsonl"
    assert main(["layer", "ours", "--shapes", "tiny", "--tokens", "2", "3", "4", "--out", str(out)]) == 0
    assert "| tiny | ours | 300 | 400 | 500 |" in capsys.readouterr().out


def test_a_case_that_finds_the_card_full_starts_again_without_other_sides_weights(layer, monkeypatch):
    def build(self, layer, tokens):
        if layer.quantized:
            raise torch.OutOfMemoryError
        return ours.default(layer, tokens)

    monkeypatch.setattr(Implementation, "build", build)
    monkeypatch.setitem(layer.quantized, "int4", None)
    [case] = cases(["ours"], ["tiny"], [1])
    assert case.measure()["error"] < 0.01


def test_our_layer_copies_no_weight(layer):
    state = ours.default(layer, 1).state_dict()
    assert all(state[name].data_ptr() == tensor.data_ptr() for name, tensor in ours.tensors(layer).items())


def test_a_wrong_output_fails_the_row(layer):
    wrong = ours.default(replace(layer, down=layer.down.roll(1, 0)), 8)
    with pytest.raises(ArithmeticError, match="wrong output"):
        harness.measure(wrong, layer, layer.inputs(8))


def test_sweep_gives_times_memory_and_cliffs(tmp_path, capsys, prices):
    prices["default"] = {64: 2500, 1024: 2000}.get
    assert main(["sweep", "--shapes", "tiny", "--tokens", "64", "1024", "--out", str(tmp_path / "rows.jsonl")]) == 0
    text = capsys.readouterr().out
    assert "| tiny | us | 2,500 | 2,000 |" in text
    assert "| tiny | over floor | 6.04 | 1.91 |" in text  # floors of 413.7 and 1,048.6 us
    assert "| tiny | scratch, MB | 3 | 2.9 |" in text
    assert "| tiny | activations and expert outputs, MB | 0.1 | 1.6 |" in text
    assert "| tiny | 64 tokens take 2,500 us and 1,024 take 2,000 us |" in text


@pytest.mark.parametrize(
    ("times", "count"),
    [
        ({256: 100, 400: 96}, 0),
        ({400: 94, 256: 100}, 1),
        ({256: 100, 2560: 1000}, 0),
        ({256: 100, 2560: 1001}, 1),
        ({256: 100, 2561: 1001}, 0),
        ({256: 100, 400: 97, 640: 94}, 1),
    ],
)
def test_cliffs(times, count):
    assert len(sweep.cliffs(times)) == count


def test_the_shared_case_reads_the_plain_layers_bytes_and_gives_the_extra_time(card, monkeypatch):
    def priced(config, *args, over=ours.over):
        return card.priced(over(config, *args), 150 if config.shared_intermediate_size else 120)

    monkeypatch.setattr(ours, "over", priced)
    [case] = shared.cases(["tiny"])
    row = case.measure()
    assert (row["us"], row["plain_us"], row["extra_us"]) == (150, 120, 30)
    assert row["floor_us"] == round((9 * 3 * 64 * 32 * 2 + 2 * (32 * 64 + 2 * 64)) / 1e3, 1)
    assert 0 < row["error"] < 0.01


def test_model_mode_times_both_sides(tmp_path, capsys, monkeypatch, card):
    def spend(module, args, kwargs):
        tokens = (args[0] if args else kwargs["input_ids"]).shape[1]
        is_swapped = module.config._experts_implementation == "moe_layer"
        card.spend(1900 + 100 * tokens if is_swapped else 2500 + 500 * tokens)

    @cache
    def priced(layers, build=model.build):
        built = build(layers)
        built.register_forward_pre_hook(spend, with_kwargs=True)
        return built

    sizes = {"vocab_size": 64, "hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 8, "head_dim": 8}
    monkeypatch.setitem(CONFIGS, "qwen3-30b", CONFIGS["qwen3-30b"] | sizes)
    monkeypatch.setattr(model, "PREFILL_TOKENS", 31)
    monkeypatch.setattr(model, "build", priced)
    out = tmp_path / "rows.jsonl"
    assert main(["model", "--layers", "2", "--out", str(out)]) == 0
    assert [row.get("swapped") for row in runner.read([out])[1:]] == [2, None] * len(model.PARTS)
    text = capsys.readouterr().out
    assert "| qwen3-30b, 2 layers | prefill | 18 | 5 | 3.6 |" in text
    for part in ("decode", "generate", "graph", "compiled"):
        assert f"| qwen3-30b, 2 layers | {part} | 3 | 2 | 1.5 |" in text


def test_a_models_step_is_the_median_after_the_warm_up(card):
    assert model._median_ms(card.spend, [90_000, 80_000, 1000, 9000, 2000], warm=2) == pytest.approx(2)
