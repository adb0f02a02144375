"""Uses the installed wheel as a new user would. Run it from an empty folder."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import moe_layer
from moe_layer import checkpoint, jit, kernels, settings

package = Path(moe_layer.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"{package} is not the installed package"
assert settings.data_folder("cutlass_kernels").parent == settings.data_folder("configs").parent == package
names = {file.parts[0] for file in importlib.metadata.files("moe-layer")}
assert {name for name in names if name != ".." and not name.endswith(".dist-info")} == {"moe_layer"}, names

# With every header in place, one GEMM shows that the compiler and CUTLASS are found.
checkout = Path(__file__).resolve().parents[1] / "cutlass_kernels"
assert all((package / file.relative_to(checkout.parent)).is_file() for file in checkout.rglob("*.cuh"))
specs = kernels.specs_for(checkpoint.read_config("granite-1b"), torch.bfloat16)
jit.compile_spec(next(spec for spec in specs if "gemm" in spec.name))

config = transformers.Qwen3MoeConfig(
    vocab_size=512,
    hidden_size=128,
    moe_intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
)
torch.manual_seed(0)
transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained("model")

command = Path(sys.executable).with_name("moe-layer")
subprocess.run([command, "info"], check=True)
subprocess.run([command, "check", "model"], check=True)
