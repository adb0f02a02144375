"""Plans an experts module. Its activation is named by its values, since no flag of transformers names it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from moe_layer import reference
from moe_layer.config import ACTIVATIONS, Activation
from moe_layer.errors import ConfigError, UnsupportedError
from moe_layer.hf.recognising import fp8
from moe_layer.hf.recognising.assumptions import Assumptions
from moe_layer.hf.recognising.plans import ExpertsPlan, layout, weights_of
from moe_layer.hf.recognising.roles import is_encoded, own_tensors
from moe_layer.hf.transformers_internals import GATE

_SAMPLES = 2048


def plan_experts(module: Any, batch_invariant: bool = False) -> ExpertsPlan:
    plan = layout(module)
    if fp8.is_fp8(module):
        fp8.check(module)
    for name, weight in own_tensors(module).items():
        if is_encoded(weight):
            raise UnsupportedError(
                f"the experts' {name} is a {type(weight).__name__}, which our kernels cannot read; leave the experts "
                "out of that library's quantisation, and use swap(model, format=...)"
            )
    weights = weights_of(module, plan)
    activation = None if plan.post_norm else _identify(module, weights.down.shape[2], plan.interleaved)
    assumptions = Assumptions(module, [path for path, _ in module.named_modules() if path.startswith("act_fn")])
    return replace(plan, activation=activation, batch_invariant=batch_invariant, assumptions=assumptions)


def own_activation(module: Any, projected: Tensor) -> Tensor:
    """The module's own step between its two projections."""
    if not getattr(module, "has_gate", True):
        return module.act_fn(projected)
    if hasattr(module, GATE):
        return getattr(module, GATE)(projected)
    gate, up = projected.chunk(2, dim=-1)  # Llama 4
    return module.act_fn(gate) * up


def _identify(module: Any, intermediate: int, interleaved: bool) -> Activation | None:
    """The activation of ours that equals the module's on values from 0.001 to past any clamp, if there is one."""
    if any(child.state_dict() for name, child in module.named_children() if name == "act_fn"):
        return None  # it is learned, so today's values prove nothing
    gated = getattr(module, "has_gate", True)
    shape = (-(-_SAMPLES // intermediate), intermediate * (2 if gated else 1))
    signs, exponents = torch.rand(
        2, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    probe = (signs - 0.5).sign() * 10 ** (8 * exponents - 3)
    # Where a form cancels to zero, as GELU's tail does, its rounding is multiplied by the larger input.
    pairs = probe.unflatten(-1, (-1, 2)).mT if interleaved else probe.unflatten(-1, (-1, intermediate))
    slack = 1e-6 * pairs.abs().amax(-2)
    try:
        theirs = own_activation(module, probe.clone())
    except (RuntimeError, ValueError):  # it needs another device or dtype
        return None
    for candidate in _candidates(module):
        if candidate.gated == gated:
            ours = reference.activate(probe, candidate, interleaved)
            if ours.shape == theirs.shape and bool(((ours - theirs).abs() <= 1e-5 * ours.abs() + slack).all()):
                return candidate
    return None


def _candidates(module: Any) -> Iterator[Activation]:
    """Each of our activations, with each value that the module keeps for a clamp or a slope."""

    def settings(word: str) -> list[float | None]:
        found = (value for name, value in vars(module).items() if word in name)
        return [None, *(float(value) for value in found if isinstance(value, int | float))]

    for name, limit, slope in product(ACTIVATIONS, settings("limit"), settings("alpha")):
        with suppress(ConfigError):  # this activation does not take those parameters
            yield Activation(name=name, limit=limit, slope=slope)
