"""A Hugging Face checkpoint: its config, its tensors, and where each MoE layer lies among them."""

import re
from functools import cached_property

import torch

from moe_layer.checkpoint.family import ModelConfig
from moe_layer.checkpoint.layout import DOWN, EXPERT, GATE_UP, Layout
from moe_layer.checkpoint.methods import method_of
from moe_layer.checkpoint.parts import parts_of
from moe_layer.checkpoint.reading import StoredLayer
from moe_layer.checkpoint.source import ADAPTER, PathLike, Source, locate, read_json
from moe_layer.checkpoint.tensors import TensorFile, Tensors
from moe_layer.errors import CheckpointError, InputError, UnsupportedError

_LAYER = re.compile(r"(.*?\blayers\.\d+\.)")
# The last projection of a dense MLP, which stands under the same name as the MoE block does in other layers.
_DENSE = "down_proj.weight"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def model_config(source: Source) -> ModelConfig:
    return ModelConfig(read_json(source.config_file), source.config_file)


def has_recipe(source: Source) -> bool:
    """Whether configs/families describes the model's layers."""
    try:
        model_config(source)
    except (CheckpointError, UnsupportedError):
        return False
    return True


class StoredModel:
    """Opening one reads the config and the tensors' names, and no weights. A subclass says where the layers lie."""

    def __init__(self, source: Source, dtype: torch.dtype | None) -> None:
        self.source, self._dtype = source, dtype
        self.method = method_of(source)
        self.tensors = Tensors(source)

    def moe_layers(self) -> list[int]:
        """The indices of the layers that are not dense."""
        raise NotImplementedError

    def layout(self, index: int) -> Layout:
        """How MoE layer `index` is stored."""
        raise NotImplementedError

    def _adaptable(self, index: int) -> list[str]:
        """What the key of an adapter's tensor holds if it changes that layer."""
        raise NotImplementedError

    def layer(self, index: int) -> StoredLayer:
        layout = self.layout(index)
        if key := next((key for key in self._adapted if any(part in key for part in self._adaptable(index))), None):
            raise UnsupportedError(f"{self.source} holds an adapter with {key}. Merge it into the model first.")
        self.cut_fused_scales(layout)
        return StoredLayer(self.tensors, self.method, layout, self._dtype)

    @cached_property
    def _adapted(self) -> list[str]:
        """The keys of the adapter that lies beside the weights, and which `from_pretrained` would apply."""
        return list(TensorFile(self.source.get(ADAPTER_WEIGHTS)).tensors) if self.source.find(ADAPTER) else []

    def cut_fused_scales(self, layout: Layout) -> None:
        """transformers 5.27 saves each expert's FP8 weights apart, but leaves their scales in one tensor."""
        for name in (GATE_UP, DOWN) if self.method else ():
            stem, per_expert, _ = layout.keys[name][0].partition(EXPERT)
            linear = "up_proj" if name == GATE_UP and layout.halves(name) == 1 else name.removeprefix("experts.")
            if per_expert and (fused := f"{stem}{linear}_scale_inv") in self.tensors.keys:
                self.tensors.cut(fused, [key + "_scale_inv" for key in layout.expand(name)])


class Checkpoint(StoredModel):
    """A folder, a file in one, or a Hub name, of a family that has a recipe."""

    def __init__(self, source: PathLike | Source, revision: str | None = None) -> None:
        source = source if isinstance(source, Source) else locate(source, revision)
        self._model = model_config(source)
        self.config = self._model.moe
        super().__init__(source, self._model.dtype)
        self._layers = {match[1] for match in map(_LAYER.match, self.tensors.keys) if match}

    def moe_layers(self) -> list[int]:
        return [index for index in range(self._model.num_layers) if self._find(index)]

    def layer_keys(self) -> set[str]:
        """The stored keys of every MoE block: routers, routed experts and shared experts."""
        blocks = tuple(block for index in self.moe_layers() for block in self.layout(index).blocks)
        return {key for key in self.tensors.keys if key.startswith(blocks)}

    def layout(self, index: int) -> Layout:
        if not 0 <= index < self._model.num_layers:
            raise InputError(f"layer_index is {index}, but {self.source} has layers 0 to {self._model.num_layers - 1}.")
        layout = self._find(index)
        if layout is None:
            raise CheckpointError(f"Layer {index} of {self.source} is dense. Its MoE layers are {self.moe_layers()}.")
        return layout

    def _adaptable(self, index: int) -> list[str]:
        return list(self._model.layout(f"layers.{index}.", self._is_stored).blocks)

    def _is_stored(self, key: str) -> bool:
        return "data" in parts_of(key.replace(EXPERT, "0"), self.tensors.keys)

    def _find(self, index: int) -> Layout | None:
        """None for a dense layer."""
        layers = [f"{prefix}layers.{index}." for prefix in self._model.prefixes]
        layer = next((layer for layer in layers if layer in self._layers), layers[0])
        layout = self._model.layout(layer, self._is_stored)
        if any(self._is_stored(key) for keys in layout.keys.values() for key in keys):
            return layout
        if any(self._is_stored(block + _DENSE) for block in layout.blocks):
            return None
        raise CheckpointError(
            f"{self.source}: layer {index} is missing: there is no {layout.keys['router.weight'][0]}."
        )
