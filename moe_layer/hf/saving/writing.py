"""Turns a model with packed experts into what transformers' own `save_pretrained` can write."""

import copy
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.errors import UnsupportedError
from moe_layer.formats import Format, Mxfp4, Projection
from moe_layer.hf.recognising import plans
from moe_layer.hf.saving import layouts
from moe_layer.hf.saving.names import Matrix, own_names, parts
from moe_layer.hf.transformers_internals import as_published, distinct_weights
from moe_layer.layer import PackedBuffers
from moe_layer.layer.packed import ORDER_KEY
from moe_layer.weights import PROJECTIONS

State = dict[str, Any]
_Batch = tuple[dict[str, int], Callable[[], State]]  # tensors that are made together: their bytes, and what makes them


class _Deferred:
    """Passes for a tensor while `save_pretrained` plans its shards, and is made when its own shard is written."""

    device = torch.device("meta")

    def __init__(self, size: int, make: Callable[[], State], key: str) -> None:
        self._size, self._make, self._key = size, make, key

    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(self._size, device="meta")

    def contiguous(self) -> Tensor:
        return self._make()[self._key].to("cpu", copy=True, memory_format=torch.contiguous_format)


def prepare(model: Any, state: State, original_names: bool) -> tuple[Any, State]:
    """A stand-in for the model with a config of its own, and its tensors under their names in the file."""
    _check_others_dense(model)
    modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if plans.is_experts(module)}
    state = dict(state)
    packed = {path: _take(model, state, path) for path, m in modules.items() if isinstance(m, PackedBuffers)}
    dense = [path for path in modules if path not in packed]
    for path in [path for path in modules if _is_tied(model, packed, path)]:
        packed.pop(path, None)
    state = distinct_weights(model, state)
    if all(type(modules[path]).__name__ == "GptOssExperts" and modules[path].format == Mxfp4() for path in packed):
        batches = [batch for path, projections in packed.items() for batch in _gpt_oss(path, projections)]
        quantization = layouts.gpt_oss_config(dense)
    else:
        own = own_names(model, modules)
        batches = [batch for path, projections in packed.items() for batch in _compressed(path, projections, own)]
        owners: dict[Format, list[str]] = {}
        for path in packed:
            owners.setdefault(modules[path].format, []).append(_name(own, path, 0, "down").rsplit(".", 2)[0])
        quantization = layouts.compressed_config(owners, merged=bool(own))
        for path in dense:
            if plans.is_llama4(modules[path]):
                _unfuse(state, path)
    latest = lru_cache(maxsize=1)(lambda make: make())
    experts = {key: _Deferred(n, partial(latest, make), key) for sizes, make in batches for key, n in sizes.items()}
    others = as_published(model, state) if original_names else state

    stand_in, config = copy.copy(model), copy.deepcopy(model.config)
    for name in ("hf_quantizer", "hf_device_map"):  # neither describes the tensors any more
        vars(stand_in).pop(name, None)
    vars(config.get_text_config()).pop("quantization_config", None)
    config.quantization_config, stand_in.config = quantization, config
    return stand_in, {**others, **experts}


def _check_others_dense(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if not plans.is_plain(weight) or weight.element_size() == 1 or name.endswith(("weight_scale", "qweight")):
            raise UnsupportedError(
                f"{name} was quantised or sharded by another library, and cannot be saved beside packed experts. "
                "Load the model with load_model(..., format=...) instead, which leaves the other weights dense"
            )


def _take(model: nn.Module, state: State, path: str) -> list[Projection]:
    """Removes a module's packed experts from the state dict."""
    module, projections = model.get_submodule(path), []
    state.pop(f"{path}.{ORDER_KEY}", None)
    for name, own in zip(PROJECTIONS, plans.weights_of(module, plans.layout(module)), strict=True):
        keys = own.named(f"{path}.{name}")
        if missing := [key for key in keys if key not in state]:
            raise UnsupportedError(f"state_dict lacks {missing[0]}; packed experts can only be saved whole")
        tensors = distinct_weights(model, {key: state.pop(key) for key in keys}).values()
        projections.append(own.having(dict(zip(own.tensors(), tensors, strict=True))))
    return projections


def _is_tied(model: Any, packed: dict[str, list[Projection]], path: str) -> bool:
    """Whether loading takes these experts from another module, as the family does. Raises if they have parted."""
    if (source := model.all_tied_weights_keys.get(f"{path}.down_proj", "").removesuffix(".down_proj")) == "":
        return False
    ours, theirs = (
        [t.view(torch.uint8) for p in packed.get(key, ()) for t in p.tensors().values()] for key in (path, source)
    )
    if len(ours) != len(theirs) or not all(torch.equal(a, b.to(a.device)) for a, b in zip(ours, theirs, strict=True)):
        raise UnsupportedError(f"{path} is tied to {source}, but holds other weights; swap both to the same format")
    return True


def _name(own: dict[Matrix, str], path: str, expert: int, part: str) -> str:
    return own.get((path, expert, part), f"{path}.{expert}.{part}_proj")


def _compressed(path: str, projections: list[Projection], own: dict[Matrix, str]) -> Iterator[_Batch]:
    def named(matrices: list[State], names: list[str]) -> State:
        pairs = zip(names, matrices, strict=True)
        return {f"{name}.{leaf}": value for name, matrix in pairs for leaf, value in matrix.items()}

    def make(projection: Projection, expert: int, names: list[str]) -> State:
        return named(layouts.compressed(projection.select(expert)), names)

    for projection, held in zip(projections, parts(projections[0].halves), strict=True):
        sizes = [{leaf: t.nbytes for leaf, t in matrix.items()} for matrix in layouts.compressed(projection.select(0))]
        for expert in range(len(projection.weight)):
            names = [_name(own, path, expert, part) for part in held]
            yield named(sizes, names), partial(make, projection, expert, names)


def _gpt_oss(path: str, projections: list[Projection]) -> Iterator[_Batch]:
    def make(projection: Projection, name: str) -> State:
        return {f"{name}_{end}": tensor for end, tensor in layouts.gpt_oss(projection).items()}

    for name, projection in zip(PROJECTIONS, projections, strict=True):
        sizes = {key: len(projection.weight) * t.nbytes for key, t in make(projection.select(slice(1)), name).items()}
        yield {f"{path}.{key}": size for key, size in sizes.items()}, partial(make, projection, f"{path}.{name}")


def _unfuse(state: State, path: str) -> None:
    """Beside packed experts, transformers reads Llama 4's dense ones only as linear layers."""
    for name, held in zip(PROJECTIONS, parts(2), strict=True):
        for expert, weight in enumerate(state.pop(f"{path}.{name}", ())):
            for part, rows in zip(held, weight.mT.chunk(len(held)), strict=True):
                state[f"{path}.{expert}.{part}_proj.weight"] = rows.contiguous()
