"""MXFP4, as gpt-oss is published: weight = e2m1 value * 2 ** (scale - 127), with one scale byte for 32 values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_layer.formats import e2m1
from moe_layer.formats.base import Projection, least_error, scales_of
from moe_layer.formats.nibbles import NibbleFormat

_MANTISSA_WIDTH = 23  # of an fp32
_NAN = 255


@dataclass(frozen=True, kw_only=True, eq=False)
class Mxfp4(NibbleFormat):
    """4-bit floats with a power-of-two scale for each 32 values of a row."""

    name = "mxfp4"
    group_size = 32
    scale_dtypes = (torch.uint8,)
    places = e2m1.PLACES

    def quantize(self, weight: Tensor, halves: int, scale_dtype: torch.dtype) -> Projection:
        groups = self._groups(weight.abs().float())
        # The standard's scale clips values between 6 and 8 units. Twice that scale clips none, but is coarser.
        standard = (e2m1.binade(groups.amax(-1, keepdim=True)) / 4).clamp_(min=2.0**-126)
        scale = least_error(groups, [standard, 2 * standard], lambda scale: e2m1.nearest(groups / scale))
        scales = (scale.squeeze(-1).view(torch.int32) >> _MANTISSA_WIDTH).to(torch.uint8)
        return Projection(e2m1.encode(groups / scale, weight), scales, format=self, halves=halves)

    def factors(self, plain: Projection) -> tuple[Tensor, Tensor]:
        return self._groups(e2m1.decode(plain.weight)), scales_of(plain)[..., None].view(torch.float8_e8m0fnu).float()

    def _finite(self, packed: Projection) -> Tensor:
        return scales_of(packed) != _NAN
