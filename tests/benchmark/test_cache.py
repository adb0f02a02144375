"""The `cache` mode on the CPU, with a clock that only counts."""

import pytest
import torch
from safetensors.torch import save_file

from moe_layer import cache_stats
from scripts.benchmark import cache, harness, random_models, routing_trace, runner
from scripts.benchmark.__main__ import main


def test_a_scan_evicts_the_favourite_from_the_least_recently_used_alone():
    ids = torch.tensor([0, 0, 1, 2, 3] * 20)[:, None, None]
    ours, recent = routing_trace.miss_rates(ids[:92], slots=2)
    assert (ours, recent) == (3 / 5, 4 / 5)


@pytest.mark.parametrize(("format", "expert_bytes"), [(None, 3 * 128 * 128 * 2), ("int4", 3 * 128 * (64 + 2))])
def test_the_layer_routes_as_the_trace_says(format, expert_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "DEVICE", "cpu")
    monkeypatch.setattr(harness, "graph_us", lambda layer, inputs: 1.0)
    monkeypatch.setattr(cache, "link_rate", lambda: 1.0)
    ids = torch.tensor([[[0, 3]], [[0, 2]]] * 4, dtype=torch.uint8)  # with two slots, each token misses one
    save_file({"ids": ids}, trace := tmp_path / "trace.safetensors")
    row = cache._traced_routing((128, 128), format, trace)
    assert (row["miss_rate"], row["link_us"]) == (0.5, expert_bytes)


def test_no_case_of_hits_misses(tmp_path, monkeypatch):
    monkeypatch.setitem(harness.SHAPES, "tiny", (128, 128, 8, 2))
    monkeypatch.setattr(harness, "graph_us", lambda layer, inputs: 1.0)
    monkeypatch.setattr(cache, "link_rate", lambda: 1.0)
    monkeypatch.setattr(cache, "HIT_TOKENS", (1, 4))
    out = tmp_path / "rows.jsonl"
    assert main(["cache", "--parts", "hits", "--shapes", "tiny", "--out", str(out)]) == 0
    rows = runner.read([out])[1:]
    assert [row["miss_rate"] for row in rows] == [0] * 6
    assert [row["tokens"] for row in rows if "50% cached" in row["shape"]] == [64, 64]


@pytest.mark.parametrize(("format", "expert_bytes"), [(None, 3 * 256 * 128 * 2), ("int4", 3 * 256 * (64 + 2))])
def test_the_model_is_loaded_under_the_cap_and_gets_random_experts(format, expert_bytes, monkeypatch):
    pytest.importorskip("transformers")
    tiny = {"num_hidden_layers": 2, "vocab_size": 64, "hidden_size": 256, "moe_intermediate_size": 128}
    tiny |= {"num_experts": 8, "num_experts_per_tok": 2, "num_attention_heads": 4, "head_dim": 8}
    monkeypatch.setitem(random_models.CONFIGS, "qwen3-30b", random_models.CONFIGS["qwen3-30b"] | tiny)
    whole = random_models.build("qwen3-30b")
    others = sum(weight.nbytes for name, weight in whole.named_parameters() if "experts" not in name)
    monkeypatch.setitem(cache.CAPS, format, cap := cache.RESERVE + others + 7 * expert_bytes)
    shares = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 4 * cap))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", shares.append)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: len(shares) << 30)

    model, load = cache._capped_model(format)
    assert (shares, load["load_peak_gib"], cache_stats(model).slots) == ([0.25], 1, 7)
    x, ids = torch.randn(4, 256).bfloat16(), torch.arange(8).view(4, 2)
    first, second = (layer.mlp.experts(x, ids, torch.ones(4, 2)) for layer in model.model.layers)
    assert torch.equal(first, second) and first.any(1).all()
