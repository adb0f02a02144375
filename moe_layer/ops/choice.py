"""Chooses between our kernels and plain torch, for a call and for a report."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from moe_layer import jit, kernels, settings
from moe_layer.config import MoEConfig
from moe_layer.errors import KernelError, UnsupportedError
from moe_layer.formats import Format
from moe_layer.torch_internals import any_autocast

Result = TypeVar("Result")

_ROW_ALIGNMENT = 16  # bytes
_warned: set[str] = set()


def run(launch: Callable[..., Result], plain: Callable[..., Result], x: Tensor, *args: Any) -> Result:
    """Runs a stage on real tensors: by `launch` where the kernels cover the case, else by `plain`."""
    if any_autocast() and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return run(launch, plain, x, *args)
    if x.is_cuda:
        try:
            if x.dtype is torch.float64:
                raise kernels.NotCovered("the input is float64")
            kernels.device_at(x.get_device())  # before a launcher asks torch for what an old GPU lacks
            return launch(x, *args)
        except kernels.NotCovered as reason:
            allow_plain_path(str(reason))
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                f"no kernel covers this {plain.__name__} call, and the plain-torch path cannot be captured in a CUDA "
                "graph; MOE_LAYER_STRICT=1 shows the reason"
            )
    return plain(x, *args)


def run_backward(launch: Callable[..., Result], plain: Callable[..., Result], x: Tensor, *args: Any) -> Result:
    """As `run`, for a part of a backward. No kernel is promised there, and a build ahead of time holds none for it."""
    if x.is_cuda and x.dtype is not torch.float64:
        try:
            kernels.device_at(x.get_device())
            return launch(x, *args)
        except kernels.NotCovered:
            pass
        except KernelError:
            if settings.may_compile() and not settings.prebuilt_folder():
                raise
    return plain(x, *args)


@torch.compiler.assume_constant_result
def lacks_adapter_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    """A build ahead of time holds none, so they need a compiler, or a cache that an adapted call has filled."""
    if device.type != "cuda" or (settings.may_compile() and not settings.prebuilt_folder()):
        return False
    try:
        kernels.check_gemm(dtype)
        index = torch.cuda.current_device() if device.index is None else device.index
        jit.build([kernels.shrink_kernel(dtype, kernels.device_at(index)).spec])
    except (kernels.NotCovered, KernelError) as error:
        return isinstance(error, KernelError)
    return False


def warmup(config: MoEConfig, dtype: torch.dtype, device: torch.device, format: Format | None = None) -> None:
    try:
        kernels.warmup(config, dtype, device, format)
    except kernels.NotCovered as reason:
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


def path_of(
    device: torch.device, dtype: torch.dtype, widths: tuple[int, int, int], format: Format | None = None
) -> str:
    """The code that computes a layer, in words. `widths` are H, I and S."""
    if device.type != "cuda":
        return f"plain torch, since the weights are on {device.type}"
    try:
        kernels.device_at(torch.cuda.current_device() if device.index is None else device.index)
        kernels.check_gemm(dtype, *filter(None, widths))
    except kernels.NotCovered as reason:
        return f"plain torch: {reason}"
    if format is not None:
        multiple = _ROW_ALIGNMENT * format.values_per_byte
        if widths[0] % multiple or widths[1] % multiple:
            return f"plain torch: the {format.name} kernels need widths that are multiples of {multiple}"
    return f"CUDA kernels on {torch.cuda.get_device_name(device)}"
