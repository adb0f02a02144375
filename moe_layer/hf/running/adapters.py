"""PEFT's LoRA on the experts' parameters: PEFT holds and controls the factors, and our forward adds their products.

PEFT's own forward adds a delta to a dense parameter, and it overlooks packed experts, which are buffers. So
`attaching` puts `forward`, `merge` and `check_merge` around PEFT's, which they take as `stock`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer import peft_internals as peft
from moe_layer.errors import UnsupportedError
from moe_layer.hf.accelerate_internals import execution_device, wraps_own_forward
from moe_layer.hf.classes import Swapped
from moe_layer.hf.recognising import plans
from moe_layer.hf.recognising.assumptions import is_stock
from moe_layer.hf.recognising.fp8 import is_fp8
from moe_layer.hf.running import experts as routed
from moe_layer.hf.running.factors import low_ranks_of
from moe_layer.hf.transformers_internals import implementation_of
from moe_layer.layer import PackedBuffers
from moe_layer.ops.choice import lacks_adapter_kernels
from moe_layer.torch_internals import has_hooks, member


def is_ours(module: Any) -> bool:
    if not plans.is_experts(module):
        return False
    if isinstance(module, Swapped) or plans.is_llama4(module):
        return isinstance(module, Swapped)
    return implementation_of(module.config) == routed.IMPLEMENTATION


def is_packed(module: Any) -> bool:
    return (isinstance(module, PackedBuffers) or is_fp8(module)) and is_ours(module)


def device_of(experts: Any) -> torch.device:
    """Where they compute."""
    placed = cache.device if (cache := plans.cache_of(experts)) else execution_device(experts)
    return member(experts, "down_proj").device if placed is None else torch.device(placed)


def obstacle(experts: Any, wrappers: Iterable[Any]) -> str | None:
    """Why our forward cannot add what those wrappers hold."""
    own = isinstance(experts, Swapped) or is_stock(type(experts).forward)
    if not own or ("forward" in experts.__dict__ and not wraps_own_forward(experts)):
        return "parallelism or another library wraps the forward of experts that have an adapter"
    if lacks_adapter_kernels(plans.dtype_of(experts), device_of(experts)):
        return "a build ahead of time holds no kernels for adapters, and they cannot be compiled here"
    for wrapper in wrappers:
        if wrapper.parameter_name not in (plans.layout(experts).gate_up, "down_proj"):
            return f"an adapter on `{wrapper.parameter_name}` does not run in our kernels"
        if not peft.is_plain_lora(wrapper):
            return "this variant of LoRA, or this release of peft, does not run in our kernels"
    return None


def refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"cannot apply the adapter on {name}: {reason}, and PEFT cannot read packed experts")


def may_skip(experts: Any, wrappers: list[Any]) -> bool:
    """Whether calls of the wrappers would do no more than hand `low_ranks_of` to the experts."""
    for wrapper in wrappers:
        watched = has_hooks(wrapper) or "forward" in wrapper.__dict__ or not peft.has_our_forward(wrapper)
        if watched or peft.must_unmerge(wrapper):
            return False
    return obstacle(experts, wrappers) is None


def forward(stock: Any, wrapper: Any, x: Tensor, *routing: Any, **options: Any) -> Any:
    experts, _ = peft.unwrap(wrapper)
    if not is_ours(experts) or peft.must_unmerge(wrapper) or "adapter_names" in options:  # PEFT refuses the last
        return stock(wrapper, x, *routing, **options)
    dense_layout = plans.is_llama4(experts) and not routing
    if reason := "the block sends every token to every expert" if dense_layout else obstacle(experts, [wrapper]):
        if is_packed(experts) and peft.active_in(wrapper):
            raise refusal(wrapper.parameter_name, reason)
        return stock(wrapper, x, *routing, **options)
    low_ranks = low_ranks_of(experts, [wrapper], options.pop("low_ranks", None))
    return wrapper.base_layer(x, *routing, **options, **{"low_ranks": low_ranks} if low_ranks else {})


def _refuse_to_merge(module: nn.Module) -> None:
    for name, each in module.named_modules():
        experts, wrappers = peft.unwrap(each)
        if wrappers and is_packed(experts):
            raise UnsupportedError(
                f"cannot merge the adapter on {name or 'experts'}.{each.parameter_name}: packed experts would round "
                "it away. Leave it unmerged, or merge it into the dense model and quantise that"
            )


def check_merge(stock: Any, tuner: Any) -> None:
    """It comes before any layer is merged."""
    _refuse_to_merge(tuner.model)
    stock(tuner)


def merge(stock: Any, wrapper: Any, *args: Any, **options: Any) -> None:
    _refuse_to_merge(wrapper)
    stock(wrapper, *args, **options)
