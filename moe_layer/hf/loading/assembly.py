"""Builds a transformers model from MoE layers that we load, and the rest of its checkpoint."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from moe_layer.checkpoint import Checkpoint, load_layer, packed_layers
from moe_layer.checkpoint.fingerprint import differences, fingerprint
from moe_layer.checkpoint.layer_file import describe
from moe_layer.checkpoint.reading import check_range
from moe_layer.checkpoint.schemes import QuantizedWeight
from moe_layer.checkpoint.source import ADAPTER, PathLike, Source
from moe_layer.checkpoint.tensors import StoredTensor
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.formats import Format
from moe_layer.hf.loading.stock import GENERATION_CONFIG, dense_check
from moe_layer.hf.recognising import plans
from moe_layer.hf.recognising.roles import router_name, tensor_roles
from moe_layer.hf.running import packed_module
from moe_layer.layer import MoELayer, PackedExperts


def assemble(
    model_class: Any, source: Source, options: dict[str, Any], folder: PathLike | None, format: str | Format | None
) -> tuple[Any, Any]:
    """What `from_pretrained` returns for `options`, with the MoE layers from `folder` if given, and in `format`."""
    if source.find(ADAPTER):
        raise UnsupportedError(
            f"{source} holds an adapter ({ADAPTER}), which cannot be applied with `format`, `experts` or a quantised "
            "checkpoint. Merge it into the model first, or move it out of the folder."
        )
    checkpoint, config, device = Checkpoint(source), options["config"], options["device_map"]
    for part in (config, config.get_text_config()):  # transformers is to see a dense model
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = model_class(config)
    blocks = {
        int(re.findall(r"\d+", path)[-1]): path.removesuffix(".experts")
        for path, module in skeleton.named_modules()
        if plans.is_experts(module)
    }
    others, check = checkpoint.other_quantized(), dense_check(skeleton)
    unread = checkpoint.layer_keys().union(*(weight.keys for weight in others.values()))
    stored = [checkpoint.tensors[key] for key in checkpoint.tensors.keys if key not in unread]
    readers = _readers(checkpoint, folder, blocks)

    def read(tensor: StoredTensor) -> Tensor:
        check(tensor.key, tensor.dtype, len(tensor.shape), tensor.file)
        return tensor.read()

    state: dict[str, Any] = {tensor.key: _Lazy(partial(read, tensor)) for tensor in stored}
    held_back, in_fp32 = {}, {}
    dtype = config.dtype if options["dtype"] == "auto" else options["dtype"]
    for index, path in blocks.items():
        layer = readers[index](device=device, dtype=dtype, format=format)
        dtype = layer.experts.dtype
        own = _block_state(skeleton.get_submodule(path), layer)
        state |= {f"{path}.{key}": value for key, value in own.items()}
        in_fp32[path] = {name: value for name, value in own.items() if value.dtype == torch.float32 != dtype}
        if isinstance(layer.experts, PackedExperts):
            held_back[f"{path}.experts"] = layer.experts
    state |= {key: _Lazy(partial(_expanded, weight, device, dtype)) for key, weight in others.items()}
    stand_in = packed_module.without_experts(model_class, list(held_back)) if held_back else model_class
    model, info = stand_in.from_pretrained(None, state_dict=state, **options | {"dtype": dtype})
    model.__class__ = model_class
    for path, experts in held_back.items():
        packed_module.install(model, path, experts._weights(), experts.dtype)
    for path, tensors in in_fp32.items():
        _keep_in_fp32(model.get_submodule(path), tensors)
    if source.find(GENERATION_CONFIG):
        with suppress(OSError):  # as transformers does with one that it cannot read
            model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    return model, info


def _readers(
    checkpoint: Checkpoint, folder: PathLike | None, layers: Collection[int]
) -> dict[int, Callable[..., MoELayer]]:
    if folder is None:
        return {index: checkpoint.layer(index).read for index in layers}
    files = packed_layers(folder)
    if files.keys() != set(layers):
        raise CheckpointError(
            f"{folder} holds the layers {list(files)}, but {checkpoint.source} has the MoE layers {list(layers)}"
        )
    for index, file in files.items():
        packed, ours = describe(file), checkpoint.config
        assert packed is not None
        if packed.config != ours:
            raise CheckpointError(f"{file} was packed from another model: it has {packed.config}, not {ours}")
        if packed.fingerprint and (part := next(differences(packed.fingerprint, fingerprint(checkpoint, index)), None)):
            raise CheckpointError(f"{file} was packed from another model than {checkpoint.source}: {part} differs")
    return {index: partial(load_layer, file) for index, file in files.items()}


@dataclass(frozen=True)
class _Lazy:
    """Passes for a safetensors slice: it is read when it is placed, and never if it has no place."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def _expanded(weight: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = weight.expand(None, device)
    check_range(values, dtype, weight.keys[0])
    return values.to(dtype).contiguous()


def _keep_in_fp32(block: Any, tensors: dict[str, Tensor]) -> None:
    """Puts back what transformers has rounded. The router's weight stays rounded if the router's code needs that."""
    roles, own = tensor_roles(block), block.state_dict(keep_vars=True)
    if (name := roles.get("router.selection_bias", "")) in tensors:
        own[name].data = tensors[name]
    if (name := roles["router.weight"]) in tensors:
        weight, rounded = own[name], own[name].data
        weight.data = tensors[name]
        bias = block.buffers(recurse=False)  # a selection bias that the block holds is an argument of its router
        try:
            block.get_submodule(router_name(block))(rounded[:1], *bias)
        except RuntimeError:
            weight.data = rounded


def _block_state(block: Any, layer: MoELayer) -> dict[str, Tensor]:
    """The layer's tensors under the block's names and in its layout. The layer gives up its experts' memory."""
    ours, plan, roles = layer.state_dict(), plans.layout(block.experts), tensor_roles(block)
    if layer.experts.format is not None:
        state = {f"experts.{name}": tensor for name, tensor in packed_module.empty_state(block.experts).items()}
    else:
        state = {
            f"experts.{plan.gate_up}": _rearranged(ours["experts.gate_up_proj"], plan.interleaved, plan.transposed),
            "experts.down_proj": _rearranged(ours["experts.down_proj"], False, plan.transposed),
        }
    if plan.has_bias and layer.experts.format is None:
        state[f"experts.{plan.gate_up}_bias"] = _rearranged(ours["experts.gate_up_proj_bias"], plan.interleaved, False)
        state["experts.down_proj_bias"] = ours["experts.down_proj_bias"]
    if "shared.gate_up_proj" in ours:
        halves = ours["shared.gate_up_proj"].chunk(2 if "shared.up" in roles else 1)
        ours.update(zip(("shared.gate_up", "shared.up"), (half.clone() for half in halves), strict=False))
        ours["shared.down"] = ours["shared.down_proj"]
    for role, name in roles.items():
        like = block.state_dict()[name]  # a shared expert may have width 0, and a selection bias may be a row
        state[name] = ours[role].reshape(like.shape) if like.numel() else torch.empty(like.shape)
    return state


def _rearranged(weight: Tensor, interleaved: bool, transposed: bool) -> Tensor:
    """Rewrites [E, N, ...] within its own memory, so that loading never holds a layer twice."""
    if not (interleaved or transposed):
        return weight
    result = weight.view(weight.mT.shape) if transposed else weight
    for source, target in zip(weight, result, strict=True):
        rows = torch.stack(source.chunk(2), dim=1).flatten(0, 1) if interleaved else source.clone()
        target.copy_(rows.mT if transposed else rows)
    return result
