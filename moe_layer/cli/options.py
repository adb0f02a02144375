"""Groups of `moe-layer`'s options. The CMake build shares the dtype and the weight format."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from moe_layer import formats
from moe_layer.errors import ConfigError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_FIELDS = ("group_size", "zero_points", "per_row")


def _number(kind: type, accepts: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if accepts(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


positive = _number(int, lambda value: value >= 1, "a whole number from 1 up")
_whole = _number(int, lambda value: 0 <= value < 2**63, "a whole number from 0 up")
_temperature = _number(float, lambda value: value == 0 or 1e-6 <= value <= 1e6, "0, or a number from 1e-6 to 1e6")
_share = _number(float, lambda value: 0 < value <= 1, "a number above 0 and at most 1")


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "The model's generation config gives the defaults.")
    group.add_argument("--temperature", type=_temperature, help="0 takes the likeliest token")
    group.add_argument("--top-k", type=_whole, help="sample among so many tokens; 0 for all")
    group.add_argument("--top-p", type=_share, help="sample among the likeliest tokens that add up to this")
    group.add_argument("--seed", type=_whole, help="makes sampling repeatable")


def add_expert_cache(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--expert-cache",
        metavar="BUDGET",
        help="keep the routed experts in host memory, and this much of them on the GPU: a size such as 12GiB, a "
        f"fraction, or auto (default: {default})",
    )


def add_format(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--format", choices=formats.FORMATS, help=f"of the routed experts (default: {default})")
    parser.add_argument("--group-size", type=int, help="32, 64 or 128 (default: 128 for int4, a row for int8)")
    parser.add_argument("--zero-points", action="store_true", default=None, help="for int4: a zero point a group")
    parser.add_argument("--per-row", action="store_true", default=None, help="for fp8_block: a scale for each row")


def add_fp8_activations(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fp8-activations", action="store_true", help="4-bit experts multiply long prompts in FP8")


def take_format(options: dict[str, Any]) -> str | formats.Format | None:
    """Removes those options from the parsed ones. A name that has no parameters stays a name."""
    name: str | None = options.pop("format")
    given = {field: value for field in _FIELDS if (value := options.pop(field)) is not None}
    if given and name is None:
        raise ConfigError(f"--{next(iter(given)).replace('_', '-')} needs --format")
    return formats.from_dict({"name": name, **given}) if given else name
