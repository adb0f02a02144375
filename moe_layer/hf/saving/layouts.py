"""How files hold packed experts, and how a config.json says so: in compressed-tensors' layout, or in gpt-oss's own."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from moe_layer.formats import Format, Fp8Block, Int4, Int8, Mxfp4, Nvfp4, Projection
from moe_layer.formats.base import chunks, scales_of
from moe_layer.formats.fp8_block import BLOCK
from moe_layer.formats.nibbles import join
from moe_layer.hf.recognising.plans import alternating

_MIXED = "mixed-precision"  # a format that has no decoder


def compressed(expert: Projection) -> list[dict[str, Tensor]]:
    """One expert's gate and up, or its other matrix, each as the tensors of a linear layer."""
    assert expert.format is not None
    plain = expert.format.to_plain(expert)
    halves = zip(*(tensor.chunk(plain.halves) for tensor in plain.tensors().values()), strict=True)
    return [_linear(plain.having(dict(zip(plain.tensors(), half, strict=True)))) for half in halves]


def _linear(plain: Projection) -> dict[str, Tensor]:
    data, scales = plain.weight.contiguous(), scales_of(plain)
    tensors: dict[str, Any] = {"weight_scale": scales.reshape(len(scales), -1), "bias": plain.bias}
    if isinstance(plain.format, Int4 | Int8):
        unsigned = data.view(torch.uint8) ^ 128 if isinstance(plain.format, Int8) else data
        tensors.update(weight_packed=unsigned.view(torch.int32), weight_shape=torch.tensor(plain.shape, device="cpu"))
    else:
        tensors["weight" if isinstance(plain.format, Fp8Block) else "weight_packed"] = data
    if plain.zeros is not None:
        tensors["weight_zero_point"] = join(plain.zeros.mT).contiguous().view(torch.int32).mT
    if isinstance(plain.format, Nvfp4):
        tensors.update(weight_scale=scales.view(torch.float8_e4m3fn), weight_global_scale=plain.global_scales)
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _scheme(format: Format) -> dict[str, Any]:
    """A config group, but for its targets."""
    size, tokens = getattr(format, "group_size", None), None
    weights = {"num_bits": format.bits, "type": "float", "symmetric": "zeros" not in format.planes, "dynamic": False}
    weights |= {"strategy": "group" if size else "channel", "group_size": size}
    if isinstance(format, Fp8Block):
        stored = "float-quantized"
        tokens = weights | {"dynamic": True, "strategy": "token"}
        if not format.per_row:
            weights |= {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
            tokens |= {"strategy": "group", "group_size": BLOCK}
    elif isinstance(format, Mxfp4):
        stored, weights["scale_dtype"] = "mxfp4-pack-quantized", "torch.uint8"
    elif isinstance(format, Nvfp4):
        stored = "nvfp4-pack-quantized"
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    else:
        stored, weights["type"] = "pack-quantized", "int"
    return {"format": stored, "weights": weights, "input_activations": tokens, "output_activations": None}


def compressed_config(owners: Mapping[Format, Collection[str]], merged: bool) -> dict[str, Any]:
    """`owners` are the names under which each format's experts are numbered.

    Experts that transformers has `merged` as it loads them are all decoded by the first group whose pattern says
    "experts", and without a global scale; others, under `dequantize=True`, by the first whose pattern does not.
    Where that would be wrong, it is led to a last group, which targets nothing and makes it raise.
    """
    guarded = len(owners) > 1 or (merged and Nvfp4() in owners)
    # What leads to the layers depends on the class that loads them, so it is left open unless it tells towers apart.
    head, *others = {re.split(r"\w+\.\d+\.", name)[0] for names in owners.values() for name in names}
    groups = []
    for format, names in owners.items():
        choices = "|".join(re.escape(name if others else name.removeprefix(head)) for name in names)
        pattern = rf"re:(.*\.)?({choices})\.\d+\."
        target = pattern.replace("experts", "expert[s]") if guarded and merged else pattern
        groups.append(_scheme(format) | {"targets": [target]})
    stored = {group["format"] for group in groups}
    if guarded:
        like = next((format for format in owners if not isinstance(format, Fp8Block)), Int8())  # FP8 needs no decoder
        target = f"re:^transformers would decode these {'experts' if merged else 'layers'} wrongly$"
        groups.append(_scheme(like) | {"format": _MIXED, "targets": [target]})
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _MIXED if len(stored) > 1 else stored.pop(),
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [],
    }


def gpt_oss(packed: Projection) -> dict[str, Tensor]:
    """All experts of an MXFP4 projection, with gate and up alternating, by the ends of their keys."""
    data = torch.cat([Mxfp4().to_plain(packed.select(run)).weight.cpu() for run in chunks(packed.weight)])
    tensors = {"blocks": data.unflatten(-1, (-1, 16)), "scales": scales_of(packed).mT, "bias": packed.bias}
    return {name: alternating(rows, packed.halves) for name, rows in tensors.items() if rows is not None}


def gpt_oss_config(dense: Collection[str]) -> dict[str, Any]:
    """`dense` are the experts modules that are not packed."""
    others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": [*others, *dense]}
