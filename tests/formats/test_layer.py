"""`quantize`, and a packed layer as a torch module."""

import copy
import io

import pytest
import torch

from moe_layer import MoEError, MoELayer, quantize
from moe_layer.formats import Int4
from moe_layer.ops import fused
from tests import oracle
from tests.builders import FULL, changed, interleaved, make_config, make_layer, make_routing, randn
from tests.formats.cases import assert_same_bits, dense_twin, each_default, each_format

SIZES = {"hidden_size": 256, "intermediate_size": 128}
# Bits a weight, and the most relative error of normal weights.
BUDGETS = {"fp8_block": (8.2, 0.03), "int4": (4.8, 0.11), "mxfp4": (4.25, 0.12)}
BUDGETS |= {"int8": (8.5, 0.008), "nvfp4": (4.51, 0.1)}


def dense_layer(device="cpu", dtype=torch.bfloat16):
    return make_layer(device, dtype, **SIZES | FULL)


@each_format
def test_quantize_gives_a_small_close_and_separate_layer(device, format):
    layer = dense_layer(device)
    small = quantize(layer, format)
    assert_same_bits(layer, dense_layer(device))
    assert (small.experts.format, small.experts.dtype, layer.experts.format) == (format, torch.bfloat16, None)
    assert all(t.is_contiguous() and t.device.type == device for t in small.state_dict().values())
    assert not {t.data_ptr() for t in small.state_dict().values()} & {t.data_ptr() for t in layer.state_dict().values()}
    assert_same_bits(small.router, layer.router)
    assert_same_bits(small.shared, layer.shared)
    bits, error = BUDGETS[format.name]
    assert 8 * sum(t.nbytes for t in small.experts.buffers()) <= bits * 3 * layer.experts.down_proj.numel()
    for ours, dense in zip(dense_twin(small.experts), layer.experts._weights(), strict=True):
        assert (ours.weight - dense.weight).norm() <= error * dense.weight.float().norm()


def test_packed_experts_are_kept_or_converted():
    small = quantize(dense_layer(), Int4(group_size=32))
    assert_same_bits(quantize(small, "int4"), small)
    weight, converted = (layer.experts.dequantize("down_proj") for layer in (small, quantize(small, "fp8_block")))
    assert 0 < (converted - weight).norm() <= 0.03 * weight.norm()


def test_what_cannot_be_quantised_is_named():
    spoilt = dense_layer()
    spoilt.experts.down_proj[3, 2, 1] = torch.nan
    for layer, message in [
        (spoilt, "experts.down_proj holds NaN"),
        (make_layer("cpu"), "multiples of 128, not 128 and 64"),
        (dense_layer().to("meta"), "meta device"),
        (spoilt.experts, "takes a MoELayer"),
    ]:
        with pytest.raises(MoEError, match=message):
            quantize(layer, "int4")
    with pytest.raises(MoEError, match="not 'up_proj'"):
        quantize(dense_layer(), "int4").experts.dequantize("up_proj")


@each_format
def test_casts_leave_packed_data_and_scales_alone(device, format):
    small = quantize(dense_layer(), format)
    before = {name: tensor.clone() for name, tensor in small.experts.named_buffers()}
    small.float().type(torch.float64).to(device, torch.float16).requires_grad_()
    assert small.experts.dtype == small.experts.down_proj_bias.dtype == small.router.weight.dtype == torch.float16
    for name, tensor in small.experts.named_buffers():
        assert (tensor.dtype, tensor.device.type) == (before[name].dtype, device)
        assert torch.equal(tensor.cpu().view(torch.uint8), before[name].view(torch.uint8))


@each_format
def test_copies_and_state_dicts(format):
    small, x = quantize(dense_layer(dtype=torch.float16), format).bfloat16(), randn(3, 256, device="cpu")
    fresh = MoELayer(small.config, device="meta", dtype=torch.bfloat16, format=format).to_empty(device="cpu")
    fresh.load_state_dict(small.state_dict())
    torch.save(small, file := io.BytesIO())
    for twin in (fresh, copy.deepcopy(small), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_bits(twin, small)
        assert torch.equal(twin(x), small(x))
    with pytest.raises(RuntimeError, match=r"gate_up_proj is torch\.bfloat16"):
        fresh.load_state_dict(dense_layer().state_dict(), strict=False)
    assert repr(format) in repr(small)


@each_default
def test_a_new_packed_layer_has_the_weights_of_a_new_dense_one(format):
    weight = MoELayer(make_config(**SIZES), format=format.name).experts.dequantize("gate_up_proj")
    assert weight.std().item() == pytest.approx((3 * 256) ** -0.5, rel=0.05)


@each_default
def test_one_graph_under_compile(format):
    small, x = quantize(dense_layer(), format), randn(5, 256, device="cpu")
    torch._dynamo.reset()
    assert torch.equal(torch.compile(small, fullgraph=True, backend="aot_eager")(x), small(x))


@each_default
@pytest.mark.parametrize("biases", [False, True])
def test_autocast(format, biases):
    small, x = quantize(make_layer("cpu", **SIZES, expert_bias=biases), format), randn(5, 256, device="cpu")
    with torch.autocast("cpu", torch.bfloat16):
        y = small(x.float())
    assert torch.equal(y, small(x))


@each_default
def test_the_gradient_of_the_input(format):
    """FP8's rounding of activations counts as the identity, so only the values at which it is taken differ."""
    experts, (ids, weights) = quantize(dense_layer(dtype=torch.float32), format).experts, make_routing(6, "cpu")
    x, direction = (randn(6, 256, device="cpu", dtype=torch.float32, seed=seed).requires_grad_() for seed in (0, 1))
    (ours,) = torch.autograd.grad(experts(x, ids, weights), x, direction)
    (exact,) = torch.autograd.grad(
        oracle.experts(x, ids, weights, dense_twin(experts), experts.activation), x, direction
    )
    oracle.assert_tokens_close(ours, exact, 0.05 if format.name == "fp8_block" else 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: changed(w, down={"scales": None}), "down_proj_scales must be a tensor"),
        (lambda w: changed(w, down={"scales": w.down.scales.half()}), "differ in their format or their scales' dtype"),
        (lambda w: changed(w, gate_up={"scales": w.gate_up.scales.mT}), "gate_up_proj_scales has shape"),
        (lambda w: changed(w, gate_up={"weight": w.gate_up.weight[:, 1:]}), "gate_up_proj has shape"),
        (lambda w: changed(w, down={"weight": w.down.weight.bfloat16()}), "down_proj is torch.bfloat16"),
        (lambda w: changed(w, down={"weight": w.down.weight[:, 1:]}), "hidden size of 256"),
        (lambda w: changed(w, down={"zeros": None}), "down_proj_zeros must be a tensor"),
        (lambda w: changed(w, down={"format": Int4()}), "differ in their format"),
        (interleaved, "interleaved"),
    ],
)
def test_a_bundle_that_does_not_fit_its_format_is_refused(change, message):
    experts = quantize(dense_layer(), Int4(zero_points=True)).experts
    with pytest.raises(MoEError, match=message):
        fused.experts(
            randn(2, 256, device="cpu"), *make_routing(2, "cpu"), change(experts._weights()), experts.activation
        )
