"""Each format's layouts and quantiser."""

import pickle

import pytest
import torch

from moe_layer import MoEError, formats
from moe_layer.formats import Fp8Block, Int4, Int8, Mxfp4, Projection
from tests.builders import randn
from tests.formats.cases import DEFAULTS, E2M1, VARIANTS, decode, e4m3_rounded, each_format

SHAPE = (2, 384, 256)
WEIGHTS = {
    "normal": lambda noise: noise / 50,
    "uniform": lambda noise: torch.special.ndtr(noise) - 0.5,
    "heavy tails": lambda noise: noise**3,
    "off centre": lambda noise: noise + 2,
    "on a grid": lambda noise: (5 * noise).round().clamp(-7, 7) / 64,
}


def quantized(format, weight):
    return format.quantize(weight, 2, format.scale_dtype(torch.bfloat16))


@each_format
def test_any_bits_in_memory_decode_as_specified(device, format):
    packed = format.empty(Projection(torch.empty(SHAPE, device="meta"), halves=2), torch.bfloat16, device)
    generator = torch.Generator(device).manual_seed(0)
    packed.weight.view(torch.uint8).random_(256, generator=generator)
    packed.scales.random_(100, 140, generator=generator)
    if "zeros" in format.planes:
        packed.zeros.random_(16, generator=generator)
    if "global_scales" in format.planes:
        packed.global_scales.uniform_(0.1, 10, generator=generator)
    plain = format.to_plain(packed)
    torch.testing.assert_close(format.dequantize(plain), decode(packed), rtol=1e-6, atol=0, equal_nan=True)
    again = format.to_memory(plain)
    assert torch.equal(again.weight.view(torch.uint8), packed.weight.view(torch.uint8))
    assert torch.equal(again.scales, packed.scales)


def test_plain_data_has_the_low_nibble_first():
    data = torch.tensor([[0x21, 0xF9] + [0] * 14], dtype=torch.uint8)
    assert Int4(group_size=32).dequantize(Projection(data, torch.tensor([[2.0]])))[0, :4].tolist() == [-14, -12, 2, 14]
    assert Mxfp4().dequantize(Projection(data, data.new_tensor([[128]])))[0, :4].tolist() == [1, 2, -1, -12]


def nearest_e2m1(values):
    grid = values.new_tensor(E2M1)
    return grid[(values.abs()[..., None] - grid).abs().argmin(-1)] * values.sign()


def round_to_nearest(format, weight):
    """The usual ways, with scales stored as ours are."""
    if format.name == "fp8_block":
        rows, columns = (1, weight.shape[-1]) if format.per_row else (128, 128)
        result = weight.clone()
        for half in result.unflatten(1, (2, -1)).flatten(0, 1):
            for block in (block for band in half.split(rows) for block in band.split(columns, dim=1)):
                scale = block.abs().max() / block.new_full((), 448)
                block.copy_((block / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)
        return [result]
    groups = weight.unflatten(-1, (-1, format.group_size or weight.shape[-1]))
    amax = groups.abs().amax(-1, keepdim=True)
    if format.name == "int8":
        scales = ((amax / levels).to(format.scale_dtypes[0]).float() for levels in (127, 127.5))
        return [((groups / scale).round().clamp(-128, 127) * scale).flatten(-2) for scale in scales]
    if format.name == "nvfp4":
        each_half = amax.unflatten(1, (2, -1)).amax((2, 3), keepdim=True)
        unit = each_half.expand(-1, -1, weight.shape[1] // 2, -1, -1).flatten(1, 2) / (6 * 448)
        scale = (amax / 6 / unit).clamp(max=448).to(torch.float8_e4m3fn).float() * unit
        return [(nearest_e2m1(groups / scale) * scale).flatten(-2)]
    if format.name == "mxfp4":
        scales = (amax.log2().floor() - 2).exp2(), (amax / 6).log2().ceil().exp2()
        return [(nearest_e2m1(groups / scale) * scale).flatten(-2) for scale in scales]
    if not format.zero_points:
        scales = ((amax / levels).bfloat16().float() for levels in (7, 7.5))
        return [((groups / scale).round().clamp(-8, 7) * scale).flatten(-2) for scale in scales]
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 15).bfloat16().float()
    zero = (-low / scale).round()
    return [((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale).flatten(-2)]


@each_format
@pytest.mark.parametrize("kind", WEIGHTS)
def test_weight_error_is_no_worse_than_round_to_nearest(device, format, kind):
    weight = WEIGHTS[kind](randn(*SHAPE, device=device, dtype=torch.float32)).bfloat16()
    error = (format.dequantize(quantized(format, weight)) - weight).double().norm()
    for theirs in round_to_nearest(format, weight.float()):
        assert error <= (theirs - weight).double().norm() * (1 + 1e-6)


@each_format
def test_zeros_stay_zero_and_what_is_not_finite_is_refused(device, format):
    weight = torch.zeros(SHAPE, device=device)
    plain = quantized(format, weight)
    format.check_finite(plain, "w")
    assert not format.dequantize(plain).any()
    for value in (torch.nan, torch.inf, -torch.inf):
        weight[1, 200, 77] = value
        with pytest.raises(MoEError, match="w holds NaN"):
            format.check_finite(quantized(format, weight), "w")


def test_e2m1_ties_go_to_the_even_value():
    weight = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6] + [0.5] * 24]).expand(2, -1)
    assert Mxfp4().dequantize(quantized(Mxfp4(), weight))[0, :8].tolist() == [0, 1, 1, 2, 2, 4, -4, 6]


def test_fp8_activations_have_a_scale_for_each_128_channels():
    x = randn(9, 320, device="cpu", dtype=torch.float32) * torch.logspace(-14, 4, 320)
    assert torch.equal(Fp8Block().round_input(x), e4m3_rounded(x))


@each_format
def test_a_format_is_a_frozen_value(format):
    for twin in (formats.from_dict(format.to_dict()), pickle.loads(pickle.dumps(format))):
        assert twin == format and hash(twin) == hash(format)
    assert (DEFAULTS + VARIANTS).count(format) == 1
    with pytest.raises(AttributeError):
        format.name = "other"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Int4(group_size=16), "group_size must be 32, 64 or 128, not 16"),
        (lambda: Int4(group_size=32.0), "group_size"),
        (lambda: Int4(zero_points=1), "zero_points must be True or False"),
        (lambda: Int8(group_size=16), "None, 32, 64 or 128, not 16"),
        (lambda: Fp8Block(per_row="yes"), "per_row"),
        (lambda: formats.resolve("nf4"), "'fp8_block', 'int4', 'int8', 'mxfp4', 'nvfp4'.*not 'nf4'"),
        (lambda: formats.resolve(Int4), "a weight format must be"),
        (lambda: formats.from_dict({"name": "mxfp4", "group_size": 16}), "no field 'group_size'"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises(MoEError, match=message):
        make()
