"""Each private name of transformers and accelerate, on a real model."""

import pytest
import torch
from accelerate import cpu_offload, hooks
from transformers.utils import output_capturing

from moe_layer import MoEError
from moe_layer.hf import accelerate_internals as accelerate
from moe_layer.hf import transformers_internals as internals
from tests.hf import tiny
from tests.test_internals import afresh


def test_the_experts_implementation():
    model = tiny.model()
    model.set_experts_implementation("batched_mm")
    assert internals.implementation_of(model.config) == "batched_mm"
    internals.set_implementation(model.config, "eager")
    assert model.get_experts_implementation()[""] == "eager"


def test_recording_hooks_and_when_they_listen():
    model, seen = tiny.model(), []
    gate = model.model.layers[0].mlp.gate
    gate.register_forward_hook(lambda *_: seen.append(internals.records_routing()))
    for options in ({"output_router_logits": True}, {"output_hidden_states": True}, {}):
        model(tiny.tokens(), **options)
    assert seen == [True, False, False]
    assert [internals.is_recorder(hook) for hook in gate._forward_hooks.values()] == [False, True]


def test_without_the_collector_the_hooks_always_listen(monkeypatch):
    monkeypatch.delattr(output_capturing, "_active_collector")
    assert afresh("hf/transformers_internals.py").records_routing()


def test_the_steps_within_an_expert():
    experts = tiny.model().model.layers[0].mlp.experts
    assert getattr(experts, internals.GATE)(torch.ones(1, 4)).shape == (1, 2)
    with pytest.raises(MoEError, match="_apply_post_expert_norm"):
        internals.norm_after_expert(torch.nn.Identity(), torch.ones(1, 4), torch.zeros(1))
    assert internals.sharding_cells(experts) == ()  # test_parallel.py has a sharded one


def test_the_names_in_a_checkpoint():
    model, key = tiny.model("mixtral"), "model.layers.0.mlp.experts.down_proj"
    state, published = {key: model.get_parameter(key)}, "model.layers.0.block_sparse_moe.experts"
    model._weight_conversions = []  # as if it were loaded from a file with the model's own names
    assert list(internals.as_published(model, state)) == [f"{published}.down_proj"]
    assert list(internals.as_published(model, state, split=True)) == [f"{published}.{n}.w2.weight" for n in range(8)]
    assert model._weight_conversions == []


def test_the_weights_that_are_saved():
    model = tiny.model(tie_word_embeddings=True)
    expected = {key: tensor.clone() for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    cpu_offload(model.model.layers[0], "cpu")
    torch.testing.assert_close(internals.distinct_weights(model, model.state_dict()), expected, rtol=0, atol=0)
    assert not internals.saves_only_adapter(model)  # test_saving.py has a model with one


@pytest.mark.parametrize("offload", [False, True])
def test_accelerates_wrapper(offload):
    block = torch.nn.Sequential(module := torch.nn.Linear(2, 2))
    before = set(vars(module))
    assert not accelerate.is_wrapped(module) and accelerate.execution_device(module) is None
    hooks.add_hook_to_module(block, hooks.AlignDevicesHook("cpu"))
    hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu", offload=offload))
    assert set(vars(module)) - before == {"forward", *accelerate.WRAPPERS}
    assert accelerate.is_wrapped(module) and accelerate.execution_device(module) == "cpu"
    assert accelerate.only_placed(module, block) != offload
    module.forward = torch.relu
    assert not accelerate.only_placed(module, block)


def test_a_device_map_is_resolved_by_size():
    model = tiny.model()
    assert internals.resolved_device_map(model, None, None) == {"": torch.device("cpu")}
    assert set(internals.resolved_device_map(model, "auto", {"cpu": "600KB"}).values()) == {"cpu", "disk"}
