"""Loads a layer, or only its config, from any source that we know."""

import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from moe_layer import settings
from moe_layer.checkpoint import layer_file
from moe_layer.checkpoint.budget import Budget, ExpertCache, parse
from moe_layer.checkpoint.caching import Planned, allot, cache_device, suggesting_cache
from moe_layer.checkpoint.expansion import announce
from moe_layer.checkpoint.layout import is_routed
from moe_layer.checkpoint.pretrained import Checkpoint, model_config
from moe_layer.checkpoint.reading import Share, StoredLayer
from moe_layer.checkpoint.source import PathLike, Source, as_path, locate
from moe_layer.config import MoEConfig
from moe_layer.errors import CheckpointError, InputError
from moe_layer.formats import Format
from moe_layer.formats.base import Device
from moe_layer.layer import MoELayer


def _model_files() -> dict[str, Path]:
    return {path.stem: path for path in (settings.data_folder("configs") / "models").glob("*.json")}


def model_names() -> list[str]:
    """The models whose shapes are built in."""
    return sorted(_model_files())


def read_config(name_or_path: PathLike, *, revision: str | None = None) -> MoEConfig:
    """The config of a model's MoE layers. No weights are read or fetched.

    `name_or_path` is a built-in name such as "qwen3-30b", a config.json, a checkpoint, a packed file or a Hub name.
    A built-in name wins over a folder of that name, which "./qwen3-30b" reaches.
    """
    source = locate(built_in(name_or_path), revision)
    file = source.file or next(iter(layer_file.packed_files(source).values()), None)
    description = layer_file.describe(file) if file else None
    return _whole_layer(description, source) if description else model_config(source).moe


def built_in(name_or_path: PathLike) -> PathLike:
    """The config file that a built-in name stands for. Anything else stays."""
    path = as_path(name_or_path)
    if isinstance(name_or_path, str) and "/" not in name_or_path:
        if name_or_path in _model_files():
            return _model_files()[name_or_path]
        if not os.path.exists(path):
            raise CheckpointError(f"{name_or_path} is neither a path nor one of: {', '.join(model_names())}.")
    return name_or_path


def _whole_layer(description: layer_file.Description, source: Source) -> MoEConfig:
    if not isinstance(description.config, MoEConfig):
        raise CheckpointError(f"{source} holds routed experts but no router. Give it to load_model, as `experts`.")
    return description.config


def load_layer(
    path_or_hub_id: PathLike,
    layer_index: int | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    format: str | Format | None = None,
    batch_invariant: bool = False,
    revision: str | None = None,
    expert_cache: ExpertCache = None,
    fp8_activations: bool = False,
) -> MoELayer:
    """Loads one MoE layer from a Hugging Face checkpoint or from packed files.

    `path_or_hub_id` is a folder, a file in one, or a Hub name, of which only the layer's shards are fetched.
    `layer_index` counts all of the model's layers, and may be left out where there is only one MoE layer.
    `dtype` and `format` default to the stored ones: quantised experts stay packed, and with a `format`, as for
    `quantize`, each expert is quantised as it is read. `revision` picks a branch, tag or commit on the Hub.
    With `expert_cache`, the routed experts stay in host memory, and `device` holds that much of them: bytes, a size
    such as "12GiB", a fraction of them, or "auto". `batch_invariant` and `fp8_activations` are as for `MoELayer`.
    """
    budget = parse(expert_cache)
    stored, dtype = _stored_layer(path_or_hub_id, layer_index, dtype, format, revision)
    flags: dict[str, Any] = {"batch_invariant": batch_invariant, "fp8_activations": fp8_activations}
    if budget is not None:
        return _read_cached(stored, budget, device, dtype, stored.format_for(format), flags)
    with suggesting_cache(f"The layer of {path_or_hub_id}"):
        return stored.read(device=device, dtype=dtype, format=format, **flags)


def _read_cached(
    stored: StoredLayer, budget: Budget, place: Device, dtype: torch.dtype, format: Format | None, flags: dict[str, Any]
) -> MoELayer:
    config, device = stored.layout.config, cache_device(place)
    assert isinstance(config, MoEConfig)
    others = sum(math.prod(shape) for name, shape in stored.layout.shapes.items() if not is_routed(name))
    planned = Planned(stored, dtype, format, config.router.top_k)
    room, slots, _ = allot(budget, {"": planned}, {"": device}, {device: others * dtype.itemsize}, {})[""]
    layer = stored.read(device=device, dtype=dtype, format=format, room=room, **flags)
    layer.experts.keep_on_host(slots, device)
    return layer


def load_share(
    path_or_hub_id: PathLike,
    layer_index: int | None,
    share: Share,
    *,
    dtype: torch.dtype | None,
    revision: str | None,
    **options: Any,
) -> MoELayer:
    """`load_layer`, reading only that share of the routed experts. The layer cannot run on its own without the rest."""
    stored, dtype = _stored_layer(path_or_hub_id, layer_index, dtype, options.get("format"), revision)
    return stored.read(dtype=dtype, share=share, **options)


def _stored_layer(
    path_or_hub_id: PathLike,
    layer_index: int | None,
    dtype: torch.dtype | None,
    format: str | Format | None,
    revision: str | None,
) -> tuple[StoredLayer, torch.dtype]:
    """The layer, checked, and the dtype that it loads in."""
    if layer_index is not None and type(layer_index) is not int:
        raise InputError(f"layer_index must be an int, not {layer_index!r}.")
    source = locate(path_or_hub_id, revision)
    if files := layer_file.packed_files(source):
        index = _only(files, source) if layer_index is None else layer_index
        if index not in files:
            raise InputError(f"layer_index is {index}, but {source} holds the layers {list(files)}.")
        source = Source(source.folder, files[index])

    if source.file and (description := layer_file.describe(source.file)):
        if None not in (layer_index, description.layer_index) and layer_index != description.layer_index:
            raise InputError(f"layer_index is {layer_index}, but {source} holds layer {description.layer_index}.")
        _whole_layer(description, source)
        stored = description.layer(source.file)
        dtype = dtype or description.dtype
    else:
        checkpoint = Checkpoint(source)
        stored = checkpoint.layer(_only(checkpoint.moe_layers(), source) if layer_index is None else layer_index)
    announce([stored], dtype, format, source)
    return stored, dtype or stored.dtype


def _only(layers: Collection[int], source: Source) -> int:
    if len(layers) != 1:
        raise InputError(f"{source} has the MoE layers {list(layers)}. Choose one with layer_index.")
    return next(iter(layers))
