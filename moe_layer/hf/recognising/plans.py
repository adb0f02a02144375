"""What we know of an experts module and of a block, and how to read their weights and make our call by that."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.config import Activation, RouterConfig
from moe_layer.hf.classes import PICKLED, unpickle
from moe_layer.hf.recognising import fp8
from moe_layer.hf.recognising.assumptions import Assumptions
from moe_layer.layer import Cacheable, PackedBuffers
from moe_layer.layer.cache import HostParameter
from moe_layer.ops import fused
from moe_layer.ops.cache import ExpertCache
from moe_layer.torch_internals import member
from moe_layer.weights import ExpertWeights, Fields, LowRanks, expert_weights

# A module by its place in `named_modules` of its block, and the name of one of its tensors.
Slot = tuple[int, str]


@dataclass(frozen=True)
class ExpertsPlan:
    """What we know about one experts module. It holds no tensor."""

    gate_up: str  # the first projection's name
    has_bias: bool = False
    transposed: bool = False
    interleaved: bool = False
    weight_inputs: bool = False
    post_norm: bool = False
    activation: Activation | None = None  # None: the module's own code runs between our two GEMMs
    batch_invariant: bool = False
    assumptions: Assumptions | None = field(default=None, repr=False)  # None: the plan has yet to be made

    def __reduce__(self) -> Any:
        return unpickle, ("plan", self.batch_invariant)

    @property
    def halves(self) -> int:
        return 2 if self.gate_up == "gate_up_proj" else 1


PICKLED["plan"] = lambda batch_invariant: ExpertsPlan("", batch_invariant=batch_invariant)


@dataclass(frozen=True)
class BlockPlan:
    """Where a block keeps its tensors, and what it computes from them. It holds no tensor and no module."""

    experts: int
    router: tuple[Slot | None, ...]  # the fields of RouterWeights
    shared: tuple[Slot | None, ...] | None  # the fields of SharedWeights
    config: RouterConfig
    activation: Activation
    experts_plan: ExpertsPlan
    jitters: bool  # in training mode the block adds noise
    flattens: bool  # it returns [T, H]
    returns_pair: bool  # it also returns routing data, which its layer discards


def is_llama4(module: nn.Module) -> bool:
    """Llama 4's experts are outside transformers' experts interface."""
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: nn.Module) -> bool:
    return ("is_concatenated" in vars(module) and "has_gate" in vars(module)) or is_llama4(module)


def is_plain(tensor: Tensor) -> bool:
    """Libraries that quantise or shard a weight give it a class of their own."""
    return type(tensor) in (Tensor, nn.Parameter, HostParameter)


def layout(module: Any) -> ExpertsPlan:
    """The plan as far as the module's flags give it."""
    if is_llama4(module):
        return ExpertsPlan(gate_up="gate_up_proj", transposed=True, weight_inputs=True)
    return ExpertsPlan(
        gate_up="gate_up_proj" if module.has_gate else "up_proj",
        has_bias=module.has_bias,
        transposed=module.is_transposed,
        interleaved=module.has_gate and not module.is_concatenated,
        post_norm=getattr(module, "has_post_expert_norm", False),
    )


def dtype_of(module: Any) -> torch.dtype:
    """The dtype of the tokens that the experts take."""
    if isinstance(module, PackedBuffers):
        return module.dtype
    dtype = (module.config.dtype or torch.bfloat16) if fp8.is_fp8(module) else module.down_proj.dtype
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype  # save_pretrained leaves a name in the config


def cache_of(module: nn.Module) -> ExpertCache | None:
    return module.cache if isinstance(module, Cacheable) else None


def wants_fp8(module: nn.Module) -> bool:
    """Whether the experts have `fp8_activations`."""
    return isinstance(module, Cacheable) and module._fp8_activations


def fields_of(module: Any, plan: ExpertsPlan) -> Fields:
    if isinstance(module, PackedBuffers):
        return module._packed_fields(plan.halves)
    gate_up, down = member(module, plan.gate_up), member(module, "down_proj")
    if down.element_size() == 1 and fp8.is_fp8(module):
        return fp8.weights_of(module, plan.gate_up)
    if plan.transposed:
        gate_up, down = gate_up.mT, down.mT
    first = second = None
    if plan.has_bias:
        first, second = member(module, plan.gate_up + "_bias"), member(module, "down_proj_bias")
    return (
        (gate_up, None, None, None, first, None, plan.halves, plan.interleaved),
        (down, None, None, None, second, None, 1, False),
    )


def weights_of(module: Any, plan: ExpertsPlan) -> ExpertWeights:
    return expert_weights(fields_of(module, plan))


def alternating(rows: Tensor, halves: int) -> Tensor:
    """[E, rows, ...] with the gate's rows first, as a model with interleaved experts holds it."""
    return rows.unflatten(1, (halves, -1)).transpose(1, 2).flatten(1, 2)


def tensors_at(modules: list[Any], slots: tuple[Slot | None, ...]) -> list[Any]:
    return [None if slot is None else member(modules[slot[0]], slot[1]) for slot in slots]


def run(x: Tensor, modules: list[Any], plan: BlockPlan, low_ranks: LowRanks | None = None) -> Tensor:
    weight, bias, selection_bias = tensors_at(modules, plan.router)
    if selection_bias is not None and selection_bias.ndim != 1:
        selection_bias = selection_bias.flatten()  # Ernie keeps it as a row
    experts_plan = plan.experts_plan
    return fused.moe(
        x,
        (weight, bias, selection_bias),
        plan.config,
        fields_of(modules[plan.experts], experts_plan),
        None if plan.shared is None else tuple(tensors_at(modules, plan.shared)),
        plan.activation,
        batch_invariant=experts_plan.batch_invariant,
        fp8_activations=wants_fp8(modules[plan.experts]),
        weight_inputs=experts_plan.weight_inputs,
        cache=cache_of(modules[plan.experts]),
        low_ranks=low_ranks,
    )
