"""Copies of a model that share its weights, so that it can be run in several ways and stay as it is."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_layer.formats import Format
from moe_layer.hf.classes import set_class
from moe_layer.hf.recognising import plans
from moe_layer.hf.recognising.plans import alternating
from moe_layer.hf.running.cached_module import OurModule
from moe_layer.hf.swapping import restore
from moe_layer.ops.fused import with_fp8
from moe_layer.torch_internals import buffers, parameters
from moe_layer.weights import ExpertWeights, uses_fp8


class _SharedTensors(TorchFunctionMode):
    """A memo cannot name packed data, which a module hands to `deepcopy` as new views."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


def twin_of(model: Any) -> Any:
    """It shares the expert caches too, which would otherwise take their budget twice."""
    with _SharedTensors():
        twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for name, module in model.named_modules():
        if cache := plans.cache_of(module):
            twin.get_submodule(name).cache = cache
    return twin


def stock_twin(model: Any) -> Any:
    """It runs transformers' code alone. For each call, packed or cached experts become dense ones like its tokens."""
    twin, rounds = twin_of(model), False
    for name, module in twin.named_modules():
        if isinstance(module, OurModule):
            weights = plans.weights_of(module, plans.layout(module))
            fp8 = _fp8_rule(twin, name) if module.fp8_activations else None
            rounds |= fp8 is not None or (weights.down.format is not None and weights.down.format.fp8_tokens)
            vars(module).pop("cache", None)
            set_class(module, None)
            parameters(module).clear()
            buffers(module).clear()
            vars(module)["forward"] = partial(_dense_forward, module, weights, fp8)
    restore(twin)
    if rounds:  # in this one, `_RoundedInputs` knows every product
        twin.set_experts_implementation("eager")
    return twin


def _fp8_rule(model: Any, name: str) -> Callable[..., bool]:
    """Whether ours would have FP8 activations, given the arguments that stock passes to the experts `name`."""
    module = model.get_submodule(name)
    count, invariant = len(module.down_proj), module._moe_layer_plan.batch_invariant
    if plans.is_llama4(module):  # each expert is given every token
        top_k = model.get_submodule(name.rpartition(".")[0]).top_k
        return lambda x: uses_fp8(len(x) // count, top_k, count, invariant)
    return lambda x, ids, _: uses_fp8(len(x), ids.shape[1], count, invariant)


def _dense_forward(
    module: nn.Module, weights: ExpertWeights, fp8: Callable[..., bool] | None, x: Tensor, *routing: Tensor
) -> Tensor:
    if fp8 and x.dtype != torch.float32 and fp8(x, *routing):
        weights = with_fp8(weights)
    plan, dense = plans.layout(module), {}
    for name, packed in zip((plan.gate_up, "down_proj"), weights, strict=True):
        halves = packed.halves if plan.interleaved and not packed.interleaved else 1
        count, rows, depth = packed.shape
        dense[name] = x.new_empty((count, depth, rows) if plan.transposed else (count, rows, depth))
        for index, target in enumerate(dense[name].mT if plan.transposed else dense[name]):
            expert = packed.select(index).map(lambda tensor: tensor.to(x.device))
            target.copy_(alternating(expert.dequantize().detach()[None], halves)[0])
        if packed.bias is not None:
            dense[f"{name}_bias"] = alternating(packed.bias, halves).to(x)
    parameters(module).update(dense)
    try:
        with _RoundedInputs(None if x.dtype == torch.float32 else weights.down.format):
            return type(module).forward(module, x, *routing)
    finally:
        parameters(module).clear()


class _RoundedInputs(TorchFunctionMode):
    """Gives stock's products their inputs as the format's own would see them, so that both sides pay for that."""

    def __init__(self, format: Format | None) -> None:
        super().__init__()
        self._format = format

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._format is not None and function.__name__ in ("linear", "matmul", "bmm"):
            args = self._format.round_input(args[0].float()).to(args[0].dtype), *args[1:]
        return function(*args, **kwargs or {})
