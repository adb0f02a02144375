"""Whatever is done to a model's blocks, before or after the swap, has the effect that it has on stock."""

import copy
import functools

import pytest
import torch
from torch import nn

import moe_layer
from moe_layer.hf.classes import stock_class
from tests.hf import tiny
from tests.test_pickles import assert_public


def block_of(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


def replaying(forward, switch=(True,)):
    @functools.wraps(forward)
    def replay(*args):
        result = forward(*args)
        if not switch[0]:
            return result
        if len(result) == 2:  # Llama 4's scores are dense. These give each token two experts
            return result[0] + result[0].roll(1, 1), result[1]
        return tuple((value + 1) % tiny.EXPERTS if value.dtype == torch.int64 else value for value in result)

    return replay


def patch_method(module, patch, name, wrap):
    """On transformers' own class, once for both models."""
    owner = next(kind for kind in stock_class(module).__mro__ if name in vars(kind))
    if not hasattr(getattr(owner, name), "patched"):
        patch.setattr(owner, name, wrap(getattr(owner, name)))
        getattr(owner, name).patched = True


def doubling(method):
    def doubled(*args):
        result = method(*args)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return doubled


def another_router(block, patch):
    block.gate = copy.deepcopy(block.gate)
    block.gate.top_k = 3


def add_bias(block, patch):
    linear = block.shared_expert.down_proj
    linear.bias = nn.Parameter(linear.weight.new_ones(tiny.HIDDEN))


CHANGES = {
    "top_k": ("qwen2_moe", lambda b, _: setattr(b.gate, "top_k", 5)),
    "top_k of Llama 4": ("llama4_text", lambda b, _: setattr(b.router, "top_k", 3)),
    "top_k of gpt-oss": ("gpt_oss", lambda b, _: setattr(b.router, "top_k", 3)),
    "renormalising": ("qwen3_moe", lambda b, _: setattr(b.gate, "norm_topk_prob", False)),
    "scale": ("glm4_moe", lambda b, _: setattr(b.gate, "routed_scaling_factor", 0.5)),
    "groups": ("glm4_moe", lambda b, _: setattr(b.gate, "topk_group", 2)),
    "another router": ("qwen2_moe", another_router),
    "a new bias": ("qwen2_moe", add_bias),
    "the experts' clamp": ("gpt_oss", lambda b, _: setattr(b.experts, "limit", 0.25)),
    "the experts' activation": ("mixtral", lambda b, _: setattr(b.experts, "act_fn", nn.ReLU())),
    "the experts' gate": ("gpt_oss", lambda b, _: setattr(b.experts, "_apply_gate", doubling(b.experts._apply_gate))),
    "their class's gate": ("gpt_oss", lambda b, patch: patch_method(b.experts, patch, "_apply_gate", doubling)),
    "a hook on the activation": ("mixtral", lambda b, _: b.experts.act_fn.register_forward_hook(lambda *a: 2 * a[2])),
    "the shared activation": ("qwen2_moe", lambda b, _: setattr(b.shared_expert, "act_fn", nn.ReLU())),
    "the router's forward": ("qwen2_moe", lambda b, _: setattr(b.gate, "forward", replaying(b.gate.forward))),
    "the router's class": ("qwen2_moe", lambda b, patch: patch_method(b.gate, patch, "forward", replaying)),
    "Llama 4's router's class": ("llama4_text", lambda b, patch: patch_method(b.router, patch, "forward", replaying)),
    **{
        f"{part} class of {family}": (
            family,
            lambda b, patch, path=path: patch_method(b.get_submodule(path), patch, "forward", doubling),
        )
        for family in ("qwen2_moe", "llama4_text")
        for part, path in (("the block's", ""), ("the experts'", "experts"), ("the shared", "shared_expert"))
    },
}


@pytest.mark.parametrize("swap_first", [True, False], ids=["after", "before"])
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_change_counts(name, swap_first, monkeypatch):
    family, change = CHANGES[name]
    stock, ours = (block_of(tiny.model(family)) for _ in range(2))
    x = tiny.hidden_states(stock)
    before = tiny.first(stock(x))
    if swap_first:
        moe_layer.swap(ours)
        ours(x)
    for block in (stock, ours):
        change(block, monkeypatch)
    if not swap_first:
        moe_layer.swap(ours)
    tiny.assert_agree(tiny.first(ours(x)), tiny.first(stock(x)))
    with pytest.raises(AssertionError):
        tiny.assert_agree(tiny.first(ours(x)), before)


@torch.no_grad()
def test_a_compiled_block_sees_a_change_too(device):
    stock, ours = (block_of(tiny.model(device=device)) for _ in range(2))
    moe_layer.swap(ours)
    torch.compiler.reset()
    compiled, x = torch.compile(ours, fullgraph=True, backend="aot_eager"), tiny.hidden_states(stock)
    for top_k in (2, 4):
        stock.gate.top_k = ours.gate.top_k = top_k
        tiny.assert_agree(compiled(x), stock(x))


@torch.no_grad()
def test_a_block_is_fused_again_when_the_change_is_undone_or_it_is_swapped_again(calls):
    block = block_of(tiny.model("glm4_moe"))
    moe_layer.swap(block)
    calls.clear()
    for scale in (1.0, float("2.5"), 1.0):
        block.gate.routed_scaling_factor = scale
        block(tiny.hidden_states(block))
    assert calls == ["experts", "moe", "experts"]
    assert moe_layer.swap(block).layers[0].reason is None


@torch.no_grad()
def test_a_replay_that_is_switched_off_during_the_swap(monkeypatch):
    stock, ours, switch = *(block_of(tiny.model()) for _ in range(2)), [False]
    monkeypatch.setattr(type(stock.gate), "forward", replaying(type(stock.gate).forward, switch))
    assert "`gate.forward` is not transformers' own" in moe_layer.swap(ours).layers[0].reason
    switch[0], x = True, tiny.hidden_states(stock)
    tiny.assert_agree(ours(x), stock(x))


@pytest.mark.parametrize("kind", ["full_backward", "full_backward_pre"])
@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text"])
def test_backward_hooks(family, kind):
    for path in ("experts", "shared_expert", "shared_expert.up_proj"):
        block, seen = block_of(tiny.model(family)), []
        moe_layer.swap(block)
        getattr(block.get_submodule(path), f"register_{kind}_hook")(lambda *_, seen=seen: seen.append(None))
        tiny.first(block(tiny.hidden_states(block).requires_grad_())).sum().backward()
        assert len(seen) == 1, path


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_the_auxiliary_loss_under_gradient_checkpointing(family, batch_invariant, reentrant):
    stock, ours, tokens = tiny.model(family).train(), tiny.model(family).train(), tiny.tokens(count=8)
    moe_layer.swap(ours, batch_invariant=batch_invariant)
    for model in (stock, ours):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for wanted in (False, True, False):
            model(tokens, labels=tokens, output_router_logits=wanted).loss.backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_a_llama4_block_alone_chooses_on_its_logits(calls):
    block = block_of(tiny.model("llama4_text"))
    block.router.weight *= 100  # so that several scores round to 1
    x = tiny.hidden_states(block)
    expected = block(x)[0]
    moe_layer.swap(block)
    calls.clear()
    tiny.assert_agree(block(x)[0], expected)
    assert calls == ["moe"]


@pytest.mark.parametrize("format", [None, "fp8_block", "mxfp4"])
@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text"])
@torch.no_grad()
def test_a_pickle_names_only_public_paths(family, format, tmp_path, calls):
    tiny.model(family).save_pretrained(tmp_path)
    model = moe_layer.load_model(tmp_path, format=format)
    assert assert_public(report := moe_layer.swap(model, batch_invariant=True)) == report
    twin, expected = assert_public(model), model(tiny.tokens()).logits
    calls.clear()
    assert torch.equal(twin(tiny.tokens()).logits, expected) and calls == ["moe", "moe"]
