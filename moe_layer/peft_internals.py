"""All that we know of PEFT's insides. peft is optional and slow to import, so this never imports it."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.errors import require
from moe_layer.torch_internals import children, with_children

_LAYERS, _TUNERS = "peft.tuners.lora.layer", "peft.tuners.tuners_utils"
_MODELS, _MIXIN = "peft.peft_model", "transformers.integrations.peft"
_METHODS = {
    "inject": (_TUNERS, "BaseTuner", "inject_adapter"),
    "check_merge": (_TUNERS, "BaseTuner", "_check_merge_allowed"),
    "parameter": (_LAYERS, "ParamWrapper", "get_param"),
    "merge": (_LAYERS, "ParamWrapper", "merge"),
    "forward": (_LAYERS, "ParamWrapper", "forward"),
    "from_pretrained": (_MODELS, "PeftModel", "from_pretrained"),
    "load": (_MODELS, "PeftModel", "load_adapter"),
    "transformers_load": (_MIXIN, "PeftAdapterMixin", "load_adapter"),
}
_Method = Callable[..., Any]
_asked: set[_Method] = set()
_waiting: list[tuple[str, _Method]] = []
_extended: dict[str, _Method] = {}


def extend(**ours: _Method) -> None:
    """Puts each, once, around that one of `_METHODS`, which becomes its first argument.

    If peft has yet to be imported, that waits for its import.
    """
    if not _asked:
        sys.meta_path.insert(0, _AfterImport())
    _waiting.extend(item for item in ours.items() if item[1] not in _asked)
    _asked.update(ours.values())
    _extend_waiting()


class _AfterImport:
    """Finds peft as the later finders do, and extends it before its importer can call it."""

    def find_spec(self, name: str, *where: Any, **options: Any) -> ModuleSpec | None:
        if name != "peft":
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, *where, **options) for finder in later)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            loader.exec_module = _around(loader.exec_module, _run_and_extend)
        return spec


def _run_and_extend(run: _Method, module: ModuleType) -> None:
    run(module)
    _extend_waiting()


def _extend_waiting() -> None:
    for role, ours in tuple(_waiting):
        module, kind, name = _METHODS[role]
        ready = module == _MIXIN or hasattr(sys.modules.get(_LAYERS), "ParamWrapper")
        if not (ready and (owner := getattr(sys.modules.get(module), kind, None))):
            continue
        _waiting.remove((role, ours))
        if stock := vars(owner).get(name):  # else `is_plain_lora` is false: dense experts stay PEFT's, packed raise
            _extended[role] = method = _around(getattr(stock, "__func__", stock), ours)
            setattr(owner, name, classmethod(method) if isinstance(stock, classmethod) else method)


def _around(stock: _Method, ours: _Method) -> _Method:
    @wraps(stock)
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return ours(stock, self, *args, **options)

    return method


def has_our_forward(wrapper: nn.Module) -> bool:
    return type(wrapper).forward is _extended.get("forward")


def targets(tuner: Any, adapter_name: str, parameter: str) -> bool:
    """Whether the adapter is for the parameter of that name."""
    names = getattr(tuner.peft_config[adapter_name], "target_parameters", None) or ()
    return any(f".{parameter}".endswith(f".{name}") for name in names)


def unwrap(module: Any) -> tuple[Any, list[Any]]:
    """The module under PEFT's wrappers of its parameters, one for each, and those wrappers, innermost first."""
    wrappers: list[Any] = []
    while module is not None and "parameter_name" in module.__dict__ and "base_layer" in children(module):
        wrappers.insert(0, module)
        module = children(module)["base_layer"]
    return module, wrappers


def without_wrappers(block: Any) -> Any:
    """The block as it would be with no adapter on its experts. It shares all else with the real one."""
    experts, wrappers = unwrap(children(block).get("experts"))
    return with_children(block, children(block) | {"experts": experts}) if wrappers else block


def is_plain_lora(wrapper: Any) -> bool:
    """Whether `factors_of` says all that the wrapper adds."""
    known = len(_extended) == len(_METHODS) and hasattr(type(wrapper), "get_delta_factors")
    return known and not wrapper.lora_variant


def must_unmerge(wrapper: Any) -> bool:
    """PEFT's forward does that when a merged adapter is disabled."""
    return wrapper.disable_adapters and wrapper.merged


class _Uncast:
    """Passes for a wrapper whose parameter has the factors' own dtype, so that PEFT gives views of them."""

    def __init__(self, wrapper: Any, name: str) -> None:
        self.wrapper, self.name = wrapper, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.wrapper, attribute)

    def get_param(self) -> Any:
        return self.wrapper.lora_A[self.name].weight


def active_in(wrapper: Any) -> list[str]:
    """The adapters that a call must add."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def factors_of(wrapper: Any, name: str) -> tuple[Tensor, Tensor, float]:
    """`scale * left @ right` has the parameter's shape."""
    return type(wrapper).get_delta_factors(_Uncast(wrapper, name), name)


def scattered_factor(wrapper: Any, name: str) -> Any:
    """The matrix in whose rows the experts alternate. In its transpose, each expert's ranks would be whole rows."""
    return wrapper.lora_B[name].weight


def move_factors(wrapper: Any, device: torch.device) -> None:
    for factor in (*wrapper.lora_A.values(), *wrapper.lora_B.values()):
        if not factor.weight.is_meta:
            factor.to(device)


def as_stored(wrapper: Any, left: Tensor, right: Tensor) -> dict[str, Tensor]:
    """The wrapper's tensors in a saved adapter, for which `factors_of` would give these."""
    require("peft", wrapper, "_did_swap_in_out_features")
    a, b = (right, left) if wrapper._did_swap_in_out_features else (left.mT, right.mT)
    return {"lora_A.weight": a.flatten(0, 1), "lora_B.weight": b.permute(1, 2, 0).flatten(1)}


def rank_and_alpha(config: Any, path: str) -> tuple[int, float]:
    """What a LoRA's config gives the module at `path`."""
    key_in = sys.modules["peft.utils.other"].get_pattern_key
    ranks, alphas = config.rank_pattern or {}, config.alpha_pattern or {}
    return ranks.get(key_in(ranks, path), config.r), alphas.get(key_in(alphas, path), config.lora_alpha)


def scale_divisor(config: Any, rank: int) -> float:
    """A LoRA's scale is its alpha over this."""
    return rank**0.5 if config.use_rslora else rank
