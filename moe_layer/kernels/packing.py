"""What the GEMM kernels and their planner know of each weight format. See cutlass_kernels/formats."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from moe_layer.formats import Format, Fp8Tokens
from moe_layer.formats.fp8_block import BLOCK
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel
from moe_layer.jit.queues import Queue
from moe_layer.kernels.device import Device, device_at
from moe_layer.kernels.memory import Matrix, ceil_div
from moe_layer.kernels.source import ELEMENTS, Constants, define

_QUANTIZE_THREADS = 128
_QUANTIZE_VECTORS = 2


class Packing(NamedTuple):
    """A format's C++ type, and then the traits that the format states."""

    header: str
    source: str
    group: int = 0  # of the depth, if each row has a scale for each group
    group_bytes: int = 0  # that those take in a stage
    bits: int = 16
    fp8_tokens: bool = False
    expands: bool = False
    planes: int = 0
    scales_sums: bool = False

    @property
    def facts(self) -> list[str]:
        """What the C++ type must say of the same traits."""
        traits = {"kBits": self.bits, "kFp8Tokens": self.fp8_tokens, "kExpands": self.expands, "kPlanes": self.planes}
        return [f"Constants::Format::{name} == {value:d}" for name, value in traits.items()]

    @property
    def narrows(self) -> bool:
        """Whether the weights become e4m3 in registers, and a token has one scale."""
        return self.fp8_tokens and self.expands

    @property
    def promotes(self) -> bool:
        """Whether each block of a token has a scale, by which its product is multiplied."""
        return self.fp8_tokens and not self.expands

    @property
    def token_item(self) -> int:
        """The bytes of each value of a row that these weights multiply."""
        return 1 if self.fp8_tokens else 2

    def token_bytes(self, width: int) -> int:
        """Of such a row, with its scales."""
        blocks = ceil_div(width, BLOCK)
        scales = 1 if self.narrows else blocks
        return BLOCK * (blocks + ceil_div(4 * scales, BLOCK)) if self.fp8_tokens else 2 * width


DENSE = Packing("formats/dense.cuh", "Dense")

# Each takes a format, and the C++ type of its scales if they are floats.
_PACKINGS: dict[str, Callable[[Any, str | None], Packing]] = {
    "fp8_block": lambda *_: Packing("formats/fp8.cuh", "Fp8"),
    "int4": lambda format, scale: Packing(
        "formats/int4.cuh", f"Int4<{format.group_size:d}, {format.zero_points:d}, {scale}>", format.group_size, 3
    ),
    "int8": lambda format, scale: Packing(
        "formats/int8.cuh", f"Int8<{format.group_size or 0:d}, {scale}>", format.group_size or 0, 2
    ),
    "mxfp4": lambda *_: Packing("formats/mxfp4.cuh", "Mxfp4", 32, 1),
    "nvfp4": lambda *_: Packing("formats/nvfp4.cuh", "Nvfp4", 32, 2),
}


@cache
def packing_of(format: Format, scales: torch.dtype) -> Packing:
    if isinstance(format, Fp8Tokens):
        base = packing_of(format.base, scales)
        packing = base._replace(header="formats/fp8_tokens.cuh", source=f"Fp8Tokens<{base.source}>")
    else:
        packing = _PACKINGS[format.name](format, ELEMENTS.get(scales))
    traits = {name: getattr(format, name) for name in ("bits", "fp8_tokens", "expands", "scales_sums")}
    return packing._replace(**traits, planes=len(format.planes))


@cache
def quantize_kernel(dtype: torch.dtype, device: Device) -> Kernel:
    arguments = Struct(("P", "x out offsets?"), ("q", "stride"), ("i", "width experts? spans early?"))
    constants: Constants = {"Element": ELEMENTS[dtype], "kVectors": _QUANTIZE_VECTORS}
    return define("QuantizeTokens", "formats/fp8.cuh", device.arch, arguments, constants, threads=_QUANTIZE_THREADS)


def launch_quantize(
    queue: Queue, x: Matrix, width: int, dtype: torch.dtype, packing: Packing, out: int, **fields: int
) -> Matrix:
    """Writes the rows of `x` as FP8 weights multiply them."""
    (start, tokens, stride), kernel = x, quantize_kernel(dtype, device_at(queue.device))
    spans = ceil_div(width, 8 * _QUANTIZE_VECTORS * _QUANTIZE_THREADS)
    queue.launch(kernel, tokens * spans, x=start, out=out, stride=stride // 2, width=width, spans=spans, **fields)
    return out, tokens, packing.token_bytes(width)
