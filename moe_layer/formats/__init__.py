"""The formats in which routed experts stay packed. Those in `__all__` are public."""

from collections.abc import Collection, Mapping

from moe_layer.config import MoEConfig
from moe_layer.errors import ConfigError, UnsupportedError
from moe_layer.formats.base import Format
from moe_layer.formats.base import LowRank as LowRank
from moe_layer.formats.base import Projection as Projection
from moe_layer.formats.fp8_block import Fp8Block
from moe_layer.formats.fp8_tokens import Fp8Tokens as Fp8Tokens
from moe_layer.formats.int4 import Int4
from moe_layer.formats.int8 import Int8
from moe_layer.formats.mxfp4 import Mxfp4
from moe_layer.formats.nibbles import NibbleFormat
from moe_layer.formats.nvfp4 import Nvfp4

__all__ = ["Fp8Block", "Int4", "Int8", "Mxfp4", "Nvfp4"]

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Fp8Block, Int4, Int8, Mxfp4, Nvfp4)}
for _format in FORMATS.values():
    _format.__module__ = __name__  # so that a pickle names only public paths


def _kind(name: object) -> type[Format]:
    if not isinstance(name, str) or name not in FORMATS:
        names = ", ".join(map(repr, FORMATS))
        raise ConfigError(f"a weight format must be one of {names}, or an object from moe_layer.formats, not {name!r}")
    return FORMATS[name]


def resolve(format: str | Format, current: Format | None = None) -> Format:
    """A format as an object. A name stands for its default parameters, or for `current` if that has the name."""
    if isinstance(format, Format):
        return format
    return current if current is not None and current.name == format else _kind(format)()


def for_layer(config: MoEConfig, format: str | Format | None, current: Format | None = None) -> Format | None:
    """`resolve`, for a format that must fit that layer. None stays None."""
    if format is None:
        return None
    format = resolve(format, current)
    format.check_widths(config.hidden_size, config.intermediate_size)
    return format


def from_dict(values: object) -> Format:
    """The inverse of a format's `to_dict`."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"a weight format is made from a dict of its name and fields, not from {values!r}")
    return _kind(values.get("name")).from_dict({key: value for key, value in values.items() if key != "name"})


def with_fp8_tokens(format: Format | None) -> Format | None:
    """The format of a call that has FP8 activations. Only the 4-bit ones change."""
    return Fp8Tokens(base=format) if isinstance(format, NibbleFormat) else format


def of_calls(format: Format | None, fp8_activations: bool) -> list[Format | None]:
    """Each format that the calls of a layer can have."""
    return [format, Fp8Tokens(base=format)] if fp8_activations and isinstance(format, NibbleFormat) else [format]


def check_fp8_activations(formats: Collection[Format | None]) -> None:
    """Raises if `fp8_activations` would give FP8 activations to no layer in these formats."""
    if not any(isinstance(format, NibbleFormat | Fp8Block) for format in formats):
        found = " and ".join(sorted({"dense" if format is None else format.name for format in formats}))
        raise UnsupportedError(
            f"`fp8_activations` needs experts whose `format` is int4, mxfp4 or nvfp4, but these are {found}"
        )


def from_operator(values: Mapping[str, object]) -> Format | None:
    """`from_dict` for an operator's argument, which unlike a file may name `Fp8Tokens`."""
    return with_fp8_tokens(from_dict(values["base"])) if values["name"] == Fp8Tokens.name else from_dict(values)
