"""A rank's own steps, for more ranks than a test can start."""

import random

import pytest
import torch

from moe_layer import RouterConfig
from moe_layer.layer import select_experts
from moe_layer.parallel.shard import Shard, share_of
from tests import oracle
from tests.builders import HIDDEN, make_layer, randn


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_ranks_adds_up_to_the_layer(seed):
    draw = random.Random(seed).randint
    experts, ranks = draw(1, 40), draw(1, 12)
    router = RouterConfig(top_k=draw(1, min(experts, 8)))
    layer = make_layer("cpu", torch.float32, num_experts=experts, router=router, shared_intermediate_size=16)
    parts = [select_experts(layer.experts, share_of(experts, rank, ranks)) for rank in range(ranks)]
    shards = [Shard(layer.config, layer.router, part, layer.shared, rank, ranks) for rank, part in enumerate(parts)]
    x = randn(draw(0, 30), HIDDEN, device="cpu", dtype=torch.float32, seed=seed)
    oracle.assert_tokens_close(sum(shard.partial_sum(x) for shard in shards), layer(x))

    outbox = shards[0].address(x)
    counts = outbox.counts.tolist()
    tokens, routing = (rows.split(counts) for rows in shards[0].pack(x, outbox, sum(counts)))
    answers = torch.cat(list(map(Shard.serve, shards, tokens, routing)))
    oracle.assert_tokens_close(shards[0].collect(answers, outbox) + layer.shared(x), layer(x))
