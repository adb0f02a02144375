"""`load_model`: a whole transformers model, swapped, with its MoE layers from the checkpoint or from packed files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from moe_layer import formats
from moe_layer.errors import CheckpointError, InputError, MoEError
from moe_layer.formats import Format
from moe_layer.hf.loading.assembly import assemble
from moe_layer.hf.swapping import swap

PathLike = str | os.PathLike[str]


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

    def build(model_class: Any, name: str, options: dict[str, Any]) -> Any:
        parts = options["config"], options["config"].get_text_config()
        if experts is None and format is None and not any(getattr(p, "quantization_config", None) for p in parts):
            return model_class.from_pretrained(name, **options)
        return assemble(model_class, name, options, experts, format)

    model = _load(name_or_path, device, dtype, build)
    swap(model)
    return model


def load_stock(name_or_path: PathLike, device: torch.device | str | None, dtype: torch.dtype | None) -> Any:
    """The model as transformers loads and runs it."""
    return _load(name_or_path, device, dtype, lambda kind, name, options: kind.from_pretrained(name, **options))


def _load(
    name_or_path: PathLike, device: torch.device | str | None, dtype: torch.dtype | None, build: Callable[..., Any]
) -> Any:
    """The model in the class that it was saved from. `build` takes that class, the name and transformers' options."""
    target = checked_device(device)
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise InputError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(f"expected a model's folder or Hub name, not {type(name_or_path).__name__}")
    name = os.path.expanduser(name_or_path)
    with loading_errors(name):
        config = stock_config(name)
        saved_as = getattr(transformers, (config.architectures or [""])[0], None)
        model_class = saved_as or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        options = {"config": config, "device_map": target, "dtype": dtype or "auto", "output_loading_info": True}
        model, info = build(model_class, name, options)
    if missing := sorted(info["missing_keys"]):  # transformers would leave them random
        raise CheckpointError(f"{name} lacks {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else ""))
    return model


def stock_config(source: PathLike) -> Any:
    """A model's config, read by a class of transformers' own. Code that comes with a model is never run."""
    values, _ = transformers.PreTrainedConfig.get_config_dict(source)
    if values.get("model_type") == "kimi_k2":  # DeepSeek-V3 under a name that transformers does not know
        return transformers.DeepseekV3Config.from_dict(values | {"model_type": "deepseek_v3"})
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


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
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False)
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
