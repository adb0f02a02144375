"""Measures a swapped model against fp32, beside stock transformers in the same 16-bit dtype.

Rounding sends a few tokens in a hundred to another expert, in stock and in ours alike, and moves them far more than it
moves the rest. So each layer is judged on the inputs that stock gave it, its experts on stock's routing too, and
anything that depends on routing by its median token and by the share of tokens that are far off. In the logits,
about half of the tokens may have met such a tie in some layer, and a median then jumps between the two kinds by chance.
So they are judged by their geometric mean.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from moe_layer.hf.recognising.plans import is_experts, is_llama4, wants_fp8
from moe_layer.hf.report import SwapReport
from moe_layer.hf.running.block import Block
from moe_layer.hf.running.cached_module import OurModule
from moe_layer.hf.twins import stock_twin
from moe_layer.weights import uses_fp8

MAX_RATIO = 1.5
# A token is far off at this many times stock's median error.
_FAR = 5
# Ties break differently in torch.topk, which parts the two shares by about one point in 256 tokens, either way.
_FAR_SLACK = 0.05
# The last tokens of the input also go through `generate`. Fewer leave too much to chance.
_FORCED = 64


@dataclass(frozen=True)
class Errors:
    """One measure of the distance from fp32."""

    ours: float
    stock: float
    slack: float = 0.0

    @property
    def passes(self) -> bool:
        return self.ours <= MAX_RATIO * self.stock + self.slack  # false for NaN


@dataclass(frozen=True)
class LayerErrors:
    name: str
    experts: Errors | None  # on the same routing; None for Llama 4, whose experts are not given routing
    median: Errors | None  # of the whole block, where it is ours
    far: Errors | None

    @property
    def passes(self) -> bool:
        return all(errors.passes for errors in (self.experts, self.median, self.far) if errors)


@dataclass(frozen=True)
class Accuracy:
    report: SwapReport
    layers: tuple[LayerErrors, ...]
    logits: Errors  # the geometric mean of the tokens' relative L2
    generated: Errors  # the same through `generate`, with its tokens forced
    top1: tuple[float, float]  # how often ours, and stock, predict fp32's token

    @property
    def passes(self) -> bool:
        return self.logits.passes and self.generated.passes and all(layer.passes for layer in self.layers)


@torch.no_grad()
def measure(model: Any, report: SwapReport, input_ids: Tensor) -> Accuracy:
    """Runs a swapped model, and stock on the same weights, dequantised if need be, in the same dtype and in fp32."""
    twin = stock_twin(model)
    blocks = {name: name.rpartition(".")[0] for name in report.swapped}
    blocks = {name: path for name, path in blocks.items() if isinstance(model.get_submodule(path), Block)}
    experts = [name for name in report.swapped if not is_llama4(model.get_submodule(name))]

    inputs: dict[str, tuple[Tensor, ...]] = {}
    stock: dict[str, Tensor] = {}

    def record(path: str, module: nn.Module, args: tuple[Tensor, ...], output: Any) -> None:
        inputs[path], stock[path] = tuple(arg.clone() for arg in args), _rows(output).clone()

    with ExitStack() as hooks:
        for path in (*blocks.values(), *experts):
            hooks.enter_context(twin.get_submodule(path).register_forward_hook(partial(record, path)))
        stock_logits = _logits(twin, input_ids)
    # Stock would dequantise or fetch such experts at every step, so there its one forward stands for its `generate`.
    remade = any(isinstance(module, OurModule) for module in model.modules())
    stock_steps = _last_steps(stock_logits, input_ids) if remade else _generated(twin, input_ids)
    exact_logits = _exact_logits(twin, input_ids)
    exact = {path: _exact_output(twin.get_submodule(path), args) for path, args in inputs.items()}
    ours = {path: _rows(model.get_submodule(path)(*args)) for path, args in inputs.items()}
    our_logits = _logits(model, input_ids)

    layers = []
    for name in report.swapped:
        whole = median = far = None
        if name in inputs:  # text does not reach every expert of every model
            whole = Errors(*(_rms_distance(y[name], exact[name]) for y in (ours, stock)))
        if name in blocks and (path := blocks[name]) in inputs:
            median, far = _by_token(ours[path], stock[path], exact[path])
        layers.append(LayerErrors(name, whole, median, far))
    agree = [float((y.argmax(-1) == exact_logits.argmax(-1)).float().mean()) for y in (our_logits, stock_logits)]
    logits = _typical(our_logits, stock_logits, exact_logits)
    generated = _typical(_generated(model, input_ids), stock_steps, _last_steps(exact_logits, input_ids))
    return Accuracy(report, tuple(layers), logits, generated, (agree[0], agree[1]))


@torch.no_grad()
def repeated_for_fp8(model: Any, input_ids: Tensor) -> Tensor:
    """A batch of as many copies as it takes for each layer with `fp8_activations` to use them."""
    sizes: list[tuple[int, int]] = []  # each one's k and experts
    with ExitStack() as hooks:
        for module in filter(wants_fp8, model.modules()):
            note = module.register_forward_pre_hook(lambda m, args: sizes.append((args[1].shape[1], len(m.down_proj))))
            hooks.enter_context(note)
        _logits(model, input_ids[:, :1])
    copies = next(n for n in count(1) if all(uses_fp8(n * input_ids.numel(), *each, False) for each in sizes))
    return input_ids.repeat(copies, 1)


def forced_logits(model: Any, prompt: Tensor, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """The fp32 logits [batch, steps, vocabulary] from which `generate` is made to choose `tokens` [batch, steps].

    The model's generation config is set aside meanwhile, so nothing ends the call early or changes its kind.
    """

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, ids.shape[1] - prompt.shape[1], None], 0.0)

    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt) if attention_mask is None else attention_mask,
            max_new_tokens=tokens.shape[1],
            logits_processor=[force],
            output_logits=True,
            return_dict_in_generate=True,
        )
    finally:
        model.generation_config = own
    return torch.stack(output.logits, 1)


@torch.no_grad()
def cost(model: Any, before: Any, input_ids: Tensor) -> tuple[float, float]:
    """What quantising cost against `before` in fp32: the tokens' mean KL in nats, and how often the top-1 agrees."""
    ours = _logits(model, input_ids).float().log_softmax(-1)
    exact = _exact_logits(stock_twin(before), input_ids.to(before.device)).log_softmax(-1).to(ours.device)
    divergence = nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
    return float(divergence), float((ours.argmax(-1) == exact.argmax(-1)).float().mean())


def _exact_logits(twin: Any, input_ids: Tensor) -> Tensor:
    """Leaves the twin on its own loop over experts, the one implementation that every device has in fp32."""
    twin.set_experts_implementation("eager")
    with _widened_layer_by_layer(twin):
        return _logits(twin, input_ids)


def _logits(model: Any, input_ids: Tensor) -> Tensor:
    return model(input_ids=input_ids, use_cache=False).logits.flatten(0, -2)


def _generated(model: Any, input_ids: Tensor) -> Tensor:
    return forced_logits(model, *input_ids.tensor_split([_prompt_length(input_ids)], 1)).flatten(0, 1)


def _last_steps(logits: Tensor, input_ids: Tensor) -> Tensor:
    """The rows of `_logits` that `_generated` gives too."""
    return logits.unflatten(0, input_ids.shape)[:, _prompt_length(input_ids) - 1 : -1].flatten(0, 1)


def _prompt_length(input_ids: Tensor) -> int:
    return max(1, input_ids.shape[1] - _FORCED)


def _rows(output: Any) -> Tensor:
    return (output[0] if isinstance(output, tuple) else output).flatten(0, -2)


def _exact_output(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    with _widened(_tensors(module)):
        return _rows(module(*(arg.float() if arg.is_floating_point() else arg for arg in args)))


def _distances(y: Tensor, exact: Tensor) -> Tensor:
    return (y.float() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)


def _rms_distance(y: Tensor, exact: Tensor) -> float:
    """Each token counts the same: in a real model, a few huge values of one token would decide a whole tensor's L2."""
    return float(_distances(y, exact).square().mean().sqrt())


def _by_token(ours: Tensor, stock: Tensor, exact: Tensor) -> tuple[Errors, Errors]:
    """The median token's error, and the share of tokens that are far off. One NaN makes the median NaN."""
    errors = _distances(ours, exact), _distances(stock, exact)
    median = Errors(float(errors[0].median()), float(errors[1].median()))
    far = [float((~(error <= _FAR * median.stock)).float().mean()) for error in errors]
    return median, Errors(far[0], far[1], _FAR_SLACK)


def _typical(ours: Tensor, stock: Tensor, exact: Tensor) -> Errors:
    """A token that happens to be exact must not hide the others, so none counts as closer than fp32's rounding."""
    least = torch.finfo(torch.float32).eps
    return Errors(*(float(_distances(y, exact).clamp(min=least).log().mean().exp()) for y in (ours, stock)))


def _tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in chain(module.parameters(), module.buffers()) if tensor.is_floating_point()]


def _layers(model: nn.Module) -> list[nn.Module]:
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and any(map(is_experts, m.modules()))]
    return list(chain(*stacks))


def workspace(skeleton: nn.Module) -> int:
    """The bytes of the fp32 weights that `measure` holds at once: one layer's, and those outside the layers."""
    layers = [sum(tensor.numel() for tensor in _tensors(layer)) for layer in _layers(skeleton)]
    return 4 * (sum(tensor.numel() for tensor in _tensors(skeleton)) - sum(layers) + max(layers, default=0))


@contextmanager
def _widened(tensors: list[Tensor]) -> Iterator[None]:
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


@contextmanager
def _widened_layer_by_layer(model: nn.Module) -> Iterator[None]:
    """Makes the model fp32, each layer only while it runs, since a model that fits may not fit twice over."""
    layers = _layers(model)
    within = {id(tensor) for layer in layers for tensor in _tensors(layer)}
    with ExitStack() as hooks, ExitStack() as running, _widened([t for t in _tensors(model) if id(t) not in within]):
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda m, _: running.enter_context(_widened(_tensors(m))))
            )
            hooks.enter_context(layer.register_forward_hook(lambda *_: running.close()))
        yield
