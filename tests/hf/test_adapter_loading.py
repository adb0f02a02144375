"""`load_model(adapter=...)`."""

import copy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layer import load_model
from moe_layer.checkpoint.pretrained import ADAPTER_WEIGHTS
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.hf.loading import adapter
from tests.hf import tiny
from tests.hf.adapting import INT4, adapted, assert_same_function, config, dense_and_packed, output, pair, peft
from tests.hf.test_hub import NAME
from tests.hf.test_hub import hub as hub

LAYER = "base_model.model.model.layers.1"


def saved(folder, family="qwen2_moe", format=None, device="cpu"):
    """Saves a model, and returns a stock one with the values that it has in `format`."""
    (model := tiny.model(family, device)).save_pretrained(folder / "model")
    return pair(model, format)[1]


def load(folder, **options):
    return load_model(folder / "model", adapter=folder / "adapter", **options)


@dense_and_packed
def test_every_part_is_applied(format, device, tmp_path):
    parts = {"target_modules": ["v_proj", "shared_expert_gate"], "modules_to_save": ["norm"]}
    parts["target_parameters"] = ["mlp.gate.weight", *config().target_parameters]
    stock = adapted(saved(tmp_path, format=format, device=device), **parts)
    stock.get_base_model().model.norm.modules_to_save["default"].weight.data.neg_()
    stock.save_pretrained(tmp_path / "adapter")
    ours = load(tmp_path, format=format, device=device)
    assert_same_function(ours, stock)
    assert not ours.training and not any(each.requires_grad for name, each in ours.named_parameters() if "lora" in name)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_same_function(ours, stock)


def per_expert(folder, stock, block, names, **options):
    """Saves an adapter for some of layer 1's experts, its router and its v_proj, and merges it into `stock`."""
    settings = config(target_parameters=None, target_modules=[*names, "v_proj"], lora_dropout=0.1, **options)
    settings.save_pretrained(folder / "adapter")
    layer, tensors, generator = stock.model.layers[1], {}, torch.Generator().manual_seed(0)

    def add(path, weight):
        rank = next((r for end, r in settings.rank_pattern.items() if path.endswith(end)), settings.r)
        a, b = (torch.randn(shape, generator=generator) / 8 for shape in ((rank, weight.shape[1]), (len(weight), rank)))
        weight += (settings.lora_alpha / (rank**0.5 if settings.use_rslora else rank) * b @ a).to(weight)
        tensors.update({f"{LAYER}.{path}.lora_A.weight": a, f"{LAYER}.{path}.lora_B.weight": b})

    own = layer.feed_forward if block == "feed_forward" else layer.mlp
    add("self_attn.v_proj", layer.self_attn.v_proj.weight.data)
    if hasattr(own, "gate"):
        add(f"{block}.gate", own.gate.weight.data)
    for expert in range(1, tiny.EXPERTS):
        first, down = own.experts.gate_up_proj.data[expert], own.experts.down_proj.data[expert]
        first, down = (first, down) if hasattr(own, "gate") else (first.mT, down.mT)
        gate, up = (first[0::2], first[1::2]) if stock.config.model_type == "gpt_oss" else first.chunk(2)
        weights = {"gate_proj": gate, "w1": gate, "up_proj": up, "w3": up, "down_proj": down, "w2": down}
        for name in names:
            add(f"{block}.experts.{expert}.{name}", weights[name])
    save_file(tensors, folder / "adapter" / ADAPTER_WEIGHTS)


ALL = ["gate_proj", "up_proj", "down_proj"]
OLD = {
    "qwen2_moe": ("mlp", ["up_proj"], {}),
    "mixtral": ("block_sparse_moe", ["w1", "w2", "w3"], {"use_rslora": True, "rank_pattern": {"2.w3": 9, "gate": 2}}),
    "gpt_oss": ("mlp", ALL, {}),
    "llama4_text": ("feed_forward", ALL, {}),
}


@pytest.mark.parametrize(("family", "format"), [*((family, INT4) for family in OLD), ("gpt_oss", None)])
def test_an_adapter_that_names_each_expert(family, format, device, tmp_path):
    stock, (block, names, options) = saved(tmp_path, family, format, device), OLD[family]
    per_expert(tmp_path, stock, block, names, **options)
    assert_same_function(load(tmp_path, format=format, device=device), stock)


STACKED, ONE = f"{LAYER}.mlp.experts.lora_B.weight", f"{LAYER}.mlp.experts.3.up_proj.lora_B.weight"


@pytest.mark.parametrize("key", [STACKED, ONE], ids=["stacked", "each expert"])
def test_a_tensor_that_cannot_be_applied_is_named(key, tmp_path):
    stock, file = saved(tmp_path), tmp_path / "adapter" / ADAPTER_WEIGHTS
    adapted(stock).save_pretrained(file.parent) if key == STACKED else per_expert(tmp_path, stock, "mlp", ["up_proj"])
    good, stem = copy.deepcopy(load_file(file)), key.removesuffix(".lora_B.weight")
    halves = {name: tensor.clone() for name, tensor in good.items() if name.startswith(f"{stem}.lora")}
    damaged = {
        rf"lacks {stem}\.lora_B": {name: tensor for name, tensor in good.items() if name != key},
        rf"{stem}\.lora_B.*shape": good | {key: good[key][1:]},
        r"Unexpected tensor .*layers\.7\.": good | {name.replace(".1.", ".7."): t for name, t in halves.items()},
        "lora_magnitude_vector": good | {f"{stem}.lora_magnitude_vector": torch.ones(4)},
    }
    for message, tensors in damaged.items():
        save_file(tensors, file)
        with pytest.raises((CheckpointError, UnsupportedError), match=message):
            load(tmp_path, format=INT4)


def test_with_the_other_options(tmp_path, monkeypatch):
    (stock := adapted(saved(tmp_path))).save_pretrained(tmp_path / "adapter")
    packed = load(tmp_path, format=INT4)
    for options in (
        {"expert_cache": 0.5},
        {"batch_invariant": True},
        {"expert_cache": "auto", "batch_invariant": True},
    ):
        assert_same_function(load(tmp_path, **options), stock)
        assert_same_function(load(tmp_path, format=INT4, **options), packed)
    offloaded = {"model.layers.1": "disk"} | dict.fromkeys(
        ("model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    with pytest.raises(UnsupportedError, match=r"adapter.*device_map"):
        load(tmp_path, format=INT4, offload_folder=tmp_path / "disk", device_map=offloaded)
    stock.save_pretrained(tmp_path / "model")
    with pytest.raises(UnsupportedError, match="holds an adapter of its own"):
        load(tmp_path)
    peft.IA3Config().save_pretrained(tmp_path / "adapter")
    with pytest.raises(UnsupportedError, match=r"takes a LoRA.*IA3"):
        load(tmp_path)
    monkeypatch.setattr(adapter, "is_peft_available", lambda: False)
    with pytest.raises(UnsupportedError, match="pip install peft"):
        load(tmp_path)


def test_an_adapter_on_the_router_is_not_batch_invariant(tmp_path):
    adapted(saved(tmp_path), target_parameters=["gate.weight"]).save_pretrained(tmp_path / "adapter")
    with pytest.warns(UserWarning, match="not batch-invariant"):
        load(tmp_path, batch_invariant=True)


def test_an_adapter_in_the_models_folder_drops_nothing(tmp_path):
    adapted(saved(tmp_path)).save_pretrained(folder := tmp_path / "model")
    tensors = copy.deepcopy(load_file(folder / ADAPTER_WEIGHTS))
    save_file(tensors | {f"{LAYER}.self_attn.v_proj.lora_A.weight": torch.ones(4, 64)}, folder / ADAPTER_WEIGHTS)
    with pytest.raises(CheckpointError, match=r"Unexpected tensor .*v_proj\.lora_A"):
        load_model(folder)


def test_from_the_hub_and_in_a_pickle(hub, tmp_path):
    hub.folder = tmp_path / "adapter"
    (stock := adapted(tiny.model())).save_pretrained(hub.folder, safe_serialization=False)
    assert_same_function(load_model(tmp_path / "model", adapter=NAME), stock)


def by_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def by_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


ROUTES = {
    "peft": by_peft,
    "transformers": by_transformers,
    "second adapter": lambda model, folder: model.load_adapter(folder, "second"),
    "over the first": lambda model, folder: model.load_adapter(folder, adapter_name="default"),
}


def all_of(model):
    modules = [(path, type(each), each.training, list(vars(each))) for path, each in model.named_modules()]
    learned = [each.requires_grad for each in model.parameters()]
    return modules, learned, list(getattr(model, "peft_config", ())), output(model).tolist()


@dense_and_packed
@pytest.mark.parametrize("route", ROUTES)
def test_other_libraries_loaders_apply_all_or_change_nothing(route, format, tmp_path):
    ours, stock = pair(tiny.model("qwen3_moe"), format)
    ours = ours if route in ("peft", "transformers") else adapted(ours, target_modules=["v_proj"])
    adapted(stock, target_modules=["v_proj"]).save_pretrained(tmp_path)
    good = {key: -tensor for key, tensor in load_file(tmp_path / ADAPTER_WEIGHTS).items()}
    good[f"{LAYER}.self_attn.v_proj.lora_A.weight"] *= 3
    damaged = {
        r"lacks .*layers\.1\.mlp\.experts\.lora_B": {key: tensor for key, tensor in good.items() if key != STACKED},
        r"no place .*layers\.7\.": good | {STACKED.replace(".1.", ".7."): good[STACKED].clone()},
        "shape|mismatched": good | {STACKED: good[STACKED][1:]},
    }
    before = all_of(ours)
    for message, tensors in damaged.items():
        save_file(tensors, tmp_path / ADAPTER_WEIGHTS)
        with pytest.raises((CheckpointError, RuntimeError), match=message):
            ROUTES[route](ours, tmp_path)
        assert all_of(ours) == before
    save_file(good, tmp_path / ADAPTER_WEIGHTS)
    ROUTES[route](ours, tmp_path)
    if route == "second adapter":
        ours.set_adapter("second")
    assert output(ours).tolist() != before[-1]


PEFT_LAST = """
import os, sys, types, pytest, torch, moe_layer
from moe_layer.errors import CheckpointError
from moe_layer.formats import Int4

os.chdir(sys.argv[1])
model = moe_layer.load_model("model", format=Int4(group_size=32))
assert "peft" not in sys.modules
sys.meta_path.insert(1, types.SimpleNamespace(find_module=lambda *_: None))  # no find_spec, as in an old six
from peft import PeftModel

before = list(model.named_modules())
with pytest.raises(CheckpointError, match="it lacks"):
    PeftModel.from_pretrained(model, "damaged")
assert list(model.named_modules()) == before
torch.save(PeftModel.from_pretrained(model, "adapter")(torch.load("tokens.pt")).logits, "logits.pt")
"""


def test_peft_may_be_imported_last(tmp_path):
    stock = adapted(saved(tmp_path, format=INT4))
    for name in ("adapter", "damaged"):
        stock.save_pretrained(tmp_path / name)
    tensors = load_file(tmp_path / "adapter" / ADAPTER_WEIGHTS)
    save_file({key: each for key, each in tensors.items() if key != STACKED}, tmp_path / "damaged" / ADAPTER_WEIGHTS)
    torch.save(tiny.tokens("cpu"), tmp_path / "tokens.pt")
    subprocess.run([sys.executable, "-c", PEFT_LAST, tmp_path], check=True)
    tiny.assert_agree(torch.load(tmp_path / "logits.pt"), output(stock), whole_model=True)


def test_pefts_own_leniency_stays_for_stock_models_and_on_request(tmp_path):
    adapted(tiny.model("qwen3_moe")).save_pretrained(tmp_path)
    save_file(
        {k: t.clone() for k, t in load_file(tmp_path / ADAPTER_WEIGHTS).items() if k != STACKED},
        tmp_path / ADAPTER_WEIGHTS,
    )
    ours, stock = pair(tiny.model("qwen3_moe"))
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="missing adapter keys"):
        stock = by_peft(stock, tmp_path)
    torch.manual_seed(0)
    assert_same_function(peft.PeftModel.from_pretrained(ours, tmp_path, strict_adapter_check="ignore"), stock)


@pytest.mark.parametrize("route", [by_peft, by_transformers])
def test_other_libraries_loaders_do_not_drop_an_adapter_that_names_each_expert(route, tmp_path):
    ours, stock = pair(tiny.model("gpt_oss"), INT4)
    per_expert(tmp_path, stock, "mlp", ALL)
    with pytest.raises(CheckpointError, match=r"experts\.1\.down_proj\.lora_A.*load_model"):
        route(ours, tmp_path / "adapter")
