"""`moe-layer generate`: one answer, or a chat. stdout gets the model's text alone."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

from moe_layer.checkpoint import caching
from moe_layer.checkpoint.budget import Budget, parse
from moe_layer.checkpoint.expansion import in_units
from moe_layer.checkpoint.source import locate
from moe_layer.errors import CheckpointError
from moe_layer.formats import Format
from moe_layer.hf import load_model
from moe_layer.hf.chat import Answer, Chat
from moe_layer.hf.loading.model import checked_device, load_tokenizer
from moe_layer.hf.loading.survey import loaded_bytes
from moe_layer.layer import cache_stats

_SHORT_CHAT = 2**29  # bytes; a model that leaves less beside its weights does not fit


def run(
    model: str,
    prompt: str | None,
    device: str,
    dtype: torch.dtype,
    format: str | Format | None,
    new_tokens: int,
    seed: int | None,
    expert_cache: str | None = None,
    fp8_activations: bool = False,
    **sampling: float | None,
) -> None:
    on_gpu, budget = checked_device(device).type == "cuda", parse(expert_cache)
    if (tokenizer := load_tokenizer(model)) is None:
        raise CheckpointError(f"{model} has no tokenizer that transformers can load, and text needs one")
    if on_gpu and budget is None:
        budget = budget_if_needed(model, caching.cache_device(device), dtype, format)
    options: dict[str, Any] = {"fast_generate": on_gpu, "expert_cache": budget, "fp8_activations": fp8_activations}
    loaded = load_model(model, device=device, dtype=dtype, format=format, **options)
    chat = Chat(loaded, tokenizer, max_new_tokens=new_tokens, max_length=None, **_sampling(sampling))
    if seed is not None:
        torch.manual_seed(seed)
    for text in _lines() if prompt is None else [prompt]:
        with nullcontext() if budget else caching.suggesting_cache(f"With this context, {model}"):
            answer = chat.answer(text)
        misses = f"; {miss_rate(loaded)}" if budget else ""
        print(f"[{_pace(answer, new_tokens)}; {_memory(loaded)}{misses}]", file=sys.stderr)
        if answer.interrupted and prompt is not None:
            raise KeyboardInterrupt


def budget_if_needed(
    model: str, device: torch.device, dtype: torch.dtype, format: str | Format | None
) -> Budget | None:
    """Chooses "auto" for a model that does not fit on the GPU, and says so."""
    (experts, others), free = loaded_bytes(locate(model), dtype, format), caching.free_bytes(device)
    if not experts or experts + others + _SHORT_CHAT <= free:
        return None
    print(
        f"The model takes {in_units(experts + others)} before any context, and {in_units(free)} are free on {device}. "
        "Using --expert-cache auto: the routed experts stay in host memory.",
        file=sys.stderr,
    )
    return parse("auto")


def miss_rate(model: Any) -> str:
    """Since the last time that this was asked."""
    stats = cache_stats(model, reset=True)
    return f"miss rate {stats.misses / max(1, stats.hits + stats.misses):.1%} with {stats.slots:,} experts cached"


def _sampling(options: dict[str, float | None]) -> dict[str, float]:
    """What is not given is left to the model's generation config."""
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("temperature") == 0:
        return {"do_sample": False}
    return given | {"do_sample": True} if given else {}


def _lines() -> Iterator[str]:
    def ask(text: str) -> None:
        if sys.stdin.isatty():
            print(text, end="", file=sys.stderr, flush=True)

    ask("Ctrl-C stops an answer, and Ctrl-D ends the chat.\n> ")
    for line in sys.stdin:
        if line.strip():
            yield line.rstrip("\r\n")
        ask("> ")
    ask("\n")


def _pace(answer: Answer, limit: int) -> str:
    count = len(answer.seconds)
    text = f"{answer.read:,} tokens in, {count:,} out"
    text += " (interrupted)" if answer.interrupted else " (the limit of --new-tokens)" if count == limit else ""
    if count:
        text += f"; the first after {answer.seconds[0]:.2f} s"
    steady = answer.seconds[1:] if count > 2 else answer.seconds  # the second token may wait for a capture
    if steady and (seconds := steady[-1] - steady[0]):
        text += f", then {(len(steady) - 1) / seconds:,.1f} tokens a second"
    return text


def _memory(model: Any) -> str:
    if model.device.type == "cuda":
        return f"{torch.cuda.max_memory_reserved(model.device) / 1e9:.2f} GB of GPU memory at most"
    return f"{model.get_memory_footprint() / 1e9:.2f} GB of memory for weights"
