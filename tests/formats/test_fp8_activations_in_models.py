"""`fp8_activations` in transformers' models, and in the commands that run them."""

import copy
import pickle
import re

import pytest
import torch

import moe_layer
from moe_layer.errors import InputError, UnsupportedError
from moe_layer.formats import Fp8Tokens, Mxfp4
from tests import oracle
from tests.builders import make_routing, randn
from tests.formats.cases import (
    assert_fp8_close,
    decode_for_fp8,
    dense_twin,
    e4m3_rounded,
    fewest_for_fp8,
)

pytest.importorskip("transformers")
from moe_layer.cli import generate, main
from moe_layer.hf.recognising.plans import is_experts
from moe_layer.hf.running import block
from tests.hf import tiny

LARGE = fewest_for_fp8(tiny.TOP_K, tiny.EXPERTS)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model("qwen3_moe").bfloat16().save_pretrained(path)
    return path


def has_it(model):
    return [module.fp8_activations for module in model.modules() if is_experts(module)]


def states(model, count):
    return randn(1, count, tiny.HIDDEN, device=model.device.type, dtype=model.dtype)


def first_block(model):
    return next(module for module in model.modules() if any(map(is_experts, module.children())))


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_swap(device, family):
    model, plain = tiny.model(family, device), tiny.model(family, device)
    assert "FP8 activations in large calls" in str(moe_layer.swap(model, format="mxfp4", fp8_activations=True))
    assert "FP8" not in str(moe_layer.swap(plain, format="mxfp4"))
    x = states(model, fewest_for_fp8(model.config.num_experts_per_tok, tiny.EXPERTS))

    def run(model, x=x):
        return tiny.first(first_block(model)(x))

    y, unrounded = run(model), run(plain)
    assert torch.equal(run(model, x[:, 1:]), run(plain, x[:, 1:]))
    assert 0.01 < oracle.token_errors(y, unrounded).median() < 0.08
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(run(other), y)
    with first_block(model).experts.register_forward_hook(lambda *_: None):  # the block is then not fused
        assert 2 * oracle.token_errors(run(model), y).median() < oracle.token_errors(y, unrounded).median()
    moe_layer.swap(model)
    assert torch.equal(run(model), unrounded)


def test_an_activation_that_is_not_ours(device):
    model = tiny.model("mixtral", device, hidden_act="tanh", intermediate_size=64)
    report = moe_layer.swap(model, format="mxfp4", fp8_activations=True)
    assert report.layers[0].fused == ("experts",)
    experts, x = first_block(model).experts, states(model, LARGE)[0]
    ids, weights = make_routing(LARGE, device, tiny.TOP_K, tiny.EXPERTS)

    def expected(bundle, rounded):
        gate, up = (rounded(x) @ bundle.gate_up.weight.mT).to(x.dtype).chunk(2, -1)
        outputs = rounded(gate.tanh() * up) @ bundle.down.weight.mT
        return (outputs[ids, torch.arange(LARGE, device=device)[:, None]] * weights[..., None]).sum(1)

    assert_fp8_close(experts(x, ids, weights), expected(dense_twin(experts, decode_for_fp8), e4m3_rounded))
    oracle.assert_tokens_close(
        experts(x[1:], ids[1:], weights[1:]), expected(dense_twin(experts), torch.Tensor.float)[1:]
    )


def test_it_applies_to_the_four_bit_layers_among_others():
    model = tiny.model("qwen3_moe", num_hidden_layers=3)
    for layer, format in zip(model.model.layers, ("int8", "mxfp4"), strict=False):
        moe_layer.swap(layer, format=format)
    report = moe_layer.swap(model, fp8_activations=True, batch_invariant=True)
    assert ["FP8 activations in all calls" in layer.path for layer in report.layers] == [False, True, False]
    assert has_it(model.model.layers[:2]) == [False, True]


def test_a_block_lists_the_kernels_of_both_kinds_of_call(monkeypatch):
    moe_layer.swap(model := tiny.model("qwen3_moe"), format="mxfp4", fp8_activations=True)
    monkeypatch.setattr(block, "layer_kernels", lambda config, experts, *_: (experts.down.format,))
    assert first_block(model).kernels(torch.bfloat16) == (Mxfp4(), Fp8Tokens(base=Mxfp4()))


def test_load_model_with_and_without_a_cache_and_saving(device, folder, tmp_path):
    model = moe_layer.load_model(folder, device="cpu", format="mxfp4", fp8_activations=True).to(device)
    model.save_pretrained(tmp_path)
    cached = moe_layer.load_model(tmp_path, device=device, expert_cache=0.5, fp8_activations=True)
    plain, x = moe_layer.load_model(tmp_path, device=device), states(model, LARGE)
    assert [has_it(each) for each in (model, cached, plain)] == [[True] * 2, [True] * 2, [False] * 2]
    y, from_cache, unrounded = (first_block(each)(x) for each in (model, cached, plain))
    assert_fp8_close(from_cache, y)
    assert oracle.token_errors(y, unrounded).median() > oracle.TOLERANCE


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_model_without_four_bit_experts_refuses_it_and_stays_as_it_is(format, folder):
    model = tiny.model("qwen3_moe")
    classes, message = list(map(type, model.modules())), f"`fp8_activations` needs .* are {format or 'dense'}"
    with pytest.raises(UnsupportedError, match=message):
        moe_layer.swap(model, format=format, fp8_activations=True)
    with pytest.raises(UnsupportedError, match=message):
        moe_layer.load_model(folder, format=format, fp8_activations=True)
    with pytest.raises(InputError, match="fp8_activations must be True or False"):
        moe_layer.swap(model, format=format, fp8_activations="yes")
    assert list(map(type, model.modules())) == classes


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_check_gives_it_a_call_that_is_large_enough(device, family, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("moe_layer.cli.check._TOKENS", 70)
    (model := tiny.model(family, num_hidden_layers=1)).save_pretrained(tmp_path)
    options = ["--device", device, "--new-tokens", "1", "--format", "mxfp4", "--fp8-activations"]
    status, output = main(["check", str(tmp_path), *options]), capsys.readouterr().out
    assert status == 0 and "FP8 activations in large calls" in output, output
    compared = int(re.search(r"fp32 on (\d+)", output)[1])
    assert compared >= fewest_for_fp8(model.config.num_experts_per_tok, tiny.EXPERTS)
    ours, stock = map(float, re.search(r"experts .*? ([\d.]+)% / ([\d.]+)%", output).groups())
    assert min(ours, stock) > 100 * oracle.TOLERANCE  # both sides were rounded


def test_generate_passes_it_on(folder, monkeypatch):
    loaded, real = [], generate.load_model
    monkeypatch.setattr(generate, "load_tokenizer", lambda _: tiny.tokenizer())
    monkeypatch.setattr(generate, "load_model", lambda *args, **kw: loaded.append(real(*args, **kw)) or loaded[0])
    options = ["--device", "cpu", "--new-tokens", "1", "--format", "mxfp4", "--fp8-activations"]
    assert main(["generate", str(folder), "w5 w6", *options]) == 0 and has_it(loaded[0]) == [True] * 2
