"""The CUDA side of every operator: a planner that needs no GPU, and a launcher for each stage.

Callers have checked shapes, dtypes and devices. A function raises `NotCovered`, before it launches anything, for a case
that no kernel covers. Importing this loads no CUDA library.
"""

from moe_layer.kernels.combining import combine
from moe_layer.kernels.device import CARDS, H100, Device, NotCovered, check_gemm, device_at
from moe_layer.kernels.dispatching import dispatch
from moe_layer.kernels.layer import experts, layer_kernels, moe, warmup
from moe_layer.kernels.layer_plan import specs_for
from moe_layer.kernels.low_ranks import shrink_kernel
from moe_layer.kernels.remembered import key_of, repeat
from moe_layer.kernels.routing import route, router
from moe_layer.kernels.tiled import ffn, grouped_gemm, project, shared

__all__ = [
    "CARDS", "H100", "Device", "NotCovered", "check_gemm", "combine", "device_at", "dispatch", "experts", "ffn",
    "grouped_gemm", "key_of", "layer_kernels", "moe", "project", "repeat", "route", "router", "shared",
    "shrink_kernel", "specs_for", "warmup",
]  # fmt: skip
