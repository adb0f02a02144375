"""The whole layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer import formats
from moe_layer.config import MoEConfig, checked_flag
from moe_layer.errors import UnsupportedError
from moe_layer.formats import Format
from moe_layer.formats.base import Device
from moe_layer.layer.packed import PackedExperts
from moe_layer.layer.parts import Experts, Part, Router, SharedExpert
from moe_layer.ops import choice, fused
from moe_layer.torch_internals import children, has_global_hooks, has_hooks

# The forwards that the fused call stands for.
_FORWARDS: dict[type, Any] = {kind: kind.forward for kind in (Router, Experts, PackedExperts, SharedExpert)}


def _is_ours(part: Any, kind: type) -> bool:
    """Whether nobody has patched or replaced a part, so that its weights and its config say all that it computes."""
    own: Any = type(part)
    return issubclass(own, kind) and _FORWARDS.get(own) is part.__dict__.get("forward", own.forward)


def are_one_layer(router: Any, experts: Any, shared: Any) -> bool:
    """Whether one MoEConfig describes the parts."""
    if not (_is_ours(router, Router) and _is_ours(experts, Experts)):
        return False
    if shared is not None and not (_is_ours(shared, SharedExpert) and shared.activation == experts.activation):
        return False
    return router.config.num_experts == experts.config.num_experts


class MoELayer(nn.Module):
    """A Mixture-of-Experts layer: `router`, `experts` and, if the config has one, `shared`.

    The weights start random, and frozen, as the layer is for inference; `requires_grad_()` thaws them.

    Args:
        config: What the layer computes.
        device: Where the weights live; "meta" allocates nothing.
        dtype: The weights' dtype, by default torch's. The kernels take bfloat16 and float16.
        batch_invariant: Give a token the same bits whatever else is in the batch, at some cost in speed.
        format: Keep the routed experts packed in this weight format, given as to `quantize`.
        fp8_activations: Let large calls of 4-bit experts multiply in FP8, which is faster and rounds more.
    """

    def __init__(
        self,
        config: MoEConfig,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        format: str | Format | None = None,
        fp8_activations: bool = False,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"device": device, "dtype": dtype, "batch_invariant": batch_invariant}
        vars(self)["config"] = config
        self.router = Router(config, **options)
        self.experts = (
            Experts(config, **options) if format is None else PackedExperts(config, formats.resolve(format), **options)
        )
        self.shared = SharedExpert(config, **options) if config.shared_intermediate_size else None
        self.fp8_activations = fp8_activations

    @property
    def config(self) -> MoEConfig:
        """What the layer computes, which follows any part that has been replaced. Setting it sets it on every part."""
        config: MoEConfig = self.experts.config if isinstance(self.experts, Experts) else vars(self)["config"]
        changes: dict[str, Any] = {"router": self.router.config.router} if isinstance(self.router, Router) else {}
        if self.shared is None or isinstance(self.shared, SharedExpert):
            shared = self.shared and self.shared.config
            changes["shared_intermediate_size"] = shared.shared_intermediate_size if shared else 0
            changes["shared_gate"] = shared.shared_gate if shared else False
        same = all(getattr(config, name) == value for name, value in changes.items())
        return config if same else replace(config, **changes)

    @config.setter
    def config(self, config: MoEConfig) -> None:
        vars(self)["config"] = config
        for part in self.children():
            if isinstance(part, Part):
                part.config, part.activation = config, config.resolved_activation

    @property
    def batch_invariant(self) -> bool:
        """Whether a token's bits are independent of the batch. Setting it sets it on every part."""
        return self.experts.batch_invariant

    @batch_invariant.setter
    def batch_invariant(self, value: bool) -> None:
        for part in self.modules():
            if isinstance(part, Part):
                part.batch_invariant = checked_flag("batch_invariant", value)

    @property
    def fp8_activations(self) -> bool:
        """Whether large calls of 4-bit experts multiply in FP8. It belongs to `experts`."""
        return any(part.fp8_activations for part in self.modules() if isinstance(part, Experts))

    @fp8_activations.setter
    def fp8_activations(self, value: bool) -> None:
        parts = [part for part in self.modules() if isinstance(part, Experts)]
        if checked_flag("fp8_activations", value) and not parts:
            raise UnsupportedError(f"`fp8_activations` needs our own `experts`, not a {type(self.experts).__name__}")
        for part in parts:
            part.fp8_activations = value

    def forward(self, x: Tensor) -> Tensor:
        """The routed experts plus the shared one, for x [..., H]."""
        parts = children(self)
        router, experts, shared = parts["router"], parts["experts"], parts.get("shared")
        if (
            are_one_layer(router, experts, shared)
            and router.batch_invariant is experts.batch_invariant
            and not (has_global_hooks() or has_hooks(router) or has_hooks(experts))
            and (shared is None or (shared.batch_invariant is experts.batch_invariant and not has_hooks(shared)))
        ):
            return fused.moe(
                x,
                router._fields(),
                router.config.router,
                experts._fields(),
                None if shared is None else shared._fields(),
                experts.activation,
                batch_invariant=experts.batch_invariant,
                fp8_activations=experts._fp8_activations,
                weight_inputs=experts.config.weight_inputs,
                cache=experts.cache,
            )
        y: Tensor = experts(x, *router(x))
        return y if shared is None else y + shared(x)

    def warmup(self) -> None:
        """Compile and load every kernel that this layer can use, so that no later call waits for the compiler."""
        experts = self.experts
        if (device := (experts.cache or experts.down_proj).device).type == "cuda":
            for format in formats.of_calls(experts.format, experts.fp8_activations):
                choice.warmup(self.config, experts.dtype, device, format)
