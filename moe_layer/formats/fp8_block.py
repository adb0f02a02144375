"""e4m3 weights with an fp32 scale for each 128 x 128 block, as DeepSeek-V3 is published.

The gate and the up half each start a block of their own, so a width that is no multiple of 128 leaves a ragged block
at the end of both.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.formats.base import Format, Projection, Shape, scales_of

BLOCK = 128
_LARGEST = 448.0
_LEAST_AMAX = 1e-10


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def _padded(values: Tensor, axis: int) -> Tensor:
    """Splits one of the last two axes into [blocks, BLOCK]."""
    if missing := -values.shape[axis] % BLOCK:
        values = F.pad(values, (0, missing) if axis == -1 else (0, 0, 0, missing))
    return values.unflatten(axis, (-1, BLOCK))


def _scale_for(amax: Tensor) -> Tensor:
    # Given a plain number, torch's CUDA division multiplies by its reciprocal, which can be an ulp off.
    amax = amax.float().clamp(min=_LEAST_AMAX)
    return amax / amax.new_full((), _LARGEST)


def _e4m3(values: Tensor) -> Tensor:
    return values.clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)


def round_blocks(x: Tensor, blocks: Tensor) -> Tensor:
    """x rounded to e4m3, with a scale for each of `blocks`: its detached values as [..., blocks, size]."""
    scales = _scale_for(blocks.abs().amax(-1, keepdim=True))
    rounded = (_e4m3(blocks * scales.reciprocal()).float() * scales).flatten(-2)[..., : x.shape[-1]]
    return rounded + (x - x.detach()) if x.requires_grad else rounded  # the gradient passes straight through


@dataclass(frozen=True, kw_only=True, eq=False)
class Fp8Block(Format):
    """e4m3 with fp32 scales. Activations are rounded to e4m3 too, with a scale for each 128 channels of a token.

    Attributes:
        per_row: The weights have one scale for each row, instead of one for each 128 x 128 block.
    """

    per_row: bool = False

    name = "fp8_block"
    data_dtype = torch.float8_e4m3fn
    scale_dtypes = (torch.float32,)
    bits = 8
    fp8_tokens = True

    def __post_init__(self) -> None:
        self._check_bools("per_row")
        self._seal()

    @property
    def scales_sums(self) -> bool:
        return self.per_row

    def scale_shape(self, rows: int, depth: int, halves: int, plain: bool = False) -> Shape:
        return (rows,) if self.per_row else (halves * _blocks(rows // halves), _blocks(depth))

    def _spread(self, scales: Tensor, rows: int, halves: int) -> Tensor:
        """The scales as [..., rows, blocks or 1, 1], to meet a weight whose depth is split into blocks."""
        if self.per_row:
            return scales[..., None, None]
        each_row = scales.unflatten(-2, (halves, -1)).repeat_interleave(BLOCK, dim=-2)[..., : rows // halves, :]
        return each_row.flatten(-3, -2)[..., None]

    def quantize(self, weight: Tensor, halves: int, scale_dtype: torch.dtype) -> Projection:
        rows, depth = weight.shape[-2:]
        blocks = _padded(weight, -1)
        amax = blocks.abs().amax(-1)
        amax = amax.amax(-1) if self.per_row else _padded(amax.unflatten(-2, (halves, -1)), -2).amax(-2).flatten(-3, -2)
        scales = _scale_for(amax)
        data = _e4m3(blocks / self._spread(scales, rows, halves)).flatten(-2)[..., :depth]
        return Projection(data, scales, format=self, halves=halves)

    def dequantize(self, plain: Projection) -> Tensor:
        rows, depth = plain.weight.shape[-2:]
        scales = self._spread(scales_of(plain), rows, plain.halves)
        return _padded(plain.weight.float(), -1).mul_(scales).flatten(-2)[..., :depth]

    def round_input(self, x: Tensor) -> Tensor:
        return round_blocks(x, _padded(x.detach(), -1))

    def from_scales(self, data: Tensor, scales: Tensor, halves: int) -> Projection:
        """A published weight, whose scales may have any float dtype, or be one for a matrix or for each half."""
        *experts, rows, depth = data.shape
        shape = (*experts, *self.scale_shape(rows, depth, halves))
        scales = scales.float()
        if scales.shape != shape:
            scales = scales.reshape(-1, 1).expand(-1, math.prod(shape) // scales.numel()).reshape(shape).contiguous()
        return Projection(data, scales, format=self, halves=halves)
