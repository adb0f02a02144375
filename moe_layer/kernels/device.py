"""What the planner knows of a GPU, and which cases have no kernel."""

from functools import cache
from typing import NamedTuple

import torch

from moe_layer import settings
from moe_layer.errors import UnsupportedError


class NotCovered(UnsupportedError):
    """No kernel covers this case. It is raised before anything is launched, and its text is the reason."""


class Device(NamedTuple):
    arch: str
    sms: int
    shared_bytes: int  # the most that one block may have
    option: int | None = None  # for listing kernels: the planner takes this one of each choice, whatever it costs

    @property
    def hopper(self) -> bool:
        """Whether the GEMMs use TMA and WGMMA, rather than cp.async and mma.sync."""
        return self.arch == "sm_90a"


H100 = Device("sm_90a", 132, 232448)

# One card of each architecture, for compiling where there is no GPU.
CARDS = {
    "sm_80": Device("sm_80", 108, 166912),
    "sm_86": Device("sm_86", 82, 101376),
    "sm_87": Device("sm_87", 16, 166912),
    "sm_89": Device("sm_89", 142, 101376),
    "sm_90a": H100,
    "sm_100": Device("sm_100", 148, 232448),
    "sm_103": Device("sm_103", 148, 232448),
    "sm_110": Device("sm_110", 20, 232448),
    "sm_120": Device("sm_120", 170, 101376),
    "sm_121": Device("sm_121", 48, 101376),
}


@cache
def device_at(index: int) -> Device:
    """MOE_LAYER_PORTABLE is read once, at a process's first call on each GPU."""
    card = torch.cuda.get_device_properties(index)
    if card.major < 8 or torch.version.hip:
        raise NotCovered(f"the kernels need an NVIDIA GPU of compute capability 8.0 or later, and {card.name} is not")
    arch = f"sm_{card.major}{card.minor}"
    if arch == "sm_90" and not settings.portable():
        arch = "sm_90a"
    return Device(arch, card.multi_processor_count, card.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def check_gemm(dtype: torch.dtype, *widths: int) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise NotCovered(f"the GEMM kernels take bfloat16 and float16, not {dtype}")
    for width in widths:
        if width % 8 or not width:
            raise NotCovered(f"the GEMM kernels need widths that are multiples of 8, and {width} is not")
