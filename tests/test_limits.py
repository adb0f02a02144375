"""The limits that docs/api.md states: at each one the layer works, and past it there is an error of ours."""

from itertools import accumulate

import pytest
import torch

from moe_layer import MoEError, MoELayer, RouterConfig, ops, quantize
from tests import oracle
from tests.builders import FULL, HIDDEN, make_config, make_layer, make_routing, poison, randn
from tests.formats.cases import expected_at_once
from tests.kernels.forcing import each_decoder

MOST_EXPERTS = 4096


def check_given_ids(layer, ids, weights):
    x = randn(len(ids), layer.config.hidden_size, device=ids.device)
    wanted = expected_at_once(x, ids, weights, layer.experts._weights(), layer.experts.activation)
    poison(ids.device)
    oracle.assert_tokens_close(layer.experts(x, ids, weights), wanted)


@each_decoder(2, 70)
def test_the_most_experts(device, tokens):
    layer = make_layer(device, hidden_size=40, intermediate_size=32, num_experts=MOST_EXPERTS)
    ids, weights = make_routing(tokens, device, experts=MOST_EXPERTS)
    ids[0, 0] = MOST_EXPERTS - 1
    check_given_ids(layer, ids, weights)


def test_routing_among_the_most_experts(device):
    logits, config = randn(5, MOST_EXPERTS, device=device, dtype=torch.float32), RouterConfig(top_k=4)
    oracle.assert_routing(*ops.route(logits, config), logits, config)


@pytest.mark.parametrize("tokens", [1, 70])
def test_more_given_ids_than_experts(device, tokens):
    ids, weights = make_routing(tokens, device, top_k=1100, experts=1100)
    check_given_ids(make_layer(device), ids % 16, weights)


def on_meta(tokens):
    return MoELayer(make_config(), device="meta")(torch.empty(tokens, HIDDEN, device="meta"))


def test_the_most_tokens_pass_the_checks():
    assert len(on_meta(2**29 - 1)) == 2**29 - 1


PAST = {
    "num_experts must be an int from 1 to 4096": lambda: make_config(num_experts=MOST_EXPERTS + 1),
    "top_k=17 exceeds the 16 experts": lambda: make_config(router=RouterConfig(top_k=17)),
    "split the batch": lambda: on_meta(2**29),
    "hidden_size must be an int from 1 to 2147483647": lambda: make_config(hidden_size=2**31),
    "shared_intermediate_size must be": lambda: make_config(shared_intermediate_size=2**31),
    "multiples of 32": lambda: MoELayer(make_config(intermediate_size=48), format="mxfp4"),
}


@pytest.mark.parametrize("message", PAST)
def test_past_a_limit(message):
    with pytest.raises(MoEError, match=message):
        PAST[message]()


def peak_bytes(call):
    """The most that the call's own CPU tensors hold at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        result = call()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns()))), result


@pytest.mark.parametrize(
    "fields",
    [{}, FULL, {"weight_inputs": True}, {"activation": "geglu", "intermediate_size": 384}, {"format": "fp8_block"}],
    ids=["plain", "full", "weighted inputs", "wide", "fp8"],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_plain_path_keeps_under_the_scratch_cap(monkeypatch, dtype, fields):
    layer = make_layer("cpu", dtype, **{name: value for name, value in fields.items() if name != "format"})
    layer = quantize(layer, fields["format"]) if "format" in fields else layer
    x, routing = randn(3001, HIDDEN, device="cpu", dtype=dtype), make_routing(3001, "cpu")
    calls = [lambda: layer(x), lambda: layer.experts(x, *routing), *([lambda: layer.shared(x)] if layer.shared else [])]
    for call in calls:
        monkeypatch.delenv("MOE_LAYER_SCRATCH_MIB", raising=False)
        uncapped, whole = peak_bytes(call)
        monkeypatch.setenv("MOE_LAYER_SCRATCH_MIB", "2")
        capped, y = peak_bytes(call)
        assert capped <= y.nbytes + 2 * 2**20 < uncapped
        assert oracle.token_errors(y, whole).quantile(0.99) <= oracle.TOLERANCE  # a near-tie may go the other way
