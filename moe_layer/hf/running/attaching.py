"""Attaching an adapter by PEFT's or transformers' own calls: it reaches packed experts, and it is whole or undone."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer import peft_internals as peft
from moe_layer.errors import CheckpointError
from moe_layer.hf.recognising import plans
from moe_layer.hf.running import adapters
from moe_layer.layer import PackedBuffers
from moe_layer.torch_internals import parameters
from moe_layer.weights import PROJECTIONS


def extend_peft() -> None:
    """For any model but one whose experts we run, the methods do what they did."""
    peft.extend(
        inject=_inject, parameter=_parameter, from_pretrained=_from_pretrained, load=_load,
        transformers_load=_transformers_load, check_merge=adapters.check_merge, merge=adapters.merge,
        forward=adapters.forward,
    )  # fmt: skip


def _refill(members: Any, values: Any) -> None:
    members.clear()
    members.extend(values) if isinstance(members, list) else members.update(values)


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    """Restores each module's attributes, children and tensors, but not values that were written in place."""
    states = [vars(module) for module in model.modules()]
    held = [value for state in states for value in state.values() if isinstance(value, dict | list | set)]
    before = [(members, copy(members)) for members in (*states, *held)]
    learned = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    except Exception:
        for members, values in before:
            _refill(members, values)
        for parameter, requires_grad in learned.items():
            parameter.requires_grad = requires_grad
        raise


def _stand_in(experts: Any, name: str) -> Tensor:
    """The shape, dtype and device that a packed projection would have if it were dense. It holds one value."""
    plan = plans.layout(experts)
    gate_up, down = plans.weights_of(experts, plan)
    projection = down if name == "down_proj" else gate_up
    dense = torch.empty((), dtype=plans.dtype_of(experts), device=adapters.device_of(experts)).expand(projection.shape)
    return dense.mT if plan.transposed else dense


def _parameter(stock: Any, wrapper: Any) -> Tensor:
    experts, name = peft.unwrap(wrapper)[0], wrapper.parameter_name
    return _stand_in(experts, name) if name.endswith("proj") and adapters.is_packed(experts) else stock(wrapper)


def _inject(stock: Any, tuner: Any, model: nn.Module, *args: Any, **options: Any) -> None:
    """PEFT puts factors beside their parameter, but those of cached experts belong with the slots."""
    _inject_into_packed(stock, tuner, model, *args, **options)
    for experts, wrappers in map(peft.unwrap, model.modules()):
        if wrappers and (cache := plans.cache_of(experts)) and not adapters.obstacle(experts, wrappers[-1:]):
            peft.move_factors(wrappers[-1], cache.device)


def _inject_into_packed(stock: Any, tuner: Any, model: nn.Module, *args: Any, **options: Any) -> None:
    """Meanwhile, packed experts have stand-ins for their dense parameters, in the order that names PEFT's wrappers."""
    packed = {module: dict(parameters(module)) for module in model.modules() if adapters.is_packed(module)}
    if not packed:
        return stock(tuner, model, *args, **options)
    with _undone_on_error(model):
        for module, own in packed.items():
            if isinstance(module, PackedBuffers):
                shown: dict[str, Any] = {}
                for name, ours in zip((plans.layout(module).gate_up, "down_proj"), PROJECTIONS, strict=True):
                    shown[name] = nn.Parameter(_stand_in(module, name), requires_grad=False)
                    shown[f"{name}_bias"] = own.get(f"{ours}_bias")
                _refill(parameters(module), shown | own)
        stock(tuner, model, *args, **options)
        _check_injected(model, packed)
    for module, own in packed.items():
        _refill(parameters(module), own)


def _check_injected(model: nn.Module, packed: dict[nn.Module, Any]) -> None:
    for name, module in model.named_modules():
        experts, wrappers = peft.unwrap(module)
        if not adapters.is_packed(experts):
            continue
        if experts not in packed:
            raise adapters.refusal(name, "`modules_to_save` would replace their weights")
        if wrappers and (reason := adapters.obstacle(experts, wrappers)):
            raise adapters.refusal(f"{name}.{module.parameter_name}", reason)


def _runs_ours(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(adapters.is_ours, model.modules()))


def _refuse(keys: Iterable[str], fault: str, advice: str = "") -> None:
    if found := sorted(key for key in keys if ".experts." in key):
        more = f" and {len(found) - 1} more" if found[1:] else ""
        raise CheckpointError(f"cannot apply the adapter: {fault} {found[0]}{more}.{advice}")


def _check_keys(missing: Iterable[str], unexpected: Iterable[str]) -> None:
    _refuse(unexpected, "the model has no place for its", " If it names each expert, use load_model(adapter=...).")
    _refuse(missing, "it lacks")


def _from_pretrained(stock: Any, kind: type, model: Any, *args: Any, **options: Any) -> Any:
    if not _runs_ours(model):
        return stock(kind, model, *args, **options)
    with _undone_on_error(model):
        return stock(kind, model, *args, **options)


def _load(stock: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
    """PEFT writes in place, and then warns. So its tensors are checked under their final names, before the first."""
    waived = options.get("strict_adapter_check") == "ignore" or options.get("ignore_mismatched_sizes")
    if waived or not _runs_ours(model):
        return stock(model, *args, **options)
    name = inspect.signature(stock).bind(model, *args, **options).arguments["adapter_name"]

    def check(_: nn.Module, given: dict[str, Tensor], *__: Any) -> None:
        own = model.state_dict(keep_vars=True)
        factors = {key for key in own if key.endswith((f".lora_A.{name}.weight", f".lora_B.{name}.weight"))}
        _check_keys(factors - given.keys(), given.keys() - own.keys())
        _refuse((key for key in factors & given.keys() if given[key].shape != own[key].shape), "the shape is wrong in")

    with _undone_on_error(model), model.register_load_state_dict_pre_hook(check):
        return stock(model, *args, **options)


def _transformers_load(stock: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
    """transformers only logs what it leaves out."""
    if options.get("ignore_mismatched_sizes") or not _runs_ours(model):
        return stock(model, *args, **options)
    with _undone_on_error(model):
        report = stock(model, *args, **options)
        _check_keys(report.missing_keys, report.unexpected_keys)
    return report
