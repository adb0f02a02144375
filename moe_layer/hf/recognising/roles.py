"""Finds a block's router and shared expert by the names that transformers gives them."""

from itertools import chain

from torch import Tensor, nn

from moe_layer.errors import MoEError
from moe_layer.torch_internals import children

_ROUTERS = ("gate", "router")
_SHARED_EXPERTS = ("shared_expert", "shared_experts", "shared_mlp")
_SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")


class NotFused(MoEError):
    """Why a block keeps its own router."""


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))


def is_encoded(tensor: Tensor) -> bool:
    """Whether it passes for a float tensor whose memory holds something else, as torchao's do."""
    return hasattr(tensor, "__tensor_flatten__") and not type(tensor).__module__.startswith("torch.")


def router_name(block: nn.Module) -> str:
    for name in _ROUTERS:
        if children(block).get(name) is not None:
            return name
    raise NotFused("the experts have no router beside them")


def tensor_roles(block: nn.Module) -> dict[str, str]:
    """The name in the block of each router and shared-expert tensor, by its field of RouterWeights or SharedWeights.

    Raises NotFused if the block holds a tensor that has no part in our layer.
    """
    router = router_name(block)
    names = [name for name, _ in chain(block.named_parameters(), block.named_buffers())]
    choices = {
        "router.weight": [f"{router}.{inner}weight" for inner in ("", "gate.", "wg.")],
        "router.bias": [f"{router}.bias"],
        "router.selection_bias": [name for name in names if name.endswith(_SELECTION_BIASES)],
        "shared.gate_up": [f"{s}.{p}_proj.weight" for s in _SHARED_EXPERTS for p in ("gate", "gate_up", "up")],
        "shared.down": [f"{s}.down_proj.weight" for s in _SHARED_EXPERTS],
        "shared.up": [f"{s}.up_proj.weight" for s in _SHARED_EXPERTS],
        "shared.gate": ["shared_expert_gate.weight"],
    }
    roles = {}
    for role, options in choices.items():
        if name := next((option for option in options if option in names), None):
            roles[role] = name
            names.remove(name)
    if unknown := [name for name in names if not name.startswith("experts.")]:
        raise NotFused(f"our layer has no part like `{unknown[0]}`")
    if "router.weight" not in roles:
        raise NotFused("the router is not a linear layer")
    for name, weight in block.named_parameters():
        if name in roles.values() and (is_encoded(weight) or weight.element_size() == 1):
            raise NotFused(f"another library has quantised `{name}`")
    return roles
