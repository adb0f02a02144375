"""Every registered format with its variants, and decoders of the layouts that share no code with the package."""

import math

import pytest
import torch

from moe_layer import formats, quantize
from moe_layer.formats import Fp8Block, Int4, Int8, Projection
from moe_layer.weights import FP8_ROWS_PER_EXPERT, ExpertWeights
from tests import oracle
from tests.builders import EXPERTS, make_layer, randn

HIDDEN, WIDTH = 512, 384
DEFAULTS = [kind() for kind in formats.FORMATS.values()]
VARIANTS = [Fp8Block(per_row=True), Int4(group_size=32, zero_points=True), Int4(group_size=64), Int8(group_size=32)]
VARIANTS += [Int8(group_size=128)]
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
MXFP4_BITS = ((15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 13, 11, 10))  # sign, then magnitude, for each pair


def each(cases):
    return pytest.mark.parametrize("format", cases, ids=lambda format: "-".join(map(str, format.to_dict().values())))


each_default, each_format = each(DEFAULTS), each(DEFAULTS + VARIANTS)


def packed_layer(device, format, dtype=torch.bfloat16, **fields):
    """Its scales differ by up to 8 times between neighbours, along both axes, so that a wrong one shows."""
    layer = make_layer(device, dtype, **{"hidden_size": HIDDEN, "intermediate_size": WIDTH} | fields)
    for seed, weight in enumerate((layer.experts.gate_up_proj, layer.experts.down_proj)):
        experts, rows, depth = weight.shape
        factors = randn(experts, -(-rows // 64), -(-depth // 32), device=device, dtype=dtype, seed=seed).clamp(-2, 1)
        weight.mul_(factors.exp2().repeat_interleave(64, 1).repeat_interleave(32, 2)[:, :rows, :depth] * 0.75)
    layer.experts.gate_up_proj[::2, : layer.config.intermediate_size] /= 2  # a gate's global scale is not its up's
    return quantize(layer, format)


def _codes(data, name):
    """The 4-bit codes [E, N, K] of data in the kernels' order."""
    octets = data.unflatten(-1, (-1, 4, 2, 2)).int()  # run, word, half, byte
    halves = octets[..., 0] + 256 * octets[..., 1]
    if name == "int4":
        pairs = [halves >> 4 * pair & 15 for pair in range(4)]
    else:
        pairs = [sum((halves >> bit & 1) << 3 - i for i, bit in enumerate(bits)) for bits in MXFP4_BITS]
    return torch.stack(pairs, dim=-3).flatten(-4)


def decode(projection):
    """The fp32 weight [E, N, K] of a projection as it lies in memory."""
    format, data, scales, halves = (getattr(projection, f) for f in ["format", "weight", "scales", "halves"])
    if format.name == "fp8_block":
        if scales.ndim == 2:
            return data.float() * scales[..., None]
        row, column = (torch.arange(size, device=data.device) for size in data.shape[1:])
        half = len(row) // halves
        block = row // half * (scales.shape[1] // halves) + row % half // 128
        return data.float() * scales[:, block][:, :, column // 128]

    if format.name == "int8":
        column = torch.arange(data.shape[-1], device=data.device)
        values = data[..., column // 16 * 16 + column % 8 // 2 * 4 + column % 2 * 2 + column % 16 // 8].float()
        return values * (_spread(scales, format) if format.group_size else scales[..., None])
    values, scales, divisors = _factors(projection)
    return values * scales / divisors


def _spread(values, format):
    return values.mT.float().repeat_interleave(format.group_size, dim=-1)


def _factors(projection):
    """Each 4-bit weight's value, its scale, and what divides them."""
    format, data, scales, zeros, halves = (
        getattr(projection, f) for f in ["format", "weight", "scales", "zeros", "halves"]
    )
    codes = _codes(data, format.name)
    if format.name == "int4":
        return codes - (8 if zeros is None else _spread(zeros, format)), _spread(scales, format), 1
    values = torch.tensor(E2M1, device=data.device)[codes & 7] * (1 - 2 * (codes >> 3))
    if format.name == "mxfp4":
        return values, (_spread(scales, format) - 127).exp2(), 1
    assert format.name == "nvfp4", f"no decoder for {format.name}"
    row, column = (torch.arange(size, device=data.device) for size in codes.shape[1:])
    scales = scales.view(torch.float8_e4m3fn).float()[:, column // 32, 2 * row[:, None] + column // 16 % 2]
    return values, scales, projection.global_scales[:, row // (len(row) // halves), None]


def dense_twin(experts, decode=decode):
    """The bundle of a module of packed experts, decoded to fp32."""
    dense = (Projection(decode(p), bias=p.bias, halves=p.halves) for p in experts._weights())
    return ExpertWeights(*dense)


def _nearest(values, bits, least):
    """fp64 values with so many significant bits, on a grid no finer than 2 ** least. Ties go to even."""
    step = (values.frexp().exponent - bits).clamp(min=least).double().exp2()
    return (values / step).round() * step


def decode_for_fp8(projection):
    """The fp32 weight [E, N, K] of a 4-bit projection, as a call with FP8 activations multiplies it."""
    values, scales, divisors = (torch.as_tensor(each).cpu().double() for each in _factors(projection))
    unit = (scales.abs().amax(-1, keepdim=True).clamp(min=2.0**-100).frexp().exponent - 2).double().exp2()
    if projection.format.name == "mxfp4":
        return (values * scales.maximum(unit / 1024)).float().to(projection.weight.device)
    rounded = _nearest(_nearest(values * _nearest(scales / unit, 11, -24), 11, -24), 4, -9)
    return (rounded * unit / divisors).float().to(projection.weight.device)


def e4m3_rounded(x, size=128):
    blocks = []
    for block in x.float().split(size, dim=-1):
        amax = block.abs().amax(-1, keepdim=True).clamp(min=1e-10)
        scale = amax / torch.full_like(amax, 448)  # on a GPU, torch divides by a number through its reciprocal
        blocks.append((block * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(blocks, dim=-1)


def expected(experts, x, ids, weights):
    """An fp32 loop over the dequantised weights. For FP8 it quantises both inputs."""
    bundle, activation = dense_twin(experts) if experts.format else experts._weights(), experts.activation
    if not isinstance(experts.format, Fp8Block):
        return oracle.experts(x, ids, weights, bundle, activation)
    y = torch.zeros(x.shape, device=x.device)
    for expert in range(len(bundle.down.weight)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate_up = oracle._affine(e4m3_rounded(x[tokens]), bundle.gate_up.weight, bundle.gate_up.bias, expert)
        middle = e4m3_rounded(oracle.activate(gate_up, activation).to(x.dtype))
        output = oracle._affine(middle, bundle.down.weight, bundle.down.bias, expert)
        y.index_add_(0, tokens, weights[tokens, slots, None] * output)
    return y


def expected_of_layer(layer, x, ids, weights):
    y = expected(layer.experts, x, ids, weights)
    return y if layer.shared is None else y + oracle.shared(x, layer.shared._weights(), layer.experts.activation)


def expected_at_once(x, ids, weights, bundle, activation, fp8=False, size=128):
    """The same for a dense bundle, with no loop and no host read: every expert runs on every token.

    With `fp8`, inputs are rounded to e4m3, with a scale for each `size` channels.
    """

    def affine(inputs, weight, bias):
        product = (e4m3_rounded(inputs.to(x.dtype), size) if fp8 else inputs.float()) @ weight.float().mT
        return product if bias is None else product + bias[:, None]

    gate_up = affine(x, bundle.gate_up.weight, bundle.gate_up.bias)
    middle = oracle.activate(gate_up.flatten(0, 1), activation, bundle.gate_up.interleaved).unflatten(
        0, gate_up.shape[:2]
    )
    outputs, valid = affine(middle, bundle.down.weight, bundle.down.bias), (ids >= 0) & (ids < len(bundle.down.weight))
    chosen = outputs[ids.where(valid, 0), torch.arange(len(x), device=x.device)[:, None]]
    return (chosen * weights.where(valid, 0)[..., None]).sum(1)


def expected_with_fp8(experts, x, ids, weights):
    """Of 4-bit experts in a call that has FP8 activations."""
    return expected_at_once(x, ids, weights, dense_twin(experts, decode_for_fp8), experts.activation, True, 2**31)


def fewest_for_fp8(top_k=4, experts=EXPERTS):
    """The tokens of the smallest call to which `fp8_activations` applies."""
    return max(65, math.ceil(FP8_ROWS_PER_EXPERT * experts / top_k))


def assert_close(format, actual, wanted):
    (assert_fp8_close if isinstance(format, Fp8Block) else oracle.assert_tokens_close)(actual, wanted)


def assert_fp8_close(actual, wanted):
    # A small difference before the activation is quantised can flip an e4m3 rounding, which is a step of 6% or more.
    oracle.assert_tokens_close(actual, wanted, 0.08)
    assert oracle.token_errors(actual, wanted).median() <= 0.015


def assert_same_bits(actual, wanted):
    """Two modules' state dicts."""
    actual, wanted = actual.state_dict(), wanted.state_dict()
    assert {name: t.dtype for name, t in actual.items()} == {name: t.dtype for name, t in wanted.items()}
    for name, tensor in wanted.items():
        assert torch.equal(actual[name].cpu().view(torch.uint8), tensor.cpu().view(torch.uint8)), name
