"""Writes what users of a release may hold, with that release's outputs and signatures, into a folder beside this file.

From the root of this repository, with the oldest transformers that the release supports:

    git worktree add ../release COMMIT
    PYTHONPATH=../release:tests python -P -m released.write_samples COMMIT

The tests find the folder. Never write a release's folder again with later code: its files stand for those of users.
All weights are seeded random numbers.
"""

import argparse
import copy
import json
import os
import pickle
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import moe_layer
import moe_layer.hf
from moe_layer import Activation, MoEConfig, MoELayer, RouterConfig, cli
from moe_layer.formats import Fp8Block, Int4, Mxfp4

from . import signatures
from .samples import HERE, digests, name_of

TOKENS = 8
PLAIN = MoEConfig(hidden_size=64, intermediate_size=32, num_experts=4, router=RouterConfig(top_k=2))
GROUPED = RouterConfig(
    top_k=3,
    score="sigmoid",
    scale=2.5,
    selection_bias=True,
    num_groups=4,
    top_groups=2,
    group_score_experts=1,
    logits_dtype="float32",
    bias=True,
    epsilon=0.125,
)
FULL = MoEConfig(
    hidden_size=32,
    intermediate_size=16,
    num_experts=8,
    router=GROUPED,
    activation=Activation(name="gpt_oss", limit=1.5, slope=1.25),
    expert_bias=True,
    shared_intermediate_size=24,
    shared_gate=True,
)
# The options that FULL leaves at their defaults.
OTHER = MoEConfig(
    hidden_size=32,
    intermediate_size=16,
    num_experts=4,
    router=RouterConfig(top_k=2, score="sqrt_softplus", score_after_top_k=True, renormalize=False),
    activation="relu2",
    weight_inputs=True,
)
TWO_BLOCKS = replace(PLAIN, hidden_size=144, intermediate_size=16)  # of FP8 scales, the second ragged

# name -> config, dtype, format, batch_invariant
LAYERS = {
    "dense": (FULL, torch.bfloat16, None, False),
    "dense_other": (OTHER, torch.float32, None, False),
    "invariant": (replace(PLAIN, hidden_size=32, intermediate_size=16), torch.float32, None, True),
    "fp8_block": (TWO_BLOCKS, torch.bfloat16, Fp8Block(), False),
    "fp8_per_row": (replace(PLAIN, intermediate_size=16), torch.bfloat16, Fp8Block(per_row=True), False),
    "int4": (replace(PLAIN, shared_intermediate_size=8), torch.bfloat16, Int4(group_size=32), False),
    "int4_zero_points": (PLAIN, torch.float16, Int4(group_size=32, zero_points=True), False),
    "mxfp4": (replace(PLAIN, activation="gpt_oss", expert_bias=True), torch.bfloat16, Mxfp4(), False),
}
PACKED_FOLDERS = {"packed_dense": [], "packed_int4": ["--format", "int4", "--group-size", "32"]}

# Families spell their sizes in many ways. A config takes those of these that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "vocab_size", "max_position_embeddings"), 32),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "shared_expert_intermediate_size": 16,
    "num_experts_per_tok": 2,
    "head_dim": 8,
}


def randomize(module):
    """Weights that keep activations near 1, and that bf16 holds exactly."""
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape) / (tensor.shape[-1] ** 0.5 if tensor.ndim > 1 else 8)
        tensor.copy_((noise + ("norm" in name)).bfloat16())
    return module.eval()


def clear_tokens(layer):
    """Tokens far from any tie, so that every device and dtype routes them alike."""
    router = copy.deepcopy(layer).float().router
    x = torch.randn(64 * TOKENS, layer.config.hidden_size).bfloat16().float()
    ids = router(x)[0]
    steady = torch.stack([(router(x + 0.05 * torch.randn_like(x))[0] == ids).all(1) for _ in range(64)]).all(0)
    assert steady.sum() >= TOKENS
    return x[steady][:TOKENS].bfloat16()


def record_layer(name, layer, files, tensors):
    x = tensors[f"{name}.x"] = clear_tokens(layer)
    for dtype in {layer.experts.dtype, torch.float32, torch.bfloat16}:
        tensors[f"{name}.{name_of(dtype)}"] = copy.deepcopy(layer).to(dtype)(x.to(dtype))
    format = layer.experts.format
    return {
        "config": layer.config.to_dict(),
        "dtype": name_of(layer.experts.dtype),
        "format": format and type(format).__name__,
        "format_fields": format and {key: value for key, value in format.to_dict().items() if key != "name"},
        "batch_invariant": layer.batch_invariant,
        "digests": digests(layer),
        "files": files,
    }


def write_layer(name, tensors):
    config, dtype, format, batch_invariant = LAYERS[name]
    layer = randomize(MoELayer(config, dtype=dtype, batch_invariant=batch_invariant))
    layer = layer if format is None else moe_layer.quantize(layer, format)
    layer(torch.ones(1, config.hidden_size, dtype=dtype))  # whatever a call leaves in the layer is saved too
    files = {"whole": f"layers/{name}.whole.pt", "settings": f"layers/{name}.settings.pkl"}
    torch.save(layer, files["whole"])
    Path(files["settings"]).write_bytes(pickle.dumps((config, format)))
    if not batch_invariant:  # which neither of these holds
        files |= {"packed": f"layers/{name}.packed.safetensors", "state": f"layers/{name}.state.pt"}
        moe_layer.save_layer(layer, files["packed"])
        torch.save(layer.state_dict(), files["state"])
    if name in ("int4_zero_points", "mxfp4"):
        files["bare_state"] = f"layers/{name}.state.safetensors"
        save_file(layer.state_dict(), files["bare_state"])
    if name in ("dense", "int4"):
        files["parts"] = f"layers/{name}.parts.pkl"
        Path(files["parts"]).write_bytes(pickle.dumps((layer.router, layer.experts, layer.shared)))
    return record_layer(name, layer, files, tensors)


def tiny_model(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = config_class().to_dict()
    config = config_class(**{name: value for name, value in SIZES.items() if name in known} | changes)
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


def write_packed_folders(tensors):
    tiny_model("qwen2_moe", moe_intermediate_size=32).bfloat16().save_pretrained("checkpoint")
    for name, options in PACKED_FOLDERS.items():
        assert cli.main(["pack", "checkpoint", name, *options]) == 0
        model = moe_layer.load_model("checkpoint", experts=name, dtype=torch.float32)
        tensors[f"{name}.logits"] = model(tensors["input_ids"]).logits
        yield name, record_layer(name, moe_layer.load_layer(name, layer_index=0), {"folder": name}, tensors)


def swapped(model_type, batch_invariant=False, **changes):
    model = tiny_model(model_type, **changes)
    moe_layer.swap(model, batch_invariant=batch_invariant)
    return model


def reloaded(model, load):
    """By a relative path, since the model remembers it."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        model.save_pretrained("model")
        return load("model")


def by_name(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="moe_layer")


def models():
    """Each name and model, and whether its block is fused."""
    yield "by_name", reloaded(tiny_model("mixtral"), by_name), False
    yield "shared_expert", swapped("qwen2_moe"), True
    yield "gpt_oss", swapped("gpt_oss", swiglu_limit=1.5), True
    yield "llama4", swapped("llama4_text", num_experts_per_tok=1), True
    yield "unfused", swapped("phimoe"), False
    yield "batch_invariant", swapped("qwen3_moe", batch_invariant=True), True
    wide = tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=128, head_dim=8)
    yield "int4", reloaded(wide, lambda path: moe_layer.load_model(path, format="int4")), True


def write_models(tensors):
    for name, model, fused in models():
        tensors[f"models.{name}"] = model(tensors["input_ids"]).logits
        torch.save(model, f"models/{name}.pt")
        [block] = [path for path, module in model.named_modules() if "experts" in module._modules]
        [router] = [part for part in ("gate", "router") if hasattr(model.get_submodule(block), part)]
        yield name, {"block": block, "router": f"{block}.{router}", "fused": fused, "packed": name == "int4"}


def write_changed_top_k(tensors):
    """A router that was changed after the swap. The output to expect is stock transformers'."""
    stock = tiny_model("qwen3_moe")
    model = copy.deepcopy(stock)
    moe_layer.swap(model)
    for each in (stock, model):
        each.model.layers[0].mlp.gate.top_k = 3
    tensors["models.changed_top_k"] = stock(tensors["input_ids"]).logits
    torch.save(model, "models/changed_top_k.pt")


def to_json(value, levels, indent=""):
    """With a line for each entry down to that level, so that a diff can be read."""
    if not (levels and isinstance(value, dict) and value):
        return json.dumps(value)
    lines = [f"{indent} {json.dumps(key)}: {to_json(item, levels - 1, indent + ' ')}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


@torch.no_grad()
def write():
    torch.manual_seed(0)
    for folder in ("layers", "models"):
        os.mkdir(folder)
    tensors = {"input_ids": torch.randint(1, SIZES["vocab_size"], (2, TOKENS))}
    samples = {
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "layers": {name: write_layer(name, tensors) for name in LAYERS} | dict(write_packed_folders(tensors)),
        "models": dict(write_models(tensors)),
    }
    write_changed_top_k(tensors)
    save_file(tensors, "outputs.safetensors")
    Path("samples.json").write_text(to_json(samples, 3) + "\n")
    Path("signatures.json").write_text(to_json(signatures.describe_all(), 1) + "\n")
    Path("commands.json").write_text(to_json(signatures.describe_commands(), 2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit", help="the release's commit, which names the folder")
    folder = HERE / parser.parse_args().commit
    if Path(moe_layer.__file__).resolve().parents[1] == HERE.resolve().parents[1]:
        parser.error("moe_layer comes from this checkout; put the release's on PYTHONPATH")
    if folder.exists():
        parser.error(f"{folder} exists")
    folder.mkdir()
    with chdir(folder):
        write()
    print(f"Wrote {folder} with {Path(moe_layer.__file__).parent}")


if __name__ == "__main__":
    main()
