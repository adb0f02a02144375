"""`moe-layer pack` and `moe-layer build`, which do ahead of time what loading and a first call would."""

from importlib.util import find_spec

import torch

from moe_layer import checkpoint, formats, jit, kernels
from moe_layer.checkpoint.pretrained import Checkpoint, StoredModel, has_recipe
from moe_layer.checkpoint.source import Source
from moe_layer.errors import InputError
from moe_layer.formats import Format


def _open(source: Source) -> StoredModel:
    """A family without a recipe needs transformers, and only its routed experts are packed."""
    if has_recipe(source) or find_spec("transformers") is None:
        return Checkpoint(source)
    from moe_layer.hf.loading.survey import open_checkpoint

    return open_checkpoint(source)


def pack(model: str, out: str, dtype: torch.dtype | None, format: str | Format | None) -> None:
    files = checkpoint.pack(model, out, dtype=dtype, format=format, opened_by=_open)
    print(f"Packed {len(files)} layers, {sum(file.stat().st_size for file in files) / 1e6:,.1f} MB, into {out}")


def build(model: str, dtype: torch.dtype, format: str | Format | None, arch: list[str] | None) -> None:
    config = checkpoint.read_config(model)
    format = formats.for_layer(config, format)
    if arch is None and torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            kernels.warmup(config, dtype, torch.device("cuda", index), format)
            print(f"The kernels of {model} are ready for GPU {index}, {torch.cuda.get_device_name(index)}")
        return
    cards, names = kernels.CARDS, arch or [kernels.H100.arch]
    if unknown := [name for name in names if name not in cards]:
        raise InputError(f"--arch takes {', '.join(cards)}, not {unknown[0]}")
    for name in names:
        cubins = jit.build(kernels.specs_for(config, dtype, cards[name], format))
        print(f"The {len(cubins)} kernels of {model} are ready for {name}")
