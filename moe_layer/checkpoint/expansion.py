"""Tells the user, before anything is read, of routed experts that cannot stay packed."""

import warnings
from collections.abc import Collection

import torch

from moe_layer import settings
from moe_layer.checkpoint.reading import StoredLayer, experts_bytes
from moe_layer.errors import UnsupportedError
from moe_layer.formats import Format, Fp8Block, Int4, Int8


def in_units(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.2f} MB"


def expansion(layers: Collection[StoredLayer], dtype: torch.dtype | None) -> str | None:
    """The cause, the bytes and a format that would fit; None if no layer is expanded."""
    if not (expanded := [layer for layer in layers if layer.expanded]):
        return None
    dtype = dtype or expanded[0].dtype
    narrow = all(coding.bits <= 4 for layer in expanded for coding in layer.codings if coding)
    widths = [shape[2] for layer in layers for shape in layer.layout.shapes.values() if len(shape) == 3]
    choices = [Int4(group_size=size) for size in (128, 64, 32) if narrow] + [Int8(), Fp8Block()]
    format = next(format for format in choices if not any(width % format.depth_multiple for width in widths))

    def size(format: Format | None) -> str:
        return in_units(sum(experts_bytes(layer.layout, format, dtype) for layer in expanded))

    asked = f'"{format.name}"' if format == type(format)() else format
    causes = "; and because ".join(dict.fromkeys(layer.expanded for layer in expanded))
    return (
        f"the routed experts of {len(expanded)} of {len(layers)} layers cannot stay packed, because {causes}. Expanded "
        f"to {dtype} they take {size(None)}; rounded again with format={asked}, {size(format)}"
    )


def announce(
    layers: Collection[StoredLayer], dtype: torch.dtype | None, format: str | Format | None, where: object
) -> None:
    """Raises unless every layer can load in `format`, and warns once of those that are expanded."""
    for layer in layers:
        layer.format_for(format)
    if format is None and (message := expansion(layers, dtype)):
        if settings.strict():
            raise UnsupportedError(f"In {where}, {message}. MOE_LAYER_STRICT forbids expanding them.")
        warnings.warn(f"In {where}, {message}.", stacklevel=3)
