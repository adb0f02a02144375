"""One matrix product, by the quickest way that torch has for it."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.torch_internals import cpu_multiplies

_WIDEN_FROM_ROWS = 3  # with fewer, converting the weights costs more than it saves


@functools.cache
def _cpu_emulates(dtype: torch.dtype) -> bool:
    """Whether torch lacks a tuned product in this dtype on this CPU, and so is many times slower than in fp32."""
    return dtype.itemsize == 2 and not cpu_multiplies(dtype)


def widens(rows: int, weight: Tensor) -> bool:
    """Whether a product of so many rows is quicker in fp32."""
    return _cpu_emulates(weight.dtype) and weight.is_cpu and (rows >= _WIDEN_FROM_ROWS or weight.stride(-1) != 1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, summed in fp32 and rounded once."""
    if widens(x.shape[0], weight):
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    return F.linear(x, weight, bias)
