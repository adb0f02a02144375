"""What `moe-layer info` says of a model, against the model that `load_model` gives."""

import re

import pytest
import torch

from moe_layer import load_model
from moe_layer.cli import contents, main
from tests.formats.writers import checkpoints
from tests.hf import whole


def info(capsys, *arguments):
    capsys.readouterr()
    assert main(["info", *map(str, arguments)]) == 0
    return {line[:23].strip(): line[24:] for line in capsys.readouterr().out.splitlines()}


def assert_size(text, model):
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert float(re.match(r"([\d.]+) MB", text)[1]) == pytest.approx(size / 1e6, abs=0.006)


@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
@pytest.mark.parametrize(
    ("writer", "format", "stored", "loaded"),
    [
        ("awq", None, "int4 in groups of 128 with zero points", "packed Int4(group_size=128, zero_points=True)"),
        ("modelopt nvfp4", "int8", "nvfp4 in groups of 16", "packed Int8(group_size=None)"),
        ("gptq 3 bits", None, "int3 in groups of 128 with zero points", "dense"),
    ],
)
def test_formats_and_memory(writer, format, stored, loaded, tmp_path, capsys):
    folder, _ = checkpoints(tmp_path, writer)
    rows = info(capsys, folder, *(["--format", format] if format else []))
    assert (rows["experts stored as"], rows["experts load as"]) == (
        f"{stored} (2 of 2 layers)",
        f"{loaded} (2 of 2 layers)",
    )
    assert stored in rows["other weights"] and ("expanded" in rows) == (loaded == "dense")
    assert_size(rows["memory in bfloat16"], load_model(folder, format=format))


@pytest.mark.parametrize("family", ["gemma4", "diffusion_gemma"])
def test_a_family_without_a_recipe_and_its_bare_config(family, tmp_path, capsys):
    whole.model(family).save_pretrained(tmp_path)
    rows = info(capsys, tmp_path, "--format", "int4")
    assert_size(rows["memory in float32"], load_model(tmp_path, format="int4"))
    assert_size(rows["memory in bfloat16"], load_model(tmp_path, format="int4", dtype=torch.bfloat16))
    (tmp_path / "model.safetensors").unlink()
    assert info(capsys, tmp_path / "config.json", "--format", "int4")["memory in float32"] == rows["memory in float32"]


def test_a_built_in_name(capsys):
    assert info(capsys, "qwen3-30b")["memory in bfloat16"] == "57.98 GB for the routed experts"
    assert info(capsys, "qwen3-30b", "--format", "int4")["memory in bfloat16"] == "14.95 GB for the routed experts"
    assert main(["info", "gpt-oss-20b", "--format", "int4"]) == 2 and "multiples of 128" in capsys.readouterr().err


def test_a_pack_and_a_checkpoint_without_transformers(tmp_path, capsys, monkeypatch):
    folder, _ = checkpoints(tmp_path, "gptq")
    wanted = info(capsys, folder)
    assert main(["pack", str(folder), str(tmp_path / "pack")]) == 0
    monkeypatch.setattr(contents, "find_spec", lambda name: None)
    for rows in (info(capsys, folder), info(capsys, tmp_path / "pack")):
        assert rows["experts load as"] == wanted["experts load as"] and rows["layer"] == wanted["layer"]
        assert wanted["memory in bfloat16"].endswith(f"of which {rows['memory in bfloat16']}")
