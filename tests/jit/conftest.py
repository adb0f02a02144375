import pytest

from moe_layer import settings
from moe_layer.jit import builder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, in memory and on disk, and the default settings."""
    monkeypatch.setattr(builder, "_memory", {})
    monkeypatch.setenv("MOE_LAYER_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MOE_LAYER_PREBUILT", raising=False)
    monkeypatch.delenv("MOE_LAYER_NO_COMPILE", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def headers(tmp_path, monkeypatch):
    """Stands in for cutlass_kernels: a/outer.cuh includes b/inner.cuh, which includes its neighbour value.cuh."""
    root = tmp_path / "headers"
    files = {
        "a/outer.cuh": '#pragma once\n#include "b/inner.cuh"\n',
        "b/inner.cuh": '#pragma once\n#include "a/outer.cuh"\n  #  include "value.cuh"\n',
        "b/value.cuh": "constexpr int kValue = 1;\n",
        "unused.cuh": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(settings, "data_folder", lambda name: root)
    return root


@pytest.fixture
def compiled(monkeypatch):
    """The specs that reach the compiler."""
    seen, real = [], builder.compile_spec

    def record(spec):
        seen.append(spec)
        return real(spec)

    monkeypatch.setattr(builder, "compile_spec", record)
    return seen
