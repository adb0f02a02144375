"""Every family that we swap, as a whole model: with `format`, in place, from a pack and from quantised checkpoints."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from moe_layer import load_model, swap
from moe_layer.cli import main
from moe_layer.formats import Int4, Int8, Mxfp4
from moe_layer.hf.loading.model import load_stock
from moe_layer.hf.recognising import plans
from tests.formats import writers
from tests.formats.cases import assert_same_bits
from tests.hf import tiny, whole
from tests.hf.test_in_place import bits
from tests.hf.test_loading import edit_checkpoint
from tests.hf.test_saving import assert_reads_back

pytestmark = pytest.mark.usefixtures("no_grad")


def experts_of(model):
    return {path: module for path, module in model.named_modules() if plans.is_experts(module)}


def matrices(module):
    """gate_up with the gate's rows first, and down: [E, rows, depth] in fp32."""
    gate_up, down = plans.weights_of(module, plans.layout(module))
    first = gate_up.dequantize()
    return torch.cat([first[:, 0::2], first[:, 1::2]], 1) if gate_up.interleaved else first, down.dequantize()


def assert_holds(ours, stock, format, rounded):
    """The model is `stock`, but for its experts' matrices, which are `rounded(matrix, halves)` in `format`."""
    assert type(ours) is type(stock) and experts_of(ours).keys() == experts_of(stock).keys() != set()
    state, matrix_names = ours.state_dict(), set()
    for path, module in experts_of(stock).items():
        packed, plan = ours.get_submodule(path), plans.layout(module)
        assert packed.format == format
        matrix_names |= {f"{path}.{plan.gate_up}", f"{path}.down_proj", f"{path}.{plan.gate_up}_bias"}
        for actual, dense, halves in zip(matrices(packed), matrices(module), (plan.halves, 1), strict=True):
            assert torch.equal(actual, rounded(dense, halves)), path
    for name, tensor in stock.state_dict().items():
        assert name in matrix_names or torch.equal(state[name], tensor), name


def rounded_to(format):
    return lambda weight, halves: format.dequantize(format.quantize(weight, halves, format.scale_dtypes[0]))


def seeded_logits(model):
    torch.manual_seed(0)  # a diffusion model draws its input
    return whole.logits(model)


@pytest.mark.parametrize("family", tiny.families())
def test_a_family_loads_on_every_route(family, tmp_path):
    stock, folder = whole.model(family), tmp_path / "model"
    stock.save_pretrained(folder)
    ours = load_model(folder, format="int4")
    assert_holds(ours, stock, Int4(), rounded_to(Int4()))

    in_place = type(stock).from_pretrained(folder)
    count = in_place.num_parameters()
    swap(in_place, format="int4")
    assert bits(in_place) == bits(ours)
    saved = assert_reads_back(in_place, tmp_path / "int4")
    assert in_place.num_parameters() == saved.num_parameters() == count

    assert main(["pack", str(folder), str(tmp_path / "pack"), "--format", "int4"]) == 0
    assert_same_bits(load_model(folder, experts=tmp_path / "pack"), ours)

    writers.unfused_int8(stock, folder)
    quantised = load_model(folder)
    assert_holds(quantised, stock, Int8(), lambda weight, halves: weight)
    if family != "qwen3_omni_moe":  # its whole model has no forward
        assert torch.equal(seeded_logits(saved), seeded_logits(in_place))
        tiny.assert_agree(seeded_logits(quantised), seeded_logits(stock))


@pytest.mark.parametrize("square", ["down_proj", "gate_up_proj"])
def test_experts_that_are_published_the_other_way_round(square, tmp_path, monkeypatch):
    """Qwen3-VL's. A matrix that is square lies as the other does."""
    width = whole.WIDTH // (1 if square == "down_proj" else 2)
    monkeypatch.setitem(whole.CHANGES, "qwen3_vl_moe_text", {"moe_intermediate_size": width})
    stock = whole.model("qwen3_vl_moe")
    stock.save_pretrained(tmp_path, save_original_format=False)
    edit_checkpoint(
        tmp_path, lambda tensors: {k: t.mT.contiguous() if ".experts." in k else t for k, t in tensors.items()}
    )
    assert_holds(load_model(tmp_path, format="int8"), stock, Int8(), rounded_to(Int8()))


def assert_loads_as_decoded(folder, decoded, format):
    stock = load_stock(decoded, "cpu", torch.float32)
    assert_holds(load_model(folder, dtype=torch.float32), stock, format, lambda weight, halves: weight)


def test_deepseek_v4_as_it_is_published(tmp_path):
    whole.model("deepseek_v4").save_pretrained(folder := tmp_path / "model")
    edit_checkpoint(folder, lambda tensors: {key.removeprefix("model."): value for key, value in tensors.items()})
    decoded = writers.deepseek_v4(folder)
    assert "layers.1.ffn.experts.0.w1.scale" in load_file(folder / "model.safetensors")
    assert_loads_as_decoded(folder, decoded, Mxfp4())


def test_kimi_k2_5_as_it_is_published(tmp_path):
    """A wrapper around DeepSeek-V3, under a class name that transformers lacks, which quantises its text config."""
    config = whole.config_of(transformers.CONFIG_MAPPING["kimi_k25"])
    tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config).bfloat16()).save_pretrained(
        folder := tmp_path / "model"
    )
    decoded = writers.WRITERS["w4a16"][0](folder, only=".experts.")
    values = json.loads((folder / "config.json").read_text())
    values["text_config"] |= {"model_type": "kimi_k2", "quantization_config": values.pop("quantization_config")}
    (folder / "config.json").write_text(json.dumps(values | {"architectures": ["KimiK25ForConditionalGeneration"]}))
    assert_loads_as_decoded(folder, decoded, Int4())
    assert main(["pack", str(folder), str(tmp_path / "pack")]) == 0
    assert_same_bits(load_model(folder, experts=tmp_path / "pack"), load_model(folder))
