"""What one rank computes between the collectives. Nothing here communicates, or reads device data on the host."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_layer import ops
from moe_layer.config import MoEConfig
from moe_layer.layer import Experts
from moe_layer.weights import uses_fp8


def share_of(count: int, rank: int, ranks: int) -> range:
    """A rank's run of `count` things. The runs follow each other, and their lengths differ by at most one."""
    return range(count * rank // ranks, count * (rank + 1) // ranks)


class Outbox(NamedTuple):
    """Where a rank's tokens go. A row is one token on its way to one rank; the rows are in rank order."""

    counts: Tensor  # [ranks], the rows for each
    slots: Tensor  # `token * k + j` of each row, then padding
    rows: Tensor  # [T, k], the row of a token's first slot on each rank; -1 in its other slots
    routing: Tensor  # int32 [T, 2k]: a token's ids, then the bits of its weights


@dataclass
class Shard:
    """One rank's modules. `experts` holds that rank's share alone; every rank has all of the other two."""

    config: MoEConfig
    router: nn.Module
    experts: Experts
    shared: nn.Module | None
    rank: int
    ranks: int

    def headroom(self, dtype: torch.dtype) -> int:
        """The power of two by which each rank's sum is divided until the ranks' sums are added.

        In fp16, one rank's sum may overflow where the total does not. It cannot while the weights add up to at most 1.
        """
        router = self.config.router
        if dtype is not torch.float16 or self.config.weight_inputs:
            return 1
        most = router.scale * (1 if router.renormalize or router.score == "softmax" else router.top_k)
        return 2 ** max(0, math.ceil(math.log2(most)))

    def uses_fp8(self, x: Tensor) -> bool:
        """Whether the unsharded layer would give x [T, H] FP8 activations."""
        config, experts = self.config, self.experts
        return experts.fp8_activations and uses_fp8(
            x.shape[0], config.router.top_k, config.num_experts, experts.batch_invariant
        )

    def _told(self, fp8: bool) -> dict[str, bool]:
        """What experts with `fp8_activations` must be told, as they see only part of the call and of the layer."""
        return {"_fp8": fp8} if self.experts.fp8_activations else {}

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, **told: bool) -> Tensor:
        """The weighted sum of the experts held here, over `headroom`. The others' ids fall outside, and are skipped."""
        held, headroom = share_of(self.config.num_experts, self.rank, self.ranks), self.headroom(x.dtype)
        if not held:
            return x.new_zeros(x.shape)
        y: Tensor = self.experts(x, ids - held.start, weights if headroom == 1 else weights / headroom, **told)
        return y

    def partial_sum(self, x: Tensor) -> Tensor:
        """This rank's term of the output, in fp32, for x [T, H] that is the same on all ranks.

        The ranks divide the tokens among them for the shared expert, which so counts, and costs, once.
        """
        ids, weights = self.router(x)
        y = self._routed(x, ids, weights, **self._told(self.uses_fp8(x)))
        y = y.to(torch.promote_types(x.dtype, torch.float32))
        if (headroom := self.headroom(x.dtype)) != 1:
            y *= headroom
        if self.shared is not None:
            # Rounded up, so that rank 0 has the most, and as bare arithmetic, so that a compiled T stays symbolic.
            start, stop = ((x.shape[0] * rank + self.ranks - 1) // self.ranks for rank in (self.rank, self.rank + 1))
            y[start:stop].add_(self.shared(x[start:stop]))
        return y

    def address(self, x: Tensor) -> Outbox:
        """Routes x [T, H]. A token gets one row for each rank that holds any of its experts."""
        ids, weights = self.router(x)
        owners = (ids * self.ranks + (self.ranks - 1)) // self.config.num_experts  # the inverse of `share_of`
        # Keeping k slots a token, rather than one for each rank, needs no kernel beyond those of the single layer.
        repeated = (owners[:, :, None] == owners[:, None, :]).tril(-1).any(2)
        offsets, slots, rows = ops.dispatch(owners.masked_fill(repeated, -1), self.ranks)
        return Outbox(offsets.diff(), slots, rows, torch.cat([ids.int(), weights.float().view(torch.int32)], dim=1))

    def pack(self, x: Tensor, outbox: Outbox, rows: int) -> tuple[Tensor, Tensor]:
        """The tokens and the routing to send. `rows` is the sum of the outbox's counts."""
        tokens = outbox.slots[:rows] // outbox.rows.shape[1]
        return x.index_select(0, tokens), outbox.routing.index_select(0, tokens)

    def serve(self, x: Tensor, routing: Tensor, fp8: bool = False) -> Tensor:
        """The answer to each row that has arrived. `fp8` is what `uses_fp8` told their sender."""
        top_k = routing.shape[1] // 2
        return self._routed(x, routing[:, :top_k], routing.view(torch.float32)[:, top_k:], **self._told(fp8))

    def collect(self, answers: Tensor, outbox: Outbox) -> Tensor:
        """The sum of each token's answers, in fp32 and in slot order."""
        weights = answers.new_full(outbox.rows.shape, self.headroom(answers.dtype), dtype=torch.float32)
        return ops.combine(answers, outbox.rows, weights)
