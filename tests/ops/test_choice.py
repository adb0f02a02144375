"""Cases that no kernel covers."""

import warnings

import pytest
import torch

from moe_layer import MoEError, ops
from moe_layer.ops import choice
from tests import oracle
from tests.builders import EXPERTS, FULL, HIDDEN, PLAIN_ROUTER, make_layer, randn
from tests.oracle import assert_tokens_close

UNCOVERED = {
    "float32": {"dtype": torch.float32},
    "float64": {"dtype": torch.float64},
    "odd_width": {"hidden_size": 1025, "intermediate_size": 512, "num_experts": 4},
}


@pytest.fixture
def lenient(monkeypatch, _strict_on_gpu):
    monkeypatch.delenv("MOE_LAYER_STRICT", raising=False)
    monkeypatch.setattr(choice, "_warned", set())


def layer_and_input(device, case):
    layer = make_layer(device, **UNCOVERED[case])
    return layer, randn(9, layer.config.hidden_size, device=device, dtype=layer.router.weight.dtype)


def test_each_reason_is_given_once(lenient):
    with pytest.warns(RuntimeWarning) as caught:
        for reason in ("too wide", "too old", "too wide"):
            choice.allow_plain_path(reason)
    assert [str(warning.message).split(": ")[-1] for warning in caught] == ["too wide", "too old"]


def test_strict_raises_even_after_a_warning(lenient, monkeypatch):
    monkeypatch.setenv("MOE_LAYER_STRICT", "0")
    with pytest.warns(RuntimeWarning):
        choice.allow_plain_path("too wide")
    monkeypatch.setenv("MOE_LAYER_STRICT", "1")
    with pytest.raises(MoEError, match="too wide"):
        choice.allow_plain_path("too wide")


@pytest.mark.parametrize("case", UNCOVERED)
def test_the_plain_path_is_right_and_warns_once_on_cuda(device, lenient, case):
    layer, x = layer_and_input(device, case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(x)
        y = layer(x)
    assert sum("plain-torch" in str(warning.message) for warning in caught) == (device == "cuda")
    with warnings.catch_warnings(action="ignore"):
        assert_tokens_close(y, oracle.layer(layer, x, *layer.router(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("case", UNCOVERED)
def test_strict_refuses_the_plain_path(case):
    layer, x = layer_and_input("cuda", case)
    with pytest.raises(MoEError, match="MOE_LAYER_STRICT"):
        layer(x)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_the_plain_path_refuses_to_be_captured(lenient):
    layer, x = layer_and_input("cuda", "float32")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(MoEError, match="cannot be captured"):
        layer(x + 1)


@pytest.mark.parametrize("tokens", [3, 100])
def test_a_gpu_older_than_sm_80_takes_the_plain_path_in_every_stage(request, lenient, monkeypatch, tokens):
    layer, x = make_layer("cpu", **FULL), randn(tokens, HIDDEN, device="cpu")
    ids, weights = layer.router(x)
    offsets, _, rows = ops.dispatch(ids, EXPERTS)
    calls = [
        lambda: layer(x),
        lambda: layer.router(x),
        lambda: layer.experts(x, ids, weights),
        lambda: layer.shared(x),
        lambda: ops.route(x, PLAIN_ROUTER),
        lambda: ops.dispatch(ids, EXPERTS),
        lambda: ops.grouped_gemm(x, layer.experts.gate_up_proj, offsets),
        lambda: ops.combine(x, rows, weights),
    ]
    expected, card = [call() for call in calls], request.getfixturevalue("card")
    card.major, card.minor, card.name = 7, 5, "T4"
    for call, result in zip(calls, expected, strict=True):
        monkeypatch.setattr(choice, "_warned", set())
        with pytest.warns(RuntimeWarning, match="8.0 or later, and T4 is not"):
            torch.testing.assert_close(call(), result, rtol=0, atol=0)
    assert not card.launches
