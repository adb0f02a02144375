"""The packed format: one layer's state dict in a safetensors file, described by one metadata entry.

docs/checkpoints.md specifies it. Files of version 1 must load in every later release.
"""

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import Any

import torch

from moe_layer import formats
from moe_layer.checkpoint.family import DTYPES, config_from_fields
from moe_layer.checkpoint.fingerprint import Fingerprint
from moe_layer.checkpoint.layout import ExpertsConfig, Layout, parameter_shapes
from moe_layer.checkpoint.reading import StoredLayer
from moe_layer.checkpoint.source import PathLike, Source, as_path, is_json, parse_json
from moe_layer.checkpoint.tensors import TensorFile, Tensors, weights_names
from moe_layer.config import MoEConfig
from moe_layer.errors import CheckpointError, ConfigError
from moe_layer.formats import Format

VERSION = 1
_ENTRY = "moe_layer"  # a single entry, as safetensors writes several in a random order
_DENSE = {"name": "dense"}
_OPTIONAL = ("checksums", "fingerprint", "pack_id")
_GUARDED = ("version", "config", "dtype", "weight_format", "layer_index", *_OPTIONAL)
_LAYER_FILE = re.compile(r"layer-([0-9]{5})\.safetensors")


@dataclasses.dataclass(frozen=True)
class Description:
    """What a packed file says about its layer."""

    config: MoEConfig | ExpertsConfig
    dtype: torch.dtype  # of the layer's input and output
    layer_index: int | None = None  # in the model that it came from
    format: Format | None = None  # of the routed experts
    checksums: dict[str, list[int]] | None = None  # of each tensor; of each expert in it, if it is the routed experts'
    fingerprint: Fingerprint | None = None  # of the layer in the checkpoint that it was packed from
    pack_id: int | None = None  # the same in all files that were packed from one source with the same options

    def metadata(self) -> dict[str, str]:
        fields = {
            "version": VERSION,
            "config": self.config.to_dict(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "weight_format": _DENSE if self.format is None else self.format.to_dict(),
            "layer_index": self.layer_index,
            **{name: getattr(self, name) for name in _OPTIONAL},
        }
        return {_ENTRY: json.dumps(fields | {"crc": _crc(fields)})}

    def layer(self, path: Path) -> StoredLayer:
        """The layer in the file that this describes."""
        keys = {name: (name,) for name in parameter_shapes(self.config)}
        layout = Layout(self.config, keys, blocks=("",), format=self.format)
        return StoredLayer(Tensors(Source(path.parent, path), self.checksums), None, layout, self.dtype)


def describe(path: Path) -> Description | None:
    """Reads a file's description. None for a config, an index, or a safetensors file that is not packed."""
    if is_json(path) or not isinstance(entry := TensorFile(path).metadata.get(_ENTRY), str):
        return None
    fields = parse_json(entry, f"The metadata of {path}")
    version, weight_format, dtype, index = map(fields.get, ("version", "weight_format", "dtype", "layer_index"))
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{path} has no valid format version: {version!r}.")
    if version > VERSION:
        raise CheckpointError(f"{path} has format version {version}; this release reads {VERSION}. Upgrade moe_layer.")
    try:
        format = None if weight_format == _DENSE else formats.from_dict(weight_format)
    except ConfigError as error:
        raise CheckpointError(f"{path} has the weight format {weight_format!r}: {error}. Upgrade moe_layer.") from error
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise CheckpointError(f"{path} has the dtype {dtype!r}; it must be one of {', '.join(DTYPES)}.")
    if index is not None and (type(index) is not int or index < 0):
        raise CheckpointError(f"{path} has no valid layer_index: {index!r}.")
    config = _config(fields.get("config"), path)
    if fields.keys() & {"crc", *_OPTIONAL} and fields.get("crc") != _crc(fields):
        raise CheckpointError(f"{path} is damaged: its description does not match its checksum. Write it again.")
    return Description(config, DTYPES[dtype], index, format, *map(fields.get, _OPTIONAL))


def _config(fields: Any, path: Path) -> MoEConfig | ExpertsConfig:
    if not (isinstance(fields, dict) and "module" in fields):
        return config_from_fields(fields, path)
    if {name: type(value) for name, value in fields.items()} != ExpertsConfig.__annotations__:
        raise CheckpointError(f"{path} does not describe its experts as this release does: {fields}.")
    return ExpertsConfig(**fields)


def _crc(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([fields.get(name) for name in _GUARDED], sort_keys=True).encode())


def file_name(layer_index: int) -> str:
    return f"layer-{layer_index:05d}.safetensors"


def layer_files(folder: Path) -> dict[int, Path]:
    """The files in a folder that are named as `pack` names them, by layer."""
    matches = (_LAYER_FILE.fullmatch(path.name) for path in sorted(folder.glob("layer-*")))
    return {int(match[1]): folder / match[0] for match in matches if match}


def packed_layers(folder: PathLike) -> dict[int, Path]:
    """The files that `pack` wrote into a folder, by the layer's index in its model."""
    if as_path(folder).is_file():
        raise CheckpointError(f"{folder} is a file. Give the folder that `moe-layer pack` wrote.")
    files = layer_files(as_path(folder))
    if not files:
        raise CheckpointError(f"{folder} holds no packed layers. `moe-layer pack MODEL {folder}` writes them.")
    packs = {}
    for index, path in files.items():
        description = describe(path)
        if description is None or description.layer_index not in (index, None):
            raise CheckpointError(f"{path} is not a packed file of layer {index}.")
        if description.layer_index is not None:  # otherwise `save_layer` wrote it, and it was put here on purpose
            packs[description.pack_id] = path.name
    if len(packs) > 1:
        raise CheckpointError(
            f"{folder} mixes files of different packs, such as {' and '.join(packs.values())}, as an interrupted "
            "`moe-layer pack` leaves them. Pack the model again."
        )
    return files


def packed_files(source: Source) -> dict[int, Path]:
    """The layers of a folder that `pack` wrote. Empty for any other source, even a checkpoint with such files in it."""
    if source.file or not layer_files(source.folder) or any(map(source.find, weights_names(source))):
        return {}
    return packed_layers(source.folder)
