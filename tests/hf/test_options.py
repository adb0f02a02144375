"""`from_pretrained`'s options in `load_model`, on the route where transformers reads the experts and on ours."""

import pytest
import torch
import transformers

from moe_layer import load_model
from moe_layer.checkpoint import pack
from moe_layer.errors import CheckpointError, InputError, UnsupportedError
from moe_layer.hf.loading import placement
from tests.formats.cases import assert_same_bits
from tests.formats.writers import checkpoints, dense_checkpoint
from tests.hf import tiny, whole

pytestmark = pytest.mark.usefixtures("no_grad")
each_route = pytest.mark.parametrize("format", [None, "int4"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return dense_checkpoint(tmp_path_factory.mktemp("options"), "qwen3_moe")


def on_disk(model):
    return {name for name, place in getattr(model, "hf_device_map", {}).items() if place == "disk"}


@each_route
def test_options_take_effect(format, folder):
    options = {"attn_implementation": "eager", "num_experts_per_tok": 3, "num_hidden_layers": 1, "revision": "main"}
    options |= {"generation_config": transformers.GenerationConfig(max_new_tokens=5), "trust_remote_code": True}
    model, info = load_model(
        folder.parent, subfolder=folder.name, format=format, dtype="float16", device_map="cpu", batch_invariant=True,
        output_loading_info=True, **options
    )  # fmt: skip
    (layer,) = model.model.layers
    assert (model.config._attn_implementation, model.dtype, layer.mlp.gate.top_k) == ("eager", torch.float16, 3)
    assert model.generation_config.max_new_tokens == 5 and layer.mlp.experts._moe_layer_plan.batch_invariant
    assert info["unexpected_keys"] and not info["missing_keys"]
    assert load_model(folder, format=format, dtype="auto").dtype == torch.bfloat16
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    model = load_model(folder, format=format, config=config, torch_dtype=torch.float32)
    assert (model.model.norm.variance_epsilon, model.dtype) == (0.5, torch.float32)


@each_route
def test_a_variant(format, folder, tmp_path):
    load_model(folder).save_pretrained(tmp_path, variant="other", max_shard_size="2MB")
    assert_same_bits(load_model(tmp_path, variant="other", format=format), load_model(folder, format=format))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device": "cpu", "device_map": "auto"}, InputError, "`device` or `device_map`"),
        ({"dtype": "int8"}, InputError, "dtype must be"),
        ({"batch_invariant": 1}, InputError, "batch_invariant"),
        ({"gguf_file": "a.gguf"}, UnsupportedError, "GGUF"),
        ({"quantization_config": {"quant_method": "fp8"}}, UnsupportedError, "`quantization_config`.*`format`"),
        ({"device_map": "auto", "max_memory": {"cpu": "1MB"}}, InputError, "offload_folder"),
        ({"device_map": {"": "cpu", "model.layers.0.mlp.experts.down_proj": "disk"}}, InputError, "need one device"),
        ({"num_hidden_layers": 10**9}, CheckpointError, "may be at most"),
        ({"num_hidden_layers": 3}, CheckpointError, r"layers\.2.* is missing"),
        ({"hidden_act": "SILU"}, CheckpointError, "transformers does not know 'SILU'"),
        ({"no_such_option": 1}, CheckpointError, "no_such_option"),
    ],
)
def test_what_cannot_work_is_named(options, kind, message, folder):
    with pytest.raises(kind, match=message):
        load_model(folder, format="int4", **options)


@pytest.mark.parametrize("device_map", ["auto", "balanced", "sequential"])
def test_layers_are_placed_by_their_packed_size(device_map, folder, tmp_path):
    """The model takes 3.8 MB dense and 1.5 MB packed, and room is kept for one offloaded layer."""
    options = {"device_map": device_map, "offload_folder": tmp_path}
    assert on_disk(load_model(folder, max_memory={"cpu": "3MB"}, **options))
    packed = load_model(folder, format="int4", max_memory={"cpu": "3MB"}, **options)
    assert not on_disk(packed)
    tight = load_model(folder, format="int4", max_memory={"cpu": "1200KB"}, **options)
    assert tight.model.layers[1].mlp.experts.down_proj.is_meta
    tiny.assert_agree(whole.logits(tight), whole.logits(packed), whole_model=True)


@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
@pytest.mark.parametrize(
    ("writer", "model_type"),
    [("gpt-oss", None), ("compressed row fp8", "deepseek_v3"), ("gptq act-order", "mixtral"), (None, "llama4_text")],
)
def test_offloaded_experts_are_fetched_for_each_call(writer, model_type, tmp_path):
    sizes = {"head_dim": 16} if model_type == "deepseek_v3" else {}
    folder = checkpoints(tmp_path, writer, model_type, **sizes)[0] if writer else dense_checkpoint(tmp_path, model_type)
    options = {"dtype": torch.float32}
    if writer is None:
        pack(folder, options.setdefault("experts", tmp_path / "pack"), format="nvfp4")
    resident = load_model(folder, **options)
    places = {f"model.{name}": "cpu" for name, _ in resident.model.named_children() if name != "layers"}
    places |= {f"model.layers.{index}": "cpu" for index in range(len(resident.model.layers))}
    places |= {"lm_head": "cpu", "model.layers.1": "disk"}
    model = load_model(folder, device_map=places, offload_folder=tmp_path / "offload", **options)
    experts = next(module for name, module in model.model.layers[1].named_modules() if name.endswith(".experts"))
    for _ in range(2):
        assert experts.down_proj.is_meta
        tiny.assert_agree(whole.logits(model), whole.logits(resident))
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(load_model(tmp_path / "saved"), resident)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_packed_experts_that_the_gpu_has_no_room_for(place, folder, tmp_path):
    resident = load_model(folder, format="int4", device_map="auto")
    places = {f"model.{name}": 0 for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    places |= {"lm_head": 0, "model.layers.1": place}
    model = load_model(folder, format="int4", device_map=places, offload_folder=tmp_path)
    assert resident.model.layers[1].mlp.experts.down_proj.is_cuda
    for _ in range(2):
        assert model.model.layers[1].mlp.experts.down_proj.is_meta
        tiny.assert_agree(whole.logits(model), whole.logits(resident), whole_model=True)


def test_one_warning_comes_before_any_expert_is_read_and_progress_is_shown(tmp_path, monkeypatch, recwarn, capsys):
    folder, _ = checkpoints(tmp_path, "gptq act-order")
    read, warned = placement.read_experts, []
    monkeypatch.setattr(placement, "read_experts", lambda *args: warned.append(len(recwarn)) or read(*args))
    recwarn.clear()
    load_model(folder)
    assert warned == [1, 1] and "2 of 2 layers" in str(recwarn[0].message)
    assert "Loading experts" in capsys.readouterr().err
    monkeypatch.setenv("MOE_LAYER_STRICT", "1")
    with pytest.raises(UnsupportedError, match="act-order"):
        load_model(folder)
    assert load_model(folder, format="int4").model.layers[1].mlp.experts.format and len(recwarn) == 1
