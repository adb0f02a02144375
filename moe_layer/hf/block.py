"""A transformers MoE block as one call of ours: router, routed experts and shared expert.

A swapped block keeps its modules, parameters and names. Only its class changes, to a subclass whose forward is ours,
so copying and pickling work and the model gains no reference cycle.
"""

from dataclasses import dataclass
from functools import cache
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.utils import output_capturing

from moe_layer.config import Activation, RouterConfig
from moe_layer.hf import experts as routed
from moe_layer.layer import PackedBuffers
from moe_layer.ops import fused
from moe_layer.torch_internals import members
from moe_layer.weights import RouterWeights, SharedWeights

# A module by its place in BlockPlan.tree, counting the block as 0, and the name of one of its tensors.
Slot = tuple[int, str]


@dataclass(frozen=True)
class BlockPlan:
    """Where a block keeps its tensors, and what it computes from them. It holds no tensor and no module."""

    tree: tuple[tuple[int, str, Any], ...]  # each module under the block: its parent's place, its name, its class
    experts: int
    router: tuple[Slot | None, ...]  # the fields of RouterWeights
    shared: tuple[Slot | None, ...] | None  # the fields of SharedWeights
    config: RouterConfig
    activation: Activation
    experts_plan: routed.ExpertsPlan
    jitters: bool  # in training mode the block adds noise
    flattens: bool = False  # it returns [T, H]
    returns_pair: bool = False  # it also returns routing data, which its layer discards

    def __getstate__(self) -> dict[str, Any]:
        """The classes that we derive have no name that pickle could find them by, so they travel as their bases."""
        tree = [(*place, kind.__bases__ if issubclass(kind, Swapped) else kind) for *place, kind in self.tree]
        return vars(self) | {"tree": tree}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tree = tuple((*place, _subclass(*kind) if isinstance(kind, tuple) else kind) for *place, kind in state["tree"])
        vars(self).update(state, tree=tree)


def skippable_modules(block: Any, plan: BlockPlan) -> list[Any] | None:
    """The block and the modules under it, or None when something needs their own forwards to run in this call."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    if plan.jitters and block.training:
        return None
    if plan.returns_pair and block._forward_hooks and _hooks_listen(block):
        return None
    modules = [block]
    for parent, name, kind in plan.tree:
        module = modules[parent]._modules.get(name)
        if (
            type(module) is not kind  # LoRA, quantisation and parametrisation wrap or replace modules
            or module._forward_pre_hooks
            or (module._forward_hooks and _hooks_listen(module))
            or ("forward" in module.__dict__ and not only_placed(module, block))
        ):
            return None
        modules.append(module)
    return modules


def _hooks_listen(module: nn.Module) -> bool:
    """transformers never removes its recording hooks, but they are idle unless this call asks for router outputs."""
    for hook in module._forward_hooks.values():
        if getattr(hook, "__name__", "") != "output_capturing_hook":
            return True
    wanted = output_capturing._active_collector.get()
    return wanted is not None and any("router" in key for key in wanted)


def only_placed(module: nn.Module, block: nn.Module) -> bool:
    """Whether the wrapper on the module's forward is accelerate's, and only moves inputs to where they already are."""
    hook = getattr(module, "_hf_hook", None)
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not getattr(hook, "offload", True)
        and getattr(hook, "execution_device", 0) == getattr(getattr(block, "_hf_hook", None), "execution_device", None)
    )


def _tensors(modules: list[Any], slots: tuple[Slot | None, ...]) -> list[Any]:
    return [None if slot is None else members(modules[slot[0]], slot[1])[0] for slot in slots]


def shared_intermediate_of(block: nn.Module, plan: BlockPlan) -> int:
    """0 without a shared expert."""
    if plan.shared is None:
        return 0
    modules = [block]
    for parent, name, _ in plan.tree:
        modules.append(modules[parent].get_submodule(name))
    return SharedWeights(*_tensors(modules, plan.shared)).down.shape[1]


def run(x: Tensor, modules: list[Any], plan: BlockPlan) -> Tensor:
    weight, bias, selection_bias = _tensors(modules, plan.router)
    if selection_bias is not None and selection_bias.ndim != 1:
        selection_bias = selection_bias.flatten()  # Ernie keeps it as a row
    experts_plan = plan.experts_plan
    return fused.moe(
        x,
        RouterWeights(weight, bias, selection_bias),
        plan.config,
        routed.weights_of(modules[plan.experts], experts_plan),
        None if plan.shared is None else SharedWeights(*_tensors(modules, plan.shared)),
        plan.activation,
        batch_invariant=experts_plan.batch_invariant,
        weight_inputs=experts_plan.weight_inputs,
    )


class Swapped(nn.Module):
    """The first base of every class that we give a module of transformers'; the second is the module's own."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()


class Block(Swapped):
    _moe_layer_block: BlockPlan | None

    def forward(self, hidden_states: Tensor) -> Any:
        plan = self._moe_layer_block
        modules = None if plan is None else skippable_modules(self, plan)
        if plan is None or modules is None or not _is_ours(modules[plan.experts], plan, hidden_states):
            return self._unfused(hidden_states)
        y = run(hidden_states, modules, plan)
        if plan.flattens:
            y = y.flatten(0, -2)
        return (y, None) if plan.returns_pair else y

    def _unfused(self, hidden_states: Tensor) -> Any:
        return super().forward(hidden_states)


def _is_ours(experts: Any, plan: BlockPlan, x: Tensor) -> bool:
    """False once `set_experts_implementation` has chosen another, and where autocast has changed the input's dtype."""
    dtype = members(experts, "down_proj")[0].dtype
    if x.dtype != dtype and (dtype.itemsize > 1 or x.dtype != routed.dtype_of(experts)):
        return False
    return plan.experts_plan.weight_inputs or experts.config._experts_implementation_internal == routed.IMPLEMENTATION


class Llama4Block(Block):
    """Llama 4's own forward sends every token to every expert, so its unfused path is ours too."""

    def _unfused(self: Any, hidden_states: Tensor) -> Any:
        experts = self.experts
        wrapped = "forward" in experts.__dict__ and not hasattr(experts, "_hf_hook") and not _is_sharded(experts)
        watched = wrapped or experts._forward_hooks or experts._forward_pre_hooks  # these expect the dense layout
        if watched and not isinstance(experts, PackedBuffers):
            return super()._unfused(hidden_states)
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return experts(x, ids, weights) + self.shared_expert(x), logits


def _is_sharded(module: nn.Module) -> bool:
    """Whether transformers' tensor parallelism wraps the forward. It passes routing on, and sums over the ranks."""
    return getattr(module.forward, "__name__", None) == "tp_forward"


class Llama4Experts(Swapped):
    def forward(self, hidden_states: Tensor, *routing: Tensor) -> Tensor:
        return routed.forward(self, hidden_states, *routing) if routing else super().forward(hidden_states)


@cache
def _subclass(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {"__module__": stock.__module__})


def _blank(ours: type, stock: type) -> nn.Module:
    return object.__new__(_subclass(ours, stock))


def stock_class(module: nn.Module) -> type:
    return type(module).__bases__[1] if isinstance(module, Swapped) else type(module)


def is_dense_llama4(module: nn.Module) -> bool:
    return routed.is_llama4(module) and not isinstance(module, PackedBuffers)


def swapped_class(module: nn.Module) -> type:
    """The class that a module under a block has once the model is swapped."""
    return _subclass(Llama4Experts, stock_class(module)) if is_dense_llama4(module) else type(module)


def set_class(module: Any, ours: type | None) -> None:
    """Puts our forward in front of the module's own; with None, takes it away."""
    before = type(module).forward
    module.__class__ = stock_class(module) if ours is None else _subclass(ours, stock_class(module))
    for name in ("forward", "_old_forward"):  # accelerate keeps a bound forward under the one or the other
        if getattr(vars(module).get(name), "__func__", None) is before:
            setattr(module, name, MethodType(type(module).forward, module))
    for cell in module.forward.__closure__ if _is_sharded(module) else ():  # and transformers, inside its wrapper
        if getattr(cell.cell_contents, "__func__", None) is before:
            cell.cell_contents = MethodType(type(module).forward, module)
