"""Whole transformers models with packed experts."""

import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moe_layer
from moe_layer import load_layer, quantize
from moe_layer.checkpoint import pack
from moe_layer.errors import CheckpointError, ConfigError, UnsupportedError
from moe_layer.formats import Fp8Block
from tests.checkpoint.files import edit_shard
from tests.formats.cases import assert_same_bits, each_default

transformers = pytest.importorskip("transformers")
import moe_layer.hf  # noqa: E402
from moe_layer.cli.check import check  # noqa: E402
from tests.formats.writers import WRITERS, checkpoints, dense_checkpoint  # noqa: E402
from tests.hf import tiny  # noqa: E402


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def moe_blocks(model):
    return [module for module in model.modules() if "experts" in module._modules]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
def test_a_quantised_checkpoint_runs_as_its_decoded_twin(writer, tmp_path):
    folder, decoded = checkpoints(tmp_path, writer)
    ours = moe_layer.load_model(folder, dtype=torch.float32)
    stock = transformers.AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    assert type(ours) is type(stock)
    for name, tensor in stock.state_dict().items():
        assert ".experts." in name or torch.equal(ours.state_dict()[name], tensor), name
    assert_same_bits(moe_blocks(ours)[1].experts, load_layer(folder, 1, dtype=torch.float32).experts)
    logits, wanted = (model(tiny.tokens()).logits for model in (ours, stock))
    if isinstance(WRITERS[writer][1], Fp8Block):  # we quantise activations too
        assert ((logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.05
    else:
        tiny.assert_agree(logits, wanted)


@pytest.mark.parametrize("model_type", tiny.MODELS)
def test_each_family_is_quantised_as_it_loads(model_type, tmp_path):
    folder = dense_checkpoint(tmp_path, model_type, head_dim=16)
    model = moe_layer.load_model(folder, format="int4", dtype=torch.float32)
    layer = quantize(load_layer(folder, model.config.num_hidden_layers - 1, dtype=torch.float32), "int4")
    block, x = moe_blocks(model)[-1], torch.randn(1, 5, 256, generator=torch.Generator().manual_seed(0))
    assert_same_bits(block.experts, layer.experts)
    assert all("router" in report.fused for report in moe_layer.swap(model).layers)
    tiny.assert_agree(tiny.first(block(x)).view(x.shape), layer(x))
    block.experts.register_forward_hook(lambda *_: None)  # so that the model's own router runs
    tiny.assert_agree(tiny.first(block(x)).view(x.shape), layer(x))


@each_default
def test_packed_files_give_the_same_model(device, format, tmp_path):
    folder = dense_checkpoint(tmp_path)
    pack(folder, tmp_path / "out", format=format)
    ours = moe_layer.load_model(folder, experts=tmp_path / "out", device=device)
    twin = moe_layer.load_model(folder, format=format).to(device)
    assert_same_bits(ours, twin)
    assert {tensor.device.type for tensor in ours.state_dict().values()} == {device}
    tiny.assert_agree(ours(tiny.tokens(device)).logits, twin(tiny.tokens(device)).logits, whole_model=True)
    assert ours.generate(tiny.tokens(device), min_new_tokens=2, max_new_tokens=2, do_sample=False).shape == (2, 26)


@each_default
def test_a_packed_model_cannot_lose_its_experts(format, tmp_path):
    model = moe_layer.load_model(dense_checkpoint(tmp_path, "gpt_oss"), format=format)
    logits = model(tiny.tokens()).logits
    with pytest.raises(UnsupportedError, match="experts are packed"):
        moe_layer.restore(model)
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for twin in (model, *copies):
        assert torch.equal(twin(tiny.tokens()).logits, logits)
    model.float().bfloat16().set_experts_implementation("eager")
    assert_same_bits(model, copies[0])
    tiny.assert_agree(model(tiny.tokens()).logits, logits, whole_model=True)


def test_llama4_with_a_linear_layer_for_each_expert(tmp_path):
    """As its quantised releases are stored."""
    folder = dense_checkpoint(tmp_path, "llama4_text")
    dense, changes = load_layer(folder, 1), {}
    for index in range(2):
        experts, stem = load_layer(folder, index).experts, f"model.layers.{index}.feed_forward.experts."
        changes |= {stem + "gate_up_proj": None, stem + "down_proj": None}
        matrices = *experts.gate_up_proj.chunk(2, 1), experts.down_proj
        for name, weights in zip(("gate", "up", "down"), matrices, strict=True):
            changes |= {f"{stem}{expert}.{name}_proj.weight": weight.clone() for expert, weight in enumerate(weights)}
    edit_shard(folder / "model.safetensors", changes, index=False)
    assert_same_bits(load_layer(folder, 1), dense)
    decoded = WRITERS["block fp8"][0](folder)
    ours = moe_blocks(moe_layer.load_model(folder))[1].experts
    assert_same_bits(ours, load_layer(folder, 1).experts)
    wanted = load_layer(decoded, 1, dtype=torch.float32).experts.gate_up_proj
    assert torch.equal(load_layer(folder, 1).experts.dequantize("gate_up_proj"), wanted)


def test_a_packed_block_is_one_graph(tmp_path):
    block = moe_blocks(moe_layer.load_model(dense_checkpoint(tmp_path), format="mxfp4"))[0]
    x = torch.randn(1, 5, 256, dtype=torch.bfloat16)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


def test_what_is_wrong_is_named(tmp_path):
    folder, _ = checkpoints(tmp_path, "block fp8")
    with pytest.raises(ConfigError, match="not 'int3'"):
        moe_layer.load_model(folder, format="int3")
    edit_shard(folder / "model.safetensors", {"model.layers.0.self_attn.q_proj.weight_scale_inv": None}, index=False)
    with pytest.raises(CheckpointError, match=r"q_proj\.weight_scale_inv is missing"):
        moe_layer.load_model(folder)


@pytest.fixture
def fp8_anywhere(monkeypatch):
    """Without a GPU, transformers would expand FP8 weights as it loads them, and refuse to make any."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)


def test_a_model_that_transformers_quantised_and_saved(fp8_anywhere, tmp_path):
    folder, config = dense_checkpoint(tmp_path, "qwen3_moe"), transformers.FineGrainedFP8Config()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    model.save_pretrained(tmp_path / "fp8")
    theirs, ours = (moe_blocks(m)[1].experts for m in (model, moe_layer.load_model(tmp_path / "fp8")))
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(getattr(ours, name).float(), getattr(theirs, name).float())
        assert torch.equal(getattr(ours, name + "_scales"), getattr(theirs, name + "_scale_inv"))
    with pytest.raises(UnsupportedError, match="the experts are FP8"):
        check(model, None, 1)


@pytest.mark.parametrize("writer", ["block fp8", "block fp8, e8m0 scales", "tensor fp8"])
def test_transformers_fp8_experts(device, writer, fp8_anywhere, tmp_path):
    folder, _ = checkpoints(tmp_path, writer, "qwen3_moe")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moe_layer").to(device)
    layer = load_layer(folder, 1, device=device)
    block, x = moe_blocks(model)[1], torch.randn(1, 9, 256, dtype=torch.bfloat16, device=device)
    assert type(block.experts).__name__ == "FP8Experts"
    ids, weights = layer.router(x)
    assert torch.equal(block.experts(x[0], ids.long(), weights), layer.experts(x[0], ids, weights))
    assert all("router" in report.fused for report in moe_layer.swap(model).layers)
    assert torch.equal(block(x), layer(x))
    moe_layer.restore(model)
    block.experts.block_size = (1, 32)
    with pytest.raises(UnsupportedError, match=r"weight_block_size is \[1, 32\]"):
        moe_layer.swap(model)


_PEAK = """
import sys, moe_layer
from tests.checkpoint.test_memory import peak

moe_layer.load_model(sys.argv[1], format="int4")  # a tiny one, so that all code is imported
print(peak(lambda: moe_layer.load_model(sys.argv[2], format="int4")))
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's counter of peak memory")
def test_no_layer_ever_exists_in_16_bits(tmp_path):
    folders = dense_checkpoint(tmp_path / "tiny"), dense_checkpoint(tmp_path, num_experts=96, moe_intermediate_size=256)
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # makes glibc return freed tensors to the system
    command = [sys.executable, "-c", _PEAK, *folders]
    rise = int(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))
    dense_layer = 96 * 3 * 256 * 256 * 2
    assert 0.4 * dense_layer < rise < 0.75 * dense_layer  # two packed layers are 0.52 of it
