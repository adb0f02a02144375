"""Where each release's samples lie, and what writing and checking them have in common."""

import hashlib
import json
from importlib import metadata
from pathlib import Path

import torch

HERE = Path(__file__).parent
RELEASES = sorted(file.parent for file in HERE.glob("*/samples.json"))
PROJECTIONS = ("gate_up_proj", "down_proj")


def read(release, file="samples.json"):
    return json.loads((release / file).read_text())


def same_transformers(release):
    """Whether the installed one is of the minor version that pickled the release's models. No other need read them."""
    try:
        return metadata.version("transformers").split(".")[:2] == read(release)["transformers"].split(".")[:2]
    except metadata.PackageNotFoundError:
        return False


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def digests(layer):
    """Of each weight's values in the dense layout, so that the order of packed data in memory is free to change."""
    weights = dict(layer.named_parameters())
    if layer.config.router.selection_bias:
        weights["router.selection_bias"] = layer.router.selection_bias
    if layer.experts.format is not None:
        weights |= {f"experts.{name}": layer.experts.dequantize(name) for name in PROJECTIONS}
    # Adding 0 turns -0 into 0.
    values = {name: weight.detach().to("cpu", torch.float32).contiguous() + 0 for name, weight in weights.items()}
    return {name: hashlib.sha256(value.numpy().tobytes()).hexdigest()[:16] for name, value in values.items()}
