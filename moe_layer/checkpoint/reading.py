"""Reads a layer from stored tensors: checks all of them first, then copies one expert at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layer import formats
from moe_layer.checkpoint.codes import Codes, Coding, held_in, holding_format
from moe_layer.checkpoint.layout import DOWN, EXPERT, GATE_UP, Layout, is_routed
from moe_layer.checkpoint.methods import Method
from moe_layer.checkpoint.parts import is_idle
from moe_layer.checkpoint.schemes import open_weight
from moe_layer.checkpoint.tensors import StoredTensor, Tensors
from moe_layer.checkpoint.weight import PackedWeight, Weight, check_range
from moe_layer.config import MoEConfig
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.formats import Format, Projection
from moe_layer.formats.base import Device, scales_of
from moe_layer.layer import MoELayer, select_experts
from moe_layer.ops.checks import FLOATS

Share = Callable[[int], range]  # from the number of experts to those that are held
_PROJECTIONS = (GATE_UP, DOWN)


class Room(NamedTuple):
    """Memory that a layer's routed experts are read into, wherever its other tensors go."""

    tensors: dict[str, Tensor]  # like the layer's `blanks`
    device: torch.device  # where each matrix is converted on its way there


def is_blank_bias(tensor: StoredTensor) -> bool:
    """Some GPTQ writers give every quantised layer a bias of zeros."""
    return tensor.key.endswith(".bias") and tensor.dtype in FLOATS and not (tensor.is_local and tensor.read().any())


def experts_bytes(layout: Layout, format: Format | None, dtype: torch.dtype) -> int:
    """What the routed experts of a layer take in memory."""
    total = 0
    for name, shape in layout.shapes.items():
        if format and name in _PROJECTIONS:
            room = format.empty(_blank(layout, name, shape[0]), dtype, "meta")
            total += sum(tensor.nbytes for tensor in room.tensors().values())
        elif is_routed(name):
            total += math.prod(shape) * dtype.itemsize
    return total


def _blank(layout: Layout, name: str, count: int) -> Projection:
    return Projection(torch.empty(count, *layout.shapes[name][1:], device="meta"), halves=layout.halves(name))


class StoredLayer:
    """A layer on disk. Making one raises unless exactly the right tensors are stored.

    Attributes:
        weights: Each stored weight, by its key in the layout.
        keys: Those of all their tensors.
        codings: Those of the routed experts' matrices; None stands for a dense one.
        format: The one that holds the routed experts as they are stored; None if they are dense, or if there is none.
        expanded: Why there is none, or "".
        dtype: The layer's own.
    """

    def __init__(self, tensors: Tensors, method: Method | None, layout: Layout, dtype: torch.dtype | None) -> None:
        self.layout, self.weights = layout, dict[str, Weight]()
        for name in layout.shapes:
            shape, halves = layout.piece_shape(name), layout.halves(name) // len(layout.keys[name])
            apart = 1 if name in layout.interleaved else halves  # only halves that lie apart may have a scale each
            for key in layout.expand(name):
                if layout.format and name in _PROJECTIONS:
                    self.weights[key] = PackedWeight(tensors, key, layout.format, shape, halves)
                else:
                    self.weights[key] = open_weight(tensors, method, key, shape, apart, name in layout.transposed)
        self.keys = {part.key for weight in self.weights.values() for part in weight.parts.values()}
        for tensor in tensors.under(layout.blocks):
            # transformers saves a shared expert of width 0 as empty tensors.
            idle = (
                tensor.key in self.keys
                or 0 in tensor.shape
                or (method and (is_idle(tensor.key) or is_blank_bias(tensor)))
            )
            if not idle:
                raise CheckpointError(f"Unexpected tensor {tensor}: the config's layer has no place for it.")
        self.codings = {self._coding(name, key) for name in _PROJECTIONS for key in layout.expand(name)}
        self.format, self.expanded = layout.format, ""
        if any(self.codings):
            try:
                self.format = holding_format(self.codings, (layout.config.hidden_size, layout.config.intermediate_size))
            except UnsupportedError as cause:
                self.expanded = str(cause)
        self.dtype = (dtype or torch.bfloat16) if self.format or self.expanded else self.stored_dtype(DOWN)

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.weights[next(self.layout.expand(name))].parts["data"].dtype

    def _coding(self, name: str, key: str) -> Coding | None:
        """With its blocks as they fall on the gate's and the up's own rows."""
        coding, layout = self.weights[key].coding, self.layout
        if coding is None or layout.halves(name) == len(layout.keys[name]):
            return coding
        (rows, depth), half = coding.block, layout.shapes[name][1] // 2
        if name in layout.interleaved:
            return coding._replace(block=(rows // 2 if rows % 2 == 0 else 1, depth))
        if rows and half % rows and depth:
            return coding._replace(obstacle="a block that spans gate and up")
        return coding._replace(block=(0 if rows in (0, half) else math.gcd(rows, half), depth))

    def format_for(self, asked: str | Format | None) -> Format | None:
        """The format in which the routed experts load when that one is asked for."""
        format = self.format if asked is None else formats.resolve(asked, self.format)
        if format:
            format.check_widths(self.layout.config.hidden_size, self.layout.config.intermediate_size)
        return format

    def read(
        self,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        fp8_activations: bool = False,
        format: str | Format | None = None,
        share: Share = range,
        room: Room | None = None,
    ) -> MoELayer:
        """The layer with that share of its experts. `dtype` and `format` default to the stored ones."""
        config, format, dtype = self.layout.config, self.format_for(format), dtype or self.dtype
        assert isinstance(config, MoEConfig)
        layer = MoELayer(config, device="meta", dtype=dtype, batch_invariant=batch_invariant, format=format)
        layer.fp8_activations = fp8_activations
        held = share(config.num_experts)
        layer.experts = select_experts(layer.experts, held)
        layer.load_state_dict(self.state(device, dtype, format, held, room=room), assign=True)
        return layer

    def state(
        self,
        device: Device,
        dtype: torch.dtype,
        format: Format | None,
        held: range | None = None,
        plain: bool = False,
        room: Room | None = None,
    ) -> dict[str, Tensor]:
        """The layer's tensors. With `plain`, packed ones are in the layout of files."""
        state: dict[str, Tensor] = {}
        for name in self.layout.shapes:
            if format and name in _PROJECTIONS:
                state |= self.packed(name, device, dtype, format, held, plain, room).named(name)
            else:
                state[name] = self.dense(name, device, torch.float32 if self.is_wide(name) else dtype, held, room)
        return state

    def blanks(self, dtype: torch.dtype, format: Format | None) -> dict[str, Tensor]:
        """The routed experts' part of `state`, on the meta device."""
        blanks: dict[str, Tensor] = {}
        for name, shape in self.layout.shapes.items():
            if format and name in _PROJECTIONS:
                blanks |= self._empty(name, shape[0], "meta", dtype, format).named(name)
            elif is_routed(name):
                blanks[name] = torch.empty(shape, dtype=dtype, device="meta")
        return blanks

    def is_wide(self, name: str) -> bool:
        """Whether a parameter is fp32 whatever the layer's dtype, as is a router that was stored so on purpose."""
        on_purpose = name == "router.weight" and self.stored_dtype(name) == torch.float32 != self.dtype
        return on_purpose or name == "router.selection_bias"

    def dense(
        self, name: str, device: Device, dtype: torch.dtype, held: range | None = None, room: Room | None = None
    ) -> Tensor:
        count, *shape = self.layout.shapes[name]
        held = held if is_routed(name) and held is not None else range(count)
        if room and is_routed(name):
            out, device = room.tensors[name], room.device
        else:
            out = torch.empty(len(held), *shape, dtype=dtype, device=device)
            device = out.device
        for rows, expert in zip(out, held, strict=True) if is_routed(name) else [(out, None)]:
            self._fill(rows, name, expert, device)
        return out

    def packed(
        self,
        name: str,
        device: Device,
        dtype: torch.dtype,
        format: Format,
        held: range | None = None,
        plain: bool = False,
        room: Room | None = None,
    ) -> Projection:
        held = range(self.layout.config.num_experts) if held is None else held
        as_stored, stored_as = format == self.format, self.layout.keys[name][0].replace(EXPERT, "*")
        out = self._empty(name, len(held), "meta" if room else device, dtype, format, plain)
        if room:
            out = out.having(dict(zip(out.tensors(), map(room.tensors.get, out.named(name)), strict=True)))
        device, scale_dtype = room.device if room else out.weight.device, scales_of(out).dtype
        for place, expert in enumerate(held):
            if as_stored:
                values = self._as_stored(name, expert, format, device)
                check_range(scales_of(values), scale_dtype, f"A scale of {stored_as}")
            else:
                weight = torch.empty(out.shape[1:], dtype=torch.float32, device=device)
                self._fill(weight, name, expert, device)
                if format.expands:
                    check_range(weight, dtype, stored_as)
                values = format.quantize(weight, out.halves, scale_dtype)
            out.select(place).copy_(values if plain else format.to_memory(values))
        if not as_stored and not out.weight.is_meta:
            format.check_finite(out, stored_as)
        return out

    def _empty(
        self, name: str, count: int, device: Device, dtype: torch.dtype, format: Format, plain: bool = False
    ) -> Projection:
        dtype = self._scale_dtype(format) if format == self.format else dtype
        return format.empty(_blank(self.layout, name, count), dtype, device, plain)

    def _scale_dtype(self, format: Format) -> torch.dtype:
        """The stored one if the format takes it, else the format's most precise."""
        keys = (key for name in _PROJECTIONS for key in self.layout.expand(name))
        first, *others = {self.weights[key].parts["scales"].dtype for key in keys}
        return first if first in format.scale_dtypes and not others else format.scale_dtypes[-1]

    def _fill(self, out: Tensor, name: str, expert: int | None, device: torch.device) -> None:
        """Fills `out` with one expert's share of a parameter, or with all of one that belongs to no routed expert."""
        layout = self.layout
        for rows, (key, index) in zip(out.chunk(len(layout.keys[name])), layout.pieces(name, expert), strict=True):
            part = self.weights[key].expand(index, device)
            if name in layout.interleaved:
                rows, part = rows.unflatten(0, (2, -1)), part.unflatten(0, (-1, 2)).transpose(0, 1)
            rows.copy_(part)
            check_range(part, rows.dtype, key)

    def _as_stored(self, name: str, expert: int, format: Format, device: torch.device) -> Projection:
        pieces: list[tuple[Any, int | None]] = [
            (self.weights[k], index) for k, index in self.layout.pieces(name, expert)
        ]
        halves, parts = self.layout.halves(name), []
        if self.layout.format:
            return pieces[0][0].plain(expert, device)
        for weight, index in pieces:
            codes, groups = weight.codes(index, device)
            if name in self.layout.interleaved:
                apart = ([None if t is None else t[half::2] for t in codes] for half in range(2))
                parts += [held_in(format, Codes._make(half), groups, 1) for half in apart]
            else:
                parts.append(held_in(format, codes, groups, halves // len(pieces)))
        stacked = {field: torch.cat([part.tensors()[field] for part in parts]) for field in parts[0].tensors()}
        return parts[0].having(stacked)._replace(halves=halves)
