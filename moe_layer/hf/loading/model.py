"""`load_model`: a whole transformers model, swapped, with its MoE layers from the checkpoint or from packed files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import transformers

from moe_layer import formats
from moe_layer.checkpoint.budget import ExpertCache, parse
from moe_layer.checkpoint.caching import suggesting_cache
from moe_layer.checkpoint.family import DTYPES
from moe_layer.checkpoint.methods import method_of
from moe_layer.checkpoint.source import ADAPTER, PathLike, Source, locate, refuse_gguf
from moe_layer.errors import CheckpointError, InputError, MoEError, UnsupportedError
from moe_layer.formats import Format
from moe_layer.hf.loading.adapter import attach, read_adapter
from moe_layer.hf.loading.assembly import assemble
from moe_layer.hf.loading.stock import class_of, from_pretrained, stock_config
from moe_layer.hf.swapping import check_flags, swap

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_NOT_OVERRIDES = ("quantization_config", "distributed_config", "fusion_config")  # though a config may have them too


def load_model(
    name_or_path: PathLike,
    *,
    experts: PathLike | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    format: str | Format | None = None,
    batch_invariant: bool = False,
    fast_generate: bool = False,
    expert_cache: ExpertCache = None,
    fp8_activations: bool = False,
    adapter: PathLike | None = None,
    **options: Any,
) -> Any:
    """Loads a transformers model from a folder or the Hub, and swaps it.

    Quantised routed experts stay packed, and with a `format`, as for `quantize`, each is quantised as it is read. Any
    other quantised weight is expanded to `dtype`, which defaults to the checkpoint's. `experts` is a folder that
    `moe-layer pack` wrote, whose layers replace the checkpoint's. `batch_invariant`, `fast_generate` and
    `fp8_activations` are as for `swap`. `options` are `from_pretrained`'s, such as `device_map`, `max_memory`,
    `revision` and `attn_implementation`.

    With `expert_cache`, the routed experts stay in host memory, and the GPUs hold that much of them: bytes, a size such
    as "12GiB", a fraction of them, or "auto" for what is free less a reserve for the context.

    With `adapter`, the folder or Hub name of a PEFT LoRA, the result is a `PeftModel` around the model.
    """
    asked = None if format is None else formats.resolve(format)  # a wrong name fails before anything is fetched
    check_flags(batch_invariant=batch_invariant, fast_generate=fast_generate, fp8_activations=fp8_activations)
    if fp8_activations and asked is not None:
        formats.check_fp8_activations([asked])
    budget = parse(expert_cache)
    hub = {key: options[key] for key in _HUB_OPTIONS if key != "revision" and options.get(key) is not None}
    lora = None if adapter is None else read_adapter(adapter, **hub)
    if lora and budget:
        budget = replace(budget, spare=budget.spare + lora.most_bytes)

    def build(model_class: Any, source: Source, options: dict[str, Any]) -> Any:
        if lora and source.find(ADAPTER):
            raise UnsupportedError(f"{source} holds an adapter of its own, which cannot be combined with `adapter`")
        dense = experts is None and format is None and method_of(source) is None
        if dense and fp8_activations:
            formats.check_fp8_activations([None])  # before any weight is read
        if dense and budget is None:
            return from_pretrained(model_class, source, options)
        return assemble(model_class, source, options, experts, format, budget)

    with_info = options.pop("output_loading_info", False)
    with suggesting_cache(name_or_path) if budget is None else nullcontext():
        model, info = _load(name_or_path, device, dtype, build, options)
    flags: dict[str, Any] = {"fast_generate": fast_generate, "fp8_activations": fp8_activations}
    swap(model, batch_invariant=batch_invariant, **flags)
    if lora:
        model = attach(model, lora)
        if batch_invariant:  # it warns of the blocks to which the adapter has brought other code
            swap(model.get_base_model(), batch_invariant=True, **flags)
    return (model, info) if with_info else model


def load_stock(name_or_path: PathLike, device: torch.device | str | None, dtype: torch.dtype | None) -> Any:
    """The model as transformers loads and runs it."""
    return _load(name_or_path, device, dtype, from_pretrained, {})[0]


def _load(
    name_or_path: PathLike,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    build: Callable[..., Any],
    options: dict[str, Any],
) -> tuple[Any, Any]:
    """The model in the class that it was saved from. `build` takes that class, the source and the options."""
    options = {key: value for key, value in options.items() if value is not None and key != "trust_remote_code"}
    if device is not None:
        if "device_map" in options:
            raise InputError("give `device` or `device_map`, not both")
        options["device_map"] = checked_device(device)
    dtype = _checked_dtype(options.pop("torch_dtype", None), dtype)
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(f"expected a model's folder or Hub name, not {type(name_or_path).__name__}")
    if "gguf_file" in options:
        refuse_gguf(options["gguf_file"])
    name = os.path.expanduser(name_or_path)
    with loading_errors(name):
        source = _source(name, options)
        config = _config(source, options)
        options |= {"config": config, "dtype": dtype, "output_loading_info": True}
        model, info = build(class_of(config), source, options)
    for key, weight in model.named_parameters():
        narrowed = weight.dtype == torch.float16 or weight.dtype == torch.bfloat16 != config.dtype
        if narrowed and weight.numel() and not weight.is_meta and torch.stack(weight.detach().aminmax()).isinf().any():
            raise InputError(f"{key} of {name} holds a value that is out of the range of {weight.dtype}")
    model.config.name_or_path = model.name_or_path = name
    return model, info


def _checked_dtype(older_name: object, dtype: object) -> Any:
    dtype = dtype or older_name or "auto"
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in ("auto", *DTYPES.values()):
        raise InputError(f"dtype must be torch.bfloat16, torch.float16, torch.float32 or 'auto', not {dtype!r}")
    return dtype


def _source(name: str, options: dict[str, Any]) -> Source:
    """Takes the options that say where the files are. As in transformers, a local path has no use for the Hub's."""
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    source = locate(name, subfolder=options.pop("subfolder", ""), **{} if os.path.exists(name) else hub)
    source.variant = options.pop("variant", None)
    return source


def _config(source: Source, options: dict[str, Any]) -> Any:
    """Takes the options that give the config or change it."""
    if isinstance(given := options.pop("config", None), transformers.PreTrainedConfig):
        return given
    source = source if given is None else locate(given)
    config = stock_config(source)
    changes = {key: options.pop(key) for key in list(options) if hasattr(config, key) and key not in _NOT_OVERRIDES}
    return stock_config(source, **changes) if changes else config


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    """Turns what transformers raises for a model that it cannot find or read into one line of ours."""
    try:
        yield
    except (MoEError, torch.OutOfMemoryError):
        raise
    except KeyError as error:  # whose text is the key alone
        raise CheckpointError(f"cannot load {name}: transformers does not know {error}; check the config") from error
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
