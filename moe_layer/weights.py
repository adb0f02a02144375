"""The tensors of one call, as the layer hands them to a backend. None of them is ever copied."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layer.config import MoEConfig
from moe_layer.formats import Projection

PROJECTIONS = ("gate_up_proj", "down_proj")  # the names of the routed experts' two in a module

# One of the classes below, or its fields as a plain tuple, which takes a decode call far less time to build.
Fields = tuple[Any, ...]


class RouterWeights(NamedTuple):
    weight: Tensor  # [E, H]
    bias: Tensor | None = None  # [E], added to the logits
    selection_bias: Tensor | None = None  # fp32 [E], added to the scores for the choice alone


class ExpertWeights(NamedTuple):
    gate_up: Projection  # [E, 2I, H]; [E, I, H] when the activation has no gate
    down: Projection  # [E, H, I]


class SharedWeights(NamedTuple):
    gate_up: Tensor  # [2S, H]; [S, H] when the activation has no gate, or when `up` holds the other half
    down: Tensor  # [H, S]
    up: Tensor | None = None  # [S, H]
    gate: Tensor | None = None  # [1, H]; the output is scaled by sigmoid(x @ gate.T)


def expert_weights(fields: Fields) -> ExpertWeights:
    gate_up, down = fields
    return ExpertWeights(Projection(*gate_up), Projection(*down))


def blank_projections(config: MoEConfig) -> dict[str, Projection]:
    """The routed experts' two matrices by their names in a module: dense, and with no data."""
    experts, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
    halves, blank = 1 + config.resolved_activation.gated, partial(torch.empty, device="meta")
    gate_up = Projection(blank(experts, halves * width, hidden), halves=halves)
    return {"gate_up_proj": gate_up, "down_proj": Projection(blank(experts, hidden, width))}
