"""The routed experts of a transformers model, computed from the module's own parameters on each call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_layer import ops
from moe_layer.errors import UnsupportedError
from moe_layer.hf.accelerate_internals import is_wrapped
from moe_layer.hf.recognising.experts import own_activation, plan_experts
from moe_layer.hf.recognising.fp8 import is_fp8
from moe_layer.hf.recognising.plans import ExpertsPlan, alternating, cache_of, layout, wants_fp8, weights_of
from moe_layer.hf.transformers_internals import norm_after_expert
from moe_layer.ops import fused
from moe_layer.torch_internals import has_hooks
from moe_layer.weights import ExpertWeights, LowRanks, adapted, uses_fp8

IMPLEMENTATION = "moe_layer"

_plan_untraced = torch.compiler.disable(plan_experts)


def _is_watched(activation: Any) -> bool:
    return has_hooks(activation) or ("forward" in activation.__dict__ and not is_wrapped(activation))


def _current_plan(module: Any) -> ExpertsPlan:
    """Experts that were chosen by name, copied or changed get a new plan here."""
    plan: ExpertsPlan | None = module.__dict__.get("_moe_layer_plan")
    modules = plan and plan.assumptions and plan.assumptions.modules(module)
    if plan and modules:
        # The stages call the module's own activation, so they are right whatever it is.
        return layout(module) if any(map(_is_watched, modules[1:])) else plan
    if torch.compiler.is_compiling() and not (is_fp8(module) or cache_of(module)):  # a trace cannot compare values
        return layout(module)
    plan = module._moe_layer_plan = _plan_untraced(module, plan is not None and plan.batch_invariant)
    return plan


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, low_ranks: LowRanks | None = None
) -> Tensor:
    """What transformers' experts interface calls: [T, H], [T, k], [T, k] -> [T, H]. `low_ranks` are an adapter's."""
    plan = _current_plan(module)
    experts = weights_of(module, plan)
    dtype = hidden_states.dtype
    as_is = dtype == experts.down.weight.dtype or experts.down.format is not None
    x = hidden_states if as_is else hidden_states.to(experts.down.weight.dtype)  # under autocast
    if plan.activation is None and cache_of(module):
        raise UnsupportedError("with expert_cache, the experts need an activation of ours, and no hook on it")
    if plan.activation is None:
        if wants_fp8(module) and uses_fp8(len(x), top_k_index.shape[1], experts.down.shape[0], plan.batch_invariant):
            experts = fused.with_fp8(experts)
        stages = partial(_in_stages, module, plan, adapted(experts, low_ranks or LowRanks()))
        y = fused.in_pieces(stages, experts, x, top_k_index, top_k_weights)
    else:
        y = fused.experts(
            x,
            top_k_index,
            top_k_weights,
            experts,
            plan.activation,
            batch_invariant=plan.batch_invariant,
            fp8_activations=wants_fp8(module),
            weight_inputs=plan.weight_inputs,
            cache=cache_of(module),
            low_ranks=low_ranks,
        )
    return y if y.dtype == dtype else y.to(dtype)


def _in_stages(
    module: Any, plan: ExpertsPlan, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor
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
    projected = fused.project(x, offsets, experts.gate_up, gather)
    if plan.interleaved and not experts.gate_up.interleaved:  # packed experts have the gate's rows first
        projected = alternating(projected, 2)
    activated = own_activation(module, projected).to(x.dtype)
    y = fused.project(activated, offsets, experts.down)
    if plan.post_norm:
        y = norm_after_expert(module, y, ids.flatten()[slots].clamp(0, count - 1)).to(x.dtype)
    return ops.combine(y, rows, weights)
