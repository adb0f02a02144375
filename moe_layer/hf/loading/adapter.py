"""Reads a PEFT LoRA and attaches it to a loaded model. Every tensor of it is applied, or named in an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import is_peft_available

from moe_layer.checkpoint.pretrained import ADAPTER_WEIGHTS
from moe_layer.checkpoint.source import ADAPTER, HubSource, PathLike, Source, locate, read_json
from moe_layer.errors import CheckpointError, MoEError, UnsupportedError
from moe_layer.hf.loading.per_expert import Restacked, names_each_expert
from moe_layer.hf.loading.stock import check_complete, check_placed

_PICKLED_WEIGHTS = "adapter_model.bin"


class _HubAdapter(HubSource):
    anchor = ADAPTER


class Adapter(NamedTuple):
    source: Source
    config: Any
    tensors: dict[str, Tensor]

    @property
    def most_bytes(self) -> int:
        """In a 16-bit model. Stacking a gate's and an up's ranks fills as much again with zeros."""
        return 2 * sum(map(Tensor.numel, self.tensors.values())) * (1 + names_each_expert(self.tensors))


def read_adapter(name_or_path: PathLike, **hub: Any) -> Adapter:
    """`hub` are the Hub client's options."""
    if not is_peft_available():
        raise UnsupportedError("`adapter` needs peft; run `pip install peft`")
    import peft

    source = locate(name_or_path, hub=_HubAdapter, **hub)
    if source.file:
        raise CheckpointError(f"{source} is a file. Give the adapter's folder.")
    with _adapter_errors(source):
        if (kind := read_json(source.get(ADAPTER)).get("peft_type")) != "LORA":
            raise UnsupportedError(f"`adapter` takes a LoRA, and {source} is {kind}; use PeftModel.from_pretrained")
        config = peft.LoraConfig.from_pretrained(str(source.folder))
        config.inference_mode, config.base_model_name_or_path = True, None
        file = source.find(ADAPTER_WEIGHTS) or source.find(_PICKLED_WEIGHTS) or source.get(ADAPTER_WEIGHTS)
        return Adapter(source, config, load_state_dict(str(file), weights_only=True))


def attach(model: Any, adapter: Adapter) -> Any:
    """The `PeftModel` around the model. Its factors are frozen, and in the model's dtype."""
    import peft

    source, config, tensors = adapter
    if any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
        raise UnsupportedError("`adapter` cannot be combined with a `device_map` that offloads to the CPU or the disk")
    with _adapter_errors(source):
        restacked = Restacked(model, config, tensors) if names_each_expert(tensors) else None
        with torch.random.fork_rng(devices=[]):  # PEFT draws the factors that are then overwritten
            adapted = peft.get_peft_model(
                model, restacked.config if restacked else config, autocast_adapter_dtype=False
            )
        result = peft.set_peft_model_state_dict(adapted, restacked.tensors_for(adapted) if restacked else tensors)
    check_placed(source, result.unexpected_keys)
    missing = [key.replace(".default", "") for key in result.missing_keys if ".lora_" in key]
    check_complete(source, {"missing_keys": missing})
    return adapted.eval()


@contextmanager
def _adapter_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except (MoEError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # PEFT's have no common base
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:1000]
        raise CheckpointError(f"cannot apply the adapter {source}: {reason}") from error
