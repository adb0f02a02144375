"""A GEMM's shape for the planner, and where its weights lie for the kernels.

Descriptions are cached by address, shape and strides. They hold no data, so they stay right when the data changes.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.config import ACTIVATIONS, Activation
from moe_layer.formats import Projection
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import tensor_map
from moe_layer.kernels.device import NotCovered, check_gemm, device_at
from moe_layer.kernels.memory import Matrix, dense_address
from moe_layer.kernels.packing import DENSE, Packing, packing_of
from moe_layer.weights import ExpertWeights, SharedWeights

BLOCK_ROWS = SLAB_DEPTH = 64
SLAB_ROW_BYTES = 128
PLAIN = 0  # in place of a number of slabs, for tensor maps that are plain on every card
KEEP_IN_L2, READ_ONCE = 0x1000000000000000, 0x12F0000000000000  # a load's cache policies

_PLAIN_MAP = Struct(("P", "data"), ("q", "expert_stride"), ("i", "row_stride bytes rows"))
TENSOR_MAP = Struct((_PLAIN_MAP, "plain"), ("96s", "rest?"), alignment=64)  # with TMA, 128 opaque bytes
GEMM = Struct(
    (TENSOR_MAP, "weight[2]"),
    ("P", "scales zeros input out bias"),
    ("I", "in_stride"),
    ("i", "in_rows columns depth op"),
)
ACTIVATION = Struct(("f", "limit? slope?"))
HEAD_START = Struct(("P", "weights"), ("q", "expert_stride"), ("i", "slots bytes"))
TUNING = Struct(("Q", "weight_policy"), (ACTIVATION, "activation"))


class Op(NamedTuple):
    """What a kernel must know of a GEMM when it is compiled."""

    activation: str = "none"
    transposed: bool = False
    interleaved: bool = False
    adapted: bool = False  # the layer has an adapter, if only on its other projection

    @property
    def gated(self) -> bool:
        return self.activation != "none" and ACTIVATIONS[self.activation]

    @property
    def source(self) -> str:
        name = next(name for name in ("none", *ACTIVATIONS) if name == self.activation)
        return f"Op<Activation::{name}, {int(self.transposed)}, {int(self.interleaved)}>"


class Gemm(NamedTuple):
    """What the planner knows of the product with a projection."""

    op: Op
    experts: int
    columns: int  # of its output
    depth: int
    packing: Packing = DENSE

    @property
    def weight_rows(self) -> int:
        return self.columns * (1 + self.op.gated)


# The shared expert's gate/up, the routed one, the shared expert's down and the routed one: the decode kernels' order.
LayerGemms = tuple[Gemm | None, Gemm, Gemm | None, Gemm]


def activation_args(activation: Activation) -> bytes:
    return ACTIVATION.pack(limit=activation.limit or 0.0, slope=activation.slope or 0.0)


def tuning(weight_policy: int, activation: Activation | None) -> bytes:
    return TUNING.pack(weight_policy=weight_policy, activation=activation_args(activation) if activation else b"")


@dataclass(frozen=True, eq=False)
class Addresses:
    """Where a projection lies. Its identity is its hash: the same tensors in the same place get the same object."""

    gemm: Gemm
    maps: dict[int, bytes]  # two tensor maps, for each number of slabs in a stage
    others: tuple[int, int, int]  # the scales; the zero points, or the scales of rows or halves; the bias
    start: int
    expert_bytes: int  # 0 unless the experts fill their memory without gaps

    def arguments(self, slabs: int, source: Matrix, out: int, op: int = 0) -> bytes:
        (start, rows, stride), (scales, zeros, bias) = source, self.others
        return GEMM.pack(
            weight=self.maps[slabs], scales=scales, zeros=zeros, bias=bias, columns=self.gemm.columns,
            depth=self.gemm.depth, input=start, in_rows=rows, in_stride=stride, out=out, op=op,
        )  # fmt: skip

    def head_start(self, total: int, blocks: int) -> bytes:
        """About `total` bytes, in whole experts or in a part of one."""
        size = min(self.expert_bytes, total)
        share = size // blocks // 128 * 128
        slots = round(total / size) if share else 0
        return HEAD_START.pack(weights=self.start, expert_stride=self.expert_bytes, slots=slots, bytes=share)


# Where a tensor lies: its address and strides.
_Place = tuple[int, tuple[int, ...]]


def locate(
    projection: Projection, dtype: torch.dtype, copies: list[Tensor], activation: str = "none", up: Tensor | None = None
) -> Addresses:
    """A dense weight may be one matrix, [rows, depth]. `up` is its up half, if that is a tensor of its own."""
    weight, packing, planes = projection.weight, DENSE, (0, 0)
    if projection.format is not None:
        scales, *more = (getattr(projection, plane) for plane in projection.format.planes)
        if not all(tensor.is_contiguous() for tensor in (weight, scales, *more)):
            raise NotCovered("the GEMM kernels need contiguous packed weights and scales")
        packing, second = packing_of(projection.format, scales.dtype), more[0].data_ptr() if more else 0
        planes = (0, scales.data_ptr()) if scales.ndim == 2 else (scales.data_ptr(), second)
    place, half = (weight.data_ptr(), weight.stride()), None if up is None else (up.data_ptr(), up.stride())
    others, interleaved = (*planes, dense_address(projection.bias, copies)), projection.interleaved
    return _locate(weight.get_device(), dtype, weight.shape, place, activation, interleaved, half, packing, others)


def locate_experts(
    experts: ExpertWeights, activation: Activation, dtype: torch.dtype, copies: list[Tensor]
) -> tuple[Addresses, ...]:
    return locate(experts.gate_up, dtype, copies, activation.name), locate(experts.down, dtype, copies)


def locate_shared(shared: SharedWeights, activation: Activation) -> tuple[Addresses, ...]:
    gate_up, down, dtype = Projection(shared.gate_up), Projection(shared.down), shared.down.dtype
    return locate(gate_up, dtype, [], activation.name, shared.up), locate(down, dtype, [])


@lru_cache(maxsize=4096)
def _locate(
    index: int,
    dtype: torch.dtype,
    shape: torch.Size,
    place: _Place,
    activation: str,
    interleaved: bool,
    up: _Place | None,
    packing: Packing,
    others: tuple[int, int, int],
) -> Addresses:
    hopper = device_at(index).hopper
    (start, strides), (experts, rows, stored) = place, (1, *shape)[-3:]
    item = 2 if packing is DENSE else 1
    gated, depth = Op(activation).gated, stored * item * 8 // packing.bits
    op = Op(activation, transposed=strides[-1] != 1, interleaved=interleaved and gated)
    columns = rows // 2 if gated and up is None else rows
    check_gemm(dtype, columns, depth)
    if packing.group and any(plane % 16 for plane in others[:2]):
        raise NotCovered("the GEMM kernels need scales and zero points that start on 16-byte boundaries")

    def describe(start: int, strides: tuple[int, ...], rows: int, box_bytes: int) -> bytes:
        inner, outer = (-2, -1) if op.transposed else (-1, -2)
        sizes = [item * (rows, stored)[inner], (rows, stored)[outer], experts]
        steps = [item * strides[outer], item * (strides[0] if experts > 1 else strides[outer] * sizes[1])]
        if strides[inner] != 1 or any(value % 16 or not value for value in (start, *steps)) or steps[0] >= 2**31:
            raise NotCovered(
                "the GEMM kernels need weights with one inner stride of 1, and their start and other strides on "
                f"16-byte boundaries; these have strides {strides} and start {start % 16} bytes past one"
            )
        if not (hopper and box_bytes):
            plain = _PLAIN_MAP.pack(
                data=start, expert_stride=steps[1], row_stride=steps[0], bytes=sizes[0], rows=sizes[1]
            )
            return TENSOR_MAP.pack(plain=plain)
        return tensor_map(index, start, sizes, steps, (box_bytes, BLOCK_ROWS, 1))

    def describe_both(box_bytes: int) -> bytes:
        if not gated or op.interleaved:
            return describe(start, strides, rows, box_bytes) * 2
        halves = (place, up or (start + item * columns * strides[-2], strides))
        return b"".join(describe(*half, columns, box_bytes) for half in halves)

    boxes = {slabs: min(SLAB_ROW_BYTES, slabs * SLAB_DEPTH * packing.bits // 8) for slabs in (PLAIN, 1, 2, 4, 8)}
    described = {box_bytes: describe_both(box_bytes) for box_bytes in set(boxes.values())}
    maps = {slabs: described[box_bytes] for slabs, box_bytes in boxes.items()}
    gapless = strides in ((rows * stored, stored, 1), (rows * stored, 1, rows))
    gemm = Gemm(op, experts, columns, depth, packing)
    return Addresses(gemm, maps, others, start, item * rows * stored * gapless)
