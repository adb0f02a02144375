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
