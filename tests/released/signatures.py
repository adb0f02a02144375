"""The public names and the command as plain data, and which changes to them would break a caller."""

import argparse
import inspect
import pkgutil
from functools import cache, reduce
from unittest import mock

import torch

import moe_layer
from moe_layer.cli import _parser

_ROUTER = "top_k score score_after_top_k renormalize epsilon scale selection_bias num_groups top_groups"
_LAYER = "hidden_size intermediate_size num_experts router activation expert_bias shared_intermediate_size"

# What the manual names. An owner in angle brackets is an object that `_example` makes.
PUBLIC = {
    "moe_layer": "Activation MoEConfig MoEError MoELayer RouterConfig quantize load_layer save_layer"
    " load_model restore swap",
    "moe_layer.Activation": "from_dict",
    "moe_layer.RouterConfig": "from_dict",
    "moe_layer.MoEConfig": "from_dict from_pretrained",
    "moe_layer.errors": "MoEError CheckpointError ConfigError InputError KernelError UnsupportedError",
    "moe_layer.formats": "Fp8Block Int4 Mxfp4",
    "moe_layer.ops": "combine dispatch grouped_gemm route",
    "moe_layer.hf": "load_model restore swap",
    "moe_layer.parallel": "ExpertParallel",
    "moe_layer.parallel.ExpertParallel": "load forward",
    "moe_layer.compat.fastdeploy": "ep_moe_expert_combine fused_expert_moe moe_expert_dispatch moe_expert_ffn"
    " moe_expert_reduce",
    "moe_layer.compat.transformer_engine": "fused_compute_score_for_moe_aux_loss fused_moe_aux_loss"
    " fused_topk_with_score_function",
    "moe_layer.compat.unsloth": "calculate_topk get_routing_indices permute torch_grouped_gemm unpermute",
    "<layer>": "forward warmup batch_invariant config router experts shared",
    "<layer>.config": f"to_dict {_LAYER} shared_gate weight_inputs",
    "<layer>.config.router": f"to_dict {_ROUTER} group_score_experts logits_dtype bias",
    "<layer>.config.activation": "to_dict name limit slope",
    "<layer>.router": "forward weight bias selection_bias",
    "<layer>.experts": "forward format dtype gate_up_proj down_proj gate_up_proj_bias down_proj_bias",
    "<layer>.shared": "forward gate_up_proj down_proj gate",
    "<int4>.experts": "forward format dtype dequantize",
    "<int4>.experts.format": "group_size zero_points",
    "<fp8_block>.experts.format": "per_row",
    "<dispatch>": "_fields",
    "<report>": "layers swapped",
    "<layer_report>": "name fused reason path",
}


@cache
def _example(kind):
    if kind == "dispatch":
        return moe_layer.ops.dispatch(torch.zeros(1, 1, dtype=torch.int32), 2)
    if kind == "layer_report":
        return _example("report").layers[0]
    if kind == "report":
        from transformers import MixtralConfig, MixtralModel

        config = MixtralConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        return moe_layer.swap(MixtralModel(config))
    config = moe_layer.MoEConfig(
        hidden_size=128,
        intermediate_size=128,
        num_experts=2,
        router=moe_layer.RouterConfig(top_k=1, bias=True, selection_bias=True),
        activation=moe_layer.Activation(name="gpt_oss"),
        expert_bias=True,
        shared_intermediate_size=8,
        shared_gate=True,
    )
    return moe_layer.MoELayer(config, format=None if kind == "layer" else kind)


def parameters(function):
    """The signature without its annotations, such as ["model", "*", "batch_invariant=False"]."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    words = [str(p) for p in bare]
    if positional_only := sum(p.kind is p.POSITIONAL_ONLY for p in bare):
        words.insert(positional_only, "/")
    keyword_only = [str(p) for p in bare if p.kind is p.KEYWORD_ONLY]
    if keyword_only and not any(p.kind is p.VAR_POSITIONAL for p in bare):
        words.insert(words.index(keyword_only[0]), "*")
    return words


def describe(name):
    """What a caller can rely on. Of a field or a property, that is only that it exists."""
    if name.startswith("<"):
        kind, path = name[1:].split(">.")
        value = reduce(getattr, path.split("."), _example(kind))
    else:
        value = pkgutil.resolve_name(name)
    if name.endswith("._fields"):
        return {"fields": list(value)}
    if inspect.isclass(value):
        is_error = issubclass(value, Exception)
        bases = [base.__name__ for base in value.__mro__[1:-1] if is_error or base is torch.nn.Module]
        return {"bases": bases} if is_error else {"bases": bases, "parameters": parameters(value)}
    return {"parameters": parameters(value)} if inspect.isroutine(value) else {}


def describe_all():
    names = [f"{owner}.{member}" for owner, members in PUBLIC.items() for member in members.split()]
    return {name: describe(name) for name in names}


def _parse(words):
    """The names that can be given by position, those that can be given by keyword, and each default or ""."""
    names = [word.partition("=")[0] for word in words]
    star = next((place for place, name in enumerate(names) if name.startswith("*")), len(names))
    by_keyword = names[names.index("/") + 1 :] if "/" in names else names
    defaults = {name: default for name, _, default in (word.partition("=") for word in words) if name.isidentifier()}
    return [name for name in names[:star] if name != "/"], set(by_keyword) & set(defaults), defaults


def parameter_breaks(old, new):
    (old_order, old_keywords, old_defaults), (order, keywords, defaults) = _parse(old), _parse(new)
    if order[: len(old_order)] != old_order:
        yield f"the positional parameters {old_order} became {order}"
    for name in sorted(old_keywords - keywords):
        yield f"{name} is no longer a keyword"
    for name, default in defaults.items():
        if name not in old_defaults and not default:
            yield f"{name} is new and required"
        elif old_defaults.get(name) and old_defaults[name] != default:
            yield f"the default of {name} was {old_defaults[name]}, and is {default or 'gone'}"


def breaks(old, new):
    """How two results of `describe` differ, leaving out growth that no caller would notice."""
    if old.keys() != new.keys():
        return [f"it is another kind of thing: {old} became {new}"]
    found = [f"it no longer derives from {base}" for base in old.get("bases", []) if base not in new["bases"]]
    if old.get("fields") != new.get("fields"):  # callers unpack the tuple, so it cannot grow
        found.append(f"the fields {old['fields']} became {new['fields']}")
    return [*found, *parameter_breaks(old.get("parameters", []), new.get("parameters", []))]


def arguments(parser):
    """Each flag by its spelling, and each positional argument by its place."""
    positional = [action for action in parser._actions if not action.option_strings]
    named = {f"argument {place}": action for place, action in enumerate(positional, 1)}
    named |= {flag: action for action in parser._actions for flag in action.option_strings if action.dest != "help"}
    return {
        name: {
            "nargs": action.nargs,
            "required": action.required,
            "default": action.default,
            "choices": None if action.choices is None else list(action.choices),
        }
        for name, action in named.items()
    }


def describe_commands():
    """As on a machine without a GPU, since that decides the default of --device."""
    with mock.patch("torch.cuda.is_available", return_value=False):
        [commands] = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return {name: arguments(parser) for name, parser in commands.choices.items()}


def argument_breaks(old, new):
    for name in sorted(old.keys() | new.keys()):
        before, now = old.get(name), new.get(name)
        if now is None:
            yield f"{name} is gone"
        elif now["required"] and not (before and before["required"]):
            yield f"{name} has become required"
        elif before:
            if now["nargs"] != before["nargs"] and (before["nargs"], now["nargs"]) not in ((None, "?"), ("+", "*")):
                yield f"the nargs of {name} was {before['nargs']!r}, and is {now['nargs']!r}"
            if not before["required"] and now["default"] != before["default"]:
                yield f"the default of {name} was {before['default']!r}, and is {now['default']!r}"
            if now["choices"] and not (before["choices"] and set(before["choices"]) <= set(now["choices"])):
                yield f"the choices of {name} were {before['choices']}, and are {now['choices']}"
