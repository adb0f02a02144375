"""Writes packed files. A file appears under its name only once it is whole and on the disk."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moe_layer import formats
from moe_layer.checkpoint import layer_file
from moe_layer.checkpoint.family import DTYPES
from moe_layer.checkpoint.pretrained import Checkpoint
from moe_layer.checkpoint.source import PathLike, as_path, is_json
from moe_layer.errors import CheckpointError, InputError
from moe_layer.formats import Format, Projection
from moe_layer.formats.base import chunks, scales_of
from moe_layer.layer import MoELayer
from moe_layer.layer.moe import are_one_layer
from moe_layer.layer.packed import ORDER_KEY

_BAR_WIDTH = 30


def save_layer(layer: MoELayer, path: PathLike) -> None:
    """Writes a layer to one packed file, which `load_layer` reads. A write that fails leaves an older file whole."""
    if not isinstance(layer, MoELayer):
        raise InputError(f"save_layer takes a MoELayer, not a {type(layer).__name__}.")
    if not are_one_layer(layer.router, layer.experts, layer.shared):
        raise InputError("A part of the layer was patched or replaced by one that a file cannot describe.")
    path = as_path(path)
    if is_json(path) or os.path.isdir(path):
        raise InputError(f"Cannot save a layer as {path}. Give a file name such as layer.safetensors.")
    with _staged(path.parent) as stage:
        _write(layer, stage / path.name)


def pack(
    model: PathLike,
    out: PathLike,
    *,
    dtype: torch.dtype | None = None,
    format: str | Format | None = None,
    revision: str | None = None,
) -> list[Path]:
    """Writes each MoE layer of a checkpoint to its own packed file in the folder `out`, one layer at a time.

    Older files are replaced only when all the new ones are written. Progress goes to stderr.
    """
    out, checkpoint = as_path(out), Checkpoint(model, revision)
    layers = {index: checkpoint.layer(index) for index in checkpoint.moe_layers()}
    if not layers:
        raise CheckpointError(f"{checkpoint.source} has no MoE layer.")
    for index, path in layer_file.layer_files(out).items():
        if index not in layers:
            raise CheckpointError(f"{path} belongs to another model. Remove it, or pack into another folder.")
    format = formats.for_layer(checkpoint.config, format, checkpoint.scheme.format if checkpoint.scheme else None)
    with _staged(out) as stage:
        _show_progress(0, len(layers))
        for done, (index, stored) in enumerate(layers.items(), start=1):
            layer = stored.read(device="cpu", dtype=dtype, format=format)
            _write(layer, stage / layer_file.file_name(index), index)
            del layer  # or two would be in memory while the next is read
            _show_progress(done, len(layers))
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


def _write(layer: MoELayer, path: Path, layer_index: int | None = None) -> None:
    format = getattr(layer.experts, "format", None)
    state = _checked_state(layer, format)
    if format is not None:
        del state[f"experts.{ORDER_KEY}"]
        for name, packed in layer.experts._projections().items():
            state |= _plain_on_cpu(packed, format).named(f"experts.{name}")
    description = layer_file.Description(layer.config, layer.experts.dtype, layer_index, format)
    path.touch()
    mode = path.stat().st_mode  # safetensors may make its file private, whatever the umask
    save_file({name: tensor.cpu().contiguous() for name, tensor in state.items()}, path, description.metadata())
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


def _show_progress(done: int, total: int) -> None:
    bar = "#" * (_BAR_WIDTH * done // total)
    end = "\r" if done < total and sys.stderr.isatty() else "\n"
    print(f"Packing [{bar:<{_BAR_WIDTH}}] {done}/{total} layers", end=end, file=sys.stderr, flush=True)
