"""A model of the tile kernel's time, in SM cycles, by which the planner compares its variants.

The constants are fitted to an H100's times. Only the order that they give matters.
"""

import math

from moe_layer.kernels.device import Device
from moe_layer.kernels.gemms import BLOCK_ROWS, SLAB_DEPTH, Gemm
from moe_layer.kernels.memory import ceil_div
from moe_layer.kernels.variants import Variant

# Bytes in a cycle: what one SM can take in, and its share when all read from L2 or HBM.
_SM_BYTES = 91.0
_L2_BYTES = 39.0
_HBM_BYTES = 13.7
_EXPAND_CYCLES = 145.0  # for a slab of a block of weights
_ALONE_TIME = 1.3  # of a consumer that expands them with no other to fill the tensor cores
_FP8_TIME = 0.85  # of a 16-bit product's
_STEP_CYCLES = 210.0
_EPILOGUE_CYCLES = 490.0
_EPILOGUE_TOKEN_CYCLES = 22.0
_CLUSTER_DELAY = 0.01  # of the whole time, since each block waits for the other's stages
_REREAD = 0.12  # the part of the weights that HBM must give again, if an expert has several tiles
_TAIL = 0.35  # the part of the last tile during which HBM is idle
_SPREAD = (-1.47, -0.79, -0.37, 0.0, 0.37, 0.79, 1.47)  # equally likely row counts, in standard deviations


def _overlapped(*times: float) -> float:
    """Things that run at once hide each other, but not fully."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _tile(gemm: Gemm, variant: Variant, width: float) -> tuple[float, float]:
    """A tile's cycles on an SM, and the bytes that it reads from L2."""
    packing, slabs = gemm.packing, ceil_div(gemm.depth, SLAB_DEPTH)
    # An MMA takes as long as its arithmetic, or as reading its operands from shared memory.
    multiply = 4 * max(width / 2, 16 + width / 4) * (_FP8_TIME if packing.fp8_tokens else 1)
    if packing.expands:
        multiply = _overlapped(multiply, _EXPAND_CYCLES) * (1 if variant.consumers > 1 else _ALONE_TIME)
    weights, tokens = SLAB_DEPTH * variant.weight_rows * packing.bits / 8, SLAB_DEPTH * width * packing.token_item
    slab = _overlapped(variant.weight_rows // BLOCK_ROWS * multiply, (weights + tokens) / _SM_BYTES)
    cycles = slabs * (slab + _STEP_CYCLES / variant.slabs) + _EPILOGUE_CYCLES + _EPILOGUE_TOKEN_CYCLES * width
    return cycles, slabs * (weights / variant.cluster + tokens)


def gemm_cycles(gemm: Gemm, rows: int, variant: Variant, tile_rows: int, device: Device) -> float:
    """For `rows` that fall on the experts at random."""
    op, all_experts, columns, depth, packing = gemm
    experts = min(all_experts, rows)
    mean, weight_rows = rows / experts, columns * (1 + op.gated)
    deviation = math.sqrt(mean * (1 - 1 / experts))
    tiles = cycles = longest = read = passes = 0.0
    for deviations in _SPREAD:
        count = max(1.0, mean + deviations * deviation)
        row_tiles = math.ceil(count / (tile_rows * variant.cluster))
        width = math.ceil(count / (variant.token_step * variant.cluster)) * variant.token_step / row_tiles
        share = experts / len(_SPREAD) * row_tiles * variant.cluster * ceil_div(weight_rows, variant.weight_rows)
        tile_cycles, tile_bytes = _tile(gemm, variant, width)
        tiles, cycles, read = tiles + share, cycles + share * tile_cycles, read + share * tile_bytes
        longest, passes = max(longest, tile_cycles), passes + (1 + _REREAD * (row_tiles > 1)) / len(_SPREAD)
    # A few waves keep in step, so that the last counts in full. Many drift apart, and end half a tile apart.
    waves = tiles / device.sms
    on_sms = (math.ceil(waves - 1e-6) - 1 if waves < 4 else waves - 0.5) * cycles / tiles + longest
    in_hbm = (passes * experts * weight_rows * depth * packing.bits / 8 + 2 * rows * columns) / _HBM_BYTES / device.sms
    total = _overlapped(on_sms, read / _L2_BYTES / device.sms, in_hbm + _TAIL * longest)
    return total * (1 + _CLUSTER_DELAY * (variant.cluster - 1))
