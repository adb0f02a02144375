"""Tiny quantised checkpoints. Each writer also gives the dense checkpoint that its own library decodes from it."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layer.formats import Fp8Block, Int4, Mxfp4
from moe_layer.hf.recognising import plans
from tests.checkpoint.files import edit_json
from tests.hf import tiny

SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "head_dim": 64}


def rewrite(folder, encode, quantization):
    """Replaces each projection by `encode(key, weight)`, which gives its stored tensors and its decoded value."""
    dense = shutil.copytree(folder, folder.with_name("decoded"))
    stored, decoded = {}, load_file(folder / "model.safetensors")
    for key, weight in list(decoded.items()):
        if key.endswith(("proj.weight", "experts.gate_up_proj", "experts.down_proj")) and (pair := encode(key, weight)):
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


def compressed_tensors(folder, preset, stored_format, **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(stored_format)

    def encode(key, weight):
        if arguments.strategy == "block":
            groups = weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
        elif arguments.strategy == "tensor":
            groups = weight.view(1, -1)
        else:
            groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
        parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        wide = {name: part.float() if part.dtype == torch.bfloat16 else part for name, part in parts.items()}
        stored = {key.removesuffix("weight") + name: part for name, part in parts.items()}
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


def words(values, order=range(8)):
    """[..., 8n] to int32 [..., n], whose nibble i holds column `order[i]` of its eight."""
    columns = values.unflatten(-1, (-1, 8))
    return sum(columns[..., column] << 4 * place for place, column in enumerate(order)).int()


def gptq_or_awq(folder, **quantization):
    """Random values, stored by the methods' published rules."""
    generator, size = torch.Generator().manual_seed(0), quantization["group_size"]

    def encode(key, weight):
        rows, depth = weight.shape
        values = torch.randint(16, (depth, rows), generator=generator)
        zeros = torch.randint(
            *(8, 9) if quantization.get("sym") else (1, 16), (depth // size, rows), generator=generator
        )
        scales = (torch.rand(zeros.shape, generator=generator) / 64).half()
        groups = torch.arange(depth, dtype=torch.int32) // size
        if quantization["quant_method"] == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": words(values, order), "qzeros": words(zeros, order)}
        else:
            offset = quantization.get("checkpoint_format") != "gptq_v2"
            parts = {"qweight": words(values.T).T, "qzeros": words(zeros - int(offset)), "g_idx": groups}
        stored = {key.removesuffix("weight") + name: part for name, part in (parts | {"scales": scales}).items()}
        return stored, ((values - zeros[groups]) * scales[groups].float()).T

    return rewrite(folder, encode, {"bits": 4, **quantization})


_fp8, _w4 = (partial(compressed_tensors, stored_format=name) for name in ("float-quantized", "pack-quantized"))
_gptq = partial(gptq_or_awq, quant_method="gptq")
# name -> writer, and the format in which its experts load
WRITERS = {
    "block fp8": (partial(transformers_fp8, blocks=(128, 128)), Fp8Block()),
    "block fp8, e8m0 scales": (partial(transformers_fp8, blocks=(128, 128), scale_fmt="ue8m0"), Fp8Block()),
    "tensor fp8": (partial(transformers_fp8, blocks=None), Fp8Block()),
    "compressed block fp8": (partial(_fp8, preset="FP8_BLOCK"), Fp8Block()),
    "compressed row fp8": (partial(_fp8, preset="FP8_DYNAMIC"), Fp8Block(per_row=True)),
    "compressed tensor fp8": (partial(_fp8, preset="FP8"), Fp8Block()),
    "w4a16": (partial(_w4, preset="W4A16"), Int4()),
    "w4a16 zero points": (partial(_w4, preset="W4A16_ASYM", group_size=32), Int4(group_size=32, zero_points=True)),
    "compressed mxfp4": (partial(compressed_tensors, preset="MXFP4A16", stored_format="mxfp4-pack-quantized"), Mxfp4()),
    "gptq": (partial(_gptq, group_size=128, sym=True), Int4()),
    "gptq zero points": (partial(_gptq, group_size=64, sym=False), Int4(group_size=64, zero_points=True)),
    "gptq v2": (partial(_gptq, group_size=32, sym=True, checkpoint_format="gptq_v2"), Int4(group_size=32)),
    "awq": (partial(gptq_or_awq, quant_method="awq", group_size=128, version="GEMM"), Int4(zero_points=True)),
    "gpt-oss": (gpt_oss_mxfp4, Mxfp4()),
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
