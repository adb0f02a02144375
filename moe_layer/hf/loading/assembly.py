"""Builds a transformers model from MoE layers that we load, and the rest of its checkpoint."""

import re
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from moe_layer.checkpoint import Checkpoint, load_layer, packed_layers, read_config
from moe_layer.checkpoint.schemes import QuantizedWeight
from moe_layer.checkpoint.source import PathLike
from moe_layer.errors import CheckpointError
from moe_layer.formats import Format
from moe_layer.hf.recognising import plans
from moe_layer.hf.recognising.roles import tensor_roles
from moe_layer.hf.running import packed_module
from moe_layer.layer import MoELayer, PackedExperts


def assemble(
    model_class: Any, name: str, options: dict[str, Any], folder: PathLike | None, format: str | Format | None
) -> tuple[Any, Any]:
    """What `from_pretrained` returns for `options`, with the MoE layers from `folder` if given, and in `format`."""
    checkpoint, config, device = Checkpoint(name), options["config"], options["device_map"]
    for part in (config, config.get_text_config()):  # transformers is to see a dense model
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = model_class(config)
    blocks = {
        int(re.findall(r"\d+", path)[-1]): path.removesuffix(".experts")
        for path, module in skeleton.named_modules()
        if plans.is_experts(module)
    }
    readers, others = _readers(checkpoint, folder, blocks), checkpoint.other_quantized()

    state: dict[str, Any] = {}
    held_back = {}
    dtype = config.dtype if options["dtype"] == "auto" else options["dtype"]
    for index, path in blocks.items():
        layer = readers[index](device=device, dtype=dtype, format=format)
        dtype = layer.experts.dtype
        state |= {f"{path}.{key}": value for key, value in _block_state(skeleton.get_submodule(path), layer).items()}
        if isinstance(layer.experts, PackedExperts):
            held_back[f"{path}.experts"] = layer.experts
    state |= {key: _Expanded(weight, device, dtype) for key, weight in others.items()}
    unread = checkpoint.layer_keys().union(*(weight.keys for weight in others.values()))
    with ExitStack() as stack:
        stored = {key: checkpoint.tensors[key].file for key in checkpoint.tensors.keys if key not in unread}
        shards = {file: stack.enter_context(safe_open(file, "pt")) for file in set(stored.values())}
        state |= {key: shards[file].get_slice(key) for key, file in stored.items()}  # each is read when it is placed
        stand_in = packed_module.without_experts(model_class, list(held_back)) if held_back else model_class
        model, info = stand_in.from_pretrained(None, state_dict=state, **options | {"dtype": dtype})
    model.__class__ = model_class
    for path, experts in held_back.items():
        packed_module.install(model, path, experts)
    model.config.name_or_path = model.name_or_path = name
    with suppress(OSError):  # the file is optional
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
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
    for file in files.values():
        if (config := read_config(file)) != checkpoint.config:
            raise CheckpointError(f"{file} was packed from another model: it has {config}, not {checkpoint.config}")
    return {index: partial(load_layer, file) for index, file in files.items()}


@dataclass(frozen=True)
class _Expanded:
    """A quantised linear layer as a safetensors slice: expanded when it is placed, and never if it has no place."""

    weight: QuantizedWeight
    device: torch.device
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self.weight.expand(None, self.device)[index].to(self.dtype).contiguous()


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
