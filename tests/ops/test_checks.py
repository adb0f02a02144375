"""Bad arguments raise before any backend sees them."""

import pytest
import torch

from moe_layer import Activation, MoEError, RouterConfig, ops
from moe_layer.ops import fused
from tests.builders import FULL, GROUPED_ROUTER, PLAIN_ROUTER, changed, interleaved, make_layer

LAYER = make_layer("cpu", torch.float32, **FULL)
ROUTER, EXPERTS, SHARED = (part._weights() for part in LAYER.children())
SWIGLU, RELU2 = Activation(name="swiglu"), Activation(name="relu2")
X, LOGITS, WEIGHT = torch.ones(3, 128), torch.ones(3, 16), torch.ones(2, 8, 128)
IDS, WEIGHTS, OFFSETS = torch.ones(3, 4, dtype=torch.int32), torch.ones(3, 4), torch.tensor([0, 1, 3])


def moe(router=ROUTER, experts=EXPERTS, shared=SHARED, config=GROUPED_ROUTER):
    return fused.moe(X, router, config, experts, shared, SWIGLU)


CASES = {
    "x must be a tensor, not list": lambda: LAYER([1.0]),
    "x has shape [], but must be [..., H]": lambda: LAYER(X[0, 0]),
    "x is torch.int64": lambda: LAYER(X.long()),
    "x is torch.bfloat16, but experts.down_proj is torch.float32": lambda: LAYER(X.bfloat16()),
    "x has a hidden size of 64": lambda: LAYER(X.view(6, 64)),
    "is on cpu, but the input is on meta": lambda: LAYER(X.to("meta")),
    "ids is torch.float32": lambda: LAYER.experts(X, WEIGHTS, IDS),
    "ids has shape [2, 4], but x holds 3 tokens": lambda: LAYER.experts(X, IDS[:2], WEIGHTS[:2]),
    "weights has shape [3, 2], but must be [3, 4]": lambda: LAYER.experts(X, IDS, WEIGHTS[:, :2]),
    "k is 0": lambda: LAYER.experts(X, IDS[:, :0], WEIGHTS[:, :0]),
    "a row for each of 16 experts": lambda: moe(
        ROUTER._replace(weight=torch.ones(8, 128), selection_bias=torch.ones(8))
    ),
    "router.weight is torch.float16": lambda: moe(ROUTER._replace(weight=ROUTER.weight.half())),
    "router.bias has shape [3]": lambda: moe(ROUTER._replace(bias=torch.ones(3))),
    "has selection_bias=False": lambda: moe(config=PLAIN_ROUTER),
    "no router.bias was given": lambda: moe(config=RouterConfig(top_k=2, selection_bias=True, bias=True)),
    "experts.gate_up_proj has shape [16, 64, 128]": lambda: moe(
        experts=changed(EXPERTS, gate_up={"weight": EXPERTS.down.weight.mT})
    ),
    "experts.down_proj_bias is torch.float16": lambda: moe(
        experts=changed(EXPERTS, down={"bias": EXPERTS.down.bias.half()})
    ),
    "shared.gate has shape [128]": lambda: moe(shared=SHARED._replace(gate=SHARED.gate[0])),
    "shared.up_proj has shape": lambda: moe(shared=SHARED._replace(up=SHARED.gate_up)),
    "need a gated activation": lambda: fused.experts(X, IDS, WEIGHTS, interleaved(EXPERTS), RELU2),
    "offsets has shape [3], but must be [17]": lambda: fused.ffn(X, OFFSETS, EXPERTS, SWIGLU),
    "logits has shape [16], but must be [T, E]": lambda: ops.route(LOGITS[0], PLAIN_ROUTER),
    "must be a RouterConfig, not int": lambda: ops.route(LOGITS, 2),
    "top_k=4 exceeds the 3 experts": lambda: ops.route(LOGITS[:, :3], PLAIN_ROUTER),
    "at most 4096 experts": lambda: ops.route(torch.ones(1, 4097), PLAIN_ROUTER),
    "no selection_bias was given": lambda: ops.route(LOGITS, GROUPED_ROUTER),
    "selection_bias has shape [3]": lambda: ops.route(LOGITS, GROUPED_ROUTER, torch.ones(3)),
    "split the batch": lambda: ops.dispatch(IDS[:1].expand(2**29, 4), 16),
    "an int from 1 to 4096, not 0": lambda: ops.dispatch(IDS, 0),
    "an int from 1 to 4096, not 4.0": lambda: ops.dispatch(IDS, 4.0),
    "weight has shape [2, 128, 8], but must be [2, 128, 128]": lambda: ops.grouped_gemm(X, WEIGHT.mT, OFFSETS),
    "weight [2, 0, 128] is empty": lambda: ops.grouped_gemm(X, WEIGHT[:, :0], OFFSETS),
    "offsets has shape [2], but must be [3]": lambda: ops.grouped_gemm(X, WEIGHT, OFFSETS[1:]),
    "offsets is on meta": lambda: ops.grouped_gemm(X, WEIGHT, OFFSETS.to("meta")),
    "bias has shape [8]": lambda: ops.grouped_gemm(X, WEIGHT, OFFSETS, bias=torch.ones(8)),
    "gather has shape [3, 4]": lambda: ops.grouped_gemm(X, WEIGHT, OFFSETS, gather=IDS),
    "rows is torch.float32": lambda: ops.combine(X, WEIGHTS, WEIGHTS),
    "bias and ids go together": lambda: ops.combine(X, IDS, WEIGHTS, bias=X),
    "bias has shape [3, 16], but must be [3, 128]": lambda: ops.combine(X, IDS, WEIGHTS, bias=LOGITS, ids=IDS),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises(MoEError) as error:
        CASES[message]()
    assert message in str(error.value)
