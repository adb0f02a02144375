"""The `adapter` mode: a PEFT LoRA on both of the experts' projections, in one block and in a training step."""

from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from scripts.benchmark import harness, random_models
from scripts.benchmark.runner import Case

MODEL, RANK = "qwen3-30b", 16
TOKENS = (1, 24, 512, 4096)
FORMATS = (None, "int4")
TRAINED_LAYERS, TRAINED_TOKENS = 4, 2048
PARTS = ("layer", "train")
ERROR_LIMIT = 0.02  # of a block's output
GRADIENT_ERROR_LIMIT = 0.15  # each near-tie that routes otherwise adds to it


def _adapted(model: Any) -> Any:
    import peft

    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=RANK, target_modules=[], target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _layer(format: str | None, tokens: int) -> dict[str, float]:
    """PEFT makes fp32 factors, and `load_model` gives them the model's dtype. PEFT's code reads dense experts only."""
    from moe_layer import restore, swap
    from moe_layer.cli.timing import distinct_inputs

    model = random_models.build(MODEL, num_hidden_layers=1)
    inputs = [x[None] for x in distinct_inputs(tokens, model.config.hidden_size, harness.DEVICE, model.dtype)]
    block = model.model.layers[0].mlp
    swap(model, format=format)
    plain_us = harness.graph_us(block, inputs)
    _adapted(model).eval()
    row = {"fp32_us": harness.graph_us(block, inputs), "plain_us": plain_us}
    for name, factor in block.named_parameters():
        if "lora_" in name:
            factor.data = factor.data.to(inputs[0].dtype)
    row["us"] = harness.graph_us(block, inputs)
    if format is None:
        got = block(inputs[0])[0].float()
        restore(model)
        error = harness.within(harness.relative_error(got, block(inputs[0])[0].float()), ERROR_LIMIT)
        row |= {"peft_us": harness.graph_us(block, inputs), "error": error}
    return row | {"over_plain": round(row["us"] / plain_us, 2)}


def _steps(model: Any, ids: Tensor) -> tuple[float, Tensor]:
    """The milliseconds of a forward and a backward, and the gradients."""
    times = []
    for _ in range(15):
        model.zero_grad()
        start = harness.now_ms()
        model(ids, labels=ids).loss.backward()
        times.append(harness.now_ms() - start)
    return round(median(times[5:]), 1), torch.cat([w.grad.flatten() for w in model.parameters() if w.requires_grad])


def _train(format: str | None) -> dict[str, float]:
    from moe_layer import restore, swap

    base = random_models.build(MODEL, num_hidden_layers=TRAINED_LAYERS)
    swap(base, format=format)
    model, ids = _adapted(base).train(), random_models.tokens(base, TRAINED_TOKENS)
    with torch.enable_grad():
        ms, got = _steps(model, ids)
        if format is not None:
            return {"ms": ms}
        restore(base)
        stock_ms, want = _steps(model, ids)
    error = harness.within(((got - want).norm() / want.norm()).item(), GRADIENT_ERROR_LIMIT)
    return {"ms": ms, "stock_ms": stock_ms, "error": error}


def cases(parts: Sequence[str]) -> list[Case]:
    found = []
    for format in FORMATS:
        shape = f"{MODEL}, {format or 'bf16'}"
        found += [Case("adapter", "layer", shape, tokens, partial(_layer, format, tokens)) for tokens in TOKENS]
        found.append(Case("adapter", "train", shape, TRAINED_TOKENS, partial(_train, format)))
    return [case for case in found if case.name in parts]
