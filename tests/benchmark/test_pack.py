import zipfile

from scripts.benchmark.peers import pack


def test_only_the_wanted_members_are_kept_and_programs_stay_executable(tmp_path):
    with zipfile.ZipFile(tmp_path / "peer.whl", "w") as wheel:
        for name, mode in {"peer/compiler": 0o755, "peer/layer.py": 0o644, "other/tool": 0o755}.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = mode << 16
            wheel.writestr(member, "")
    pack.extract(tmp_path / "peer.whl", ["peer/*"], tmp_path / "tree")
    executable = {path.name: bool(path.stat().st_mode & 0o100) for path in tmp_path.glob("tree/*/*")}
    assert executable == {"compiler": True, "layer.py": False}


def test_flashinfer_is_packed_without_the_files_that_import_all_of_it(tmp_path):
    kept = ["utils.py", "jit/env.py", "jit/_cuda_architecture.py", "fused_moe/cute_dsl/hopper/utils.py"]
    dropped = ["__init__.py", "jit/__init__.py", "fused_moe/__init__.py", "fused_moe/cute_dsl/__init__.py", "data/a.cu"]
    with zipfile.ZipFile(tmp_path / "peer.whl", "w") as wheel:
        for name in kept + dropped:
            wheel.writestr(f"flashinfer/{name}", "")
    pack.extract(tmp_path / "peer.whl", pack.PACKS["flashinfer"][1], tmp_path)
    assert [name for name in kept + dropped if (tmp_path / "flashinfer" / name).exists()] == kept
