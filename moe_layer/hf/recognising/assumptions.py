"""What a plan takes for granted: the classes, methods and settings that its modules had when it was made."""

from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from moe_layer.hf.classes import stock_class
from moe_layer.torch_internals import children, parameters

_ABSENT = object()
_SCALARS = (bool, int, float, str, type(None))
_NOT_IN_A_FORWARD = ("__init__", "__setstate__", "extra_repr", "reset_parameters", "kernel_condition")


def methods_of(module: nn.Module) -> dict[str, FunctionType]:
    """Those that the module's own class adds to `nn.Module`."""
    kind = stock_class(module)
    names = {name for base in kind.__mro__ if base not in nn.Module.__mro__ for name in vars(base)}
    found = {name: getattr(kind, name, None) for name in sorted(names) if name not in _NOT_IN_A_FORWARD}
    return {name: method for name, method in found.items() if isinstance(method, FunctionType)}


def is_stock(method: Any) -> bool:
    """Whether transformers or torch wrote it. Other code may hold a switch, which no probe would show."""
    author = getattr(method, "__globals__", {}).get("__name__", "")
    if author.startswith("kernels."):  # where that package is installed, transformers has it wrap forwards
        return is_stock(getattr(method, "__wrapped__", None))
    return author.startswith(("transformers.", "torch."))


def settings_of(module: Any) -> dict[str, Any]:
    found = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "forward"}
    return {name: value for name, value in found.items() if isinstance(value, _SCALARS) or callable(value)}


class _Assumed(NamedTuple):
    parent: int  # its place among the modules
    name: str
    kind: type | None  # None for the first, which PEFT gives a new class in each call
    methods: tuple[tuple[type, str, Any], ...]
    settings: tuple[tuple[str, Any], ...]
    absent: tuple[str, ...]  # parameters that are None


class Assumptions:
    """Of a module and those under it that `paths` names, parents first. It holds no tensor and no module."""

    def __init__(self, root: nn.Module, paths: list[str]) -> None:
        places = {path: place for place, path in enumerate(["", *paths])}
        assumed = []
        for path in places:
            module, (parent, _, name) = root.get_submodule(path), path.rpartition(".")
            names, kinds = methods_of(module), dict.fromkeys([type(module), stock_class(module)])
            # An attribute may hide a method. Wrappers of the forward come and go, so each call looks at those itself.
            settings = {name: vars(module).get(name, _ABSENT) for name in names} | settings_of(module)
            assumed.append(
                _Assumed(
                    places[parent],
                    name,
                    type(module) if path else None,
                    tuple((kind, name, getattr(kind, name)) for kind in kinds for name in names),
                    tuple(item for item in settings.items() if item[0] not in ("forward", "training")),
                    tuple(name for name, parameter in parameters(module).items() if parameter is None),
                )
            )
        self._assumed = tuple(assumed)

    def modules(self, root: nn.Module) -> list[Any] | None:
        """The root and the others, or None if anything has changed."""
        modules: list[Any] = []
        for parent, child, kind, methods, settings, absent in self._assumed:
            module: Any = root if kind is None else children(modules[parent]).get(child)
            if kind is not None and type(module) is not kind:  # LoRA and quantisation wrap or replace modules
                return None
            for owner, name, method in methods:
                if getattr(owner, name) is not method:
                    return None
            own = module.__dict__
            for name, before in settings:
                now = own.get(name, _ABSENT)
                if now is not before and not (type(now) is type(before) and type(now) in _SCALARS and now == before):
                    return None
            for name in absent:
                if parameters(module).get(name) is not None:
                    return None
            modules.append(module)
        return modules
