"""Each kind of kernel compiles, keeps to its registers and overlaps its WGMMAs. No GPU is needed."""

import re

import pytest
import torch

from moe_layer import jit
from moe_layer.formats import FORMATS, Fp8Block, Fp8Tokens, Int4, Mxfp4
from moe_layer.kernels import CARDS, H100, dense_routing, planner, shrink_kernel
from moe_layer.kernels.gemms import Op
from moe_layer.kernels.layer_plan import kernels_for, plan_layer, shape_of
from moe_layer.kernels.packing import DENSE
from moe_layer.kernels.variants import tile_kernel
from tests.builders import FULL, GROUPED_ROUTER, make_config

CONFIG = make_config(**FULL | {"hidden_size": 2048, "intermediate_size": 768, "num_experts": 256})
ROUTED = make_config(hidden_size=2048, intermediate_size=768, num_experts=128)
# With the instructions and the shared memory of another card.
SIBLINGS = ("sm_87", "sm_103", "sm_110", "sm_121")
SMALL_GROUPS = Int4(group_size=32, zero_points=True)
# For each other card, its formats and tokens in decode, and its formats in prefill. All of them on all take too long.
COMPILED = {
    "sm_80": ([(None, 1), (None, 8), (SMALL_GROUPS, 1), (Int4(), 64)], [None, Fp8Block(), SMALL_GROUPS]),
    "sm_86": ([(None, 1), (None, 8), (Fp8Block(), 1)], [None, *(kind() for kind in FORMATS.values())]),
    "sm_89": ([(Fp8Block(), 1)], [Fp8Block()]),
    "sm_100": ([(None, 1)], [None, Fp8Block()]),
    "sm_120": ([(Fp8Block(), 1), (None, 8)], [None, Fp8Block(), SMALL_GROUPS]),
}


def assert_clean(kernels):
    specs = list(dict.fromkeys(kernel.spec for kernel in kernels))
    assert specs
    for spec, log in zip(specs, jit.report(specs), strict=True):
        spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
        assert spills and set(spills) == {"0"}, f"{spec.source}\n{log}"
        assert "Performance Loss" not in log, f"{spec.source}\n{log}"


def kernels_at(counts, device, format=None):
    shape = shape_of(ROUTED, torch.bfloat16, format)
    return [kernel for count in counts for kernel in plan_layer(shape, count, ROUTED.router, False, device).kernels]


def first_tile(device, format, tokens=4096):
    return plan_layer(shape_of(ROUTED, torch.bfloat16, format), tokens, None, False, device).tiles[0].kernel


def test_every_kernel_of_a_dense_layer():
    assert_clean(kernels_for(CONFIG, torch.bfloat16, H100))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_packed_formats(format):
    """Formats that expand differ only in that, which both GEMMs and the stream kernel do alike."""
    counts = (1, 8, 16384) if format in (Fp8Block, Int4) else (1,)
    assert_clean([*kernels_at(counts, H100, format()), first_tile(H100, format(), 16384)])


def test_fp8_activations():
    assert_clean(kernels_at((16384,), H100, Fp8Tokens(base=Mxfp4())))
    assert_clean(kernels_at((16384,), CARDS["sm_86"], Fp8Tokens(base=SMALL_GROUPS))[1:2])


@pytest.mark.parametrize("format", [None, Fp8Block()], ids=str)
def test_cohorts(format):
    shape = shape_of(make_config(hidden_size=8192, intermediate_size=128), torch.bfloat16, format)
    plan = plan_layer(shape, 16384, None, False, H100)
    assert plan.by_cohorts
    assert_clean(set(plan.kernels) - {plan.tiles[0].kernel})


@pytest.mark.parametrize(("arch", "format"), [("sm_90a", None), ("sm_86", Int4())], ids=str)
def test_with_an_adapter(arch, format):
    shape = shape_of(ROUTED, torch.bfloat16, format).with_ranks((16, 16))
    few, many = (plan_layer(shape, count, None, False, CARDS[arch]) for count in (1, 16384))
    assert_clean([few.strips.kernel, many.tiles[0].kernel, shrink_kernel(torch.bfloat16, CARDS[arch])])


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="it spills 52 bytes")
def test_the_wide_dense_down_gemm_with_an_adapter():
    shape = shape_of(ROUTED, torch.bfloat16).with_ranks((16, 16))
    assert_clean([plan_layer(shape, 16384, None, False, H100).tiles[1].kernel])


def test_the_strip_kernel_with_everything_at_once():
    shape = shape_of(CONFIG, torch.float16, SMALL_GROUPS)
    assert_clean([plan_layer(shape, 1, CONFIG.router, False, H100).strips.kernel])


def test_fp16_on_transposed_and_interleaved_weights():
    widest = max(planner.tile_variants(DENSE, True, H100), key=lambda variant: variant.tokens)
    assert_clean([tile_kernel(widest, Op("gpt_oss", transposed=True, interleaved=True), DENSE, torch.float16, H100)])


def test_dense_scores_and_the_loss():
    kernels = [dense_routing.dense_kernel(GROUPED_ROUTER, 256, keep_all, H100) for keep_all in (False, True)]
    kernels.append(dense_routing.dense_backward_kernel(GROUPED_ROUTER, 256, H100))
    assert_clean([*kernels, dense_routing.loss_kernel(H100), dense_routing.loss_backward_kernel(H100)])


@pytest.mark.parametrize("arch", SIBLINGS)
def test_siblings_of_other_cards(arch):
    assert_clean([first_tile(CARDS[arch], Fp8Block())])


@pytest.mark.parametrize(("arch", "native"), [("compute_86", False), ("compute_89", True)])
def test_fp8_experts_use_fp8_products_from_sm_89(arch, native):
    (ptx,) = jit.build([first_tile(CARDS["sm_89"]._replace(arch=arch), Fp8Block()).spec])
    assert (b".f32.e4m3.e4m3.f32" in ptx, b".f32.f16.f16.f32" in ptx) == (native, not native)


@pytest.mark.parametrize("arch", [arch for arch in CARDS if arch not in (H100.arch, *SIBLINGS)])
def test_other_cards(arch):
    card, (decoded, tiled) = CARDS[arch], COMPILED[arch]
    kernels = [kernel for format, count in decoded for kernel in kernels_at((count,), card, format)]
    assert_clean([*kernels, *(first_tile(card, format) for format in tiled)])
