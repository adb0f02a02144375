"""Turns a LoRA from when each expert was three linear layers into one on the stacked parameters.

PEFT's own conversion knows few families, needs a gate's and an up's for every expert, and changes rsLoRA's scale.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from moe_layer import peft_internals as peft
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.hf.recognising import plans

_PREFIX = "base_model.model."
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_GATE, _UP, _DOWN = range(3)
_ROLES = {"gate_proj": _GATE, "w1": _GATE, "up_proj": _UP, "w3": _UP, "down_proj": _DOWN, "w2": _DOWN}


class _Linear(NamedTuple):
    expert: int
    half: int
    a: Tensor
    b: Tensor
    scale: float


def names_each_expert(keys: Iterable[str]) -> bool:
    return any(map(_EXPERT.match, keys))


class Restacked:
    """`config` names each target in full, by the model's present names. It has no dropout, which PEFT would refuse."""

    def __init__(self, model: nn.Module, config: Any, tensors: dict[str, Tensor]) -> None:
        self._old, self._by_path = config, dict(model.named_modules())
        self._renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
        self._others: dict[str, Tensor] = {}
        self._linears: dict[tuple[nn.Module, str], list[_Linear]] = defaultdict(list)
        self.config = copy.deepcopy(config)
        vars(self.config).update(
            target_modules=set(), target_parameters=set(), rank_pattern={}, alpha_pattern={}, lora_dropout=0.0,
            exclude_modules=None, layers_to_transform=None, layers_pattern=None,
        )  # fmt: skip
        by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name = key.removeprefix(_PREFIX)
            path = name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]
            by_module[path][name.removeprefix(path)] = tensor
        for path, own in by_module.items():
            (self._add_expert if _EXPERT.match(path) else self._add_other)(path, own)
        paths = {module: path for path, module in self._by_path.items()}
        for (experts, name), linears in self._linears.items():
            rank = sum(_ranks(linears))
            alpha = linears[0].scale * peft.scale_divisor(config, rank)
            self._target(self.config.target_parameters, f"{paths[experts]}.{name}", rank, alpha)

    def _renamed(self, path: str) -> str:
        if path in self._by_path:
            return path
        return rename_source_key(f"{path}.weight", self._renamings, [])[0].removesuffix(".weight")

    def _target(self, targets: set[str], name: str, rank: int, alpha: float) -> None:
        targets.add(name)
        if (rank, alpha) != (self.config.r, self.config.lora_alpha):
            self.config.rank_pattern[re.escape(name)], self.config.alpha_pattern[re.escape(name)] = rank, alpha

    def _add_other(self, old: str, own: dict[str, Tensor]) -> None:
        path = self._renamed(old)
        self._others |= {_PREFIX + path + tail: tensor for tail, tensor in own.items()}
        if path in self._by_path and any(tail.startswith(".lora_") for tail in own):
            if isinstance(self._by_path[path], nn.Linear | nn.Embedding):
                self._target(self.config.target_modules, path, *peft.rank_and_alpha(self._old, old))
            else:  # a router, which was a linear layer
                self._target(self.config.target_parameters, f"{path}.weight", *peft.rank_and_alpha(self._old, old))

    def _add_expert(self, old: str, own: dict[str, Tensor]) -> None:
        tails, key = (".lora_A.weight", ".lora_B.weight"), _PREFIX + old
        if extra := [tail for tail in own if tail not in tails]:
            raise UnsupportedError(f"cannot apply {key}{extra[0]}: the experts take a plain LoRA, and no DoRA or bias")
        if lacking := [tail for tail in tails if tail not in own]:
            raise CheckpointError(f"the adapter lacks {key}{lacking[0]}")
        unplaced = CheckpointError(f"Unexpected tensor {key}{tails[0]} in the adapter: the model has no place for it.")
        found = _EXPERT.fullmatch(old)
        experts = self._by_path.get(self._renamed(found[1])) if found else None
        if not found or experts is None or not plans.is_experts(experts) or found[3] not in _ROLES:
            raise unplaced
        plan, expert, role = plans.layout(experts), int(found[2]), _ROLES[found[3]]
        projection = plans.weights_of(experts, plan)[role == _DOWN]
        count, rows, depth = projection.shape
        if expert >= count or (role == _GATE and plan.halves == 1):
            raise unplaced
        rank, alpha = peft.rank_and_alpha(self._old, old)
        for tail, shape in zip(tails, ([rank, depth], [rows // projection.halves, rank]), strict=True):
            if list(own[tail].shape) != shape:
                raise CheckpointError(f"{key}{tail} has shape {list(own[tail].shape)}, but the model needs {shape}")
        half, scale = (role == _UP) * (plan.halves - 1), alpha / peft.scale_divisor(self._old, rank)
        linears = self._linears[experts, "down_proj" if role == _DOWN else plan.gate_up]
        if any((each.expert, each.half) == (expert, half) for each in linears):
            raise unplaced
        linears.append(_Linear(expert, half, own[tails[0]], own[tails[1]], scale))

    def tensors_for(self, adapted: nn.Module) -> dict[str, Tensor]:
        """The adapter's tensors, for the model to which PEFT has attached `config`."""
        tensors = dict(self._others)
        for path, module in adapted.named_modules():
            experts, wrappers = peft.unwrap(module)
            if wrappers and (linears := self._linears.get((experts, module.parameter_name))):
                plan = plans.layout(experts)
                a, b = _stacked(linears, plans.weights_of(experts, plan)[module.parameter_name == "down_proj"].shape)
                if plan.interleaved and module.parameter_name != "down_proj":
                    b = plans.alternating(b, 2)
                stored = peft.as_stored(module, *(a.mT, b.mT) if plan.transposed else (b, a))
                tensors |= {f"{path}.{name}": tensor for name, tensor in stored.items()}
        return tensors


def _ranks(linears: list[_Linear]) -> list[int]:
    """Of each half."""
    return [max((len(each.a) for each in linears if each.half == half), default=0) for half in (0, 1)]


def _stacked(linears: list[_Linear], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """A and B, for the first one's scale. A gate and its up each have their own part of the rank. The rest is zero."""
    (count, rows, depth), ranks, first = shape, _ranks(linears), linears[0]
    a, b = first.a.new_zeros(count, sum(ranks), depth), first.b.new_zeros(count, rows, sum(ranks))
    for each in linears:
        part = slice(start := each.half * ranks[0], start + len(each.a))
        a[each.expert, part] = each.a
        b[each.expert].split(len(each.b))[each.half][:, part] = each.b * (each.scale / first.scale)
    return a, b
