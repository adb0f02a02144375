"""Hands a checkpoint to `from_pretrained`, once we know that it would not be misread."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import transformers
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import is_peft_available

from moe_layer.checkpoint.family import check_sizes
from moe_layer.checkpoint.pretrained import ADAPTER_WEIGHTS
from moe_layer.checkpoint.reading import refuse_as_dense
from moe_layer.checkpoint.source import ADAPTER, HubSource, Source, is_index, locate, read_json
from moe_layer.checkpoint.tensors import read_index, weights_file
from moe_layer.errors import UnsupportedError

GENERATION_CONFIG = "generation_config.json"


def stock_config(source: Source) -> Any:
    """A model's config, read by a class of transformers' own. Code that comes with a model is never run."""
    check_sizes(values := read_json(source.config_file), source.config_file)
    if values.get("model_type") == "kimi_k2":  # DeepSeek-V3 under a name that transformers does not know
        return transformers.DeepseekV3Config.from_dict(values | {"model_type": "deepseek_v3"})
    return transformers.AutoConfig.from_pretrained(source.file or source.folder, trust_remote_code=False)


def quantization_of(config: Any) -> Any:
    return vars(config).get("quantization_config") or vars(config.get_text_config()).get("quantization_config")


def from_pretrained(model_class: Any, source: Source, options: dict[str, Any]) -> Any:
    """A Hub model is fetched here and given as a folder, so that all files come from one commit, or from the cache."""
    name, weights = str(source.file or source.folder), source
    if adapter := source.find(ADAPTER):
        if not is_peft_available():
            raise UnsupportedError(f"{source} holds an adapter. To have it applied, run `pip install peft`.")
        source.find(ADAPTER_WEIGHTS)
        if isinstance(source, HubSource) and (base := read_json(adapter).get("base_model_name_or_path")):
            name, weights = source.name, locate(base)  # on the Hub, transformers applies an adapter to its base
    source.find(GENERATION_CONFIG)
    entry = weights_file(weights, "pytorch_model.bin", "pytorch_model.bin.index.json")
    files = [weights.get(shard) for shard in sorted(set(read_index(entry).values()))] if is_index(entry) else [entry]
    quantization = quantization_of(options["config"])
    if not (quantization and AutoHfQuantizer.supports_quant_method(quantization)):  # it skips one that it does not know
        with torch.device("meta"):
            check = dense_check(model_class(copy.deepcopy(options["config"])))
        for file in files:
            for key, tensor in load_state_dict(str(file), map_location="meta").items():
                check(key, tensor.dtype, tensor.ndim, file)
    return model_class.from_pretrained(name, local_files_only=source.offline, **options)


def dense_check(skeleton: Any) -> Callable[[str, torch.dtype, int, object], None]:
    """What refuses a stored tensor, by key, dtype, rank and file, that transformers would cast to a weight.

    Keys are matched with the model's by their last part, since transformers renames the others.
    """
    floats, others = set[str](), set[str]()
    for name, tensor in chain(skeleton.named_parameters(), skeleton.named_buffers()):
        (floats if tensor.is_floating_point() else others).add(name.rpartition(".")[2])

    def check(key: str, dtype: torch.dtype, rank: int, file: object) -> None:
        leaf = key.rpartition(".")[2]
        is_weight = leaf in floats or (leaf not in others and rank > 1 and dtype not in (torch.int64, torch.bool))
        if is_weight and not (dtype.is_floating_point and dtype.itemsize > 1):
            refuse_as_dense(f"{key} in {file}", dtype)

    return check
