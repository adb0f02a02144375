"""What is saved today must open in every later release, so it names only public paths and says how it is laid out."""

import copy
import importlib
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save

from moe_layer import MoELayer, ops, quantize
from tests.builders import FULL, make_layer, randn
from tests.formats.cases import assert_same_bits, each_format
from tests.manual import page


def assert_public(value):
    """Returns the value, unpickled."""
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    result = Reader(io.BytesIO(pickle.dumps(value))).load()
    ours = {(module, name) for module, name in named if module.startswith("moe_layer")}
    assert ours
    for module, name in ours:
        assert module in ("moe_layer", "moe_layer.formats", "moe_layer.hf", "moe_layer.ops"), (module, name)
        assert f"`{name}`" in page("docs/api.md") and hasattr(importlib.import_module(module), name), (module, name)
    return result


def packed(format, device="cpu"):
    return quantize(make_layer(device, **FULL, intermediate_size=128), format)


def test_a_dense_layer_and_a_dispatch():
    assert_same_bits(assert_public(layer := make_layer("cpu", **FULL)), layer)
    assert assert_public(ops.dispatch(torch.tensor([[1, 0]]), 2)).rows.tolist() == [[1, 0]]


@each_format
def test_a_packed_layer(device, format):
    layer, x = packed(format, device), randn(5, 128, device=device)
    for twin in (assert_public(layer), copy.deepcopy(layer), copy.copy(layer)):
        assert_same_bits(twin, packed(format, device))
        assert torch.equal(twin(x), layer(x))


@each_format
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_says_the_order_of_its_packed_data(format, assign):
    layer = packed(format)
    state, fresh = load(save(layer.state_dict())), MoELayer(layer.config, dtype=torch.bfloat16, format=format)
    assert state["experts.packed_order"].tolist() == [1] * 16
    fresh.load_state_dict(state, assign=assign)
    assert_same_bits(fresh, layer)
    later = state | {"experts.packed_order": state["experts.packed_order"] + 1}
    later["experts.down_proj"] = state["experts.down_proj"].view(torch.uint8).flip(1).view(format.data_dtype)
    with pytest.raises(RuntimeError, match="packed_order is not 1"):
        fresh.load_state_dict(later, strict=False, assign=assign)
    assert_same_bits(fresh, layer)
