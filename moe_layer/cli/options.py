"""The options that `moe-layer` and the CMake build share: a dtype and a weight format."""

import argparse
from typing import Any

import torch

from moe_layer import formats
from moe_layer.errors import ConfigError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_FIELDS = ("group_size", "zero_points", "per_row")


def add_format(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--format", choices=formats.FORMATS, help=f"of the routed experts (default: {default})")
    parser.add_argument("--group-size", type=int, help="32, 64 or 128 (default: 128 for int4, a row for int8)")
    parser.add_argument("--zero-points", action="store_true", default=None, help="for int4: a zero point a group")
    parser.add_argument("--per-row", action="store_true", default=None, help="for fp8_block: a scale for each row")


def take_format(options: dict[str, Any]) -> str | formats.Format | None:
    """Removes those options from the parsed ones. A name that has no parameters stays a name."""
    name: str | None = options.pop("format")
    given = {field: value for field in _FIELDS if (value := options.pop(field)) is not None}
    if given and name is None:
        raise ConfigError(f"--{next(iter(given)).replace('_', '-')} needs --format")
    return formats.from_dict({"name": name, **given}) if given else name
