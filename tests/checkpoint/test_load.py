import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layer import load_layer, settings
from moe_layer.checkpoint import Checkpoint, model_names, read_config
from moe_layer.errors import CheckpointError, InputError, MoEError, UnsupportedError
from tests.checkpoint.files import (
    CONFIG,
    EXPERTS,
    HIDDEN,
    INDEX,
    ROOT,
    WIDTH,
    assert_same_layer,
    edit_json,
    edit_shard,
    expert_tensors,
    join_file,
    snapshot,
    split_file,
)

UP = "model.layers.1.mlp.experts.10.up_proj.weight"
ROUTER = "model.layers.1.mlp.gate.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1000\n"


def test_experts_load_in_numeric_order_across_shards(folder, device):
    layer = load_layer(folder, layer_index=1, device=device)
    ids = torch.arange(EXPERTS, device=device).view(-1, 1, 1)
    assert {(t.device.type, t.dtype) for t in layer.state_dict().values()} == {
        (torch.device(device).type, torch.bfloat16)
    }
    assert (layer.experts.gate_up_proj[:, :WIDTH] == ids).all()
    assert (layer.experts.gate_up_proj[:, WIDTH:] == ids + 0.25).all()
    assert (layer.experts.down_proj == ids + 0.5).all()


def fp8_with_a_scale_dropped(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    edit_shard(folder / "b.safetensors", {UP: torch.ones(WIDTH, HIDDEN).to(torch.float8_e4m3fn)})


def in_shard(name, changes, **options):
    return lambda folder: edit_shard(folder / f"{name}.safetensors", changes, **options)


def in_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def resize(name, by):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size + by)


def index_points_to(name):
    return lambda folder: edit_json(folder / INDEX, weight_map={UP: name})


DEFECTS = {
    "tensor dropped": (in_shard("b", {UP: None}), f"{UP} is missing"),
    "tensor only in the index": (in_shard("b", {UP: None}, index=False), f"b.safetensors: the tensor {UP} is missing"),
    "router dropped": (in_shard("a", {ROUTER: None}), f"{ROUTER} is missing"),
    "expert added": (in_shard("b", expert_tensors(1, 12)), r"Unexpected tensor \S+experts\.12\."),
    "expert added, not to the index": (in_shard("b", expert_tensors(1, 12), index=False), r"experts\.12\."),
    "stray scale": (in_shard("b", {f"{UP}_scale_inv": torch.ones(1, 1)}), f"Unexpected tensor {UP}_scale_inv"),
    "scale dropped": (fp8_with_a_scale_dropped, "weight_scale_inv is missing"),
    "undeclared fp8": (in_shard("b", {UP: torch.ones(WIDTH, HIDDEN).to(torch.float8_e4m3fn)}), f"{UP} .*float8"),
    "transposed": (in_shard("b", {UP: torch.ones(HIDDEN, WIDTH)}), rf"{UP} .*\[16, 24\].*needs \[24, 16\]"),
    "cut in the data": (resize("b.safetensors", -1), "b.safetensors is cut short"),
    "cut in the header": (lambda folder: os.truncate(folder / "b.safetensors", 99), "b.safetensors is cut short"),
    "empty": (lambda folder: os.truncate(folder / "b.safetensors", 0), "b.safetensors is cut short"),
    "too long": (resize("b.safetensors", 1), "b.safetensors is too long"),
    "shard gone": (lambda folder: (folder / "b.safetensors").unlink(), "b.safetensors is missing"),
    "index gone": (lambda folder: (folder / INDEX).unlink(), f"neither model.safetensors nor {INDEX}"),
    "config gone": (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    "LFS shard": (lambda folder: (folder / "b.safetensors").write_text(LFS_POINTER), "b.safetensors is a Git LFS"),
    "LFS index": (lambda folder: (folder / INDEX).write_text(LFS_POINTER), f"{INDEX} is a Git LFS"),
    "index leads up": (index_points_to("../model/b.safetensors"), "outside its folder, to ../model/b"),
    "index leads up on Windows": (index_points_to("..\\b.safetensors"), "outside its folder"),
    "index is absolute": (lambda folder: index_points_to(str(folder / "b.safetensors"))(folder), "outside its folder"),
    "index without a map": (lambda folder: edit_json(folder / INDEX, weight_map=[]), f"{INDEX} needs a 'weight_map'"),
    "config cut": (resize("config.json", -1), "config.json is not valid JSON"),
    "unknown family": (in_config(model_type="llama"), "config.json: unknown family.*'llama'.*mixtral"),
    "fewer experts in the config": (in_config(num_experts=11), rf"{ROUTER} .*needs \[11, 16\]"),
    "synonyms disagree": (in_config(num_local_experts=8), "num_experts is 12.*num_local_experts is 8"),
    "null": (in_config(num_experts_per_tok=None), "config.json: num_experts_per_tok"),
    "flag as text": (in_config(norm_topk_prob="false"), "config.json: .*'false'"),
    "unknown activation": (in_config(hidden_act="tanh"), "config.json: hidden_act is tanh"),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_a_defect_is_named_and_changes_nothing(folder, defect):
    damage, message = DEFECTS[defect]
    damage(folder)
    before, random_state = snapshot(folder), torch.get_rng_state()
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        load_layer(folder, layer_index=1)
    assert snapshot(folder) == before
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer_index": 0}, r"Layer 0 .* is dense.*\[1, 2\]"),
        ({"layer_index": 3}, "has layers 0 to 2"),
        ({"layer_index": -1}, "has layers 0 to 2"),
        ({"layer_index": "1"}, "must be an int"),
        ({}, r"\[1, 2\]. Choose one with layer_index"),
        ({"layer_index": 1, "dtype": torch.int8}, "int8"),
        ({"layer_index": 1, "revision": "main"}, "Hub names only"),
    ],
)
def test_bad_arguments_are_named(folder, options, message):
    with pytest.raises(MoEError, match=message):
        load_layer(folder, **options)


def test_bad_sources_are_named(tmp_path):
    with pytest.raises(CheckpointError, match="absent does not exist"):
        load_layer(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="Expected a path"):
        load_layer(None)
    with pytest.raises(CheckpointError, match=r"qwen3-31b is neither.*qwen3-30b"):
        read_config("qwen3-31b")


def test_a_layer_that_is_absent_is_not_taken_for_dense(folder):
    edit_json(folder / "config.json", num_hidden_layers=4)
    with pytest.raises(CheckpointError, match=r"layer 3 is missing.*model\.layers\.3\.mlp\.gate\.weight"):
        Checkpoint(folder).moe_layers()


def test_any_file_of_a_checkpoint_names_it(folder):
    for name in ("config.json", INDEX, "c.safetensors"):
        assert_same_layer(load_layer(folder / name, layer_index=2), load_layer(str(folder), layer_index=2))
        assert read_config(folder / name) == read_config(folder)


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model.", "backbone."])
def test_prefixes(folder, prefix):
    expected = load_layer(folder, layer_index=2)
    tensors = {prefix + key.removeprefix("model."): t for key, t in load_file(folder / "c.safetensors").items()}
    save_file(tensors | {"vision.layers.2.mlp.gate.weight": torch.ones(1)}, folder / "model.safetensors")
    assert_same_layer(load_layer(folder, layer_index=2), expected)


def test_misaligned_data_loads(folder):
    expected, path = load_layer(folder, layer_index=2), folder / "c.safetensors"
    header, body = split_file(path.read_bytes())
    for padding in ("", " "):  # one of the two leaves the data at an odd offset
        path.write_bytes(join_file(header | {"__metadata__": {"padding": padding}}, body))
        assert_same_layer(load_layer(folder, layer_index=2), expected)


def test_a_file_that_changes_during_a_load_is_refused(folder):
    tensor = Checkpoint(folder).tensors[UP]
    edit_shard(folder / "b.safetensors", {"other": torch.ones(3)})
    with pytest.raises(CheckpointError, match=r"b\.safetensors changed"):
        tensor.read()


def test_dtype_leaves_the_selection_bias_and_a_wide_router_in_float32(folder):
    bias, router = 7 + 0.005 * torch.arange(EXPERTS), torch.full((EXPERTS, HIDDEN), 1.0001)
    edit_shard(folder / "a.safetensors", {ROUTER: router, "model.layers.1.mlp.gate.e_score_correction_bias": bias})
    in_config(model_type="glm4_moe", n_routed_experts=EXPERTS, n_shared_experts=0)(folder)
    layer = load_layer(folder, layer_index=1, dtype=torch.float16, batch_invariant=True)
    assert layer.batch_invariant
    assert layer.experts.gate_up_proj.dtype == torch.float16
    assert torch.equal(layer.router.selection_bias, bias)
    assert torch.equal(layer.router.weight, router)
    assert layer.router(torch.zeros(1, HIDDEN, dtype=torch.float16))[0].tolist() == [[11, 10]]


def test_a_configs_extension_may_be_in_capitals(folder):
    (folder / "OTHER.JSON").write_text(json.dumps(CONFIG))
    assert_same_layer(load_layer(folder / "OTHER.JSON", layer_index=1), load_layer(folder, layer_index=1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("nested", [False, True])
def test_config_as_editors_save_it(folder, encoding, nested):
    expected = load_layer(folder, layer_index=1)
    config = {"model_type": "wrapper", "hidden_size": 99, "text_config": CONFIG} if nested else CONFIG
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding=encoding, newline="\r\n")
    assert_same_layer(load_layer(folder, layer_index=1), expected)


def test_the_config_of_a_quantised_model_can_be_read(folder):
    expected = read_config(folder)
    fp8_with_a_scale_dropped(folder)
    assert read_config(folder) == expected


# The published totals, in billions. The MoE layers hold most of each, and never more.
PARAMETERS = {
    "deepseek-v2-lite": 15.7,
    "deepseek-v3": 671,
    "glm-4.5-air": 106,
    "gpt-oss-120b": 117,
    "gpt-oss-20b": 21,
    "granite-1b": 1.33,
    "kimi-k2": 1026,
    "llama4-scout": 109,
    "mixtral": 46.7,
    "mixtral-8x22b": 141,
    "olmoe": 6.9,
    "qwen1.5-moe": 14.3,
    "qwen3-235b": 235,
    "qwen3-30b": 30.5,
    "qwen3-next": 80,
}


@pytest.mark.parametrize("name", model_names())
def test_built_in_shapes_add_up_to_the_published_size(name):
    config = read_config(name)
    stored = json.loads((settings.data_folder("configs") / "models" / f"{name}.json").read_text())
    layers = stored["num_hidden_layers"] - stored.get("first_k_dense_replace", 0)
    width = config.num_experts * config.intermediate_size + config.shared_intermediate_size
    assert 0.9 < layers * 3 * config.hidden_size * width / (PARAMETERS[name] * 1e9) < 1


def test_loading_needs_neither_transformers_nor_the_hub(folder):
    script = (
        "import sys; sys.modules.update(transformers=None, huggingface_hub=None); import moe_layer;"
        "print(moe_layer.load_layer(sys.argv[1], layer_index=1).config.num_experts)"
    )
    result = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, cwd=ROOT)
    assert result.stdout == "12\n", result.stderr
