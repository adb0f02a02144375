"""Packed layers against an fp32 loop over their dequantised weights. Most share one shape, and so their kernels."""

import pytest
import torch

from moe_layer import Activation, MoELayer, RouterConfig, ops
from moe_layer.formats import Fp8Block, Int4, Int8, Mxfp4, Nvfp4
from moe_layer.ops import fused
from tests import oracle
from tests.builders import FULL, make_config, make_routing, misaligned, poison, randn, strided
from tests.formats.cases import (
    HIDDEN,
    assert_close,
    decode,
    e4m3_rounded,
    each,
    each_default,
    each_format,
    expected,
    expected_of_layer,
    packed_layer,
)
from tests.kernels.forcing import each_decoder

TOKENS = (1, 8, 40, 300, 3001)


def check_experts(layer, tokens, dtype=torch.bfloat16):
    config, device = layer.config, layer.router.weight.device
    x = randn(tokens, config.hidden_size, device=device, dtype=dtype, seed=tokens)
    x[:, 128:256] *= 3  # FP8 gives these channels a scale of their own
    ids, weights = make_routing(tokens, device, config.router.top_k, config.num_experts)
    poison(device)
    y = layer.experts(x, ids, weights)
    assert y.dtype == dtype
    assert_close(layer.experts.format, y, expected(layer.experts, x, ids, weights))


@each_format
@each_decoder(*TOKENS)
def test_experts(device, format, tokens):
    check_experts(packed_layer(device, format), tokens)


@each_default
@each_decoder(8, 300)
def test_fp16(device, format, tokens):
    check_experts(packed_layer(device, format, torch.float16), tokens, torch.float16)


@each_decoder(8, 300)
def test_fp16_scales_under_bf16_tokens(device, tokens):
    """As when a GPTQ checkpoint runs in bf16."""
    layer = packed_layer(device, Int4(), torch.float16).bfloat16()
    assert layer.experts.down_proj_scales.dtype == torch.float16
    check_experts(layer, tokens)


RAGGED = {
    Fp8Block(): [(320, 192), (144, 48)],
    Fp8Block(per_row=True): [(320, 192)],
    Int4(group_size=64): [(320, 192)],
    Int4(group_size=32, zero_points=True): [(160, 96), (32, 32)],
    Mxfp4(): [(320, 192), (160, 96)],
    Nvfp4(): [(320, 192), (160, 96), (32, 32)],
    Int8(): [(320, 192), (144, 48)],
    Int8(group_size=32): [(160, 96)],
}


@each(RAGGED)
@each_decoder(1, 40, 300)
def test_ragged_widths(device, format, tokens):
    for hidden, width in RAGGED[format]:
        check_experts(packed_layer(device, format, hidden_size=hidden, intermediate_size=width), tokens)


@each_decoder()
def test_gpt_oss_as_published(device):
    router = RouterConfig(top_k=2, score_after_top_k=True, renormalize=False, bias=True)
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_experts": 2 if device == "cpu" else 4}
    layer = packed_layer(
        device, Mxfp4(), **sizes, router=router, expert_bias=True, activation=Activation(name="gpt_oss")
    )
    for tokens in (40,) if device == "cpu" else TOKENS:
        check_experts(layer, tokens)


@each_default
@each_decoder(1, 40, 300)
def test_whole_layer_with_biases_and_a_shared_expert(device, format, tokens):
    layer, x = packed_layer(device, format, **FULL), randn(tokens, HIDDEN, device=device)
    wanted = expected_of_layer(layer, x, *layer.router(x))
    poison(device)
    assert_close(format, layer(x), wanted)


@each_default
@each_decoder(8, 40)
def test_ungated_experts(device, format, tokens):
    check_experts(packed_layer(device, format, activation="relu2"), tokens)


@each_default
@each_decoder(8, 300)
def test_awkward_tokens_and_slots(device, format, tokens):
    experts, x = packed_layer(device, format).experts, randn(tokens, HIDDEN, device=device)
    ids, weights = make_routing(tokens, device)
    x[0], ids[1], ids[2, 1], ids[3] = 0, -1, 16, 5
    x[4] *= 2**-12
    wanted = expected(experts, x, ids, weights)
    weights[1], weights[2, 1] = torch.nan, torch.nan
    poison(device)
    y = experts(x, ids, weights)
    assert not y[:2].any()
    assert_close(format, y, wanted)
    assert torch.equal(experts(strided(x, 1e9), ids.long(), weights), y)
    assert torch.equal(experts(misaligned(x), ids, weights), y)
    x[-1, 7] = torch.nan
    spoilt = experts(x, ids, weights)
    assert spoilt[-1].isnan().all() and torch.equal(spoilt[:-1], y[:-1])
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)


@each_default
def test_batch_invariance(device, format):
    layer = packed_layer(device, format, batch_invariant=True)
    x = randn(6 if device == "cpu" else 300, HIDDEN, device=device)
    y = layer(x)
    assert all(torch.equal(layer(x[:count]), y[:count]) for count in (1, 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each([Int8(), Int8(group_size=32), Int4(), Mxfp4(), Nvfp4()])
def test_every_stored_value_and_scale_expands_as_specified(device, format, dtype):
    """Other quantisers use codes that ours does not, such as subnormal scales. An identity reads the weights back."""
    down = packed_layer(device, format, dtype).experts._weights().down
    generator = torch.Generator(device).manual_seed(0)
    down.weight.view(torch.uint8).random_(256, generator=generator)
    if format.name == "nvfp4":
        down.scales.random_(256, generator=generator)[down.scales & 127 == 127] = 0  # all but NaN
        down.global_scales.fill_(1)[1] = 0.25
    elif format.bits == 4 and dtype is torch.bfloat16:  # the documented range of the scales
        exponents = torch.randint(-70, 42, down.scales.shape, device=device, generator=generator)
        down.scales.copy_(exponents + 127 if format.name == "mxfp4" else down.scales.frexp().mantissa * 2.0**exponents)
    eye = torch.eye(down.shape[2], device=device, dtype=dtype)
    y = fused.project(eye, eye.new_tensor([0, 0] + [1] * 15, dtype=torch.int32) * len(eye), down)
    assert torch.equal(y.T, decode(down)[1].to(dtype))


@each_default
def test_each_projection_alone(device, format, monkeypatch, recwarn):
    """As under an activation that is none of ours. No kernel then keeps NVFP4's two global scales apart."""
    monkeypatch.setenv("MOE_LAYER_STRICT", str(format.name != "nvfp4"))
    offsets = ops.dispatch(make_routing(75, device)[0], 16).offsets
    for projection in packed_layer(device, format, expert_bias=True).experts._weights():
        x = randn(310, projection.shape[2], device=device)
        wanted = oracle.grouped_gemm(
            e4m3_rounded(x) if format.fp8_tokens else x, decode(projection), offsets, projection.bias
        )
        poison(device)
        oracle.assert_tokens_close(fused.project(x, offsets, projection), wanted)


@each_decoder()
def test_ragged_fp8_blocks(device):
    config = make_config(hidden_size=320, intermediate_size=192)
    experts = MoELayer(config, device=device, dtype=torch.bfloat16, format="fp8_block").experts
    experts.gate_up_proj.copy_(torch.ones((), device=device))
    experts.gate_up_proj_scales.copy_(torch.tensor([[1.0], [2], [4], [8]]))
    rows = torch.tensor([1.0] * 128 + [2] * 64 + [4] * 128 + [8] * 64, device=device)
    assert torch.equal(experts.dequantize("gate_up_proj"), rows[:, None].expand(16, -1, 320))
    x, (ids, weights) = randn(8, 320, device=device).abs() / 256, make_routing(8, device)
    x[0] = 0
    y = experts(x, ids, weights)
    assert not y[0].any()
    assert_close(experts.format, y, expected(experts, x, ids, weights))
