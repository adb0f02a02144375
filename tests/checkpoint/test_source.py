"""Hub names, against a stand-in for the Hub's client."""

import sys

import pytest

from moe_layer import load_layer
from moe_layer.checkpoint import read_config
from moe_layer.errors import CheckpointError
from tests.checkpoint.files import INDEX, assert_same_layer, edit_json

huggingface_hub = pytest.importorskip("huggingface_hub")
errors = pytest.importorskip("huggingface_hub.errors")

COMMIT = "0123abcd" * 5


class Hub:
    """Serves one folder as the real cache does: through links in a folder named after the commit."""

    def __init__(self, folder):
        self.folder, self.snapshot = folder, folder.with_name(COMMIT)
        self.snapshot.mkdir()
        self.fetched, self.revisions, self.absent = set(), [], errors.EntryNotFoundError("absent")

    def download(self, name, file, *, revision):
        assert name == "owner/model"
        self.revisions.append(revision)
        if not (self.folder / file).exists():
            raise self.absent
        if file not in self.fetched:
            (self.snapshot / file).symlink_to(self.folder / file)
        self.fetched.add(file)
        return str(self.snapshot / file)


@pytest.fixture(autouse=True)
def hub(folder, monkeypatch):
    hub = Hub(folder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    return hub


@pytest.mark.parametrize(("index", "shards"), [(1, {"a.safetensors", "b.safetensors"}), (2, {"c.safetensors"})])
def test_only_the_shards_of_the_layer_are_fetched_and_all_from_one_commit(hub, index, shards):
    assert_same_layer(load_layer("owner/model", index, revision="v2"), load_layer(hub.folder, index))
    assert hub.fetched == {"config.json", INDEX, *shards}
    assert hub.revisions[0] == "v2"
    assert set(hub.revisions[1:]) == {COMMIT}


def test_a_config_or_a_refusal_fetches_no_weights(hub):
    assert read_config("owner/model") == read_config(hub.folder)
    assert hub.fetched == {"config.json"}
    with pytest.raises(CheckpointError, match="Layer 0 of owner/model is dense"):
        load_layer("owner/model", 0)
    edit_json(hub.folder / INDEX, weight_map={"model.layers.1.mlp.gate.weight": "../a.safetensors"})
    with pytest.raises(CheckpointError, match="outside its folder"):
        load_layer("owner/model", 1)
    assert hub.fetched == {"config.json", INDEX}


def test_offline_the_cached_layers_load_and_the_others_say_why_not(hub):
    hub.absent = errors.LocalEntryNotFoundError("offline")
    (hub.folder / "c.safetensors").unlink()
    assert_same_layer(load_layer("owner/model", 1), load_layer(hub.folder, 1))
    with pytest.raises(CheckpointError, match=r"c\.safetensors is not in the cache"):
        load_layer("owner/model", 2)


def test_the_hubs_refusal_is_passed_on(hub):
    hub.absent = OSError("this repository is gated")
    (hub.folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match=r"owner/model is no local path.*gated"):
        read_config("owner/model")


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(CheckpointError, match="pip install huggingface_hub"):
        read_config("owner/model")


def test_paths_never_reach_the_hub(hub, monkeypatch):
    monkeypatch.chdir(hub.folder.parent.parent)
    assert read_config(f"{hub.folder.parent.name}/model").num_experts == 12
    for path in ("out/layer.safetensors", "out/config.json", "out/A.JSON", "out/a.SafeTensors", "./model", "a/b/c"):
        with pytest.raises(CheckpointError, match="does not exist"):
            load_layer(path)
    assert hub.revisions == []
