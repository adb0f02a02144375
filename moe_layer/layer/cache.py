"""Routed experts that lie in host memory, with a cache of them on the input's device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.config import checked_flag
from moe_layer.errors import InputError
from moe_layer.formats import check_fp8_activations
from moe_layer.ops.cache import ExpertCache, at_home
from moe_layer.torch_internals import Stateful, buffers, parameters
from moe_layer.weights import ExpertWeights


class HostParameter(nn.Parameter):
    """A write through `.data`, as PEFT's merge makes, counts as a change. The slots would otherwise miss it."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class Cacheable(Stateful):
    """A module of routed experts. With a `cache`, its tensors stay on the host, and `.to()` moves the cache."""

    cache: ExpertCache | None = None
    _fp8_activations = False

    @property
    def fp8_activations(self) -> bool:
        """Whether large calls of 4-bit experts multiply in FP8."""
        return self._fp8_activations

    @fp8_activations.setter
    def fp8_activations(self, value: bool) -> None:
        if checked_flag("fp8_activations", value):
            check_fp8_activations([self._weights().down.format])
        self._fp8_activations = value

    def _weights(self) -> ExpertWeights:
        raise NotImplementedError

    def keep_on_host(self, slots: int, device: torch.device) -> None:
        self.cache = ExpertCache(slots, torch.empty(0, device=device).device)
        self._settle(self.cache)

    def _settle(self, cache: ExpertCache) -> None:
        self._go_home(cache.device)
        with cache.using(self._weights(), cache.device):
            pass

    def _go_home(self, device: torch.device) -> None:
        """The cache would otherwise keep a pinned copy beside each tensor that is not pinned."""
        with torch.inference_mode(False):
            for name, tensor in parameters(self).items():
                if type(tensor) is HostParameter and not tensor.is_inference():
                    tensor.data = at_home(tensor, device)
                elif tensor is not None:
                    parameters(self)[name] = HostParameter(at_home(tensor, device), tensor.requires_grad)
            buffers(self).update({name: at_home(t, device) for name, t in buffers(self).items() if t is not None})

    @contextmanager
    def _changing(self, convert: Callable[[Tensor], Tensor] | None) -> Iterator[Any]:
        if (cache := self.cache) is None:
            yield convert
            return
        cache.wait()
        probe = torch.empty(0, device=cache.device)
        device = cache.device if convert is None else convert(probe).device
        if device.type == "meta":
            self.cache = None
            yield convert
            return
        yield convert and (lambda tensor: tensor.to(convert(probe.to(tensor.dtype)).dtype))
        cache.device = device
        self._settle(cache)

    def __getstate__(self) -> dict[str, Any]:
        """The device goes as a tensor, which `map_location` moves."""
        state = super().__getstate__()
        return state | ({"cache": (self.cache.slots, torch.empty(0, device=self.cache.device))} if self.cache else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy gets its slots when it is first called."""
        super().__setstate__(state)
        if cache := state.get("cache"):
            self.cache = ExpertCache(cache[0], cache[1].device)
            self._go_home(self.cache.device)


@dataclass(frozen=True)
class CacheStats:
    """Sums over the layers. A call counts each expert that it uses once, as a hit or as a miss."""

    hits: int
    misses: int
    bytes_moved: int  # to the device, for the misses
    slots: int


def cache_stats(model_or_layer: nn.Module, reset: bool = False) -> CacheStats:
    """The expert cache's figures since loading, or since the last call with `reset`. It waits for the GPU."""
    if not isinstance(model_or_layer, nn.Module):
        raise InputError(f"cache_stats takes a model or a layer, not {type(model_or_layer).__name__}")
    caches = {each.cache: None for each in model_or_layer.modules() if isinstance(each, Cacheable) and each.cache}
    if not caches:
        raise InputError(f"this {type(model_or_layer).__name__} has no expert cache; load it with expert_cache=...")
    return CacheStats(*map(sum, zip(*((*cache.counts(reset), cache.slots) for cache in caches), strict=True)))
