"""Knows the source of a packed layer by a few rows of each matrix.

Packed files hold the result, so the sampling must never change. It takes values, not bytes, and the same ones whether
experts and their halves are stored fused or apart.
"""

import math
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_layer.checkpoint.layout import is_routed
from moe_layer.checkpoint.parts import parts_of
from moe_layer.checkpoint.pretrained import StoredModel
from moe_layer.checkpoint.tensors import StoredTensor

Fingerprint = dict[str, list[int | None]]  # for each parameter: of each expert, or of the whole
_SPOTS = 4
_SAMPLED = ("data", "scales", "zeros", "global", "inputs")


def fingerprint(checkpoint: StoredModel, index: int) -> Fingerprint:
    """None stands for weights that were taken out of the checkpoint: they are not at hand, or are all NaN."""
    layout, tensors = checkpoint.layout(index), checkpoint.tensors
    checkpoint.cut_fused_scales(layout)
    count = layout.config.num_experts

    def digest(name: str, expert: int) -> int | None:
        samples: list[Tensor] = []
        halves, shape = layout.halves(name) // len(layout.keys[name]), layout.piece_shape(name)
        row = math.prod(shape) if name.startswith("router.") else shape[-2 if name in layout.transposed else -1]
        for key, place in layout.pieces(name, expert if is_routed(name) else None):
            parts = parts_of(key, tensors.keys) if checkpoint.method else {}
            keys = [parts[role] for role in _SAMPLED if role in parts] if "data" in parts else [key]
            if not all(map(tensors.at_hand, keys)):
                return None
            first, matrices = (0, halves) if place is None else (place * halves, count * halves)
            samples += (_sample(tensors[part], first + half, matrices, row) for half in range(halves) for part in keys)
        values = torch.cat(samples)
        return None if values.isnan().all() else zlib.crc32(values.numpy().data)

    return {name: [digest(name, e) for e in range(count if is_routed(name) else 1)] for name in layout.shapes}


def differences(recorded: Fingerprint, found: Fingerprint) -> Iterator[str]:
    for name, digests in found.items():
        for expert, (old, new) in enumerate(zip(recorded[name], digests, strict=True)):
            if new is not None and new != old:
                yield f"{name} of expert {expert}" if is_routed(name) else name


def _sample(tensor: StoredTensor, matrix: int, matrices: int, row: int) -> Tensor:
    """Runs of `row` values, spread from the start to the end of one of the tensor's matrices."""
    total = math.prod(tensor.shape)
    size = -(-total // matrices)
    run = min(row, size)
    starts = {matrix * total // matrices + (size - run) * spot // (_SPOTS - 1) for spot in range(_SPOTS)}
    return tensor.runs(sorted(starts), run).double()
