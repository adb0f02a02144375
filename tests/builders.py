"""Seeded inputs, weights and layers, made on the device. Most tests share one shape, so that they share kernels."""

from functools import partial

import torch

from moe_layer import MoEConfig, MoELayer, RouterConfig
from moe_layer.formats import LowRank, Projection
from moe_layer.weights import ExpertWeights, LowRanks, SharedWeights

HIDDEN, INTERMEDIATE, EXPERTS = 128, 64, 16
PLAIN_ROUTER = RouterConfig(top_k=4)
GROUPED_ROUTER = RouterConfig(
    top_k=4, score="sigmoid", selection_bias=True, num_groups=4, top_groups=2, scale=2.5, logits_dtype="float32"
)
RULES = {
    "softmax": PLAIN_ROUTER,
    "unnormalised": RouterConfig(top_k=4, renormalize=False, scale=16.0),
    "after_top_k": RouterConfig(top_k=4, score_after_top_k=True, renormalize=False, selection_bias=True, bias=True),
    "grouped_sigmoid": GROUPED_ROUTER,
    "grouped_by_best": RouterConfig(top_k=3, num_groups=8, top_groups=3, group_score_experts=1, renormalize=False),
    "sqrt_softplus": RouterConfig(top_k=4, score="sqrt_softplus", selection_bias=True, epsilon=0.5),
}
# Everything that a layer can have at once.
FULL = {"router": GROUPED_ROUTER, "expert_bias": True, "shared_intermediate_size": 128, "shared_gate": True}
# Both sides of each size at which the work is split differently.
TOKEN_COUNTS = (1, 2, 7, 8, 9, 17, 63, 64, 65, 257, 1024, 3001)


def randn(*shape, device, dtype=torch.bfloat16, seed=0, std=1.0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.empty(shape, device=device, dtype=dtype).normal_(std=std, generator=generator)


def make_config(**fields):
    shape = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_experts": EXPERTS, "router": PLAIN_ROUTER}
    return MoEConfig(**shape | fields)


def make_layer(device, dtype=torch.bfloat16, batch_invariant=False, **fields):
    """A layer whose products are about 1 in size on `randn` tokens, and none of whose biases is zero."""
    layer = MoELayer(make_config(**fields), device="meta", dtype=dtype, batch_invariant=batch_invariant)
    state = {}
    for seed, (name, tensor) in enumerate(layer.state_dict().items(), start=1000):
        std = 0.1 if name.endswith("selection_bias") else 0.5 if name.endswith("bias") else tensor.shape[-1] ** -0.5
        state[name] = randn(*tensor.shape, device=device, dtype=tensor.dtype, seed=seed, std=std)
    layer.load_state_dict(state, assign=True)
    return layer


def constant_layer(device, dtype, routed, shared=None, top_k=None, **router):
    """On a token of ones, expert e gives `routed[e]` everywhere, the shared expert gives `shared`, and logits tie."""
    width, router = 128, RouterConfig(top_k=top_k or len(routed), **router)
    fields = {"num_experts": len(routed), "shared_intermediate_size": 0 if shared is None else width}
    layer = make_layer(device, dtype, router=router, intermediate_size=width, **fields)
    for parameter in layer.parameters():
        parameter.zero_()
    for part, outputs in ((layer.experts, routed), (layer.shared, shared)):
        if part is not None:
            part.gate_up_proj[..., 0, 0], part.gate_up_proj[..., width, 0] = 32, 1 / 32  # silu(32) / 32 is 1
            part.down_proj[..., 0] = torch.tensor(outputs, device=device)[..., None]
    return layer


def make_experts(device, dtype=torch.bfloat16, **fields) -> ExpertWeights:
    return make_layer(device, dtype, **fields).experts._weights()


def dense_experts(gate_up, down):
    return ExpertWeights(Projection(gate_up, halves=2), Projection(down))


def changed(experts, **changes):
    """`gate_up` and `down` each map fields of that projection to their new values."""
    return experts._replace(**{name: getattr(experts, name)._replace(**fields) for name, fields in changes.items()})


def stored_in_out(experts):
    return ExpertWeights(*(projection._replace(weight=transposed(projection.weight)) for projection in experts))


def interleaved(experts):
    return changed(experts, gate_up={"interleaved": True})


def make_low_ranks(experts, ranks=(16, 16), dtype=torch.bfloat16, interleaved=False):
    """Factors whose share is about as large as the weights' own. A rank of 0 leaves that projection out."""
    found, make = [], partial(randn, device=experts.down.weight.device, dtype=dtype)
    for projection, rank in zip(experts, ranks, strict=True):
        count, rows, depth = projection.shape
        a, b = make(count, rank, depth, seed=rows, std=depth**-0.5), make(count, rank, rows, seed=depth + 1, std=0.5)
        alternates = projection.interleaved or (interleaved and projection.halves > 1)
        found.append(LowRank(a, b.mT, 2 / rank**0.5, alternates) if rank else None)
    return LowRanks(*found)


def make_shared(device, dtype=torch.bfloat16, **fields) -> SharedWeights:
    return make_layer(device, dtype, **{"shared_intermediate_size": 128} | fields).shared._weights()


def make_routing(tokens, device, top_k=4, experts=EXPERTS, seed=0):
    """int32 ids, distinct within a token, and fp32 weights between 0 and 1."""
    keys = randn(tokens, experts, device=device, dtype=torch.float32, seed=seed + 77)
    weights = randn(tokens, top_k, device=device, dtype=torch.float32, seed=seed + 78).sigmoid()
    return keys.topk(top_k).indices.int(), weights


def transposed(weight):
    """The same values, stored as [in, out]."""
    return weight.mT.contiguous().mT


def strided(tensor, fill, extra=4):
    """The same values, as the first columns of a buffer whose rest is `fill`."""
    buffer = tensor.new_full((len(tensor), tensor.shape[1] + extra), fill)
    buffer[:, : tensor.shape[1]] = tensor
    return buffer[:, : tensor.shape[1]]


def misaligned(tensor):
    """The same values, starting one element into their storage."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def capture(layer, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    return graph, y


def poison(device):
    """Fill the free blocks of torch's CUDA allocator with all-ones bytes: NaN in every float dtype, -1 as an int."""
    if torch.device(device).type != "cuda":
        return
    stream = torch.cuda.current_stream().cuda_stream
    for size in (2**19, 2**25):  # make sure that each of its two pools has room to hand out
        torch.empty(size, dtype=torch.uint8, device=device)
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] == stream and tuple(segment["segment_pool_id"]) == (0, 0):
            # Requests of up to 1 MiB come from the small pool, so its larger blocks are taken in pieces.
            piece = 2**20 if segment["segment_type"] == "small" else 2**40
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    sizes += [piece] * (block["size"] // piece) + [block["size"] % piece]
    held = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sorted(sizes, reverse=True)]
    del held
