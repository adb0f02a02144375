"""The layouts in which quantisers store a matrix, told apart by the tensors' names, dtypes and shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.checkpoint.methods import Method
from moe_layer.checkpoint.parts import parts_of
from moe_layer.checkpoint.tensors import Tensors
from moe_layer.checkpoint.weight import Block, QuantizedWeight, Weight, check_tensor, turned
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.formats.base import Shape
from moe_layer.formats.nibbles import split
from moe_layer.ops.checks import FLOATS

_FP8 = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "e5m2"}
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)
_WORDS = (torch.int32, torch.int16, torch.int8)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns lies


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first values of each row, which run from the low bits up and across words: as int8 around their middle."""
    data = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 4:
        data = split(data)
    elif bits != 8:
        starts, pairs = bits * torch.arange(count, device=data.device), F.pad(data, (0, 1)).int()
        data = ((pairs[..., :-1] | pairs[..., 1:] << 8)[..., starts // 8] >> starts % 8 & 2**bits - 1).to(torch.uint8)
    return (data[..., :count] - 2 ** (bits - 1)).view(torch.int8)


def _words(count: int, bits: int, dtype: torch.dtype) -> int:
    return -(-count * bits // (8 * dtype.itemsize))


class OneAByte(QuantizedWeight):
    """FP8 of any quantiser, and integers as compressed-tensors' `int-quantized` and ModelOpt hold them."""

    def _missing_name(self, key: str, method: Method) -> str:
        return key + ("_scale_inv" if method.name == "fp8" else "_scale")

    def _recognise(self, shape: Shape | None) -> tuple[str, int, Shape]:
        data, scales = self.parts["data"], self.parts["scales"]
        shape = shape or data.shape
        check_tensor(data, [*_FP8] if self._method.name == "fp8" else [*_FP8, torch.int8])
        check_tensor(data, [data.dtype], turned(shape) if self._transposed else shape)
        check_tensor(scales, FLOATS + _EXPONENTS)
        if data.dtype == torch.int8 and "zeros" in self._used:
            check_tensor(self._used["zeros"], [torch.int8], scales.shape)
        return _FP8.get(data.dtype, "int"), 8, shape

    def _narrow_rules(self) -> None:
        """Narrower integers take a byte too. A matrix has them if no rule for wider ones fits its scales."""
        if self.kind == "int" and self._method.name == "compressed-tensors":
            grid = self._grid(self._block)
            self.bits = max((rule.bits for rule in self._rules if self._grid(rule.block) == grid), default=8)
        super()._narrow_rules()

    def _values(self, data: Tensor) -> Tensor:
        if self.bits < 8 and not data.is_meta and not -(top := 2 ** (self.bits - 1)) <= data.min() <= data.max() < top:
            raise CheckpointError(f"{self.parts['data']} holds values beyond the {self.bits} bits of its config.")
        return data.mT if self._transposed else data


class _Integers(QuantizedWeight):
    """Integers that are packed several to a byte or a word."""

    def _check_upright(self) -> None:
        if self._transposed:
            raise UnsupportedError(f"{self.parts['data']} holds packed integers as [in, out], which cannot be read.")


class Fp4(QuantizedWeight):
    """Two e2m1 values a byte: MXFP4 as gpt-oss, DeepSeek-V4 and compressed-tensors spell it, and NVFP4."""

    def _missing_name(self, key: str, method: Method) -> str:
        return key + "_scales"

    def _recognise(self, shape: Shape | None) -> tuple[str, int, Shape]:
        data, scales = self.parts["data"], self.parts["scales"]
        in_blocks = data.key.endswith("_blocks")
        self._transposed &= not in_blocks
        stored = (*data.shape[:-2], data.shape[-2] * data.shape[-1]) if in_blocks else data.shape
        *lead, depth = shape or (*stored[:-1], 2 * stored[-1])
        lying = turned if self._transposed else tuple
        wanted = (*lead, depth // 32, 16) if in_blocks else lying((*lead, -(-depth // 2)))
        check_tensor(data, (torch.uint8, torch.int8), wanted)
        check_tensor(scales, (*_EXPONENTS, torch.float8_e4m3fn))
        if scales.dtype in _EXPONENTS:
            check_tensor(scales, _EXPONENTS, lying((*lead, -(-depth // 32))))
            return "mxfp4", 4, (*lead, depth)
        if "global" not in self._used:
            self._missing("_global_scale" if data.key.endswith("_packed") else "_scale_2", "")
        each = [(*lead[:-1], *tail) for tail in ((), (1,), (1, 1), (self._halves,))]
        check_tensor(self._used["global"], FLOATS, (), (1,), *each)
        return "nvfp4", 4, (*lead, depth)

    def _find_block(self) -> Block:
        return (1, 32) if self.kind == "mxfp4" else super()._find_block()

    def _values(self, data: Tensor) -> Tensor:
        return (data.mT if self._transposed else data).view(torch.uint8).flatten(1)


class RowPairs(_Integers):
    """ModelOpt's INT4: a byte holds the signed values of two neighbouring rows."""

    def _recognise(self, shape: Shape | None) -> tuple[str, int, Shape]:
        self._check_upright()
        data = self.parts["data"]
        *lead, rows, depth = shape or (*data.shape[:-2], 2 * data.shape[-2], data.shape[-1])
        check_tensor(data, [torch.uint8], (*lead, rows // 2, depth))
        return "int", 4, (*lead, rows, depth)

    def _values(self, data: Tensor) -> Tensor:
        return _unpacked(data.mT ^ 0x88, 4, self.shape[-2]).mT


class PackQuantized(_Integers):
    """compressed-tensors' integers: words [N, K * bits / 32], and zero points that are packed along N or not at all."""

    def _recognise(self, shape: Shape | None) -> tuple[str, int, Shape]:
        self._check_upright()
        data, scales, size = self.parts["data"], self.parts["scales"], self._used.get("shape")
        widths = [rule.bits for rule in self._method.rules if rule.integers] or [4]
        if shape is None and size and size.is_local and size.shape == (len(data.shape),):
            shape = tuple(size.read().long().tolist())
        *lead, rows, depth = shape or (*data.shape[:-1], data.shape[-1] * 32 // widths[0])
        options = {(*lead, rows, _words(depth, bits, torch.int32)): bits for bits in widths}
        check_tensor(data, [torch.int32], *options)
        check_tensor(scales, FLOATS)
        if zeros := self._used.get("zeros"):
            packed = (*lead, _words(rows, options[data.shape], torch.int32), *scales.shape[-1:])
            check_tensor(zeros, (torch.int32, torch.int8), packed if zeros.dtype == torch.int32 else scales.shape)
        return "int", options[data.shape], (*lead, rows, depth)

    def _values(self, data: Tensor) -> Tensor:
        return _unpacked(data, self.bits, self.shape[-1])

    def _zeros(self, zeros: Tensor) -> Tensor:
        return _unpacked(zeros.mT, self.bits, self.shape[-2]).mT if zeros.dtype == torch.int32 else zeros


class Awq(_Integers):
    """Words [K, N / 8], scales [groups, N] and zero points [groups, N / 8]."""

    def _missing_name(self, key: str, method: Method) -> str:
        return key.removesuffix("weight") + "scales"

    def _recognise(self, shape: Shape | None) -> tuple[str, int, Shape]:
        self._check_upright()
        self._transposed = True  # for the scales
        data, scales = self.parts["data"], self.parts["scales"]
        bits, shape = self._recognise_data(shape)
        check_tensor(scales, FLOATS, (*scales.shape[:1], shape[-2]))
        if zeros := self._used.get("zeros"):
            check_tensor(zeros, [data.dtype], (scales.shape[0], _words(shape[-2], bits, data.dtype)))
        return "int", bits, shape

    def _recognise_data(self, shape: Shape | None) -> tuple[int, Shape]:
        data = self.parts["data"]
        *_, rows, depth = shape or (8 * data.shape[1], data.shape[0])
        check_tensor(data, [torch.int32], (depth, -(-rows // 8)))
        return 4, (rows, depth)

    def _zeros(self, zeros: Tensor) -> Tensor:
        nibbles = _unpacked(zeros, 4, 8 * zeros.shape[-1]).unflatten(-1, (-1, 8))
        return nibbles[..., _AWQ_NIBBLES].flatten(-2)[..., : self.shape[-2]]

    def _values(self, data: Tensor) -> Tensor:
        return self._zeros(data).mT


class Gptq(Awq):
    """Words [K * bits / 32, N], scales [groups, N] and zero points [groups, N * bits / 32]."""

    def _recognise_data(self, shape: Shape | None) -> tuple[int, Shape]:
        data, zeros = self.parts["data"], self._used.get("zeros")
        check_tensor(data, _WORDS)
        widths = [bits for bits in (*(rule.bits for rule in self._method.rules), 4, 8, 2, 3) if bits in (2, 3, 4, 8)]
        if shape is None:
            fitting = (b for b in widths if zeros and zeros.shape[-1:] == (_words(data.shape[1], b, data.dtype),))
            order, depth = self._used.get("order"), data.shape[0] * 8 * data.dtype.itemsize // next(fitting, widths[0])
            shape = data.shape[1], order.shape[-1] if order and order.shape else depth
        options: dict[Shape, int] = {
            (_words(shape[-1], bits, data.dtype), shape[-2]): bits for bits in reversed(widths)
        }
        check_tensor(data, _WORDS, *reversed(options))
        return options[data.shape], shape[-2:]

    def _values(self, data: Tensor) -> Tensor:
        return _unpacked(data.mT, self.bits, self.shape[-1])

    def _zeros(self, zeros: Tensor) -> Tensor:
        offset, middle = self._method.zero_offset, 2 ** (self.bits - 1)
        if self.bits == 3:
            return (_unpacked(zeros, 3, self.shape[-2]) + offset + middle) % 8 - middle
        # The offset was taken from whole words, so a zero point of 0 borrowed from its neighbour.
        ones = sum(1 << place for place in range(0, 8 * zeros.itemsize, self.bits))
        return _unpacked(zeros + offset * ones, self.bits, self.shape[-2])

    def _are_idle(self, zeros: Tensor) -> bool:
        """Symmetric files store the middle or one less, whatever version they declare, or leave the tensor blank."""
        stored = zeros.int().unique() - self._method.zero_offset
        lenient = not self._all("symmetric", False)
        return stored.tolist() in ([[-1], [0], [-(2 ** (self.bits - 1))]] if lenient else [[-self._method.zero_offset]])


def open_weight(
    tensors: Tensors, method: Method | None, key: str, shape: Shape | None, halves: int = 1, transposed: bool = False
) -> Weight:
    """The weight whose dense tensor would be `key`. With `transposed`, that tensor would be [in, out]."""
    names = parts_of(key, tensors.keys) if method else {}
    if "data" not in names and names.get("scales", "").endswith((".scales", "_scales")):
        names["data"] = key.removesuffix("weight") + "qweight" if key.endswith(".weight") else key + "_blocks"
    data = tensors[names.get("data", key)]
    if method is None or (data.key == key and data.dtype in FLOATS):
        return Weight(data, shape, transposed)
    if data.key != key and key in tensors.keys:
        raise CheckpointError(f"{data} stands for {key}, which is stored too.")
    scales = tensors[names["scales"]] if "scales" in names else None
    scheme: type[QuantizedWeight] = OneAByte
    if data.key.endswith("qweight"):
        if method.name not in ("gptq", "awq", "auto-round"):
            raise CheckpointError(f"{data} is GPTQ's or AWQ's, but the config declares {method.name}.")
        by_depth = method.name != "awq" and (scales is None or scales.shape[-1:] == data.shape[-1:])
        scheme = Gptq if by_depth or method.name == "gptq" else Awq
    elif data.dtype == torch.int32 and data.key != key:
        scheme = PackQuantized
    elif data.dtype == torch.uint8 and method.name == "modelopt" and scales and scales.dtype in FLOATS:
        scheme = RowPairs
    elif data.key.endswith("_blocks") or (scales and data.dtype not in _FP8 and scales.dtype.itemsize == 1):
        scheme = Fp4
    weight = scheme(tensors, method, key, shape, halves, transposed)
    # ModelOpt's INT4 has a second scale, for its activations' sake. Nothing else may go unapplied.
    if "global" in weight.parts and weight.kind != "nvfp4" and scheme is not RowPairs:
        raise CheckpointError(f"Unexpected tensor {weight.parts['global']}: {weight.coding} has no use for it.")
    return weight
