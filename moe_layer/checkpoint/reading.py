"""Builds a layer from stored tensors: checks all of them first, then copies one expert at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from moe_layer import formats
from moe_layer.checkpoint.layout import EXPERT, Layout, is_routed, parameter_shapes
from moe_layer.checkpoint.schemes import Mxfp4Blocks, QuantizedWeight
from moe_layer.checkpoint.tensors import StoredTensor, Tensors
from moe_layer.config import MoEConfig
from moe_layer.errors import CheckpointError, InputError, UnsupportedError
from moe_layer.formats import Format, Projection
from moe_layer.formats.base import scales_of
from moe_layer.layer import MoELayer, select_experts
from moe_layer.weights import blank_projections

Share = Callable[[int], range]  # from the number of experts to those that are held
_DENSE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class StoredLayer:
    """A layer on disk. Making one raises unless exactly the right tensors are stored.

    Attributes:
        format: That of the stored routed experts; None if they are dense.
        dtype: The layer's own.
    """

    def __init__(self, tensors: Tensors, layout: Layout, config: MoEConfig) -> None:
        self._tensors, self._config = tensors, config
        self._projections = {f"experts.{name}": blank for name, blank in blank_projections(config).items()}
        self._quantized: dict[str, QuantizedWeight] = {}
        scheme, count = layout.scheme, config.num_experts
        routed = [key for name in self._projections for key in layout.expand(name, count)]
        self.format = scheme.format if scheme and any(scheme.covers(tensors, key) for key in routed) else None
        if self.format and layout.transposed:
            if not isinstance(scheme, Mxfp4Blocks):
                raise UnsupportedError(
                    f"{routed[0]} is stored as [in, out], which can be loaded only dense or as MXFP4."
                )
            layout = replace(layout, transposed=frozenset())
        self._layout = layout
        dtypes = self._check()
        self.dtype = (layout.dtype or torch.bfloat16) if self.format else dtypes["experts.down_proj"]
        self._wide_router = dtypes.get("router.weight") == torch.float32 != self.dtype  # kept so on purpose

    def _check(self) -> dict[str, torch.dtype]:
        """Returns the stored dtype of each parameter that is dense."""
        tensors, layout, scheme = self._tensors, self._layout, self._layout.scheme
        dtypes, expected = {}, set()
        for name, shape in parameter_shapes(self._config).items():
            stored_shape, projection = layout.stored_shape(name, shape), self._projections.get(name)
            may_be_quantized = not is_routed(name) and len(shape) == 2
            for key in layout.expand(name, self._config.num_experts):
                if scheme and (self.format if projection else may_be_quantized and scheme.covers(tensors, key)):
                    halves = projection.halves // len(layout.keys[name]) if projection else 1
                    self._quantized[key] = QuantizedWeight(tensors, scheme, key, stored_shape, halves)
                    expected.update(self._quantized[key].keys)
                else:
                    _check_dense(tensors[key], stored_shape)
                    dtypes[name] = tensors[key].dtype
                    expected.add(key)
        for tensor in tensors.under(layout.blocks):
            # transformers saves a shared expert of width 0 as empty tensors.
            if tensor.key not in expected and 0 not in tensor.shape and not self._is_idle_bias(tensor):
                raise CheckpointError(f"Unexpected tensor {tensor}: the config's layer has no place for it.")
        return dtypes

    def _is_idle_bias(self, tensor: StoredTensor) -> bool:
        """Some GPTQ writers give every quantised layer a bias of zeros."""
        owner, _, leaf = tensor.key.rpartition(".")
        is_bias = leaf == "bias" and f"{owner}.weight" in self._quantized and tensor.dtype in _DENSE_DTYPES
        return is_bias and not tensor.read().any()

    def read(
        self,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        format: str | Format | None = None,
        share: Share = range,
    ) -> MoELayer:
        """The layer with that share of its experts. `dtype` and `format` default to the stored ones."""
        format = self.format if format is None else formats.resolve(format, self.format)
        dtype = dtype or self.dtype
        layer = MoELayer(self._config, device="meta", dtype=dtype, batch_invariant=batch_invariant, format=format)
        held = share(self._config.num_experts)
        layer.experts = select_experts(layer.experts, held)
        blank = dict([*layer.named_parameters(), *layer.named_buffers()])
        dtypes = {name: tensor.dtype for name, tensor in blank.items()}
        if self._wide_router:
            dtypes["router.weight"] = torch.float32
        if format is not None and format == self.format:
            dtypes |= {f"{name}_scales": self._scale_dtype(format) for name in self._projections}
        state = {n: torch.empty(like.shape, dtype=dtypes[n], device=device) for n, like in blank.items()}
        layer.load_state_dict(state, assign=True)
        projections = {f"experts.{name}": projection for name, projection in layer.experts._projections().items()}
        for name in parameter_shapes(self._config):
            if format is not None and name in self._projections:
                self._fill_packed(projections[name], format, name, held, dtype)
            elif is_routed(name):
                for place, expert in enumerate(held):
                    self._fill(state[name][place], name, expert)
            else:
                self._fill(state[name], name, None)
        return layer

    def _scale_dtype(self, format: Format) -> torch.dtype:
        """The stored one if the format takes it, else the format's most precise."""
        keys = (key for name in self._projections for key in self._layout.expand(name, self._config.num_experts))
        first, *others = {self._quantized[key].parts[1].dtype for key in keys}
        return first if first in format.scale_dtypes and not others else format.scale_dtypes[-1]

    def _pieces(self, name: str, expert: int | None) -> Iterator[tuple[str, int | None]]:
        """The stored keys whose rows make up one expert's matrix, each with the expert's index in it, if it has one."""
        return ((key.format(expert=expert), None if EXPERT in key else expert) for key in self._layout.keys[name])

    def _fill(self, out: Tensor, name: str, expert: int | None) -> None:
        """Fills `out` with one expert's share of a parameter, or with all of one that belongs to no routed expert."""
        layout = self._layout
        for rows, (key, index) in zip(out.chunk(len(layout.keys[name])), self._pieces(name, expert), strict=True):
            if key in self._quantized:
                part = self._quantized[key].expand(index, out.device)
            else:
                part = self._tensors[key].read(index).to(out.device)
            _copy_rows(rows, part.mT if name in layout.transposed else part, name in layout.interleaved)
            check_range(part, rows.dtype, key)

    def _fill_packed(self, out: Projection, format: Format, name: str, held: range, dtype: torch.dtype) -> None:
        device, stored_as = out.weight.device, self._layout.keys[name][0].format(expert="*")
        for place, expert in enumerate(held):
            if format == self.format:
                pieces = [self._quantized[key].read(index, device) for key, index in self._pieces(name, expert)]
                stacked = {f: self._stacked([p.tensors()[f] for p in pieces], name) for f in pieces[0].tensors()}
                check_range(stacked["scales"], scales_of(out).dtype, f"A scale of {stored_as}")
                out.select(place).copy_(format.to_memory(pieces[0].having(stacked)))
            else:
                weight = torch.empty(out.shape[1:], dtype=torch.float32, device=device)
                self._fill(weight, name, expert)
                if format.expands:
                    check_range(weight, dtype, stored_as)
                format.quantize_into(out.select(place), weight)
        if format != self.format and not out.weight.is_meta:
            format.check_finite(out, stored_as)

    def _stacked(self, parts: list[Tensor], name: str) -> Tensor:
        rows = torch.cat(parts) if parts[1:] else parts[0]
        return torch.cat([rows[0::2], rows[1::2]]) if name in self._layout.interleaved else rows


def _copy_rows(rows: Tensor, part: Tensor, interleaved: bool) -> None:
    if interleaved:
        rows, part = rows.unflatten(0, (2, -1)), part.unflatten(0, (-1, 2)).transpose(0, 1)
    rows.copy_(part)


def check_range(values: Tensor, dtype: torch.dtype, what: str) -> None:
    """Raises if a finite value would be infinite in `dtype`."""
    narrows = values.is_floating_point() and torch.finfo(dtype).max < torch.finfo(values.dtype).max
    if narrows and not values.is_meta and not torch.stack(values.aminmax()).to(dtype).isfinite().all():
        lost = values[values.isfinite() & values.to(dtype).isinf()]
        if len(lost):
            raise InputError(f"{what} holds {lost[0].item():g}, which is out of the range of {dtype}.")


def refuse_as_dense(what: object, dtype: torch.dtype) -> NoReturn:
    raise UnsupportedError(
        f"{what} is {dtype}. Unless config.json declares its quantisation, a weight must be bfloat16, float16 or "
        "float32. ModelOpt's hf_quant_config.json is not read."
    )


def _check_dense(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype not in _DENSE_DTYPES:
        refuse_as_dense(tensor, tensor.dtype)
    if tensor.shape != shape:
        raise CheckpointError(f"{tensor} has the shape {list(tensor.shape)}, but the config needs {list(shape)}.")
