"""On every route, a model holds the weights that were asked for, or is refused."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_layer import load_layer, load_model
from moe_layer.checkpoint import Checkpoint, pack
from moe_layer.checkpoint.fingerprint import fingerprint
from moe_layer.checkpoint.pretrained import ADAPTER_WEIGHTS
from moe_layer.cli import main
from moe_layer.errors import CheckpointError, InputError, UnsupportedError
from moe_layer.hf.loading import stock
from moe_layer.hf.loading.model import load_stock
from tests.checkpoint.files import edit_json
from tests.formats.writers import checkpoints
from tests.hf import tiny, whole
from tests.hf.test_loading import edit_checkpoint, saved_and_packed

pytestmark = pytest.mark.usefixtures("no_grad")
QUERY = "model.layers.1.self_attn.q_proj.weight"


def routes(folder, packed, dtype=None):
    return [
        lambda: load_stock(folder, "cpu", dtype),
        lambda: load_model(folder, dtype=dtype),
        lambda: load_model(folder, dtype=dtype, format="fp8_block"),
        lambda: load_model(folder, dtype=dtype, experts=packed),
    ]


def assert_refused(calls, kind, message):
    for call in calls:
        with pytest.raises(kind, match=message):
            call()


def change(folder, key, edit):
    edit_checkpoint(folder, lambda tensors: tensors | {key: edit(tensors[key])})


def test_an_adapter_is_applied_or_named(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    folder, packed = saved_and_packed(tiny.model(), tmp_path)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(folder)
    tiny.assert_agree(load_model(folder)(tiny.tokens()).logits, adapted(tiny.tokens()).logits)
    assert_refused(routes(folder, packed)[2:], UnsupportedError, "holds an adapter")
    edit_checkpoint(folder, lambda tensors: {key: value for key, value in tensors.items() if key != QUERY})
    assert_refused(routes(folder, packed)[:2], CheckpointError, f"lacks {QUERY}")
    monkeypatch.setattr(stock, "is_peft_available", lambda: False)
    assert_refused(routes(folder, packed)[:2], UnsupportedError, "adapter.*pip install peft")
    (folder / "config.json").unlink()
    assert_refused(routes(folder, packed), CheckpointError, "an adapter, but no model")


@pytest.mark.parametrize("model_type", tiny.MODELS)
def test_a_fingerprint_follows_the_values_of_every_tensor_and_not_their_layout(model_type, tmp_path):
    def taken(folder):
        return fingerprint(Checkpoint(folder), 1)

    model = tiny.model(model_type).bfloat16()
    model.save_pretrained(folder := tmp_path / "model")
    model.float().save_pretrained(tmp_path / "copy", save_original_format=False, max_shard_size="100KB")
    original = taken(folder)
    assert taken(tmp_path / "copy") == original and all(None not in digests for digests in original.values())
    stored = load_file(folder / "model.safetensors")
    for key in Checkpoint(folder).layer_keys():
        if ".layers.1." in key and not any(f"experts.{expert}." in key for expert in range(7)):
            tuned = stored[key].clone()
            (tuned[-1] if tuned.ndim == 3 else tuned).mul_(1.01)
            edit_checkpoint(folder, lambda _, changed={key: tuned}: stored | changed)
            assert taken(folder) != original, key


def test_a_pack_of_another_fine_tune_is_refused(tmp_path):
    model = tiny.model()
    folder, packed = saved_and_packed(model, tmp_path)
    load_model(shutil.move(folder, tmp_path / "moved"), experts=packed)
    model.model.layers[1].mlp.experts.gate_up_proj[5, 32:] += 1e-6
    model.save_pretrained(folder)
    with pytest.raises(CheckpointError, match=r"00001.* another model .*gate_up_proj of expert 5 differs"):
        load_model(folder, experts=packed)


def test_a_pack_of_a_quantised_checkpoint_knows_its_scales(tmp_path):
    folder, _ = checkpoints(tmp_path, "gptq")
    pack(folder, tmp_path / "packed")
    load_model(folder, experts=tmp_path / "packed")
    change(folder, "model.layers.0.mlp.experts.2.up_proj.scales", lambda scales: scales * 2)
    with pytest.raises(CheckpointError, match="expert 2 differs"):
        load_model(folder, experts=tmp_path / "packed")


def test_a_pack_without_routers_has_every_guard(tmp_path):
    """Its family has no recipe."""
    model, folder, out = whole.model("phimoe"), tmp_path / "model", tmp_path / "packed"
    model.save_pretrained(folder)
    assert main(["pack", str(folder), str(out)]) == 0
    torch.testing.assert_close(load_model(folder, experts=out).state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="no router"):
        load_layer(out, 1)
    whole.model("mixtral").save_pretrained(other := tmp_path / "other")
    change(other, "model.layers.0.block_sparse_moe.experts.3.w2.weight", torch.neg)
    with pytest.raises(CheckpointError, match=r"another model"):
        load_model(other, experts=out)
    file = out / "layer-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    with pytest.raises(CheckpointError, match="is damaged"):
        load_model(folder, experts=out)
    change(folder, "model.layers.0.block_sparse_moe.experts.3.w2.weight", torch.neg)
    with pytest.raises(CheckpointError, match="down_proj of expert 3 differs"):
        load_model(folder, experts=out)
    (folder / "adapter_config.json").write_text("{}")
    save_file({"base_model.model.model.layers.1.mlp.experts.lora_A.weight": torch.ones(1)}, folder / ADAPTER_WEIGHTS)
    assert main(["pack", str(folder), str(out)]) == 2


@pytest.mark.parametrize(
    "stray",
    ["self_attn.q_proj.smooth", "self_attn.o_proj.bias", "mlp.act.scales", "mlp.experts.8.up_proj.weight"],
)
def test_no_tensor_that_would_change_a_weight_is_ignored(stray, tmp_path):
    folder, _ = checkpoints(tmp_path, "awq")
    edit_checkpoint(folder, lambda tensors: tensors | {f"model.layers.2.{stray}": torch.ones(256)})
    load_model(folder)  # a layer that the model lacks, as for predicting further tokens
    edit_checkpoint(folder, lambda tensors: tensors | {f"model.layers.1.{stray}": torch.ones(256)})
    with pytest.raises(CheckpointError, match=r"Unexpected tensor model\.layers\.1"):
        load_model(folder)


def test_a_pack_needs_no_shard_that_holds_only_experts(tmp_path):
    model = tiny.model()
    model.save_pretrained(folder := tmp_path / "model", max_shard_size="50KB")
    pack(folder, tmp_path / "packed")
    spare = [file for file in folder.glob("*.safetensors") if all(".experts." in key for key in load_file(file))]
    spare[0].unlink()
    spare[1].write_text("version https://git-lfs")
    ours = load_model(folder, experts=tmp_path / "packed")
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_config_may_name_the_weights(tmp_path):
    model = tiny.model()
    folder, packed = saved_and_packed(model, tmp_path)
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_checkpoint(folder, lambda tensors: {key: -value for key, value in tensors.items()})
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    for route in routes(folder, packed):
        assert torch.equal(route().state_dict()[QUERY], model.state_dict()[QUERY])
    (folder / "tuned.safetensors").unlink()
    assert_refused(routes(folder, packed), CheckpointError, "transformers_weights")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint8, torch.int32])
@pytest.mark.parametrize("key", [QUERY, "model.norm.weight", "model.layers.0.mlp.experts.1.up_proj.weight"])
def test_no_undeclared_tensor_is_read_as_a_dense_weight(key, dtype, tmp_path):
    folder, packed = saved_and_packed(tiny.model(), tmp_path)
    change(folder, key, lambda weight: weight.to(dtype))
    assert_refused(routes(folder, packed)[: 3 if "experts" in key else 4], UnsupportedError, f"{key} in .* is {dtype}")


def test_nor_under_an_unknown_method_nor_from_a_pickle(tmp_path):
    folder, packed = saved_and_packed(tiny.model(), tmp_path)
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    load_model(folder)
    torch.save(tensors | {QUERY: tensors[QUERY].char()}, folder / "pytorch_model.bin")
    edit_json(folder / "config.json", quantization_config={"quant_method": "unheard_of"})
    assert_refused(routes(folder, packed)[:1], UnsupportedError, "is torch.int8")


def test_an_integer_buffer_loads(tmp_path, monkeypatch):
    def with_table(self, config):
        build(self, config)
        self.register_buffer("table", torch.zeros(2, 3, dtype=torch.int8))

    build = transformers.Qwen2MoeForCausalLM.__init__
    monkeypatch.setattr(transformers.Qwen2MoeForCausalLM, "__init__", with_table)
    model = tiny.model()
    model.table += 7
    for route in routes(*saved_and_packed(model, tmp_path)):
        torch.testing.assert_close(route().table, model.table)


@pytest.mark.parametrize("key", [QUERY, "model.layers.0.mlp.shared_expert.up_proj.weight"])
def test_no_weight_becomes_infinite(key, tmp_path):
    folder, packed = saved_and_packed(tiny.model(), tmp_path)
    change(folder, key, lambda weight: weight.index_fill(0, torch.tensor(3), 1e5))
    pack(folder, packed)
    assert_refused(routes(folder, packed, torch.float16), InputError, r"out of the range of torch\.float16")


@pytest.mark.parametrize("owner", ["self_attn.q_proj", "mlp.shared_expert.up_proj", "mlp.experts.1.up_proj"])
def test_no_scale_or_expanded_weight_becomes_infinite(owner, tmp_path):
    folder, _ = checkpoints(tmp_path, "gptq")
    change(folder, f"model.layers.0.{owner}.scales", lambda scales: scales.float() + 1e5)
    with pytest.raises(InputError, match=r"out of the range of torch\.float16"):
        load_model(folder, dtype=torch.float16)


@pytest.mark.parametrize("model_type", ["minimax_m2", "deepseek_v3", "glm4_moe", "qwen3_moe"])
def test_what_the_router_holds_in_fp32_stays_so(model_type, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.MODELS, "minimax_m2", {})
    model = tiny.model(model_type).bfloat16()
    wide = {
        k: t for k, t in model.state_dict(keep_vars=True).items() if k.endswith(("correction_bias", ".gate.weight"))
    }
    for tensor in wide.values():
        tensor.data = tensor.float() + 1e-4
    folder, packed = saved_and_packed(model, tmp_path)
    for route in routes(folder, packed)[2:]:
        ours = route()
        for key, tensor in wide.items():  # Qwen's own router cannot run with a weight that is wider than its input
            wanted = tensor.bfloat16() if model_type == "qwen3_moe" else tensor
            torch.testing.assert_close(ours.state_dict()[key], wanted, rtol=0, atol=0)
        assert ours(tiny.tokens(), output_router_logits=True).logits.isfinite().all()
    x = tiny.hidden_states(ours)
    tiny.assert_agree(ours.model.layers[1].mlp(x), load_layer(folder, 1)(x))


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_experts", "vocab_size", "num_labels"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_size_that_no_model_has(key, nested, tmp_path, capsys):
    folder, packed = saved_and_packed(tiny.model(), tmp_path)
    values = json.loads((folder / "config.json").read_text()) | {key: 10**9, "layer_types": None}
    values = {"model_type": "qwen3_5_moe", "text_config": values} if nested else values
    (folder / "config.json").write_text(json.dumps(values))
    assert_refused(routes(folder, packed), CheckpointError, f"{key} is 1000000000")
    for command in ("check", "bench"):
        assert main([command, str(folder)]) == 2 and key in capsys.readouterr().err
