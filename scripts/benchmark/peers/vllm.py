"""vLLM's MoE paths, run from the few files of its wheel that they need."""

import ast
import importlib.util
import json
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from scripts.benchmark.harness import Forward, Layer, fastest
from scripts.benchmark.peers import FOLDER
from scripts.benchmark.peers.rows import prepare_rows

SOURCES = FOLDER / "vllm/model_executor/layers/fused_moe"
MARLIN_UINT4B8 = 1125899907892224  # vLLM's id of the symmetric INT4 type


def _load_alone(path: Path, **names: object) -> ModuleType:
    """Import one vLLM file with the rest of vLLM mocked, then bind the names it really needs."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for dotted in [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]:
                parts = dotted.split(".")
                for depth in range(1, len(parts) + 1 if parts[0] == "vllm" else 0):
                    sys.modules.setdefault(".".join(parts[:depth]), MagicMock())
    sys.modules["vllm.triton_utils"] = MagicMock(triton=triton, tl=tl)
    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(names)
    return module


@cache
def _vllm() -> ModuleType:
    torch.ops.load_library(FOLDER / "vllm/_moe_C_stable_libtorch.abi3.so")
    aligning = _load_alone(SOURCES / "moe_align_block_size.py", ops=torch.ops._moe_C)
    return _load_alone(
        SOURCES / "fused_moe.py",
        moe_align_block_size=aligning.moe_align_block_size,
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(is_rocm=lambda: False),
        enable_swap_ab=lambda m, n: m < 64 and n >= 64,
        resolve_moe_use_td=lambda: False,
        warn_if_moe_use_td_ineffective=lambda *args, **kwargs: None,
    )


def topk_softmax(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """vLLM's routing kernel: renormalised weights, and ids."""
    _vllm()
    weights = logits.new_empty(len(logits), top_k, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    torch.ops._moe_C.topk_softmax(weights, ids, torch.empty_like(ids), logits, True, None, None)
    return weights, ids


def route(layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    return topk_softmax(F.linear(x, layer.router), layer.top_k)


def align(ids: Tensor, block: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots by expert in padded tiles, each tile's expert, and the padded count."""
    return _vllm().moe_align_block_size(ids, block, experts)


def align_whole_tiles(ids: Tensor, block: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `align`, whose room for the slots may end within a tile."""
    _vllm()
    tiles = min(ids.numel(), triton.cdiv(ids.numel() + experts * (block - 1), block))
    plan = ids.new_empty(tiles * block), ids.new_empty(tiles), ids.new_empty(1)
    torch.ops._moe_C.moe_align_block_size(ids, experts, block, *plan, None, None)
    return plan


def sort(ids: Tensor, order: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each expert's first row, and each slot's row, with no padding. `order` numbers the slots from 0."""
    _vllm()
    offsets = ids.new_empty(experts + 1, dtype=torch.int64)
    where, *spare = (torch.empty_like(ids) for _ in range(4))
    room = ids.new_empty(torch.ops._moe_C.moe_permute_sort_workspace_size(ids.numel(), experts), dtype=torch.int8)
    torch.ops._moe_C.moe_prepare_scatter(ids, order, None, experts, experts, offsets, where, room, *spare)
    return offsets, where


def _sum(rows: Tensor, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    torch.ops._moe_C.moe_sum(rows.view(len(x), -1, x.shape[1]), out, None, None)
    return out


def _triton_path(layer: Layer, config: dict[str, int], fp8: bool) -> Forward:
    moe, k = _vllm(), layer.top_k
    experts, hidden, inter = layer.down.shape
    first, second = layer.fp8 if fp8 else ((layer.gate_up, None), (layer.down, None))
    flags = (config, tl.bfloat16, fp8, False, False, False, False, [128, 128] if fp8 else None)

    def forward(x: Tensor) -> Tensor:
        weights, ids = route(layer, x)
        plan = moe._prepare_expert_assignment(ids, config, len(x), k, experts, None, ignore_invalid_experts=True)
        up, out = x.new_empty(len(x), k, 2 * inter), x.new_empty(len(x), k, hidden)
        a, scale = prepare_rows(x, False, True) if fp8 else (x, None)
        moe.invoke_fused_moe_triton_kernel(a, first[0], up, scale, first[1], weights, *plan, False, k, *flags)
        a, scale = prepare_rows(up.view(-1, 2 * inter), True, fp8)
        moe.invoke_fused_moe_triton_kernel(a, second[0], out, scale, second[1], weights, *plan, True, 1, *flags)
        return _sum(out, x)

    return forward


def _tuned(layer: Layer, tokens: int, fp8: bool) -> Forward:
    """vLLM's Triton path with the fastest of its default, its shipped H100/H200 tables and a few more tiles."""
    experts, hidden, inter = layer.down.shape
    dtype, block = ("fp8_w8a8", [128, 128]) if fp8 else (None, None)
    configs = [_vllm().get_default_config(tokens, experts, inter, hidden, layer.top_k, dtype, block)]
    for file in (SOURCES / "configs").glob(f"E={experts},N={inter},*"):
        if ("block_shape=[128,128]" in file.name) if fp8 else ("dtype" not in file.name):
            table = {int(m): c for m, c in json.loads(file.read_text()).items() if m.isdigit()}
            configs.append(table[min(table, key=lambda m: abs(m - tokens))])
    rows = tokens * layer.top_k / experts
    if rows <= 16:
        tiles = [(16, 32, 256, 4, 4), (16, 64, 256, 4, 3), (16, 128, 128, 4, 4)]
    elif fp8:
        tiles = [(64, 128, 128, 4, 4), (128, 128, 128, 8, 4)]
    else:
        tiles = [(64, 128, 64, 4, 4), (128, 256, 64, 8, 4), (128, 128, 64, 8, 4)]
    keys = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
    configs += [dict(zip(keys, tile, strict=True), GROUP_SIZE_M=16 if rows > 512 else 1) for tile in tiles]
    distinct = [config for index, config in enumerate(configs) if config not in configs[:index]]
    return fastest((_triton_path(layer, config, fp8) for config in distinct), layer.inputs(tokens))


def triton_bf16(layer: Layer, tokens: int) -> Forward:
    return _tuned(layer, tokens, fp8=False)


def triton_fp8(layer: Layer, tokens: int) -> Forward:
    return _tuned(layer, tokens, fp8=True)


def marlin_int4(layer: Layer, tokens: int) -> Forward:
    """vLLM's Marlin path, groups of 128, on random packed bits: its time is real, its output is not checked."""
    k = layer.top_k
    experts, hidden, inter = layer.down.shape
    block = next((b for b in (8, 16, 32, 48) if tokens * k / experts / b < 0.9), 64)
    locks = layer.down.new_zeros(4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)

    def packed(n: int, depth: int) -> tuple[Tensor, Tensor]:
        bits = torch.randint(
            -(2**31), 2**31, (experts, depth // 16, n * 2), dtype=torch.int32, device=layer.down.device
        )
        return bits, layer.router.new_empty(experts, depth // 128, n).uniform_(0.002, 0.006)

    def gemm(
        a: Tensor, weight: tuple[Tensor, Tensor], routing: tuple[Tensor, ...], fan_out: int, scale_rows: bool
    ) -> Tensor:
        n = weight[1].shape[2]
        return torch.ops._moe_C.moe_wna16_marlin_gemm(
            a, a.new_empty(tokens * k, n), weight[0], None, weight[1], None, None, None, locks, *routing,
            block, fan_out, scale_rows, MARLIN_UINT4B8, len(a), n, a.shape[1], False, True, False, -1, -1, -1,
        )  # fmt: skip

    first, second = packed(2 * inter, hidden), packed(hidden, inter)

    def forward(x: Tensor) -> Tensor:
        weights, ids = route(layer, x)
        routing = (*align(ids, block, experts), weights)
        act, _ = prepare_rows(gemm(x, first, routing, k, False), True, False)
        return _sum(gemm(act, second, routing, 1, True), x)

    return forward
