"""`moe-layer pack` and `moe-layer build`, which do ahead of time what loading and a first call would."""

from importlib.util import find_spec
from itertools import chain

import torch

from moe_layer import checkpoint, decoder, formats, jit, kernels
from moe_layer.checkpoint.pretrained import Checkpoint, StoredModel
from moe_layer.checkpoint.source import Source
from moe_layer.config import MoEConfig
from moe_layer.errors import CheckpointError, InputError, UnsupportedError
from moe_layer.formats import Format


def _open(source: Source) -> StoredModel:
    """What no recipe describes needs transformers, and only its routed experts are packed."""
    try:
        (checkpoint := Checkpoint(source)).moe_layers()
        return checkpoint
    except (CheckpointError, UnsupportedError):
        if find_spec("transformers") is None:
            raise
    from moe_layer.hf.loading.survey import open_checkpoint

    return open_checkpoint(source)


def pack(model: str, out: str, dtype: torch.dtype | None, format: str | Format | None) -> None:
    files = checkpoint.pack(model, out, dtype=dtype, format=format, opened_by=_open)
    print(f"Packed {len(files)} layers, {sum(file.stat().st_size for file in files) / 1e6:,.1f} MB, into {out}")


def specs_of(
    config: MoEConfig, dtype: torch.dtype, device: kernels.Device, format: Format | None, fp8_activations: bool = False
) -> list[jit.KernelSpec]:
    """The kernels of a model's MoE layers, and those that `fast_generate` adds."""
    if fp8_activations:
        formats.check_fp8_activations([format])
    layers = [kernels.specs_for(config, dtype, device, each) for each in formats.of_calls(format, fp8_activations)]
    return list(dict.fromkeys(chain(*layers, (each.spec for each in decoder.kernels(dtype, device)))))


def build(
    model: str, dtype: torch.dtype, format: str | Format | None, arch: list[str] | None, fp8_activations: bool = False
) -> None:
    config = checkpoint.read_config(model)
    format = formats.for_layer(config, format)
    if arch is None and torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            jit.build(specs_of(config, dtype, kernels.device_at(index), format, fp8_activations))
            for each in formats.of_calls(format, fp8_activations):
                kernels.warmup(config, dtype, torch.device("cuda", index), each)
            print(f"The kernels of {model} are ready for GPU {index}, {torch.cuda.get_device_name(index)}")
        return
    cards, names = kernels.CARDS, arch or [kernels.H100.arch]
    if unknown := [name for name in names if name not in cards]:
        raise InputError(f"--arch takes {', '.join(cards)}, not {unknown[0]}")
    for name in names:
        cubins = jit.build(specs_of(config, dtype, cards[name], format, fp8_activations))
        print(f"The {len(cubins)} kernels of {model} are ready for {name}")
