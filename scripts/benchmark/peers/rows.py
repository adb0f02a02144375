"""The element-wise steps around the peers' GEMMs."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rows_kernel(src, dst, scales, N: tl.constexpr, GATED: tl.constexpr, FP8: tl.constexpr, R: tl.constexpr, total):  # type: ignore[no-untyped-def]
    group = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)
    live = (group < total)[:, None]
    column = (group % (N // 128) * 128)[:, None] + tl.arange(0, 128)[None, :]
    row = (group // (N // 128))[:, None]
    if GATED:
        gate = tl.load(src + row * 2 * N + column, live).to(tl.float32)
        value = gate * tl.sigmoid(gate) * tl.load(src + row * 2 * N + N + column, live).to(tl.float32)
    else:
        value = tl.load(src + row * N + column, live).to(tl.float32)
    if FP8:
        scale = tl.maximum(tl.max(tl.abs(value), 1), 1e-10) / 448
        tl.store(scales + group, scale, group < total)
        value = value / scale[:, None]
    tl.store(dst + row * N + column, value.to(dst.dtype.element_ty), live)


def prepare_rows(x: Tensor, gated: bool, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """SwiGLU and 1 x 128 FP8 quantisation in one pass; vLLM's own are in a library too big to pack."""
    rows, n = x.shape[0], x.shape[1] // (2 if gated else 1)
    out = x.new_empty(rows, n, dtype=torch.float8_e4m3fn if fp8 else x.dtype)
    scales = x.new_empty(rows, n // 128, dtype=torch.float32) if fp8 else None
    total = rows * n // 128
    _rows_kernel[(triton.cdiv(total, 16),)](x, out, scales, n, gated, fp8, 16, total)
    return out, scales


@triton.jit
def _combine_kernel(rows, weights, where, out, H: tl.constexpr, K: tl.constexpr, SORTED: tl.constexpr):  # type: ignore[no-untyped-def]
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros([1024], tl.float32)
    for k in tl.static_range(K):
        slot = token * K + k
        row = slot
        if SORTED:
            row = tl.load(where + slot).to(tl.int64)
        total += tl.load(weights + slot) * tl.load(rows + row * H + column, column < H).to(tl.float32)
    tl.store(out + token * H + column, total.to(out.dtype.element_ty), column < H)


def combine(rows: Tensor, weights: Tensor, where: Tensor | None = None) -> Tensor:
    """Each token's weighted sum of its rows. They lie in the slots' order, unless `where` gives each slot's row."""
    (tokens, k), hidden = weights.shape, rows.shape[1]
    out = rows.new_empty(tokens, hidden)
    _combine_kernel[(tokens, triton.cdiv(hidden, 1024))](rows, weights, where, out, hidden, k, where is not None)
    return out


@triton.jit
def _limits_kernel(rows, padded, limits, tiles, slots, M: tl.constexpr):  # type: ignore[no-untyped-def]
    tile = tl.program_id(0)
    live = tl.load(rows + tile * M + tl.arange(0, M)) < slots
    tl.store(limits + tile, tile * M + tl.sum(live.to(tl.int32)))
    if tile == 0:
        tl.store(tiles, tl.load(padded) // M)


def tile_limits(rows: Tensor, padded: Tensor, slots: int, block: int) -> tuple[Tensor, Tensor]:
    """From vLLM's sort: the row at which each tile's padding starts, and the count of tiles in use."""
    limits, tiles = rows.new_empty(len(rows) // block), torch.empty_like(padded)
    _limits_kernel[(len(limits),)](rows, padded, limits, tiles, slots, block)
    return limits, tiles
