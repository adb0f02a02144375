"""The `cache` mode: the expert cache beside the resident layer, and beside the link's rate in the same run."""

import copy
import warnings
from collections.abc import Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from scripts.benchmark import generate, harness, hollow, random_models
from scripts.benchmark.harness import Layer
from scripts.benchmark.runner import Case, Row

PARTS = ("hits", "misses", "prompt", "model", "offload")
FORMATS = (None, "int4")
HIT_TOKENS, GROUPED_TOKENS, PROMPT_TOKENS = (1, 4, 64, 4096), 64, 4096
TRACED_WIDTHS = {"granite-1b": (1024, 512), "qwen3-30b widths": (2048, 768)}
TRACED_LAYER_TOKENS = 256  # in one graph
CAPS = {None: 24 << 30, "int4": 8 << 30}  # of the process's GPU memory
RESERVE = 1 << 30  # of that, for the context and for scratch
CONTEXT, STEPS, OFFLOADED_LAYERS = 128, 32, 4


@cache
def link_rate() -> float:
    """Bytes a microsecond, of the driver's copy from pinned memory."""
    host = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    return host.nbytes / harness.graph_us(lambda to: to.copy_(host, non_blocking=True), [host.to(harness.DEVICE)])


def _pair(layer: Layer, format: str | None, share: float) -> tuple[Any, Any]:
    from scripts.benchmark import ours

    resident: Any = ours.default(layer, 0) if format is None else ours.packed(format, layer, 0)
    cached = copy.deepcopy(resident)
    cached.experts.keep_on_host(int(share * len(layer.down)), torch.device(harness.DEVICE))
    return cached, resident


def _figures(cached: Any, resident: Any, inputs: list[Tensor]) -> Row:
    from moe_layer import cache_stats

    for x in inputs:
        got, want = cached(x).float(), resident(x).float()
        if not (error := float((got - want).norm() / want.norm())) < 0.01:
            raise ArithmeticError(f"wrong output: relative error {error}")
    resident_us, us = (harness.graph_us(layer, inputs) for layer in (resident, cached))
    cache_stats(cached, reset=True)
    for x in inputs:
        cached(x)
    stats = cache_stats(cached)
    return {
        "us": round(us, 1),
        "resident_us": round(resident_us, 1),
        "link_us": round(stats.bytes_moved / len(inputs) / link_rate(), 1),
        "miss_rate": round(stats.misses / (stats.hits + stats.misses), 3),
        "link_gb_s": round(link_rate() / 1e3, 1),
    }


_kept: dict[tuple[str, str | None, float], tuple[Layer, Any, Any]] = {}


def _kept_pair(shape: str, format: str | None, share: float) -> tuple[Layer, Any, Any]:
    """The layer and its pair, kept until another is asked for: pinning a large one takes longer than timing it."""
    if (key := (shape, format, share)) not in _kept:
        _kept.clear()
        layer = harness.load(harness.SHAPES[shape])
        _kept[key] = layer, *_pair(layer, format, share)
    return _kept[key]


def _random_routing(shape: str, format: str | None, share: float, tokens: int) -> Row:
    layer, cached, resident = _kept_pair(shape, format, share)
    return _figures(cached, resident, layer.inputs(tokens))


def _grouped_hits(shape: str, format: str | None) -> Row:
    """A call that might overflow the slots, but hits: its tokens give low logits to the half that is not cached."""
    layer, cached, resident = _kept_pair(shape, format, 0.5)
    away = 16 * layer.router.float().cpu().pinverse()[:, len(layer.router) // 2 :].sum(1)
    return _figures(cached, resident, [x - away.to(x) for x in layer.inputs(GROUPED_TOKENS)])


def _traced_routing(widths: tuple[int, int], format: str | None, trace: Path) -> Row:
    """The router reads each expert's logit off the token, which holds the recorded choice. Half are cached."""
    ids = load_file(trace)["ids"].long().to(harness.DEVICE)
    experts, top_k = int(ids.max()) + 1, ids.shape[2]
    layer = Layer.random(*widths, experts, top_k)
    layer.router.zero_().fill_diagonal_(1)
    chosen = ids[:TRACED_LAYER_TOKENS, ids.shape[1] // 2]
    x = torch.randn(len(chosen), widths[0], device=harness.DEVICE, dtype=torch.bfloat16).clamp_(-2, 2)
    return _figures(*_pair(layer, format, 0.5), list(x.scatter_(1, chosen, 3.0).split(1)))


def _call_ms(model: Any, count: int) -> float:
    """Tokens are forced at random, since random weights would soon repeat one."""
    from moe_layer.hf.accuracy import forced_logits

    prompt, tokens = random_models.tokens(model, CONTEXT), random_models.tokens(model, count)
    start = harness.now_ms()
    if not forced_logits(model, prompt, tokens).isfinite().all():
        raise ArithmeticError("the logits are not finite")
    return harness.now_ms() - start


def _random_experts(format: str | None) -> dict[str, Tensor]:
    """One layer's, on the host."""
    from moe_layer import swap

    one = random_models.build("qwen3-30b", num_hidden_layers=1, vocab_size=8)
    swap(one, format=format)
    return one.model.layers[0].mlp.experts.cpu().state_dict()


def _capped_model(format: str | None) -> tuple[Any, Row]:
    """The model as `load_model` gives it under the cap, and what that took.

    The checkpoint's experts are zeros, which would add nothing to what later layers route on. So once they are loaded,
    every layer's take the same random values.
    """
    from moe_layer import load_model

    experts, intermediate = _random_experts(format), random_models.CONFIGS["qwen3-30b"]["moe_intermediate_size"]
    with TemporaryDirectory() as folder:
        thin = random_models.build("qwen3-30b", moe_intermediate_size=8)
        room = CAPS[format] - RESERVE - hollow.write(Path(folder), thin, intermediate, format)
        del thin
        harness.unload()
        torch.cuda.set_per_process_memory_fraction(CAPS[format] / torch.cuda.mem_get_info()[1])
        torch.cuda.reset_peak_memory_stats()
        start = harness.now_ms()
        model = load_model(folder, device=harness.DEVICE, expert_cache=room, fast_generate=True)
        load = {"load_s": round((harness.now_ms() - start) / 1e3, 1), "load_peak_gib": _peak_gib()}
    for layer in model.model.layers:
        layer.mlp.experts.load_state_dict(experts)
    return model, load


def _peak_gib() -> float:
    return round(torch.cuda.max_memory_reserved() / 2**30, 2)


def _model(format: str | None) -> Row:
    from moe_layer import cache_stats

    warnings.filterwarnings("error", generate.NOT_USED)
    (model, load), calls = _capped_model(format), []
    for count in (2, 2, 2 + STEPS):
        ms, stats = _call_ms(model, count), cache_stats(model, reset=True)
        calls.append((ms, stats.hits, stats.misses, stats.bytes_moved))
    ms, hits, misses, moved = (long - short for short, long in zip(*calls[1:], strict=True))
    return {
        "tokens_s": round(1e3 * STEPS / ms, 1),
        "miss_rate": round(misses / (hits + misses), 3),
        "moved_gb_s": round(moved / ms / 1e6, 1),
        "prompt_ms": round(calls[1][0]),
        "slots": stats.slots,
        "peak_gib": _peak_gib(),
        **load,
    }


def _offload() -> Row:
    """accelerate copies all of a layer's experts for each token. The rate for 48 layers follows from a few."""
    from accelerate import cpu_offload

    model = random_models.build("qwen3-30b", num_hidden_layers=OFFLOADED_LAYERS)
    for layer in model.model.layers:
        cpu_offload(layer.mlp.experts, torch.device(harness.DEVICE))
    _, short, long = (_call_ms(model, count) for count in (1, 1, 4))
    layer_ms = (long - short) / 3 / OFFLOADED_LAYERS
    return {"layer_ms": round(layer_ms, 1), "tokens_s": round(1e3 / 48 / layer_ms, 2)}


def cases(parts: Sequence[str], shapes: Sequence[str], trace: Path) -> list[Case]:
    found = []

    def add(part: str, name: str, shape: str, tokens: int, measure: Any, *args: Any, fresh: bool = False) -> None:
        if part in parts:
            found.append(Case("cache", part, f"{shape}, {name}", tokens, partial(measure, *args), fresh))

    for shape, format in product(shapes, FORMATS):
        for tokens in HIT_TOKENS:
            add("hits", format or "bf16", shape, tokens, _random_routing, shape, format, 1.0, tokens)
        add("hits", f"{format or 'bf16'}, 50% cached", shape, GROUPED_TOKENS, _grouped_hits, shape, format)
        for share in (0.5, 0.9):
            name = f"{format or 'bf16'}, {share:.0%} cached"
            add("prompt", name, shape, PROMPT_TOKENS, _random_routing, shape, format, share, PROMPT_TOKENS)
    for (shape, widths), format in product(TRACED_WIDTHS.items(), FORMATS):
        add("misses", format or "bf16", shape, 1, _traced_routing, widths, format, trace)
    add("offload", "bf16", "qwen3-30b", 1, _offload)
    for format in FORMATS:
        add("model", format or "bf16", "qwen3-30b", 1, _model, format, fresh=True)
    return found
