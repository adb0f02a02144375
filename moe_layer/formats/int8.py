"""8-bit integers: weight = q * scale, with q in -128..127.

In memory, each run of 16 values is four 32-bit words. Word c holds values 2c and 2c + 1 in its bytes 0 and 2, and
values 8 + 2c and 9 + 2c in its bytes 1 and 3: the pairs that one thread feeds to the tensor cores. Scales by group are
transposed in memory, to [groups, rows].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_layer.formats.base import Format, Projection, Shape, least_error, scales_of
from moe_layer.formats.int4 import GROUP_SIZES


@dataclass(frozen=True, kw_only=True, eq=False)
class Int8(Format):
    """8-bit integers with no zero point. Activations stay 16-bit.

    Attributes:
        group_size: 32, 64 or 128 values of a row share a 16-bit scale. With None, a whole row has one fp32 scale.
    """

    group_size: int | None = None

    name = "int8"
    bits = 8
    expands = True
    data_dtype = torch.int8

    def __post_init__(self) -> None:
        if self.group_size is not None and (type(self.group_size) is not int or self.group_size not in GROUP_SIZES):
            raise self._reject("group_size", "None, 32, 64 or 128")
        self._seal()

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        return (torch.bfloat16, torch.float16) if self.group_size else (torch.float32,)

    @property
    def depth_multiple(self) -> int:
        return self.group_size or 16

    @property
    def scales_sums(self) -> bool:
        return self.group_size is None

    def scale_shape(self, rows: int, depth: int, halves: int, plain: bool = False) -> Shape:
        if self.group_size is None:
            return (rows,)
        return (rows, depth // self.group_size) if plain else (depth // self.group_size, rows)

    def _groups(self, weight: Tensor) -> Tensor:
        return weight.unflatten(-1, (-1, self.group_size)) if self.group_size else weight

    def quantize(self, weight: Tensor, halves: int, scale_dtype: torch.dtype) -> Projection:
        groups = self._groups(weight.float())

        def steps(scale: Tensor) -> Tensor:
            return (groups / scale.where(scale != 0, 1)).round_().clamp_(-128, 127)

        largest = groups.abs().amax(-1, keepdim=True)
        scale = least_error(groups, [(largest / top).to(scale_dtype).float() for top in (127, 127.5)], steps)
        data = steps(scale).to(torch.int8).reshape(weight.shape)
        return Projection(data, scale.squeeze(-1).to(scale_dtype), format=self, halves=halves)

    def dequantize(self, plain: Projection) -> Tensor:
        return self._groups(plain.weight.float()).mul_(scales_of(plain)[..., None].float()).reshape(plain.weight.shape)

    def to_memory(self, plain: Projection) -> Projection:
        return self._turned(plain, (2, 8))

    def to_plain(self, packed: Projection) -> Projection:
        return self._turned(packed, (8, 2))

    def _turned(self, packed: Projection, run: tuple[int, int]) -> Projection:
        data, scales = packed.weight.unflatten(-1, (-1, *run)).mT.flatten(-3), scales_of(packed)
        return packed._replace(weight=data, scales=scales.mT if self.group_size else scales)
