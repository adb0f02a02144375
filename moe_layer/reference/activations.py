"""What an expert applies between its two projections."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.config import Activation


def _gelu_tanh(x: Tensor) -> Tensor:
    """As a sigmoid: torch's own adds 1 to a tanh, which cancels for a negative x."""
    bounded = x.clamp(-100, 100)  # the sigmoid is 0 or 1 by then, and the cube must not overflow
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (bounded + 0.044715 * bounded**3))


def _gpt_oss(gate: Tensor, up: Tensor, limit: float, slope: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + 1)


_GATED: dict[str, Callable[[Tensor, Tensor, Any, Any], Tensor]] = {
    "swiglu": lambda gate, up, limit, slope: F.silu(gate) * up,
    "geglu": lambda gate, up, limit, slope: _gelu_tanh(gate) * up,
    "clamp_swiglu": lambda gate, up, limit, slope: F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit),
    "swiglu_clamp": lambda gate, up, limit, slope: F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit),
    "gpt_oss": _gpt_oss,
}
_UNGATED: dict[str, Callable[[Tensor], Tensor]] = {"relu2": lambda up: F.relu(up).square()}


def activate(gate_up: Tensor, activation: Activation, interleaved: bool = False) -> Tensor:
    """[..., 2I] to [..., I], or [..., I] to the same without a gate. It works in fp32 and rounds once."""
    wide = gate_up.to(torch.promote_types(gate_up.dtype, torch.float32))
    if not activation.gated:
        return _UNGATED[activation.name](wide).to(gate_up.dtype)
    gate, up = (wide[..., 0::2], wide[..., 1::2]) if interleaved else wide.chunk(2, dim=-1)
    return _GATED[activation.name](gate, up, activation.limit, activation.slope).to(gate_up.dtype)
