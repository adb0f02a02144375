"""A whole Qwen3-MoE checkpoint that takes little disk: its experts are the holes of sparse files, and read as zeros."""

import json
import math
from itertools import product
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from scripts.benchmark.random_models import Model

_ITEM_BYTES = {"BF16": 2, "I32": 4}


def _stored(rows: int, depth: int, format: str | None) -> dict[str, tuple[str, list[int]]]:
    """One matrix's tensors. INT4 is in compressed-tensors' layout, which loads without being quantised again."""
    if format is None:
        return {"weight": ("BF16", [rows, depth])}
    return {"weight_packed": ("I32", [rows, depth // 8]), "weight_scale": ("BF16", [rows, depth // 128])}


def _write_experts(file: Path, path: str, config: Any, format: str | None) -> list[str]:
    """Returns the keys."""
    widths = config.moe_intermediate_size, config.hidden_size
    matrices, header, end = {"gate_proj": widths, "up_proj": widths, "down_proj": widths[::-1]}, {}, 0
    for expert, (name, (rows, depth)) in product(range(config.num_experts), matrices.items()):
        for leaf, (dtype, shape) in _stored(rows, depth, format).items():
            start, end = end, end + _ITEM_BYTES[dtype] * math.prod(shape)
            header[f"{path}.{expert}.{name}.{leaf}"] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with file.open("wb") as out:
        out.truncate(out.write(len(text).to_bytes(8, "little") + text) + end)
    return list(header)


def write(folder: Path, model: Model, intermediate: int, format: str | None) -> int:
    """Writes `model` with experts of that width in place of its own. Returns the bytes of its other weights."""
    from moe_layer import formats
    from moe_layer.hf.saving.layouts import compressed_config

    config = type(model.config).from_dict(model.config.to_dict() | {"moe_intermediate_size": intermediate})
    paths = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    if format is not None:
        config.quantization_config = compressed_config({formats.resolve(format): paths}, merged=True)
    config.save_pretrained(folder)
    others = {key: tensor for key, tensor in model.state_dict().items() if ".experts." not in key}
    save_file(others, folder / "others.safetensors")
    shards = dict.fromkeys(others, "others.safetensors")
    for path in paths:
        file = folder / f"{path}.safetensors"
        shards |= dict.fromkeys(_write_experts(file, path, config, format), file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return sum(tensor.nbytes for tensor in others.values())
