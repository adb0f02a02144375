"""The `shards` mode: one rank's work in an 8-GPU DeepSeek-V3 layer, timed on one GPU, and an estimate of the whole.

Nothing is sent. The estimate adds the time that the rank's bytes would take at NVLink's nominal rate, and no latency.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from statistics import mean
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from scripts.benchmark import harness
from scripts.benchmark.harness import Layer
from scripts.benchmark.runner import Case
from scripts.benchmark.shared import SharedLayer

if TYPE_CHECKING:
    from moe_layer.parallel.shard import Shard

RANKS = 8
TOKENS = (1, 64, 512, 4096, 16384)  # of all ranks together
NVLINK = 450e3  # bytes/us in each direction: half of the 900 GB/s that NVIDIA gives for an H100 SXM
NOTE = (
    f"`estimate_us` is an estimate, not a measurement: the busiest of {RANKS} ranks' time on one GPU (`us`), plus "
    f"`link_mb` at NVLink's nominal {NVLINK / 1e3:.0f} GB/s. It leaves out latency and the host's time."
)


class RepeatedLayer(SharedLayer):
    """A layer in which every rank's experts have the same weights, so that one rank's memory holds it all."""

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = super().route(x)
        held = len(self.down) - 1
        return weights, torch.where(ids < len(self.router), ids % held, held)


class Step(NamedTuple):
    """One rank's part in one call."""

    run: Callable[[], Tensor]
    link_bytes: float  # in the busier direction


def build(shape: str) -> tuple[list["Shard"], Layer]:
    """Every rank's shard, and the layer that they make up."""
    from moe_layer import MoEConfig, MoELayer
    from moe_layer.layer import select_experts
    from moe_layer.parallel.shard import Shard
    from scripts.benchmark import ours

    hidden, intermediate, experts, top_k = harness.SHAPES[shape][:4]
    router = replace(MoEConfig.from_pretrained("deepseek-v3").router, top_k=top_k)
    config = replace(
        ours.plain_config(hidden, intermediate, experts, top_k), router=router, shared_intermediate_size=intermediate
    )
    drawn = harness.load((hidden, intermediate, experts // RANKS + 1, top_k))
    layer = RepeatedLayer(Layer.random(hidden, 1, experts, top_k).router, drawn.gate_up, drawn.down, top_k + 1)
    module = MoELayer(config, device="meta", dtype=torch.bfloat16)
    module.experts = select_experts(module.experts, range(experts // RANKS))
    state = {"router.weight": layer.router, "router.selection_bias": layer.bias}
    for name, weight in (("gate_up_proj", layer.gate_up), ("down_proj", layer.down)):
        state |= {f"experts.{name}": weight[:-1], f"shared.{name}": weight[-1]}
    module.load_state_dict(state, assign=True)
    return [Shard(config, module.router, module.experts, module.shared, rank, RANKS) for rank in range(RANKS)], layer


def _busiest(shards: Sequence["Shard"], x: Tensor) -> "Shard":
    """The rank that the others would wait for: it reads the most experts, and of such ranks has the most rows."""
    counts = shards[0].router(x)[0].flatten().bincount(minlength=shards[0].config.num_experts).view(RANKS, -1)
    loads = zip(counts.count_nonzero(1).tolist(), counts.sum(1).tolist(), strict=True)
    return max(zip(loads, shards, strict=True), key=lambda pair: pair[0])[1]


def all_reduce(shard: "Shard", x: Tensor) -> Step:
    ring = 2 * (RANKS - 1) / RANKS
    return Step(lambda: shard.partial_sum(x).to(x.dtype), ring * 4 * x.numel())


def all_to_all(shard: "Shard", x: Tensor) -> Step:
    """The rank owns the first eighth of x, and answers all the rows that x has for it."""
    own, everyones = x[: -(-len(x) // RANKS)], shard.address(x)
    runs = everyones.counts.tolist()
    tokens, routing = (rows.split(runs)[shard.rank].clone() for rows in shard.pack(x, everyones, sum(runs)))
    counts = shard.address(own).counts.tolist()
    answers = x.new_zeros(sum(counts), x.shape[1])

    def run() -> Tensor:
        assert shard.shared is not None
        outbox = shard.address(own)
        shard.pack(own, outbox, len(answers))
        shard.serve(tokens, routing)
        return shard.collect(answers, outbox).add_(shard.shared(own))

    rows = max(len(answers), len(tokens)) - counts[shard.rank]
    return Step(run, rows * (2 * x[0].nbytes + everyones.routing[0].nbytes))


MODES = {"all_reduce": all_reduce, "all_to_all": all_to_all}


def _measure(mode: str, shape: str, tokens: int) -> dict[str, float]:
    shards, layer = build(shape)
    inputs = layer.inputs(tokens)
    error = layer.error(
        lambda x: reduce(torch.add, (shard.partial_sum(x) for shard in shards)), inputs[: -(-64 // tokens)]
    )
    if not error < harness.ERROR_LIMIT["bf16"]:
        raise ArithmeticError(f"the ranks' outputs do not add up to the layer's: relative error {error}")
    steps = {id(x): MODES[mode](_busiest(shards, x), x) for x in inputs}
    us = harness.graph_us(lambda x: steps[id(x)].run(), inputs)
    link_bytes = mean(step.link_bytes for step in steps.values())
    return {
        "us": round(us, 1),
        "eager_us": round(harness.eager_us(lambda x: steps[id(x)].run(), inputs), 1),
        "link_mb": round(link_bytes / 1e6, 3),
        "estimate_us": round(us + link_bytes / NVLINK, 1),
    }


def cases(shape: str, tokens: Sequence[int]) -> list[Case]:
    return [Case("shards", mode, shape, t, partial(_measure, mode, shape, t)) for mode in MODES for t in tokens]
