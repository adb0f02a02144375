"""Translates a stage's arguments to and from the tensors, numbers and strings that a torch operator can take."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args, get_type_hints

from torch import Tensor

from moe_layer import formats
from moe_layer.config import Activation, RouterConfig
from moe_layer.formats import Format

_PLAIN = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool"}
# These travel as their keys.
_READERS: dict[type, Callable[[Any], Any]] = {
    Activation: Activation.from_dict,
    RouterConfig: RouterConfig.from_dict,
    Format: formats.from_operator,
}


@functools.cache
def _parse(kind: type, key: str) -> Any:
    return _READERS[kind](ast.literal_eval(key))


class _Parameter:
    """A named tuple travels as its fields; one that is absent, as None in each."""

    def __init__(self, name: str, annotation: Any, optional: bool = False) -> None:
        self.kind, *rest = get_args(annotation) or [annotation]
        optional = optional or bool(rest)
        self.fields: list[_Parameter] = []
        if self.kind in _PLAIN or self.kind in _READERS:
            self.schema = [f"{_PLAIN.get(self.kind, 'str')}{'?' * optional} {name}"]
        else:
            self.fields = [_Parameter(f"{name}_{f}", hint, optional) for f, hint in get_type_hints(self.kind).items()]
            self.schema = [entry for field in self.fields for entry in field.schema]

    def flatten(self, value: Any) -> list[Any]:
        if value is None:
            return [None] * len(self.schema)
        if self.fields:
            return _flatten(self.fields, value)
        return [value if self.kind in _PLAIN else value._key]

    def rebuild(self, flat: Iterator[Any]) -> Any:
        if self.fields:
            values = [field.rebuild(flat) for field in self.fields]
            return None if values[0] is None else self.kind(*values)
        value = next(flat)
        return value if value is None or self.kind in _PLAIN else _parse(self.kind, value)


def _flatten(parameters: list[_Parameter], values: Sequence[Any]) -> list[Any]:
    return [flat for parameter, value in zip(parameters, values, strict=True) for flat in parameter.flatten(value)]


class Schema:
    """The operator schema that an annotated function implies."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function)
        self.parameters = [_Parameter(name, hints[name]) for name in inspect.signature(function).parameters]
        self.arguments = ", ".join(entry for parameter in self.parameters for entry in parameter.schema)
        results = get_args(hints["return"])
        self.results = f"({', '.join('Tensor' for _ in results)})" if results else "Tensor"

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        return _flatten(self.parameters, args)

    def rebuild(self, flat: Sequence[Any]) -> list[Any]:
        values = iter(flat)
        return [parameter.rebuild(values) for parameter in self.parameters]
