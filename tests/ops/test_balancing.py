import pytest
import torch

from moe_layer import RouterConfig
from moe_layer.ops import balancing


@pytest.mark.parametrize("keep_all", [False, True])
def test_dense_routing_is_a_well_formed_operator(device, keep_all):
    logits = torch.randn(32, 5, device=device).bfloat16().T.requires_grad_()
    config = RouterConfig(top_k=4, score="sigmoid")
    probs, _ = balancing.route_dense(logits, config, keep_all=keep_all)
    torch.testing.assert_close(probs.sum(1), probs.new_ones(5))
    torch.library.opcheck(torch.ops.moe_layer.route_dense, (logits, config._key, None, keep_all))


def test_the_loss_is_a_well_formed_operator(device):
    probs = torch.ones(8, 5, device=device).T.requires_grad_()
    counts = torch.arange(16, device=device)[::2]
    assert balancing.aux_loss(probs, counts, 0.5).item() == 140
    torch.library.opcheck(torch.ops.moe_layer.aux_loss, (probs, counts.contiguous(), 0.5))
