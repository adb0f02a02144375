"""The router, the routed experts and the shared expert as torch modules. They own the weights; `ops` does the work."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.config import MoEConfig, checked_flag
from moe_layer.errors import ConfigError
from moe_layer.formats import Format, Projection
from moe_layer.formats.base import Device
from moe_layer.layer.cache import Cacheable
from moe_layer.ops import checks, fused
from moe_layer.torch_internals import Stateful, member
from moe_layer.weights import (
    PROJECTIONS,
    ExpertWeights,
    Fields,
    RouterWeights,
    SharedWeights,
    blank_projections,
    expert_weights,
)


class Part(Stateful):
    """What the router, the routed experts and the shared expert have in common."""

    def __init__(
        self,
        config: MoEConfig,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(config, MoEConfig):
            raise ConfigError(f"config must be a MoEConfig, not {type(config).__name__}")
        if dtype is not None and dtype not in checks.FLOATS:
            raise ConfigError(f"dtype must be one of {', '.join(map(str, checks.FLOATS))}, not {dtype!r}")
        self.config = config
        self.activation = config.resolved_activation
        self.batch_invariant = checked_flag("batch_invariant", batch_invariant)
        for name, shape in self._shapes().items():
            # An absent weight is a plain attribute, which is read faster than a parameter registered as None.
            data = None if shape is None else torch.empty(shape, device=device, dtype=dtype)
            setattr(self, name, None if data is None else nn.Parameter(data, requires_grad=False))
        self._add_buffers(device)
        self.reset_parameters()

    def _shapes(self) -> dict[str, tuple[int, ...] | None]:
        raise NotImplementedError

    def _add_buffers(self, device: Device) -> None:
        pass

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Zero the biases, and draw each matrix as `nn.Linear` does: uniform within 1 / sqrt(inputs)."""
        for name, tensor in (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)):
            if name.endswith("bias"):
                tensor.zero_()
            else:
                bound = tensor.shape[-1] ** -0.5
                tensor.uniform_(-bound, bound)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(weight.shape)}" for name, weight in self.named_parameters(recurse=False))


class Router(Part):
    """Chooses each token's experts. `selection_bias` is a buffer that stays fp32 whatever the module is cast to."""

    weight: Tensor
    bias: Tensor | None
    selection_bias: Tensor | None

    def _shapes(self) -> dict[str, tuple[int, ...] | None]:
        experts = self.config.num_experts
        return {"weight": (experts, self.config.hidden_size), "bias": (experts,) if self.config.router.bias else None}

    def _add_buffers(self, device: Device) -> None:
        if self.config.router.selection_bias:
            bias = torch.empty(self.config.num_experts, device=device, dtype=torch.float32)
            self.register_buffer("selection_bias", bias)
        else:
            self.selection_bias = None

    def _converted(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        result = convert(tensor)
        narrowed = tensor is self.selection_bias and result.dtype is not torch.float32
        return tensor.to(result.device, torch.float32) if narrowed else result

    def _loading(self, state: dict[str, Any], prefix: str) -> None:
        if isinstance(bias := state.get(prefix + "selection_bias"), Tensor):
            state[prefix + "selection_bias"] = bias.float()  # for assign=True

    def _fields(self) -> Fields:
        return member(self, "weight"), member(self, "bias"), member(self, "selection_bias")

    def _weights(self) -> RouterWeights:
        return RouterWeights(*self._fields())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For x [..., H], int32 ids and fp32 weights [T, k], best first, scale included."""
        return fused.router(x, self._weights(), self.config.router, batch_invariant=self.batch_invariant)


class Experts(Cacheable, Part):
    """The routed experts."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None
    format: Format | None = None  # None: dense

    @property
    def dtype(self) -> torch.dtype:
        """Of the input and the output."""
        return self.down_proj.dtype

    def _shapes(self) -> dict[str, tuple[int, ...] | None]:
        shapes = {name: blank.shape for name, blank in blank_projections(self.config).items()}
        biased = self.config.expert_bias
        return {**shapes, **{f"{name}_bias": shape[:2] if biased else None for name, shape in shapes.items()}}

    def _fields(self) -> Fields:
        halves = 1 + self.activation.gated
        return (
            (member(self, "gate_up_proj"), None, None, None, member(self, "gate_up_proj_bias"), None, halves, False),
            (member(self, "down_proj"), None, None, None, member(self, "down_proj_bias"), None, 1, False),
        )

    def _weights(self) -> ExpertWeights:
        return expert_weights(self._fields())

    def _projections(self) -> dict[str, Projection]:
        return dict(zip(PROJECTIONS, self._weights(), strict=True))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, *, _fp8: bool | None = None) -> Tensor:
        """The weighted sum of the experts `ids` [T, k] for x [..., H]. An id outside [0, E) is skipped."""
        # A shard sees only part of a call and of the experts, so `_fp8` tells it whether `fp8_activations` applies.
        return fused.experts(
            x,
            ids,
            weights,
            fused.with_fp8(self._weights()) if _fp8 else self._fields(),
            self.activation,
            batch_invariant=self.batch_invariant,
            fp8_activations=self._fp8_activations and _fp8 is None,
            weight_inputs=self.config.weight_inputs,
            cache=self.cache,
        )


class SharedExpert(Part):
    """The expert that every token passes through."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate: Tensor | None

    def _shapes(self) -> dict[str, tuple[int, ...] | None]:
        hidden, intermediate = self.config.hidden_size, self.config.shared_intermediate_size
        return {
            "gate_up_proj": ((1 + self.activation.gated) * intermediate, hidden),
            "down_proj": (hidden, intermediate),
            "gate": (1, hidden) if self.config.shared_gate else None,
        }

    def _fields(self) -> Fields:
        return member(self, "gate_up_proj"), member(self, "down_proj"), None, member(self, "gate")

    def _weights(self) -> SharedWeights:
        return SharedWeights(*self._fields())

    def forward(self, x: Tensor) -> Tensor:
        """The output for x [..., H], after the sigmoid gate if there is one."""
        return fused.shared(x, self._weights(), self.activation, batch_invariant=self.batch_invariant)


def select_experts(experts: Experts, held: range) -> Experts:
    """A module with copies of those experts alone, numbered from 0. Its `config` still describes the whole layer.

    Every tensor of the routed experts, in every weight format, has the expert as its first axis.
    """
    selected = copy.copy(experts)
    vars(selected).update({name: copy.copy(value) for name, value in vars(experts).items() if isinstance(value, dict)})
    for name, tensor in (*experts.named_parameters(), *experts.named_buffers()):
        part = tensor.detach()[held.start : held.stop].clone()
        setattr(selected, name, nn.Parameter(part, requires_grad=False) if isinstance(tensor, nn.Parameter) else part)
    return selected
