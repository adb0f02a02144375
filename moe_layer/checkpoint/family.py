"""The recipes in configs/families: from a config.json to a MoEConfig, and to the names of a layer's tensors."""

import functools
import json
import math
import re
import tomllib
from collections.abc import Callable
from typing import Any

import torch

from moe_layer import settings
from moe_layer.checkpoint.layout import EXPERT, UNFUSED, Layout
from moe_layer.config import MoEConfig
from moe_layer.errors import CheckpointError, ConfigError, UnsupportedError

Table = dict[str, Any]
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_MAX_WIDTH = 2**22  # far beyond any model, and small enough that no tensor's size in bytes overflows
# By the key's ending. transformers builds a list or a module for each layer, expert or label before it reads a weight.
_MOST = {
    r"(?<!window_)layers|^n_layer|blocks|depth|dense_replace": 2**10,
    r"experts|labels|heads": 2**16,
    r"(hidden|intermediate|vocab)_size|head_dim": 2**28,
}


def check_sizes(values: Table, where: object) -> None:
    """Refuses the config.json of any family if, at any depth, it has a size that no model has."""
    entries = list(values.items())
    for key, value in entries:
        if isinstance(value, dict | list):
            entries += value.items() if isinstance(value, dict) else ((key, entry) for entry in value)
        for ending, most in _MOST.items() if isinstance(value, int) else ():
            if value > most and re.search(f"({ending})$", key):
                raise CheckpointError(f"{where}: {key} is {value}, but may be at most {most}.")


def config_from_fields(fields: Any, where: object) -> MoEConfig:
    """`MoEConfig.from_dict`, with errors that name `where`."""
    try:
        config = MoEConfig.from_dict(fields)
    except (ConfigError, OverflowError) as error:
        raise CheckpointError(f"{where}: {error}.") from error
    for name in ("hidden_size", "intermediate_size", "shared_intermediate_size"):
        if getattr(config, name) > _MAX_WIDTH:
            raise CheckpointError(f"{where}: {name} is {getattr(config, name)}, but may be at most {_MAX_WIDTH}.")
    return config


@functools.cache
def families() -> dict[str, Table]:
    """Each known model_type's recipe, with its bases merged in."""
    folder = settings.data_folder("configs") / "families"
    files = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.toml"))}

    def complete(table: Table) -> Table:
        return _merge(complete(files[table["base"]]), table) if "base" in table else table

    return {model_type: complete(table) for table in files.values() for model_type in table.get("model_types", ())}


def _merge(base: Table, changes: Table) -> Table:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


class ModelConfig:
    """The contents of a config.json, read by its family's recipe. Errors name `where`."""

    def __init__(self, outer: Table, where: object) -> None:
        self._where = where
        self._values: Table = outer["text_config"] if isinstance(outer.get("text_config"), dict) else outer
        names = (table.get(key) for table in (outer, self._values) for key in ("dtype", "torch_dtype"))
        self.dtype = next((DTYPES[name] for name in names if isinstance(name, str) and name in DTYPES), None)
        model_type = self._values.get("model_type") or outer.get("model_type")
        if not isinstance(model_type, str) or model_type not in families():
            known = ", ".join(sorted(families()))
            raise CheckpointError(f"{where}: unknown family, with model_type {model_type!r}. Known families: {known}.")
        self._family = families()[model_type]
        self.prefixes: list[str] = self._family["prefixes"]
        self.num_layers: int = self._count("$num_hidden_layers")
        self.moe: MoEConfig = config_from_fields(self._resolve(self._recipe()), where)
        check_sizes(outer, where)

    def layout(self, layer: str, is_stored: Callable[[str], bool]) -> Layout:
        """Of the layer whose keys start with `layer`. Spellings are told apart by names, never by shapes."""
        spellings: dict[str, list[tuple[str, ...]]] = {}
        for table in (self._family["tensors"], self._family["other_tensors"]):
            for name, keys in table.items():
                spellings.setdefault(name, []).append((keys,) if isinstance(keys, str) else tuple(keys))
        blocks = dict.fromkeys(keys[0].split(".")[0] for options in spellings.values() for keys in options)
        for name in spellings.keys() & UNFUSED:
            spellings[name] += [tuple(f"{b}.experts.{key}" for key in keys) for b in blocks for keys in UNFUSED[name]]
        chosen = {
            name: max(options, key=lambda keys: sum(is_stored(layer + key) for key in keys))
            for name, options in spellings.items()
        }
        return Layout(
            self.moe,
            keys={name: tuple(layer + key for key in keys) for name, keys in chosen.items()},
            blocks=tuple(f"{layer}{block}." for block in blocks),
            transposed=frozenset(name for name in self._family.get("transposed", ()) if EXPERT not in chosen[name][0]),
            interleaved=frozenset(name for name in self._family.get("interleaved", ()) if not chosen[name][1:]),
        )

    def _recipe(self) -> Table:
        recipe: Table = {}
        for key, cases in self._family["cases"].items():
            value = self._value(key)
            case = value if isinstance(value, str) else json.dumps(value)
            if case not in cases:
                raise UnsupportedError(f"{self._where}: {key} is {case}, but only {', '.join(cases)} can be loaded.")
            recipe = _merge(recipe, cases[case])
        return _merge(recipe, self._family["config"])

    def _resolve(self, recipe: object) -> Any:
        """Puts values in place of each "$key", and products in place of lists."""
        if isinstance(recipe, dict):
            return {name: self._resolve(entry) for name, entry in recipe.items()}
        if isinstance(recipe, list):
            return math.prod(self._count(entry) for entry in recipe)
        if isinstance(recipe, str) and recipe.startswith("$"):
            return self._value(recipe[1:])
        return recipe

    def _count(self, reference: str) -> int:
        value = self._resolve(reference)
        if type(value) is not int or value < 0:
            raise CheckpointError(f"{self._where}: {reference[1:]} must be a whole number, not {value!r}.")
        return value

    def _value(self, key: str) -> object:
        alias = self._family.get("aliases", {}).get(key)
        given = [self._values[name] for name in (key, alias) if name in self._values]
        if len(given) == 2 and given[0] != given[1]:
            raise CheckpointError(f"{self._where}: {key} is {given[0]!r}, but its synonym {alias} is {given[1]!r}.")
        value = given[0] if given else self._family["defaults"].get(key)
        if value is None or isinstance(value, list | dict):
            raise CheckpointError(f"{self._where}: {key} needs a single value.")
        return value
