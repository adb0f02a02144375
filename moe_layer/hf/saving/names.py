"""The names that a checkpoint gives to each expert's matrices."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import torch

from moe_layer.hf.recognising import plans
from moe_layer.hf.transformers_internals import as_published

Matrix = tuple[str, int, str]  # the path of an experts module, an expert, and "gate", "up" or "down"


def parts(halves: int) -> tuple[tuple[str, ...], ...]:
    """The matrices in each of the two projections."""
    return ("gate", "up")[-halves:], ("down",)


def own_names(model: Any, modules: Mapping[str, Any]) -> dict[Matrix, str]:
    """Those that transformers merges into these experts modules. It has none for a family that is published fused.

    It is given one number in place of each matrix, and asked to save those.
    """
    matrices: list[Matrix] = []
    numbers = {}
    for path, module in modules.items():
        plan = plans.layout(module)
        for name, held in zip((plan.gate_up, "down_proj"), parts(plan.halves), strict=True):
            first = len(matrices)
            matrices += product([path], range(len(module.down_proj)), held)
            numbers[f"{path}.{name}"] = torch.arange(first, len(matrices), device="cpu").view(-1, len(held), 1)
    saved = as_published(model, numbers, split=True)
    return {matrices[int(number)]: key.removesuffix(".weight") for key, number in saved.items() if number.ndim < 3}
