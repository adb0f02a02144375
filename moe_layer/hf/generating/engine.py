"""What is kept of a model between calls of `generate`: its plans, and the steps that were captured for it."""

import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from moe_layer import decoder, jit, kernels
from moe_layer.hf.generating import attention, graphs
from moe_layer.hf.generating.cache import layout
from moe_layer.hf.generating.errors import Unservable
from moe_layer.hf.generating.marks import Marker
from moe_layer.hf.generating.recognising import recognise
from moe_layer.hf.generating.step import Step, signature
from moe_layer.hf.running.block import Block
from moe_layer.hf.running.factors import lay_out
from moe_layer.hf.transformers_internals import attention_choices
from moe_layer.jit.launch import Kernel

_IDLE_STEPS, _IDLE_BYTES = 8, 1 << 30  # the last step that was used is kept whatever its size

_engines: WeakKeyDictionary[nn.Module, "Engine"] = WeakKeyDictionary()
_lock = threading.RLock()


class Engine:
    """Of a model as it is now: any change that a graph would miss gets a new one. It does not hold the model."""

    def __init__(self, model: Any, marks: list[Any]) -> None:
        self.marks, self.verdicts = marks, recognise(model)
        self.plans = {path: plan for path, plan in self.verdicts.items() if not isinstance(plan, str)}
        self._refused: list[tuple[Any, str]] = []  # the keys of steps that could not be captured, and why
        self._implementations = [attention.IMPLEMENTATION] if attention_choices(model).described else []
        self._implementations.append(attention_choices(model).masked)
        self._idle: list[tuple[Any, Step]] = []  # the least recently used first
        self._compiled = False

    def compile(self, model: Any) -> None:
        """All kernels that any prompt or batch can need, together so that they compile in parallel."""
        if not self._compiled and model.device.type == "cuda":
            jit.build({kernel.spec for kernel in _kernels(model)})
        self._compiled = True

    def take(self, model: Any, inputs: dict[str, Any], cache: Any, capacity: int) -> tuple[Any, Step]:
        """A step that no other call has until `put_back`, and its key."""
        key = capacity, signature(inputs), layout(cache)
        with _lock:
            for place, (known, _) in enumerate(self._idle):
                if known == key:
                    return self._idle.pop(place)
            for known, reason in self._refused:
                if known == key:
                    raise Unservable(reason)
            self._trim(0)
        for implementation in self._implementations:
            try:
                return key, Step(model, self.plans, implementation, inputs, cache, capacity)
            except Unservable as error:
                reason = str(error)
        self._refused.append((key, reason))
        raise Unservable(reason)

    def put_back(self, key: Any, step: Step) -> None:
        with _lock:
            self._idle.append((key, step))
            self._trim(1)

    def _trim(self, least: int) -> None:
        count = len(self._idle)
        while len(self._idle) > least and (
            len(self._idle) > _IDLE_STEPS or sum(step.bytes for _, step in self._idle) > _IDLE_BYTES
        ):
            del self._idle[0]
        if len(self._idle) < count:
            graphs.give_back_memory()

    def free(self) -> None:
        with _lock:
            if self._idle:
                self._idle.clear()
                graphs.give_back_memory()


def _kernels(model: Any) -> Iterator[Kernel]:
    yield from decoder.kernels(model.dtype, kernels.device_at(model.device.index))
    for module in model.modules():
        if isinstance(module, Block):
            yield from module.kernels(model.dtype)


def engine_of(model: Any) -> tuple[Engine, list[Tensor]]:
    """Also the model's tensors, whose memory the engine's graphs read."""
    marks = (marker := Marker()).modules(model.modules())
    with _lock:
        if model not in _engines or _engines[model].marks != marks:
            forget(model)
            lay_out(model)  # or the prompt would, and the next call would find the model changed
            _engines[model] = Engine(model, Marker().modules(model.modules()))
        return _engines[model], marker.tensors


def free(model: nn.Module) -> None:
    if engine := _engines.get(model):
        engine.free()


def forget(model: nn.Module) -> None:
    free(model)
    _engines.pop(model, None)
