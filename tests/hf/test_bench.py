"""`moe-layer bench`: what its report says, and that it can fail."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from moe_layer import Activation, RouterConfig, kernels, swap
from moe_layer.cli import bench, floor, judging, machine, main
from moe_layer.cli.subject import Subject
from moe_layer.cli.timing import seconds
from moe_layer.formats import Fp8Block, Int4, Projection
from moe_layer.hf.loading.random_block import random_block
from moe_layer.ops import fused
from moe_layer.weights import ExpertWeights, RouterWeights
from tests.hf import tiny

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def _time_one_call(monkeypatch):
    monkeypatch.setattr(bench, "seconds", partial(seconds, budget=1e-9))


@pytest.fixture
def saved(tmp_path):
    def save(family="qwen2_moe"):
        width = "moe_intermediate_size" if family in ("qwen2_moe", "deepseek_v3") else "intermediate_size"
        tiny.config_of(family, hidden_size=256, **{width: 128}).save_pretrained(tmp_path)
        return str(tmp_path)

    return save


@pytest.fixture
def report(saved, capsys):
    """The exit status, the text, and the cells of the table's rows."""

    def run(options, family="qwen2_moe", device="cpu"):
        status = main(["bench", saved(family), "--device", device, *options.split()])
        text = capsys.readouterr().out
        return status, text, [re.split(r" *\| *", row) for row in re.findall(r"^\| +(\d.*) \|$", text, re.M)]

    return run


def swapped(folder, format=None, **options):
    swap(block := random_block(folder, torch.device("cpu"), torch.bfloat16, format), **options)
    return block


@pytest.mark.parametrize(
    ("family", "options", "limits"),
    [
        ("gpt_oss", "--dtype float16", ["0.5%", "0.5%"]),
        ("llama4_text", "--format fp8_block", ["12.0%", "12.0%"]),
        ("deepseek_v3", "--format int4 --fp8-activations", ["2.0%", "12.0%"]),
    ],
)
def test_a_sound_layer_passes_and_no_path_is_printed(family, options, limits, report, tmp_path):
    status, text, rows = report(f"--tokens 1 300 {options}", family)
    assert status == 0 and "PASSED" in text and [row[6] for row in rows] == limits
    assert all(0.02 < float(row[5][:-1]) / float(row[6][:-1]) < 0.8 for row in rows)
    assert "Path: plain torch, since the weights are on cpu" in text and f"torch {torch.__version__}" in text
    assert tmp_path.name not in text and not re.search(r"/\w", text)


@pytest.mark.parametrize(
    ("tokens", "factor", "shown"), [(slice(-4, None), 1.05, r"[45]\.\d\d%"), (1, torch.inf, "not finite")]
)
def test_a_few_wrong_tokens_fail(tokens, factor, shown, report, monkeypatch):
    def faulty(x, *args, real=fused.moe, **options):
        y = real(x, *args, **options)
        if x.shape[1] == 200:
            y[0, tokens] *= factor
        return y

    monkeypatch.setattr(fused, "moe", faulty)
    status, text, (small, large) = report("--tokens 8 200")
    assert status == 1 and "token counts: 200." in text and (small[-1], large[-1]) == ("ok", "FAILED")
    assert re.fullmatch(shown, large[5])


@pytest.mark.parametrize(
    ("groups", "near", "other"),
    [
        ({}, [3, 2, 1.9921875, 0], [3, 1.9921875, 2, 0]),
        ({"num_groups": 2}, [3, 0, 2.984375, 0], [2.984375, 0, 3, 0]),
    ],
)
def test_a_near_tie_may_go_either_way_and_a_clear_choice_may_not(groups, near, other):
    torch.manual_seed(0)
    experts = ExpertWeights(Projection(torch.randn(4, 16, 4), halves=2), Projection(torch.randn(4, 4, 8)))
    rule = RouterConfig(top_k=2, **groups)
    layer = Subject(RouterWeights(torch.eye(4)), rule, experts, None, Activation(name="swiglu"), False, False)
    x = torch.tensor([near, [3, 2, 1, 0]]).bfloat16()

    def routed_by(*logits):
        return fused.experts(x.float(), *layer.route(torch.tensor(logits).float()), experts, layer.activation)

    assert judging.error(layer, x, routed_by(other, [3, 2, 1, 0])) < 1e-5
    assert judging.error(layer, x, routed_by(near, [0, 1, 2, 3])) > 0.1


EXPERT, OTHERS = 3 * 256 * 128, (8 + 3 * 32 + 1) * 256  # weights; of the router, the shared expert and its gate


def test_the_floor_of_a_token_is_reading_its_experts(saved):
    row = bench._measure(swapped(saved(), Int4()), 1, torch.bfloat16, floor.Rates(10, 1e9), False)
    assert row.floor_us == pytest.approx((2 * EXPERT * (0.5 + 2 / 128) + 2 * OTHERS + 4 * 256) / 10)
    assert f" {row.us / row.floor_us:.2f} |" in str(row)


@pytest.mark.parametrize(("format", "fp8", "rate"), [(Int4(), 40, 10), (Fp8Block(), 40, 40), (Fp8Block(), None, 10)])
def test_the_fp8_rate_is_for_fp8_products_on_a_card_that_has_one(format, fp8, rate, saved):
    row = bench._measure(swapped(saved(), format), 100, torch.bfloat16, floor.Rates(1e9, 10, fp8), False)
    assert row.floor_us == pytest.approx(2 * 100 * (2 * EXPERT / rate + OTHERS / 10))


@pytest.mark.parametrize(
    ("capability", "expected"), [((8, 0), False), ((8, 6), False), ((8, 9), True), ((12, 0), True)]
)
def test_which_cards_have_fp8_cores(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert floor.has_fp8_cores(torch.device("cuda")) is expected


@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text"])
def test_the_kernel_that_is_named_is_the_one_launched(family, saved, request):
    block = swapped(saved(family))
    card = request.getfixturevalue("card")  # after the swap, which runs the block
    assert machine.instructions(0) == "portable mma.sync kernels for sm_80"
    for tokens in (1, 64, 512):
        card.launches.clear()
        block(torch.zeros(1, tokens, 256, dtype=torch.bfloat16))
        named = Subject.of(block).kernel(tokens, torch.bfloat16)
        assert any(named in name.lower() for name, _ in card.launches), (named, card.launches)


def test_stock_may_run_out_of_memory(report, monkeypatch):
    def too_large(*args, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("transformers.integrations.moe._grouped_linear", too_large)
    status, text, _ = report("--tokens 1")
    assert status == 0 and "out of memory" in text


def test_the_drivers_version(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert machine._driver() == "unknown"
    monkeypatch.setattr(machine.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="580.65.06\n580.65.06\n"))
    assert machine._driver() == "580.65.06"


@pytest.mark.gpu
def test_on_a_gpu(report):
    status, text, rows = report("--tokens 1 512 --format fp8_block", device="cuda")
    assert status == 0 and torch.cuda.get_device_name() in text and "GB/s" in text
    assert f"kernels for {kernels.device_at(0).arch}" in text
    assert rows[0][1] in ("strip", "stream") and rows[1][1].startswith("tile")
    assert all(float(row[4]) > 1 for row in rows)
