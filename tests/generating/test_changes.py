"""A graph is never stale, whatever happens to the model, and a failed call leaves the model usable."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import moe_layer
from moe_layer import decoder
from moe_layer.errors import InputError, UnsupportedError
from moe_layer.hf.generating import engine
from moe_layer.hf.generating.model import generator_in
from moe_layer.hf.transformers_internals import CACHE
from tests.generating import calling
from tests.generating.calling import NEW, assert_like_stock, assert_same, fast_model, generate, pair, prompts, watch
from tests.hf import tiny

pytestmark = calling.never_falls_back


def assert_follows(ours, stock, before):
    """Returns what the changed model gives. In 16 bits, only the bits of a fresh capture show a small change."""
    inputs = prompts(before.sequences.device)
    after = assert_like_stock(ours, stock, inputs, before.sequences)
    assert not torch.equal(after.logits[-1], before.logits[-1])
    if stock.dtype != torch.float32:
        engine.forget(generator_in(ours))
        assert_same(after, generate(ours, inputs, before.sequences))
    return after


def other_weights(model):
    return tiny.randomize(calling.stock_model(model.device.type), seed=1).state_dict()


def in_place(model):
    for layer in model.model.layers:
        tiny.exchange_experts(layer.mlp.experts, 0, 1)
        layer.self_attn.k_proj.weight.data.neg_()


def new_parameter(model):
    experts = model.model.layers[0].mlp.experts
    experts.down_proj = nn.Parameter(-experts.down_proj.detach())


def new_data(model):
    model.model.norm.weight.data = -model.model.norm.weight.data


def new_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 2


def new_module(model):
    attention = model.model.layers[0].self_attn
    attention.v_proj = nn.Sequential(attention.v_proj, nn.Tanh())


def exchanged_blocks(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def setting(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, value)


CHANGES = {
    "in place": in_place,
    "load_state_dict": lambda model: model.load_state_dict(other_weights(model)),
    "assign": lambda model: model.load_state_dict(other_weights(model), assign=True),
    "parameter": new_parameter,
    "data": new_data,
    "buffer": new_buffer,
    "module": new_module,
    "exchanged blocks": exchanged_blocks,
    "top_k": setting("model.layers.0.mlp.gate", "top_k", 3),
    "scaling": setting("model.layers.0.self_attn", "scaling", 0.1),
    "eps": setting("model.layers.0.post_attention_layernorm", "variance_epsilon", 0.5),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_capture(name, device, monkeypatch):
    seen, (ours, stock) = watch(monkeypatch), pair(device)
    before = generate(ours, prompts(device))
    for model in (ours, stock):
        CHANGES[name](model)
    generate(ours, prompts(device), max_new_tokens=2)
    assert (seen.captures, len(seen.alive)) == (1 if name in ("in place", "load_state_dict") else 2, 1)
    assert_follows(ours, stock, before)


def test_a_patched_class(device, monkeypatch):
    ours, stock = pair(device)
    before, norm = generate(ours, prompts(device)), type(ours.model.norm)
    monkeypatch.setattr(norm, "forward", lambda self, x, forward=norm.forward: forward(self, x) * 0.5)
    assert_follows(ours, stock, before)


def test_moving_frees_the_graphs(device, monkeypatch):
    seen, model = watch(monkeypatch), fast_model(device)
    before = generate(model, prompts(device))
    assert model.cpu() is model and not seen.alive
    assert_same(generate(model.to(device), prompts(device)), before)
    assert model.to(torch.float16) is model and not seen.alive
    assert_follows(model, calling.stock_model(device).to(torch.float16), before)


def test_a_swap_to_a_format_after_the_capture(device, monkeypatch):
    seen, (ours, other) = watch(monkeypatch), pair(device, **calling.QUANTISABLE)
    before, dense = generate(ours, prompts(device)), other.state_dict().keys()
    moe_layer.swap(ours, format="int4", fast_generate=True)
    moe_layer.swap(other, format="int4")
    assert not seen.alive and ours.state_dict().keys() != dense
    assert_follows(ours, other, before)


LORAS = {
    "attention": {"target_modules": ["q_proj", "v_proj", "o_proj"]},
    "experts": {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
}


@pytest.mark.parametrize("swap_first", [True, False])
@pytest.mark.parametrize("targets", LORAS)
def test_lora(targets, swap_first, device, monkeypatch):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **LORAS[targets])).eval()

    seen, (ours, stock) = watch(monkeypatch), pair(device)
    bare = generate(ours, prompts(device))
    ours, stock = adapted(ours if swap_first else calling.stock_model(device)), adapted(stock)
    if not swap_first:
        moe_layer.swap(ours, fast_generate=True)
    with_lora, captures = assert_follows(ours, stock, bare), seen.captures
    assert_same(generate(ours, prompts(device), bare.sequences), with_lora)
    assert seen.captures == captures
    with ours.disable_adapter(), stock.disable_adapter():
        assert_follows(ours, stock, with_lora)
    assert_same(generate(ours, prompts(device), bare.sequences), with_lora)
    assert_follows(ours.merge_and_unload(), stock.merge_and_unload(), bare)


@pytest.mark.parametrize("expert_cache", [None, 0.5])
def test_a_loaded_adapter_on_packed_experts(expert_cache, device, tmp_path):
    from tests.hf import adapting

    (model := calling.stock_model(device)).save_pretrained(tmp_path / "model")
    stock = adapting.adapted(adapting.pair(model, adapting.INT4)[1])
    stock.save_pretrained(tmp_path / "adapter")
    options = {"format": adapting.INT4, "adapter": tmp_path / "adapter", "device": device}
    ours = moe_layer.load_model(tmp_path / "model", fast_generate=True, expert_cache=expert_cache, **options)
    with ours.disable_adapter():
        bare = generate(ours, prompts(device))
    assert_follows(ours, stock, bare)


def test_switching_and_merging_adapters(device):
    peft = pytest.importorskip("peft")
    config, models = peft.LoraConfig(r=4, init_lora_weights=False, **LORAS["attention"]), []
    for model in pair(device):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, config))
        models[-1].add_adapter("second", config)
    first = generate(models[0].eval(), prompts(device))
    for change in (lambda model: model.set_adapter("second"), lambda model: model.merge_adapter()):
        for model in models:
            change(model.eval())
        assert_follows(*models, first)


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_an_adapter_that_adds_to_the_prompt_or_brings_its_own_cache(method, device, monkeypatch):
    peft = pytest.importorskip("peft")
    seen, models = watch(monkeypatch), []
    for model in pair(device):
        torch.manual_seed(0)
        config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)
        models.append(peft.get_peft_model(model, config).eval())
    result = assert_like_stock(*models, prompts(device))
    assert seen.replays == NEW - 1 and result[CACHE].get_seq_length() == 3 + 9 + NEW - 1


@pytest.mark.parametrize("in_step", [False, True], ids=["free", "in step"])
@pytest.mark.parametrize("sampling", [False, True], ids=["greedy", "sampling"])
def test_two_threads_from_the_first_call_on(sampling, in_step, device, monkeypatch):
    seen, model, barrier = watch(monkeypatch), fast_model(device), threading.Barrier(2, timeout=120)

    def meet(ids, scores):
        if in_step or ids.shape[1] == 9:
            barrier.wait()
        return scores

    def work(seed):
        try:
            return generate(model, prompts(device, seed=seed), do_sample=sampling, logits_processor=[meet])
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, (1, 2)))
    assert seen.captures == 2 or not in_step
    for seed, result in enumerate(results, 1):
        assert_same(result, generate(model, prompts(device, seed=seed), result.sequences if sampling else None))


def test_a_call_inside_a_call(device):
    model, inner = fast_model(device), []
    streamer = calling.Streamer(lambda count: count == 4 and inner.append(generate(model, prompts(device, seed=2))))
    assert_same(generate(model, prompts(device), streamer=streamer), generate(model, prompts(device)))
    assert_same(inner[0], generate(model, prompts(device, seed=2)))


@pytest.mark.parametrize("action", [moe_layer.free_graphs, moe_layer.restore])
def test_a_call_outlives_its_models_graphs(action, device):
    model = fast_model(device)
    want, streamer = generate(model, prompts(device)), calling.Streamer(lambda count: count == 4 and action(model))
    assert_same(generate(model, prompts(device), streamer=streamer), want)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("place", ["processor", "streamer", "rehearsal", "capture"])
def test_a_failed_call_leaves_the_model_usable(place, error, device, monkeypatch):
    want, calls, attend = generate(fast_model(device), prompts(device)), [], decoder.attend
    seen, model = watch(monkeypatch), fast_model(device)

    def tick(*_):
        calls.append(None)
        if len(calls) == (2 if place == "rehearsal" else 4):  # each of the two layers attends once
            raise error

    options = {
        "processor": {"logits_processor": [lambda ids, scores: tick() or scores]},
        "streamer": {"streamer": calling.Streamer(tick)},
    }
    if place not in options:
        monkeypatch.setattr(decoder, "attend", lambda *args: tick() or attend(*args))
    with pytest.raises(error):
        generate(model, prompts(device, seed=2), **options.get(place, {}))
    with ThreadPoolExecutor(1) as pool:  # which would wait for a lock that this thread had kept
        assert_same(pool.submit(generate, model, prompts(device)).result(120), want)
    generate(model, prompts(device), do_sample=True)
    assert seen.captures == 1


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_chat_goes_on_from_the_cache_of_an_interrupted_turn(kind, device):
    def interrupt(count):
        if count == 5:
            raise KeyboardInterrupt

    (ours, stock), streamer = pair(device, kind), calling.Streamer(interrupt)
    cache = transformers.DynamicCache(config=ours.config)
    with pytest.raises(KeyboardInterrupt):
        generate(ours, prompts(device) | {CACHE: cache}, streamer=streamer)
    inputs = calling.extended(prompts(device), torch.column_stack(streamer.puts[1:]).to(device))
    result = generate(ours, inputs | {CACHE: cache})
    calling.assert_agree(result, generate(stock, inputs, result.sequences), stock.dtype)


@pytest.mark.parametrize("undo", [moe_layer.restore, moe_layer.swap])
def test_restore_or_a_swap_without_the_flag_ends_it(undo, device, monkeypatch):
    seen, (ours, other) = watch(monkeypatch), pair(device)
    before = generate(ours, prompts(device))
    for model in (ours, other):
        undo(model)
    assert not seen.alive and type(ours) is type(other) is transformers.Qwen3MoeForCausalLM
    assert [vars(module).keys() for module in ours.modules()] == [vars(module).keys() for module in other.modules()]
    assert_same(generate(ours, prompts(device)), generate(other, prompts(device)))
    assert seen.replays == NEW - 1
    moe_layer.swap(ours, fast_generate=True)
    assert_same(generate(ours, prompts(device)), before)
    assert seen.replays == 2 * (NEW - 1)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda m: pickle.loads(pickle.dumps(m)), "torch": through_torch_save}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_graphs_of_its_own(way, device, monkeypatch):
    seen, model = watch(monkeypatch), fast_model(device)
    before, other = generate(model, prompts(device)), COPIES[way](model)
    in_place(model)
    assert_same(generate(other, prompts(device)), before)
    assert seen.captures == 2


def test_save_pretrained_writes_a_stock_model(device, tmp_path):
    model = fast_model(device)
    before = generate(model, prompts(device))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert loaded.config.architectures == ["Qwen3MoeForCausalLM"]
    assert "moe_layer" not in (tmp_path / "config.json").read_text()
    assert_same(assert_like_stock(model, loaded, prompts(device)), before)


LOADING = {
    "format": lambda device: {"device": device, "format": "int4"},
    "batch_invariant": lambda device: {"device": device, "batch_invariant": True},
    "float16": lambda device: {"device": device, "dtype": torch.float16},
    "device_map": lambda device: {"device_map": {"": device}},
    "eager attention": lambda device: {"device": device, "attn_implementation": "eager"},
}


@pytest.mark.parametrize("name", LOADING)
def test_load_model(name, device, tmp_path, monkeypatch):
    if name == "device_map":
        pytest.importorskip("accelerate")
    calling.stock_model(device, **calling.QUANTISABLE if name == "format" else {}).save_pretrained(tmp_path)
    seen, options = watch(monkeypatch), LOADING[name](device)
    ours, other = (moe_layer.load_model(tmp_path, fast_generate=flag, **options) for flag in (True, False))
    assert_like_stock(ours, other, prompts(device))
    assert seen.replays == NEW - 1


def test_bad_arguments_change_nothing(tmp_path):
    model = calling.stock_model("cpu")
    classes = [type(module) for module in model.modules()]
    with pytest.raises(InputError, match="fast_generate must be True or False, not 'yes'"):
        moe_layer.swap(model, fast_generate="yes")
    with pytest.raises(InputError, match="fast_generate must be True or False, not 1"):
        moe_layer.load_model(tmp_path / "missing", fast_generate=1)
    with pytest.raises(UnsupportedError, match="Qwen3MoeModel has none"):
        moe_layer.swap(model.model, fast_generate=True)
    with pytest.raises(InputError, match="expected a transformers model"):
        moe_layer.free_graphs("model")
    moe_layer.free_graphs(model)
    assert [type(module) for module in model.modules()] == classes


def test_a_swap_that_fails_leaves_it_on(device, monkeypatch):
    seen, model = watch(monkeypatch), fast_model(device)
    before = generate(model, prompts(device))
    with pytest.raises(moe_layer.MoEError):
        moe_layer.swap(model, format="int5")
    assert_same(generate(model, prompts(device)), before)
    assert (seen.captures, seen.replays) == (1, 2 * (NEW - 1))
