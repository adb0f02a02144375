"""Tiny transformers models and MoE blocks with random weights."""

import importlib
import inspect
import re
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

HIDDEN, EXPERTS, TOP_K = 64, 8, 2

# Families spell their sizes in many ways. A config takes those of these that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "embed_dim"), HIDDEN),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("shared_intermediate_size", "share_expert_dim", "intermediate_size_mlp"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"), TOP_K),
    **dict.fromkeys(("routed_scaling_factor", "router_scaling_factor", "route_scale"), 2.5),
    "swiglu_limit": 1.5,
    "zero_expert_num": 2,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "vocab_size": 128,
}

WHOLE_MODEL = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "first_k_dense_replace": 0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LATENT_ATTENTION = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
MODELS = {
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": {"layer_types": ["full_attention"] * 2},
    "olmoe": {},
    "granitemoe": {},
    "deepseek_v2": {**LATENT_ATTENTION, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {**LATENT_ATTENTION, "first_k_dense_replace": 1, "num_hidden_layers": 3},
    "glm4_moe": {},
    "gpt_oss": {},
    "llama4_text": {"num_experts_per_tok": 1},
}


def randomize(module, seed=0):
    """Weights of a size that keeps activations near 1, and biases that matter. transformers' own are far smaller."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            is_scale = tensor.ndim < 2 and "bias" not in name
            steers = name.endswith(("correction_bias", "expert_bias", "balancing_biases"))  # no expert may starve
            tensor.copy_(1 + noise / 8 if is_scale else noise / (32 if steers else 8))
    return module.eval()


def place(module, device):
    """fp32 on the CPU and bf16 on a GPU."""
    return module.to(device, torch.float32 if device == "cpu" else torch.bfloat16)


def config_of(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = config_class().to_dict()
    values = {name: value for name, value in (SIZES | WHOLE_MODEL).items() if name in known}
    return config_class(**values | MODELS[model_type] | changes)


def model(model_type="qwen2_moe", device="cpu", **changes):
    built = transformers.AutoModelForCausalLM.from_config(config_of(model_type, **changes))
    return place(randomize(built), device)


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(128)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def tokens(device="cpu", count=24):
    return torch.randint(3, SIZES["vocab_size"], (2, count), generator=torch.Generator().manual_seed(1)).to(device)


def hidden_states(module, count=64):
    like = next(p for name, p in module.named_parameters() if name.endswith("down_proj"))
    return torch.randn(2, count, HIDDEN, generator=torch.Generator().manual_seed(1)).to(like)


def exchange_experts(experts, a, b):
    for parameter in experts.parameters(recurse=False):
        parameter.data[[a, b]] = parameter.data[[b, a]]


def first(output):
    return output[0] if isinstance(output, tuple) else output


def assert_agree(ours, stock, whole_model=False):
    """In fp32, every token is within 1e-4.

    In bf16 both sides round, and tokens that meet a tie part ways. In a whole model, attention passes that on.
    """
    assert ours.shape == stock.shape and ours.dtype == stock.dtype
    share, bound = (1.0, 1e-4) if stock.dtype == torch.float32 else (0.5, 0.05) if whole_model else (0.85, 0.02)
    ours, stock = (y.detach().float().flatten(0, -2) for y in (ours, stock))
    errors = (ours - stock).norm(dim=-1) / stock.norm(dim=-1).clamp(min=1e-30)
    assert errors.isfinite().all() and errors.quantile(share) <= bound, errors.quantile(share)


_EXPERTS_CLASS = re.compile(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)|^class (Llama4TextExperts)", re.M)


@cache
def families():
    """Each family in the installed transformers that we swap, with the names of its experts classes."""
    files = sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"))
    found = {file.parent.name: _EXPERTS_CLASS.findall(file.read_text(encoding="utf-8")) for file in files}
    return {family: [a or b for a, b in matches] for family, matches in found.items() if matches}


def blocks(family):
    """Each MoE block of a family. Where a decoder layer calls the experts itself, the experts stand for the block."""
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    classes = re.split(r"^class ", inspect.getsource(modeling), flags=re.M)[1:]
    for experts in families()[family]:
        owners = [text for text in classes if f"self.experts = {experts}(" in text and "self.self_attn" not in text]
        for name in [re.match(r"\w+", text)[0] for text in owners] or [experts]:
            yield randomize(_build(getattr(modeling, name), family))


def _build(block_class, family):
    """The block, from the first of the family's config classes that has all it needs."""
    configuration = importlib.import_module(f"transformers.models.{family}.configuration_{family}")
    parameters = inspect.signature(block_class.__init__).parameters
    extra = {name: value for name, value in {"layer_idx": 3, "intermediate_size": 32}.items() if name in parameters}
    failures = []
    for config_class in vars(configuration).values():
        if inspect.isclass(config_class) and config_class.__module__ == configuration.__name__:
            try:
                uniform = {"pyramid_num_routed": [EXPERTS] * 42}  # else these layers differ in their number of experts
                config = config_class(**uniform if config_class.__name__ == "Dots3NoteVisionConfig" else {})
                config.allow_global_per_layer_attribute_access = True
                for name, value in SIZES.items():
                    if name in vars(config) or name in config.attribute_map:
                        per_layer = isinstance(getattr(config, name, None), list)
                        setattr(config, name, [value] * len(getattr(config, name)) if per_layer else value)
                if not hasattr(config, "shared_expert_intermediate_size") and "Talker" in block_class.__name__:
                    config.shared_expert_intermediate_size = 32  # Qwen3-Omni's talker has no default for it
                config._experts_implementation = "eager"
                with torch.device("meta"):  # in case a size was missed
                    assert sum(p.numel() for p in block_class(config, **extra).parameters()) < 5_000_000
                return block_class(config, **extra)
            except Exception as error:
                failures.append(f"{config_class.__name__}: {error!r}")
    raise AssertionError(f"cannot build a tiny {block_class.__name__}: {failures}")
