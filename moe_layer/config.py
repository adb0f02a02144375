"""Frozen descriptions of a model's MoE layer. They say what it computes, not how it runs."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from moe_layer.errors import ConfigError

MAX_EXPERTS = 4096
_FLOAT32_MAX = 3.4e38
SCORES = ("softmax", "sigmoid", "sqrt_softplus")
LOGITS_DTYPES = ("input", "float32")

# name -> whether the first projection has a gate half
ACTIVATIONS = {
    "swiglu": True,  # silu(gate) * up
    "geglu": True,  # gelu_tanh(gate) * up
    "clamp_swiglu": True,  # silu(min(gate, limit)) * clamp(up, -limit, limit)
    "swiglu_clamp": True,  # min(silu(gate), limit) * clamp(up, -limit, limit)
    "gpt_oss": True,  # g * sigmoid(slope * g) * (clamp(up, -limit, limit) + 1), with g = min(gate, limit)
    "relu2": False,  # relu(up) ** 2
}

# name -> the parameters that it takes, each with its default, or None when models do not agree on one
_ACTIVATION_PARAMETERS: dict[str, dict[str, float | None]] = {
    "clamp_swiglu": {"limit": None},
    "swiglu_clamp": {"limit": None},
    "gpt_oss": {"limit": 7.0, "slope": 1.702},
}


def checked_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}")
    return value


@dataclass(frozen=True, eq=False)
class _Config:
    """Validation, identity and plain-data conversion for the configs below.

    A config's identity is `_key`, its fields as one string. Python caches a string's hash and does not pickle it, so a
    config is a cheap dict key in any process; and a string passes through a compiled graph as a constant.
    """

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Config) and self._key == other._key

    if TYPE_CHECKING:

        @property
        def _key(self) -> str: ...

    def to_dict(self) -> dict[str, Any]:
        """Every field as plain data that `json.dumps` accepts."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value.to_dict() if isinstance(value, _Config) else value for name, value in values.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. A field that has a default may be left out; an unknown field is an error."""
        if not isinstance(values, Mapping):
            raise ConfigError(f"{cls.__name__} is made from a dict of its fields, not from {values!r}")
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in values if name not in known]:
            raise ConfigError(f"{cls.__name__} has no field {unknown[0]!r}; it has {', '.join(known)}")
        if missing := [field.name for field in fields(cls) if field.default is MISSING and field.name not in values]:
            raise ConfigError(f"{cls.__name__} needs a value for {', '.join(missing)}")
        arguments = dict(values)
        for name, nested in (("router", RouterConfig), ("activation", Activation)):
            if isinstance(values.get(name), Mapping):
                arguments[name] = nested.from_dict(values[name])
        return cls(**arguments)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _seal(self, **canonical: object) -> None:
        items = [f"{name!r}: {value!r}" for name, value in {**self.to_dict(), **canonical}.items()]
        self._set("_key", "{" + ", ".join(items) + "}")

    def _reject(self, name: str, expected: str) -> ConfigError:
        return ConfigError(f"{type(self).__name__}.{name} must be {expected}, not {getattr(self, name)!r}")

    def _check_int(self, name: str, least: int = 1, most: int = 2**31 - 1) -> None:
        value = getattr(self, name)
        if type(value) is not int or not least <= value <= most:
            raise self._reject(name, f"an int from {least} to {most}")
        self._set(name, operator.index(value))  # under torch.compile, makes a symbolic int a constant

    def _check_float(self, name: str, *, zero_allowed: bool = False) -> None:
        value = getattr(self, name)
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if not (is_number and 0 <= value <= _FLOAT32_MAX and (zero_allowed or value > 0)):
            raise self._reject(name, "a finite fp32 number, " + ("0 or more" if zero_allowed else "above 0"))
        # 1 and 1.0, or 0.0 and -0.0, must give one key; under torch.compile, fsum makes a symbolic float a constant.
        self._set(name, abs(math.fsum([value])))

    def _check_bools(self, *names: str) -> None:
        for name in names:
            if not isinstance(getattr(self, name), bool):
                raise self._reject(name, "True or False")

    def _check_choice(self, name: str, choices: Collection[str]) -> None:
        if type(getattr(self, name)) is not str or getattr(self, name) not in choices:
            raise self._reject(name, "one of " + ", ".join(map(repr, choices)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Activation(_Config):
    """What an expert applies between its two projections.

    Attributes:
        name: "swiglu", "geglu", "clamp_swiglu", "swiglu_clamp", "gpt_oss" or "relu2".
        limit: The clamp. "clamp_swiglu" and "swiglu_clamp" need one; "gpt_oss" defaults to 7.
        slope: The factor inside the sigmoid of "gpt_oss", by default 1.702.
    """

    name: str
    limit: float | None = None
    slope: float | None = None

    def __post_init__(self) -> None:
        self._check_choice("name", ACTIVATIONS)
        defaults = _ACTIVATION_PARAMETERS.get(self.name, {})
        for parameter in ("limit", "slope"):
            if parameter not in defaults:
                if getattr(self, parameter) is not None:
                    raise ConfigError(f"the activation {self.name!r} takes no {parameter}")
                continue
            if getattr(self, parameter) is None:
                if defaults[parameter] is None:
                    raise ConfigError(f"{self.name!r} needs a {parameter}: Activation(name=..., {parameter}=...)")
                self._set(parameter, defaults[parameter])
            self._check_float(parameter)
        self._seal()

    @property
    def gated(self) -> bool:
        """Whether the first projection has a gate half."""
        return ACTIVATIONS[self.name]


@dataclass(frozen=True, kw_only=True, eq=False)
class RouterConfig(_Config):
    """How logits become each token's experts and weights.

    Attributes:
        top_k: Experts for each token.
        score: "softmax", "sigmoid" or "sqrt_softplus", computed in fp32.
        score_after_top_k: Choose on the logits, then score the chosen alone.
        renormalize: Divide a token's weights by their sum plus `epsilon`.
        scale: Multiplies the weights last. It does not apply to the shared expert.
        selection_bias: The router has an fp32 [E] bias that steers the choice, never the weights.
        num_groups: The experts form this many equal groups of neighbours.
        top_groups: A token chooses only within its best so many groups.
        group_score_experts: A group scores the sum of its best so many experts.
        logits_dtype: "input" rounds the logits to the dtype of x; "float32" does not.
        bias: The router has a linear bias, which is part of the logits.
        epsilon: See `renormalize`.
    """

    top_k: int
    score: str = "softmax"
    score_after_top_k: bool = False
    renormalize: bool = True
    scale: float = 1.0
    selection_bias: bool = False
    num_groups: int = 1
    top_groups: int = 1
    group_score_experts: int = 2
    logits_dtype: str = "input"
    bias: bool = False
    epsilon: float = 1e-20

    def __post_init__(self) -> None:
        for name in ("top_k", "num_groups", "group_score_experts"):
            self._check_int(name, most=MAX_EXPERTS)
        self._check_int("top_groups", most=self.num_groups)
        self._check_choice("score", SCORES)
        self._check_choice("logits_dtype", LOGITS_DTYPES)
        self._check_bools("score_after_top_k", "renormalize", "selection_bias", "bias")
        self._check_float("scale")
        self._check_float("epsilon", zero_allowed=True)
        self._seal()

    def check_experts(self, num_experts: int) -> None:
        """Raise ConfigError unless this rule can choose among `num_experts` experts."""
        if num_experts > MAX_EXPERTS:
            raise ConfigError(f"at most {MAX_EXPERTS} experts are supported, not {num_experts}")
        if self.top_k > num_experts:
            raise ConfigError(f"top_k={self.top_k} exceeds the {num_experts} experts")
        if num_experts % self.num_groups:
            raise ConfigError(f"num_groups={self.num_groups} does not divide the {num_experts} experts")
        if self.top_groups < self.num_groups:
            size = num_experts // self.num_groups
            if self.top_k > self.top_groups * size:
                raise ConfigError(f"top_k={self.top_k} exceeds top_groups={self.top_groups} groups of {size} experts")
            if self.group_score_experts > size:
                raise ConfigError(f"group_score_experts={self.group_score_experts} exceeds a group's {size} experts")


@dataclass(frozen=True, kw_only=True, eq=False)
class MoEConfig(_Config):
    """One MoE layer.

    Attributes:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width of a routed expert.
        num_experts: E, the routed experts.
        router: How tokens choose among them.
        activation: A name, or an `Activation` with its parameters. The shared expert uses it too.
        expert_bias: Both projections of the routed experts have a bias.
        shared_intermediate_size: S, the width of an expert that every token passes through; 0 for none.
        shared_gate: The shared expert's output is scaled by sigmoid(x @ gate.T).
        weight_inputs: The routing weight scales an expert's input instead of its output, as in Llama 4.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    router: RouterConfig
    activation: str | Activation = "swiglu"
    expert_bias: bool = False
    shared_intermediate_size: int = 0
    shared_gate: bool = False
    weight_inputs: bool = False

    if TYPE_CHECKING:  # checkpoints are built on this module, so the package adds their reader to the class
        from_pretrained: ClassVar[Callable[..., "MoEConfig"]]

    def __post_init__(self) -> None:
        self._check_int("hidden_size")
        self._check_int("intermediate_size")
        self._check_int("num_experts", most=MAX_EXPERTS)
        self._check_int("shared_intermediate_size", least=0)
        self._check_bools("expert_bias", "shared_gate", "weight_inputs")
        if not isinstance(self.router, RouterConfig):
            raise self._reject("router", "a RouterConfig")
        self.router.check_experts(self.num_experts)
        if self.shared_gate and not self.shared_intermediate_size:
            raise ConfigError("shared_gate=True needs a shared expert: set shared_intermediate_size")
        if not isinstance(self.activation, Activation):
            self._check_choice("activation", ACTIVATIONS)
        self._seal(activation=self.resolved_activation.to_dict())

    @property
    def resolved_activation(self) -> Activation:
        """`activation` as an object, with its default parameters filled in."""
        return self.activation if isinstance(self.activation, Activation) else Activation(name=self.activation)
