"""`quantize`: a layer with its routed experts packed."""

import copy
from typing import Any

import torch
from torch import Tensor

from moe_layer import formats
from moe_layer.errors import InputError
from moe_layer.formats import Format
from moe_layer.formats.base import chunks
from moe_layer.layer.moe import MoELayer
from moe_layer.layer.packed import ORDER_KEY, PackedExperts


@torch.no_grad()
def quantize(layer: MoELayer, format: str | Format) -> MoELayer:
    """A new layer, on the same device, whose routed experts are in `format`. It shares no memory with `layer`.

    `format` is "fp8_block", "int8", "int4", "mxfp4", "nvfp4", or an object from `moe_layer.formats`. No calibration
    data is used. Experts that are packed in another format are rounded a second time.
    """
    if not isinstance(layer, MoELayer):
        raise InputError(f"quantize takes a MoELayer, not a {type(layer).__name__}; for a model, use load_model")
    source = layer.experts
    if source.down_proj.is_meta:
        raise InputError("the layer is on the meta device, so it has no weights to quantise")
    format = formats.resolve(format, source.format)
    options: dict[str, Any] = {"device": "meta", "dtype": source.dtype, "batch_invariant": source.batch_invariant}
    experts = PackedExperts(source.config, format, **options).train(source.training)
    state, packed = source.state_dict(), dict[str, Tensor]()
    for name, projection in source._projections().items() if source.format != format else ():
        target = format.empty(projection, source.dtype, projection.weight.device)
        for run in chunks(projection.weight):
            format.quantize_into(target.select(run), projection.select(run).dequantize())
        format.check_finite(target, f"experts.{name}")
        packed |= target.named(name)
    names = [name for name in experts.state_dict() if name != ORDER_KEY]
    experts.load_state_dict(
        {name: packed[name] if name in packed else state[name].clone() for name in names}, assign=True
    )
    return copy.deepcopy(layer, {id(source): experts}).requires_grad_(False)
