"""Translates the originals' arguments, options and small steps into our checks, rules and stages."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer import ops
from moe_layer.config import RouterConfig
from moe_layer.errors import InputError
from moe_layer.ops import checks

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_cached_rule = functools.lru_cache(maxsize=256, typed=True)(RouterConfig)


def rule(**fields: Any) -> RouterConfig:
    """A RouterConfig, remembered because making one takes longer than a launch."""
    return RouterConfig(**fields) if torch.compiler.is_compiling() else _cached_rule(**fields)


def check_count(name: str, value: Any, most: int | None = None) -> None:
    is_int = isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)
    if not is_int or value < 1 or (most is not None and value > most):
        limit = "up" if most is None else f"to {most}"
        raise InputError(f"{name} must be an int from 1 {limit}, not {value!r}")


def as_rows(
    name: str, value: Tensor, dtypes: Sequence[torch.dtype] = FLOATS, device: torch.device | None = None
) -> Tensor:
    """A tensor with its leading dimensions, if it has any, made into one."""
    if isinstance(value, Tensor) and value.dim() not in (0, 2):
        value = value[None].flatten(0, -2)
    checks.sizes(name, value, ("...", "width"), dtypes, device)
    return value


def largest(keys: Tensor, count: int) -> Tensor:
    """The int32 places of each row's largest keys, best first."""
    return ops.route(keys.detach(), rule(top_k=count, score_after_top_k=True, renormalize=False))[0]


def normalized(weights: Tensor) -> Tensor:
    """Each row over its sum, in fp32. As in our router, zeros stay zeros."""
    weights = weights.float()
    return weights / (weights.sum(-1, keepdim=True) + RouterConfig.epsilon)


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with zeros where the index is outside x."""
    return ops.combine(x, index[:, None], x.new_ones(index.shape[0], 1, dtype=torch.float32))
