"""NVFP4: weight = e2m1 value * e4m3 scale / global scale, with one scale for 16 values.

An expert's gate, up and down each have a global scale. It divides, as in compressed-tensors' files, so that those are
written and read without rounding. Scales are held as bytes. In memory the two of a run of 32 values stay together,
as [depth / 32, rows * 2].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_layer.formats import e2m1
from moe_layer.formats.base import Projection, Shape, least_error, scales_of
from moe_layer.formats.nibbles import NibbleFormat

_LARGEST_SCALE = 448.0
_LEAST_AMAX = 1e-30


@dataclass(frozen=True, kw_only=True, eq=False)
class Nvfp4(NibbleFormat):
    """4-bit floats with an 8-bit scale for each 16 values of a row."""

    name = "nvfp4"
    group_size = 16
    depth_multiple = 32
    scale_dtypes = (torch.uint8,)
    places = e2m1.PLACES

    @property
    def planes(self) -> dict[str, tuple[torch.dtype, ...]]:
        return {"scales": self.scale_dtypes, "global_scales": (torch.float32,)}

    @property
    def scales_sums(self) -> bool:
        return True

    def scale_shape(self, rows: int, depth: int, halves: int, plain: bool = False) -> Shape:
        return (rows, depth // 16) if plain else (depth // 32, 2 * rows)

    def quantize(self, weight: Tensor, halves: int, scale_dtype: torch.dtype) -> Projection:
        matrices = weight.abs().float().unflatten(-2, (halves, -1))
        amax = matrices.amax((-2, -1), keepdim=True).clamp_(min=_LEAST_AMAX)
        divisors = amax.new_full((), e2m1.LARGEST * _LARGEST_SCALE) / amax
        groups = self._groups(matrices.mul_(divisors).flatten(-3, -2))

        def steps(scale: Tensor) -> Tensor:
            return groups / scale.where(scale != 0, 1)

        # The usual scale puts a group's largest value on 6. On 4, the values just below it are rounded more finely.
        largest = groups.amax(-1, keepdim=True)
        choices = [(largest / top).clamp_(max=_LARGEST_SCALE).to(torch.float8_e4m3fn).float() for top in (6, 4)]
        scale = least_error(groups, choices, lambda scale: e2m1.nearest(steps(scale)))
        scales, data = scale.squeeze(-1).to(torch.float8_e4m3fn).view(torch.uint8), e2m1.encode(steps(scale), weight)
        return Projection(data, scales, global_scales=divisors.flatten(-3), format=self, halves=halves)

    def factors(self, plain: Projection) -> tuple[Tensor, Tensor]:
        return self._groups(e2m1.decode(plain.weight)), scales_of(plain)[..., None].view(torch.float8_e4m3fn).float()

    def over_global_scales(self, scales: Tensor, plain: Projection) -> Tensor:
        assert plain.global_scales is not None
        return (scales.unflatten(-3, (plain.halves, -1)) / plain.global_scales[..., None, None, None]).flatten(-4, -3)

    def _finite(self, packed: Projection) -> Tensor:
        assert packed.global_scales is not None
        return packed.global_scales > 0

    def _turned(self, packed: Projection, data: Tensor) -> Projection:
        scales = scales_of(packed).unflatten(-1, (-1, 2)).transpose(-3, -2).flatten(-2)
        return packed._replace(weight=data, scales=scales)
