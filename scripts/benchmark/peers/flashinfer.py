"""The two Hopper GEMMs of FlashInfer's `cute_dsl_fused_moe_bf16`, after vLLM's top-k.

vLLM's sort and one tiny kernel stand in for FlashInfer's `moe_sort`, whose build downloads headers. That adds a few
microseconds, which matters at one token.
"""

import hashlib
import os
import site
import traceback
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import cycle, product
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scripts.benchmark import harness
from scripts.benchmark.harness import Forward, Layer
from scripts.benchmark.peers import FOLDER

Choices = dict[str, tuple[Any, ...]]  # a tactic's field -> the values to try

COMPILED = FOLDER / "flashinfer/compiled"
SYMBOL = "gemm"


class Tactic(NamedTuple):
    rows: int  # of a tile, in both GEMMs
    gate_up_columns: int
    down_columns: int
    gate_up_swizzle: int = 1
    down_along_rows: bool = False
    down_cluster: int = 1


def search_space(tokens: int, experts: int, top_k: int) -> tuple[Tactic, Choices]:
    """The tactic that tuning starts from, and its choices in the order in which they are made."""
    if tokens * top_k / experts < 64:
        return Tactic(64, 128, 128), {"gate_up_columns": (64, 128), "down_columns": (64, 128)}
    return Tactic(128, 256, 256), {
        "gate_up_columns": (128, 256),
        "gate_up_swizzle": (1, 8),
        "down_columns": (128, 256),
        "down_along_rows": (False, True),
        "down_cluster": (1, 2),
    }


def covering(start: Tactic, choices: Choices) -> list[Tactic]:
    """A few tactics that between them use every kernel that tuning can reach."""

    def settings(gemm: str) -> list[dict[str, Any]]:
        fields = [field for field in choices if field.startswith(gemm)]
        return [dict(zip(fields, values, strict=True)) for values in product(*map(choices.__getitem__, fields))]

    fewer, more = sorted((settings("gate_up"), settings("down")), key=len)
    return [start._replace(**one, **other) for one, other in zip(cycle(fewer), more)]


class KernelCache(dict[tuple[object, ...], Any]):
    """FlashInfer keeps these kernels for one process only. This table also finds those that another has saved."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _file(self, key: object) -> Path:
        return self.folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.o"

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self and self._file(key).exists():
            from cutlass.cute.runtime import load_module

            self[key] = load_module(str(self._file(key)), enable_tvm_ffi=True)[SYMBOL]
        return super().get(key, default)

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for key, kernel in self.items():
            if not (file := self._file(key)).exists():
                draft = file.with_suffix(f".{os.getpid()}.o")
                kernel.export_to_c(str(draft), function_name=SYMBOL)
                draft.replace(file)


@cache
def _gemms() -> tuple[ModuleType, ModuleType]:
    site.addsitedir(str(FOLDER))
    site.addsitedir(str(FOLDER / "nvidia_cutlass_dsl/python_packages"))
    from cutlass.cute import nvgpu

    if not hasattr(nvgpu, "LoadCacheMode"):  # FlashInfer expects a later CuTe DSL than SonicMoE's
        nvgpu.LoadCacheMode = nvgpu.cpasync.LoadCacheMode
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as first
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_grouped_gemm_finalize_fusion as second

    first._gather_kernel_cache = KernelCache(COMPILED / "gate_up")
    second._finalize_kernel_cache = KernelCache(COMPILED / "down")
    return first, second


def _paths(layer: Layer) -> Callable[[Tactic], Forward]:
    """The second GEMM adds into the output, which another stream clears meanwhile."""
    from scripts.benchmark.peers import vllm
    from scripts.benchmark.peers.rows import tile_limits

    first, second = _gemms()
    gate_up = first.interleave_up_gate_sm90(layer.gate_up)
    experts, k, side = len(layer.router), layer.top_k, torch.cuda.Stream()

    def forward(tactic: Tactic, x: Tensor) -> Tensor:
        weights, ids = vllm.route(layer, x)
        rows, owners, padded = vllm.align_whole_tiles(ids, tactic.rows, experts)
        limits, tiles = tile_limits(rows, padded, ids.numel(), tactic.rows)
        plan, out = (owners, limits, rows, tiles), torch.empty_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out.zero_()
        try:
            act = first.sm90_contiguous_gather_grouped_gemm_act_fusion(
                x, gate_up, *plan, topk=k, permuted_m=len(rows),
                tile_shape_mn=(tactic.rows, tactic.gate_up_columns), swizzle_size=tactic.gate_up_swizzle,
            )  # fmt: skip
        finally:
            torch.cuda.current_stream().wait_stream(side)
        return second.sm90_contiguous_grouped_gemm_finalize_fusion(
            act, layer.down, *plan, weights, out, topk=k, tile_shape_mn=(tactic.rows, tactic.down_columns),
            cluster_shape_mn=(1, tactic.down_cluster), raster_along_m=tactic.down_along_rows,
        )  # fmt: skip

    return lambda tactic: partial(forward, tactic)


def _fastest(path: Callable[[Tactic], Forward], tactics: Iterable[Tactic], inputs: list[Tensor]) -> Tactic:
    """A shape may rule out a tactic."""
    times = {}
    for tactic in tactics:
        try:
            times[tactic] = harness.graph_us(path(tactic), inputs)
        except Exception:
            traceback.print_exc(limit=-2)
    return min(times, key=times.__getitem__)


def tuned(layer: Layer, tokens: int) -> Forward:
    """Tuned one choice at a time."""
    path, inputs = _paths(layer), layer.inputs(tokens)
    best, choices = search_space(tokens, len(layer.router), layer.top_k)
    for field, values in choices.items():
        best = _fastest(path, [best._replace(**{field: value}) for value in values], inputs)
    return path(best)


def precompile(tactic: Tactic, top_k: int) -> None:
    """Save a tactic's two kernels, which serve every shape with this `top_k`."""
    layer = Layer.random(512, 128, 16 * top_k, top_k)
    _paths(layer)(tactic)(layer.inputs(16)[0])
    first, second = _gemms()
    first._gather_kernel_cache.save()
    second._finalize_kernel_cache.save()
