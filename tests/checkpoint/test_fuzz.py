"""Seeded damage to each kind of file. It loads or raises our own error, and takes no more memory than it holds."""

import contextlib
import json
import random
import tracemalloc

import pytest

from moe_layer import MoEError, load_layer, settings
from moe_layer.checkpoint import Checkpoint, model_names, read_config
from tests.checkpoint.files import INDEX, join_file, split_file
from tests.checkpoint.test_packed import VERSION_1

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 4097, 10**6, 2**31, 2**63, 10**400, 0.5, 8.0, 1e308, float("nan"), float("inf")),
    *("", "8", "F4", "U8", "relu2", "$hidden_size", "{expert}", "a\0b", "\ud800", "x" * 5000, "..", "."),
    *([], [1, 2], [[]], [2**40, 2**40, 0], {}, {"name": []}, {"model_type": "mixtral"}),
]


def mutate_value(value, rng):
    """A copy in which one entry, at any depth, is replaced, dropped or renamed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    choice = rng.random()
    if choice < 0.8:
        value[key] = mutate_value(value[key], rng)
    elif choice < 0.9 and isinstance(value, dict):
        value[rng.choice(["text_config", "quantization_config", f"{key}.x", ""])] = value.pop(key)
    else:
        del value[key]
    return value


def mutate_bytes(data, rng):
    at = rng.randrange(rng.choice([8, len(data)]))
    return rng.choice(
        [
            data[:at],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + b"[" * 5000 + data[at:],
            data + data[at:],
        ]
    )


def mutate_json(data, rng):
    return json.dumps(mutate_value(json.loads(data), rng)).encode()


def mutate_header(data, rng):
    header, body = split_file(data)
    return join_file(mutate_value(header, rng), body)


def mutate_metadata(data, rng):
    header, body = split_file(data)
    entry = mutate_json(header["__metadata__"]["moe_layer"], rng).decode()
    return join_file(header | {"__metadata__": {"moe_layer": entry}}, body)


def fuzz(path, mutate, read, rounds):
    """Returns how many of the damaged files were refused."""
    original, rng, refused = path.read_bytes(), random.Random(0), 0
    read()
    tracemalloc.start()
    try:
        for _ in range(rounds):
            path.write_bytes(mutate(original, rng))
            try:
                read()
            except MoEError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    return refused


@pytest.mark.parametrize("name", model_names())
def test_configs(name, tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes((settings.data_folder("configs") / "models" / f"{name}.json").read_bytes())
    assert fuzz(path, mutate_json, lambda: read_config(path), 100) > 20


@pytest.mark.parametrize(
    ("name", "mutate"),
    [
        ("config.json", mutate_json),
        ("config.json", mutate_bytes),
        (INDEX, mutate_json),
        (INDEX, mutate_bytes),
        ("c.safetensors", mutate_header),
        ("c.safetensors", mutate_bytes),
    ],
)
def test_checkpoints(folder, name, mutate):
    def read():
        with contextlib.suppress(MoEError):
            Checkpoint(folder).layer_keys()
        load_layer(folder, layer_index=2)

    assert fuzz(folder / name, mutate, read, 80) > 20


@pytest.mark.parametrize("mutate", [mutate_metadata, mutate_header, mutate_bytes])
def test_packed_files(tmp_path, mutate):
    path = tmp_path / "layer.safetensors"
    path.write_bytes(VERSION_1.read_bytes())
    assert fuzz(path, mutate, lambda: load_layer(path), 300) > 100
