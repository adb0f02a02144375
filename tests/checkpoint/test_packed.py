import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from moe_layer import MoEConfig, MoELayer, RouterConfig, load_layer, save_layer
from moe_layer.checkpoint import pack, packed_layers, read_config, save
from moe_layer.config import Activation
from moe_layer.errors import CheckpointError, InputError
from tests.checkpoint.files import (
    INDEX,
    ROOT,
    assert_same_layer,
    edit_json,
    edit_shard,
    join_file,
    snapshot,
    split_file,
)

VERSION_1 = Path(__file__).with_name("version_1.safetensors")
CONFIG = MoEConfig(
    hidden_size=8,
    intermediate_size=4,
    num_experts=4,
    router=RouterConfig(top_k=2, score="sigmoid", scale=2.5, selection_bias=True, bias=True, num_groups=2),
    activation=Activation(name="gpt_oss", limit=7.0, slope=1.702),
    expert_bias=True,
    shared_intermediate_size=2,
    shared_gate=True,
)


def counting_layer(dtype=torch.bfloat16, device="cpu"):
    """The layer in version_1.safetensors, which is never to be written again: every tensor counts up in eighths."""
    layer = MoELayer(CONFIG, dtype=dtype, device=device)
    for start, (_, tensor) in enumerate(sorted(layer.state_dict().items())):
        tensor.copy_(torch.arange(start, start + tensor.numel()).view(tensor.shape) / 8)
    return layer


def test_a_version_1_file_loads():
    assert_same_layer(load_layer(VERSION_1), counting_layer())
    assert read_config(VERSION_1) == CONFIG


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_round_trip_and_the_same_bytes_from_any_device(tmp_path, device, dtype):
    layer, path = counting_layer(dtype, device), tmp_path / "new" / "layer.safetensors"
    save_layer(layer, path)
    assert_same_layer(load_layer(path, device=device), layer)
    save_layer(counting_layer(dtype), tmp_path / "cpu.safetensors")
    assert path.read_bytes() == (tmp_path / "cpu.safetensors").read_bytes()
    assert os.listdir(path.parent) == [path.name]


def test_a_wide_router_and_strided_weights_survive(tmp_path):
    layer = counting_layer()
    layer.router.weight.data = layer.router.weight.float() + 1e-4
    layer.experts.down_proj.data = layer.experts.down_proj.mT.contiguous().mT
    save_layer(layer, tmp_path / "layer.safetensors")
    assert_same_layer(load_layer(tmp_path / "layer.safetensors"), layer)


def test_tied_tensors_are_saved_apart(tmp_path):
    layer = counting_layer()
    layer.router.weight.data = layer.experts.gate_up_proj.data[1, :4]
    layer.shared.gate.data = layer.shared.gate_up_proj.data[:1]
    save_layer(layer, tmp_path / "layer.safetensors")
    assert_same_layer(load_layer(tmp_path / "layer.safetensors"), layer)


def test_the_file_is_plain_safetensors_with_ordinary_permissions(tmp_path):
    path = tmp_path / "layer.safetensors"
    save_layer(counting_layer(), path)
    with safe_open(path, "pt") as file:
        fields = json.loads(file.metadata()["moe_layer"])
        assert set(file.keys()) == set(counting_layer().state_dict())
    assert fields.pop("config")["router"]["scale"] == 2.5
    assert fields.pop("checksums").keys() == counting_layer().state_dict().keys() and type(fields.pop("crc")) is int
    assert fields.pop("fingerprint") is fields.pop("pack_id") is None
    assert fields == {"version": 1, "dtype": "bfloat16", "weight_format": {"name": "dense"}, "layer_index": None}
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(version=2, config=None), "format version 2.*Upgrade"),
        (lambda fields: fields.pop("version"), "no valid format version"),
        (lambda fields: fields.update(weight_format={"name": "int3", "group_size": 32}), "weight format.*int3"),
        (lambda fields: fields.update(dtype="int8"), "dtype 'int8'"),
        (lambda fields: fields["config"]["router"].update(jitter=0.1), "no field 'jitter'"),
        (lambda fields: fields["config"].pop("num_experts"), "needs a value for num_experts"),
        (lambda fields: fields["config"].update(hidden_size=16), "has the shape"),
        (lambda fields: fields["config"].update(expert_bias=False), r"Unexpected tensor experts\.\w+_bias"),
    ],
)
def test_metadata_that_we_cannot_honour_is_refused_by_name(tmp_path, change, message):
    header, body = split_file(VERSION_1.read_bytes())
    fields = json.loads(header["__metadata__"]["moe_layer"])
    change(fields)
    path = tmp_path / "changed.safetensors"
    path.write_bytes(join_file(header | {"__metadata__": {"moe_layer": json.dumps(fields)}}, body))
    with pytest.raises(CheckpointError, match=message) as raised:
        load_layer(path)
    assert path.name in str(raised.value)


def test_what_cannot_be_saved_is_refused(tmp_path):
    misshapen, path = counting_layer(), tmp_path / "layer.safetensors"
    misshapen.experts.down_proj.data = misshapen.experts.down_proj[:2]
    for layer, target, message in [
        (torch.nn.Linear(1, 1), path, "not a Linear"),
        (MoELayer(CONFIG, device="meta"), path, "meta device"),
        (misshapen, path, r"experts\.down_proj does not match"),
        (counting_layer(torch.float32).double(), path, "float64"),
        (counting_layer(), tmp_path, "Give a file name"),
    ]:
        with pytest.raises(InputError, match=message):
            save_layer(layer, target)
    assert snapshot(tmp_path) == {}
    path.touch()
    with pytest.raises(CheckpointError, match="Cannot write"):
        save_layer(counting_layer(), path / "inside.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="uses a limit on file size")
def test_a_killed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "layer.safetensors"
    path.write_bytes(VERSION_1.read_bytes())
    script = """if True:
        import resource, signal, sys, torch, moe_layer
        layer = moe_layer.load_layer(sys.argv[1], dtype=torch.float32)
        print("saving", flush=True)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system kills the process at the file's 2,000th byte
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        moe_layer.save_layer(layer, sys.argv[1])
    """
    result = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True, cwd=ROOT)
    assert (result.stdout, result.returncode) == (b"saving\n", -signal.SIGXFSZ), result.stderr
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_pack_writes_every_moe_layer(folder, tmp_path, capsys):
    out = tmp_path / "packed"
    files = pack(folder, out, dtype=torch.float16)
    assert "2/2 layers" in capsys.readouterr().err
    assert files == sorted(out.iterdir()) == [out / "layer-00001.safetensors", out / "layer-00002.safetensors"]
    assert packed_layers(out) == {1: files[0], 2: files[1]}
    assert read_config(out) == read_config(folder)
    for index in (1, 2):
        assert_same_layer(load_layer(out, index), load_layer(folder, index, dtype=torch.float16))


def test_packed_files_beside_a_config_are_read_only_when_the_checkpoint_is_gone(folder):
    pack(folder, folder, dtype=torch.float16)
    assert load_layer(folder, 1).experts.down_proj.dtype == torch.bfloat16
    (folder / INDEX).unlink()
    assert load_layer(folder, 1).experts.down_proj.dtype == torch.float16


def test_a_packed_layer_is_never_taken_for_another(folder, tmp_path):
    out = tmp_path / "packed"
    first, second = pack(folder, out)
    with pytest.raises(InputError, match=r"holds the layers \[1, 2\]"):
        load_layer(out, 0)
    with pytest.raises(InputError, match="holds layer 1"):
        load_layer(first, 2)
    first.replace(second)
    with pytest.raises(CheckpointError, match="not a packed file of layer 2"):
        load_layer(out, 2)
    with pytest.raises(CheckpointError, match="holds no packed layers"):
        packed_layers(folder)


def test_a_pack_is_not_packed_again_nor_a_file_taken_for_its_folder(folder, tmp_path):
    file, _ = pack(folder, tmp_path / "packed")
    for source in (file, file.parent):
        with pytest.raises(CheckpointError, match="already packed"):
            pack(source, tmp_path / "again")
    with pytest.raises(CheckpointError, match=r"is a file\. Give the folder"):
        packed_layers(file)


def test_a_failed_pack_changes_nothing(folder, tmp_path, monkeypatch):
    out = tmp_path / "packed"
    pack(folder, out)
    before, save_file = snapshot(out), save.save_file

    def fill_the_disk(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if "00002" in path.name:
            raise OSError("No space left on device")

    monkeypatch.setattr(save, "save_file", fill_the_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        pack(folder, out, dtype=torch.float32)
    edit_shard(folder / "c.safetensors", {"model.layers.2.mlp.experts.3.up_proj.weight": None})
    with pytest.raises(CheckpointError, match=r"experts\.3\.up_proj\.weight is missing"):
        pack(folder, out, dtype=torch.float32)
    edit_json(folder / "config.json", num_hidden_layers=2)
    with pytest.raises(CheckpointError, match=r"layer-00002\.safetensors belongs to another model"):
        pack(folder, out, dtype=torch.float32)
    assert snapshot(out) == before
