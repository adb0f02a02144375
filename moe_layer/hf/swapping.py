"""`swap` and `restore`."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedConfig

from moe_layer import formats
from moe_layer.errors import InputError, UnsupportedError
from moe_layer.formats import Format
from moe_layer.hf.accelerate_internals import is_wrapped, only_placed
from moe_layer.hf.classes import Swapped, set_class
from moe_layer.hf.generating import engine
from moe_layer.hf.generating import model as generating
from moe_layer.hf.generating.describing import describe
from moe_layer.hf.recognising import plans
from moe_layer.hf.recognising.block import plan_block
from moe_layer.hf.recognising.experts import plan_experts
from moe_layer.hf.recognising.fp8 import is_fp8
from moe_layer.hf.recognising.plans import BlockPlan
from moe_layer.hf.recognising.roles import own_tensors
from moe_layer.hf.report import LayerReport, SwapReport
from moe_layer.hf.running import adapters, attaching
from moe_layer.hf.running.block import Block, Llama4Block, Llama4Experts
from moe_layer.hf.running.cached_module import OurModule
from moe_layer.hf.running.experts import IMPLEMENTATION
from moe_layer.hf.running.packed_module import PackedModule, install
from moe_layer.hf.transformers_internals import implementation_of, set_implementation, sharding_cells
from moe_layer.layer.quantization import check_quantizable, quantized
from moe_layer.ops.checks import FLOATS
from moe_layer.ops.choice import path_of
from moe_layer.peft_internals import unwrap, without_wrappers
from moe_layer.weights import ExpertWeights


class _Layer(NamedTuple):
    name: str
    experts: Any
    plan: plans.ExpertsPlan
    block: Any  # the module that calls the experts; None when they are all that we were given
    fusion: BlockPlan | str  # or why the block keeps its own router


def swap(
    model: nn.Module,
    *,
    batch_invariant: bool = False,
    format: str | Format | None = None,
    fast_generate: bool = False,
    fp8_activations: bool = False,
) -> SwapReport:
    """Runs a transformers model's MoE layers on our kernels, in place. No weight is copied, moved or renamed.

    With `batch_invariant`, a fused layer's output for a token has the same bits whatever else is in the batch.
    With a `format`, as for `quantize`, the routed experts are quantised where they lie, and their old weights freed.
    With `fast_generate`, `model.generate` replays CUDA graphs.
    With `fp8_activations`, large calls of the layers that have 4-bit experts multiply in FP8.
    """
    _check_module(model)
    check_flags(batch_invariant=batch_invariant, fast_generate=fast_generate, fp8_activations=fp8_activations)
    generator = generating.generator_in(model) if fast_generate else None
    attaching.extend_peft()
    layers = _plan_layers(model, batch_invariant)  # all that can fail comes before the first change
    if fp8_activations:
        held = [plans.weights_of(layer.experts, layer.plan).down.format for layer in layers]
        formats.check_fp8_activations(held if format is None else [formats.resolve(format)])
    if format is not None:
        groups = _plan_packing(layers, format)
        _follow(model, layers, fp8_activations)  # so that the model still runs if the packing is interrupted
        for target, tied in groups:
            _pack(model, tied, target)
        layers = _plan_layers(model, batch_invariant)
    report = SwapReport(tuple(_describe(layer, fp8_activations) for layer in layers))
    if batch_invariant and (unfused := [layer for layer in report.layers if layer.reason]):
        warnings.warn(
            f"{len(unfused)} layers, the first being {unfused[0].name}, run some of the model's own code, which is not "
            f"batch-invariant: {unfused[0].reason}",
            stacklevel=2,
        )
    _follow(model, layers, fp8_activations)
    if generator is None:
        return report
    generating.enable(generator)
    return SwapReport(report.layers, describe(generator))


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InputError(f"{name} must be True or False, not {value!r}")


def free_graphs(model: nn.Module) -> None:
    """Frees the graphs and caches that `fast_generate` keeps between calls. The next call captures again."""
    _check_module(model)
    for module in model.modules():
        engine.free(module)


def _has_four_bits(layer: _Layer) -> bool:
    return isinstance(layer.experts, PackedModule) and layer.experts.format.bits == 4


def _follow(model: nn.Module, layers: list[_Layer], fp8_activations: bool) -> None:
    _restore_classes(model)
    for layer in layers:
        layer.experts._moe_layer_plan = layer.plan
        if isinstance(layer.experts, PackedModule):
            layer.experts.fp8_activations = fp8_activations and _has_four_bits(layer)
        llama4 = plans.is_llama4(layer.experts)
        if llama4 and not isinstance(layer.experts, OurModule):
            set_class(layer.experts, Llama4Experts)
        if llama4 or isinstance(layer.fusion, BlockPlan):
            set_class(layer.block, Llama4Block if llama4 else Block)
            layer.block.follow(layer.fusion)
    # Every config, or `generate` would hand its choice for the outer model down to the experts.
    previous = vars(model).setdefault("_moe_layer_previous", [])
    for config in _configs(model):
        if implementation_of(config) != IMPLEMENTATION:
            previous.append((config, implementation_of(config)))
            set_implementation(config, IMPLEMENTATION)


def restore(model: nn.Module) -> None:
    """Undoes `swap`. A model that was loaded with our implementation gets transformers' default one."""
    _check_module(model)
    if any(isinstance(module, PackedModule) for module in model.modules()):
        raise UnsupportedError("the experts are packed, so transformers cannot run them; use from_pretrained instead")
    if any(map(plans.cache_of, model.modules())):
        raise UnsupportedError(
            "`restore` cannot be combined with `expert_cache`: the experts are in host memory, so transformers cannot "
            "run them; use from_pretrained instead"
        )
    _restore_classes(model)
    for module in model.modules():
        for config, implementation in reversed(vars(module).pop("_moe_layer_previous", [])):
            if implementation_of(config) == IMPLEMENTATION:
                set_implementation(config, implementation)
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and implementation_of(config) == IMPLEMENTATION:
            default = getattr(module, "get_correct_experts_implementation", lambda _: "eager")(None)
            set_implementation(config, default)


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a transformers model, not {type(model).__name__}; load_model takes a name or path")


def _configs(model: nn.Module) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def _restore_classes(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("_moe_layer_plan", None)
        vars(module).pop("_moe_layer_block", None)
        if isinstance(module, generating.Generating):
            generating.disable(module)
        elif isinstance(module, Swapped) and not isinstance(module, OurModule):
            set_class(module, None)


def _plan_layers(model: nn.Module, batch_invariant: bool) -> list[_Layer]:
    layers = []
    verdicts: dict[str, BlockPlan | str] = {}
    for name, experts in model.named_modules():
        if not plans.is_experts(experts):
            continue
        if not (isinstance(experts, PackedModule) or is_fp8(experts)):
            _check_dense(name, experts)
        plan = plan_experts(experts, batch_invariant)
        path = name.replace(".base_layer", "")  # PEFT wraps the experts once for each adapted parameter
        block = model.get_submodule(path.rpartition(".")[0]) if name else None
        if block is None and plans.is_llama4(experts):
            raise UnsupportedError("Llama 4's experts can only be swapped together with their block")
        bare = None if block is None else without_wrappers(block)
        layers.append(_Layer(name, experts, plan, block, plan_block(bare, experts, plan, verdicts)))
    if not layers:
        raise UnsupportedError(
            f"{type(model).__name__} has no layer to swap: it is dense, quantised, or outside transformers' experts "
            "interface. docs/models.md lists the models that work"
        )
    return layers


def _check_dense(name: str, experts: Any) -> None:
    plan = plans.layout(experts)
    for projection in (plan.gate_up, "down_proj"):
        weight = getattr(experts, projection, None)
        if not isinstance(weight, torch.Tensor) or weight.dtype not in FLOATS or weight.ndim != 3:
            raise UnsupportedError(
                f"{name}.{projection} is quantised; swap reads dense and FP8 experts, so use load_model"
            )


def _plan_packing(layers: list[_Layer], format: str | Format) -> list[tuple[Format, list[_Layer]]]:
    """The layers that are to change, those with tied experts together. Raises if any cannot be quantised."""
    groups: dict[tuple[int, ...], tuple[Format, list[_Layer]]] = {}
    for layer in layers:
        name, experts = layer.name or "the experts", layer.experts
        weights, tensors = plans.weights_of(experts, layer.plan), own_tensors(experts).values()
        if (target := formats.resolve(format, weights.down.format)) == weights.down.format:
            continue
        refusals = {
            "it has an `expert_cache`; give `format` to load_model": plans.cache_of(experts),
            "an adapter wraps it; merge or unload that first": ".base_layer" in name or is_parametrized(experts),
            "it is sharded, or another library holds its weights": sharding_cells(experts)
            or not all(map(plans.is_plain, tensors)),
            "it is offloaded or on the meta device; use load_model(format=...)": any(t.is_meta for t in tensors),
        }
        if reason := next((reason for reason, applies in refusals.items() if applies), None):
            raise UnsupportedError(f"{name} cannot be quantised in place, because {reason}")
        target.check_widths(*weights.down.shape[1:])
        for part, projection in zip((layer.plan.gate_up, "down_proj"), weights, strict=True):
            check_quantizable(projection, target, plans.dtype_of(experts), f"{name}.{part}")
        groups.setdefault(tuple(map(id, tensors)), (target, []))[1].append(layer)
    return list(groups.values())


def _pack(model: nn.Module, tied: list[_Layer], format: Format) -> None:
    experts, dtype = tied[0].experts, plans.dtype_of(tied[0].experts)
    packed = ExpertWeights(*(quantized(source, format, dtype) for source in plans.weights_of(experts, tied[0].plan)))
    for layer in tied:
        install(model, layer.name, packed, dtype)


def _describe(layer: _Layer, fp8_activations: bool) -> LayerReport:
    fused, reason = ["experts", *(["activation"] if layer.plan.activation else [])], None
    shared_width = 0
    if isinstance(layer.fusion, str):
        reason = layer.fusion
    elif any(is_wrapped(m) and not only_placed(m, layer.block) for m in layer.block.children()):
        reason = "offloaded modules fetch their weights in their own forwards"
    elif (wrappers := unwrap(layer.block.experts)[1]) and (obstacle := adapters.obstacle(layer.experts, wrappers)):
        reason = obstacle
    else:
        fused = ["router", *fused, *(["shared expert"] if layer.fusion.shared else [])]
        modules = [module for _, module in without_wrappers(layer.block).named_modules(remove_duplicate=False)]
        shared_width = plans.tensors_at(modules, layer.fusion.shared)[1].shape[1] if layer.fusion.shared else 0
    weights = plans.weights_of(layer.experts, layer.plan)
    down = weights.down.weight
    cache = plans.cache_of(layer.experts)
    device = adapters.device_of(layer.experts)
    widths = down.shape[1], weights.down.shape[2], shared_width
    path = path_of(device, plans.dtype_of(layer.experts), widths, weights.down.format)
    path += "; the experts are cached from host memory" if cache else ""
    if fp8_activations and _has_four_bits(layer):
        path += f"; FP8 activations in {'all' if layer.plan.batch_invariant else 'large'} calls"
    return LayerReport(layer.name, tuple(fused), reason, path)
