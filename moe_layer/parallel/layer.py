"""`ExpertParallel`: a rank's modules, and the order of its steps and collectives in each mode."""

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.checkpoint import load_share
from moe_layer.errors import ConfigError, InputError, UnsupportedError
from moe_layer.formats import Format
from moe_layer.layer import Cacheable, MoELayer, select_experts
from moe_layer.ops import checks
from moe_layer.parallel.agreement import build_together
from moe_layer.parallel.exchange import Exchange, withdraw
from moe_layer.parallel.shard import Shard, share_of

MODES = ("all_to_all", "all_reduce")


class ExpertParallel(nn.Module):
    """One rank's part of a MoE layer: its share of the routed experts, and all of the router and the shared expert.

    Building it and calling it are collectives: every rank of the group must do so, in the same order.

    Args:
        layer: The whole layer, the same on every rank. This rank's part is copied out of it. See also `load`.
        group: The ranks that share the layer; by default all.
        mode: With "all_to_all", each rank gives its own tokens, any number of them, and gets their outputs. With
            "all_reduce", all ranks must give the same tokens, and all get the whole output, with no host read.

    Attributes:
        local_experts: The range of the layer's experts that `experts` holds.
    """

    def __init__(self, layer: MoELayer, group: dist.ProcessGroup | None = None, *, mode: str = "all_to_all") -> None:
        first = next(layer.parameters(), None) if isinstance(layer, nn.Module) else None
        self._build(partial(_copy_share, layer), group, mode, None if first is None else first.device)

    @classmethod
    def load(
        cls,
        path_or_hub_id: str | os.PathLike[str],
        layer_index: int | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        mode: str = "all_to_all",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        format: str | Format | None = None,
        batch_invariant: bool = False,
        revision: str | None = None,
        fp8_activations: bool = False,
    ) -> Self:
        """As `load_layer`, but each rank reads only its own routed experts."""
        options: dict[str, Any] = {"device": device, "dtype": dtype, "format": format, "revision": revision}
        options |= {"batch_invariant": batch_invariant, "fp8_activations": fp8_activations}
        with_share = partial(load_share, path_or_hub_id, layer_index, **options)
        self = cls.__new__(cls)
        self._build(with_share, group, mode, device)
        return self

    def _build(
        self,
        with_share: Callable[[Callable[[int], range]], MoELayer],
        group: dist.ProcessGroup | None,
        mode: str,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        rank, ranks = _place_in(group)
        share = partial(share_of, rank=rank, ranks=ranks)

        def build() -> MoELayer:
            if mode not in MODES:
                raise ConfigError(f"mode must be {' or '.join(map(repr, MODES))}, not {mode!r}")
            layer = with_share(share)
            if layer.batch_invariant and mode == "all_reduce":
                raise UnsupportedError("an all-reduce adds in an order that depends on the batch; use 'all_to_all'")
            return layer

        layer = build_together(build, mode, group, device)
        self.config, self.group, self.mode = layer.config, group, mode
        self.router, self.experts, self.shared = layer.router, layer.experts, layer.shared
        self.local_experts = share(layer.config.num_experts)
        self._rank, self._ranks = rank, ranks

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}, rank {self._rank} of {self._ranks}, local_experts={self.local_experts}"

    def forward(self, x: Tensor) -> Tensor:
        """The whole layer's output for x [..., H]."""
        shard = Shard(self.config, self.router, self.experts, self.shared, self._rank, self._ranks)
        with torch.no_grad():
            y = self._all_reduce(shard, x) if self.mode == "all_reduce" else self._all_to_all(shard, x)
        if torch.is_grad_enabled() and (sources := [t for t in (x, *self.parameters()) if t.requires_grad]):
            y = _NoGradient.apply(y, *sources)
        return y.view(x.shape)

    def _tokens(self, x: Tensor) -> Tensor:
        """x as [T, H]. Its dtype is checked here, since a rank without experts would let any through."""
        tokens, dtype = checks.tokens(x, self.experts.down_proj), self.experts.dtype
        if tokens.dtype is not dtype and not torch.is_autocast_enabled(x.device.type):
            raise InputError(f"x is {x.dtype}, but the layer is {dtype}; convert one of them with .to()")
        return tokens.to(dtype)

    def _all_reduce(self, shard: Shard, x: Tensor) -> Tensor:
        x = self._tokens(x)
        y = shard.partial_sum(x)
        if x.shape[0]:
            dist.all_reduce(y, group=self.group)
        return y.to(x.dtype)

    def _all_to_all(self, shard: Shard, x: Tensor) -> Tensor:
        try:
            x = self._tokens(x)
            outbox = shard.address(x)
        except InputError:
            withdraw(self.router.weight.device, self.group)
            raise
        exchange = Exchange.announce(outbox.counts, shard.uses_fp8(x), self.group)
        tokens, routing = shard.pack(x, outbox, sum(exchange.sent))
        fp8, sizes = zip(*exchange.runs(), strict=True)
        served = list(map(shard.serve, exchange.send(tokens).split(sizes), exchange.send(routing).split(sizes), fp8))
        answers = exchange.answer(served[0] if len(served) == 1 else torch.cat(served))
        y = shard.collect(answers, outbox)
        return y if self.shared is None else y.add_(self.shared(x))


class _NoGradient(torch.autograd.Function):
    """Ties an output to what it depends on, so that a backward through it raises instead of leaving them out."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *sources: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise UnsupportedError("ExpertParallel is for inference, and has no backward")


def _place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if not dist.is_initialized():
        raise ConfigError("ExpertParallel needs torch.distributed: start with torchrun, and call init_process_group")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ConfigError(f"group must be None or a ProcessGroup that this process belongs to, not {group!r}")
    return dist.get_rank(group), dist.get_world_size(group)


def _copy_share(layer: MoELayer, share: Callable[[int], range]) -> MoELayer:
    if not isinstance(layer, MoELayer):
        raise InputError(f"layer must be a MoELayer, not {type(layer).__name__}; ExpertParallel.load takes a path")
    if isinstance(layer.experts, Cacheable) and layer.experts.cache:
        raise UnsupportedError("ExpertParallel cannot be combined with `expert_cache`; use ExpertParallel.load")
    experts = select_experts(layer.experts, share(layer.config.num_experts))
    return copy.deepcopy(layer, {id(layer.experts): experts})
