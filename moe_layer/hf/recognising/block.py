"""Decides whether a block can be fused, by comparing its own forward with ours on a small random twin."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from moe_layer.checkpoint import ModelConfig
from moe_layer.config import RouterConfig
from moe_layer.errors import ConfigError, InputError, MoEError
from moe_layer.hf.accelerate_internals import is_wrapped
from moe_layer.hf.classes import stock_class
from moe_layer.hf.recognising.assumptions import is_stock, methods_of, settings_of
from moe_layer.hf.recognising.plans import BlockPlan, ExpertsPlan, Slot, run
from moe_layer.hf.recognising.roles import NotFused, own_tensors, router_name, tensor_roles
from moe_layer.hf.recognising.stand_in import logits_dtype_of, random_twin
from moe_layer.hf.transformers_internals import GATE
from moe_layer.torch_internals import children
from moe_layer.weights import RouterWeights, SharedWeights

# Blocks whose second result no caller in transformers reads.
_RETURN_UNUSED_PAIRS = ("GptOssMLP", "Llama4TextMoe")
_TOKENS = 64
_LOUD = 256  # logits so many times larger saturate a sigmoid


def plan_block(
    block: Any, experts: nn.Module, plan: ExpertsPlan, verdicts: dict[str, BlockPlan | str] | None = None
) -> BlockPlan | str:
    """The plan that reproduces the block, or why it keeps its own router. Like blocks share one of `verdicts`."""
    if block is None:
        return "the experts have no router beside them"
    if children(block).get("experts") is not experts or is_parametrized(experts):
        return "an adapter wraps the experts"
    for name, module in block.named_modules():
        if getattr(module.forward, "__func__", None) is not type(module).forward and not is_wrapped(module):
            return f"parallelism or another library wraps the forward of `{name or type(block).__name__}`"
    verdicts, key = {} if verdicts is None else verdicts, _signature(block) + repr(plan)
    if key not in verdicts:
        try:
            # Batch invariance changes only the rounding, and is many times slower on the CPU.
            verdicts[key] = replace(_probe(block, replace(plan, batch_invariant=False)), experts_plan=plan)
        except NotFused as reason:
            verdicts[key] = str(reason)
    return verdicts[key]


def _signature(block: nn.Module) -> str:
    """Equal for blocks that compute the same function of their weights."""
    return repr(
        [
            (
                name,
                id(stock_class(module)),
                id(vars(module).get("config")),
                [item for item in settings_of(module).items() if item[0] != "layer_idx"],
                [id(vars(module).get(method)) for method in methods_of(module) if method != "forward"],
                [(key, t.shape, t.dtype, type(t)) for key, t in own_tensors(module).items()],
            )
            for name, module in block.named_modules()
        ]
    )


def _check_stock(block: nn.Module) -> None:
    for path, module in block.named_modules():
        for name, method in methods_of(module).items():
            hidden = name != "forward" and name in vars(module)
            if (hidden or not is_stock(method)) and name != GATE and "act_fn" not in path:
                raise NotFused(f"`{path or type(block).__name__}.{name}` is not transformers' own")


def _probe(block: Any, experts: ExpertsPlan) -> BlockPlan:
    if experts.activation is None:
        raise NotFused("a norm follows each expert" if experts.post_norm else "the activation is none of ours")
    if len(inspect.signature(stock_class(block).forward).parameters) != 2:
        raise NotFused("the router takes more than the hidden states")
    roles = tensor_roles(block)
    places = {name: place for place, (name, _) in enumerate(block.named_modules(remove_duplicate=False))}

    def slot(name: str) -> Slot:
        parent, _, leaf = name.rpartition(".")
        return places[parent], leaf

    def slots(part: str, fields: tuple[str, ...]) -> tuple[Slot | None, ...]:
        return tuple(slot(roles[f"{part}.{field}"]) if f"{part}.{field}" in roles else None for field in fields)

    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        twin = random_twin(block, experts, roles, generator)
        hidden = twin.state_dict()[roles["router.weight"]].shape[1]
        x = torch.randn(2, _TOKENS // 2, hidden, generator=generator, dtype=torch.float32)
        try:
            theirs = twin(x.clone())
            logits_dtype = logits_dtype_of(block, twin, x)
        except Exception as error:  # any model code may be behind this call, and the model's router can always stay
            raise NotFused(f"the block could not be probed ({type(error).__name__}: {error})") from error
        returns_pair = isinstance(theirs, tuple)
        if returns_pair and type(twin).__name__ not in _RETURN_UNUSED_PAIRS:
            raise NotFused("the model uses routing data that the block returns")
        theirs = theirs[0] if returns_pair else theirs
        modules = [twin.get_submodule(name) for name in places]
        for config in _router_candidates(block, roles, logits_dtype):
            plan = BlockPlan(
                experts=places["experts"],
                router=slots("router", RouterWeights._fields),
                shared=slots("shared", SharedWeights._fields) if "shared.down" in roles else None,
                config=config,
                activation=experts.activation,
                experts_plan=experts,
                jitters=any("jitter" in key and value for m in modules for key, value in vars(m).items()),
                flattens=theirs.ndim == 2,
                returns_pair=returns_pair,
            )
            with suppress(ConfigError, InputError):  # the candidate does not fit these shapes
                if _agree(run(x, modules, plan), theirs):
                    _check_stock(block)
                    return _choosing_on_logits(plan, twin, roles, modules, x) or plan
    raise NotFused("no router rule of ours gives the block's output")


def _choosing_on_logits(
    plan: BlockPlan, twin: Any, roles: dict[str, str], modules: list[Any], x: Tensor
) -> BlockPlan | None:
    """The plan for a router that does so, which shows only where several of its scores round to 1."""
    if plan.config.score != "sigmoid" or plan.config.score_after_top_k or plan.config.selection_bias:
        return None
    twin.get_parameter(roles["router.weight"]).mul_(_LOUD)
    theirs, other = twin(x.clone()), replace(plan, config=replace(plan.config, score_after_top_k=True))
    theirs = theirs[0] if plan.returns_pair else theirs
    return other if _agree(run(x, modules, other), theirs) and not _agree(run(x, modules, plan), theirs) else None


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.numel() != theirs.numel():
        return False
    ours, theirs = ours.reshape(_TOKENS, -1), theirs.reshape(_TOKENS, -1)
    close = (ours - theirs).norm(dim=1) <= 1e-4 * theirs.norm(dim=1)
    return int(close.sum()) >= _TOKENS - 1  # one token may meet a tie


def _router_candidates(block: Any, roles: dict[str, str], logits_dtype: str) -> Iterator[RouterConfig]:
    """The family's own recipe first, since kernels compiled ahead were compiled for it; then every rule we have."""
    with suppress(MoEError):
        if (model_config := vars(block.experts).get("config")) is not None:
            yield replace(ModelConfig(model_config.to_dict(), "the config").moe.router, logits_dtype=logits_dtype)
    settings = vars(block) | vars(children(block)[router_name(block)])
    scale = next(
        (settings[n] for n in ("routed_scaling_factor", "router_scaling_factor", "route_scale") if n in settings), 1
    )
    groups, top_groups = settings.get("num_group") or 1, settings.get("topk_group") or 1
    groupings = [(1, 1, 2), *((groups, top_groups, best) for best in (2, 1) if top_groups < groups)]
    for score, renormalize, after_top_k, grouping in product(
        ("softmax", "sigmoid", "sqrt_softplus"), (True, False), (False, True), groupings
    ):
        with suppress(ConfigError):
            yield RouterConfig(
                top_k=settings.get("top_k", 0),
                score=score,
                score_after_top_k=after_top_k,
                renormalize=renormalize,
                scale=scale,
                selection_bias="router.selection_bias" in roles,
                num_groups=grouping[0],
                top_groups=grouping[1],
                group_score_experts=grouping[2],
                logits_dtype=logits_dtype,
                bias="router.bias" in roles,
            )
