"""PEFT's factors as one call takes them. They are read where PEFT keeps them, so no copy can go stale."""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers.integrations.fsdp import is_fsdp_managed_module

from moe_layer import peft_internals as peft
from moe_layer.formats import LowRank
from moe_layer.hf.recognising import plans
from moe_layer.torch_internals import is_traced
from moe_layer.weights import LowRanks

_kept = WeakIdKeyDictionary()  # the parameters whose layout an optimiser or a CUDA graph may rely on


def _lay_out(wrapper: Any, name: str) -> None:
    """Stores B by columns, with the same shape and values, so that the kernels need no copy of it in each call."""
    factor = peft.scattered_factor(wrapper, name)
    if is_traced(factor.detach()) or not factor.is_cuda or factor.stride(0) == 1 or factor in _kept:
        return
    own = type(factor) is nn.Parameter and factor.untyped_storage().nbytes() == factor.nbytes
    learns = factor.grad is not None or (factor.requires_grad and torch.is_grad_enabled())
    if learns or not own or is_fsdp_managed_module(wrapper) or torch.cuda.is_current_stream_capturing():
        _kept[factor] = True
        return
    with torch.inference_mode(factor.is_inference()):
        columns = factor.detach().mT.contiguous().mT
        torch.cuda.synchronize(factor.device)  # other streams may read the old memory, or the new
        factor.data = columns


def lay_out(model: nn.Module) -> None:
    """Does now what the first call of each adapter would."""
    for experts, wrappers in map(peft.unwrap, model.modules()):
        if wrappers and plans.is_experts(experts) and peft.is_plain_lora(wrappers[-1]):
            for name in peft.active_in(wrappers[-1]):
                _lay_out(wrappers[-1], name)


def _joined(first: LowRank | None, second: LowRank) -> LowRank:
    """Several active adapters are one, with their ranks side by side."""
    if first is None:
        return second
    wide = torch.promote_types(first.a.dtype, torch.float32)
    a = torch.cat([each.a.to(wide) * each.scale for each in (first, second)], 1)
    return LowRank(a, torch.cat([first.b.mT, second.b.mT], 1).mT, 1.0, first.interleaved)


def low_ranks_of(experts: Any, wrappers: list[Any], found: LowRanks | None = None) -> LowRanks | None:
    """What the wrappers add in this call, with what was `found` in outer ones; None if nothing."""
    plan, cache, (gate_up, down) = plans.layout(experts), plans.cache_of(experts), found or (None, None)
    for wrapper in wrappers:
        for name in peft.active_in(wrapper):
            _lay_out(wrapper, name)
            left, right, scale = peft.factors_of(wrapper, name)
            a, b = (left.mT, right.mT) if plan.transposed else (right, left)
            if cache:  # some of PEFT's loaders put them back beside the weights, on the host
                a, b = a.to(cache.device), b.to(cache.device)
            if wrapper.parameter_name == "down_proj":
                down = _joined(down, LowRank(a, b, float(scale)))
            else:
                gate_up = _joined(gate_up, LowRank(a, b, float(scale), plan.interleaved))
    return None if gate_up is None and down is None else LowRanks(gate_up, down)
