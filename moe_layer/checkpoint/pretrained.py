"""A Hugging Face checkpoint: its config, its tensors, and where each MoE layer lies among them."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from moe_layer.checkpoint.family import ModelConfig
from moe_layer.checkpoint.layout import EXPERT, Layout
from moe_layer.checkpoint.methods import scheme_of
from moe_layer.checkpoint.reading import StoredLayer
from moe_layer.checkpoint.schemes import Fp8, QuantizedWeight
from moe_layer.checkpoint.source import ADAPTER, PathLike, Source, locate, read_json
from moe_layer.checkpoint.tensors import TensorFile, Tensors
from moe_layer.errors import CheckpointError, InputError, UnsupportedError
from moe_layer.weights import blank_projections

_LAYER = re.compile(r"(.*?\blayers\.\d+\.)")
# The last projection of a dense MLP, which stands under the same name as the MoE block does in other layers.
_DENSE = "down_proj.weight"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def model_config(source: Source) -> ModelConfig:
    return ModelConfig(read_json(source.config_file), source.config_file)


class Checkpoint:
    """A folder, a file in one, or a Hub name. Opening it reads the config and the tensors' names, and no weights."""

    def __init__(self, source: PathLike | Source, revision: str | None = None) -> None:
        self.source = source if isinstance(source, Source) else locate(source, revision)
        self._model = model_config(self.source)
        self.scheme = scheme_of(self._model.quantization, self.source)
        self.config = self._model.moe
        self.tensors = Tensors(self.source)
        self._layers: dict[str, set[str]] = defaultdict(set)
        for key in self.tensors.keys:
            if match := _LAYER.match(key):
                self._layers[match[1]].add(key)

    def moe_layers(self) -> list[int]:
        """The indices of the layers that are not dense."""
        return [index for index in range(self._model.num_layers) if self._find(index)]

    def layer_keys(self) -> set[str]:
        """The stored keys of every MoE block: routers, routed experts and shared experts."""
        blocks = tuple(block for index in self.moe_layers() for block in self.layout(index).blocks)
        return {key for key in self.tensors.keys if key.startswith(blocks)}

    def other_quantized(self) -> dict[str, QuantizedWeight]:
        """The quantised linear layers outside the MoE blocks, by the key of the dense weight."""
        scheme, tensors, found = self.scheme, self.tensors, {}
        if scheme is None:
            return {}
        for key in sorted({key.rpartition(".")[0] + ".weight" for key in tensors.keys - self.layer_keys()}):
            if scheme.covers(tensors, key):
                data = tensors[scheme.keys(key, tensors.keys)[0]]
                if len(data.shape) != 2:
                    raise CheckpointError(f"{data} has the shape {list(data.shape)}, but must be a matrix.")
                found[key] = QuantizedWeight(tensors, scheme, key, scheme.dense_shape(data.shape))
        return found

    def layer(self, index: int) -> StoredLayer:
        layout = self.layout(index)
        blocks = [block for each in self._model.layouts(f"layers.{index}.") for block in each.blocks]
        if key := next((key for key in self._adapted if any(block in key for block in blocks)), None):
            raise UnsupportedError(f"{self.source} holds an adapter with {key}. Merge it into the model first.")
        return StoredLayer(self.tensors, layout, self.config)

    @cached_property
    def _adapted(self) -> list[str]:
        """The keys of the adapter that lies beside the weights, and which `from_pretrained` would apply."""
        return list(TensorFile(self.source.get(ADAPTER_WEIGHTS)).tensors) if self.source.find(ADAPTER) else []

    def layout(self, index: int) -> Layout:
        """How MoE layer `index` is stored."""
        if not 0 <= index < self._model.num_layers:
            raise InputError(f"layer_index is {index}, but {self.source} has layers 0 to {self._model.num_layers - 1}.")
        layout = self._find(index)
        if layout is None:
            raise CheckpointError(f"Layer {index} of {self.source} is dense. Its MoE layers are {self.moe_layers()}.")
        if isinstance(self.scheme, Fp8):
            self._cut_fused_scales(layout)
        return replace(layout, scheme=self.scheme)

    def _cut_fused_scales(self, layout: Layout) -> None:
        """transformers 5.27 saves each expert's FP8 weights apart, but leaves their scales in one tensor."""
        for name in blank_projections(self.config):
            keys = layout.keys[f"experts.{name}"]
            stem, per_expert, _ = keys[0].partition(EXPERT)
            if per_expert and (fused := f"{stem}{name}_scale_inv") in self.tensors.keys:
                experts = range(self.config.num_experts)
                self.tensors.cut(fused, [key.format(expert=e) + "_scale_inv" for e in experts for key in keys])

    def _find(self, index: int) -> Layout | None:
        """Tells layouts apart by the tensors' names, never by their shapes. None for a dense layer."""
        layers = [f"{prefix}layers.{index}." for prefix in self._model.prefixes]
        layer = next((layer for layer in layers if layer in self._layers), layers[0])
        stored = self._layers.get(layer, set())

        def is_stored(key: str) -> bool:
            return key in stored or (self.scheme is not None and self.scheme.keys(key, stored)[0] in stored)

        def matches(layout: Layout) -> int:
            return sum(is_stored(key) for name in layout.keys for key in layout.expand(name, 1))

        best = max(self._model.layouts(layer), key=matches)
        if matches(best):
            return best
        if any(is_stored(block + _DENSE) for block in best.blocks):
            return None
        raise CheckpointError(f"{self.source}: layer {index} is missing: there is no {best.keys['router.weight'][0]}.")
