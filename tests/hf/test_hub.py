"""Hub names through the real client, against a cache and a server on this machine."""

import hashlib
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants

from moe_layer import MoEConfig, load_layer, load_model
from moe_layer.checkpoint import pack
from moe_layer.cli import main
from moe_layer.errors import CheckpointError, UnsupportedError
from moe_layer.hf.loading.model import load_tokenizer
from tests.checkpoint.files import assert_same_layer
from tests.formats.cases import assert_same_bits
from tests.formats.writers import checkpoints
from tests.hf import tiny

NAME, COMMIT = "owner/model", "0123abcd" * 5


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        file = self.server.folder / name
        self.server.credentials.add((revision, self.headers["Authorization"]))
        self.server.asked.append(file.name)
        status, code = self.server.refusal or ((200, "") if file.exists() else (404, "EntryNotFound"))
        data = file.read_bytes() if status == 200 else b""
        if span := self.headers["Range"]:
            start, stop = map(int, span.removeprefix("bytes=").split("-"))
            data = data[start : stop + 1]
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def point_at(port, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def resolve(host, *args, real=socket.getaddrinfo, **kwargs):
        assert host == "127.0.0.1", f"a test may not reach {host}"
        return real(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.refusal = tmp_path / "model", [], None
        server.credentials = set()
        model = tiny.model()
        model.generation_config.max_new_tokens = 7
        model.save_pretrained(server.folder, max_shard_size="200KB")
        point_at(server.server_port, monkeypatch)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def assert_every_route_loads(folder, out):
    assert MoEConfig.from_pretrained(NAME) == MoEConfig.from_pretrained(folder)
    assert_same_layer(load_layer(NAME, 1), load_layer(folder, 1))
    pack(NAME, out)
    for options in ({}, {"format": "fp8_block"}, {"experts": out}):
        ours, local = load_model(NAME, **options), load_model(folder, **options)
        assert torch.equal(ours(tiny.tokens()).logits, local(tiny.tokens()).logits)
        assert ours.name_or_path == NAME and ours.generation_config == local.generation_config


def test_a_model_is_fetched_and_an_adapter_on_the_hub_is_seen(hub, tmp_path):
    assert_every_route_loads(hub.folder, tmp_path / "out")
    (hub.folder / "adapter_config.json").write_text("{}")
    with pytest.raises(UnsupportedError, match="holds an adapter"):
        load_model(NAME, format="fp8_block")


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_the_hubs_options_reach_every_request(format, hub, tmp_path):
    local = load_model(hub.folder, format=format)
    hub.folder = tmp_path
    options = {"revision": "v2", "token": "hf_test", "cache_dir": tmp_path / "mine", "subfolder": "model"}
    with pytest.raises(CheckpointError, match="not in the cache"):
        load_model(NAME, local_files_only=True, format=format, **options)
    assert not hub.asked
    assert_same_bits(ours := load_model(NAME, format=format, **options), local)
    assert ours.generation_config.max_new_tokens == 7 and not (tmp_path / "cache").exists()
    assert hub.credentials == {("v2", "Bearer hf_test"), (COMMIT, "Bearer hf_test")}
    hub.asked.clear()
    assert_same_bits(load_model(NAME, local_files_only=True, format=format, **options), local)
    assert not hub.asked


@pytest.mark.parametrize("writer", [None, "gptq", "gptq act-order", "w4a16 zero points", "modelopt nvfp4"])
def test_info_fetches_no_weights(writer, hub, tmp_path, capsys):
    if writer:  # one file, where the dense model has shards
        hub.folder, _ = checkpoints(tmp_path / "quantised", writer)
    reports = []
    for name in (NAME, str(hub.folder)):
        assert main(["info", name]) == 0
        reports.append(capsys.readouterr().out.replace(name, ""))
    assert reports[0] == reports[1] and "experts stored as" in reports[0]
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize("trouble", ["GatedRepo", "RepoNotFound", "offline", "refused"])
def test_a_cached_model_needs_no_token_and_no_network(trouble, hub, tmp_path, monkeypatch):
    (hub.folder / "generation_config.json").unlink()
    tiny.tokenizer().save_pretrained(hub.folder)
    snapshot = shutil.copytree(hub.folder, tmp_path / "cache/models--owner--model/snapshots" / COMMIT)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(COMMIT)
    hub.refusal = 401, trouble
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if trouble == "refused":
            point_at(deaf.getsockname()[1], monkeypatch)
        assert_every_route_loads(hub.folder, tmp_path / "out")
        assert load_tokenizer(NAME) is not None
        assert set(hub.asked) <= {"config.json"}
        next(snapshot.glob("*.safetensors")).unlink()
        with pytest.raises(CheckpointError, match="safetensors is not in the cache"):
            load_model(NAME)
