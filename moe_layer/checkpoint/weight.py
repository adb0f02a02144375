"""One stored weight, dense or quantised: its tensors, checked, and how to read them."""

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from moe_layer.checkpoint.codes import Codes, Coding
from moe_layer.checkpoint.methods import Method
from moe_layer.checkpoint.parts import parts_of
from moe_layer.checkpoint.tensors import StoredTensor, Tensors
from moe_layer.errors import CheckpointError, InputError, UnsupportedError
from moe_layer.formats import Format, Projection
from moe_layer.formats.base import Shape
from moe_layer.ops.checks import FLOATS

Block = tuple[int, int]


def check_range(values: Tensor, dtype: torch.dtype, what: str) -> None:
    """Raises if a finite value would be infinite in `dtype`."""
    narrows = values.is_floating_point() and torch.finfo(dtype).max < torch.finfo(values.dtype).max
    if narrows and not values.is_meta and not torch.stack(values.aminmax()).to(dtype).isfinite().all():
        lost = values[values.isfinite() & values.to(dtype).isinf()]
        if len(lost):
            raise InputError(f"{what} holds {lost[0].item():g}, which is out of the range of {dtype}.")


def refuse_as_dense(what: object, dtype: torch.dtype) -> NoReturn:
    raise UnsupportedError(
        f"{what} is {dtype}. Unless the checkpoint declares its quantisation, a weight must be bfloat16, float16 or "
        "float32."
    )


def check_tensor(tensor: StoredTensor, dtypes: Sequence[torch.dtype], *shapes: Shape) -> None:
    if tensor.dtype not in dtypes:
        raise UnsupportedError(f"{tensor} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if shapes and tensor.shape not in shapes:
        needs = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise CheckpointError(f"{tensor} has the shape {list(tensor.shape)}, but the config needs {needs}.")


def turned(shape: Shape) -> Shape:
    return *shape[:-2], *shape[:-3:-1]


class Weight:
    """A dense weight. In the methods, `index` picks one expert's out of a tensor that holds them all."""

    coding: Coding | None = None

    def __init__(self, tensor: StoredTensor, shape: Shape | None = None, transposed: bool = False) -> None:
        if tensor.dtype not in FLOATS:
            refuse_as_dense(tensor, tensor.dtype)
        if shape:
            check_tensor(tensor, FLOATS, turned(shape) if transposed else shape)
        self.parts, self._transposed = {"data": tensor}, transposed

    def expand(self, index: int | None, device: torch.device) -> Tensor:
        """Its values, as [rows, depth]: in fp32 if they are quantised."""
        values = self.parts["data"].read(index).to(device)
        return values.mT if self._transposed else values


class PackedWeight(Weight):
    """A projection in one of our own packed files."""

    def __init__(self, tensors: Tensors, key: str, format: Format, shape: Shape, halves: int) -> None:
        experts, rows, depth = shape
        self.parts = {"data": tensors[key]} | {plane: tensors[f"{key}_{plane}"] for plane in format.planes}
        self._format, self._halves = format, halves
        check_tensor(self.parts["data"], [format.data_dtype], (experts, rows, depth // format.values_per_byte))
        for plane, dtypes in format.planes.items():
            check_tensor(self.parts[plane], dtypes, (experts, *format.plane_shape(plane, rows, depth, halves, True)))

    def plain(self, index: int | None, device: torch.device) -> Projection:
        planes = {role: part.read(index).to(device) for role, part in self.parts.items()}
        return Projection(planes.pop("data"), format=self._format, halves=self._halves).having(planes)

    def expand(self, index: int | None, device: torch.device) -> Tensor:
        return self._format.dequantize(self.plain(index, device))


class QuantizedWeight(Weight):
    """What the quantisers' layouts share. `shape` is the dense one, and is found from the tensors if not given."""

    coding: Coding

    def __init__(
        self, tensors: Tensors, method: Method, key: str, shape: Shape | None, halves: int, transposed: bool
    ) -> None:
        names = parts_of(key, tensors.keys)
        names.setdefault("scales", self._missing_name(key, method))
        self.parts = {role: tensors[name] for role, name in names.items()}
        self._key, self._method, self._halves, self._transposed = key, method, halves, transposed
        self._used = {role: part for role, part in self.parts.items() if 0 not in part.shape or role == "scales"}
        if len(self.parts["data"].shape) < 2:
            raise CheckpointError(f"{self.parts['data']} is quantised, but is not a matrix.")
        self.kind, self.bits, self.shape = self._recognise(shape)
        integers = self.kind == "int"
        self._rules = [rule for rule in method.rules if rule.integers == integers]
        self._block = self._find_block()
        self._narrow_rules()
        self._zero_points = integers and self._has_zero_points()
        if inputs := self._used.get("inputs"):
            check_tensor(inputs, FLOATS, self.shape[-1:], (*self.shape[:-2], self.shape[-1]))
        self._reordered = self._is_reordered()
        obstacle = "act-order (desc_act)" if self._reordered else "a pre_quant_scale" if inputs else ""
        self.coding = Coding(self.kind, self.bits, self._block, self._zero_points, obstacle)

    def _missing_name(self, key: str, method: Method) -> str:
        return key + "_scale"

    def _recognise(self, shape: Shape | None) -> tuple[str, int, Shape]:
        """Checks the data, and gives the kind and the bits of its values, and the dense shape."""
        raise NotImplementedError

    def _values(self, data: Tensor) -> Tensor:
        """As `Codes` holds them."""
        raise NotImplementedError

    def _zeros(self, zeros: Tensor) -> Tensor:
        """In the data's units, and laid out as the scales are."""
        return zeros

    def _are_idle(self, zeros: Tensor) -> bool:
        return not zeros.float().any()

    def _find_block(self) -> Block:
        """The rows and inputs that share a scale: the first of the possible blocks that gives the stored grid."""
        (*lead, rows, depth), scales = self.shape, self.parts["scales"]
        is_scalar = math.prod(scales.shape) == 1
        stored = () if is_scalar else scales.shape[len(lead) :]
        stored = turned(stored) if self._transposed else stored
        blocks = [rule.block for rule in self._method.rules if rule.block[1] <= depth or rule.block[0] > 1]
        blocks.sort(key=lambda block: block not in (rule.block for rule in self._rules if rule.bits == self.bits))
        blocks += [(1, 0), (0, 0), (rows // self._halves, 0), (128, 128)]
        if len(stored) == 2 and stored[1] and depth % stored[1] == 0:
            blocks.append((1, depth // stored[1]))
        for block in blocks:
            grid = self._grid(block)
            squeezed = len(stored) != 2 and [size for size in stored if size != 1] == [
                size for size in grid if size != 1
            ]
            if (stored == grid or squeezed) and (scales.shape[: len(lead)] == tuple(lead) or is_scalar):
                # A group as wide as the row stays a group only where our formats would tell the two apart.
                is_group = grid[1] > 1 or (self.kind == "int" and scales.dtype.itemsize == 2)
                return block[0] * (grid[0] > 1), block[1] * is_group
        needs = [*lead, *(turned(self._grid(blocks[0])) if self._transposed else self._grid(blocks[0]))]
        raise CheckpointError(f"{scales} has the shape {list(scales.shape)}, but the config needs {needs}.")

    def _grid(self, block: Block) -> Shape:
        return tuple(-(-size // (step or size)) for size, step in zip(self.shape[-2:], block, strict=True))

    def _narrow_rules(self) -> None:
        """Keeps the rules that could have made this matrix, or all where the tensors contradict them."""
        grid = self._grid(self._block)
        self._rules = [rule for rule in self._rules if rule.bits == self.bits] or self._rules
        self._rules = [rule for rule in self._rules if self._grid(rule.block) == grid] or self._rules

    def _all(self, field: str, value: bool) -> bool:
        """Whether there are rules, and all agree on that."""
        return {getattr(rule, field) for rule in self._rules} == {value}

    def _missing(self, suffix: str, name: str) -> NoReturn:
        data = self.parts["data"]
        key = data.key.removesuffix("qweight") + name if data.key.endswith("qweight") else self._key + suffix
        raise CheckpointError(f"{data.file}: the tensor {key} is missing.")

    def _has_zero_points(self) -> bool:
        if (zeros := self._used.get("zeros")) is None:
            return self._missing("_zero_point", "qzeros") if self._all("symmetric", False) else False
        if self._all("symmetric", True):
            return False  # `codes` holds them to that
        if not zeros.is_local or (self.bits == 4 and self._all("symmetric", False)):
            return self._all("symmetric", False)
        return not self._are_idle(self._zeros(zeros.read()))

    def _is_reordered(self) -> bool:
        order, declared = self._used.get("order"), self._all("reordered", True)
        if (count := self._grid(self._block)[1]) == 1:
            return False
        if order is None:
            return self._missing("_g_idx", "g_idx") if declared else False
        check_tensor(order, (torch.int32, torch.int64), self.shape[-1:], (*self.shape[:-2], self.shape[-1]))
        if not order.is_local:
            return declared
        groups = order.read()
        if (groups == self._in_order(groups.device)).all() or (groups == -1).all():  # -1: it was never filled in
            return False
        if groups.min() < 0 or groups.max() >= count:
            raise CheckpointError(f"{order} names a group that is not one of the {count}.")
        return True

    def _in_order(self, device: torch.device) -> Tensor:
        return torch.arange(self.shape[-1], device=device) // (self._block[1] or self.shape[-1])

    def _read(self, role: str, index: int | None, least: int = 0) -> Tensor:
        """One expert's share of a tensor, or all of one that the experts share."""
        part = self._used[role]
        return part.read(index if math.prod(part.shape) > 1 and len(part.shape) > least else None)

    def _by_row(self, grid: Tensor) -> Tensor:
        grid = grid.mT if self._transposed and grid.ndim == 2 else grid
        rows = self.shape[-2]
        return grid.reshape(self._grid(self._block)).repeat_interleave(self._block[0] or rows, 0)[:rows]

    def codes(self, index: int | None, device: torch.device) -> tuple[Codes, Tensor]:
        """Also gives each input's column of the scales."""
        scales, zeros, divisors = self._read("scales", index).to(device), None, None
        if scales.itemsize == 1:  # torch cannot repeat 8-bit floats
            scales = self._by_row(scales.view(torch.uint8))
            scales = scales.view(torch.float8_e4m3fn if self.kind == "nvfp4" else torch.float8_e8m0fnu)
        else:
            scales = self._by_row(scales)
        if "zeros" in self._used:
            stored = self._zeros(self._read("zeros", index))
            if self._zero_points:
                zeros = self._by_row(stored.to(device))
            elif not self._are_idle(stored):
                raise CheckpointError(
                    f"Unexpected tensor {self._used['zeros']}: the config says that {self.parts['data'].key} is "
                    f"symmetric, but its zero points are not {2 ** (self.bits - 1)}."
                )
        if self.kind == "nvfp4":
            divisors = self._read("global", index).float().to(device).view(-1, 1)
            divisors = divisors.reciprocal() if self._used["global"].key.endswith("_2") else divisors
            divisors = divisors.repeat_interleave(self.shape[-2] // len(divisors), 0)
        groups = self._read("order", index, 1).to(device).long() if self._reordered else self._in_order(device)
        return Codes(self._values(self.parts["data"].read(index).to(device)), scales, zeros, divisors), groups

    def expand(self, index: int | None, device: torch.device) -> Tensor:
        if index is None and self.shape[:-2]:
            return torch.stack([self.expand(index, device) for index in range(self.shape[0])])
        values = Codes.expand(*self.codes(index, device))
        return values.mul_(self._read("inputs", index, 1).to(device)) if "inputs" in self._used else values
