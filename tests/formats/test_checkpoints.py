"""Quantised checkpoints in, and packed files in and out. This also writes the table in docs/formats.md:

UPDATE_DOCS=1 pytest tests/formats/test_checkpoints.py -k table
"""

import json
import os
import random
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from moe_layer import MoEError, load_layer, load_model, quantize, save_layer
from moe_layer.checkpoint import load_share
from moe_layer.cli import main
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.formats import FORMATS, Fp8Block, Int4
from moe_layer.layer import select_experts
from tests.builders import FULL, make_layer
from tests.checkpoint.files import CONFIG, edit_json, edit_shard, join_file, snapshot, split_file
from tests.formats.cases import assert_same_bits, dense_twin, each_default, each_format

pytest.importorskip("transformers")
from moe_layer.hf.loading.model import load_stock
from tests.formats.writers import WRITERS, checkpoints, compressed, dense_checkpoint, rewrite, words

UP = "model.layers.1.mlp.experts.5.up_proj."


def edit(folder, changes):
    edit_shard(folder / "model.safetensors", changes, index=False)


PACKED = [writer for writer, (_, format) in WRITERS.items() if not isinstance(format, str)]
# The table's rows: a quantiser, and its writers by what they write.
QUANTISERS = {
    "transformers, DeepSeek, Qwen, MiniMax (`fp8`)": {
        "FP8 in blocks of 128": "block fp8", "FP8 by matrix": "tensor fp8", "FP4": "deepseek-v4",
        "MXFP8": "mxfp8", "FP8 in smaller blocks": "fp8 in blocks of 64",
    },
    "gpt-oss (`mxfp4`)": {"MXFP4": "gpt-oss"},
    "llm-compressor, Kimi (`compressed-tensors`)": {
        "FP8 by block": "compressed block fp8", "by row": "compressed row fp8", "by matrix": "compressed tensor fp8",
        "W4A16": "w4a16", "with zero points": "w4a16 zero points", "W4A16 by row": "w4a16 by row", "W4AFP8": "w4afp8",
        "W8A16": "w8a16", "W8A8": "w8a8", "MXFP4": "compressed mxfp4", "NVFP4": "compressed nvfp4",
        "groups of 16": "w4a16 in groups of 16", "8 bits with zero points": "w8a16 zero points", "other widths": "w6a16",
    },
    "GPTQModel, AutoGPTQ (`gptq`)": {
        "4 bits": "gptq", "with zero points": "gptq zero points", "`gptq_v2`": "gptq v2", "`dynamic`": "gptq dynamic",
        "8 bits": "gptq 8 bits", "4 beside 8 bits": "gptq 4 and 8 bits", "2 bits": "gptq 2 bits",
        "3 bits": "gptq 3 bits", "act-order": "gptq act-order", "one expert dense": "gptq dense expert",
    },
    "AutoAWQ (`awq`)": {"GEMM": "awq", "symmetric": "awq symmetric"},
    "AutoRound (`auto-round`)": {
        "GPTQ's packing": "auto-round", "AWQ's": "auto-round awq", "its own": "auto-round zero points",
    },
    "ModelOpt (`modelopt`)": {
        "FP8 by matrix": "modelopt fp8", "by block": "modelopt block fp8", "NVFP4": "modelopt nvfp4",
        "INT4": "modelopt int4", "with a `pre_quant_scale`": "modelopt awq",
    },
}  # fmt: skip


def test_the_table_in_the_docs_is_true():
    """The two tests below hold each writer to the format that WRITERS gives it."""
    columns = [*FORMATS, "Expanded"]
    lines = [
        f"| Quantiser (`quant_method`) | {' | '.join(f'`{name}`' for name in FORMATS)} | Expanded |",
        "|---" * 7 + "|",
    ]
    for quantiser, writers in QUANTISERS.items():
        loads_as = {label: getattr(WRITERS[writer][1], "name", "Expanded") for label, writer in writers.items()}
        cells = (", ".join(label for label in writers if loads_as[label] == column) for column in columns)
        lines.append(f"| {quantiser} | {' | '.join(cells)} |")
    docs, made = Path(__file__).parents[2] / "docs" / "formats.md", "\n".join(lines) + "\n"
    text = docs.read_text(encoding="utf-8")
    table = re.search(r"<!-- table of quantisers -->\n(.*?)<!-- end of table -->", text, re.S)
    if os.environ.get("UPDATE_DOCS") == "1":
        docs.write_text(text[: table.start(1)] + made + text[table.end(1) :], encoding="utf-8")
    else:
        assert table[1] == made


@pytest.mark.parametrize("writer", [writer for writer in WRITERS if writer not in PACKED])
def test_what_no_format_holds_is_expanded_with_a_warning(writer, tmp_path, monkeypatch):
    folder, decoded = checkpoints(tmp_path, writer)
    with pytest.warns(UserWarning, match=f"because .*{WRITERS[writer][1]}.* take 3.15 MB; .*format=") as caught:
        assert_same_bits(load_layer(folder, 1, dtype=torch.float32), load_layer(decoded, 1, dtype=torch.float32))
    assert len(caught) == 1
    monkeypatch.setenv("MOE_LAYER_STRICT", "1")
    with pytest.raises(UnsupportedError, match=f"{WRITERS[writer][1]}.*MOE_LAYER_STRICT"):
        load_layer(folder, 1)
    suggested = re.search(r'format="(\w+)"', str(caught[0].message))[1]
    assert_same_bits(*(load_layer(each, 1, format=suggested, dtype=torch.float32) for each in (folder, decoded)))


@pytest.mark.parametrize("writer", PACKED)
def test_decoding_matches_the_writers_own(writer, tmp_path):
    folder, decoded = checkpoints(tmp_path, writer)
    ours, theirs = load_layer(folder, 1, dtype=torch.float32), load_layer(decoded, 1, dtype=torch.float32)
    assert ours.experts.format == WRITERS[writer][1]
    torch.testing.assert_close(
        *([p.tensors() for p in w] for w in (dense_twin(ours.experts), theirs.experts._weights())), rtol=0, atol=0
    )
    assert_same_bits(ours.router, theirs.router)
    if ours.shared is not None:
        assert_same_bits(ours.shared, theirs.shared)
    layer = load_layer(folder, 1)
    assert layer.experts.dtype == layer.router.weight.dtype == torch.bfloat16
    share = load_share(folder, 1, lambda count: range(1, count - 1), dtype=None, revision=None)
    layer.experts = select_experts(layer.experts, range(1, layer.config.num_experts - 1))
    assert_same_bits(share, layer)


@pytest.mark.parametrize("writer", ["block fp8", "awq", "gptq", "gpt-oss"])
def test_a_checkpoint_loads_to_the_same_bits_on_any_device(device, writer, tmp_path):
    folder, _ = checkpoints(tmp_path, writer)
    layer = load_layer(folder, 1, device=device)
    assert {tensor.device.type for tensor in layer.state_dict().values()} == {device}
    assert_same_bits(layer.experts, load_layer(folder, 1).experts)


def test_ragged_fp8_blocks(tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 320, "moe_intermediate_size": 192, "num_experts": 2}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | sizes | {"quantization_config": quantization}))
    scales = {"gate": [[1.0] * 3, [2] * 3], "up": [[4.0] * 3, [8] * 3], "down": [[1.0, 2], [3, 4], [5, 6]]}
    tensors = {"model.layers.0.mlp.gate.weight": torch.ones(2, 320).bfloat16()}
    for expert in range(2):
        for part, values in scales.items():
            key = f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"
            tensors[key] = torch.ones((320, 192) if part == "down" else (192, 320)).to(torch.float8_e4m3fn)
            tensors[key + "_scale_inv"] = torch.tensor(values)
    save_file(tensors, tmp_path / "model.safetensors")
    layer = load_layer(tmp_path)
    rows = torch.tensor([1.0] * 128 + [2] * 64 + [4] * 128 + [8] * 64)
    assert torch.equal(layer.experts.dequantize("gate_up_proj"), rows[:, None].expand(2, -1, 320))
    assert layer.experts.dequantize("down_proj")[1, [127, 128, 319]][:, [127, 128]].tolist() == scales["down"]
    assert not layer(torch.zeros(320, dtype=torch.bfloat16)).any()


def test_fused_fp8_experts_and_an_unquantised_layer(tmp_path):
    """As transformers saves them when it keeps its own layout."""
    folder, _ = checkpoints(tmp_path, "block fp8")
    layer, tensors = load_layer(folder, 1), load_file(folder / "model.safetensors")
    changes = {key: None for key in tensors if ".experts." in key}
    for name in ("gate_up_proj", "down_proj"):
        changes[f"model.layers.1.mlp.experts.{name}"] = getattr(layer.experts, name)
        changes[f"model.layers.1.mlp.experts.{name}_scale_inv"] = getattr(layer.experts, name + "_scales")
        changes[f"model.layers.0.mlp.experts.{name}"] = layer.experts.dequantize(name).bfloat16()
    edit(folder, changes)
    assert_same_bits(load_layer(folder, 1), layer)
    assert load_layer(folder, 0).experts.format is None


@pytest.mark.parametrize(("model_type", "width"), [("llama4_text", 256), ("gpt_oss", 128), ("granitemoe", 192)])
def test_fused_fp8_that_is_transposed_interleaved_or_ragged(model_type, width, tmp_path, recwarn):
    def encode(key, weight):
        if weight.ndim == 3:
            data, (rows, depth) = weight.to(torch.float8_e4m3fn), weight.shape[1:]
            scales = torch.arange(8 * -(-rows // 128) * -(-depth // 128)).view(8, -(-rows // 128), -1) + 1.0
            spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :rows, :depth]
            return {key: data, key + "_scale_inv": scales}, data.float() * spread

    folder = dense_checkpoint(tmp_path, model_type, intermediate_size=width)
    if model_type == "granitemoe":
        load_stock(folder, "cpu", None).save_pretrained(folder, save_original_format=False)
    decoded = rewrite(folder, encode, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    ours, theirs = (load_layer(each, 1, dtype=torch.float32).experts for each in (folder, decoded))
    assert ours.format == (Fp8Block() if model_type == "llama4_text" else None)
    for actual, wanted in zip(ours._weights(), theirs._weights(), strict=True):
        assert torch.equal(actual.dequantize(), wanted.weight)
    assert any("spans gate and up" in str(each.message) for each in recwarn) == (model_type == "granitemoe")


@pytest.mark.parametrize("stored", [8, 0, "empty", None])
def test_symmetric_gptq_has_its_zero_in_the_middle_whatever_it_stores(stored, tmp_path):
    folder, _ = checkpoints(tmp_path, "gptq")
    layer, zeros = load_layer(folder, 1), {"empty": torch.empty(0), None: None}
    edit(folder, {UP + "qzeros": zeros[stored] if stored in zeros else words(torch.full((2, 128), stored))})
    assert_same_bits(load_layer(folder, 1), layer)


def test_groups_that_end_short_stay_packed(tmp_path):
    folder, decoded = checkpoints(tmp_path, "gptq", moe_intermediate_size=192)
    ours, theirs = (load_layer(each, 1, dtype=torch.float32).experts for each in (folder, decoded))
    assert ours.format == Int4(group_size=64) and torch.equal(ours.dequantize("down_proj"), theirs.down_proj)


def test_fp4_under_its_own_dtype(tmp_path):
    folder, _ = checkpoints(tmp_path, "deepseek-v4")
    layer, (header, body) = load_layer(folder, 1), split_file((folder / "model.safetensors").read_bytes())
    header[UP + "weight"] |= {"dtype": "F4", "shape": [128, 256]}
    (folder / "model.safetensors").write_bytes(join_file(header, body))
    assert_same_bits(load_layer(folder, 1), layer)


@pytest.mark.parametrize("spelling", [r"block_sparse_moe.experts.\1.{}", r"mlp.experts.\1.{}", r"mlp.experts.{}.\1"])
def test_experts_that_a_quantiser_renamed(spelling, tmp_path):
    folder, _ = checkpoints(tmp_path, "gptq", "mixtral")
    layer, model, tensors = load_layer(folder, 1), load_model(folder), load_file(folder / "model.safetensors")
    for old, new in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
        pattern = rf"block_sparse_moe\.experts\.(\d+)\.{old}"
        tensors = {re.sub(pattern, spelling.format(new), key): tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    assert_same_bits(load_layer(folder, 1), layer)
    assert_same_bits(load_model(folder), model)


def test_fused_scales_beside_separate_weights(tmp_path):
    folder, _ = checkpoints(tmp_path, "block fp8", moe_intermediate_size=256)
    layer, stem = load_layer(folder, 1), "model.layers.1.mlp.experts."
    changes = {key: None for key in load_file(folder / "model.safetensors") if key.startswith(stem) and "scale" in key}
    for name in ("gate_up_proj", "down_proj"):
        changes[f"{stem}{name}_scale_inv"] = getattr(layer.experts, name + "_scales")
    edit(folder, changes)
    assert_same_bits(load_layer(folder, 1), layer)
    edit(folder, {stem + "down_proj_scale_inv": torch.ones(7, 2, 2)})
    with pytest.raises(CheckpointError, match=r"down_proj_scale_inv .* not 8 matrices"):
        load_layer(folder, 1)


DEFECTS = [
    ("block fp8", {UP + "weight_scale_inv": None}, UP + "weight_scale_inv is missing"),
    ("block fp8", {UP + "weight_scale_inv": torch.ones(2, 1)}, r"weight_scale_inv .*needs \[1, 2\]"),
    ("block fp8", {UP + "weight": torch.ones(128, 256).char()}, UP + "weight .*int8"),
    ("block fp8", {UP + "weight_scale_2": torch.ones(())}, f"Unexpected tensor {UP}weight_scale_2"),
    ("block fp8", {UP + "weight_zero_point": torch.ones(1, 2)}, f"Unexpected tensor {UP}weight_zero_point"),
    ("modelopt nvfp4", {UP + "weight_scale_2": None}, UP + "weight_scale_2 is missing"),
    ("modelopt nvfp4", {UP + "svdquant_lora_a": torch.ones(2, 256)}, "Unexpected tensor .*svdquant_lora_a"),
    ("w4afp8", {UP + "weight": torch.full((128, 256), 8).char()}, "beyond the 4 bits"),
    ("w4a16", {UP + "weight": torch.ones(128, 256)}, "is stored too"),
    ("gptq zero points", {UP + "qzeros": None}, UP + "qzeros is missing"),
    ("gptq act-order", {UP + "g_idx": None}, UP + "g_idx is missing"),
    ("w4a16", {UP + "weight_scale": None}, UP + "weight_scale is missing"),
    ("w4a16", {UP + "weight_zero_point": torch.ones(16, 2).int()}, f"Unexpected tensor {UP}weight_zero_point"),
    ("w4a16 zero points", {UP + "weight_zero_point": None}, UP + "weight_zero_point is missing"),
    ("gptq", {UP + "g_idx": torch.arange(256).int() % 3}, UP + "g_idx .*not one of the 2"),
    ("gptq", {UP + "qzeros": torch.ones(2, 16).int()}, UP + "qweight .*zero points are not 8"),
    ("gptq", {UP + "bias": torch.ones(128).half()}, f"Unexpected tensor {UP}bias"),
    ("awq", {UP + "qweight": None}, UP + "qweight is missing"),
    ("gpt-oss", {"model.layers.1.mlp.experts.down_proj_scales": None}, "down_proj_scales is missing"),
]


@pytest.mark.parametrize(("writer", "changes", "message"), DEFECTS, ids=range(len(DEFECTS)))
def test_a_defect_is_named_and_changes_nothing(writer, changes, message, tmp_path, capsys):
    folder, _ = checkpoints(tmp_path, writer)
    edit(folder, changes)
    (tmp_path / "out").mkdir()
    before = snapshot(tmp_path)
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        load_layer(folder, 1)
    with pytest.raises((CheckpointError, UnsupportedError), match="Unexpected" if "Unexpected" in message else message):
        load_model(folder)
    assert main(["pack", str(folder), str(tmp_path / "out")]) == 2
    assert snapshot(tmp_path) == before


def test_what_we_do_not_need_is_ignored(tmp_path):
    for writer, extra in (
        ("gptq", {UP + "bias": torch.zeros(128)}),
        ("tensor fp8", {UP + "input_scale": torch.ones(())}),
    ):
        folder, _ = checkpoints(tmp_path / writer, writer)
        layer, model = load_layer(folder, 1), load_model(folder)
        edit(
            folder,
            extra | {key.replace("mlp.experts.5.up", "self_attn.o"): value.clone() for key, value in extra.items()},
        )
        assert_same_bits(load_model(folder), model)
        assert_same_bits(load_layer(folder, 1), layer)


REFUSED = [
    ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ({"load_in_8bit": False, "load_in_4bit": True}, "bitsandbytes"),
    ({"quant_method": "hqq"}, "hqq"),
    ({"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin"}, "marlin"),
    ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotations"),
    ({"quant_method": "gptq", "bits": 4, "adapter": {"name": "lora"}}, "adapter"),
    ({"quant_method": "awq", "group_size": 128, "version": "gemv"}, "version is 'gemv'"),
    ({"quant_method": "auto-round", "packing_format": "auto_round:fake"}, "packing_format"),
    ({"quant_method": "auto-round", "packing_format": "auto_round", "data_type": "mx_int"}, "mx_int"),
    (compressed("marlin-24"), "marlin-24"),
    (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config.*rotations"),
]


def test_what_we_cannot_decode_is_refused_by_name(tmp_path):
    def assert_refused(path, message):
        for load in (lambda: load_layer(path, 1), lambda: load_model(path)):
            with pytest.raises(UnsupportedError, match=message):
                load()

    configs = [({"quantization_config": table}, message) for table, message in REFUSED]
    for changes, message in [*configs, ({"quantization": {"bits": 4, "group_size": 64}}, "MLX")]:
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        assert_refused(tmp_path, message)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "model.gguf").touch()
    assert_refused(tmp_path, "GGUF")
    (tmp_path / "config.json").unlink()
    for path in (tmp_path, tmp_path / "model.gguf"):
        assert_refused(path, "GGUF")


def test_any_quantization_config_loads_or_raises_our_error(tmp_path):
    folder, _ = checkpoints(tmp_path, "gptq")
    rng, values = random.Random(0), [None, True, 4, 32, -1, 1.5, "gptq", "awq", "fp8", "mxfp4", [], [128], {}, {"a": 1}]
    outcomes = set()
    for _ in range(300):
        good = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
        quantization = json.loads(json.dumps(rng.choice([good, compressed(), rng.choice(REFUSED)[0]])))
        table = rng.choice([quantization, quantization.get("config_groups", {}).get("a", {}).get("weights", {"x": 0})])
        table[rng.choice(list(table))] = rng.choice(values)
        edit_json(folder / "config.json", quantization_config=quantization)
        try:
            outcomes.add(type(load_layer(folder, 1).experts.format))
        except MoEError as error:
            outcomes.add(type(error))
    assert {Int4, UnsupportedError, CheckpointError} <= outcomes


@each_format
def test_a_packed_file_gives_the_layer_back(device, format, tmp_path):
    layer = quantize(
        make_layer(device, torch.float16, hidden_size=256, intermediate_size=128, **FULL), format
    ).bfloat16()
    save_layer(layer, tmp_path / "a.safetensors")
    again = load_layer(tmp_path / "a.safetensors", device=device)
    assert (again.experts.format, again.experts.dtype) == (format, torch.bfloat16)
    assert_same_bits(again, layer)
    assert_same_bits(load_layer(tmp_path / "a.safetensors", dtype=torch.float32).experts, layer.float().experts)


def test_files_hold_the_plain_layout(tmp_path):
    layer, path = quantize(make_layer("cpu"), Int4(group_size=32, zero_points=True)), tmp_path / "a.safetensors"
    save_layer(layer, path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert json.loads(metadata["moe_layer"])["weight_format"] == {"name": "int4", "group_size": 32, "zero_points": True}
    tensors = load_file(path)
    data, scales, zeros = (tensors["experts.down_proj" + suffix] for suffix in ("", "_scales", "_zeros"))
    values = torch.stack([data % 16, data // 16], -1).view(16, 128, 2, 32).float()
    assert torch.equal(
        ((values - zeros[..., None]) * scales[..., None]).flatten(2), dense_twin(layer.experts).down.weight
    )
    del tensors["experts.down_proj_scales"]
    save_file(tensors, tmp_path / "b.safetensors", metadata)
    with pytest.raises(CheckpointError, match=r"experts\.down_proj_scales is missing"):
        load_layer(tmp_path / "b.safetensors")


@each_default
@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss"])
def test_quantising_while_reading_equals_quantize(format, model_type, tmp_path):
    folder = dense_checkpoint(tmp_path, model_type)
    wanted = quantize(load_layer(folder, 1), format)
    assert main(["pack", str(folder), str(tmp_path / "out"), "--format", format.name]) == 0
    for layer in (load_layer(folder, 1, format=format.name), load_layer(tmp_path / "out", 1)):
        assert_same_bits(layer, wanted)


def test_pack_keeps_or_converts_a_quantised_checkpoint(tmp_path, capsys):
    folder, _ = checkpoints(tmp_path, "compressed row fp8")
    stored, out = load_layer(folder, 1), str(tmp_path / "out")
    for options, format in [
        ("", Fp8Block(per_row=True)),
        ("--format fp8_block", Fp8Block(per_row=True)),
        ("--format int4 --group-size 64 --zero-points", Int4(group_size=64, zero_points=True)),
    ]:
        assert main(["pack", str(folder), out, *options.split()]) == 0
        assert_same_bits(load_layer(out, 1), quantize(stored, format))
    for options, message in [
        ("--per-row", "--per-row needs --format"),
        ("--format mxfp4 --zero-points", "zero_points"),
    ]:
        assert main(["pack", str(folder), out, *options.split()]) == 2
        assert message in capsys.readouterr().err
