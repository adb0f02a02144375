"""The all-to-all collectives: first the counts, which the host must read, then the rows."""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layer.errors import InputError

_NO_ROWS_FOLLOW = -1


class Exchange(NamedTuple):
    """How many rows this rank sends to each rank, and receives from each."""

    group: dist.ProcessGroup | None
    sent: list[int]
    received: list[int]
    fp8: list[bool]  # whether each rank's rows are to have FP8 activations

    @classmethod
    def announce(cls, counts: Tensor, fp8: bool, group: dist.ProcessGroup | None) -> "Exchange":
        """Tells each rank its entry of `counts`. Raises on every rank if one has called `withdraw` instead."""
        sent, received = torch.stack([counts, _all_to_all(2 * counts + fp8, group)]).tolist()
        if _NO_ROWS_FOLLOW in received:
            raise InputError(f"rank {received.index(_NO_ROWS_FOLLOW)} could not route its input; see its own error")
        return cls(group, sent, [each // 2 for each in received], [each % 2 == 1 for each in received])

    def runs(self) -> list[tuple[bool, int]]:
        """The received rows in as few runs as agree on `fp8`, at least one: that flag, and the run's length."""
        senders = [(fp8, count) for fp8, count in zip(self.fp8, self.received, strict=True) if count] or [(False, 0)]
        return [(fp8, sum(count for _, count in run)) for fp8, run in groupby(senders, lambda sender: sender[0])]

    def send(self, rows: Tensor) -> Tensor:
        return _all_to_all(rows, self.group, self.sent, self.received)

    def answer(self, rows: Tensor) -> Tensor:
        """Takes each row back to where `send` had it from."""
        return _all_to_all(rows, self.group, self.received, self.sent)


def withdraw(device: torch.device, group: dist.ProcessGroup | None) -> None:
    """Takes the place of `announce` on a rank that is about to raise, so that the others do not wait for its rows."""
    _all_to_all(torch.full((dist.get_world_size(group),), _NO_ROWS_FOLLOW, dtype=torch.int32, device=device), group)


def _all_to_all(
    rows: Tensor, group: dist.ProcessGroup | None, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    if rows.is_cuda and "cuda:gloo" in dist.get_backend_config(group):
        # torch does not promise gloo's all-to-all for CUDA tensors, and gloo would go through the host in any case.
        return _all_to_all(rows.cpu(), group, sent, received).to(rows.device)
    arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived
