"""A report names the kernels exactly when a call runs on them."""

import contextlib
import re

import pytest
import torch

from moe_layer import MoEError, kernels, quantize
from moe_layer.formats import Fp8Block
from moe_layer.kernels import H100
from moe_layer.ops.choice import path_of
from tests.builders import make_layer, randn

# hidden, intermediate and shared widths; format; what the report says
CASES = [
    ((128, 72, 24), None, "CUDA kernels"),
    ((128, 68, 0), None, "plain torch.* 68 is not"),
    ((128, 64, 20), None, "plain torch.* 20 is not"),
    ((144, 48, 24), Fp8Block(), "CUDA kernels"),
    ((136, 48, 0), Fp8Block(), "plain torch.* multiples of 16"),
    ((144, 40, 0), Fp8Block(), "plain torch.* multiples of 16"),
]
pytestmark = pytest.mark.parametrize(("widths", "format", "words"), CASES, ids=range(len(CASES)))


def test_the_report_for_an_h100(widths, format, words, monkeypatch):
    monkeypatch.setattr(kernels, "device_at", lambda index: H100)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    assert re.match(words, path_of(torch.device("cuda", 0), torch.bfloat16, widths, format))


@pytest.mark.gpu
def test_the_call_takes_that_path(widths, format, words):
    hidden, width, shared = widths
    layer = make_layer("cuda", hidden_size=hidden, intermediate_size=width, shared_intermediate_size=shared)
    layer = quantize(layer, format) if format else layer
    with contextlib.nullcontext() if words == "CUDA kernels" else pytest.raises(MoEError, match="MOE_LAYER_STRICT"):
        assert layer(randn(40, hidden, device="cuda")).isfinite().all()
