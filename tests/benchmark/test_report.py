import pytest

from scripts.benchmark import report


def row(run, name, tokens, us):
    return {"mode": "layer", "name": name, "shape": "tiny", "tokens": tokens, "us": us, "floor_us": 5.0, "run": run}


ROWS = [
    row("1", "ours", 1, 10.0),
    row("1", "vllm", 1, 20.0),
    row("1", "transformers", 1, 50.0),
    row("1", "marlin-int4", 1, 5.0),
    row("1", "ours", 4096, 100.0),
    row("1", "vllm", 4096, 900.0),
    row("2", "ours", 4096, 200.0),
    row("2", "sonic", 4096, 1600.0),
    row("3", "sonic", 1, 1.0),
]


def test_ratios_stay_within_a_run_and_count_only_rivals():
    ratios = report.speedups(ROWS)
    assert ratios["vllm / ours"] == {("tiny", 1): 2, ("tiny", 4096): 9}
    assert ratios["sonic / ours"] == {("tiny", 4096): 8}
    assert ratios["best peer / ours"] == {("tiny", 1): 2, ("tiny", 4096): 8}


@pytest.mark.parametrize("best", ["transformers", "vllm", "sonic", "flashinfer"])
def test_the_best_peer_is_the_fastest_rival_even_if_it_beats_us(best):
    times = {
        "ours": 10.0,
        "cublas-gemms": 1.0,
        "ours-invariant": 2.0,
        "transformers": 30.0,
        "vllm": 40.0,
        "sonic": 50.0,
    }
    rows = [row("1", name, 1, us) for name, us in (times | {best: 8.0}).items()]
    assert report.speedups(rows)["best peer / ours"] == {("tiny", 1): 0.8}


def test_a_later_run_replaces_an_earlier_one_whatever_the_files_order():
    rows = [row("2", "ours", 1, 10.0), row("2", "vllm", 1, 30.0), row("1", "ours", 1, 20.0), row("1", "vllm", 1, 25.0)]
    text = report.markdown(rows)
    assert "| tiny | ours | 10 |" in text and "| tiny | vllm / ours | 3 |" in text


def test_a_failed_row_is_in_no_ratio():
    rows = [row("1", "ours", 1, 10.0), row("1", "vllm", 1, 20.0), row("1", "sonic", 1, 1.0) | {"failed": "wrong"}]
    assert report.speedups(rows) == {"vllm / ours": {("tiny", 1): 2}, "best peer / ours": {("tiny", 1): 2}}


def test_means_are_geometric_and_decode_ends_at_512_tokens():
    ratios = {1: 1, 64: 2, 512: 32, 513: 0.5, 4096: 4.5}
    rows = [row("1", name, t, us) for t, ratio in ratios.items() for name, us in (("ours", 8.0), ("vllm", 8.0 * ratio))]
    assert "| vllm / ours | 5 | 2.7 | 4 | 1.5 | 0.5 | 32 |" in report.markdown(rows)


def test_the_floor_that_is_shown_is_the_one_in_our_ratio():
    text = report.markdown([row("1", "ours", 1, 10.0), row("2", "vllm", 1, 20.0) | {"floor_us": 4.0}])
    assert "| tiny | *bf16 floor* | 5 |" in text and "| tiny | ours / floor | 2 |" in text


def test_a_models_speedup_stays_within_a_run():
    def step(run, name, ms):
        return {"mode": "model", "name": name, "shape": "tiny", "tokens": 1, "ms": ms, "run": run}

    rows = [step("1", f"{side} {part}", ms) for side, ms in (("stock", 9.0), ("swapped", 6.0)) for part in "ab"]
    text = report.markdown([step("2", "swapped b", 3.0), *rows])
    assert "| tiny | a | 9 | 6 | 1.5 |" in text and "| tiny | b |  | 3 |  |" in text


def test_a_quantised_peer_is_compared_with_our_layer_in_its_format():
    times = {"ours-int4": 4.0, "ours-mxfp4": 4.4, "ours-fp8": 6.0, "vllm-fp8": 9.0}
    text = report.markdown([*ROWS, *(row("1", name, 1, us) for name, us in times.items())])
    for line in ("marlin-int4 / ours-int4 | 1.25", "vllm-fp8 / ours-fp8 | 1.5", "ours-mxfp4 / ours-int4 | 1.1"):
        assert f"| tiny | {line} |" in text


def test_each_format_has_its_own_best_peer_in_each_case():
    times = {
        "ours": (100, 100),
        "vllm": (900, 800),
        "ours-fp8": (10, 10),
        "vllm-fp8": (20, 50),
        "humming-fp8": (30, 40),
        "deepgemm-fp8-gemms": (1, 1),
        "ours-int4": (4, 4),
        "marlin-int4": (6, 28),
        "humming-int4": (12, 2),
        "ours-mxfp4": (1, 1),
        "humming-mxfp4": (5, 6),
        "ours-nvfp4": (0.5, 0.5),
        "humming-nvfp4": (3.5, 1.5),
    }
    rows = [row("1", name, t, us) for name, pair in times.items() for t, us in zip((1, 4096), pair, strict=True)]
    assert {label: list(ratios.values()) for label, ratios in report.speedups(rows).items() if "best" in label} == {
        "best peer / ours": [9, 8],
        "best peer / ours-fp8": [2, 4],
        "best peer / ours-int4": [1.5, 0.5],
        "best peer / ours-mxfp4": [5, 6],
        "best peer / ours-nvfp4": [7, 3],
    }
    assert "| best peer / ours-fp8 | 2 | 2.83 | 2 | 4 | 2 | 4 |" in report.markdown(rows)


def test_fp8_activations_meet_every_such_peer_and_no_other():
    times = {"ours-int4": 8, "ours-mxfp4": 10, "humming-int4": 1, "humming-mxfp4": 20}
    times |= {"ours-int4-a8": 4, "ours-mxfp4-a8": 5, "ours-nvfp4-a8": 6, "humming-int4-a8": 12, "humming-mxfp4-a8": 3}
    rows = [row("1", name, 1, us) for name, us in times.items()]
    ratios = {label: values["tiny", 1] for label, values in report.speedups(rows).items()}
    assert {label: ratio for label, ratio in ratios.items() if "best" in label} == {
        "best peer / ours-int4": 0.125,
        "best peer / ours-mxfp4": 2,
        "best peer / ours-int4-a8": 0.75,
        "best peer / ours-mxfp4-a8": 0.6,
        "best peer / ours-nvfp4-a8": 0.5,
    }
    assert (ratios["humming-int4-a8 / ours-int4-a8"], ratios["ours-int4-a8 / ours-int4"]) == (3, 0.5)
    assert "| tiny | *int4-a8 floor* | 5 |" in report.markdown(rows)


def test_our_time_beyond_the_floor_is_given_for_up_to_four_tokens():
    times = {("ours", 1): 110.0, ("ours", 4): 102.0, ("ours", 5): 120.0, ("ours-int4", 4): 111.3, ("vllm", 1): 130.0}
    text = report.markdown([row("1", *case, us) | {"floor_us": 100.0} for case, us in times.items()])
    assert text.partition("### Microseconds beyond 1.03 times the floor\n\n")[2].split("\n\n")[0].splitlines() == [
        "| Shape |  | T=1 | T=4 |",
        "| --- | --- | --: | --: |",
        "| tiny | ours | 7 | -1 |",
        "| tiny | ours-int4 |  | 8.3 |",
    ]


def test_tables_give_the_means_and_the_failures():
    text = report.markdown([*ROWS, row("3", "vllm", 8, 0) | {"failed": "wrong output"}])
    assert "| best peer / ours | 2 | 4 | 2 | 8 | 2 | 8 |" in text
    assert "| tiny | ours / floor | 2 | 40 |" in text
    assert "wrong output" in text


def test_the_plot_shows_each_sides_time_over_the_floor(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    from scripts.benchmark import plot

    figure = plot.Figure(layout="constrained")
    monkeypatch.setattr(plot, "Figure", lambda **options: figure)
    plot.draw(ROWS, tmp_path / "plot.svg")
    assert all(f">{name}<" in (tmp_path / "plot.svg").read_text() for name in ("moe_layer", "vllm", "sonic", "tiny"))
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert {label: line.get_xydata().tolist() for label, line in zip(labels, figure.axes[0].lines, strict=False)} == {
        "moe_layer": [[1, 2], [4096, 40]],
        "transformers": [[1, 10]],
        "vllm": [[1, 4], [4096, 180]],
        "sonic": [[1, 0.2], [4096, 320]],
    }
