"""transformers' own parallelism with our experts, on two ranks, against the stock model in one process."""

import dataclasses
from unittest import mock

import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

from moe_layer.errors import UnsupportedError
from moe_layer.hf import restore, swap
from moe_layer.ops import fused
from moe_layer.weights import expert_weights
from tests import manual
from tests.hf import tiny
from tests.parallel import ranks

FAMILIES = ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss")
MOE_LAYERS = 2
HAS_EP_SIZE = "ep_size" in {field.name for field in dataclasses.fields(DistributedConfig)}
# Newer versions no longer split each expert by default.
SPLIT_EXPERTS = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def load(place, family, layout=None, **options):
    if layout is not None:
        options["distributed_config"] = DistributedConfig(**layout)
    return transformers.AutoModelForCausalLM.from_pretrained(place.folder / family, **options)


@torch.no_grad()
def assert_runs(model, expected, experts=None):
    """The logits agree. Returns the (E, H, I) of each call of ours; `experts` asks for that of experts-only calls."""
    with (
        mock.patch.object(fused, "moe", wraps=fused.moe) as whole,
        mock.patch.object(fused, "experts", wraps=fused.experts) as routed,
    ):
        tiny.assert_agree(model(tiny.tokens()).logits, expected)
    shapes = [expert_weights(call.args[3]).down.shape for call in whole.call_args_list + routed.call_args_list]
    assert experts is None or (shapes == [experts] * MOE_LAYERS and not whole.called)
    return shapes


def check_family(place, family, layout, experts):
    """Swapped, restored, and chosen by name. `experts` is the shape of a rank's part, where the test knows it."""
    expected = load(place, family)(tiny.tokens()).logits
    model = load(place, family, layout)
    if experts is not None:
        with pytest.raises(UnsupportedError, match="sharded"):
            swap(model, format="int8")
    report = swap(model)
    assert len(assert_runs(model, expected, experts)) == MOE_LAYERS
    assert experts is None or all("parallelism" in layer.reason for layer in report.layers)
    restore(model)
    assert assert_runs(model, expected) == []
    if family != "llama4_text":  # which is outside the experts interface
        by_name = load(place, family, layout, experts_implementation="moe_layer")
        assert len(assert_runs(by_name, expected, experts)) == MOE_LAYERS


def expert_parallelism(place):
    layouts = [{"enable_expert_parallel": True}]
    if HAS_EP_SIZE:
        layouts = [{"ep_size": 2, "ep_implementation": name} for name in ("all_reduce", "all_to_all")]
    for family in FAMILIES:
        for layout in layouts:
            check_family(place, family, {"tp_size": 2} | layout, (tiny.EXPERTS // 2, tiny.HIDDEN, 32))


def tensor_parallelism(place):
    for family in FAMILIES:
        check_family(place, family, {"tp_size": 2}, None)
    halves = (tiny.EXPERTS, tiny.HIDDEN, 16)
    check_family(place, "llama4_text", {"tp_size": 2}, halves)
    check_family(place, "qwen3_moe", {"tp_size": 2, "tp_plan": SPLIT_EXPERTS}, halves)


def fully_sharded(place):
    check_family(place, "qwen3_moe", {"fsdp_size": 2}, None)
    with pytest.raises(UnsupportedError, match="sharded"):
        swap(load(place, "qwen3_moe", {"fsdp_size": 2}), format="int8")


def a_block_that_is_sharded_after_the_swap_stops_fusing(place):
    model, mesh = load(place, "qwen3_moe"), torch.distributed.init_device_mesh("cpu", (place.ranks,))
    expected = model(tiny.tokens()).logits
    assert all(layer.reason is None for layer in swap(model).layers)
    for layer in model.model.layers:
        experts = layer.mlp.experts
        for name, style in (("gate_up_proj", "packed_colwise"), ("down_proj", "rowwise")):
            ALL_PARALLEL_STYLES[style].shard_param(experts, name, mesh)
        ALL_PARALLEL_STYLES["moe_tp_experts"].install_forward(experts, mesh)
    assert_runs(model, expected, (tiny.EXPERTS, tiny.HIDDEN, 16))


def gradients_equal_stocks(place):
    layout = {"tp_size": 2} | ({"ep_size": 2} if HAS_EP_SIZE else {"enable_expert_parallel": True})
    gradients = []
    for model in (load(place, "qwen3_moe"), load(place, "qwen3_moe", layout, experts_implementation="moe_layer")):
        x = torch.randn(2, 8, tiny.HIDDEN, generator=torch.Generator().manual_seed(0), requires_grad=True)
        gradients += torch.autograd.grad(model(inputs_embeds=x).logits.square().sum(), x)
    tiny.assert_agree(*gradients)


def the_manuals_example(place):
    names = {"name": place.folder / "mixtral"}
    exec(manual.example("docs/parallel.md", "DistributedConfig"), names)
    expected = load(place, "mixtral")(tiny.tokens()).logits
    assert_runs(names["model"], expected, (tiny.EXPERTS // 2, tiny.HIDDEN, 32))


def test_two_ranks(tmp_path):
    for family in (*FAMILIES, "llama4_text"):
        tiny.model(family).save_pretrained(tmp_path / family)
    checks = [
        expert_parallelism,
        tensor_parallelism,
        fully_sharded,
        a_block_that_is_sharded_after_the_swap_stops_fusing,
        gradients_equal_stocks,
        the_manuals_example,
    ]
    ranks.run(checks, tmp_path, 2)
