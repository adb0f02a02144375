"""Where a model's weights lie in its checkpoint, for any family: transformers' conversion mapping tells us."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moe_layer.checkpoint.layout import DOWN, EXPERT, GATE_UP, UNFUSED, Layout, parameter_shapes
from moe_layer.checkpoint.parts import dense_key, parts_of
from moe_layer.checkpoint.pretrained import StoredModel
from moe_layer.checkpoint.reading import StoredLayer
from moe_layer.checkpoint.source import Source
from moe_layer.checkpoint.weight import turned
from moe_layer.errors import UnsupportedError
from moe_layer.hf.loading.skeleton import experts_configs, own_names, tied_experts
from moe_layer.hf.recognising import plans

# The steps of a conversion that only put experts and halves together, or that undo a quantisation which we read.
_JOINS = re.compile("MergeModulelist|Concatenate|FuseAndSplit|Dequantize")
_NUMBER = re.compile(r"(?<=\.)\d+(?=(\.[^.\d][^.]*)+$)")  # the last in a key
_TAILS = {
    key: (name, half) for name, spellings in UNFUSED.items() for keys in spellings for half, key in enumerate(keys)
}


class Target(NamedTuple):
    name: str  # in the model
    converter: Any = None  # None if the key is only renamed
    half: int = 0  # the key's place among the converter's sources


class _Found(NamedTuple):
    key: str  # with `{expert}` for the expert's number, if it has one
    converter: Any = None
    share: int = 0  # the module's place among those between which the stored experts are divided


class MappedCheckpoint(StoredModel):
    """Its layers are the routed experts alone. `skeleton` is its model, on the meta device."""

    def __init__(self, source: Source, skeleton: Any, key_mapping: dict[str, str] | None = None) -> None:
        super().__init__(source, skeleton.config.dtype)
        self.skeleton, self.configs, self._state = skeleton, experts_configs(skeleton), skeleton.state_dict()
        steps = get_model_conversion_mapping(skeleton, key_mapping)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._owners = {config.module: config.module for config in self.configs.values()} | tied_experts(skeleton)
        inside = {f"{path}.{name}" for path in self._owners for name in self._own_names(path).values()}
        self.outside_experts = {name: tensor for name, tensor in self._state.items() if name not in inside}
        self._found: dict[tuple[str, str], dict[int, _Found]] = defaultdict(dict)
        keys = set(map(dense_key, self.tensors.keys)) if self.method else self.tensors.keys
        for key in sorted(keys):
            self._file(key)

    def _own_names(self, path: str) -> dict[str, str]:
        return own_names(plans.layout(self.skeleton.get_submodule(path)))

    def target(self, key: str) -> Target | None:
        """Where `from_pretrained` would put a dense tensor."""
        for steps in ((self._renamings, self._converters), ([], [])):
            name, pattern = rename_source_key(key, *steps, self.skeleton.base_model_prefix, self._state)
            if name in self._state:
                converter = next((step for step in self._converters[::-1] if pattern in step.source_patterns), None)
                return Target(name, converter, converter.source_patterns.index(pattern) if converter else 0)
        return None

    def _file(self, key: str) -> None:
        """Notes the key if it is a part of some routed experts."""
        if target := self.target(key):
            patterns = target.converter.target_patterns if target.converter else [""]
            each = target.converter and "*" in target.converter.source_patterns[0]
            for share, pattern in enumerate(patterns):
                path, _, leaf = target.name.replace(patterns[0], pattern).rpartition(".")
                if path in self._owners:
                    name = f"experts.{'gate_' * leaf.startswith('up')}{leaf}"
                    found = _Found(_NUMBER.sub(EXPERT, key) if each else key, target.converter, share)
                    self._found[self._owners[path], name].setdefault(target.half, found)
            return
        stem, _, tail = _NUMBER.sub(EXPERT, key).rpartition("experts.")
        if tail in _TAILS:  # a quantiser unfused them, so the name that they had tells us the module
            name, half = _TAILS[tail]
            renamed = (
                self.target(f"{stem}experts.{leaf}") for leaf in ("down_proj", "0.down_proj.weight", "0.w2.weight")
            )
            if (path := next((each.name.rpartition(".")[0] for each in renamed if each), "")) in self._owners:
                self._found[self._owners[path], name].setdefault(half, _Found(f"{stem}experts.{tail}"))

    def layer(self, index: int) -> StoredLayer:
        layout = self.layout(index)
        for key in layout.stored_keys(self.tensors.keys):
            self.tensors[key]  # fetches its shard, since shapes may tell which way round the experts lie
        return super().layer(index)

    def moe_layers(self) -> list[int]:
        return list(self.configs)

    def _adaptable(self, index: int) -> list[str]:
        return [re.sub(r".*(?=\.\d+\.)", "", self.configs[index].module)]

    def layout(self, index: int) -> Layout:
        config = self.configs[index]
        plan = plans.layout(self.skeleton.get_submodule(config.module))
        keys, first, transposed, interleaved, either_way = {}, 0, set(), set(), set()
        for name in parameter_shapes(config):
            halves = self._found[config.module, name] or {0: _Found(f"{config.module}.{own_names(plan)[name]}")}
            keys[name] = tuple(halves[half].key for half in sorted(halves))
            _, converter, share = halves[min(halves)]
            first = max(first, share * config.num_experts)
            if plan.transposed and name in (GATE_UP, DOWN) and (converter or EXPERT not in keys[name][0]):
                transposed.add(name)
            if plan.interleaved and name.startswith(GATE_UP) and len(halves) == 1:
                interleaved.add(name)
            for step in converter.operations if converter else ():
                match type(step).__name__:
                    case "Transpose" if step.check_dims:
                        either_way.add(name)
                    case "Transpose":
                        transposed ^= {name}
                    case "Interleave":
                        interleaved ^= {name}
                    case other if not _JOINS.search(other):
                        raise UnsupportedError(f"transformers applies {other} to {keys[name][0]}, and we cannot.")
        layout = Layout(config, keys, (), frozenset(transposed), frozenset(interleaved), first)
        if any(self._is_turned(layout, name) for name in either_way):  # one that is square follows the other
            return replace(layout, transposed=frozenset(transposed ^ either_way))
        return layout

    def _is_turned(self, layout: Layout, name: str) -> bool:
        data, shape = parts_of(layout.keys[name][0], self.tensors.keys).get("data", ""), layout.piece_shape(name)
        return self.tensors.at_hand(data) and self.tensors[data].shape == turned(shape) != shape
