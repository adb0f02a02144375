"""What works on a stock model works on a swapped one."""

import copy
import pickle

import pytest
import torch
import transformers

import moe_layer
from tests.hf import tiny

pytestmark = pytest.mark.usefixtures("no_grad")


def pair(device, model_type="qwen2_moe"):
    """A swapped model and its stock twin."""
    stock = tiny.model(model_type, device)
    ours = copy.deepcopy(stock)
    moe_layer.swap(ours)
    return ours, stock


def logits(model, device):
    return model(tiny.tokens(device)).logits


def generate(model, device, **options):
    prompt = tiny.tokens(device, 6)
    settings = {"do_sample": False, "min_new_tokens": 8, "max_new_tokens": 8, "return_dict_in_generate": True}
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), output_logits=True, **settings, **options)
    return result.sequences, torch.stack(result.logits, dim=1).to(model.dtype)


def assert_stock_would_predict(stock, sequences, step_logits):
    tiny.assert_agree(step_logits, stock(sequences).logits[:, 5:-1], whole_model=True)


def test_generate(device, calls):
    ours, stock = pair(device)
    calls.clear()
    assert_stock_would_predict(stock, *generate(ours, device))
    assert calls == ["moe"] * 16


@pytest.mark.parametrize("how", ["qwen2_moe", "llama4_text", "by name"])
def test_a_compiled_block_is_one_graph(how, device):
    ours, stock = pair(device, "qwen2_moe" if how == "by name" else how)
    if how == "by name":  # and never run eagerly
        moe_layer.restore(ours)
        ours.set_experts_implementation("moe_layer")
    block, stock_block = (next(m for m in model.modules() if hasattr(m, "experts")) for model in (ours, stock))
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for count in (64, 33):
        x = tiny.hidden_states(block, count)
        tiny.assert_agree(tiny.first(compiled(x)), tiny.first(stock_block(x)))


def test_generate_with_a_static_cache_is_one_graph(device):
    ours, stock = pair(device)
    ours(tiny.tokens(device), output_hidden_states=True)  # leaves transformers' recording hooks on the routers
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    if device == "cuda":
        config = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    else:
        graphs = []
        config = transformers.CompileConfig(
            fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
        )
        config._compile_all_devices = True
    result = generate(ours, device, cache_implementation="static", compile_config=config)
    assert_stock_would_predict(stock, *result)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    if device == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False) is not None
    else:
        assert sum("moe_layer.moe" in str(node.target) for node in graphs[0].graph.nodes) == 2


@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_output_router_logits(model_type, device, calls):
    ours, stock = pair(device, model_type)
    results = [model.model(tiny.tokens(device), output_router_logits=True) for model in (ours, stock)]
    assert len(results[0]["router_logits"]) == 2
    assert torch.equal(results[0]["router_logits"][0], results[1]["router_logits"][0])
    tiny.assert_agree(results[0]["router_logits"][1], results[1]["router_logits"][1], whole_model=True)
    calls.clear()
    logits(ours, device)
    assert calls == ["moe", "moe"]  # the hooks stay, but no longer cost anything


@pytest.mark.parametrize(
    "name", ["", "gate", "experts", "shared_expert", "shared_expert.up_proj", "shared_expert_gate"]
)
def test_forward_hooks(name, device, calls):
    def halve(module, args, output):
        return (output[0], output[1] / 2, output[2]) if isinstance(output, tuple) else output / 2

    blocks = [model.model.layers[0].mlp for model in pair(device)]
    x = tiny.hidden_states(blocks[0])
    handles = [block.get_submodule(name).register_forward_hook(halve) for block in blocks]
    calls.clear()
    tiny.assert_agree(blocks[0](x), blocks[1](x))
    handles[0].remove()
    blocks[0](x)
    assert calls == ["experts" if name else "moe", "moe"]


def test_pre_hooks_and_global_hooks():
    block = pair("cpu")[0].model.layers[0].mlp
    for register in (block.gate.register_forward_pre_hook, torch.nn.modules.module.register_module_forward_hook):
        seen = []
        with register(lambda module, *_, seen=seen: seen.append(module)):
            block(tiny.hidden_states(block))
        assert block.gate in seen


def test_a_hook_on_a_block_sees_its_routing_data():
    seen = []
    for model in pair("cpu", "gpt_oss"):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output[1]))
        logits(model, "cpu")
    assert torch.equal(*seen)


def test_save_pretrained_and_reload(device, tmp_path):
    ours, stock = pair(device)
    ours.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()
    reloaded = moe_layer.load_model(tmp_path / "ours", device=device)
    tiny.assert_agree(logits(reloaded, device), logits(stock, device), whole_model=True)


def test_to(device, calls):
    blocks = [model.to(device, torch.bfloat16).model.layers[0].mlp for model in pair("cpu", "glm4_moe")]
    x = tiny.hidden_states(blocks[0])
    calls.clear()
    tiny.assert_agree(blocks[0](x), blocks[1](x))
    x = x.cpu().float()
    tiny.assert_agree(*(block.to("cpu", torch.float32)(x) for block in blocks))
    assert calls == ["moe", "moe"]


def test_autocast(device):
    blocks = [model.to(torch.bfloat16).model.layers[0].mlp for model in pair(device)]
    x = tiny.hidden_states(blocks[0]).float()
    with torch.autocast(device, torch.bfloat16):
        ours, stock = (block(x) for block in blocks)
    assert ours.dtype == stock.dtype
    tiny.assert_agree(ours.bfloat16(), stock.bfloat16())


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_swapped_and_independent(clone, device, calls):
    ours, stock = pair(device)
    expected = logits(ours, device)
    copied = clone(ours)
    ours.model.layers[0].mlp.experts.down_proj.zero_()
    moe_layer.restore(ours)
    calls.clear()
    assert torch.equal(logits(copied, device), expected) and calls == ["moe", "moe"]
    moe_layer.restore(copied)
    assert torch.equal(logits(copied, device), logits(stock, device))


@pytest.mark.parametrize("model_type", ["qwen2_moe", "llama4_text"])
def test_device_map_with_offload(model_type, device, tmp_path, calls):
    pytest.importorskip("accelerate")
    stock = tiny.model(model_type, device)
    stock.save_pretrained(tmp_path / "model")
    main = 0 if device == "cuda" else "cpu"
    device_map = dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"), main
    )
    device_map["model.layers.1"] = "cpu" if device == "cuda" else "disk"
    ours = type(stock).from_pretrained(tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "offload")
    resident, offloaded = moe_layer.swap(ours).layers
    assert resident.reason is None and "offloaded" in offloaded.reason and offloaded.path == resident.path
    calls.clear()
    tiny.assert_agree(logits(ours, device), logits(stock, device), whole_model=True)
    assert calls == ["moe", "experts"]
    moe_layer.restore(ours)
    logits(ours, device)
    assert calls == ["moe", "experts"]


@pytest.mark.parametrize("swap_first", [True, False])
@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
        {"target_modules": ["shared_expert_gate"]},
    ],
    ids=["experts", "shared"],
)
def test_peft_lora(targets, swap_first, device, calls):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, init_lora_weights=False, **targets))

    def outputs(model):  # both layers, as PEFT hands each a temporary weight that may have the same address
        return torch.stack([layer.mlp(x) for layer in model.get_base_model().model.layers])

    ours, stock = pair(device) if swap_first else (tiny.model(device=device), tiny.model(device=device))
    x = tiny.hidden_states(stock)
    ours, stock = adapted(ours), adapted(stock)
    if not swap_first:
        moe_layer.swap(ours)
    calls.clear()
    tiny.assert_agree(outputs(ours), outputs(stock))
    assert calls == ["moe" if "target_parameters" in targets else "experts"] * 2
    with ours.disable_adapter(), pytest.raises(AssertionError):
        tiny.assert_agree(outputs(ours), outputs(stock))


def test_a_backward_gives_stocks_gradients():
    models = pair("cpu")
    with torch.enable_grad():
        for model in models:
            model(tiny.tokens(), labels=tiny.tokens()).loss.backward()
    for ours, stock in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(ours.grad, stock.grad, rtol=1e-3, atol=1e-5)
