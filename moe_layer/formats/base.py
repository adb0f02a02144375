"""A projection of the experts, dense or packed, and what every weight format provides.

A format has two layouts. The *plain* one is what files hold, and what `quantize` and `dequantize` work on: values in
order, and the weight's row as the first axis of the scales. The one *in memory* is whatever suits the kernels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from moe_layer.config import _Config
from moe_layer.errors import InputError, UnsupportedError

Shape = tuple[int, ...]
Device = torch.device | str | int | None

# Weights to convert at once: enough to hide a GPU's launches, and on a CPU few enough to stay in cache.
_GPU_CHUNK, _CPU_CHUNK = 2**26, 2**19


class LowRank(NamedTuple):
    """What an adapter adds to a projection's output: `scale * b @ (a @ x)`. The factors may have any strides."""

    a: Tensor  # [E, rank, depth]
    b: Tensor  # [E, rows, rank]
    scale: float
    interleaved: bool = False  # b's gate and up rows alternate, as they must if the projection's do

    def select(self, experts: int | slice | list[int]) -> "LowRank":
        return self._replace(a=self.a[experts], b=self.b[experts])


class Projection(NamedTuple):
    """One matrix of each expert. Every tensor has the expert as its first axis, until `select` takes one."""

    weight: Tensor  # [E, rows, depth], with either inner stride 1; with a format, its data
    scales: Tensor | None = None  # this and the next two are the planes, of which a format names those that it has
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    bias: Tensor | None = None  # [E, rows]
    format: "Format | None" = None
    halves: int = 1  # 2 where the rows are a gate's and an up's
    interleaved: bool = False  # those alternate; otherwise the gate's come first
    low_rank: LowRank | None = None  # an adapter's, for one call; it is none of the `tensors`

    @property
    def shape(self) -> Shape:
        """When dense."""
        *lead, stored = self.weight.shape
        return *lead, stored * (1 if self.format is None else self.format.values_per_byte)

    def tensors(self) -> dict[str, Tensor]:
        return {field: value for field, value in self._asdict().items() if isinstance(value, Tensor)}

    def having(self, tensors: Mapping[str, Any]) -> "Projection":
        return self._replace(**tensors)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Projection":
        return self.having({field: function(tensor) for field, tensor in self.tensors().items()})

    def select(self, experts: int | slice) -> "Projection":
        return self.map(lambda tensor: tensor[experts])._replace(
            low_rank=self.low_rank and self.low_rank.select(experts)
        )

    def named(self, name: str) -> dict[str, Tensor]:
        """The tensors under their names in a module or a file."""
        return {f"{name}_{field}".removesuffix("_weight"): tensor for field, tensor in self.tensors().items()}

    def copy_(self, source: "Projection") -> None:
        for field, values in source.tensors().items():
            getattr(self, field).copy_(values)

    def dequantize(self) -> Tensor:
        """The values of a projection that is in the layout of memory: in fp32, unless it is dense."""
        return self.weight if self.format is None else self.format.dequantize(self.format.to_plain(self))


def scales_of(packed: Projection) -> Tensor:
    assert packed.scales is not None
    return packed.scales


def least_error(groups: Tensor, scales: Sequence[Tensor], rounded: Callable[[Tensor], Tensor]) -> Tensor:
    """Each group's best among a few scales [..., 1]. `rounded(scale)` gives the groups in units of that scale."""
    best, least = scales[0], torch.full_like(scales[0], torch.inf)
    for scale in scales:
        error = torch.linalg.vector_norm(torch.addcmul(groups, rounded(scale), scale, value=-1), dim=-1, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best


def chunks(weight: Tensor) -> Iterator[slice]:
    """Cuts the experts of a projection into runs whose temporaries are small."""
    step = max(1, (_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // weight[0].numel())
    return (slice(start, start + step) for start in range(0, len(weight), step))


@dataclass(frozen=True, kw_only=True, eq=False)
class Format(_Config):
    """A format states its traits, which cutlass_kernels/formats/format.cuh has under the same names."""

    name: ClassVar[str]
    fp8_tokens = False  # tokens are quantised to e4m3 too, and scales are applied to the products
    expands = False  # weights become 16-bit values in registers
    if TYPE_CHECKING:  # annotated at run time, these would count among the fields
        bits: ClassVar[int]  # of a weight
        data_dtype: ClassVar[torch.dtype]

        @property
        def scale_dtypes(self) -> tuple[torch.dtype, ...]: ...

    @property
    def planes(self) -> dict[str, tuple[torch.dtype, ...]]:
        """The tensors beside the data, by their field of Projection, with the dtypes that each may have."""
        return {"scales": self.scale_dtypes}

    @property
    def scales_sums(self) -> bool:
        """Whether a scale multiplies an output's finished sum."""
        return False

    @property
    def values_per_byte(self) -> int:
        return 8 // self.bits

    @property
    def depth_multiple(self) -> int:
        return 1

    def __post_init__(self) -> None:
        self._seal()

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **super().to_dict()}

    def check_widths(self, hidden: int, intermediate: int) -> None:
        if hidden % self.depth_multiple or intermediate % self.depth_multiple:
            raise UnsupportedError(
                f"{self} needs a hidden size and an expert width that are multiples of {self.depth_multiple}, "
                f"not {hidden} and {intermediate}"
            )

    def scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the scales that we make for a layer of `dtype`."""
        return dtype if dtype in self.scale_dtypes else self.scale_dtypes[0]

    def scale_shape(self, rows: int, depth: int, halves: int, plain: bool = False) -> Shape:
        raise NotImplementedError

    def plane_shape(self, plane: str, rows: int, depth: int, halves: int, plain: bool = False) -> Shape:
        """For one expert."""
        return (halves,) if plane == "global_scales" else self.scale_shape(rows, depth, halves, plain)

    def empty(self, like: Projection, dtype: torch.dtype, device: Device, plain: bool = False) -> Projection:
        """Room for the weights of `like`, in a layer of `dtype`."""
        (experts, rows, depth), room = like.shape, partial(torch.empty, device=device)
        data = room(experts, rows, depth // self.values_per_byte, dtype=self.data_dtype)
        planes = {}
        for name, kinds in self.planes.items():
            shape = self.plane_shape(name, rows, depth, like.halves, plain)
            planes[name] = room(experts, *shape, dtype=dtype if dtype in kinds else kinds[0])
        return Projection(data, format=self, halves=like.halves).having(planes)

    def quantize(self, weight: Tensor, halves: int, scale_dtype: torch.dtype) -> Projection:
        """[..., rows, depth] in the plain layout. A weight that is not finite gets a scale that is not either."""
        raise NotImplementedError

    def quantize_into(self, out: Projection, weight: Tensor) -> None:
        """Fills `out`, which is in the layout of memory."""
        out.copy_(self.to_memory(self.quantize(weight, out.halves, scales_of(out).dtype)))

    def dequantize(self, plain: Projection) -> Tensor:
        """The weight in fp32, exactly."""
        raise NotImplementedError

    def check_finite(self, packed: Projection, name: str) -> None:
        if not self._finite(packed).all():
            raise InputError(f"{name} holds NaN, infinity or a value too large for {self.name}")

    def _finite(self, packed: Projection) -> Tensor:
        return scales_of(packed).isfinite()

    def to_memory(self, plain: Projection) -> Projection:
        return plain

    def to_plain(self, packed: Projection) -> Projection:
        return packed

    def round_input(self, x: Tensor) -> Tensor:
        """The fp32 input [rows, depth] of a projection, as the product sees it."""
        return x
