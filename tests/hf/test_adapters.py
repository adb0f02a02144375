"""A LoRA that PEFT attaches to the experts, against PEFT's own code on a stock model."""

import copy
import pickle

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moe_layer
from moe_layer.checkpoint.pretrained import ADAPTER_WEIGHTS
from moe_layer.errors import UnsupportedError
from moe_layer.hf.running.cached_module import keep_on_host
from moe_layer.jit import builder
from tests.builders import make_layer
from tests.formats.cases import each_default
from tests.hf import tiny
from tests.hf.adapting import (
    INT4,
    adapted,
    assert_same_function,
    base_weight,
    block_of,
    config,
    dense_and_packed,
    inputs,
    output,
    pair,
    peft,
)

LAYOUTS = {"plain": "qwen2_moe", "transposed": "llama4", "interleaved": "gpt_oss", "ungated": "nemotron_h"}
WIDE = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}


def adapted_pair(model, format=None, **options):
    return [adapted(each, **options) for each in pair(model, format)]


def gradients(model):
    x = inputs(base_weight(model)).requires_grad_()
    y = tiny.first(model.train()(x))
    y.backward(inputs(y).flip(1).view(y.shape))
    return {"x": x.grad} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_gradients(ours, stock):
    found, wanted = gradients(ours), gradients(stock)
    assert list(found) == list(wanted) and len(wanted) == 5
    for name, gradient in wanted.items():
        error = (found[name] - gradient).float().norm() / gradient.float().norm()
        assert error < (1e-4 if gradient.is_cpu else 0.03), name


@dense_and_packed
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients_are_pefts(layout, format, device, calls):
    ours, stock = adapted_pair(block_of(LAYOUTS[layout], device), format)
    calls.clear()
    assert_same_function(ours, stock)
    assert calls == ["moe"]
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("swap_first", [True, False])
def test_the_block_stays_fused(swap_first, device, calls):
    ours, stock = block_of("deepseek_v3", device), adapted(block_of("deepseek_v3", device))
    if swap_first:
        moe_layer.swap(ours)
    ours = adapted(ours)
    if not swap_first:
        assert moe_layer.swap(ours).layers[0].fused == ("router", "experts", "activation", "shared expert")
    twin = copy.deepcopy(ours)
    calls.clear()
    for model in (ours, twin):
        assert_same_function(model, stock)
    with ours.disable_adapter():
        output(ours)
    ours.get_base_model()[0].experts.base_layer.register_forward_hook(lambda *_: calls.append("hook"))
    assert_same_function(ours, stock)
    assert_same_function(ours.merge_and_unload(), stock)
    assert calls == ["moe", "moe", "moe", "experts", "hook", "moe"]


@dense_and_packed
@pytest.mark.parametrize("layout", ["plain", "interleaved"])
def test_around_an_activation_of_ones_own(layout, format, device, calls):
    ours, stock = adapted_pair(block_of(LAYOUTS[layout], device), format)
    for experts in (model.get_base_model()[0].experts.get_base_layer() for model in (ours, stock)):
        if layout == "plain":
            experts.act_fn.register_forward_hook(lambda _, __, y: 2 * y)
        else:
            experts._apply_gate = lambda projected, own=experts._apply_gate: 2 * own(projected)
    assert_same_function(ours, stock)
    assert "stages" in calls
    assert_same_gradients(ours, stock)


@dense_and_packed
@pytest.mark.filterwarnings("error")
def test_batch_invariance(format, device):
    ours, stock = map(adapted, pair(block_of("qwen2_moe", device), format, batch_invariant=True))
    assert_same_function(ours, stock)
    x = inputs(base_weight(ours))
    with torch.no_grad():
        assert torch.equal(ours(x[:1, :1]), ours(x)[:1, :1])


@dense_and_packed
@pytest.mark.parametrize("layout", ["plain", "interleaved"])
def test_with_an_expert_cache(layout, format, device, calls):
    ours, stock = pair(block_of(LAYOUTS[layout], device), format)
    keep_on_host(ours[0].experts, 4, torch.device(device))
    moe_layer.swap(ours)
    ours, stock = adapted(ours), adapted(stock)
    assert {each.device.type for name, each in ours.named_parameters() if "lora" in name} == {device}
    calls.clear()
    assert_same_function(ours, stock)
    assert calls == ["moe"]
    assert_same_gradients(ours, stock)
    if format is None:
        assert_same_function(ours.eval().merge_and_unload(), stock.eval())


@pytest.mark.parametrize("learns_first", [False, True])
def test_factors_that_change_in_place_are_seen_and_saved(learns_first, device, tmp_path):
    """Writes through `.data`, such as PEFT's hot swap makes, leave no trace by which a copy could be renewed."""
    ours, stock = adapted_pair(block_of("mixtral", device), INT4)
    if learns_first:
        gradients(ours), ours.eval().zero_grad()
    before = output(ours)
    for model in (ours, stock):
        for each in (weight for name, weight in model.named_parameters() if "lora" in name):
            each.data.mul_(-2)
    assert_same_function(ours, stock)
    assert (output(ours) - before).norm() > 0.1 * before.norm()
    by_rows = [each.is_contiguous() for name, each in ours.named_parameters() if "lora_B" in name]
    assert by_rows == [learns_first or device == "cpu"] * 2
    assert_same_gradients(ours, stock)
    saved = [model.save_pretrained(tmp_path) or (tmp_path / ADAPTER_WEIGHTS).read_bytes() for model in (ours, stock)]
    assert saved[0] == saved[1]


@pytest.mark.gpu
def test_where_nothing_may_be_compiled(monkeypatch):
    (dense, _), (packed, _) = (pair(block_of("mixtral", "cuda"), format) for format in (None, INT4))
    output(dense)
    monkeypatch.setattr(builder, "_memory", {k: v for k, v in builder._memory.items() if k.name != "moe_shrink"})
    monkeypatch.setenv("MOE_LAYER_NO_COMPILE", "1")
    monkeypatch.setattr(
        builder, "_recall", lambda _, spec, own=builder._recall: spec.name != "moe_shrink" and own(_, spec)
    )
    with pytest.raises(UnsupportedError, match="no kernels for adapters"):
        adapted(packed)
    assert "no kernels for adapters" in moe_layer.swap(adapted(dense).get_base_model()).layers[0].reason


@each_default
def test_every_format(format, device):
    ours, stock = adapted_pair(tiny.model("qwen3_moe", device, **WIDE), format)
    if format.fp8_tokens:  # stock does not round its tokens
        wanted = output(stock)
        with stock.disable_adapter():
            assert (output(ours) - wanted).norm() < (output(stock) - wanted).norm() / 4
    else:
        assert_same_function(ours, stock)


@dense_and_packed
def test_pefts_controls(format, device):
    models = adapted_pair(block_of("mixtral", device), format)
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("second", config(r=128, use_rslora=True, rank_pattern={"down_proj": 9}))
    seen = []
    for active in ("default", "second", ["default", "second"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_same_function(*models)
        seen.append(output(models[0]))
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_same_function(*models)
        seen.append(output(models[0]))
    assert all((a - b).norm() > 0.03 * a.norm() for index, a in enumerate(seen) for b in seen[:index])
    assert_same_function(pickle.loads(pickle.dumps(models[0])), models[1])
    assert_same_function(*(model.unload() for model in models))


def test_merging_into_dense_experts(device):
    ours, stock = adapted(block_of("gpt_oss", device)), adapted(block_of("gpt_oss", device))
    moe_layer.swap(ours)
    assert_same_function(ours, stock)
    ours.merge_adapter()
    assert_same_function(ours, stock)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_same_function(ours, stock)
    assert_same_function(ours.merge_and_unload(), stock)


def test_merging_into_packed_experts_is_refused_before_any_change():
    ours, stock = adapted_pair(tiny.model(), INT4, target_modules=["v_proj"])
    layer = ours.get_base_model().model.layers[0]
    for merge in (ours.merge_and_unload, ours.merge_adapter, layer.mlp.experts.merge):
        with pytest.raises(UnsupportedError, match=r"merge the adapter on .*experts\.down_proj"):
            merge()
    assert not layer.self_attn.v_proj.merged
    assert_same_function(ours, stock)
    ours, stock = adapted_pair(tiny.model(), INT4, target_modules=["v_proj"], target_parameters=None)
    assert_same_function(ours.merge_and_unload(), stock)


@pytest.mark.parametrize("route", ["peft", "transformers", "old names"])
def test_a_saved_adapter_reaches_packed_experts(route, tmp_path):
    ours, stock = pair(tiny.model("qwen3_moe"), INT4)
    old = {"target_modules": ["v_proj", "gate_proj", "up_proj", "down_proj"], "target_parameters": None}
    stock = adapted(stock, **old if route == "old names" else {"target_modules": ["v_proj"]})
    stock.save_pretrained(tmp_path)
    if route == "old names":
        ours = adapted(ours, **old)
    elif route == "peft":
        ours = peft.PeftModel.from_pretrained(ours, tmp_path)
        assert list(peft.get_peft_model_state_dict(ours)) == list(peft.get_peft_model_state_dict(stock))
    else:
        ours.load_adapter(str(tmp_path))
    assert_same_function(ours, stock)


OBSTACLES = {
    "down_proj_bias": {"target_parameters": ["experts.down_proj", "experts.down_proj_bias"]},
    "modules_to_save": {"target_parameters": None, "modules_to_save": ["experts"]},
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_we_do_not_cover_is_pefts_on_dense_experts_and_refused_on_packed_ones(obstacle):
    options = OBSTACLES[obstacle] | {"target_modules": ["v_proj"]}
    (dense, stock), (packed, _) = (pair(tiny.model("gpt_oss"), format) for format in (None, INT4))
    assert_same_function(adapted(dense, **options), adapted(stock, **options))

    def state():
        return output(packed).tolist(), [(name, each.requires_grad) for name, each in packed.named_parameters()]

    before = state()
    with pytest.raises(UnsupportedError, match=rf"layers\.0\.mlp\.experts.*{obstacle}"):
        adapted(packed, **options)
    assert state() == before


def test_a_forward_that_might_ignore_the_factors_is_not_given_them():
    (dense, stock), (packed, _) = (adapted_pair(block_of("mixtral", "cpu"), format) for format in (None, INT4))
    for model in (dense, packed):
        experts = model.get_base_model()[0].experts.get_base_layer()
        experts.forward = lambda *args, own=experts.forward, **_: own(*args)
    assert_same_function(dense, stock)
    with pytest.raises(UnsupportedError, match=r"down_proj.*wraps the forward"):
        output(packed)


def test_a_layer_of_ones_own():
    layer = make_layer("cpu", torch.float32, hidden_size=tiny.HIDDEN, intermediate_size=32)
    packed = torch.nn.Sequential(moe_layer.quantize(copy.deepcopy(layer), INT4), torch.nn.Linear(tiny.HIDDEN, 1))
    with pytest.raises(UnsupportedError, match=r"adapter on 0\.experts\.gate_up_proj"):
        adapted(packed, target_modules=["1"])
    adapted(packed, target_modules=["1"], target_parameters=None)
    dense = adapted(torch.nn.Sequential(layer))
    assert_same_function(dense, copy.deepcopy(dense).merge_and_unload())


def test_offloaded_packed_experts():
    ours, stock = pair(block_of("mixtral", "cpu"), INT4)
    add_hook_to_module(ours[0].experts, AlignDevicesHook("cpu", offload=True, offload_buffers=True))
    assert_same_function(adapted(ours), adapted(stock))


def test_transformers_fp8_experts(tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    tiny.model("qwen3_moe", **WIDE).save_pretrained(tmp_path)
    fp8 = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", ".*self_attn"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=fp8)
    model.save_pretrained(tmp_path / "fp8")
    moe_layer.swap(model)
    experts = copy.deepcopy(model).model.layers[0].mlp.experts
    assert_same_function(model := adapted(model), adapted(moe_layer.load_model(tmp_path / "fp8")))
    with pytest.raises(UnsupportedError, match="cannot merge"):
        model.merge_and_unload()
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())
    with pytest.raises(UnsupportedError, match="FP8 values of down_proj"):
        experts(torch.ones(1, 128), torch.zeros(1, 2, dtype=torch.long), torch.ones(1, 2))


def test_it_is_one_graph(device):
    ours, stock = adapted_pair(block_of("mixtral", device), INT4)
    assert_same_function(torch.compile(ours, fullgraph=True, backend="eager"), stock)


@pytest.mark.gpu
@dense_and_packed
def test_nothing_is_read_on_the_host(format):
    ours, _ = adapted_pair(block_of("qwen2_moe", "cuda"), format)
    expected, x = output(ours), inputs(base_weight(ours))
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x)
    graph.replay()
    assert torch.equal(y, expected)
