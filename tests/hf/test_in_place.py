"""`swap(model, format=...)`, and models that other libraries have quantised."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from accelerate import cpu_offload
from torch.nn.utils import parametrize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moe_layer
from moe_layer.errors import ConfigError, InputError, UnsupportedError
from moe_layer.formats import Fp8Block, Int4
from moe_layer.hf import swapping
from moe_layer.hf.recognising import plans
from moe_layer.hf.twins import stock_twin
from tests.formats.cases import decode, each_format
from tests.hf import tiny, whole
from tests.hf.test_families import run
from tests.test_pickles import assert_public

pytestmark = pytest.mark.usefixtures("no_grad")


def wide(model_type="qwen2_moe", device="cpu", **changes):
    """In bf16 as if it were loaded so, with widths that every format takes."""
    known = tiny.config_of(model_type).to_dict()
    sizes = {name: 128 for name in ("intermediate_size", "moe_intermediate_size") if name in known}
    model = tiny.model(model_type, **{"hidden_size": 256} | sizes | changes)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model.to(device)


def experts_of(model):
    return [module for module in model.modules() if plans.is_experts(module)]


def bits(module):
    state = module.state_dict().items()
    return {name: (t.dtype, t.shape, t.cpu().flatten().view(torch.uint8).numpy().tobytes()) for name, t in state}


@each_format
@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_the_bits_are_those_of_load_model_and_quantize(model_type, format, device, tmp_path):
    model = wide(model_type, device)
    model.save_pretrained(tmp_path)
    assert [layer.reason for layer in moe_layer.swap(model, format=format).layers] == [None, None]
    loaded = moe_layer.load_model(tmp_path, format=format, device=device)
    assert bits(model) == bits(loaded)
    layer = moe_layer.quantize(moe_layer.load_layer(tmp_path, 1, device=device), format)
    assert bits(experts_of(model)[1]) == bits(layer.experts)


@pytest.mark.parametrize("family", tiny.families())
def test_every_family_computes_stocks_function_of_the_rounded_weights(family):
    for block in tiny.blocks(family):
        stock = copy.deepcopy(block)
        narrow = copy.deepcopy(block).bfloat16()
        assert moe_layer.swap(narrow) == moe_layer.swap(narrow, format=Int4(group_size=32))
        moe_layer.swap(block, format=Int4(group_size=32))
        (ours,), (theirs,) = experts_of(block), experts_of(stock)
        plan = plans.layout(theirs)
        for packed, dense in zip(plans.weights_of(ours, plan), plans.weights_of(theirs, plan), strict=True):
            rounded = decode(packed)
            if dense.interleaved:
                rounded = torch.stack(rounded.chunk(2, 1), 2).flatten(1, 2)
            assert 0.03 < (rounded - dense.weight).norm() / dense.weight.norm() < 0.12
            dense.weight.copy_(rounded)
        x = tiny.hidden_states(stock)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tiny, "hidden_states", lambda block, x=x: x)
            tiny.assert_agree(run(block), run(stock))


def test_packed_experts_stay_under_their_name_and_are_rounded_again_for_another(tmp_path):
    (model := wide("gpt_oss")).save_pretrained(tmp_path)
    moe_layer.swap(model, format=(first := Int4(group_size=32, zero_points=True)))
    data = experts_of(model)[0].down_proj
    moe_layer.swap(model, format="int4", batch_invariant=True)
    assert experts_of(model)[0].down_proj is data
    moe_layer.swap(model, format="nvfp4")
    layer = moe_layer.quantize(moe_layer.load_layer(tmp_path, 0, format=first), "nvfp4")
    assert bits(experts_of(model)[0]) == bits(layer.experts)


def test_each_layers_weights_are_freed_before_the_next_is_packed(monkeypatch):
    model, alive, real = wide(), [], swapping.quantized
    weights = [weakref.ref(experts.down_proj) for experts in experts_of(model)]
    monkeypatch.setattr(
        swapping, "quantized", lambda *args: alive.append(sum(w() is not None for w in weights)) or real(*args)
    )
    gc.disable()
    try:
        moe_layer.swap(model, format="int4")
        assert alive == [2, 2, 1, 1]
        packed = weakref.ref(experts_of(model)[0].down_proj)
        del model
        assert packed() is None and weights[1]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("model_type", ["qwen2_moe", "llama4_text"])
def test_an_interrupted_model_runs_and_can_be_finished(model_type, monkeypatch):
    model, finished, real = wide(model_type), wide(model_type), swapping.quantized
    before, left = whole.logits(model), [real, real]
    moe_layer.swap(finished, format="int8")
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(swapping, "quantized", lambda *args: left.pop()(*args))
        moe_layer.swap(model, format="int8")
    tiny.assert_agree(whole.logits(model), before, whole_model=True)
    moe_layer.swap(model, format="int8")
    assert bits(model) == bits(finished)


def test_tied_experts_stay_tied():
    model = wide()
    first, second = experts_of(model)
    second.gate_up_proj, second.down_proj = first.gate_up_proj, first.down_proj
    count = model.num_parameters()
    moe_layer.swap(model, format="int4")
    assert first.down_proj is second.down_proj and model.num_parameters() == count


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["layers.1.mlp.experts.down_proj"])
    peft.inject_adapter_in_model(config, model)


def last(change):
    return lambda model: change(experts_of(model)[1])


def narrowed(experts):
    experts.gate_up_proj.data, experts.down_proj.data = experts.gate_up_proj[:, :48], experts.down_proj[..., :24]


FAULTS = {
    "nan": (last(lambda e: e.down_proj[-1, -1, -1].fill_(torch.nan)), InputError, r"1\.mlp\.experts\.down_proj holds"),
    "infinity": (last(lambda e: e.gate_up_proj[3, 1, 2].fill_(-torch.inf)), InputError, "gate_up_proj holds"),
    "meta": (last(lambda e: e.to("meta")), UnsupportedError, "meta device"),
    "offloaded": (last(lambda e: cpu_offload(e, "cpu")), UnsupportedError, "offloaded"),
    "lora": (with_lora, UnsupportedError, "adapter"),
    "parametrized": (
        last(lambda e: parametrize.register_parametrization(e, "down_proj", torch.nn.Tanh())),
        UnsupportedError,
        "adapter",
    ),
}


def assert_refused(model, format, error, message):
    before, classes, config = bits(experts_of(model)[0]), [type(m) for m in model.modules()], model.config.to_dict()
    with pytest.raises(error, match=message):
        moe_layer.swap(model, format=format)
    assert bits(experts_of(model)[0]) == before and [type(m) for m in model.modules()] == classes
    assert model.config.to_dict() == config and model.config._experts_implementation != "moe_layer"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_last_layer_changes_nothing(fault):
    plant, error, message = FAULTS[fault]
    plant(model := wide())
    assert_refused(model, "int4", error, message)


@each_format
def test_every_format_finds_a_nan_first(format, device):
    plant, error, message = FAULTS["nan"]
    plant(model := wide(device=device))
    assert_refused(model, format, error, message)


def test_names_widths_and_ranges_are_checked_first():
    assert_refused(model := wide(), "int3", ConfigError, "int3")
    experts_of(model)[1].down_proj[2, 0, :2] = torch.tensor([3e38, -3e38])
    assert_refused(model, Int4(zero_points=True), InputError, "too large")
    narrowed(experts_of(model)[1])
    assert_refused(model, "int4", UnsupportedError, "not 256 and 24")


@pytest.mark.parametrize("model_type", ["qwen2_moe", "llama4_text"])
def test_counting_copying_and_pickling(model_type):
    model = wide(model_type)
    dense = sum(weight.numel() for experts in experts_of(model) for weight in experts.parameters())
    options = [{}, {"exclude_embeddings": True}]
    counts, trainable = [model.num_parameters(**option) for option in options], model.num_parameters(True)
    sizes, inner = [model.get_memory_footprint(flag) for flag in (True, False)], model.model.num_parameters()
    moe_layer.swap(model, format="int4")
    saved = 2 * dense - dense // 2 - 2 * dense // 128
    for twin in (model, copy.deepcopy(model), assert_public(model)):
        assert [twin.num_parameters(**option) for option in options] == counts
        assert twin.num_parameters(only_trainable=True) == trainable - dense and twin.model.num_parameters() == inner
        assert [twin.get_memory_footprint(flag) + saved for flag in (True, False)] == sizes
        assert torch.equal(whole.logits(twin), whole.logits(model))


def test_a_stock_twin_holds_no_weights_of_its_own():
    moe_layer.swap(model := wide("gpt_oss").float(), format="nvfp4")
    twin = stock_twin(model)
    tiny.assert_agree(whole.logits(twin), whole.logits(model))
    assert {t.data_ptr() for t in twin.state_dict().values()} < {t.data_ptr() for t in model.state_dict().values()}
    shared = experts_of(twin)[0].forward.args[1].down.weight
    assert shared.data_ptr() == experts_of(model)[0].down_proj.data_ptr()


@pytest.mark.parametrize("only_experts", [True, False])
def test_transformers_fp8_experts(only_experts, tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    wide("qwen3_moe", head_dim=64).save_pretrained(tmp_path)
    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", *[".*self_attn"] * only_experts])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    model.save_pretrained(tmp_path / "fp8")
    data = experts_of(model)[0].down_proj
    moe_layer.swap(model, format="fp8_block")
    assert experts_of(model)[0].down_proj is data
    assert [layer.reason for layer in moe_layer.swap(model, format="int4").layers] == [None, None]
    layer = moe_layer.load_layer(tmp_path / "fp8", 1)
    assert layer.experts.format == Fp8Block()
    assert bits(experts_of(model)[1]) == bits(moe_layer.quantize(layer, "int4").experts)
    if only_experts:
        model.save_pretrained(tmp_path / "int4")
        assert bits(moe_layer.load_model(tmp_path / "int4")) == bits(model)
    else:
        with pytest.raises(UnsupportedError, match=r"q_proj\.weight was quantised"):
            model.save_pretrained(tmp_path / "int4")
        assert not (tmp_path / "int4").exists()


class Encoded(torch.Tensor):
    """As torchao's weights are: they pass for floats, and say which tensors they really hold."""

    def __tensor_flatten__(self):
        return [], None

    def __tensor_unflatten__(self):
        raise NotImplementedError


def encode(module, name):
    setattr(module, name, torch.nn.Parameter(getattr(module, name).as_subclass(Encoded), requires_grad=False))


@pytest.mark.parametrize("format", [None, "int8"])
def test_another_librarys_weights_never_reach_our_kernels(format, tmp_path):
    model = wide()
    encode(model.model.layers[1].mlp.shared_expert.up_proj, "weight")
    reasons = [layer.reason for layer in moe_layer.swap(model, format=format).layers]
    assert reasons == [None, "another library has quantised `shared_expert.up_proj.weight`"]
    if format:
        with pytest.raises(UnsupportedError, match="another library"):
            model.save_pretrained(tmp_path)
    encode(experts_of(model := wide())[1], "down_proj")
    assert_refused(model, format, UnsupportedError, "down_proj is a Encoded")
