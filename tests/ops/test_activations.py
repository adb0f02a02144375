"""Each activation, on every gate that a 16-bit dtype can hold."""

import math

import pytest
import torch

from moe_layer import Activation
from moe_layer.config import ACTIVATIONS
from moe_layer.formats import Projection
from moe_layer.ops import fused
from moe_layer.weights import ExpertWeights
from tests import oracle
from tests.kernels.forcing import each_decoder

WIDTH = 128
LIMITS = {"clamp_swiglu": 1000.0, "swiglu_clamp": 1000.0}


def exact(gate, up, activation):
    if activation.name == "geglu":  # even fp64's 1 + tanh cancels
        return gate * (math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid() * up
    return oracle.activate(torch.cat([gate, up], 1) if activation.gated else gate, activation)


@each_decoder(8, 512)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_within_two_units_in_the_last_place(device, name, dtype, tokens):
    activation, info = Activation(name=name, limit=LIMITS.get(name)), torch.finfo(dtype)
    gates = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0).view(-1, WIDTH)
    # Both projections are identities: x holds the gates, and a bias the up value.
    eye, halves = torch.eye(WIDTH, dtype=dtype, device=device)[None], 1 + activation.gated
    for up in (1.0, -3.0, 1024.0):
        weight, bias = torch.cat([eye, 0 * eye][:halves], 1), eye.new_full((1, halves * WIDTH), up)
        bias[:, :WIDTH] = 0
        experts = ExpertWeights(Projection(weight, bias=bias, halves=halves), Projection(eye))
        wanted = exact(gates.double(), torch.full_like(gates, up).double(), activation)
        fits = wanted.abs() <= info.max  # an infinity would spread through the second projection's zeros
        x, wanted = gates.where(fits, 0).to(device), wanted.where(fits, 0)
        routing = x.new_zeros(tokens, 1, dtype=torch.int32), x.new_ones(tokens, 1)
        y = torch.cat([fused.experts(rows, *routing, experts, activation) for rows in x.split(tokens)]).cpu().double()
        allowed = (2 * info.eps * wanted.abs().log2().floor().exp2()).clamp(min=1e-6)
        wrong = ~((y - wanted).abs() <= allowed)
        assert not wrong.any(), (up, gates[wrong][:4], y[wrong][:4], wanted[wrong][:4])
