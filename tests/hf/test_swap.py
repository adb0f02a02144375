import copy
import gc
import weakref

import pytest
import torch
import transformers

import moe_layer
import moe_layer.hf
from moe_layer.checkpoint import ModelConfig
from moe_layer.errors import InputError, UnsupportedError
from tests.hf import tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def logits(model):
    return model(tiny.tokens(model.device)).logits


@pytest.mark.parametrize("model_type", tiny.MODELS)
def test_a_whole_model_is_fused_in_place_and_restored(model_type, calls):
    model = tiny.model(model_type)
    stock, before = logits(model), model.get_experts_implementation()
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    classes = [type(module) for module in model.modules()]

    report = moe_layer.swap(model)
    assert report.swapped == [name for name, _ in model.named_modules() if name.endswith(".experts")]
    assert [layer.reason for layer in report.layers] == [None, None]
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == addresses
    calls.clear()
    tiny.assert_agree(logits(model), stock)
    assert calls == ["moe", "moe"]

    # The same rule as the checkpoint reader's, or kernels compiled ahead would not serve a swapped model.
    plan = model.get_submodule(report.swapped[0].removesuffix(".experts"))._moe_layer_block[0]
    recipe = ModelConfig(model.config.to_dict(), "the config").moe
    assert (plan.config, plan.activation) == (recipe.router, recipe.resolved_activation)

    moe_layer.swap(model)  # twice is as once
    moe_layer.restore(model)
    calls.clear()
    assert torch.equal(logits(model), stock) and not calls
    assert [type(module) for module in model.modules()] == classes
    assert model.get_experts_implementation() == before
    assert not [key for module in model.modules() for key in vars(module) if key.startswith("_moe_layer")]


def test_a_swap_allocates_nothing_that_lasts_and_frees_with_the_model(device):
    def live_bytes():
        gc.collect()
        if device == "cuda":
            return torch.cuda.memory_allocated()
        tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
        return sum(
            {
                t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.device.type == device
            }.values()
        )

    other, model = tiny.model("gpt_oss", device), tiny.model("gpt_oss", device)
    moe_layer.swap(other)
    logits(other)  # pays for what cuBLAS and our kernels keep for the whole process
    before = live_bytes()
    moe_layer.swap(model)
    logits(model)
    assert live_bytes() - before < model.model.layers[0].mlp.experts.down_proj[0].nbytes

    weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_the_name_works_in_from_pretrained(tmp_path, device, calls):
    model = tiny.model("gpt_oss", device)
    model.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_layer").to(device)
    x = tiny.hidden_states(model)
    tiny.assert_agree(ours.model.layers[0].mlp(x)[0], model.model.layers[0].mlp(x)[0])
    assert calls == ["experts"]
    moe_layer.restore(ours)
    assert ours.get_experts_implementation() == model.get_experts_implementation()


def test_another_implementation_can_be_chosen_after_a_swap(calls):
    model = tiny.model()
    moe_layer.swap(model)
    model.set_experts_implementation("eager")
    calls.clear()
    logits(model)
    assert not calls


@pytest.mark.parametrize(
    ("model_type", "hidden_act", "expected"),
    [
        ("mixtral", "gelu_pytorch_tanh", "moe"),
        ("mixtral", "gelu", "stages"),  # within 0.001 of the tanh form, and not the same
        ("mixtral", "prelu", "stages"),
        ("llama4_text", "relu", "stages"),
    ],
)
def test_an_activation_is_told_by_its_values(model_type, hidden_act, expected, device, calls):
    model = tiny.model(model_type, device, hidden_act=hidden_act)
    block = next(m for m in model.modules() if hasattr(m, "experts"))
    x = tiny.hidden_states(block)
    stock = tiny.first(block(x))
    report = moe_layer.swap(model)
    calls.clear()
    tiny.assert_agree(tiny.first(block(x)), stock)
    assert calls == [expected]
    assert ("the activation is none of ours" in str(report)) == (expected == "stages")


def test_a_far_clamp_is_not_missed():
    block = tiny.model("mixtral").model.layers[0].mlp
    block.experts._apply_gate = lambda y: torch.nn.functional.silu(y[:, :32]) * y[:, 32:].clamp(max=20_000)
    assert moe_layer.swap(block).layers[0].fused == ("experts",)


@pytest.mark.parametrize("part", ["router", "shared expert"])
def test_a_block_that_differs_from_its_family_keeps_its_router(part, calls):
    model = tiny.model()
    block = model.model.layers[1].mlp
    if part == "router":

        class Sharper(type(block.gate)):
            def forward(self, x):
                return super().forward(x * 1.01)

        block.gate.__class__ = Sharper
    else:
        block.shared_expert.act_fn = torch.nn.GELU()
    stock = logits(model)
    first, second = moe_layer.swap(model).layers
    assert first.fused == ("router", "experts", "activation", "shared expert")
    assert second.fused == ("experts", "activation") and "no router rule of ours" in second.reason
    calls.clear()
    tiny.assert_agree(logits(model), stock)
    assert calls == ["moe", "experts"]


def test_a_selection_bias_that_is_set_after_the_swap_counts():
    model = tiny.model("glm4_moe")
    stock = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias.zero_()
    moe_layer.swap(model)
    model.load_state_dict(stock.state_dict(), assign=True)
    tiny.assert_agree(logits(model), logits(stock))


def test_router_jitter_survives_in_training_mode(calls):
    model = tiny.model("mixtral", router_jitter_noise=0.5)
    moe_layer.swap(model)
    assert torch.equal(logits(model), logits(model))
    assert not torch.equal(logits(model.train()), logits(model))


def test_batch_invariant(device):
    block = tiny.model("qwen2_moe", device).to(torch.bfloat16).model.layers[0].mlp
    moe_layer.swap(block, batch_invariant=True)
    x = tiny.hidden_states(block, 2048 if device == "cuda" else 160).view(1, -1, tiny.HIDDEN)
    whole = block(x)
    for count in (1, 7, 300):
        assert torch.equal(block(x[:, 5 : 5 + count]), whole[:, 5 : 5 + count])


def test_batch_invariant_warns_where_the_models_code_stays():
    with pytest.warns(UserWarning, match="not batch-invariant"):
        moe_layer.swap(tiny.model("mixtral", hidden_act="gelu"), batch_invariant=True)


def test_what_cannot_be_swapped_is_an_error_and_changes_nothing():
    with pytest.raises(UnsupportedError, match="Linear has no layer to swap"):
        moe_layer.swap(torch.nn.Linear(2, 2))
    for function in (moe_layer.swap, moe_layer.restore):
        with pytest.raises(InputError, match="not str"):
            function("a/name")
    model = tiny.model()
    with pytest.raises(InputError, match="batch_invariant"):
        moe_layer.swap(model, batch_invariant="no")
    experts = model.model.layers[1].mlp.experts
    experts.down_proj = torch.nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn), requires_grad=False)
    with pytest.raises(UnsupportedError, match=r"layers\.1\.mlp\.experts\.down_proj is quantised"):
        moe_layer.swap(model)
    assert model.config._experts_implementation != "moe_layer"
    assert type(model.model.layers[0].mlp) is type(model.model.layers[1].mlp)
