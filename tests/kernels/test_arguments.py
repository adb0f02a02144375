"""Each kernel's arguments and each format's traits are the same in Python and in C++. No GPU is needed."""

import dataclasses
import re

import pytest
import torch

from moe_layer import decoder, jit
from moe_layer.errors import KernelError
from moe_layer.formats import FORMATS, Fp8Tokens, Mxfp4
from moe_layer.jit.arguments import Struct
from moe_layer.kernels import CARDS, cohorts, dense_routing, low_ranks, narrowing
from moe_layer.kernels.layer_plan import kernels_for, shape_of
from moe_layer.kernels.packing import packing_of
from moe_layer.kernels.source import COUNTERS, define
from moe_layer.kernels.strips import plan_strips
from tests.builders import FULL, GROUPED_ROUTER, make_config

CARD = CARDS["sm_80"]  # whose headers parse quickest
SHAPE = shape_of(make_config(), torch.bfloat16)
NARROWED = packing_of(Fp8Tokens(base=Mxfp4()), torch.uint8)
KERNELS = [
    *kernels_for(make_config(**FULL), torch.bfloat16, CARD, FORMATS["fp8_block"]()),
    low_ranks.shrink_kernel(torch.bfloat16, CARD),
    cohorts.keys_kernel(CARD),
    cohorts.spread_kernel(torch.bfloat16, True, CARD),
    narrowing.units_kernel(NARROWED, CARD),
    narrowing.narrow_kernel(NARROWED, torch.bfloat16, CARD),
    plan_strips((None, SHAPE.gate_up, None, SHAPE.down), 1, SHAPE.top_k, None, SHAPE.dtype, CARD).kernel,
    dense_routing.dense_kernel(GROUPED_ROUTER, 16, False, CARD),
    dense_routing.dense_backward_kernel(GROUPED_ROUTER, 16, CARD),
    *decoder.kernels(torch.bfloat16, CARD),
    dense_routing.loss_kernel(CARD),
    dense_routing.loss_backward_kernel(CARD),
]
BY_NAME = {kernel.spec.name: kernel for kernel in KERNELS}


def declarations(kernel):
    """The kernel's source, with its assertions and without its code."""
    return kernel.spec.source.partition('extern "C"')[0]


def compile_with(kernel, source):
    jit.compile_spec(dataclasses.replace(kernel.spec, source=source + 'extern "C" __global__ void nothing() {}'))


def no_further_field(kind, struct):
    """A field in what Python takes for padding would move nothing, but could be initialised."""
    braces = ", ".join(["{}"] * (len(struct.fields) + 1))
    name = "more_" + re.sub(r"\W", "_", kind)
    yield f"template <class T> auto {name}(int) -> decltype(T{{{braces}}}, char()); template <class T> int {name}(...);"
    yield f"static_assert(sizeof({name}<Plain<decltype({kind})>>(0)) != 1);"
    for field, (inner, _, _) in struct.fields.items():
        if isinstance(inner, Struct):
            yield from no_further_field(f"{kind}.{field}", inner)


PRELUDE = "template <class T> struct Bare { using Is = T; }; template <class T> struct Bare<T&> { using Is = T; };\n"
PRELUDE += "template <class T> using Plain = typename Bare<T>::Is; extern __device__ Args args;\n"


def test_every_kernel_is_here():
    headers = "".join(path.read_text() for path in jit.spec.kernel_headers().rglob("*.cuh"))
    assert len(BY_NAME) == len(re.findall(r"void run\(const Args&", headers))


@pytest.mark.parametrize("name", BY_NAME)
def test_names_offsets_sizes_and_kinds(name):
    kernel = BY_NAME[name]
    assert declarations(kernel).count("MOE_ARGUMENT") >= len(kernel.arguments.fields)
    compile_with(kernel, declarations(kernel) + PRELUDE + "\n".join(no_further_field("args", kernel.arguments)))


@pytest.mark.parametrize(
    "wrong",
    [
        [("i", "size"), ("P", "data")],
        [("P", "data"), ("i", "count")],
        [("P", "data"), ("q", "size")],
        [("P", "data"), ("f", "size")],
        [("q", "data"), ("i", "size")],
        [("P", "data")],
    ],
    ids=["order", "name", "size", "float", "pointer", "missing"],
)
def test_a_wrong_declaration_does_not_compile(wrong):
    with pytest.raises(KernelError):
        jit.compile_spec(define("Clear", "common/clear.cuh", CARD.arch, Struct(*wrong), {}, threads=32).spec)


def test_a_field_in_the_padding_is_found():
    kernel = BY_NAME["moe_clear"]
    with pytest.raises(KernelError, match="static assertion"):
        compile_with(
            kernel, declarations(kernel) + PRELUDE + "\n".join(no_further_field("args", Struct(("P", "data"))))
        )


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_formats_traits(format):
    packing = packing_of(format(), format().scale_dtype(torch.bfloat16))

    def build(packing):
        headers, constants = f"common/clear.cuh {packing.header}", {"Format": packing.source}
        jit.compile_spec(define("Clear", headers, CARD.arch, COUNTERS, constants, threads=32, facts=packing.facts).spec)

    build(packing)
    with pytest.raises(KernelError, match="static assertion"):
        build(packing._replace(fp8_tokens=not packing.fp8_tokens))


def test_arguments_go_by_name():
    outer = Struct(("i", "flag?"), (COUNTERS, "pair[2]"), ("f", "scale"))
    pair = COUNTERS.pack(size=3, data=2**40) + COUNTERS.pack(data=1, size=-1)
    assert pair.hex(" ", 8) == "0000000000010000 0300000000000000 0100000000000000 ffffffff00000000"
    assert outer.pack(scale=2.0, pair=pair) == bytes(8) + pair + bytes([0, 0, 0, 64, 0, 0, 0, 0])
    with pytest.raises(TypeError, match=r"missing .* 'size'"):
        COUNTERS.pack(data=0)
    with pytest.raises(TypeError, match=r"unexpected .* 'sizes'"):
        COUNTERS.pack(data=0, size=1, sizes=1)
