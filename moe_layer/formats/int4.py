"""4-bit integers: weight = (q - zero) * scale, with q in 0..15, and a zero of 8 unless zero points are stored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_layer.formats.base import Projection, least_error, scales_of
from moe_layer.formats.nibbles import NibbleFormat, join, split

GROUP_SIZES = (32, 64, 128)
MIDDLE = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Int4(NibbleFormat):
    """4-bit integers with a 16-bit scale for each group of a row.

    Attributes:
        group_size: 32, 64 or 128.
        zero_points: Each group also has a zero point, so that its range need not be symmetric.
    """

    group_size: int = 128
    zero_points: bool = False

    name = "int4"
    scale_dtypes = (torch.bfloat16, torch.float16)
    places = tuple(tuple(range(4 * pair, 4 * pair + 4)) for pair in range(4))

    def __post_init__(self) -> None:
        if type(self.group_size) is not int or self.group_size not in GROUP_SIZES:
            raise self._reject("group_size", "32, 64 or 128")
        self._check_bools("zero_points")
        self._seal()

    @property
    def planes(self) -> dict[str, tuple[torch.dtype, ...]]:
        return {"scales": self.scale_dtypes} | ({"zeros": (torch.uint8,)} if self.zero_points else {})

    def quantize(self, weight: Tensor, halves: int, scale_dtype: torch.dtype) -> Projection:
        groups = self._groups(weight.float())
        low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)

        def stored(scale: Tensor) -> Tensor:
            return scale.to(scale_dtype).float()

        def steps(values: Tensor, scale: Tensor) -> Tensor:
            return (values / scale.where(scale != 0, 1)).round_()

        if self.zero_points:
            scale = stored((high - low) / 15)
            zero = steps(-low, scale).clamp_(0, 15)
            codes, zeros = steps(groups, scale).add_(zero), zero.squeeze(-1).to(torch.uint8)
        else:
            # The two usual scales; and a signed one, which puts the largest value on -8, the level with no mirror.
            extreme = torch.where(high > -low, high, low)
            choices = [stored(scale) for scale in (extreme / -8, extreme.abs() / 7.5, extreme.abs() / 7)]
            scale = least_error(groups, choices, lambda scale: steps(groups, scale).clamp_(-8, 7))
            codes, zeros = steps(groups, scale).add_(MIDDLE), None
        data = join(codes.clamp_(0, 15).flatten(-2).to(torch.uint8))
        return Projection(data, scale.squeeze(-1).to(scale_dtype), zeros, format=self, halves=halves)

    def factors(self, plain: Projection) -> tuple[Tensor, Tensor]:
        zeros = MIDDLE if plain.zeros is None else plain.zeros[..., None].float()
        return self._groups(split(plain.weight).float()).sub_(zeros), scales_of(plain)[..., None].float()
