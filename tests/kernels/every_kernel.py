"""Launches each kernel and each variant on small, ragged inputs, with bad indices too. It is run under a sanitizer.

Its arguments name the PARTS to run; without any, it runs them all.
"""

import sys
from functools import partial
from unittest.mock import patch

import torch

from moe_layer import decoder, ops, quantize
from moe_layer.compat import transformer_engine
from moe_layer.formats import FORMATS, Int4
from moe_layer.kernels import planner
from moe_layer.ops import fused
from tests.builders import EXPERTS, FULL, make_layer, make_low_ranks, make_routing, randn, transposed
from tests.kernels.forcing import DECODERS, by_cohorts, forced, overlapped
from tests.kernels.pretend import forget_plans

HIDDEN = 640  # deep enough to go round the ring of stages


def forced_tile(index):
    def choose(projection, rows, gather, device):
        variants = planner.tile_variants(projection.packing, gather, device)
        return variants[index % len(variants)], variants[index % len(variants)].tokens

    forget_plans()
    return patch.object(planner, "choose_tile", choose)


def calls(device, format=None, **fields):
    layer = make_layer(device, **fields or {"hidden_size": HIDDEN, "intermediate_size": 128, **FULL})
    layer = layer if format is None else quantize(layer, format)
    x = randn(203, layer.config.hidden_size, device=device)
    ids, weights = make_routing(len(x), device)
    ids[:, 0], ids[::3, 1], ids[1::3, 1] = 5, -1, EXPERTS
    for kernel in DECODERS:
        with forced(kernel):
            layer(x[:1].clone())
            layer(x[:7].clone())
            layer.experts(x[:5], ids[:5], weights[:5])
    with forced("strip", blocks=300, task_steps=2):  # more than the card has SMs
        layer(x[:3].clone())
    with forced("strip", blocks=2, task_steps=1):
        layer.experts(x[:2], ids[:2], weights[:2])
    layer(x[:45].clone())
    layer.batch_invariant = True  # for our own logits: initcheck does not see what cuBLAS stores by TMA
    layer(x[:70])
    layer.batch_invariant = False
    for index in range(3):
        with forced_tile(index):
            layer.experts(x, ids, weights)
    forget_plans()


def prefill(device):
    dense = make_layer(device, hidden_size=HIDDEN, intermediate_size=96)
    x, (ids, weights) = randn(203, HIDDEN, device=device), make_routing(203, device)
    ids[::3, 1], ids[1::3, 1], ids[2::3, 1] = -1, EXPERTS, ids[2::3, 0]
    for layer in (dense, quantize(dense, "fp8_block"), quantize(dense, "mxfp4")):
        with by_cohorts():
            layer.experts(x, ids, weights)
    with overlapped(planner.Overlap(256, 6)):
        make_layer(device, hidden_size=HIDDEN, intermediate_size=96, **FULL).experts(x, ids, weights)
    for format in (Int4(group_size=32, zero_points=True), "mxfp4", "nvfp4"):
        layer = quantize(dense, format, fp8_activations=True)
        layer.batch_invariant = True  # for our own logits, as above
        layer(x), layer.experts(x, ids, weights)
    quantize(make_layer(device, hidden_size=HIDDEN + 16, num_experts=8), "fp8_block")(
        randn(70, HIDDEN + 16, device=device)
    )


def cache(device):
    layer = quantize(make_layer(device, hidden_size=HIDDEN, intermediate_size=128, **FULL), "nvfp4")
    layer.experts.keep_on_host(5, torch.device(device))
    layer.batch_invariant, x = True, randn(70, HIDDEN, device=device)  # for our own logits, as above
    layer(x), layer(x[:3].clone())
    layer.batch_invariant = False
    for token in x[:3]:
        layer(token.clone())
    ids, weights = make_routing(2, device)
    layer.experts(x[:2], ids * 2 - 3, weights)


def adapter(device):
    x, (ids, weights) = randn(203, HIDDEN, device=device), make_routing(203, device)
    ids[:, 0], ids[::3, 1], ids[1::3, 1] = 5, -1, EXPERTS
    for format, dtype, slots in ((None, torch.float32, 0), ("fp8_block", torch.bfloat16, 5)):
        layer = make_layer(device, hidden_size=HIDDEN, intermediate_size=128 if format else 40)
        experts = (quantize(layer, format) if format else layer).experts
        low_ranks = make_low_ranks(experts._weights(), (20, 3), dtype)
        if slots:
            experts.keep_on_host(slots, torch.device(device))
        for count in (1, 5, len(x)):
            routing, options = (ids[:count], weights[:count]), {"cache": experts.cache, "low_ranks": low_ranks}
            fused.experts(x[:count], *routing, experts._weights(), experts.activation, **options)


def stages(device):
    x, weight = randn(50, 72, device=device), randn(EXPERTS, 40, 72, device=device)
    ids, weights = make_routing(1100, device)  # enough for several blocks
    ids[::7] = -1
    offsets, slots, rows = ops.dispatch(ids, EXPERTS)
    for stored in (weight, transposed(weight)):
        y = ops.grouped_gemm(x, stored, offsets, gather=slots // 80 - 2)  # some lie outside x
    ops.combine(y, rows + 3000, weights)

    logits = randn(33, 60, device=device, dtype=torch.float32).requires_grad_()
    chosen, routing_map = transformer_engine.fused_topk_with_score_function(
        logits, 4, False, 4, 2, 2.5, "sigmoid", None
    )
    scores = transformer_engine.fused_compute_score_for_moe_aux_loss(logits, 4, "softmax")[1]
    loss = transformer_engine.fused_moe_aux_loss(scores, routing_map.sum(0), 33, 60, 4, 0.01)
    (loss + chosen.square().sum()).backward()


def decoder_layer(device):
    make = partial(randn, device=device)
    for width, tokens in ((72, 1), (4104, 9)):
        x, norm = make(tokens, width), decoder.Norm(make(width), 0.0, 1e-6)
        decoder.add(*decoder.add_and_norm(x, decoder.norm(x, norm), 0.5, norm), 1.0)
        decoder.project(x, (make(21, width), make(21)), (make(3, width), None))
    for width, slots, length in ((32, 6, 20), (96, 300, 290), (192, 40, 3), (256, 130, 129)):
        parts, norm = [make(2, 1, heads, width) for heads in (10, 1, 1)], decoder.Norm(make(width), 1.0, 1e-6)
        ring = decoder.Ring(make(2, 1, slots, width), make(2, 1, slots, width), torch.tensor(length, device=device))
        rotation = decoder.Rotation(make(1, 1, width // 4), make(1, 1, width // 4), width // 2)
        queries, keys, values = decoder.rotate(parts, (norm, None, None), 2.0, rotation, ring)
        values = values[..., :128] if width == 192 else values
        decoder.attend(queries, keys, values, make(2, slots) > 0, ring.length, 0.1, make(10))


PARTS = {
    "ragged": partial(calls, hidden_size=72, intermediate_size=40),
    "dense": calls,
    **{name: partial(calls, format=name) for name in FORMATS},
    "prefill": prefill,
    "cache": cache,
    "adapter": adapter,
    "stages": stages,
    "decoder": decoder_layer,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]("cuda")
    torch.cuda.synchronize()
    print("every kernel has run")
