"""Writes packed files. A file appears under its name only once it is whole and on the disk."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from moe_layer.checkpoint import layer_file
from moe_layer.checkpoint.expansion import announce
from moe_layer.checkpoint.family import DTYPES
from moe_layer.checkpoint.fingerprint import fingerprint
from moe_layer.checkpoint.layout import is_routed
from moe_layer.checkpoint.pretrained import Checkpoint, StoredModel
from moe_layer.checkpoint.source import PathLike, Source, as_path, is_json, locate
from moe_layer.checkpoint.tensors import checksum
from moe_layer.errors import CheckpointError, InputError
from moe_layer.formats import Format, Projection
from moe_layer.formats.base import chunks, scales_of
from moe_layer.layer import MoELayer
from moe_layer.layer.moe import are_one_layer
from moe_layer.layer.packed import ORDER_KEY

_BAR = "Packing [{bar:30}] {n}/{total} layers, {remaining} left"


def save_layer(layer: MoELayer, path: PathLike) -> None:
    """Writes a layer to one packed file, which `load_layer` reads. A write that fails leaves an older file whole."""
    if not isinstance(layer, MoELayer):
        raise InputError(f"save_layer takes a MoELayer, not a {type(layer).__name__}.")
    if not are_one_layer(layer.router, layer.experts, layer.shared):
        raise InputError("A part of the layer was patched or replaced by one that a file cannot describe.")
    path = as_path(path)
    if is_json(path) or os.path.isdir(path):
        raise InputError(f"Cannot save a layer as {path}. Give a file name such as layer.safetensors.")
    format = getattr(layer.experts, "format", None)
    state = _checked_state(layer, format)
    if format is not None:
        del state[f"experts.{ORDER_KEY}"]
        for name, packed in layer.experts._projections().items():
            state |= _plain_on_cpu(packed, format).named(f"experts.{name}")
    with _staged(path.parent) as stage:
        _write(state, layer_file.Description(layer.config, layer.experts.dtype, format=format), stage / path.name)


def pack(
    model: PathLike,
    out: PathLike,
    *,
    dtype: torch.dtype | None = None,
    format: str | Format | None = None,
    revision: str | None = None,
    opened_by: Callable[[Source], StoredModel] = Checkpoint,
) -> list[Path]:
    """Writes each MoE layer of a checkpoint to its own packed file in the folder `out`, one layer at a time.

    Older files are replaced only when all the new ones are written. Progress goes to stderr.
    """
    if dtype not in (None, *DTYPES.values()):
        raise InputError(f"dtype is {dtype}. A file holds {', '.join(DTYPES)}.")
    out, source = as_path(out), locate(model, revision)
    if layer_file.packed_files(source) or (source.file and layer_file.describe(source.file)):
        raise CheckpointError(f"{source} is already packed. Give the checkpoint that it was packed from.")
    checkpoint = opened_by(source)
    layers = {index: checkpoint.layer(index) for index in checkpoint.moe_layers()}
    if not layers:
        raise CheckpointError(f"{checkpoint.source} has no MoE layer.")
    for index, path in layer_file.layer_files(out).items():
        if index not in layers:
            raise CheckpointError(f"{path} belongs to another model. Remove it, or pack into another folder.")
    announce(layers.values(), dtype, format, source)
    prints = {index: fingerprint(checkpoint, index) for index in layers}
    made = {index: (dtype or stored.dtype, stored.format_for(format)) for index, stored in layers.items()}
    kinds = [(dtype, format and format.to_dict()) for dtype, format in made.values()]
    pack_id = zlib.crc32(repr((next(iter(layers.values())).layout.config.to_dict(), prints, kinds)).encode())
    with _staged(out) as stage:
        for index, stored in tqdm(layers.items(), bar_format=_BAR):
            dtype, format = made[index]
            description = layer_file.Description(
                stored.layout.config, dtype, index, format, None, prints[index], pack_id
            )
            _write(stored.state("cpu", dtype, format, plain=True), description, stage / layer_file.file_name(index))
    return [out / layer_file.file_name(index) for index in layers]


def _checked_state(layer: MoELayer, format: Format | None) -> dict[str, Tensor]:
    state, blank = layer.state_dict(), MoELayer(layer.config, device="meta", format=format)
    wanted = blank.state_dict()
    for name in sorted(state.keys() | wanted.keys()):
        if name not in state or name not in wanted or state[name].shape != wanted[name].shape:
            raise InputError(f"The layer's {name} does not match its config, so the file could not be loaded again.")
        if state[name].is_meta:
            raise InputError(f"The layer's {name} is on the meta device, so it has no data to save.")
        is_packed = name.removeprefix("experts.") in (ORDER_KEY, *dict(blank.experts.named_buffers()))
        if (dtype := layer.experts.dtype if is_packed else state[name].dtype) not in DTYPES.values():
            raise InputError(f"The layer's {name} is {dtype}. A file holds {', '.join(DTYPES)}.")
    return state


def _plain_on_cpu(packed: Projection, format: Format) -> Projection:
    plain = format.empty(packed, scales_of(packed).dtype, "cpu", plain=True)
    for run in chunks(packed.weight):
        plain.select(run).copy_(format.to_plain(packed._replace(bias=None).select(run)))
    return plain


def _write(state: dict[str, Tensor], description: layer_file.Description, path: Path) -> None:
    storages, checksums = set(), {}
    for name, tensor in state.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        state[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses tied tensors
        storages.add(storage)
        checksums[name] = [checksum(part) for part in (tensor if is_routed(name) else [tensor])]
    path.touch()
    mode = path.stat().st_mode  # safetensors may make its file private, whatever the umask
    save_file(state, path, replace(description, checksums=checksums).metadata())
    path.chmod(mode)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder inside `folder`, and on success moves its files out over any of the same names."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
        try:
            yield stage
            for path in sorted(stage.iterdir()):
                path.replace(folder / path.name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write to {folder}: {error}") from error
