"""Tiny quantised checkpoints. Each writer also gives the dense checkpoint that its own library decodes from it."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layer.formats import Fp8Block, Int4, Int8, Mxfp4, Nvfp4
from moe_layer.hf.recognising import plans
from tests.checkpoint.files import edit_json
from tests.hf import tiny

SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "head_dim": 64}


def rewrite(folder, encode, quantization):
    """Replaces each projection by `encode(key, weight)`, which gives its stored tensors and its decoded value."""
    dense = shutil.copytree(folder, folder.with_name("decoded"))
    stored, decoded = {}, load_file(folder / "model.safetensors")
    for key, weight in list(decoded.items()):
        if key.endswith(
            ("proj.weight", "w1.weight", "w2.weight", "w3.weight", "experts.gate_up_proj", "experts.down_proj")
        ) and (pair := encode(key, weight)):
            parts, decoded[key] = pair
            stored |= parts
        else:
            stored[key] = weight
    for target, tensors in ((dense, decoded), (folder, stored)):
        contents = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(contents, target / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return dense


def transformers_fp8(folder, blocks, **options):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=blocks, **options)
    quantizer = SimpleNamespace(quantization_config=config)

    def encode(key, weight):
        parts = Fp8Quantize(quantizer).convert({key: weight})
        decoded = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        if blocks is None and ".experts." not in key:  # a plain linear layer's scale is a scalar
            parts[key + "_scale_inv"].squeeze_()
        return parts, decoded

    return rewrite(folder, encode, json.loads(config.to_json_string(use_diff=False)))


def e2m1_times(data, scales):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([data % 16, data // 16], -1).flatten(-2).long()
    values = torch.cat([magnitudes, -magnitudes])[codes]
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def compressed_tensors(folder, preset, stored_format, only="", **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(stored_format)

    def encode(key, weight):
        if only not in key:
            return None
        if arguments.strategy == "block":
            groups = weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
        elif arguments.strategy == "tensor":
            groups = weight.view(1, -1)
        else:
            groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        if preset.startswith("NVFP4"):
            # A power of two, so that the order of the products does not matter; and another for the gate.
            whole = 2 ** (generate_gparam(weight.min(), weight.max()).log2().floor() - 2 * ("gate" in key))
            state["weight_global_scale"] = whole
            state["weight_scale"], _ = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, whole)
        parts = compressor.compress(state, scheme)
        wide = {name: part.float() if part.dtype == torch.bfloat16 else part for name, part in parts.items()}
        stored = {key.removesuffix("weight") + name: part for name, part in parts.items()}
        if preset.startswith("NVFP4"):  # its own decoder rounds to bf16
            return stored, e2m1_times(parts["weight_packed"], parts["weight_scale"].float() / whole)
        return stored, compressor.decompress(wide, scheme)["weight"].float()

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=stored_format, quantization_status="compressed"
    )
    return rewrite(folder, encode, config.model_dump(mode="json"))


def gpt_oss_mxfp4(folder):
    """transformers quantises only on a GPU, so these are random bits."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)

    def encode(key, weight):
        if "experts" not in key:
            return None
        shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 123, shape, dtype=torch.uint8, generator=generator)
        return {key + "_blocks": blocks, key + "_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    return rewrite(folder, encode, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


def words(values, bits=4):
    """[..., n] to int32 [..., n * bits / 32], with the values running from the low bits up."""
    stream = (values[..., None] >> torch.arange(bits) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def gptq_or_awq(folder, changed=lambda key: {}, **quantization):
    """Random values, stored by the methods' published rules. `changed(key)` overrides the settings, or is None."""
    generator, quantization = torch.Generator().manual_seed(0), {"bits": 4, **quantization}

    def encode(key, weight):
        if changed(key) is None:
            return None
        (rows, depth), own = weight.shape, quantization | changed(key)
        bits, size, packing = own["bits"], own["group_size"] % (depth + 1), own.get("packing_format", "")
        groups = torch.arange(depth, dtype=torch.int32) // size
        groups = groups[torch.randperm(depth, generator=generator)] if own.get("desc_act") else groups
        values = torch.randint(2**bits, (depth, rows), generator=generator)
        zeros = torch.randint(1, 2**bits, (-(-depth // size), rows), generator=generator)
        if own.get("sym") or own.get("zero_point") is False:
            zeros.fill_(2 ** (bits - 1))
        lowest = -0.5 if packing else 0  # AutoRound's scales have either sign
        scales = ((torch.rand(zeros.shape, generator=generator) + lowest) / 2 ** (bits + 2)).half()
        if "awq" in own["quant_method"] + packing:
            order = torch.arange(rows).view(-1, 4, 2).mT.flatten()
            parts = {"qweight": words(values[:, order]), "qzeros": words(zeros[:, order])}
        else:
            offset = own.get("checkpoint_format") != "gptq_v2" and packing != "auto_round"
            parts = {"qweight": words(values.T, bits).T, "qzeros": words(zeros - int(offset), bits)}
            parts |= {} if packing else {"g_idx": groups}
        stored = {key.removesuffix("weight") + name: part for name, part in (parts | {"scales": scales}).items()}
        return stored, ((values - zeros[groups]) * scales[groups].float()).T

    return rewrite(folder, encode, quantization)


def modelopt(folder, algorithm, smoothed=False):
    """Random values, declared only beside the config, with scales for the activations and the KV cache."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape):
        return torch.rand(shape, generator=generator) + 0.5

    def encode(key, weight):
        (rows, depth), parts = weight.shape, {"input_scale": drawn()}
        if algorithm == "NVFP4":
            data = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, generator=generator)
            scale = drawn(rows, depth // 16).to(torch.float8_e4m3fn)
            parts["weight_scale_2"] = 2 ** -(4 + 2 * drawn()).round()  # so that its reciprocal is exact
            value = e2m1_times(data, scale.float() * parts["weight_scale_2"])
        elif algorithm == "W4A16_AWQ":
            codes = torch.randint(-8, 8, (rows, depth), generator=generator)
            data, scale = (codes[0::2] & 15 | codes[1::2] << 4).byte(), (drawn(rows, depth // 128) / 64).half().float()
            value = codes * scale.repeat_interleave(128, 1)
        else:
            scale = drawn(rows // 128, 1, depth // 128, 1) / 64 if algorithm == "FP8_PB_WO" else drawn() / 64
            data = (weight * 64).to(torch.float8_e4m3fn)
            value = (data.float().view(rows // 128, 128, -1, 128) * scale).view(rows, depth)
        if smoothed:
            parts["pre_quant_scale"] = drawn(depth).bfloat16()
            value = value * parts["pre_quant_scale"]
        parts |= {"weight": data, "weight_scale": scale} | ({"k_scale": drawn()} if "k_proj" in key else {})
        return {key.removesuffix("weight") + name: part for name, part in parts.items()}, value

    settings = {"quant_algo": algorithm, "group_size": 16 if algorithm == "NVFP4" else 128}
    dense = rewrite(folder, encode, None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return dense


def deepseek_v4(folder, fp4=True):
    """Scales are exponents under `.scale`. Routed experts are e2m1 in int8, or else FP8 in groups of 32."""
    generator = torch.Generator().manual_seed(0)

    def encode(key, weight):
        (rows, depth), routed = weight.shape, ".experts." in key
        grid = (rows, depth // 32) if routed else (-(-rows // 128), -(-depth // 128))
        scale = torch.randint(120, 123, grid, dtype=torch.uint8, generator=generator).view(torch.float8_e8m0fnu)
        if routed and fp4:
            data = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, generator=generator)
            data, value = data.view(torch.int8), e2m1_times(data, scale.float())
        else:
            data = (weight * 64).to(torch.float8_e4m3fn)
            spread = (
                scale.float().repeat_interleave(1 if routed else 128, 0).repeat_interleave(32 if routed else 128, 1)
            )
            value = data.float() * spread[:rows, :depth]
        return {key: data, key.removesuffix("weight") + "scale": scale}, value

    return rewrite(folder, encode, {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]})


def within(part, changes):
    return lambda key: changes if part in key else {}


_fp8, _packed, _int = (
    partial(compressed_tensors, stored_format=f"{name}-quantized") for name in ("float", "pack", "int")
)
_gptq = partial(gptq_or_awq, quant_method="gptq", group_size=128, sym=True)
_awq = partial(gptq_or_awq, quant_method="awq", group_size=128, version="GEMM")
_auto_round = partial(_gptq, quant_method="auto-round", packing_format="auto_round:auto_gptq")
_SHIFTED, _WIDE = {"sym": False, "group_size": 32}, {"bits": 8}
# name -> writer, and the format in which its experts load; or the cause for which they are expanded
WRITERS = {
    "block fp8": (partial(transformers_fp8, blocks=(128, 128)), Fp8Block()),
    "block fp8, e8m0 scales": (partial(transformers_fp8, blocks=(128, 128), scale_fmt="ue8m0"), Fp8Block()),
    "tensor fp8": (partial(transformers_fp8, blocks=None), Fp8Block()),
    "fp8 in blocks of 64": (partial(transformers_fp8, blocks=(64, 64)), "fp8 in blocks of 64 x 64"),
    "deepseek-v4": (deepseek_v4, Mxfp4()),
    "mxfp8": (partial(deepseek_v4, fp4=False), "fp8 in groups of 32"),
    "gpt-oss": (gpt_oss_mxfp4, Mxfp4()),
    "compressed block fp8": (partial(_fp8, preset="FP8_BLOCK"), Fp8Block()),
    "compressed row fp8": (partial(_fp8, preset="FP8_DYNAMIC"), Fp8Block(per_row=True)),
    "compressed tensor fp8": (partial(_fp8, preset="FP8"), Fp8Block()),
    "w4a16": (partial(_packed, preset="W4A16"), Int4()),
    "w4a16 zero points": (partial(_packed, preset="W4A16_ASYM", group_size=32), Int4(group_size=32, zero_points=True)),
    "w4a16 by row": (partial(_packed, preset="W4A16", strategy="channel", group_size=None), Int4()),
    "w4a16 in groups of 16": (partial(_packed, preset="W4A16", group_size=16), "int4 in groups of 16"),
    "w4afp8": (partial(_int, preset="W4A16"), Int4()),
    "w8a16": (partial(_packed, preset="W4A16", num_bits=8, group_size=64), Int8(group_size=64)),
    "w8a16 zero points": (partial(_packed, preset="W4A16_ASYM", num_bits=8), "int8 in groups of 128 with zero points"),
    "w8a8": (partial(_int, preset="W8A8"), Int8()),
    "w6a16": (partial(_packed, preset="W4A16", num_bits=6), "int6"),
    "compressed mxfp4": (partial(compressed_tensors, preset="MXFP4A16", stored_format="mxfp4-pack-quantized"), Mxfp4()),
    "compressed nvfp4": (partial(compressed_tensors, preset="NVFP4A16", stored_format="nvfp4-pack-quantized"), Nvfp4()),
    "gptq": (_gptq, Int4()),
    "gptq zero points": (partial(_gptq, group_size=64, sym=False), Int4(group_size=64, zero_points=True)),
    "gptq v2": (
        partial(_gptq, group_size=32, sym=False, checkpoint_format="gptq_v2"),
        Int4(group_size=32, zero_points=True),
    ),
    "gptq by row": (partial(_gptq, group_size=-1), Int4()),
    "gptq 8 bits": (partial(_gptq, bits=8), Int8(group_size=128)),
    "gptq dynamic": (
        partial(_gptq, changed=within("down", _SHIFTED), dynamic={"+:.*down": _SHIFTED}),
        Int4(group_size=32, zero_points=True),
    ),
    "gptq 4 and 8 bits": (
        partial(
            _gptq, sym=False, changed=within("down", _WIDE | {"sym": True}), dynamic={"+:.*down": _WIDE | {"sym": True}}
        ),
        Int8(group_size=128),
    ),
    "gptq 2 bits": (partial(_gptq, bits=2, sym=False), "int2"),
    "gptq 3 bits": (partial(_gptq, bits=3, sym=False), "int3"),
    "gptq act-order": (partial(_gptq, group_size=32, desc_act=True), "act-order"),
    "gptq dense expert": (partial(_gptq, changed=within("experts.2.", None)), "only some"),
    "awq": (_awq, Int4(zero_points=True)),
    "awq symmetric": (partial(_awq, zero_point=False), Int4()),
    "auto-round": (partial(_auto_round, changed=within("attn", _WIDE), extra_config={"attn": _WIDE}), Int4()),
    "auto-round zero points": (partial(_auto_round, sym=False, packing_format="auto_round"), Int4(zero_points=True)),
    "auto-round awq": (partial(_auto_round, sym=False, packing_format="auto_round:auto_awq"), Int4(zero_points=True)),
    "modelopt fp8": (partial(modelopt, algorithm="FP8"), Fp8Block()),
    "modelopt block fp8": (partial(modelopt, algorithm="FP8_PB_WO"), Fp8Block()),
    "modelopt nvfp4": (partial(modelopt, algorithm="NVFP4"), Nvfp4()),
    "modelopt int4": (partial(modelopt, algorithm="W4A16_AWQ"), Int4()),
    "modelopt awq": (partial(modelopt, algorithm="W4A16_AWQ", smoothed=True), "pre_quant_scale"),
}


def dense_checkpoint(tmp_path, model_type="qwen2_moe", **changes):
    sizes = SIZES | {"intermediate_size": 128} | changes
    model = tiny.model(model_type, **sizes)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in name:
            weight.data /= 2  # for the larger width
    model.bfloat16().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def checkpoints(tmp_path, writer, model_type="qwen2_moe", **changes):
    """A quantised checkpoint, and its decoded twin. Attention and the shared expert are quantised too."""
    folder = dense_checkpoint(tmp_path, "gpt_oss" if writer == "gpt-oss" else model_type, **changes)
    return folder, WRITERS[writer][0](folder)


def unfused_int8(model, folder):
    """Saves a model as llm-compressor would, with linear layers for each expert, and rounds its experts to match."""
    model.save_pretrained(folder, save_original_format=False)
    stored = load_file(folder / "model.safetensors")
    for path, module in model.named_modules():
        if not plans.is_experts(module) or f"{path}.down_proj" not in stored:
            continue
        plan = plans.layout(module)
        for name in (plan.gate_up, "down_proj"):
            del stored[f"{path}.{name}"]
            stored.pop(f"{path}.{name}_bias", None)
        linears = (["gate_proj", "up_proj"][-plan.halves :], ["down_proj"])
        for projection, names in zip(plans.weights_of(module, plan), linears, strict=True):
            size = projection.shape[1] // len(names)
            for half, name in enumerate(names):
                rows = slice(half, None, 2) if projection.interleaved else slice(half * size, (half + 1) * size)
                for expert, weight in enumerate(projection.weight.data[:, rows]):
                    stem, scale = f"{path}.{expert}.{name}.", weight.abs().amax(1, keepdim=True) / 127
                    stored |= {stem + "weight": (weight / scale).round().char(), stem + "weight_scale": scale}
                    weight.copy_(stored[stem + "weight"] * scale)
                    if plan.has_bias:
                        stored[stem + "bias"] = projection.bias.data[expert, rows]
    save_file({key: tensor.contiguous().clone() for key, tensor in stored.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=compressed("int-quantized", num_bits=8, group_size=None))


def compressed(stored_format="pack-quantized", **changes):
    weights = {"num_bits": 4, "type": "int", "group_size": 128} | changes
    return {"quant_method": "compressed-tensors", "format": stored_format, "config_groups": {"a": {"weights": weights}}}
