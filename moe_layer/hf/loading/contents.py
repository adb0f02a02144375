"""What a load will read: each layer's routed experts, and all other weights in the form that transformers takes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layer.checkpoint import Checkpoint, packed_layers
from moe_layer.checkpoint.fingerprint import differences, fingerprint
from moe_layer.checkpoint.layer_file import describe
from moe_layer.checkpoint.layout import Layout, is_routed
from moe_layer.checkpoint.parts import dense_key, is_idle, parts_of
from moe_layer.checkpoint.reading import StoredLayer, is_blank_bias
from moe_layer.checkpoint.schemes import open_weight
from moe_layer.checkpoint.source import PathLike
from moe_layer.checkpoint.weight import Weight
from moe_layer.config import MoEConfig
from moe_layer.errors import CheckpointError
from moe_layer.hf.loading.mapping import MappedCheckpoint


class Other(NamedTuple):
    """A weight that is not a routed expert's."""

    target: str  # its name in the model
    stored_dtype: torch.dtype
    read: Callable[[torch.device], Tensor]


class Contents:
    """Checks every tensor, and reads no weights. With `pack`, the MoE layers come from that folder.

    Attributes:
        layers: By the path of their experts in the model.
        others: By the key under which transformers is to find them.
        unplaced: The keys for which the model has no place.
        codings: Those of the other weights that are quantised.
    """

    def __init__(self, checkpoint: MappedCheckpoint, pack: PathLike | None = None) -> None:
        self._checkpoint = checkpoint
        self.others, self.unplaced, self.codings = dict[str, Other](), list[str](), set[Any]()
        if pack is None:
            layers = {index: checkpoint.layer(index) for index in checkpoint.moe_layers()}
            layouts = [layer.layout for layer in layers.values()]
        else:
            layers, layouts = self._from_pack(pack)
        self.layers = {config.module: layers[index] for index, config in checkpoint.configs.items()}
        keys = checkpoint.tensors.keys
        taken = set[str]().union(*(layout.stored_keys(keys) for layout in layouts))
        if pack is not None and checkpoint.method:  # the scales that `cut_fused_scales` would have cut
            taken |= {key for key in keys if key.endswith("_proj_scale_inv") and ".experts." in key}
        for key in sorted(keys - taken, key=lambda key: (not dense_key(key).endswith("weight"), key)):
            if key not in taken:
                taken.update(self._add(key))

    def _add(self, stored: str) -> list[str]:
        """Returns the keys that it has dealt with."""
        checkpoint = self._checkpoint
        tensors, method = checkpoint.tensors, checkpoint.method
        key = dense_key(stored) if method else stored
        target = checkpoint.target(key)
        if target is None or target.name not in checkpoint.outside_experts:
            is_bias = key.endswith(".bias") and "scales" in parts_of(key.removesuffix("bias") + "weight", tensors.keys)
            if not (method and (is_idle(key) or (is_bias and is_blank_bias(tensors[key])))):
                self.unplaced.append(stored)
            return []
        like = checkpoint.outside_experts[target.name]
        if not like.is_floating_point():
            self.others[key] = Other(target.name, like.dtype, partial(_as_stored, tensors[stored].read))
            return []
        known = target.converter is None and "scales" in parts_of(key, tensors.keys)
        weight = open_weight(tensors, method, key, tuple(like.shape) if known else None)
        self.codings |= {weight.coding} - {None}
        self.others[key] = Other(target.name, weight.parts["data"].dtype, partial(weight.expand, None))
        return [part.key for part in weight.parts.values()]

    def _from_pack(self, folder: PathLike) -> tuple[dict[int, StoredLayer], list[Layout]]:
        """The pack's layers, and where the checkpoint has what they replace."""
        mapped, files = self._checkpoint, packed_layers(folder)
        described = {index: description for index, file in files.items() if (description := describe(file))}
        has_routers = any(isinstance(description.config, MoEConfig) for description in described.values())
        checkpoint = Checkpoint(mapped.source) if has_routers else mapped
        if not mapped.configs.keys() <= files.keys() or (has_routers and files.keys() != set(checkpoint.moe_layers())):
            wanted = sorted({*mapped.configs, *checkpoint.moe_layers()})
            raise CheckpointError(
                f"{folder} holds the layers {list(files)}, but {mapped.source} has the MoE layers {wanted}"
            )
        layers, layouts = {}, []
        for index, config in mapped.configs.items():
            packed, layout, file = described[index], checkpoint.layout(index), files[index]
            sizes = [(each.num_experts, each.hidden_size, each.intermediate_size) for each in (packed.config, config)]
            if packed.config != layout.config or sizes[0] != sizes[1]:
                ours = layout.config if sizes[0] == sizes[1] else config
                raise CheckpointError(f"{file} was packed from another model: it has {packed.config}, not {ours}")
            if packed.fingerprint and (
                part := next(differences(packed.fingerprint, fingerprint(checkpoint, index)), None)
            ):
                raise CheckpointError(f"{file} was packed from another model than {mapped.source}: {part} differs")
            layers[index] = packed.layer(file)
            layouts.append(layout)
            for name in (name for name in layout.shapes if not is_routed(name)):
                for half, key in enumerate(layout.keys[name]):
                    if target := mapped.target(key):
                        read = partial(_half, layers[index].weights[name], half, len(layout.keys[name]))
                        self.others[key] = Other(target.name, layers[index].stored_dtype(name), read)
        return layers, layouts


def _as_stored(read: Callable[[], Tensor], device: torch.device) -> Tensor:
    return read()


def _half(weight: Weight, half: int, halves: int, device: torch.device) -> Tensor:
    return weight.expand(None, device).chunk(halves)[half].clone()
