"""Swapped models that a release saved still load, give the same logits, and run the same way."""

import io
import sys
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import moe_layer
from tests import oracle
from tests.released.samples import RELEASES, read, same_transformers

pytest.importorskip("transformers")

TOLERANCE = 1e-5

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def each_model(wanted=lambda name, facts: True):
    return pytest.mark.parametrize(
        ("release", "name", "facts"),
        [
            pytest.param(release, name, facts, id=f"{release.name}-{name}")
            for release in RELEASES
            for name, facts in read(release)["models"].items()
            if wanted(name, facts)
        ],
    )


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def load(release, name):
    if not same_transformers(release):
        pytest.skip(f"the pickle holds classes of transformers {read(release)['transformers']}")
    return torch.load(release / "models" / f"{name}.pt", weights_only=False)


def assert_logits(model, release, key):
    tensors = load_file(release / "outputs.safetensors")
    oracle.assert_tokens_close(model(tensors["input_ids"]).logits, tensors[key], TOLERANCE)


class Ran(NamedTuple):
    our_operators: bool
    own_router: bool


def what_runs(model, facts):
    """Seen from outside, since a hook or a patch would switch fusion off."""
    namespaces, modules = set(), set()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            namespaces.add(operator.namespace)
            return operator(*args, **kwargs or {})

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward":
            modules.add(id(frame.f_locals.get("self")))

    tokens, before = torch.tensor([[1, 2, 3]]), sys.getprofile()
    with Operators():
        model(tokens)
    sys.setprofile(profile)
    try:
        model(tokens)
    finally:
        sys.setprofile(before)
    return Ran("moe_layer" in namespaces, id(model.get_submodule(facts["router"])) in modules)


def assert_as_saved(model, release, name, facts):
    assert_logits(model, release, f"models.{name}")
    assert what_runs(model, facts) == Ran(our_operators=True, own_router=not facts["fused"])


@each_model()
def test_a_model_gives_the_same_logits_by_the_same_path(release, name, facts):
    assert_as_saved(load(release, name), release, name, facts)


@each_model()
def test_a_model_can_be_saved_again(release, name, facts):
    torch.save(load(release, name), file := io.BytesIO())
    assert_as_saved(torch.load(io.BytesIO(file.getvalue()), weights_only=False), release, name, facts)


@each_model()
def test_a_model_can_be_swapped_again(release, name, facts):
    model = load(release, name)
    assert moe_layer.swap(model).swapped == [f"{facts['block']}.experts"]
    assert_logits(model, release, f"models.{name}")


@each_model(lambda name, facts: facts["fused"])
def test_a_hook_on_the_router_is_still_called(release, name, facts):
    model, calls = load(release, name), []
    model.get_submodule(facts["router"]).register_forward_hook(lambda *_: calls.append(None))
    assert_logits(model, release, f"models.{name}")
    assert len(calls) == 1


@each_model(lambda name, facts: not facts["packed"])
def test_a_dense_model_can_be_restored(release, name, facts):
    model = load(release, name)
    moe_layer.restore(model)
    assert what_runs(model, facts) == Ran(our_operators=False, own_router=True)
    assert_logits(model, release, f"models.{name}")
    torch.save(model, file := io.BytesIO())
    assert b"moe_layer." not in file.getvalue()


@each_model(lambda name, facts: facts["packed"])
def test_a_packed_model_cannot_be_restored_but_can_be_saved(release, name, facts, tmp_path):
    model = load(release, name)
    assert model.get_submodule(facts["block"]).experts.format == moe_layer.formats.Int4()
    with pytest.raises(moe_layer.MoEError, match="packed"):
        moe_layer.restore(model)
    model.save_pretrained(tmp_path / "whole")
    assert_logits(moe_layer.load_model(tmp_path / "whole"), release, f"models.{name}")
    model.model.save_pretrained(tmp_path / "inner")
    assert "layers.0.mlp.experts.0.up_proj.weight_packed" in load_file(tmp_path / "inner" / "model.safetensors")


@each_model(lambda name, facts: name == "batch_invariant")
def test_a_model_stays_batch_invariant(release, name, facts):
    model = load(release, name)
    block = model.get_submodule(facts["block"])
    x = torch.randn(1, 64, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    assert torch.equal(block(x), torch.cat([block(token) for token in x.split(1, dim=1)], dim=1))


@each_release
def test_a_top_k_that_was_changed_after_the_swap_counts(release):
    assert_logits(load(release, "changed_top_k"), release, "models.changed_top_k")


@each_release
@pytest.mark.parametrize("folder", ["packed_dense", "packed_int4"])
def test_a_model_from_a_packed_folder(release, folder):
    model = moe_layer.load_model(release / "checkpoint", experts=release / folder, dtype=torch.float32)
    assert_logits(model, release, f"{folder}.logits")
