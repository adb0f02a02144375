"""Gives a module a plan only if the plan's forward and the module's own give the same values among the same stubs."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_layer.hf.generating.plans import PROJECTIONS, AttentionPlan, LayerPlan, LinearPlan, NormPlan, Plan
from moe_layer.hf.generating.probing import Mismatch, Probe, agree
from moe_layer.hf.generating.twin import is_left_whole
from moe_layer.hf.recognising.assumptions import is_stock, methods_of
from moe_layer.hf.recognising.roles import own_tensors
from moe_layer.hf.transformers_internals import CACHE
from moe_layer.torch_internals import children

Found = TypeVar("Found")
Verdicts = dict[str, Plan | str]  # by a module's path: its plan, or why it has none

_TOLERANCE = 1e-5
_BATCH, _TOKENS = 3, 4  # three, so that a tensor cannot be taken for a pair


def recognise(model: nn.Module) -> Verdicts:
    verdicts: Verdicts = {}
    with torch.device("cpu"), torch.no_grad():
        for path, module in _children_first(model, ""):
            below = {name: verdicts.get(f"{path}.{name}".lstrip(".")) for name in children(module)}
            if type(module) is nn.Linear:
                verdicts[path] = LinearPlan()
            elif isinstance(module, GradientCheckpointingLayer):
                verdicts[path] = _tried(_layer, module, below)
            elif is_attention(module):
                verdicts[path] = _tried(_attention, module, below)
            elif not below and [(name, t.ndim) for name, t in own_tensors(module).items()] == [("weight", 1)]:
                verdicts[path] = _tried(_norm, module)
    return verdicts


def is_attention(module: nn.Module) -> bool:
    return "o_proj" in children(module)


def _children_first(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if not is_left_whole(module):
        for name, child in children(module).items():
            if child is not None:
                yield from _children_first(child, f"{path}.{name}".lstrip("."))
        yield path, module


def _tried(recogniser: Callable[..., Found], module: nn.Module, *args: Any) -> Found | str:
    if not all(map(is_stock, methods_of(module).values())):
        return "its code is not transformers' own"
    try:
        return recogniser(module, *args)
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception:  # whatever a forward raises among stubs
        return "it has steps of its own"


def _norm(module: Any) -> NormPlan:
    probe, stock = Probe(module, torch.float32), type(module).forward
    probe.randomize(module)
    x = probe.random(3, len(module.weight)) * torch.tensor([[1e-3], [1.0], [1e4]])  # the epsilon shows in the first
    want, narrow = probe.run(stock, x)[0], Probe(module, torch.bfloat16)
    narrow.randomize(module)
    if len(probe.defaults) == 1 and narrow.run(stock, x.bfloat16())[0].dtype == torch.bfloat16:
        for offset, epsilon in product((0.0, 1.0), (value for value in vars(module).values() if type(value) is float)):
            if agree(probe.run(plan := NormPlan(offset, epsilon), x)[0], want, _TOLERANCE):
                return plan
    raise Mismatch("it is no RMS norm")


def _attention(module: Any, below: dict[str, Any]) -> AttentionPlan:
    present = {name for name, child in children(module).items() if child is not None}
    if not present >= set(PROJECTIONS):
        raise Mismatch("it does not project queries, keys and values directly")
    norms = [below[name] if isinstance(below.get(name), NormPlan) else None for name in ("q_norm", "k_norm")]
    probe, width = Probe(module, torch.float32), module.head_dim
    probe.randomize(module)
    for name in present & {"q_norm", "k_norm"}:
        probe.randomize(module, name, spread=3)
    for name in (*PROJECTIONS, "o_proj"):
        probe.stub(name, probe.random(_BATCH, _TOKENS, children(module)[name].out_features, spread=4))
    probe.stub_attention(probe.random(_BATCH, _TOKENS, module.o_proj.in_features // width, width, spread=4))

    def update(keys: Tensor, values: Tensor, index: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys.flip(2) + index, values.flip(2) + index

    # The model decides how many angles there are. A forward that raises for some number is never given it.
    trials = []
    for count in (width, width // 2, width // 4 // 2 * 2):
        inputs = probe.opaque | {
            "hidden_states": probe.random(_BATCH, _TOKENS, 8),
            CACHE: SimpleNamespace(update=update),
        }
        inputs["position_embeddings"] = tuple(probe.random(2, _BATCH, _TOKENS, count))
        with suppress(RuntimeError):
            trials.append((inputs, probe.run(type(module).forward, **inputs)))
    handover = probe.handover(next(keywords for name, _, keywords in trials[0][1][1] if name == "attention"))
    limit = getattr(module.config, "clip_qkv", None) or math.inf
    for rotated in (1, 2, 0):
        plan = AttentionPlan(handover, width, (norms[0], norms[1]), limit, rotated)
        with suppress(RuntimeError):
            if all(agree(_by_name(probe.run(plan, **inputs)), _by_name(want), _TOLERANCE) for inputs, want in trials):
                return plan
    raise Mismatch("it has a gate, a norm or a rotation that ours lacks")


def _by_name(run: tuple[Any, Any]) -> tuple[Any, Any]:
    return run[0], sorted(run[1], key=lambda call: call[0])


def _layer(module: Any, below: dict[str, Any]) -> LayerPlan:
    """In bf16 and to the bit, so that a wider residual shows."""
    names = [name for name, child in children(module).items() if child is not None]
    norms = [name for name in names if isinstance(below[name], NormPlan)]
    if len(names) != 4 or len(norms) != 2:
        raise Mismatch("it is not two RMS norms, a mixer and an MLP")
    probe, others = Probe(module, torch.bfloat16), [name for name in names if name not in norms]
    x, *answers = probe.random(5, _BATCH, _TOKENS, 8, spread=5)
    inputs = probe.opaque | {"hidden_states": x}
    for pairs in product((False, True), repeat=2):  # whether each of the others returns a pair
        for name, answer, pair in zip(others + norms, answers, (*pairs, False, False), strict=True):
            probe.stub(name, (answer, None) if pair else answer)
        with suppress(TypeError, ValueError, AttributeError):
            want = probe.run(type(module).forward, **inputs)
            order, keywords = tuple(name for name, _, _ in want[1]), want[1][1][2]
            if sorted(order) == sorted(names) and order[2] in norms:
                multiplier = float(getattr(module, "residual_multiplier", 1.0))
                plan = LayerPlan(probe.handover(keywords), order, below[order[2]], multiplier)
                if _same_layer(probe, plan, inputs, want):
                    return plan
    raise Mismatch("it does not add its two branches to the residual as we do")


def _same_layer(probe: Probe, plan: LayerPlan, inputs: dict[str, Any], want: tuple[Any, Any]) -> bool:
    """Beside an fp32 weight, the plan calls the second norm as a module."""
    children(probe.module)[plan.order[2]].weight = torch.ones(8)
    return agree(probe.run(plan, **inputs), want, 0.0)
