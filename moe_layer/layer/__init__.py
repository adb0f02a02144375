"""The layer and its parts as torch modules, and `quantize`."""

from moe_layer.layer.moe import MoELayer
from moe_layer.layer.packed import PackedBuffers, PackedExperts
from moe_layer.layer.parts import Experts, Router, SharedExpert, select_experts
from moe_layer.layer.quantization import quantize

__all__ = [
    "Experts",
    "MoELayer",
    "PackedBuffers",
    "PackedExperts",
    "Router",
    "SharedExpert",
    "quantize",
    "select_experts",
]
