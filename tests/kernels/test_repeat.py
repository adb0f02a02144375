"""A repeated decode call skips the checks and the planner, so whatever changes between two calls must be noticed.

Only a launcher remembers calls. So results are checked on a GPU, and what is launched on a pretended one.
"""

import copy
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_layer import MoEError, quantize
from moe_layer.formats import FORMATS, Int4
from moe_layer.jit import queues
from moe_layer.kernels import remembered
from moe_layer.ops import checks
from tests import oracle
from tests.builders import FULL, HIDDEN, make_layer, make_routing, misaligned, randn, strided, transposed
from tests.kernels.forcing import DECODERS, forced
from tests.kernels.pretend import forget_plans


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def repeated(card, monkeypatch):
    """Tells whether a call skips the checks."""
    checked, check = [], checks.experts
    monkeypatch.setattr(checks, "experts", lambda *args: checked.append(None) or check(*args))

    def repeated(call, *args):
        checked.clear()
        call(*args)
        return not checked

    return repeated


@pytest.fixture(params=DECODERS)
def decoder(request, card):
    with forced(request.param):
        yield request.param


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_a_repeated_call_launches_the_same_on_its_own_tensors(card, decoder, repeated, monkeypatch, format):
    layer = make_layer("cpu", **FULL, intermediate_size=128)
    layer = quantize(layer, format) if format else layer
    scratch, y = torch.empty(2**23, dtype=torch.bfloat16), torch.empty(3, HIDDEN, dtype=torch.bfloat16)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, size: scratch[:size] if type(size) is int else y)
    monkeypatch.setattr(torch, "empty_like", lambda x: y)
    old, new = ((randn(3, HIDDEN, device="cpu"), *make_routing(3, "cpu")) for _ in range(2))
    for call in (lambda x, *_: layer(x), layer.experts):
        assert not repeated(call, *old)
        card.launches.clear()
        assert repeated(call, *new)
        again, card.launches = card.launches, []
        forget_plans()
        assert not repeated(call, *new)
        assert again == card.launches and f"moe_{decoder}_gemms" in dict(again)


@pytest.mark.parametrize("format", [None, Int4(group_size=32, zero_points=True)], ids=["dense", "int4"])
def test_a_call_is_not_repeated_once_any_weight_has_moved(repeated, format):
    layer, x, kept = make_layer("cpu", **FULL), randn(3, HIDDEN, device="cpu"), []
    layer = quantize(layer, format) if format else layer
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        kept.append(tensor.data)
        layer(x)
        tensor.data = tensor.data.clone()
        assert [repeated(layer, x) for _ in range(2)] == [False, True], name


def test_a_call_is_not_repeated_after_any_other_change(repeated):
    layer, x, (ids, weights) = make_layer("cpu", **FULL), randn(4, HIDDEN, device="cpu"), make_routing(4, "cpu")
    assert [repeated(layer, each) for each in (x, x.clone(), x.view(2, 2, HIDDEN), x[:3])] == [False, True, True, False]
    for view in (strided(x, 0, 8), misaligned(x), x.clone().requires_grad_()):
        assert not any(repeated(layer, view) for _ in range(2))
    assert [repeated(layer.experts, x, ids, weights) for _ in range(2)] == [False, True]
    for routing in ((ids.long(), weights), (ids, weights.half()), (ids[:, :2].clone(), weights[:, :2].clone())):
        assert not repeated(layer.experts, x, *routing)
    for routing in ((spaced(ids), weights), (ids, weights.double())):
        assert not any(repeated(layer.experts, x, *routing) for _ in range(2))

    down, rule = layer.experts.down_proj, replace(layer.config.router, scale=3)
    for change in (
        lambda: setattr(layer, "config", replace(layer.config, router=rule)),
        lambda: setattr(layer, "config", replace(layer.config, activation="geglu")),
        lambda: setattr(down, "data", down.data.as_strided(down.shape, transposed(down).stride())),
    ):
        change()
        assert [repeated(layer, x) for _ in range(2)] == [False, True]
    layer.batch_invariant = True
    assert not repeated(layer, x)
    layer.batch_invariant = False
    assert not repeated(layer.requires_grad_(), x)
    for name in ("router.selection_bias", "experts.down_proj_bias", "shared.gate"):  # which a launcher then copies
        layer = make_layer("cpu", **FULL)
        tensor = layer.state_dict(keep_vars=True)[name]
        tensor.data = spaced(tensor.data)
        assert not any(repeated(layer, x) for _ in range(3)), name


@pytest.fixture
def guarded(repeated, monkeypatch):
    """Calls three times, and tells whether the last one was repeated without even being described."""

    def guarded(call, *args):
        call(*args), call(*args)
        with monkeypatch.context() as patch:
            patch.setattr(remembered, "_description", lambda key: None)
            return repeated(call, *args)

    return guarded


def narrowed(tensor):
    return tensor.as_strided((*tensor.shape[:-1], tensor.shape[-1] - 1), tensor.stride())


OTHER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.uint32}
CHANGES_IN_PLACE = {
    "resized": lambda tensor: setattr(tensor, "data", narrowed(tensor.data)),
    "set": lambda tensor: tensor.set_(narrowed(tensor.data)),
    "restrided": lambda tensor: tensor.as_strided_(tensor.shape, (0,) * tensor.ndim),
    "unsqueezed": lambda tensor: tensor.unsqueeze_(0),
    "cast": lambda tensor: setattr(tensor, "data", tensor.data.view(OTHER_DTYPES[tensor.itemsize])),
}


@pytest.mark.parametrize("change", CHANGES_IN_PLACE)
@pytest.mark.parametrize("format", [None, Int4(group_size=32, zero_points=True)], ids=["dense", "int4"])
def test_a_change_is_seen_that_leaves_a_tensor_where_it_is(guarded, monkeypatch, format, change):
    layer, x, routing = make_layer("cpu", **FULL), randn(3, HIDDEN, device="cpu"), make_routing(3, "cpu")
    layer = quantize(layer, format) if format else layer
    for call, inputs in ((layer, (x,)), (layer.experts, (x, *routing))):
        for tensor in (*inputs, *call.parameters(), *call.buffers()):
            assert guarded(call, *inputs)
            before = tensor.data
            CHANGES_IN_PLACE[change](tensor)
            assert tensor.data_ptr() == before.data_ptr()
            if not (tensor is x and change == "unsqueezed"):
                with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                    patch.setattr(checks, "expert_tokens", lambda *_: 1 / 0)
                    call(*inputs)
            tensor.data = before


def test_a_weight_is_seen_that_comes_goes_or_changes_its_role(guarded, repeated):
    layer, x = make_layer("cpu", intermediate_size=HIDDEN // 2), randn(3, HIDDEN, device="cpu")
    experts, bias = layer.experts, randn(layer.config.num_experts, HIDDEN, device="cpu")
    assert guarded(layer, x)
    experts.down_proj_bias = bias
    assert not repeated(layer, x) and guarded(layer, x)
    experts.down_proj_bias, experts.gate_up_proj_bias = None, bias
    assert not repeated(layer, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_call_is_repeated_in_any_mode_that_launches_the_same(guarded, repeated, mode):
    layer, x = make_layer("cpu", **FULL), randn(1, 3, HIDDEN, device="cpu")
    assert guarded(layer, x)
    with mode():
        assert repeated(layer, x) and guarded(layer, x.clone())
    assert repeated(layer, x)


def test_a_guarded_call_is_not_repeated_for_autograd_or_a_tracer(guarded, repeated):
    layer, x = make_layer("cpu"), randn(3, HIDDEN, device="cpu")
    assert guarded(layer, x)
    with FlopCounterMode(display=False):
        assert not repeated(layer, x)
    assert guarded(layer, x) and not repeated(layer, misaligned(x))
    assert not repeated(layer.requires_grad_(), x)
    with torch.no_grad():
        assert guarded(layer, x)
    assert layer(x).requires_grad


def test_two_rules_on_the_same_weights_are_both_remembered(card, decoder, repeated):
    layer, x, launches = make_layer("cpu"), randn(3, HIDDEN, device="cpu"), []
    configs = layer.config, replace(layer.config, router=replace(layer.config.router, top_k=1))
    for turn in range(6):
        layer.config = configs[turn % 2]
        assert repeated(layer, x) == (turn >= 2)
        launches.append([word for word in card.launches[-1][1] if word < 2**40])  # without the addresses
    assert launches == launches[:2] * 3 and launches[0] != launches[1]


def test_no_tensor_is_kept(guarded):
    layer, x = make_layer("cpu", **FULL), randn(3, HIDDEN, device="cpu")
    assert guarded(layer, x)
    held = [weakref.ref(tensor.untyped_storage()) for tensor in (x, layer(x), *layer.parameters(), *layer.buffers())]
    del layer, x
    gc.collect()
    assert not any(storage() is not None for storage in held)


def test_threads_launch_on_their_own_tensors(decoder, monkeypatch):
    layer, inputs, launched = make_layer("cpu"), [randn(3, HIDDEN, device="cpu") for _ in range(4)], threading.local()

    def start(launch, stream):
        time.sleep(0)
        launched.words.update(launch.words)

    def work(x):
        for _ in range(100):
            launched.words = set()
            assert {layer(x).data_ptr(), x.data_ptr()} <= launched.words

    monkeypatch.setattr(queues._Launch, "start", start)
    with ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(work, inputs))


def spaced(tensor):
    """The same values, in every other element of the last dimension."""
    return tensor.repeat_interleave(2, -1)[..., ::2]


def assert_right(layer, x):
    rows = x.reshape(-1, HIDDEN)
    y = layer(x)
    assert y.shape == x.shape
    oracle.assert_tokens_close(y.reshape(-1, HIDDEN), oracle.layer(layer, rows, *layer.router(rows)))


@pytest.mark.gpu
def test_a_second_call_is_not_checked_again_and_gives_the_same_bits(monkeypatch):
    layer = make_layer("cuda", **FULL)
    x, routing = randn(1, 3, HIDDEN, device="cuda"), make_routing(3, "cuda")
    expected = layer(x), layer.experts(x, *routing)
    monkeypatch.setattr(checks, "experts", None)
    assert torch.equal(layer(x.clone()), expected[0])
    assert torch.equal(layer.experts(x.clone(), *copy.deepcopy(routing)), expected[1])


@pytest.mark.parametrize("view", [torch.clone, spaced], ids=["dense", "copied at each call"])
def test_each_weight_may_change_in_place_or_move(device, view):
    layer, x = make_layer(device, **FULL), randn(3, HIDDEN, device=device)
    for name, tensor in layer.state_dict(keep_vars=True).items():
        assert_right(layer, x)
        tensor.data = (torch.clone if name.endswith("proj") else view)(tensor.data.flip(0))
        assert_right(layer, x)
        tensor.data.neg_()
    assert_right(layer, x)


def test_the_same_memory_may_be_read_in_another_order(device):
    layer, x = make_layer(device), randn(3, HIDDEN, device=device)
    assert_right(layer, x)
    down = layer.experts.down_proj
    down.data = down.data.as_strided(down.shape, transposed(down).stride())
    assert_right(layer, x)


def test_inputs_may_change_their_layout_and_dtype(device):
    layer, x = make_layer(device, **FULL), randn(6, HIDDEN, device=device)
    for view in (x, x.view(2, 3, HIDDEN), strided(x, 1e4, 8), misaligned(x), transposed(x), x[0], x):
        assert_right(layer, view)
    ids, weights = make_routing(6, device)
    weights = weights.bfloat16().float()
    expected = layer.experts(x, ids, weights)
    for routing in ((ids.long(), weights), (ids, weights.bfloat16()), (ids, weights.double()), (spaced(ids), weights)):
        assert all(torch.equal(layer.experts(x, *routing), expected) for _ in range(2))


def test_bad_input_is_refused_after_a_good_call(device):
    layer, x, (ids, weights) = make_layer(device), randn(3, HIDDEN, device=device), make_routing(3, device)
    layer(x), layer.experts(x, ids, weights)
    for bad in (x.half(), x.view(6, -1), x[0, 0], None):
        with pytest.raises(MoEError):
            layer(bad)
    for bad in ((ids[:2], weights[:2]), (ids.float(), weights), (ids, None), (ids.to("meta"), weights)):
        with pytest.raises(MoEError):
            layer.experts(x, *bad)


def test_a_gradient_is_not_lost_after_a_call_without_one(device):
    layer, x = make_layer(device), randn(3, HIDDEN, device=device)
    assert not layer(x).requires_grad
    assert layer(x.clone().requires_grad_()).requires_grad
    layer.experts.down_proj.requires_grad_()
    assert layer(x).requires_grad
