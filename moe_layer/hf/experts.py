"""The routed experts of a transformers model, computed from the module's own parameters on each call."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer import ops
from moe_layer.config import Activation
from moe_layer.errors import UnsupportedError
from moe_layer.formats import Projection
from moe_layer.hf import fp8
from moe_layer.hf.activation import identify, own_activation
from moe_layer.layer import PackedBuffers
from moe_layer.ops import fused
from moe_layer.torch_internals import members
from moe_layer.weights import ExpertWeights

IMPLEMENTATION = "moe_layer"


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

    @property
    def halves(self) -> int:
        return 2 if self.gate_up == "gate_up_proj" else 1


def is_llama4(module: nn.Module) -> bool:
    """Llama 4's experts are outside transformers' experts interface."""
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: nn.Module) -> bool:
    return ("is_concatenated" in vars(module) and "has_gate" in vars(module)) or is_llama4(module)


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


def make_plan(module: Any, batch_invariant: bool = False) -> ExpertsPlan:
    plan = layout(module)
    if fp8.is_fp8(module):
        fp8.check(module)
    weights = weights_of(module, plan)
    activation = None if plan.post_norm else identify(module, weights.down.shape[2], plan.interleaved)
    if activation is None and weights.down.format is not None:
        raise UnsupportedError(f"the activation of {type(module).__name__} is none of ours, which packed experts need")
    return replace(plan, activation=activation, batch_invariant=batch_invariant)


def dtype_of(module: Any) -> torch.dtype:
    """The dtype of the tokens that the experts take."""
    if isinstance(module, PackedBuffers):
        return module.dtype
    dtype: torch.dtype = (module.config.dtype or torch.bfloat16) if fp8.is_fp8(module) else module.down_proj.dtype
    return dtype


def weights_of(module: Any, plan: ExpertsPlan) -> ExpertWeights:
    gate_up, down = members(module, plan.gate_up, "down_proj")
    if down.element_size() == 1:
        if isinstance(module, PackedBuffers):
            return module._packed_weights(plan.halves)
        if fp8.is_fp8(module):
            return fp8.weights_of(module, plan.gate_up)
    if plan.transposed:
        gate_up, down = gate_up.mT, down.mT
    first, second = members(module, plan.gate_up + "_bias", "down_proj_bias") if plan.has_bias else (None, None)
    gate_up = Projection(gate_up, None, None, first, None, plan.halves, plan.interleaved)
    return ExpertWeights(gate_up, Projection(down, None, None, second))


_plan_untraced = torch.compiler.disable(make_plan)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What transformers' experts interface calls: [T, H], [T, k], [T, k] -> [T, H]."""
    plan = getattr(module, "_moe_layer_plan", None)
    if plan is None:  # chosen by name, without swap()
        if torch.compiler.is_compiling() and not fp8.is_fp8(module):
            plan = layout(module)  # a trace cannot compare values, and the stages are right for any activation
        else:
            plan = module._moe_layer_plan = _plan_untraced(module)
    experts = weights_of(module, plan)
    dtype = hidden_states.dtype
    as_is = dtype == experts.down.weight.dtype or experts.down.format is not None
    x = hidden_states if as_is else hidden_states.to(experts.down.weight.dtype)  # under autocast
    if plan.activation is None:
        y = _in_stages(module, plan, x, top_k_index, top_k_weights, experts)
    else:
        y = fused.experts(
            x,
            top_k_index,
            top_k_weights,
            experts,
            plan.activation,
            batch_invariant=plan.batch_invariant,
            weight_inputs=plan.weight_inputs,
        )
    return y if y.dtype == dtype else y.to(dtype)


def _in_stages(
    module: Any, plan: ExpertsPlan, x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights
) -> Tensor:
    """Our dispatch, GEMMs and combine, with the module's own activation and norm between them."""
    count = experts.down.shape[0]
    offsets, slots, rows = ops.dispatch(ids, count)
    slots = slots.clamp(min=0)  # rows past the last run are never combined
    tokens = slots // ids.shape[1]
    if plan.weight_inputs:
        x = x[tokens] * weights.flatten()[slots, None].to(x.dtype)
        weights = torch.ones_like(weights)
    gather = None if plan.weight_inputs else tokens
    projected = ops.grouped_gemm(x, experts.gate_up.weight, offsets, bias=experts.gate_up.bias, gather=gather)
    y = ops.grouped_gemm(
        own_activation(module, projected).to(x.dtype), experts.down.weight, offsets, bias=experts.down.bias
    )
    if plan.post_norm:
        y = module._apply_post_expert_norm(y, ids.flatten()[slots].clamp(0, count - 1)).to(x.dtype)
    return ops.combine(y, rows, weights)
