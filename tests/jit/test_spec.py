import os
import shutil

import pytest

from moe_layer import jit, settings
from moe_layer.errors import InputError
from moe_layer.jit import spec
from moe_layer.jit.spec import key
from tests.jit.toys import WITH_HEADERS, toy


def test_key_tells_specs_apart():
    renamed = jit.KernelSpec("other", toy().source, "sm_90a")
    assert len({key(toy()), key(toy(2)), key(toy(arch="sm_80")), key(renamed)}) == 4


def test_key_covers_options(monkeypatch):
    before = key(toy())
    monkeypatch.setattr(spec, "OPTIONS", (*spec.OPTIONS, "-DX"))
    assert key(toy()) != before


@pytest.mark.parametrize(
    ("header", "matters"), [("a/outer.cuh", True), ("b/inner.cuh", True), ("b/value.cuh", True), ("unused.cuh", False)]
)
def test_key_covers_only_the_headers_reached(headers, header, matters):
    before = key(WITH_HEADERS)
    (headers / header).write_text((headers / header).read_text() + "// edited\n")
    assert (key(WITH_HEADERS) != before) == matters


def test_key_holds_no_path_or_time(headers, tmp_path, monkeypatch):
    before = key(WITH_HEADERS)
    moved = shutil.move(headers, tmp_path / "elsewhere")
    for file in moved.rglob("*.cuh"):
        os.utime(file, (1, 1))
    monkeypatch.setattr(settings, "data_folder", lambda name: moved)
    assert key(WITH_HEADERS) == before


@pytest.mark.parametrize(("name", "arch"), [("../toy", "sm_90a"), ("", "sm_90a"), ("x" * 161, "sm_90a"), ("toy", "90")])
def test_names_that_would_not_make_a_file_name_are_refused(name, arch):
    with pytest.raises(InputError, match="kernel's"):
        jit.KernelSpec(name, "", arch)
