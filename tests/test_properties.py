"""Seeded random shapes, routers, formats, strides and skews, against fp32: 2,000 calls on a GPU, and 160 on a CPU.

Sizes, biases and skews are arguments of the kernels, and are drawn freely. What kernels are compiled for is drawn from
KINDS, so that the whole test shares a few of them with the other tests.
"""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from moe_layer import Activation, RouterConfig
from moe_layer.formats import Format, Fp8Block, Int4, Mxfp4
from moe_layer.ops import fused
from moe_layer.weights import FP8_THIN
from tests import oracle
from tests.builders import (
    EXPERTS,
    GROUPED_ROUTER,
    PLAIN_ROUTER,
    interleaved,
    make_layer,
    misaligned,
    poison,
    randn,
    stored_in_out,
    strided,
    transposed,
)
from tests.formats.cases import dense_twin, expected_at_once, expected_with_fp8, fewest_for_fp8, packed_layer
from tests.kernels.forcing import DECODERS, case

CHUNKS, CALLS = 16, 5  # CALLS of each layer


class Budget(NamedTuple):
    layers: int  # in a chunk
    width: int
    tokens: int
    weights: int  # experts x hidden x intermediate
    values: int  # in one of the oracle's tensors


BUDGETS = {"cpu": Budget(2, 256, 150, 2**18, 2**19), "cuda": Budget(25, 1280, 5000, 2**23, 2**25)}


class Kind(NamedTuple):
    format: Format | None = None
    router: RouterConfig | None = None  # None: the ids are given
    dtype: torch.dtype = torch.bfloat16
    activation: Activation = Activation(name="swiglu")
    in_out: bool = False  # the weights are transposed and interleaved
    top_ks: tuple[int, ...] = (1, 2, 3, 4, 6, 8, 10, 33)  # of given ids


KINDS = [
    Kind(),
    Kind(router=PLAIN_ROUTER),
    Kind(router=GROUPED_ROUTER),
    Kind(router=GROUPED_ROUTER, dtype=torch.float16),
    Kind(dtype=torch.float16, top_ks=(2, 4)),
    Kind(activation=Activation(name="gpt_oss", limit=1.5)),
    Kind(activation=Activation(name="relu2")),
    Kind(in_out=True),
    *(Kind(format, GROUPED_ROUTER) for format in (Fp8Block(), Int4(), Mxfp4())),
    *map(Kind, (Fp8Block(), Fp8Block(per_row=True), Int4(), Int4(group_size=32, zero_points=True), Mxfp4())),
]
LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "padded": lambda tensor: strided(tensor, 1000, extra=8),
    "strided": lambda tensor: strided(tensor, 1000),
    "misaligned": misaligned,
    "transposed": transposed,
}


def log_uniform(rng, least, most, step=1):
    """A multiple of `step` from `least` on."""
    least = math.ceil(least / step)
    return step * int(math.exp(rng.uniform(math.log(least), math.log(max(least, most // step) + 1))))


def draw_layer(rng, kind, device, fp8_activations):
    budget, fp8 = BUDGETS[device], isinstance(kind.format, Fp8Block)
    step = 8 if kind.format is None else 16 if fp8 else kind.format.group_size
    # In narrower layers, a token's error is a matter of a few roundings, which by chance exceed the tolerance.
    narrowest = (128, 48) if fp8 or fp8_activations else (40, 32)
    hidden, width = (log_uniform(rng, least, budget.width, step) for least in narrowest)
    fields = {"hidden_size": hidden, "intermediate_size": width, "activation": kind.activation}
    fields |= {"expert_bias": not kind.activation.gated or rng.random() < 0.5}
    if kind.router is None:
        most = min(600, budget.weights // (hidden * width))
        fields |= {"num_experts": log_uniform(rng, 1, most), "router": RouterConfig(top_k=1)}
    else:
        rule = {"scale": rng.choice([1.0, 2.5]), "logits_dtype": rng.choice(["input", "float32"])}
        fields |= {"num_experts": EXPERTS, "router": replace(kind.router, bias=rng.random() < 0.5, **rule)}
        if rng.random() < 0.6:
            shared = log_uniform(rng, 32, budget.width, 8)
            fields |= {"shared_intermediate_size": shared, "shared_gate": rng.random() < 0.5}
    fields["batch_invariant"] = rng.random() < 0.15
    if kind.format is None:
        return make_layer(device, kind.dtype, **fields)
    layer = packed_layer(device, kind.format, kind.dtype, **fields)
    layer.fp8_activations = fp8_activations
    return layer


def draw_tokens(rng, layer, top_k, device):
    """They share a component of a random size, which skews a router's choices."""
    budget, config = BUDGETS[device], layer.config
    each = max(config.num_experts, top_k) * max(config.hidden_size, 2 * config.intermediate_size)
    most = min(budget.tokens, budget.values // each, 12 if device == "cpu" and layer.batch_invariant else math.inf)
    tokens = rng.randint(0, most) if rng.random() < 0.25 else log_uniform(rng, 1, most)
    rows = randn(tokens + 1, config.hidden_size, device=device, dtype=layer.experts.dtype, seed=rng.getrandbits(31))
    common = rng.choice([0, 1, 10])
    return (rows[1:] + common * rows[0]) / math.hypot(1, common)


def draw_slots(rng, tokens, top_k, experts, device):
    """From even to all on one expert. Ids repeat within a token, and foreign ones have NaN weights."""
    foreign, seed = rng.choice([0, 0, 1, experts]), rng.getrandbits(31)
    noise = randn(tokens + 1, top_k + experts + 2 * foreign, device=device, dtype=torch.float32, seed=seed)
    edges = (rng.choice([0, 1, 3, 30]) * noise[0, top_k:]).softmax(0).cumsum(0)
    ids = torch.searchsorted(edges, torch.special.ndtr(noise[1:, :top_k]).contiguous()) - foreign
    weights = noise[1:, -top_k:].sigmoid().where((ids >= 0) & (ids < experts), math.nan)
    floats = [torch.float32, torch.bfloat16, torch.float16]
    return ids.to(rng.choice([torch.int32, torch.int64])), weights.to(rng.choice(floats))


def call_on_given_ids(rng, kind, layer, device):
    top_k, bundle = rng.choice(kind.top_ks), layer.experts._weights()
    if kind.in_out:
        bundle = interleaved(stored_in_out(bundle))
    x = draw_tokens(rng, layer, top_k, device)
    arguments = (x, *draw_slots(rng, len(x), top_k, layer.config.num_experts, device))
    views = [LAYOUTS[rng.choice(list(LAYOUTS))](tensor) for tensor in arguments]
    poison(device)
    options = {"batch_invariant": layer.batch_invariant, "fp8_activations": layer.fp8_activations}
    y, again = (fused.experts(*a, bundle, kind.activation, **options) for a in (views, arguments))
    assert torch.equal(y, again)
    return y, *arguments


def call_with_the_router(rng, kind, layer, device):
    config, router = layer.config.router, layer.router._weights()
    x = draw_tokens(rng, layer, config.top_k, device)
    view = LAYOUTS[rng.choice(list(LAYOUTS))](x)
    poison(device)
    y, (ids, weights) = layer(view), layer.router(view)
    if len(x):
        last = slice(-16, None)  # this oracle is a Python loop
        logits = oracle.logits(x[last], router).cpu()
        rounding = torch.finfo(x.dtype).eps * logits.abs().max().item() if config.logits_dtype == "input" else 0
        oracle.assert_routing(ids[last], weights[last], logits, config, router.selection_bias, rounding + 1e-4)
    return y, x, ids, weights


# Each kind is in an odd and an even chunk, and so meets both decode kernels.
ON_A_GPU = [case(DECODERS[chunk % 2], chunk, marks=[pytest.mark.large]) for chunk in range(CHUNKS)]


@pytest.mark.parametrize(
    ("device", "chunk"), [*(case("cpu", chunk) for chunk in range(CHUNKS)), *ON_A_GPU], indirect=["device"]
)
def test_random_layers_and_calls(device, chunk):
    torch.cuda.empty_cache()  # `poison` would fill all that earlier tests left there
    count, fp8_errors = BUDGETS[device].layers, []
    for seed in range(chunk * count, (chunk + 1) * count):
        # A chunk keeps to a few kinds, as each process must load every kernel that it uses.
        rng, kind = random.Random(seed), KINDS[(chunk + 7 * (seed % 2)) % len(KINDS)]
        layer = draw_layer(rng, kind, device, isinstance(kind.format, Int4 | Mxfp4) and seed % 3 == 0)
        dense = dense_twin(layer.experts) if kind.format else layer.experts._weights()
        dense = interleaved(dense) if kind.in_out else dense
        for call in range(CALLS):
            try:
                y, x, *slots = (call_with_the_router if kind.router else call_on_given_ids)(rng, kind, layer, device)
                large = len(x) >= fewest_for_fp8(slots[0].shape[1], layer.config.num_experts)
                thin = layer.config.hidden_size >= FP8_THIN * layer.config.intermediate_size
                if fp8 := layer.fp8_activations and not thin and (large or layer.batch_invariant):
                    wanted = expected_with_fp8(layer.experts, x, *slots)
                else:
                    fp8 = isinstance(kind.format, Fp8Block)
                    wanted = expected_at_once(x, *slots, dense, kind.activation, fp8)
                if layer.shared is not None:
                    wanted += oracle.shared(x, layer.shared._weights(), kind.activation)
                assert y.dtype == x.dtype
                oracle.assert_tokens_close(y, wanted, 0.08 if fp8 else None)
            except Exception as error:
                error.add_note(f"seed {seed}, call {call}: {kind}\n{layer.config}, invariant: {layer.batch_invariant}")
                raise
            if fp8:
                fp8_errors.append(oracle.token_errors(y, wanted))
    assert not fp8_errors or torch.cat(fp8_errors).median() <= oracle.TOLERANCE
