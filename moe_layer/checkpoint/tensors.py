"""Reads tensors, or single experts of them, from one safetensors file or from a sharded set.

The files are read, not mapped as the safetensors library does: mapped pages count towards the process's memory until
the file is closed, and a mapped tensor may be misaligned, or fault when its file is rewritten.
"""

import math
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import IOBase
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from moe_layer.checkpoint.source import (
    CONFIG,
    MAX_JSON_BYTES,
    Source,
    is_index,
    is_json,
    open_file,
    parse_json,
    read_json,
    refuse_gguf,
)
from moe_layer.errors import CheckpointError, UnsupportedError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
Stamp = tuple[int, int, int]
_LENGTH_BYTES = 8
_MAX_DIMENSIONS = 16
_WEIGHTS = "model.safetensors", "model.safetensors.index.json"


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of the dtype's name and the data, for a contiguous tensor on the CPU."""
    name = str(tensor.dtype).removeprefix("torch.")
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode()))


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk, in bytes `start` to `stop` of `file`."""

    key: str
    file: Path
    stamp: Stamp | None  # None: only the header was fetched
    dtype_name: str
    shape: tuple[int, ...]
    start: int
    stop: int
    checksums: Sequence[int] | None = None  # of each expert, or of the whole if it is read whole

    def __str__(self) -> str:
        return f"{self.key} in {self.file}"

    @property
    def is_local(self) -> bool:
        return self.stamp is not None

    @property
    def dtype(self) -> torch.dtype:
        if self.dtype_name not in _DTYPES:
            raise UnsupportedError(f"{self} has the dtype {self.dtype_name}, which cannot be read.")
        return _DTYPES[self.dtype_name]

    def read(self, index: int | None = None) -> Tensor:
        """The tensor on the CPU, or only its entry `index` along the first axis."""
        shape = self.shape if index is None else self.shape[1:]
        size = math.prod(shape)
        tensor = self.runs([(index or 0) * size], size).view(shape)
        if self.checksums is not None and checksum(tensor) not in self.checksums[index or 0 :][:1]:
            raise CheckpointError(f"{self} is damaged: it does not match its checksum. Write the file again.")
        return tensor

    def runs(self, starts: Sequence[int], size: int) -> Tensor:
        """`size` values of the flattened tensor from each of `starts`, joined."""
        step = size * self.dtype.itemsize
        data = memoryview(bytearray(len(starts) * step))
        if not data:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        with open_file(self.file) as file:
            for place, start in enumerate(starts):
                file.seek(self.start + start * self.dtype.itemsize)
                if file.readinto(data[place * step :][:step]) != step or _stamp(file) != self.stamp:
                    raise CheckpointError(f"{self.file} changed while {self.key} was being read. Load it again.")
        return torch.frombuffer(data, dtype=self.dtype)


class TensorFile:
    """The checked header of one safetensors file."""

    def __init__(self, path: Path) -> None:
        with open_file(path) as file:
            stamp = _stamp(file)
            size = stamp[1]
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            end = _LENGTH_BYTES + length
            if length > MAX_JSON_BYTES or end > size:
                raise CheckpointError(f"{path} is cut short, or is not a safetensors file.")
            header = parse_json(file.read(length), f"The header of {path}")
        metadata = header.pop("__metadata__", None)
        self.metadata: dict[str, Any] = metadata if isinstance(metadata, dict) else {}
        self.tensors = {key: _stored_tensor(key, entry, path, stamp, end) for key, entry in header.items()}
        for tensor in sorted(self.tensors.values(), key=lambda tensor: (tensor.start, tensor.stop)):
            if tensor.start != end:
                raise CheckpointError(f"The header is damaged: {tensor} does not start where the one before it ends.")
            end = tensor.stop
        if end != size:
            state = "is cut short" if size < end else "is too long"
            raise CheckpointError(f"{path} {state}: it has {size} bytes, but its header describes {end}.")


class Tensors:
    """Every tensor of a checkpoint by key. A shard is opened, or fetched, when one of its tensors is first needed."""

    def __init__(self, source: Source, checksums: Mapping[str, Sequence[int]] | None = None) -> None:
        self._source, self._checksums = source, checksums
        self._files: dict[str, dict[str, StoredTensor]] = {}
        name = weights_name(source)
        self._shards = read_index(source.get(name)) if is_index(Path(name)) else dict.fromkeys(self._open(name), name)
        self.keys = self._shards.keys()

    def _open(self, name: str) -> dict[str, StoredTensor]:
        if name not in self._files:
            if header := self._source.header(name):
                self._files[name] = {
                    key: _stored_tensor(key, entry, Path(name), None, 0) for key, entry in header.items()
                }
            else:
                self._files[name] = TensorFile(self._source.get(name)).tensors
        return self._files[name]

    def __getitem__(self, key: str) -> StoredTensor:
        if key not in self._shards:
            raise CheckpointError(f"{self._source}: the tensor {key} is missing.")
        name = self._shards[key]
        if (tensor := self._open(name).get(key)) is None:
            file = self._source.folder / name
            raise CheckpointError(f"{file}: the tensor {key} is missing, though the index places it there.")
        return tensor if self._checksums is None else replace(tensor, checksums=self._checksums.get(key, ()))

    def at_hand(self, key: str) -> bool:
        """Whether there is such a tensor, and it can be read without fetching anything."""
        with suppress(CheckpointError):
            name = self._shards.get(key, "")
            return (name in self._files or os.path.isfile(self._source.folder / name)) and self[key].key == key
        return False

    def cut(self, key: str, names: list[str]) -> None:
        """From now on, shows a 3-D tensor as that many equal runs of its rows, under those names."""
        whole = self[key]
        rows = math.prod(whole.shape[:2])
        if len(whole.shape) != 3 or rows % len(names):
            raise CheckpointError(f"{whole} has the shape {list(whole.shape)}, which is not {len(names)} matrices.")
        shard, size = self._shards.pop(key), (whole.stop - whole.start) // len(names)
        tensors, shape = self._files[shard], (rows // len(names), whole.shape[2])
        del tensors[key]
        for index, name in enumerate(names):
            start = whole.start + index * size
            tensors[name] = replace(whole, key=name, shape=shape, start=start, stop=start + size)
            self._shards[name] = shard

    def under(self, prefixes: tuple[str, ...]) -> list[StoredTensor]:
        """The tensors whose keys start with one of `prefixes`, even those that the index omits from an open shard."""
        listed = {key: self[key] for key in self.keys if key.startswith(prefixes)}
        opened = {key: t for file in self._files.values() for key, t in file.items() if key.startswith(prefixes)}
        return list((opened | listed).values())


def weights_names(source: Source, *others: str) -> Sequence[str]:
    """What a checkpoint's single file or its index may be called, in order of preference."""
    has_config = source.file or source.find(CONFIG)
    name = read_json(source.config_file).get("transformers_weights") if has_config else None
    if name is None:
        names = *_WEIGHTS, *others
        return [f".{source.variant}.".join(name.rsplit(".", 1)) for name in names] if source.variant else names
    where = f"transformers_weights in {source.config_file}"
    if not isinstance(name, str) or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(f"{where} must name a safetensors file or its index, not {name!r}.")
    _check_inside([name], where)
    return [name]


def has_weights(source: Source) -> bool:
    return any(source.find(name) or source.header(name) for name in weights_names(source))


def weights_name(source: Source, *others: str) -> str:
    """Of a checkpoint's single file, or of its index. `others` are names to try after those of safetensors."""
    if source.file and (is_index(source.file) or not is_json(source.file)):
        return source.file.name
    names = weights_names(source, *others)
    if name := next((name for name in names if source.find(name) or source.header(name)), None):
        return name
    if any(source.folder.glob("*.gguf")):
        refuse_gguf(source)
    if not names[1:]:
        raise CheckpointError(f"{source}: {names[0]}, which the config names as transformers_weights, is missing.")
    raise CheckpointError(f"{source} has neither {' nor '.join(names[:2])}. Only safetensors can be read.")


def _stamp(file: IOBase) -> Stamp:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _stored_tensor(key: str, entry: object, path: Path, stamp: Stamp | None, base: int) -> StoredTensor:
    match entry:
        case {"dtype": "F4", "shape": [*lead, int(depth)], **rest} if depth % 2 == 0:  # read as its bytes
            return _stored_tensor(key, {**rest, "dtype": "U8", "shape": [*lead, depth // 2]}, path, stamp, base)
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, stop]} if (
            len(shape) <= _MAX_DIMENSIONS
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop))
            and start <= stop
            and (dtype not in _DTYPES or stop - start == math.prod(shape) * _DTYPES[dtype].itemsize)
        ):
            return StoredTensor(key, path, stamp, dtype, tuple(shape), base + start, base + stop)
    raise CheckpointError(f"The header is damaged: {key} in {path} has no consistent dtype, shape and offsets.")


def read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise CheckpointError(f"{path} needs a 'weight_map' from tensor names to file names.")
    _check_inside(sorted(set(shards.values())), path)
    return shards


def _check_inside(names: Iterable[str], where: object) -> None:
    for name in names:
        # Judged by name, as the files of a Hub snapshot are links that lead out of it. Windows paths take both slashes.
        parsed = PureWindowsPath(name)
        if parsed.anchor or ".." in parsed.parts:
            raise CheckpointError(f"{where} points outside its folder, to {name}.")
