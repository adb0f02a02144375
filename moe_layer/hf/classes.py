"""Puts our forward in front of a module's own, by giving the module a subclass of its class.

The module keeps its children, parameters and names, so copying and pickling work and the model gains no cycle.
"""

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

from torch import nn

from moe_layer.hf.transformers_internals import sharding_cells

PICKLED: dict[str, Callable[..., Any]] = {}  # what `unpickle` can make. Files hold these names, so none may change


def unpickle(name: str, *args: Any) -> Any:
    """The one name of ours that the pickle of a swapped model holds. It is not for calling."""
    return PICKLED[name](*args)


class Swapped(nn.Module):
    """The first base of every class that we give a module of transformers'; the second is the module's own."""

    _pickled_as: str

    def __init_subclass__(cls, pickled_as: str = "") -> None:
        super().__init_subclass__()
        if pickled_as:
            cls._pickled_as, PICKLED[pickled_as] = pickled_as, partial(blank, cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unpickle, (self._pickled_as, stock_class(self)), self.__getstate__()


@cache
def _subclass(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {"__module__": stock.__module__})


def blank(ours: type, stock: type) -> nn.Module:
    return object.__new__(_subclass(ours, stock))


def stock_class(module: nn.Module) -> Any:
    return type(module).__bases__[1] if isinstance(module, Swapped) else type(module)


def set_class(module: Any, ours: type | None) -> None:
    """With None, takes our forward away."""
    before = type(module).forward
    module.__class__ = stock_class(module) if ours is None else _subclass(ours, stock_class(module))
    bound = MethodType(type(module).forward, module)
    # accelerate keeps the old forward in an attribute, and transformers inside its wrapper.
    vars(module).update({name: bound for name, old in vars(module).items() if getattr(old, "__func__", None) is before})
    for cell in sharding_cells(module):
        if getattr(cell.cell_contents, "__func__", None) is before:
            cell.cell_contents = bound
