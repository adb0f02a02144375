"""A quantised matrix apart from any file's layout, and the format of ours that holds its values exactly."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.errors import UnsupportedError
from moe_layer.formats import Format, Fp8Block, Int4, Int8, Mxfp4, Nvfp4, Projection, e2m1
from moe_layer.formats.fp8_block import BLOCK
from moe_layer.formats.int4 import GROUP_SIZES, MIDDLE
from moe_layer.formats.nibbles import join


class Coding(NamedTuple):
    """How a matrix is quantised."""

    kind: str  # "int", "fp8", "e5m2", "mxfp4" or "nvfp4"
    bits: int
    block: tuple[int, int]  # the rows and inputs that share a scale; 0 stands for all
    zero_points: bool = False
    obstacle: str = ""  # what it has that none of our formats does

    def __str__(self) -> str:
        rows, depth = self.block
        name = f"int{self.bits}" if self.kind == "int" else self.kind
        shared = {(0, 0): "by matrix", (1, 0): "by row", (1, depth or -1): f"in groups of {depth}"}
        extras = " and ".join(filter(None, ("zero points" * self.zero_points, self.obstacle)))
        scales = shared.get(self.block, f"in blocks of {rows or 'all'} x {depth or 'all'}")
        return f"{name} {scales}" + (f" with {extras}" if extras else "")


class Codes(NamedTuple):
    """The tensors of one quantised matrix. All but the data have a row for each of its rows."""

    data: Tensor  # int8 around 0, 8-bit floats, or two e2m1 values a byte
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # as the scales, in the data's units
    divisors: Tensor | None  # [rows, 1]

    def expand(self, groups: Tensor) -> Tensor:
        """In fp32. `groups` gives each input's column of scales."""
        values = e2m1.decode(self.data) if self.data.dtype == torch.uint8 else self.data.float()
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        scales = self.scales.float() if self.divisors is None else self.scales.float() / self.divisors
        return values.mul_(scales[:, groups])


def holding_format(codings: Collection[Coding | None], depths: Sequence[int]) -> Format:
    """The one format for all matrices of a layer. Raises with the cause if there is none."""
    known = [coding for coding in codings if coding]
    listed = " and ".join(sorted(map(str, known)))
    if None in codings:
        raise UnsupportedError("only some of a layer's expert matrices are quantised")
    if len({coding.kind for coding in known}) > 1:
        raise UnsupportedError(f"one layer has {listed}")
    format = None if any(coding.obstacle for coding in known) else _format(known, depths)
    if format is None:
        raise UnsupportedError(f"none of our formats holds {listed}")
    format.check_widths(*depths)
    return format


def _format(codings: list[Coding], depths: Sequence[int]) -> Format | None:
    rows, depth = (math.gcd(*sizes) for sizes in zip(*(coding.block for coding in codings), strict=True))
    group = max((size for size in GROUP_SIZES if math.gcd(depth, *depths) % size == 0), default=None)
    widths, shifted = {coding.bits for coding in codings}, {coding.bits for coding in codings if coding.zero_points}
    match codings[0].kind:
        case "int" if widths == {4} and group:
            return Int4(group_size=group, zero_points=bool(shifted))
        case "int" if 8 in widths - shifted and widths <= {4, 8} and (group or not depth):
            return Int8(group_size=group if depth else None)
        case "fp8" if rows % BLOCK == depth % BLOCK == 0:
            return Fp8Block()
        case "fp8" if not depth:
            return Fp8Block(per_row=True)
        case "mxfp4" if depth % Mxfp4.group_size == 0:
            return Mxfp4()
        case "nvfp4" if depth % Nvfp4.group_size == 0:
            return Nvfp4()
    return None


def held_in(format: Format, codes: Codes, groups: Tensor, halves: int) -> Projection:
    """The same values in the plain layout of their holding format. `groups` is as for `Codes.expand`."""
    data, scales, zeros, divisors = codes
    plain = Projection(data, format=format, halves=halves)
    match format:
        case Fp8Block(per_row=True) | Int8(group_size=None):
            plain = plain._replace(scales=scales.float()[:, 0])
        case Fp8Block():
            first_rows = scales.float().unflatten(0, (halves, -1))[:, ::BLOCK].flatten(0, 1)
            plain = plain._replace(scales=first_rows[:, groups[::BLOCK]])
        case Int8(group_size=size):
            plain = plain._replace(scales=scales[:, groups[::size]])
        case Int4(group_size=size):
            zeros = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
            zeros = (zeros[:, groups[::size]] + MIDDLE).view(torch.uint8) if format.zero_points else None
            nibbles = (data + MIDDLE).view(torch.uint8)
            return plain._replace(weight=join(nibbles), scales=scales[:, groups[::size]], zeros=zeros)
        case Mxfp4(group_size=size) | Nvfp4(group_size=size):
            divisors = None if divisors is None else divisors.view(halves, -1)[:, 0]
            return plain._replace(scales=scales.view(torch.uint8)[:, groups[::size]], global_scales=divisors)
    return plain if zeros is None else plain._replace(weight=data - zeros[:, groups])
