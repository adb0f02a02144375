"""MXFP4, as gpt-oss is published: weight = e2m1 value * 2 ** (scale - 127), with one scale byte for 32 values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_layer.formats.base import Projection, scales_of
from moe_layer.formats.nibbles import NibbleFormat, join, least_error, split

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BITS, _MANTISSA_WIDTH = 0x7F800000, 23  # of an fp32
_NAN = 255


def _binade(values: Tensor) -> Tensor:
    """The power of two at or below each fp32 magnitude."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _nearest(magnitudes: Tensor) -> Tensor:
    """Rounds to e2m1 in place, ties to even: adding 2^22 times the binade leaves an fp32 one bit below it."""
    binade = _binade(magnitudes.clamp_(max=_MAGNITUDES[-1])).clamp_(min=1)
    return magnitudes.add_(binade, alpha=2**22).sub_(binade, alpha=2**22)


@dataclass(frozen=True, kw_only=True, eq=False)
class Mxfp4(NibbleFormat):
    """4-bit floats with a power-of-two scale for each 32 values of a row. Activations stay 16-bit."""

    name = "mxfp4"
    group_size = 32
    scale_dtypes = (torch.uint8,)
    # A shift or two then brings a value's sign and magnitude to bits 15 and 8..6, their places in a bf16.
    places = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))

    def quantize(self, weight: Tensor, halves: int, scale_dtype: torch.dtype) -> Projection:
        groups = self._groups(weight.abs().float())
        # The standard's scale clips values between 6 and 8 units. Twice that scale clips none, but is coarser.
        standard = (_binade(groups.amax(-1, keepdim=True)) / 4).clamp_(min=2.0**-126)
        scale = least_error(groups, [standard, 2 * standard], lambda scale: _nearest(groups / scale))
        doubled = _nearest(groups / scale).mul_(2).to(torch.uint8).flatten(-2)
        codes = torch.minimum(doubled, torch.minimum(doubled // 2 + 2, doubled // 4 + 4))  # the place in _MAGNITUDES
        scales = (scale.squeeze(-1).view(torch.int32) >> _MANTISSA_WIDTH).to(torch.uint8)
        return Projection(
            join(codes.add_(weight.signbit().view(torch.uint8), alpha=8)), scales, format=self, halves=halves
        )

    def dequantize(self, plain: Projection) -> Tensor:
        table = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=torch.float32, device="cpu")
        codes = self._groups(split(plain.weight))
        values = table.to(codes.device).index_select(0, codes.int().flatten()).view(codes.shape)
        return values.mul_(scales_of(plain)[..., None].view(torch.float8_e8m0fnu).float()).flatten(-2)

    def _finite(self, scales: Tensor) -> Tensor:
        return scales != _NAN
