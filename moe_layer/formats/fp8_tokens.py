"""A 4-bit format as one call with `fp8_activations` sees it. No layer or file ever has this format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_layer.formats import e2m1
from moe_layer.formats.base import Format, Projection, Shape
from moe_layer.formats.fp8_block import round_blocks
from moe_layer.formats.mxfp4 import Mxfp4
from moe_layer.formats.nibbles import NibbleFormat

_LEAST_SCALE, _LEAST_RATIO = 2.0**-100, 2.0**-11


@dataclass(frozen=True, kw_only=True, eq=False)
class Fp8Tokens(Format):
    """The tensors of `base`, multiplied in e4m3. Each token and each weight row has one scale for its whole depth."""

    base: NibbleFormat

    name = "fp8_tokens"
    data_dtype = NibbleFormat.data_dtype
    bits = NibbleFormat.bits
    fp8_tokens = True
    expands = True

    def __post_init__(self) -> None:
        self._set("_key", f"{{'name': {self.name!r}, 'base': {self.base._key}}}")

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.base.scale_dtypes

    @property
    def planes(self) -> dict[str, tuple[torch.dtype, ...]]:
        return self.base.planes

    @property
    def depth_multiple(self) -> int:
        return self.base.depth_multiple

    @property
    def scales_sums(self) -> bool:
        return True

    def scale_shape(self, rows: int, depth: int, halves: int, plain: bool = False) -> Shape:
        return self.base.scale_shape(rows, depth, halves, plain)

    def to_memory(self, plain: Projection) -> Projection:
        return self.base.to_memory(plain)

    def to_plain(self, packed: Projection) -> Projection:
        return self.base.to_plain(packed)

    def round_input(self, x: Tensor) -> Tensor:
        return round_blocks(x, x.detach()[..., None, :])

    def dequantize(self, plain: Projection) -> Tensor:
        """The weight as the product sees it: e4m3, in a unit that follows its row's largest scale."""
        codes, scales = self.base.factors(plain)
        binade = e2m1.binade(scales.abs().amax(-2, keepdim=True).clamp_(min=_LEAST_SCALE))
        if isinstance(self.base, Mxfp4):  # exact, with as many scales as an e4m3's exponent has room for
            return codes.mul_(scales.maximum(binade * _LEAST_RATIO)).flatten(-2)
        values = codes.mul_((scales / (binade / 2)).half()).half().to(torch.float8_e4m3fn).float()
        return values.mul_(self.base.over_global_scales(binade / 2, plain)).flatten(-2)
