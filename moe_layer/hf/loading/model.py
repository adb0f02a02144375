"""`load_model`: a whole transformers model, swapped, with its MoE layers from the checkpoint or from packed files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from moe_layer import formats
from moe_layer.checkpoint.source import PathLike, Source, locate
from moe_layer.errors import CheckpointError, InputError, MoEError
from moe_layer.formats import Format
from moe_layer.hf.loading.assembly import assemble
from moe_layer.hf.loading.stock import from_pretrained, quantization_of, stock_config
from moe_layer.hf.swapping import swap


def load_model(
    name_or_path: PathLike,
    *,
    experts: PathLike | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    format: str | Format | None = None,
) -> Any:
    """Loads a transformers model from a folder or the Hub, and swaps it.

    `experts` is a folder that `moe-layer pack` wrote. The MoE layers, routers and shared experts included, then come
    from it alone. `dtype` defaults to the checkpoint's. Quantised routed experts stay packed, and with a `format`, as
    for `quantize`, each is quantised as it is read. Any other quantised weight is expanded to `dtype`.
    """
    if format is not None:
        formats.resolve(format)  # a wrong name fails before anything is fetched

    def build(model_class: Any, source: Source, options: dict[str, Any]) -> Any:
        if experts is None and format is None and not quantization_of(options["config"]):
            return from_pretrained(model_class, source, options)
        return assemble(model_class, source, options, experts, format)

    model = _load(name_or_path, device, dtype, build)
    swap(model)
    return model


def load_stock(name_or_path: PathLike, device: torch.device | str | None, dtype: torch.dtype | None) -> Any:
    """The model as transformers loads and runs it."""
    return _load(name_or_path, device, dtype, from_pretrained)


def _load(
    name_or_path: PathLike, device: torch.device | str | None, dtype: torch.dtype | None, build: Callable[..., Any]
) -> Any:
    """The model in the class that it was saved from. `build` takes that class, the source and the options."""
    target = checked_device(device)
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise InputError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(f"expected a model's folder or Hub name, not {type(name_or_path).__name__}")
    name = os.path.expanduser(name_or_path)
    with loading_errors(name):
        config = stock_config(source := locate(name))
        saved_as = getattr(transformers, (config.architectures or [""])[0], None)
        model_class = saved_as or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        options = {"config": config, "device_map": target, "dtype": dtype or "auto", "output_loading_info": True}
        model, info = build(model_class, source, options)
    if missing := sorted(info["missing_keys"]):  # transformers would leave them random
        raise CheckpointError(f"{name} lacks {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else ""))
    for key, weight in model.named_parameters():
        narrowed = weight.dtype == torch.float16 or weight.dtype == torch.bfloat16 != config.dtype
        if narrowed and weight.numel() and not weight.is_meta and torch.stack(weight.detach().aminmax()).isinf().any():
            raise InputError(f"{key} of {name} holds a value that is out of the range of {weight.dtype}")
    model.config.name_or_path = model.name_or_path = name
    return model


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    """Turns what transformers raises for a model that it cannot find or read into one line of ours."""
    try:
        yield
    except (MoEError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # its errors and the Hub client's have no common base
        raise CheckpointError(f"cannot load {name}: {' '.join(str(error).split())}") from error


def load_tokenizer(name_or_path: str) -> Any:
    """The model's tokenizer, or None when it was saved without one."""
    source = locate(name_or_path)
    name = source.folder if source.offline else name_or_path
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # Without files, transformers may build one that knows only its special tokens.
    return tokenizer if len(tokenizer) > 2 * len(tokenizer.all_special_tokens) + 8 else None


def checked_device(device: torch.device | str | None) -> torch.device:
    try:
        target = torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device; give one such as 'cpu', 'cuda' or 'cuda:1'") from error
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {target}: torch finds {torch.cuda.device_count()} GPUs")
    return target
