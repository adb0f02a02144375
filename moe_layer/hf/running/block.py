"""A transformers MoE block as one call of ours: router, routed experts and shared expert."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layer import formats
from moe_layer.hf.accelerate_internals import is_wrapped, only_placed
from moe_layer.hf.classes import Swapped, stock_class
from moe_layer.hf.recognising.assumptions import Assumptions, is_stock
from moe_layer.hf.recognising.block import plan_block
from moe_layer.hf.recognising.experts import plan_experts
from moe_layer.hf.recognising.plans import (
    BlockPlan,
    cache_of,
    dtype_of,
    is_experts,
    run,
    tensors_at,
    wants_fp8,
    weights_of,
)
from moe_layer.hf.running import adapters
from moe_layer.hf.running import experts as routed
from moe_layer.hf.running.cached_module import OurModule
from moe_layer.hf.running.factors import low_ranks_of
from moe_layer.hf.transformers_internals import implementation_of, is_recorder, records_routing, sharding_cells
from moe_layer.jit.launch import Kernel
from moe_layer.kernels import layer_kernels
from moe_layer.peft_internals import unwrap, without_wrappers
from moe_layer.torch_internals import children, has_forward_hooks, has_global_hooks, has_hooks, member
from moe_layer.weights import LowRanks, SharedWeights, adapted, in_format


def _skippable_modules(block: Any, plan: BlockPlan, assumptions: Assumptions) -> list[Any] | None:
    """The block and the modules under it, or None when something needs their own forwards to run in this call."""
    # A checkpointed layer runs again in the backward, where it must take the same path although nothing records.
    learns = block.training and torch.is_grad_enabled()
    if has_global_hooks() or (plan.jitters and block.training) or (learns and not plan.experts_plan.batch_invariant):
        return None

    def is_idle(hook: object) -> bool:
        return is_recorder(hook) and not learns and not records_routing()

    modules = assumptions.modules(block)
    if modules is None or (plan.returns_pair and has_forward_hooks(block, is_idle)):
        return None
    for module in modules[1:]:
        if has_hooks(module, is_idle) or ("forward" in module.__dict__ and not calls_own_forward(module, block)):
            return None
    return modules


def _under_adapter(block: Any, plan: BlockPlan, assumptions: Assumptions) -> tuple[list[Any] | None, LowRanks | None]:
    """`_skippable_modules` for a block whose experts PEFT has wrapped, and what its adapters add, if anything."""
    experts, wrappers = unwrap(children(block).get("experts"))
    if not wrappers or torch.compiler.is_compiling():  # a trace cannot make a module
        return None, None
    modules = _skippable_modules(without_wrappers(block), plan, assumptions)
    if modules is None or not adapters.may_skip(experts, wrappers):
        return None, None
    return modules, low_ranks_of(experts, wrappers)


def calls_own_forward(module: Any, block: nn.Module) -> bool:
    own = getattr(module.forward, "__func__", None) is type(module).forward and module.forward.__self__ is module
    return own or only_placed(module, block)


class Block(Swapped, pickled_as="block"):
    _moe_layer_block: tuple[BlockPlan, Assumptions] | None

    def follow(self, plan: BlockPlan | str) -> None:
        """From now on, runs by the plan for as long as the block stays as it is."""
        bare = without_wrappers(self)
        paths = [path for path, _ in bare.named_modules(remove_duplicate=False) if path]
        self._moe_layer_block = None if isinstance(plan, str) else (plan, Assumptions(bare, paths))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_moe_layer_block": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is recognised afresh, since its classes may not be what they were."""
        super().__setstate__(state | {"_moe_layer_block": None})
        experts, _ = unwrap(self.experts)
        if is_experts(experts):
            experts._moe_layer_plan = plan_experts(experts, experts._moe_layer_plan.batch_invariant)
            self.follow(plan_block(without_wrappers(self), experts, experts._moe_layer_plan))

    def forward(self, hidden_states: Tensor) -> Any:
        if self._moe_layer_block is None:
            return self._unfused(hidden_states)
        plan, assumptions = self._moe_layer_block
        modules, low_ranks = _skippable_modules(self, plan, assumptions), None
        if modules is None:
            modules, low_ranks = _under_adapter(self, plan, assumptions)
        if modules is None or not _is_ours(modules[plan.experts], plan, hidden_states):
            return self._unfused(hidden_states)
        y = run(hidden_states, modules, plan, low_ranks)
        if plan.flattens:
            y = y.flatten(0, -2)
        return (y, None) if plan.returns_pair else y

    def kernels(self, dtype: torch.dtype) -> tuple[Kernel, ...]:
        """All that its fused forward can launch, on any number of tokens. The block must be on a GPU."""
        if self._moe_layer_block is None:
            return ()
        plan, assumptions = self._moe_layer_block
        modules, low_ranks = assumptions.modules(self), None
        if modules is None:
            modules, low_ranks = _under_adapter(self, plan, assumptions)
        if modules is None or plan.experts_plan.weight_inputs:
            return ()
        if (cached := cache_of(modules[plan.experts])) and cached.weights is None:  # a copy that has yet to be called
            return ()
        experts = weights_of(modules[plan.experts], plan.experts_plan)
        shared = None if plan.shared is None else SharedWeights(*tensors_at(modules, plan.shared))
        own = cached.weights if cached else None
        invariant, found = plan.experts_plan.batch_invariant, list[Kernel]()
        for format in formats.of_calls(experts.down.format, wants_fp8(modules[plan.experts])):
            weights = adapted(in_format(own.slots if own else experts, format), low_ranks or LowRanks())
            found += layer_kernels(plan.config, weights, shared, plan.activation, dtype, invariant, own)
        return tuple(dict.fromkeys(found))

    def _unfused(self, hidden_states: Tensor) -> Any:
        return super().forward(hidden_states)


def _is_ours(experts: Any, plan: BlockPlan, x: Tensor) -> bool:
    """False once `set_experts_implementation` has chosen another, and where autocast has changed the input's dtype."""
    dtype = member(experts, "down_proj").dtype
    if x.dtype != dtype and (dtype.itemsize > 1 or x.dtype != dtype_of(experts)):
        return False
    return plan.experts_plan.weight_inputs or implementation_of(experts.config) == routed.IMPLEMENTATION


class Llama4Block(Block, pickled_as="llama4 block"):
    """Llama 4's own forward sends every token to every expert, so its unfused path is ours too."""

    def _unfused(self: Any, hidden_states: Tensor) -> Any:
        (experts, wrappers), router = unwrap(self.experts), self.router
        wrapped = "forward" in experts.__dict__ and not is_wrapped(experts) and not sharding_cells(experts)
        patched = not (is_stock(stock_class(self).forward) and is_stock(stock_class(experts).forward))
        watched = wrapped or any(map(has_hooks, (experts, *wrappers))) or not isinstance(experts, Swapped)
        if patched or (watched and not isinstance(experts, OurModule)):  # these expect the dense layout
            return super()._unfused(hidden_states)
        x = hidden_states.flatten(0, -2)
        scores, logits = router(x)
        # Whoever changes the router's output may give a token any number of experts.
        as_built = is_stock(type(router).forward) and not has_hooks(router, is_recorder)
        as_built = as_built and ("forward" not in router.__dict__ or is_wrapped(router))
        ids = scores.abs().topk(router.top_k if as_built else scores.shape[1]).indices
        weights = scores.gather(1, ids)
        return self.experts(x, ids.masked_fill(weights == 0, -1), weights) + self.shared_expert(x), logits


class Llama4Experts(Swapped, pickled_as="llama4 experts"):
    def forward(self, hidden_states: Tensor, *routing: Any, **options: Any) -> Tensor:
        if routing:
            return routed.forward(self, hidden_states, *routing, **options)
        return super().forward(hidden_states, **options)
