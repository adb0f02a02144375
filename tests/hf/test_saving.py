"""`save_pretrained` on packed experts. Files are read by a decoder of these tests, by transformers and by us."""

import copy
import json
import pickle
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import cpu_offload
from safetensors.torch import load_file

import moe_layer
from moe_layer.errors import UnsupportedError
from moe_layer.formats import Fp8Block, Int4
from moe_layer.hf.recognising import plans
from moe_layer.hf.saving import writing
from tests.formats.cases import E2M1, decode, each_format
from tests.hf import tiny, whole
from tests.hf.test_in_place import bits, experts_of, wide

pytestmark = pytest.mark.usefixtures("no_grad")
FEW_EXPERTS = {"num_local_experts": 4}
MIXES = {
    "dense last": ["int4", None],
    "dense first": [None, Fp8Block(per_row=True)],
    "mxfp4 and dense": ["mxfp4", None],
    "two widths": ["int4", "int8"],
    "two kinds of FP8": [Fp8Block(), Fp8Block(per_row=True)],
    "two groups": [Int4(), Int4(group_size=32, zero_points=True)],
}


def packed(format="int4", model_type="qwen3_moe", device="cpu", **changes):
    """With a list of formats, each layer is swapped alone."""
    model = wide(model_type, device, **FEW_EXPERTS | changes)
    for part, own in zip(model.model.layers, format, strict=True) if isinstance(format, list) else [(model, format)]:
        moe_layer.swap(part, format=own)
    return model


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def unpack(words, width):
    shifts = torch.arange(0, 8 * words.element_size(), width)
    return (words.long()[..., None] >> shifts & 2**width - 1).flatten(-2)


def e2m1(data):
    return torch.tensor([*E2M1, *(-value for value in E2M1)])[unpack(data, 4)]


def decoded(tensors, name, groups):
    """A linear layer's weight, by the one config group that targets it."""
    (group,) = [group for group in groups.values() if any(re.match(t[3:], name) for t in group["targets"])]
    scheme, scales = group["weights"], tensors[f"{name}.weight_scale"].float()
    if group["format"] == "float-quantized":
        values = tensors[f"{name}.weight"].float()
    elif scheme["type"] == "int":
        values = unpack(tensors[f"{name}.weight_packed"], scheme["num_bits"]).float()
        assert list(values.shape) == tensors[f"{name}.weight_shape"].tolist()
        if scheme["symmetric"]:
            values -= 2 ** (scheme["num_bits"] - 1)
        else:
            values -= unpack(tensors[f"{name}.weight_zero_point"].T, 4).T.repeat_interleave(scheme["group_size"], 1)
    else:
        values = e2m1(tensors[f"{name}.weight_packed"])
        scales = (
            (scales - 127).exp2() if scheme["group_size"] == 32 else scales / tensors[f"{name}.weight_global_scale"]
        )
    rows, depth = scheme.get("block_structure") or (1, scheme["group_size"] or values.shape[1])
    return values * scales.repeat_interleave(rows, 0).repeat_interleave(depth, 1)[: len(values), : values.shape[1]]


@each_format
def test_the_file_holds_the_exact_values(format, device, tmp_path):
    ragged = {"intermediate_size": 192} if isinstance(format, Fp8Block) else {}
    (model := packed(format, "mixtral", device, **ragged)).save_pretrained(tmp_path)
    tensors, config = stored(tmp_path), json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["quantization_status"]) == ("compressed-tensors", "compressed")
    experts = experts_of(model.cpu())[1]
    gate_up, down = map(decode, plans.weights_of(experts, plans.layout(experts)))
    for part, weights in zip(("w1", "w3", "w2"), (*gate_up.chunk(2, 1), down), strict=True):
        for expert, weight in enumerate(weights):
            name = f"model.layers.1.block_sparse_moe.experts.{expert}.{part}"
            torch.testing.assert_close(decoded(tensors, name, config["config_groups"]), weight, rtol=3e-7, atol=0)
    assert tensors[f"{name}.weight_scale"].element_size() == experts.down_proj_scales.element_size()


def test_gpt_oss_in_mxfp4_is_written_as_it_is_published(device, tmp_path):
    dense = wide("gpt_oss", **FEW_EXPERTS).state_dict()
    packed("mxfp4", "gpt_oss", device).save_pretrained(tmp_path)
    tensors = stored(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    for name in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        weight = e2m1(tensors[f"{name}_blocks"]) * (tensors[f"{name}_scales"][..., None].float() - 127).exp2()
        assert (weight.flatten(-2).mT - dense[name]).norm() < 0.13 * dense[name].float().norm()
        assert torch.equal(tensors[f"{name}_bias"], dense[f"{name}_bias"])


def assert_reads_back(model, folder):
    model.save_pretrained(folder)
    loaded = moe_layer.load_model(folder, device=model.device)
    assert [getattr(e, "format", None) for e in experts_of(loaded)] == [
        getattr(e, "format", None) for e in experts_of(model)
    ]
    assert bits(loaded) == bits(model)
    return loaded


@each_format
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_load_model_reads_every_format_back(model_type, format, device, tmp_path):
    model = packed(format, model_type, device)
    loaded = assert_reads_back(model, tmp_path / "first")
    assert torch.equal(whole.logits(loaded), whole.logits(model))
    loaded.save_pretrained(tmp_path / "second")
    assert contents(tmp_path / "second")["model.safetensors"] == contents(tmp_path / "first")["model.safetensors"]


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "llama4_text"])
def test_load_model_reads_layers_that_differ_back(model_type, mix, tmp_path):
    assert_reads_back(packed(MIXES[mix], model_type), tmp_path)


def test_experts_that_their_family_ties_are_written_once(tmp_path):
    moe_layer.swap(model := whole.model("diffusion_gemma"), format="int4")
    (twin := copy.deepcopy(model)).save_pretrained(tmp_path)
    assert twin.num_parameters() == model.num_parameters()
    assert {key.split(".")[1] for key in stored(tmp_path) if ".experts." in key} == {"decoder"}
    moe_layer.swap(model.model.encoder, format="mxfp4")
    moe_layer.swap((half := whole.model("diffusion_gemma")).model.decoder, format="int4")
    for parted in (model, half):
        with pytest.raises(UnsupportedError, match="is tied to"):
            parted.save_pretrained(tmp_path)


def read_by_transformers(model, folder, dequantize=False):
    """Whether it reads the file. It must be right if it neither raises nor reports missing weights."""
    pytest.importorskip("compressed_tensors")
    model.save_pretrained(folder)
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if dequantize else {}
    try:
        theirs, info = type(model).from_pretrained(folder, output_loading_info=True, **options)
    except (RuntimeError, ValueError):
        return False
    if info["missing_keys"]:
        return False
    assert not info["unexpected_keys"]
    whole.logits(theirs)  # linear layers are expanded in the first call
    state = theirs.state_dict()
    for path, module in model.named_modules():
        if plans.is_experts(module):
            plan, other = plans.layout(module), theirs.get_submodule(path)
            for name, ours in zip((plan.gate_up, "down_proj"), plans.weights_of(module, plan), strict=True):
                if isinstance(other, torch.nn.ModuleList):
                    held = ("gate_proj", "up_proj") if ours.halves == 2 else ("down_proj",)
                    weight = torch.stack([torch.cat([getattr(e, n).weight for n in held]) for e in other])
                else:
                    weight = getattr(other, name).mT if plan.transposed else getattr(other, name)
                    if ours.halves == 2 and plan.interleaved and ours.format:
                        weight = torch.cat([weight[:, 0::2], weight[:, 1::2]], 1)
                torch.testing.assert_close(weight.float(), ours.dequantize().float(), rtol=2**-7, atol=0)
    others = {key: tensor for key, tensor in model.state_dict().items() if ".experts." not in key}
    torch.testing.assert_close({key: state[key] for key in others}, others, rtol=0, atol=0)
    return True


@each_format
@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text", "gpt_oss"])
def test_transformers_reads_a_format_right_or_says_so(model_type, format, tmp_path):
    merged = format.name != "nvfp4" and format != Fp8Block() and "zeros" not in format.planes
    expected = {"mixtral": merged, "llama4_text": True, "gpt_oss": format.name == "mxfp4"}[model_type]
    assert read_by_transformers(packed(format, model_type), tmp_path) or not expected


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"])
def test_transformers_reads_layers_that_differ_right_or_says_so(model_type, mix, tmp_path):
    expected = model_type == "llama4_text" or None in MIXES[mix]
    assert read_by_transformers(model := packed(MIXES[mix], model_type), tmp_path) or not expected
    assert read_by_transformers(model, tmp_path, dequantize=True) or None not in MIXES[mix]


@pytest.mark.parametrize("family", tiny.families())
def test_transformers_reads_a_family_right_or_says_so(family, tmp_path):
    (model := whole.model(family)).save_pretrained(tmp_path / "dense")
    one_by_one = any(".experts.0." in key for key in stored(tmp_path / "dense"))
    moe_layer.swap(model, format="int8")
    expected = one_by_one and family not in ("ernie4_5_vl_moe", "unlimited_ocr")
    assert read_by_transformers(model, tmp_path / "int8") or not expected


def test_transformers_reads_llama4s_language_model_alone(tmp_path):
    pytest.importorskip("compressed_tensors")
    moe_layer.swap(model := whole.model("llama4"), format="int8")
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(theirs) is type(model.language_model)
    tiny.assert_agree(whole.logits(theirs), whole.logits(model))


def test_shards_are_made_one_at_a_time(tmp_path, monkeypatch):
    model, made, peak, real = packed("nvfp4"), [], [], writing._Deferred.contiguous

    def counted(self):
        made.append(weakref.ref(tensor := real(self)))
        peak.append(sum(alive.nbytes for reference in made if (alive := reference()) is not None))
        return tensor

    model.save_pretrained(tmp_path / "one")
    monkeypatch.setattr(writing._Deferred, "contiguous", counted)
    model.save_pretrained(tmp_path / "many", max_shard_size="100KB", variant="small")
    assert 50_000 < max(peak) <= 100_000
    index, tensors = (
        json.loads((tmp_path / "many/model.safetensors.index.small.json").read_text()),
        stored(tmp_path / "one"),
    )
    assert index["weight_map"].keys() == tensors.keys() and len(set(index["weight_map"].values())) > 8
    total = sum(tensor.nbytes for tensor in tensors.values())
    count = wide("qwen3_moe", **FEW_EXPERTS).num_parameters()
    assert index["metadata"] == {"total_size": total, "total_parameters": count}
    for key, tensor in stored(tmp_path / "many").items():
        assert torch.equal(tensor.flatten().view(torch.uint8), tensors[key].flatten().view(torch.uint8))


@pytest.mark.parametrize("options", [{"max_shard_size": "100KB"}, {"save_original_format": False}], ids=str)
@pytest.mark.parametrize(("model_type", "format"), [("mixtral", "int4"), ("gpt_oss", "mxfp4")])
def test_options_and_tied_embeddings(model_type, format, options, tmp_path):
    (model := packed(format, model_type, tie_word_embeddings=True)).save_pretrained(tmp_path, **options)
    assert "lm_head.weight" not in stored(tmp_path)
    assert bits(moe_layer.load_model(tmp_path)) == bits(model)


def test_a_given_state_dict_is_what_is_written(tmp_path):
    model, other = packed(), packed()
    experts_of(other)[0].down_proj_scales.mul_(2)
    other.save_pretrained(tmp_path / "other")
    model.save_pretrained(tmp_path / "given", state_dict=(state := other.state_dict()))
    assert contents(tmp_path / "given") == contents(tmp_path / "other") and state.keys() == model.state_dict().keys()
    del state["model.layers.1.mlp.experts.down_proj_scales"]
    with pytest.raises(UnsupportedError, match=r"lacks model\.layers\.1\.mlp\.experts\.down_proj_scales"):
        model.save_pretrained(tmp_path / "part", state_dict=state)
    model.save_pretrained(tmp_path / "elsewhere", is_main_process=False)
    assert not contents(tmp_path / "elsewhere")


def test_copies_and_an_offloaded_model_write_the_same(tmp_path):
    (model := packed(model_type="gpt_oss")).save_pretrained(tmp_path / "model")
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    cpu_offload(model, "cpu", offload_buffers=True)
    for twin in (*twins, model):
        twin.save_pretrained(tmp_path / "twin")
        assert contents(tmp_path / "twin") == contents(tmp_path / "model")


def test_a_pickle_saves_in_a_process_that_has_packed_nothing(tmp_path):
    (model := packed()).save_pretrained(tmp_path / "here")
    torch.save(model, tmp_path / "model.pt")
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False).save_pretrained(sys.argv[2])"
    command = [sys.executable, "-c", code, tmp_path / "model.pt", tmp_path / "there"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_a_pickle_that_holds_a_refusal_saves(tmp_path):
    class Refusal:
        def __reduce__(self):
            return moe_layer.hf.unpickle, ("save_pretrained",)

    model = packed()
    model.save_pretrained = Refusal()
    assert_reads_back(pickle.loads(pickle.dumps(model)), tmp_path)


def test_an_inner_model_and_the_one_around_it(tmp_path):
    model = wide("mixtral")
    moe_layer.swap(model.model, format="int4")
    assert type(assert_reads_back(model.model, tmp_path / "inner")) is transformers.MixtralModel
    assert_reads_back(model, tmp_path / "outer")


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_its_config_stay_as_they_were(fails, tmp_path):
    def facts():
        return bits(model), copy.deepcopy(vars(model.config)), {name: id(value) for name, value in vars(model).items()}

    model = packed()
    before = facts()
    if fails:
        with pytest.raises(ValueError, match="Unit"):
            model.save_pretrained(tmp_path, max_shard_size="3 feet")
    else:
        model.save_pretrained(tmp_path)
    assert facts() == before


def test_a_model_that_transformers_expanded_is_saved_in_its_new_format(tmp_path):
    pytest.importorskip("compressed_tensors")
    packed(Int4(group_size=32), "mixtral").save_pretrained(tmp_path / "first")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    moe_layer.swap(model, format="mxfp4")
    assert_reads_back(model, tmp_path / "second")


def test_with_an_adapter_of_transformers_only_that_is_saved(tmp_path):
    peft = pytest.importorskip("peft")
    (model := packed()).add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"]))
    model.save_pretrained(tmp_path)
    assert len(stored(tmp_path)) == 4 and all("lora" in key for key in stored(tmp_path))
