"""Hugging Face checkpoints in; packed files in and out. Nothing here imports transformers.

Users reach `load_layer` and `save_layer` through `moe_layer`, and `read_config` as `MoEConfig.from_pretrained`. The
rest serves the command line and whole-model loading:

- `model_names()` lists the built-in shapes that `read_config` takes by name.
- `ModelConfig(values, where).moe` is the MoEConfig of a config.json that is already parsed.
- `pack(model, out)` writes one packed file for each MoE layer, and `packed_layers(out)` finds them again.
- `load_share` gives one rank its part of a layer.
- `Checkpoint(model)` tells which layers are MoE and which keys belong to them.

docs/checkpoints.md says how the modules share the work of reading.
"""

from moe_layer.checkpoint.family import ModelConfig
from moe_layer.checkpoint.layer_file import packed_layers
from moe_layer.checkpoint.load import load_layer, load_share, model_names, read_config
from moe_layer.checkpoint.pretrained import Checkpoint
from moe_layer.checkpoint.save import pack, save_layer

__all__ = [
    "Checkpoint",
    "ModelConfig",
    "load_layer",
    "load_share",
    "model_names",
    "pack",
    "packed_layers",
    "read_config",
    "save_layer",
]
