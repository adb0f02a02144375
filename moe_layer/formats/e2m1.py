"""The 4-bit float that MXFP4 and NVFP4 share: a sign, and one of eight magnitudes."""

import torch
from torch import Tensor

from moe_layer.formats.nibbles import join, split

LARGEST = 6.0
# A shift or two then brings a value's sign and magnitude to bits 15 and 8..6, their places in a bf16.
PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, LARGEST)
_EXPONENT_BITS = 0x7F800000  # of an fp32


def binade(values: Tensor) -> Tensor:
    """The power of two at or below each fp32 magnitude."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def nearest(magnitudes: Tensor) -> Tensor:
    """Rounds in place, ties to even: adding 2^22 times the binade leaves an fp32 one bit below it."""
    unit = binade(magnitudes.clamp_(max=LARGEST)).clamp_(min=1)
    return magnitudes.add_(unit, alpha=2**22).sub_(unit, alpha=2**22)


def encode(magnitudes: Tensor, weight: Tensor) -> Tensor:
    """Plain data, from groups of magnitudes in units of their scales, which are used up, and the weight's signs."""
    doubled = nearest(magnitudes).mul_(2).to(torch.uint8).flatten(-2)
    codes = torch.minimum(doubled, torch.minimum(doubled // 2 + 2, doubled // 4 + 4))  # the place in _MAGNITUDES
    return join(codes.add_(weight.signbit().view(torch.uint8), alpha=8))


def decode(data: Tensor) -> Tensor:
    table = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=torch.float32, device="cpu")
    codes = split(data)
    return table.to(codes.device).index_select(0, codes.int().flatten()).view(codes.shape)
