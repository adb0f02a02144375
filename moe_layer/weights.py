"""The tensors of one call, as the layer hands them to a backend."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layer.config import MoEConfig
from moe_layer.formats import Format, LowRank, Projection

PROJECTIONS = ("gate_up_proj", "down_proj")  # the names of the routed experts' two in a module

# The expert cache's policy. A use adds to an expert's score, and each decode call takes 1/64 off every score.
USE, DECAY_SHIFT = 1 << 16, 6
DECODE_TOKENS, DECODE_IDS = 64, 1024

# With fewer rows for each expert, reading the weights takes the time, and FP8 activations would gain nothing.
FP8_ROWS_PER_EXPERT = 64
FP8_THIN = 32  # nor would they with a hidden size of so many times the experts' width, where moving tokens takes it

# One of the classes below, or its fields as a plain tuple, which takes a decode call far less time to build.
Fields = tuple[Any, ...]


class RouterWeights(NamedTuple):
    weight: Tensor  # [E, H]
    bias: Tensor | None = None  # [E], added to the logits
    selection_bias: Tensor | None = None  # fp32 [E], added to the scores for the choice alone


class ExpertWeights(NamedTuple):
    gate_up: Projection  # [E, 2I, H]; [E, I, H] when the activation has no gate
    down: Projection  # [E, H, I]


class LowRanks(NamedTuple):
    """An adapter's, for each of `ExpertWeights`."""

    gate_up: LowRank | None = None
    down: LowRank | None = None


class SharedWeights(NamedTuple):
    gate_up: Tensor  # [2S, H]; [S, H] when the activation has no gate, or when `up` holds the other half
    down: Tensor  # [H, S]
    up: Tensor | None = None  # [S, H]
    gate: Tensor | None = None  # [1, H]; the output is scaled by sigmoid(x @ gate.T)


class CachedWeights(NamedTuple):
    host: ExpertWeights  # all E experts
    slots: ExpertWeights  # some of them, on the input's device; no slot is empty
    table: Tensor  # int32: each expert's slot or -1, then each one's score, then a zero that a kernel counts with
    counts: Tensor  # int64: the hits and the misses

    @property
    def experts(self) -> int:
        return len(self.host.down.weight)


def is_decode(tokens: int, top_k: int) -> bool:
    """Whether a call changes the cache. A prompt needs nearly every expert, and would only evict the useful ones."""
    return tokens <= DECODE_TOKENS and tokens * top_k <= DECODE_IDS


def uses_fp8(tokens: int, top_k: int, experts: int, batch_invariant: bool) -> bool:
    """Whether `fp8_activations` applies to a call, on any device. The counts are the whole call's and layer's.

    It compares `tokens` once, so that torch.compile needs one graph for each answer.
    """
    return batch_invariant or tokens > max(DECODE_TOKENS, (FP8_ROWS_PER_EXPERT * experts - 1) // top_k)


def in_format(experts: ExpertWeights, format: Format | None) -> ExpertWeights:
    """The same tensors, read as another format with their layout."""
    return ExpertWeights(experts.gate_up._replace(format=format), experts.down._replace(format=format))


def low_ranks_in(experts: ExpertWeights) -> LowRanks:
    return LowRanks(experts.gate_up.low_rank, experts.down.low_rank)


def adapted(experts: ExpertWeights, low_ranks: LowRanks) -> ExpertWeights:
    """The same tensors, with these factors in place of any that they had."""
    gate_up, down = experts
    if gate_up.low_rank is low_ranks.gate_up and down.low_rank is low_ranks.down:
        return experts
    return ExpertWeights(gate_up._replace(low_rank=low_ranks.gate_up), down._replace(low_rank=low_ranks.down))


def tensors_of(experts: ExpertWeights) -> list[Tensor]:
    return [field for projection in experts for field in projection[:5] if field is not None]


def room_for(like: ExpertWeights, count: int, device: torch.device) -> ExpertWeights:
    """Uninitialised memory for so many experts, each laid out as in `like`, whose tensors have no gaps."""

    def room(tensor: Tensor) -> Tensor:
        strides = (tensor.numel() // len(tensor), *tensor.stride()[1:])
        return torch.empty_strided((count, *tensor.shape[1:]), strides, dtype=tensor.dtype, device=device)

    return ExpertWeights(*(each.map(room) for each in like))


def copy_expert(to: ExpertWeights, place: int, source: ExpertWeights, expert: int) -> None:
    for target, values in zip(tensors_of(to), tensors_of(source), strict=True):
        target[place] = values[expert]


def expert_weights(fields: Fields) -> ExpertWeights:
    gate_up, down = fields
    return ExpertWeights(Projection(*gate_up), Projection(*down))


def blank_projections(config: MoEConfig) -> dict[str, Projection]:
    """The routed experts' two matrices by their names in a module: dense, and with no data."""
    experts, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
    halves, blank = 1 + config.resolved_activation.gated, partial(torch.empty, device="meta")
    gate_up = Projection(blank(experts, halves * width, hidden), halves=halves)
    return {"gate_up_proj": gate_up, "down_proj": Projection(blank(experts, hidden, width))}
