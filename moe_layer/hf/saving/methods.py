"""Extends three methods of transformers' models to packed experts, from when a process first has some.

They are extended on the base class, because a module cannot reach the models that hold it: `swap` may have been given
one layer, and a pickle brings its models in their own classes. A model without packed experts is served as before.
"""

import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from moe_layer.formats import Projection
from moe_layer.hf.classes import PICKLED
from moe_layer.hf.recognising import plans
from moe_layer.hf.saving.writing import prepare
from moe_layer.hf.transformers_internals import saves_only_adapter
from moe_layer.layer import PackedBuffers

OBSOLETE = object()  # what an older pickle's `save_pretrained` becomes: it was a refusal, among a model's attributes
PICKLED["save_pretrained"] = lambda: OBSOLETE


@cache
def extend_models() -> None:
    for name, ours in _METHODS.items():
        setattr(PreTrainedModel, name, _around(getattr(PreTrainedModel, name), ours))


def _around(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(stock)(lambda model, *args, **options: ours(stock, model, *args, **options))


def _packed(model: nn.Module) -> list[Projection]:
    """Tied ones count once. Offloaded ones have no address."""
    modules = (module for module in model.modules() if isinstance(module, PackedBuffers) and plans.is_experts(module))
    projections = (projection for module in modules for projection in plans.weights_of(module, plans.layout(module)))
    return list({each.weight.data_ptr() or id(each.weight): each for each in projections}.values())


def _save_pretrained(
    stock: Any, model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any,
    **options: Any,
) -> Any:  # fmt: skip
    if _packed(model) and not saves_only_adapter(model):
        state_dict = model.state_dict() if state_dict is None else state_dict
        model, state_dict = prepare(model, state_dict, options.get("save_original_format", True))
        options["save_original_format"] = False
    return stock(model, save_directory, is_main_process, state_dict, *args, **options)


def _num_parameters(stock: Any, model: Any, only_trainable: bool = False, *args: Any, **options: Any) -> int:
    packed = 0 if only_trainable else sum(math.prod(projection.shape) for projection in _packed(model))
    return stock(model, only_trainable, *args, **options) + packed


def _get_memory_footprint(stock: Any, model: Any, return_buffers: bool = True) -> int:
    """Packed experts are held as buffers, but they are weights."""
    tensors = (tensor for projection in _packed(model) for tensor in projection._replace(bias=None).tensors().values())
    return stock(model, return_buffers) + (0 if return_buffers else sum(tensor.nbytes for tensor in tensors))


def _setstate(stock: Any, model: Any, state: dict[str, Any]) -> None:
    stock(model, {name: value for name, value in state.items() if value is not OBSOLETE})


_METHODS: dict[str, Callable[..., Any]] = {
    "save_pretrained": _save_pretrained,
    "num_parameters": _num_parameters,
    "get_memory_footprint": _get_memory_footprint,
    "__setstate__": _setstate,
}
