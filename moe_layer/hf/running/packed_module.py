"""A transformers experts module that holds our packed experts in place of its dense parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.hf.classes import Swapped, set_class
from moe_layer.hf.recognising.experts import plan_experts
from moe_layer.hf.running import experts as routed
from moe_layer.hf.saving.methods import extend_models
from moe_layer.layer import PackedBuffers
from moe_layer.torch_internals import buffers, parameters
from moe_layer.weights import PROJECTIONS, ExpertWeights


class PackedModule(Swapped, PackedBuffers, pickled_as="packed experts"):
    """No code of transformers can read these weights, so the forward is ours whatever implementation is chosen."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._moe_layer_plan = plan_experts(self, state["_moe_layer_plan"].batch_invariant)
        extend_models()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return routed.forward(self, hidden_states, top_k_index, top_k_weights)


def install(model: nn.Module, path: str, experts: ExpertWeights, dtype: torch.dtype) -> None:
    """Gives the module at `path` those packed experts in place of its own. `dtype` is that of its tokens."""
    module = model.get_submodule(path)
    parameters(module).clear()
    buffers(module).clear()
    for name, projection in zip(PROJECTIONS, experts, strict=True):
        buffers(module).update(projection._replace(bias=None).named(name))
        bias = None if projection.bias is None else nn.Parameter(projection.bias, requires_grad=False)
        setattr(module, f"{name}_bias", bias)  # None is read faster than a missing attribute
    vars(module).update(format=experts.down.format, _dtype=dtype)
    set_class(module, PackedModule)
    extend_models()
