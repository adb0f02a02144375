"""The `layer` mode: whole layers, ours and the peers', on the same cases."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch

from scripts.benchmark import harness
from scripts.benchmark.harness import A8, Forward, Layer
from scripts.benchmark.runner import Case

OURS = "ours"
OURS_A8 = [f"ours-{name}{A8}" for name in ("int4", "mxfp4", "nvfp4")]
OUR_FORMATS = {
    OURS: None,
    "ours-fp8": "fp8_block",
    **{f"ours-{name}": name for name in ("int8", "int4", "mxfp4", "nvfp4")},
    **{name: name.removeprefix("ours-").removesuffix(A8) for name in OURS_A8},
}


class Implementation(NamedTuple):
    builder: str  # module:function within this package, imported only when it is run
    weight_format: str = "bf16"
    checked: bool = True  # whether its output is the layer's
    rival: bool = False  # whether it may be a case's best peer in its format
    against: Sequence[str] = (OURS,)  # the implementations whose times divide this one's

    def build(self, layer: Layer, tokens: int) -> Forward:
        module, function = self.builder.split(":")
        return getattr(import_module(f"{__package__}.{module}"), function)(layer, tokens)


IMPLEMENTATIONS = {
    OURS: Implementation("ours:default"),
    "ours-invariant": Implementation("ours:invariant"),
    "ours-fp8": Implementation("ours:fp8_block", "fp8"),
    "ours-int4": Implementation("ours:int4", "int4"),
    "ours-mxfp4": Implementation("ours:mxfp4", "mxfp4", against=["ours-int4"]),
    "ours-nvfp4": Implementation("ours:nvfp4", "nvfp4", against=["ours-mxfp4"]),
    "ours-int8": Implementation("ours:int8", "int8"),
    "ours-int4-a8": Implementation("ours:int4_a8", "int4-a8", against=["ours-int4"]),
    "ours-mxfp4-a8": Implementation("ours:mxfp4_a8", "mxfp4-a8", against=["ours-mxfp4"]),
    "ours-nvfp4-a8": Implementation("ours:nvfp4_a8", "nvfp4-a8", against=["ours-nvfp4"]),
    "transformers": Implementation("peers.stock:qwen3_block", rival=True),
    "vllm": Implementation("peers.vllm:triton_bf16", rival=True),
    "sonic": Implementation("peers.sonic:autotuned", rival=True),
    "flashinfer": Implementation("peers.flashinfer:tuned", rival=True),
    "cublas-gemms": Implementation("peers.gemms:cublas", checked=False),
    "vllm-fp8": Implementation("peers.vllm:triton_fp8", "fp8", rival=True, against=["ours-fp8"]),
    "deepgemm-fp8-gemms": Implementation("peers.gemms:deepgemm_fp8", "fp8", checked=False, against=["ours-fp8"]),
    "marlin-int4": Implementation("peers.vllm:marlin_int4", "int4", checked=False, rival=True, against=["ours-int4"]),
    "humming-fp8": Implementation("peers.humming:fp8", "fp8", rival=True, against=["ours-fp8"]),
    "humming-int4": Implementation("peers.humming:int4", "int4", rival=True, against=["ours-int4"]),
    "humming-mxfp4": Implementation("peers.humming:mxfp4", "mxfp4", rival=True, against=["ours-mxfp4"]),
    "humming-nvfp4": Implementation("peers.humming:nvfp4", "nvfp4", rival=True, against=["ours-nvfp4"]),
    "humming-int4-a8": Implementation("peers.humming:int4_a8", "int4-a8", rival=True, against=OURS_A8),
    "humming-mxfp4-a8": Implementation("peers.humming:mxfp4_a8", "mxfp4-a8", rival=True, against=OURS_A8),
}


def _activation_error(name: str, layer: Layer, inputs: list[torch.Tensor]) -> float:
    """Against the same weights with 16-bit activations, since the error of 4-bit weights would hide a fault."""
    got, want = (
        torch.cat(list(map(IMPLEMENTATIONS[side].build(layer, len(inputs[0])), inputs))).float()
        for side in (name, name.removesuffix(A8))
    )
    return harness.within(harness.relative_error(got, want), harness.ERROR_LIMIT["fp8"])


def _measure_once(name: str, shape: str, tokens: int) -> dict[str, float]:
    implementation, layer = IMPLEMENTATIONS[name], harness.load(harness.SHAPES[shape])
    forward, inputs = implementation.build(layer, tokens), layer.inputs(tokens)
    row = harness.measure(forward, layer, inputs, implementation.weight_format, implementation.checked)
    if name in OURS_A8:
        row["activation_error"] = _activation_error(name, layer, inputs)
    return row


def _measure(name: str, shape: str, tokens: int) -> dict[str, float]:
    """Other sides' copies of the weights may fill the card. The case then starts again, on a layer without them."""
    with suppress(torch.OutOfMemoryError):
        return _measure_once(name, shape, tokens)
    harness.unload()
    return _measure_once(name, shape, tokens)


def cases(names: Sequence[str], shapes: Sequence[str], tokens: Sequence[int]) -> list[Case]:
    """The sides of a comparison run back to back, so that they find the card in the same state."""
    return [
        Case("layer", name, shape, count, partial(_measure, name, shape, count))
        for shape in shapes
        for count in tokens
        for name in names
    ]
