"""Compiles as a torch for CUDA 12 would. The one argument is that version, whose NVRTC must be on the path."""

import sys

import torch

from moe_layer.formats import Int4
from moe_layer.jit import toolchain
from moe_layer.kernels import CARDS, H100
from tests.kernels.test_compile import assert_clean, kernels_at

torch.version.cuda = sys.argv[1]
assert toolchain.dotted(toolchain.nvrtc().version) == toolchain.dotted(toolchain.runtime().version) == sys.argv[1]


def first_gemm(device, format=None):
    return next(kernel for kernel in kernels_at((16384,), device, format) if "gemm" in kernel.spec.name)


assert_clean([*kernels_at((1, 8), H100), first_gemm(H100), first_gemm(CARDS["sm_86"], Int4())])
