"""Humming's GEMMs as vLLM calls them, between vLLM's top-k and sort kernels and a combine of ours."""

import json
import site
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scripts.benchmark.harness import Forward, Layer, fastest, quantize_blocks
from scripts.benchmark.peers import FOLDER, vllm
from scripts.benchmark.peers.rows import combine

Options = dict[str, Any]

FP8 = {"dtype": "float8e4m3", "group_size": 128}
FP8_BY_TOKEN = {"dtype": "float8e4m3"}
INT4 = {"dtype": "uint4", "group_size": 128}
MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
# variant -> Humming's descriptions of the weights and of the activations, which by default keep their 16 bits
VARIANTS: dict[str, tuple[Options, Options]] = {
    "fp8": (FP8 | {"group_size_n": 128}, FP8),
    "int4": (INT4, {}),
    "mxfp4": (MXFP4, {}),
    "nvfp4": ({"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}, {}),
    "int4-a8": (INT4, FP8_BY_TOKEN),
    "mxfp4-a8": (MXFP4, FP8_BY_TOKEN),
}
SWIGLU = {"activation_type": "binary_split", "activation_impl": "(a / (1.f + expf(-a))) * b"}
INDEXED, GROUPED = "indexed", "grouped_contiguous"
EXPERTS_AT_ONCE = 8  # Humming's quantiser holds an int32 for each weight
LAST_TABLE_ROW = 65408


def _converted(variant: str, weight: Tensor) -> Any:
    """One projection of all experts, as a HummingLayer."""
    site.addsitedir(str(FOLDER))
    from humming.layer import HummingLayer

    experts, n, k = weight.shape
    with weight.device:
        gemm = HummingLayer(n, k, *map(dict, VARIANTS[variant]), num_experts=experts, torch_dtype=weight.dtype)
    schema = gemm.weight_schema
    for first in range(0, experts, EXPERTS_AT_ONCE):
        some = slice(first, first + EXPERTS_AT_ONCE)
        if variant == "fp8":
            values, scales = quantize_blocks(weight[some])
            tensors = {"weight": values.view(torch.int32), "weight_scale": scales}
        else:
            tensors = schema.quant_tensor(weight[some], schema, weight.dtype)
        for key, tensor in tensors.items():
            target = getattr(gemm, key).data[some]
            target.copy_(tensor.reshape(target.shape))
    gemm.transform()
    return gemm


def _layouts(tokens: int) -> list[str]:
    return [INDEXED, GROUPED] if tokens >= 512 else [INDEXED]


def _tuning(config: Any, layout: str, slots: int) -> Options:
    """The row of Humming's tuning table that serves this many slots. The whole table takes seconds to compute."""
    from humming.tune import get_heuristics_config

    steps = {1: 1, 4: 2, 1024: 8, 2048: 16, 4096: 32, 16384: 64}  # between the table's rows, up to so many slots
    step = next((step for most, step in steps.items() if slots <= most), 128)
    return get_heuristics_config(config, shape_m=min(slots + -slots % step, LAST_TABLE_ROW), gemm_type=layout)


def _path(layer: Layer, gemms: Sequence[Any], tokens: int, layout: str) -> Forward:
    from humming.forward import may_process_input

    experts, k, slots = len(layer.router), layer.top_k, tokens * layer.top_k
    tunings = [_tuning(gemm.humming_config, layout, slots) for gemm in gemms]
    blocks = [tuning["block_shape"][0] for tuning in tunings]
    order = torch.arange(slots, dtype=torch.int32, device=layer.router.device).view(tokens, k)

    def stage(index: int, a: Tensor, before: Options, **plan: object) -> Tensor:
        a, by_group, by_token = may_process_input(gemms[index].humming_config, a, **before)
        options = {"valid_shape_m": slots, "compute_config": {"gemm_type": layout}, "tuning_config": tunings[index]}
        return gemms[index](a, input_scale=by_token if by_group is None else by_group, **options, **plan)

    def indexed(x: Tensor) -> Tensor:
        weights, ids = vllm.route(layer, x)
        keys = ("sorted_ids", "expert_ids", "num_tokens_padded")
        plans = {block: dict(zip(keys, vllm.align(ids, block, experts), strict=True)) for block in set(blocks)}
        up = stage(0, x, {}, top_k=k, **plans[blocks[0]])
        return combine(stage(1, up, SWIGLU, **plans[blocks[1]]), weights)

    def grouped(x: Tensor) -> Tensor:
        weights, ids = vllm.route(layer, x)
        offsets, where = vllm.sort(ids, order, experts)
        up = stage(0, x, {"layout": "scatter", "scatter_idx": where}, expert_layout=offsets)
        return combine(stage(1, up, SWIGLU, expert_layout=offsets), weights, where)

    return indexed if layout == INDEXED else grouped


def _working_paths(layer: Layer, gemms: Sequence[Any], x: Tensor) -> Iterator[Forward]:
    """A shape may rule out the grouped layout. Any other failure fails the case."""
    for layout in _layouts(len(x)):
        try:
            forward = _path(layer, gemms, len(x), layout)
            forward(x)
        except Exception as error:
            if layout == INDEXED or isinstance(error, torch.OutOfMemoryError):
                raise
            traceback.print_exc()
        else:
            yield forward


def best_layout(variant: str, layer: Layer, tokens: int) -> Forward:
    """The weights are converted for each case: the card cannot hold the largest layer in every side's formats."""
    gemms, inputs = [_converted(variant, weight) for weight in (layer.gate_up, layer.down)], layer.inputs(tokens)
    return fastest(_working_paths(layer, gemms, inputs[0]), inputs)


def precompile(variant: str, one: Layer, experts: int, tokens: Sequence[int]) -> None:
    """Compile the kernels of a layer like `one`, which has a single expert, but with `experts`. No GEMM runs."""
    gemms = [_converted(variant, weight) for weight in (one.gate_up, one.down)]
    from humming.forward import may_process_input
    from humming.kernel.humming import HummingKernel

    first, second = (replace(gemm.humming_config, num_experts=experts) for gemm in gemms)
    for config in (first, second):
        for count in tokens:
            for layout in _layouts(count):
                tuning = _tuning(config, layout, count * one.top_k)
                HummingKernel.prepare_kernels(config.to_str(), json.dumps({"gemm_type": layout}), json.dumps(tuning))

    # Each of these compiles for every token count at once.
    x = one.inputs(1)[0]
    where = torch.arange(one.top_k, dtype=torch.int32, device=x.device)[None]
    rows, weights = x.repeat(one.top_k, 1), where.float()
    may_process_input(first, x)
    may_process_input(second, x.new_zeros(1, one.gate_up.shape[1]), **SWIGLU)
    combine(rows, weights)
    if GROUPED in _layouts(max(tokens)):
        may_process_input(first, x, layout="scatter", scatter_idx=where)
        combine(rows, weights, where)


fp8, int4, mxfp4, nvfp4 = (partial(best_layout, variant) for variant in ("fp8", "int4", "mxfp4", "nvfp4"))
int4_a8, mxfp4_a8 = (partial(best_layout, variant) for variant in ("int4-a8", "mxfp4-a8"))
