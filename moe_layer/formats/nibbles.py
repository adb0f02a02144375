"""What the 4-bit formats share: two values a byte, a scale for each group of a row, and the kernels' order.

Plain data has the low nibble first. In memory, each run of 32 values is four little-endian 32-bit words. Word c holds,
for p in 0..3, value 8p + 2c in its low half and value 8p + 2c + 1 in its high half: the pairs that one thread feeds
to the tensor cores. A format chooses where in a half the bits of pair p lie. Scales and zero points are transposed
in memory, to [groups, rows].
"""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moe_layer.formats.base import Format, Projection, Shape, scales_of

# For each pair p, the place in a half of each bit of its value, lowest bit first.
Places = tuple[tuple[int, ...], ...]


def join(codes: Tensor) -> Tensor:
    """uint8 values below 16 to bytes, low nibble first."""
    return torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16)


def split(data: Tensor) -> Tensor:
    """Integers of any width to their nibbles as uint8, lowest first."""
    data = data.contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


@functools.cache
def _tables(places: Places, device: torch.device) -> tuple[Tensor, Tensor]:
    """[p, plain byte] -> its bits in a word; and [half] -> its four values, each in a byte."""
    byte, half = torch.arange(2**8, device="cpu"), torch.arange(2**16, device="cpu")
    scatter, gather = byte.new_zeros(4, 2**8), torch.zeros_like(half)
    for pair, bits in enumerate(places):
        for bit, place in enumerate(bits):
            scatter[pair] |= (byte >> bit & 1) << place | (byte >> bit + 4 & 1) << place + 16
            gather |= (half >> place & 1) << 8 * pair + bit
    return scatter.int().to(device), gather.int().to(device)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.int().flatten()).view(index.shape)


class NibbleFormat(Format):
    data_dtype = torch.uint8
    bits = 4
    expands = True
    if TYPE_CHECKING:

        @property
        def group_size(self) -> int: ...
        @property
        def places(self) -> Places: ...

    @property
    def depth_multiple(self) -> int:
        return self.group_size

    def scale_shape(self, rows: int, depth: int, halves: int, plain: bool = False) -> Shape:
        return (rows, depth // self.group_size) if plain else (depth // self.group_size, rows)

    def _groups(self, weight: Tensor) -> Tensor:
        return weight.unflatten(-1, (-1, self.group_size))

    def factors(self, plain: Projection) -> tuple[Tensor, Tensor]:
        """In fp32, the values of the codes [..., rows, groups, group_size] and their scales [..., rows, groups, 1]."""
        raise NotImplementedError

    def over_global_scales(self, scales: Tensor, plain: Projection) -> Tensor:
        """Scales [..., rows, n, 1] divided by their matrix's own, if the format has one."""
        return scales

    def dequantize(self, plain: Projection) -> Tensor:
        codes, scales = self.factors(plain)
        return codes.mul_(self.over_global_scales(scales, plain)).flatten(-2)

    def to_memory(self, plain: Projection) -> Projection:
        scatter, _ = _tables(self.places, plain.weight.device)
        pairs = plain.weight.unflatten(-1, (-1, 4, 4)).unbind(-2)
        words = functools.reduce(Tensor.bitwise_or_, map(_look_up, scatter, pairs))
        return self._turned(plain, words.flatten(-2).view(torch.uint8))

    def to_plain(self, packed: Projection) -> Projection:
        _, gather = _tables(self.places, packed.weight.device)
        words = packed.weight.contiguous().view(torch.int32)
        pairs = _look_up(gather, words & 0xFFFF) | _look_up(gather, words >> 16 & 0xFFFF) << 4
        return self._turned(packed, pairs.view(torch.uint8).unflatten(-1, (-1, 4, 4)).mT.flatten(-3))

    def _turned(self, packed: Projection, data: Tensor) -> Projection:
        zeros = None if packed.zeros is None else packed.zeros.mT
        return packed._replace(weight=data, scales=scales_of(packed).mT, zeros=zeros)
