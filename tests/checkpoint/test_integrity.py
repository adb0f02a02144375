"""A layer holds the weights that were asked for, or is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layer import MoEConfig, load_layer, quantize, save_layer
from moe_layer.checkpoint import load_share, pack
from moe_layer.errors import CheckpointError, InputError, UnsupportedError
from moe_layer.formats import FORMATS
from tests.builders import FULL, make_layer
from tests.checkpoint.files import INDEX, assert_same_layer, edit_json, edit_shard, join_file, split_file

DOWN = "model.layers.2.mlp.experts.3.down_proj.weight"


def edit_description(path, change):
    header, body = split_file(path.read_bytes())
    fields = json.loads(header["__metadata__"]["moe_layer"])
    change(fields)
    path.write_bytes(join_file(header | {"__metadata__": {"moe_layer": json.dumps(fields)}}, body))


def as_released(fields):
    for name in ("checksums", "fingerprint", "pack_id", "crc"):
        del fields[name]


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_one_wrong_bit_in_any_tensor_is_found_by_whoever_reads_it(format, tmp_path):
    layer, path = make_layer("cpu", intermediate_size=128, **FULL), tmp_path / "layer.safetensors"
    save_layer(quantize(layer, format) if format else layer, path)
    header, body = split_file(path.read_bytes())
    for name in header.keys() - {"__metadata__"}:
        damaged = bytearray(body)
        damaged[header[name]["data_offsets"][1] - 1] ^= 1
        path.write_bytes(join_file(header, damaged))
        with pytest.raises(CheckpointError, match=f"{name} in .* is damaged"):
            load_layer(path)
        if name.startswith("experts."):
            load_share(path, None, lambda count: range(count - 1), dtype=None, revision=None)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["config"]["router"].update(top_k=3),
        lambda fields: fields.update(dtype="float16"),
        lambda fields: fields.pop("checksums"),
        lambda fields: fields.pop("crc"),
    ],
)
def test_a_damaged_description_is_refused_and_an_unknown_field_is_not(change, folder, tmp_path):
    path, _ = pack(folder, tmp_path / "out")
    edit_description(path, lambda fields: fields.update(note="mine"))
    assert_same_layer(load_layer(path), load_layer(folder, 1))
    edit_description(path, change)
    with pytest.raises(CheckpointError, match="description does not match"):
        load_layer(path)


@pytest.mark.parametrize("difference", ["source", "dtype", "format", "release"])
def test_a_folder_of_two_packs_is_refused(difference, folder, tmp_path):
    old, _ = pack(folder, tmp_path / "old")
    if difference == "source":
        edit_shard(folder / "c.safetensors", {DOWN: torch.ones(16, 24).bfloat16()})
    if difference == "release":
        edit_description(old, as_released)
    options = {"dtype": {"dtype": torch.float16}, "format": {"format": "fp8_block"}}.get(difference, {})
    new, _ = pack(folder, tmp_path / "new", **options)
    shutil.copy(old, new)
    with pytest.raises(CheckpointError, match="mixes files of different packs"):
        load_layer(new.parent, 2)
    save_layer(load_layer(old), new)
    assert_same_layer(load_layer(new.parent, 1), load_layer(old))


def test_packing_twice_gives_the_same_bytes(folder, tmp_path):
    for a, b in zip(pack(folder, tmp_path / "a"), pack(folder, tmp_path / "b", dtype=torch.bfloat16), strict=True):
        assert a.read_bytes() == b.read_bytes()


@pytest.mark.parametrize("name", ["c.safetensors", "sub/tuned.safetensors.index.json"])
def test_the_config_may_name_the_weights(name, folder):
    wanted = load_layer(folder, 2)
    (folder / "sub").mkdir()
    (folder / INDEX).rename(folder / "sub/tuned.safetensors.index.json")
    save_file({k: -v for k, v in load_file(folder / "c.safetensors").items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", transformers_weights=name)
    assert_same_layer(load_layer(folder, 2), wanted)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.safetensors", "is missing"),
        ("../model/c.safetensors", "outside"),
        ("a.bin", "must name"),
        (3, "must name"),
    ],
)
def test_weights_that_the_config_names_wrongly(name, message, folder):
    edit_json(folder / "config.json", transformers_weights=name)
    with pytest.raises(CheckpointError, match=f"transformers_weights.*{message}"):
        load_layer(folder, 2)


def test_only_an_adapter_of_the_block_stops_a_layer(folder, tmp_path):
    def adapt(module):
        key = f"base_model.model.model.layers.2.{module}.lora_A.weight"
        save_file({key: torch.ones(2, 16)}, folder / "adapter_model.safetensors")

    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"adapter_model\.safetensors is missing"):
        load_layer(folder, 2)
    adapt("self_attn.q_proj")
    pack(folder, tmp_path / "out")
    for module in ("mlp.experts", "mlp.gate", "mlp.experts.3.up_proj"):
        adapt(module)
        load_layer(folder, 1)
        for call in (lambda: load_layer(folder, 2), lambda: pack(folder, tmp_path / "out")):
            with pytest.raises(UnsupportedError, match="holds an adapter"):
                call()
    (folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match="holds an adapter, but no model"):
        load_layer(folder, 1)


def test_no_value_becomes_infinite(tmp_path):
    path = tmp_path / "layer.safetensors"
    for name in make_layer("cpu", **FULL).state_dict().keys() - {"router.selection_bias"}:
        layer = make_layer("cpu", intermediate_size=128, **FULL)
        values = layer.state_dict()[name].view(-1)
        values[:2] = torch.tensor([torch.inf, 65280])
        save_layer(layer, path)
        assert load_layer(path, dtype=torch.float16).state_dict()[name].view(-1)[:2].tolist() == [torch.inf, 65280]
        values[0] = -65536
        save_layer(layer, path)
        for format in (None, "int4", "mxfp4"):
            with pytest.raises(InputError, match=rf"{name} holds -65536, .* torch\.float16"):
                load_layer(path, dtype=torch.float16, format=format)


def test_a_billion_layers(folder, tmp_path):
    edit_json(folder / "config.json", num_hidden_layers=10**9)
    for call in (load_layer, MoEConfig.from_pretrained, lambda folder: pack(folder, tmp_path / "out")):
        with pytest.raises(CheckpointError, match="num_hidden_layers is 1000000000"):
            call(folder)
