"""Runs a stage on real tensors: on our kernels where they cover the case, else in plain torch."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_layer import settings
from moe_layer.config import MoEConfig
from moe_layer.errors import UnsupportedError
from moe_layer.formats import Format

_warned: set[str] = set()


@functools.cache
def kernels() -> ModuleType:
    """`moe_layer.kernels`, imported by the first CUDA call so that other users never load the CUDA bindings."""
    import moe_layer.kernels

    return moe_layer.kernels


def run(name: str, plain: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """Call the launcher `name`, or `plain`, which takes the same arguments."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return run(name, plain, x, *args)
    if x.is_cuda:
        if x.dtype is torch.float64:
            allow_plain_path("the input is float64")
        else:
            try:
                return getattr(kernels(), name)(x, *args)
            except kernels().NotCovered as reason:
                allow_plain_path(str(reason))
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                f"no kernel covers this {name} call, and the plain-torch path cannot be captured in a CUDA graph; "
                "MOE_LAYER_STRICT=1 shows the reason"
            )
    return plain(x, *args)


def warmup(config: MoEConfig, dtype: torch.dtype, device: torch.device, format: Format | None = None) -> None:
    try:
        kernels().warmup(config, dtype, device, format)
    except kernels().NotCovered as reason:
        allow_plain_path(str(reason))


def allow_plain_path(reason: str) -> None:
    """Warn, once for each reason, that a CUDA call leaves our kernels; under MOE_LAYER_STRICT=1, raise."""
    if settings.strict():
        raise UnsupportedError(
            f"no kernel covers this call: {reason}. MOE_LAYER_STRICT forbids the plain-torch path; unset it to run"
        )
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"moe_layer is using its slow plain-torch path: {reason}", RuntimeWarning, stacklevel=2)
