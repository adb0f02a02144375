"""How a layer's parameters map to stored tensors."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from moe_layer.checkpoint.parts import parts_of
from moe_layer.config import MoEConfig
from moe_layer.formats import Format
from moe_layer.formats.base import Shape
from moe_layer.layer import MoELayer

EXPERT = "{expert}"
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
_LINEARS: dict[str, list[tuple[str, ...]]] = {
    GATE_UP: [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    DOWN: [("down_proj",), ("w2",)],
}
# What follows the experts' path once a quantiser has given each expert linear layers of its own.
UNFUSED = {
    name + suffix: [
        tuple(f"{form.replace('*', linear)}.{leaf}" for linear in linears)
        for form in (f"{EXPERT}.*", f"*.{EXPERT}", f"*s.{EXPERT}")
        for linears in spellings
    ]
    for name, spellings in _LINEARS.items()
    for suffix, leaf in (("", "weight"), ("_bias", "bias"))
}


@dataclass(frozen=True)
class ExpertsConfig:
    """The routed experts alone, for a family whose router we know only through transformers."""

    module: str  # their path in the model
    num_experts: int
    hidden_size: int
    intermediate_size: int
    gated: bool
    expert_bias: bool

    def to_dict(self) -> dict[str, object]:
        return dict(vars(self))


def parameter_shapes(config: MoEConfig | ExpertsConfig) -> dict[str, Shape]:
    if isinstance(config, MoEConfig):
        return {name: tuple(tensor.shape) for name, tensor in MoELayer(config, device="meta").state_dict().items()}
    count, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
    shapes: dict[str, Shape] = {GATE_UP: (count, width * (1 + config.gated), hidden), DOWN: (count, hidden, width)}
    return shapes | {f"{name}_bias": shape[:2] for name, shape in shapes.items() if config.expert_bias}


def is_routed(name: str) -> bool:
    """Whether a parameter belongs to the routed experts, and so has the expert as its first axis."""
    return name.startswith("experts.")


@dataclass(frozen=True)
class Layout:
    """How one layer is stored.

    `keys` gives, for each name in the layer's state dict, the weights whose rows make it up, named as if they were
    dense. A key with `{expert}` in it stands for one weight per expert. No other key may start with one of `blocks`.
    """

    config: MoEConfig | ExpertsConfig
    keys: Mapping[str, tuple[str, ...]]
    blocks: tuple[str, ...] = ()
    transposed: frozenset[str] = frozenset()  # stored as [in, out]
    interleaved: frozenset[str] = frozenset()  # gate and up alternate
    first: int = 0  # the number that the first expert is stored under
    format: Format | None = None  # of the routed experts, in a packed file

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return parameter_shapes(self.config)

    def halves(self, name: str) -> int:
        gated = self.config.resolved_activation.gated if isinstance(self.config, MoEConfig) else self.config.gated
        return 2 if gated and "gate_up" in name else 1

    def pieces(self, name: str, expert: int | None) -> Iterator[tuple[str, int | None]]:
        """The keys whose rows make up one expert's matrix, each with the expert's index in it, if it has one."""
        for key in self.keys[name]:
            yield key.replace(EXPERT, str(self.first + (expert or 0))), None if EXPERT in key else expert

    def expand(self, name: str) -> Iterator[str]:
        """Every key of one parameter."""
        for expert in range(self.config.num_experts if EXPERT in self.keys[name][0] else 1):
            yield from (key for key, _ in self.pieces(name, expert))

    def stored_keys(self, stored: Collection[str]) -> set[str]:
        """Those of a checkpoint's keys that stand for a parameter, or for a part of one."""
        return {part for name in self.keys for key in self.expand(name) for part in parts_of(key, stored).values()}

    def piece_shape(self, name: str) -> Shape:
        """The dense shape of each key of a parameter, with its rows before its depth."""
        keys, shape = self.keys[name], list(self.shapes[name])
        shape[1 if is_routed(name) else 0] //= len(keys)
        return tuple(shape[1:] if EXPERT in keys[0] else shape)
