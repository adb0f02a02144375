"""`quantize`: a layer with its routed experts packed; and its steps, which `swap` takes too."""

import copy
from typing import Any

import torch
from torch import Tensor

from moe_layer import formats
from moe_layer.errors import InputError, UnsupportedError
from moe_layer.formats import Format, Projection
from moe_layer.formats.base import chunks
from moe_layer.layer.moe import MoELayer
from moe_layer.layer.packed import ORDER_KEY, PackedExperts


@torch.no_grad()
def quantize(layer: MoELayer, format: str | Format, *, fp8_activations: bool = False) -> MoELayer:
    """A new layer, on the same device, whose routed experts are in `format`. It shares no memory with `layer`.

    `format` is "fp8_block", "int8", "int4", "mxfp4", "nvfp4", or an object from `moe_layer.formats`. No calibration
    data is used. Experts that are packed in another format are rounded a second time. `fp8_activations` is the new
    layer's, as for `MoELayer`.
    """
    if not isinstance(layer, MoELayer):
        raise InputError(f"quantize takes a MoELayer, not a {type(layer).__name__}; for a model, use swap")
    source = layer.experts
    if source.down_proj.is_meta:
        raise InputError("the layer is on the meta device, so it has no weights to quantise")
    if source.cache:
        raise UnsupportedError("`quantize` cannot be combined with `expert_cache`; give `format` to load_layer")
    format = formats.resolve(format, source.format)
    options: dict[str, Any] = {"device": "meta", "dtype": source.dtype, "batch_invariant": source.batch_invariant}
    experts = PackedExperts(source.config, format, **options).train(source.training)
    experts.fp8_activations = fp8_activations
    state, packed = source.state_dict(), dict[str, Tensor]()
    for name, projection in source._projections().items() if source.format != format else ():
        target = quantized(projection._replace(bias=None), format, source.dtype)
        format.check_finite(target, f"experts.{name}")
        packed |= target.named(name)
    names = [name for name in experts.state_dict() if name != ORDER_KEY]
    experts.load_state_dict(
        {name: packed[name] if name in packed else state[name].clone() for name in names}, assign=True
    )
    return copy.deepcopy(layer, {id(source): experts}).requires_grad_(False)


@torch.no_grad()
def quantized(source: Projection, format: Format, dtype: torch.dtype) -> Projection:
    """For a layer of `dtype`, with the gate's rows first. Only a few experts are expanded at a time."""

    def in_order(rows: Tensor) -> Tensor:
        return torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1) if source.interleaved else rows.contiguous()

    target = format.empty(source, dtype, source.weight.device)
    for run in chunks(source.weight):
        format.quantize_into(target.select(run), in_order(source.select(run).dequantize()))
    return target._replace(bias=None if source.bias is None else in_order(source.bias))


@torch.no_grad()
def check_quantizable(source: Projection, format: Format, dtype: torch.dtype, name: str) -> None:
    """Raises if `quantized` would not be finite, which a group of the least and the greatest weight shows."""
    runs = (source.select(run).dequantize() for run in chunks(source.weight))
    extremes = torch.stack(torch.stack([end for run in runs for end in (run.amin(), run.amax())]).aminmax())
    group = (extremes.to(dtype) if format.expands else extremes).repeat(1, format.depth_multiple)
    format.check_finite(format.quantize(group, 1, format.scale_dtype(dtype)), name)
