import pytest
import transformers

from tests import manual
from tests.hf import tiny


@pytest.fixture
def changes(tmp_path):
    tiny.model("qwen3_moe").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return [('"Qwen/Qwen3-30B-A3B"', repr(str(tmp_path))), ('"cuda"', '"cpu"')]


def test_the_examples_run_on_a_tiny_model(changes, calls):
    names = manual.run(manual.example("docs/models.md", replacing=changes))
    assert len(names["report"].swapped) == 2 and names["output"].shape[1] > 5 and set(calls) == {"moe"}


def test_the_adapters_page(changes, calls):
    pytest.importorskip("peft")
    int4 = '"int4"', "moe_layer.formats.Int4(group_size=32)"
    manual.run(manual.example("docs/adapters.md", "get_peft_model", [*changes, int4]))["model"](tiny.tokens())
    assert calls[-2:] == ["moe"] * 2


def test_the_generating_page(changes, calls):
    with pytest.warns(UserWarning, match="the model is on the CPU"):
        names = manual.run(manual.example("docs/generating.md", "load_model", [*changes, ("=256", "=2")]))
    assert names["output"].shape[1] > 5 and set(calls) == {"moe"}


def test_the_script_that_swaps_what_a_server_loads(changes, calls, monkeypatch, tmp_path):
    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])  # so that it is put back
    manual.run(manual.example("docs/generating.md", "load_and_swap"), __name__="swapped")
    with pytest.warns(UserWarning, match="the model is on the CPU"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(tiny.tokens(), max_new_tokens=2)
    assert set(calls) == {"moe"}
