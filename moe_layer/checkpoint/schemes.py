"""The ways in which files store a quantised matrix: which tensors stand for a dense weight, and how they decode."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.checkpoint.tensors import StoredTensor, Tensors
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.formats import Format, Fp8Block, Projection, fp8_block, int4
from moe_layer.formats.base import Shape

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_WORDS, _BYTES = (torch.int32,), (torch.uint8,)


class Expected(NamedTuple):
    dtypes: Sequence[torch.dtype]
    shapes: Sequence[Shape]  # any of these


@dataclass(frozen=True)
class Scheme:
    """In the methods, `key` is the name that the weight would have if it were dense."""

    format: Format

    def keys(self, key: str, stored: Collection[str]) -> list[str]:
        """Of the data, the scales and, if there are any, the zero points."""
        raise NotImplementedError

    def extras(self, key: str) -> list[str]:
        """Tensors that may lie beside those, and that we do not need."""
        return []

    def dense_shape(self, data: Shape) -> Shape:
        """Rows and depth, from the shape of one matrix's data."""
        return data[0], data[1] * self.format.values_per_byte

    def expected(self, rows: int, depth: int, halves: int) -> list[Expected]:
        raise NotImplementedError

    def decode(self, parts: list[Tensor], halves: int, where: StoredTensor) -> Projection:
        """The stored tensors of one matrix, in the format's plain layout."""
        return Projection(parts[0]).having(dict(zip(self.format.planes, parts[1:], strict=True)))

    def check_extras(self, tensors: Tensors, key: str, depth: int) -> None:
        pass

    def covers(self, tensors: Tensors, key: str) -> bool:
        """Whether this weight is quantised, or was until one of its tensors was lost."""
        if any(part != key and part in tensors.keys for part in self.keys(key, tensors.keys)):
            return True
        return key in tensors.keys and tensors[key].dtype == self.format.data_dtype


class Plain(Scheme):
    """Our own packed files."""

    def keys(self, key: str, stored: Collection[str]) -> list[str]:
        return [key, *(f"{key}_{plane}" for plane in self.format.planes)]

    def covers(self, tensors: Tensors, key: str) -> bool:
        return key.startswith("experts.")

    def expected(self, rows: int, depth: int, halves: int) -> list[Expected]:
        format = self.format
        shapes = {name: format.plane_shape(name, rows, depth, halves, plain=True) for name in format.planes}
        data = Expected((format.data_dtype,), [(rows, depth // format.values_per_byte)])
        return [data, *(Expected(dtypes, [shapes[name]]) for name, dtypes in format.planes.items())]


@dataclass(frozen=True)
class Fp8(Scheme):
    """`weight`, times `weight_scale_inv` or `weight_scale`. We ignore stored activation scales, and find our own."""

    format: Fp8Block
    scale_suffixes: tuple[str, ...]
    blocks_declared: bool

    def keys(self, key: str, stored: Collection[str]) -> list[str]:
        names = [key + suffix for suffix in self.scale_suffixes]
        return [key, next((name for name in names if name in stored), names[0])]

    def extras(self, key: str) -> list[str]:
        stem = key.removesuffix("weight") if key.endswith(".weight") else key + "_"
        return [stem + name for name in ("input_scale", "activation_scale")]

    def expected(self, rows: int, depth: int, halves: int) -> list[Expected]:
        shapes: list[Shape] = [(rows, 1), (rows,)]
        if not self.format.per_row:
            straddles = halves == 2 and rows // 2 % fp8_block.BLOCK
            if straddles and self.blocks_declared:
                raise UnsupportedError(f"a block of scales would span gate and up, which have {rows // 2} rows each")
            grid = self.format.scale_shape(rows, depth, halves)
            shapes = [] if straddles else [grid, tuple(size for size in grid if size > 1)]  # transformers squeezes it
            shapes += [] if self.blocks_declared else [(), (1,), (1, 1), (halves,), (halves, 1)]
        scales = Expected((*_FLOATS, torch.float8_e8m0fnu), list(dict.fromkeys(shapes)))
        return [Expected((torch.float8_e4m3fn,), [(rows, depth)]), scales]

    def decode(self, parts: list[Tensor], halves: int, where: StoredTensor) -> Projection:
        return self.format.from_scales(parts[0], parts[1], halves)


class Mxfp4Blocks(Scheme):
    """gpt-oss's `*_blocks` and `*_scales`."""

    def keys(self, key: str, stored: Collection[str]) -> list[str]:
        return [key + "_blocks", key + "_scales"]

    def expected(self, rows: int, depth: int, halves: int) -> list[Expected]:
        return [Expected(_BYTES, [(rows, depth // 32, 16)]), Expected(_BYTES, [(rows, depth // 32)])]

    def decode(self, parts: list[Tensor], halves: int, where: StoredTensor) -> Projection:
        return Projection(parts[0].flatten(-2), parts[1])


class CompressedMxfp4(Plain):
    """compressed-tensors' MXFP4, which is our plain layout under other names."""

    covers = Scheme.covers

    def keys(self, key: str, stored: Collection[str]) -> list[str]:
        return [key + "_packed", key + "_scale"]


class CompressedInt4(Scheme):
    """compressed-tensors' W4A16."""

    def keys(self, key: str, stored: Collection[str]) -> list[str]:
        return [key + suffix for suffix in ("_packed", "_scale", "_zero_point")[: 1 + len(self.format.planes)]]

    def extras(self, key: str) -> list[str]:
        return [key + "_shape", key + "_g_idx"]

    def check_extras(self, tensors: Tensors, key: str, depth: int) -> None:
        _check_group_order(tensors, key + "_g_idx", depth, self.format.depth_multiple)

    def dense_shape(self, data: Shape) -> Shape:
        return data[0], 8 * data[1]

    def expected(self, rows: int, depth: int, halves: int) -> list[Expected]:
        groups = depth // self.format.depth_multiple
        zeros = Expected(_WORDS, [(-(-rows // 8), groups)])
        return [Expected(_WORDS, [(rows, depth // 8)]), Expected(_FLOATS, [(rows, groups)]), zeros]

    def decode(self, parts: list[Tensor], halves: int, where: StoredTensor) -> Projection:
        return int4.from_compressed_tensors(*parts)


class Awq(Scheme):
    def keys(self, key: str, stored: Collection[str]) -> list[str]:
        return [key.removesuffix("weight") + name for name in ("qweight", "scales", "qzeros")]

    def dense_shape(self, data: Shape) -> Shape:
        return 8 * data[1], data[0]

    def expected(self, rows: int, depth: int, halves: int) -> list[Expected]:
        if rows % 8:
            raise UnsupportedError(f"its {rows} rows do not fill words of 8")
        groups = depth // self.format.depth_multiple
        data = Expected(_WORDS, [(depth, rows // 8)])
        return [data, Expected(_FLOATS, [(groups, rows)]), Expected(_WORDS, [(groups, rows // 8)])]

    def decode(self, parts: list[Tensor], halves: int, where: StoredTensor) -> Projection:
        return int4.from_awq(*parts)


@dataclass(frozen=True)
class Gptq(Awq):
    """AWQ's names and shapes, except that the data is packed along the depth."""

    version: int

    def extras(self, key: str) -> list[str]:
        return [key.removesuffix("weight") + "g_idx"]

    def check_extras(self, tensors: Tensors, key: str, depth: int) -> None:
        _check_group_order(tensors, self.extras(key)[0], depth, self.format.depth_multiple)

    def dense_shape(self, data: Shape) -> Shape:
        return data[1], 8 * data[0]

    def expected(self, rows: int, depth: int, halves: int) -> list[Expected]:
        return [Expected(_WORDS, [(depth // 8, rows)]), *super().expected(rows, depth, halves)[1:]]

    def decode(self, parts: list[Tensor], halves: int, where: StoredTensor) -> Projection:
        plain = int4.from_gptq(parts[0], parts[1], parts[2], self.version)
        if "zeros" in self.format.planes:
            return plain
        if plain.zeros is not None and (plain.zeros != int4.MIDDLE).any():
            raise CheckpointError(
                f"{where}: the config says sym and GPTQ version {self.version}, but its zero points are not 8."
            )
        return plain._replace(zeros=None)


def _check_group_order(tensors: Tensors, key: str, depth: int, group_size: int) -> None:
    if key in tensors.keys:
        order = tensors[key]
        in_order = torch.arange(depth, dtype=torch.int32, device="cpu") // group_size
        if order.shape != (depth,) or order.dtype != torch.int32 or not torch.equal(order.read(), in_order):
            raise UnsupportedError(f"{key} does not group neighbouring channels; act-order (desc_act) is not supported")


class QuantizedWeight:
    """The checked tensors of one stored weight, whose dense `shape` is [rows, depth] or [experts, rows, depth]."""

    def __init__(self, tensors: Tensors, scheme: Scheme, key: str, shape: Shape, halves: int = 1) -> None:
        *lead, rows, depth = shape
        self.scheme, self.halves = scheme, halves
        self.parts = [tensors[name] for name in scheme.keys(key, tensors.keys)]
        self.keys = [*(part.key for part in self.parts), *scheme.extras(key)]
        try:
            if depth % scheme.format.depth_multiple:
                raise UnsupportedError(f"its {depth} inputs are not whole groups of {scheme.format.depth_multiple}")
            expected = scheme.expected(rows, depth, halves)
            scheme.check_extras(tensors, key, depth)
        except UnsupportedError as reason:
            raise UnsupportedError(f"Cannot load {self.parts[0]}: {reason}.") from None
        for part, (dtypes, shapes) in zip(self.parts, expected, strict=False):
            if part.dtype not in dtypes:
                raise UnsupportedError(f"{part} is {part.dtype}, but must be {' or '.join(map(str, dtypes))}.")
            if part.shape not in (wanted := [(*lead, *option) for option in shapes]):
                needs = " or ".join(str(list(option)) for option in wanted)
                raise CheckpointError(f"{part} has the shape {list(part.shape)}, but the config needs {needs}.")

    def read(self, expert: int | None, device: torch.device) -> Projection:
        """In the plain layout. `expert` picks one matrix out of a tensor that holds them all."""
        plain = self.scheme.decode([part.read(expert).to(device) for part in self.parts], self.halves, self.parts[0])
        return plain._replace(format=self.scheme.format, halves=self.halves)

    def expand(self, expert: int | None, device: torch.device) -> Tensor:
        """In fp32."""
        return self.scheme.format.dequantize(self.read(expert, device))
