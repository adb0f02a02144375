"""Fills the compilers' disk caches from many processes at once. It times nothing, and stores no tuning choice.

The workers run stand-ins: layers that need the real one's kernels but little of the card's memory.
"""

import os
import site
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from scripts.benchmark import harness
from scripts.benchmark.harness import A8, Forward, Layer
from scripts.benchmark.layer import IMPLEMENTATIONS, OUR_FORMATS, OURS_A8
from scripts.benchmark.peers import FOLDER, flashinfer
from scripts.benchmark.runner import FORK

Sizes = tuple[int, int, int, int]
Share = tuple[int, int]  # which, of how many

MOST_WORKERS = 16  # as many stand-ins fit in 80 GB


def _ours(sizes: Sizes, format: str | None) -> None:
    from moe_layer import formats, kernels
    from scripts.benchmark.ours import plain_config

    packed = None if format is None else formats.resolve(format)
    kernels.warmup(plain_config(*sizes), torch.bfloat16, torch.device(harness.DEVICE, 0), packed)


def _one_expert_repeated(sizes: Sizes) -> Layer:
    hidden, intermediate, experts, top_k = sizes
    one = Layer.random(hidden, intermediate, 1, top_k)
    router = one.router.new_empty(experts, hidden).normal_()
    return Layer(router, one.gate_up.expand(experts, -1, -1), one.down.expand(experts, -1, -1), top_k)


def _ours_a8(sizes: Sizes, name: str) -> None:
    module: Any = IMPLEMENTATIONS[name].build(_one_expert_repeated(sizes), 1)
    module.warmup()


def _vllm(name: str, sizes: Sizes, tokens: int) -> None:
    """Triton specialises on whether a stride divides by 16, so all experts may be one expert's memory."""

    def call_once(forward: Forward, inputs: list[torch.Tensor], tuning: bool) -> float:
        forward(inputs[0])
        return 0

    with patch.object(harness, "graph_us", call_once):
        IMPLEMENTATIONS[name].build(_one_expert_repeated(sizes), tokens)


def _humming(variant: str, sizes: Sizes, tokens: Sequence[int]) -> None:
    """One job takes all of a shape's token counts, since Humming's compiler keeps the headers that it has parsed."""
    from scripts.benchmark.peers import humming

    hidden, intermediate, experts, top_k = sizes
    humming.precompile(variant, Layer.random(hidden, intermediate, 1, top_k), experts, tokens)


def _compile_share(autotuner: Any, share: Share) -> None:
    """For the rest of this process, have an autotuner class run its share of the configs once, and save nothing."""
    prune, (which, count) = autotuner.prune_configs, share

    def call_once(kernel: Callable[[], None], **options: object) -> list[float]:
        kernel()
        return [0, 0, 0]

    autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[which::count] or prune(self, kwargs)[:1]
    autotuner.do_bench = staticmethod(call_once)
    autotuner.check_disk_cache = lambda self, key, configs, tune: tune()


def _sonic(sizes: Sizes, tokens: int, of_all: Share, of_shape: Share) -> None:
    """One set of QuACK GEMMs serves every shape. The Triton kernels vary with all but the experts' width."""
    site.addsitedir(str(FOLDER))
    import quack.autotuner
    import triton.runtime.autotuner

    _compile_share(quack.autotuner.Autotuner, of_all)
    _compile_share(triton.runtime.autotuner.Autotuner, of_shape)
    hidden, _, experts, top_k = sizes
    layer = Layer.random(hidden, 128, experts, top_k)
    IMPLEMENTATIONS["sonic"].build(layer, tokens)(layer.inputs(tokens)[0])


def jobs(names: Sequence[str], shapes: Sequence[str], tokens: Sequence[int]) -> list[Callable[[], None]]:
    distinct = list(dict.fromkeys(harness.SHAPES[shape][:4] for shape in shapes))
    grid = [(sizes, count) for sizes in distinct for count in tokens]
    found: list[Callable[[], None]] = []
    references = [name.removesuffix(A8) for name in names if name in OURS_A8]  # their outputs are checked against these
    for name in dict.fromkeys([*names, *references]):
        if name in OURS_A8:
            found += [partial(_ours_a8, sizes, name) for sizes in distinct]
        elif name in OUR_FORMATS:
            found += [partial(_ours, sizes, OUR_FORMATS[name]) for sizes in distinct]
        elif name in ("vllm", "vllm-fp8"):
            found += [partial(_vllm, name, *case) for case in grid]
        elif name.startswith("humming-"):
            found += [partial(_humming, name.removeprefix("humming-"), sizes, tokens) for sizes in distinct]
        elif name == "flashinfer":
            wanted = dict.fromkeys(
                (tactic, top_k)
                for (_, _, experts, top_k), count in grid
                for tactic in flashinfer.covering(*flashinfer.search_space(count, experts, top_k))
            )
            found += [partial(flashinfer.precompile, *pair) for pair in wanted]
        elif name == "sonic":
            for i, case in enumerate(grid):
                found.append(partial(_sonic, *case, (i, len(grid)), (i % len(tokens), len(tokens))))
    return found


def run(work: Sequence[Callable[[], None]], workers: int, timeout: float) -> int:
    """Give each job a process, and count those that fail: the timed run compiles whatever they leave."""
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")  # QuACK starts its own workers one by one, which takes longer
    waiting = [FORK.Process(target=torch.no_grad()(job)) for job in work]
    started: list[BaseProcess] = []
    deadline = perf_counter() + timeout
    while perf_counter() < deadline:
        running = [process for process in started if process.is_alive()]
        if waiting and len(running) < workers:
            started.append(waiting.pop(0))
            started[-1].start()
        elif running:
            wait([process.sentinel for process in running], deadline - perf_counter())
        else:
            break
    for process in started:
        process.kill()
        process.join()
    return len(waiting) + sum(process.exitcode != 0 for process in started)
