"""Knows the source of a packed layer by a few rows of each matrix.

Packed files hold the result, so the sampling must never change. It takes values, not bytes, and the same ones whether
experts and their halves are stored fused or apart.
"""

import math
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_layer.checkpoint.layout import EXPERT, is_routed, parameter_shapes
from moe_layer.checkpoint.pretrained import Checkpoint
from moe_layer.checkpoint.tensors import StoredTensor

Fingerprint = dict[str, list[int | None]]  # for each parameter: of each expert, or of the whole
_SPOTS = 4


def fingerprint(checkpoint: Checkpoint, index: int) -> Fingerprint:
    """None stands for weights that were taken out of the checkpoint: they are not at hand, or are all NaN."""
    layout, tensors, scheme = checkpoint.layout(index), checkpoint.tensors, checkpoint.scheme
    count, gated = checkpoint.config.num_experts, checkpoint.config.resolved_activation.gated

    def digest(name: str, shape: torch.Size, expert: int) -> int | None:
        samples: list[Tensor] = []
        halves = 2 // len(layout.keys[name]) if gated and "gate_up" in name else 1
        row = shape.numel() if name.startswith("router.") else layout.stored_shape(name, shape)[-1]
        for template in layout.keys[name]:
            key, fused = template.format(expert=expert), is_routed(name) and EXPERT not in template
            keys = scheme.keys(key, tensors.keys) if scheme else []
            keys = keys if keys and all(part in tensors.keys for part in keys) else [key]
            if not all(map(tensors.at_hand, keys)):
                return None
            first, matrices = (expert * halves, count * halves) if fused else (0, halves)
            samples += (_sample(tensors[part], first + half, matrices, row) for half in range(halves) for part in keys)
        values = torch.cat(samples)
        return None if values.isnan().all() else zlib.crc32(values.numpy().data)

    return {
        name: [digest(name, shape, expert) for expert in range(count if is_routed(name) else 1)]
        for name, shape in parameter_shapes(checkpoint.config).items()
    }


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
