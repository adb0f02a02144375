"""Layers, state dicts and configs that a release saved still load, with the same weights and outputs."""

import copy
import io
import pickle
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from moe_layer import MoEConfig, MoELayer, formats, load_layer, save_layer
from tests import oracle
from tests.released.samples import RELEASES, digests, name_of, read


class Sample(NamedTuple):
    release: Path
    name: str
    facts: dict
    path: Path

    @property
    def config(self):
        return MoEConfig.from_dict(self.facts["config"])

    @property
    def format(self):
        return self.facts["format"] and getattr(formats, self.facts["format"])(**self.facts["format_fields"])

    @property
    def dtype(self):
        return getattr(torch, self.facts["dtype"])

    def tensor(self, name):
        return load_file(self.release / "outputs.safetensors")[f"{self.name}.{name}"]


def each(*kinds):
    samples = [
        Sample(release, name, facts, release / file)
        for release in RELEASES
        for name, facts in read(release)["layers"].items()
        for kind, file in facts["files"].items()
        if kind in kinds
    ]
    assert samples
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: f"{sample.release.name}-{sample.path.name}")


def assert_output(sample, y):
    expected, tolerance = sample.tensor(name_of(y.dtype)), 1e-5 if y.dtype == torch.float32 else oracle.TOLERANCE
    if isinstance(sample.format, formats.Fp8Block):  # the least difference can flip an activation's e4m3 rounding
        assert oracle.token_errors(y, expected).median() <= tolerance
        tolerance = 0.08
    oracle.assert_tokens_close(y, expected, tolerance)


def assert_same_layer(sample, layer, device="cpu"):
    """On the CPU as it was loaded and then in fp32, which is the tight check; on a GPU in bf16."""
    assert isinstance(layer, MoELayer)
    assert (layer.config, layer.experts.format, layer.experts.dtype) == (sample.config, sample.format, sample.dtype)
    assert layer.batch_invariant == sample.facts["batch_invariant"]
    assert digests(layer) == sample.facts["digests"]
    x = sample.tensor("x").to(device)
    if device == "cpu":
        assert_output(sample, layer(x.to(sample.dtype)))
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    assert_output(sample, layer.to(device, dtype)(x.to(dtype)))


def empty_layer(sample, device):
    return MoELayer(sample.config, device=device, dtype=sample.dtype, format=sample.format)


@each("packed")
def test_packed_files(sample, device):
    assert_same_layer(sample, load_layer(sample.path, device=device), device)


@each("folder")
def test_a_layer_of_a_packed_folder(sample, device):
    assert_same_layer(sample, load_layer(sample.path, layer_index=0, device=device), device)


@each("state", "bare_state")
@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts(sample, assign, device):
    state = torch.load(sample.path, weights_only=True) if sample.path.suffix == ".pt" else load_file(sample.path)
    layer = empty_layer(sample, "meta" if assign else device)
    layer.load_state_dict(state, strict=True, assign=assign)
    assert_same_layer(sample, layer, device)


@each("whole")
def test_whole_layers(sample, device):
    assert_same_layer(sample, torch.load(sample.path, map_location=device, weights_only=False), device)


@each("whole")
def test_a_whole_layer_can_be_saved_again_in_every_way(sample, tmp_path):
    layer = torch.load(sample.path, weights_only=False)
    torch.save(layer, file := io.BytesIO())
    save_layer(layer, tmp_path / "layer.safetensors")
    from_file = load_layer(tmp_path / "layer.safetensors", batch_invariant=layer.batch_invariant)
    from_state = empty_layer(sample, "cpu")
    from_state.load_state_dict(layer.state_dict())
    from_state.batch_invariant = layer.batch_invariant
    from_pickle = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (from_pickle, from_file, from_state, copy.deepcopy(layer)):
        assert_same_layer(sample, twin)
        assert repr(twin.experts.format) == repr(sample.format)


@each("parts")
def test_single_parts(sample, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    router, experts, shared = (part.to(device, dtype) for part in pickle.loads(sample.path.read_bytes()))
    x = sample.tensor("x").to(device, dtype)
    assert experts.format == sample.format
    assert_output(sample, experts(x, *router(x)) + shared(x))


@each("settings")
def test_configs_and_formats(sample):
    config, format = pickle.loads(sample.path.read_bytes())
    fresh = sample.config
    pairs = [(config, fresh), (config.router, fresh.router), (config.activation, fresh.activation)]
    for loaded, built in [*pairs, (format, sample.format)]:
        assert (type(loaded), loaded, hash(loaded), repr(loaded)) == (type(built), built, hash(built), repr(built))
    assert MoEConfig.from_dict(config.to_dict()) == fresh
    assert MoELayer(config, device="meta", format=format).experts.format == sample.format
