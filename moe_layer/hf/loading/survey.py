"""What `moe-layer info` and `moe-layer pack` learn of a model through transformers, without reading its weights."""

from typing import Any

import torch

from moe_layer.checkpoint.source import Source
from moe_layer.hf.loading.mapping import MappedCheckpoint
from moe_layer.hf.loading.model import loading_errors
from moe_layer.hf.loading.skeleton import experts_configs, skeleton_of, weighed
from moe_layer.hf.loading.stock import as_dense, class_of, stock_config


def skeleton_at(source: Source) -> Any:
    with loading_errors(str(source)):
        config = as_dense(stock_config(source))
        return skeleton_of(class_of(config), config)


def open_checkpoint(source: Source) -> MappedCheckpoint:
    return MappedCheckpoint(source, skeleton_at(source))


def bytes_outside_experts(skeleton: Any, dtype: torch.dtype) -> int:
    model = weighed(skeleton, dtype, {config.module: 0 for config in experts_configs(skeleton).values()})
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
