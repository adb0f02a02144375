"""The expert cache's policy, and a layer's experts by way of it."""

from functools import partial

import torch
from torch import Tensor

from moe_layer.config import Activation
from moe_layer.reference.pipeline import in_pieces, routed_and_shared, scratch_width
from moe_layer.weights import (
    DECAY_SHIFT,
    USE,
    CachedWeights,
    LowRanks,
    SharedWeights,
    adapted,
    copy_expert,
    is_decode,
    low_ranks_in,
    room_for,
)


def admit(cache: CachedWeights, used: Tensor) -> None:
    """Brings in the experts that a decode call misses, as far as slots hold others than those that it has `used` [E].

    An expert's score counts its uses, and loses a share with each call. The lowest scores leave, lower experts first.
    """
    places, scores = cache.table[:-1].view(2, -1)
    scores += (-scores >> DECAY_SHIFT) + used * USE
    misses, may_leave = (torch.where(each)[0] for each in (used & (places < 0), ~used & (places >= 0)))
    victims = may_leave[scores[may_leave].argsort(stable=True)]
    for expert, victim in zip(misses.tolist(), victims.tolist(), strict=False):
        slot, places[victim] = int(places[victim]), -1
        copy_expert(cache.slots, slot, cache.host, expert)
        places[expert] = slot


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    cache: CachedWeights,
    shared: SharedWeights | None,
    activation: Activation,
    batch_invariant: bool,
) -> Tensor:
    """The layer after its router. The call's experts are gathered in their order, so its bits ignore the cache."""
    places = cache.table[: cache.experts]
    valid = (ids >= 0) & (ids < cache.experts)
    used = torch.zeros_like(places, dtype=torch.bool).index_fill_(0, ids[valid].long(), True)
    cache.counts.add_(torch.stack([(used & (places >= 0)).sum(), (used & (places < 0)).sum()]))
    if len(ids) and is_decode(*ids.shape):
        admit(cache, used)
    needed = torch.where(used)[0].tolist() or [0]
    gathered = room_for(cache.slots, len(needed), x.device)
    for at, (expert, slot) in enumerate(zip(needed, places[needed].tolist(), strict=True)):
        copy_expert(gathered, at, *((cache.host, expert) if slot < 0 else (cache.slots, slot)))
    gathered = adapted(gathered, LowRanks(*(each and each.select(needed) for each in low_ranks_in(cache.slots))))
    ids = torch.where(valid, (used.cumsum(0) - 1)[torch.where(valid, ids, 0).long()], -1)
    width = ids.shape[1] * scratch_width(gathered.down) + (0 if shared is None else scratch_width(shared.down))
    piece = partial(routed_and_shared, experts=gathered, shared=shared, activation=activation)
    return in_pieces(piece, width, x, ids, weights, batch_invariant=batch_invariant)
