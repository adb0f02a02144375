"""Builds a layer on every rank, or fails on every rank. One that failed alone would leave the others waiting."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from moe_layer.errors import ConfigError, MoEError
from moe_layer.layer import MoELayer


def build_together(
    build: Callable[[], MoELayer], mode: str, group: dist.ProcessGroup | None, device: torch.device | str | None
) -> MoELayer:
    """This rank's layer, once every rank has built the same one. It is a collective."""
    reports: list[Any] = [None] * dist.get_world_size(group)
    with ExitStack() as stack:
        try:
            if device is not None and torch.device(device).type == "cuda":
                stack.enter_context(torch.cuda.device(device))  # NCCL sends objects through the current device
            layer = build()
            description = {"mode": mode} | _describe(layer)
        except Exception as error:
            dist.all_gather_object(reports, f"{type(error).__name__}: {error}", group)
            raise
        dist.all_gather_object(reports, description, group)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise MoEError(f"rank {rank} could not build its part of the layer. {report}")
    for rank, report in enumerate(reports):
        for name in reports[0] | report:
            first, other = (each.get(name, "absent") for each in (reports[0], report))
            if first != other:
                raise ConfigError(
                    f"{name} is {first} on rank 0, but {other} on rank {rank}; every rank must shard the same layer"
                )
    return layer


def _describe(layer: MoELayer) -> dict[str, object]:
    """All that the ranks must agree on, by name, the most telling first."""
    config = layer.config.to_dict() | {"activation": layer.config.resolved_activation.to_dict()}
    facts = _flatten("config", config)
    facts["batch_invariant"] = layer.batch_invariant
    facts["fp8_activations"] = layer.fp8_activations
    facts["the weight format"] = str(layer.experts.format or "dense")
    facts["the dtype"] = str(layer.experts.dtype)
    for name, tensor in layer.state_dict().items():
        shape = ["its experts", *tensor.shape[1:]] if name.startswith("experts.") else tensor.shape
        facts[name] = f"{tensor.dtype} [{', '.join(map(str, shape))}]"
    # The router is small and differs from layer to layer, so it shows up a wrong layer index, file or seed.
    for name, tensor in layer.router.state_dict().items():
        if not tensor.is_meta:
            data = tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes()
            facts[f"the checksum of router.{name}"] = hashlib.sha256(data).hexdigest()[:12]
    return facts


def _flatten(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        return {name: value}
    return {path: leaf for key, inner in value.items() for path, leaf in _flatten(f"{name}.{key}", inner).items()}
