"""Cut the peers' PyPI wheels, which pin torch versions that conflict, down to what the benchmark runs on Hopper."""

import fnmatch
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# name -> (wheels, members to keep)
PACKS = {
    "vllm": (
        ["vllm==0.33.0"],
        [
            "vllm/_moe_C_stable_libtorch.abi3.so",
            "vllm/model_executor/layers/fused_moe/fused_moe.py",
            "vllm/model_executor/layers/fused_moe/moe_align_block_size.py",
            "vllm/model_executor/layers/fused_moe/configs/*NVIDIA_H[12]00*",
            "vllm/third_party/deep_gemm/*",
        ],
    ),
    "sonic": (
        [
            "sonic-moe==0.1.2.post1",
            "quack-kernels==0.3.11",
            "nvidia-cutlass-dsl-libs-base==4.4.2",
            "apache-tvm-ffi==0.1.9",
            "torch-c-dlpack-ext==0.1.5",
        ],
        ["*"],
    ),
    "humming": (["humming-kernels==0.1.21.post1"], ["*"]),
    "flashinfer": (
        ["flashinfer-python==0.7.8"],
        [
            *(f"flashinfer/{name}.py" for name in ("api_logging", "compilation_context", "tllm_enums", "utils")),
            "flashinfer/version.py",
            # No __init__.py: they import the whole library.
            *(f"flashinfer/{name}/[!_]*.py" for name in ("cute_dsl", "jit", "fused_moe/cute_dsl")),
            "flashinfer/jit/_cuda_architecture.py",
        ],
    ),
}
TARGET = ["--python-version", "3.12", "--implementation", "cp", "--only-binary=:all:", "--no-deps"]
TARGET += [f"--platform=manylinux_2_{n}_x86_64" for n in (28, 27, 24, 17)]
FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)


def blank_other_gpus(library: Path) -> None:
    """Zero the device code that an sm_90 GPU never loads, so that the file compresses."""
    data = bytearray(library.read_bytes())
    start = data.find(FATBIN_MAGIC)
    while start >= 0:
        at = start + 16
        end = at + struct.unpack_from("<Q", data, start + 8)[0]
        images = []
        while at < end:
            kind, _, header, size = struct.unpack_from("<HHIQ", data, at)
            images.append((kind, struct.unpack_from("<I", data, at + 28)[0], at + header, size))
            at += header + size
        native = any(arch == 90 for _, arch, _, _ in images)
        for kind, arch, offset, size in images:
            needed_ptx = not native and kind == 1 and arch < 90
            if arch != 90 and not needed_ptx:
                data[offset : offset + size] = bytes(size)
        start = data.find(FATBIN_MAGIC, end)
    library.write_bytes(data)


def extract(wheel: Path, keep: list[str], tree: Path) -> None:
    """Unpack the members that match a pattern. Programs stay executable, which zipfile does not see to."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if any(fnmatch.fnmatch(member.filename, pattern) for pattern in keep):
                path = Path(archive.extract(member, tree))
                path.chmod(path.stat().st_mode | (member.external_attr >> 16) & 0o111)


def pack(name: str, out: Path) -> None:
    """Write `out/<name>.tar.xz`."""
    wheels, keep = PACKS[name]
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        download = [sys.executable, "-m", "pip", "download", "-q", "-d", scratch, *TARGET, *wheels]
        subprocess.run(download, check=True)
        for wheel in Path(scratch).glob("*.whl"):
            extract(wheel, keep, tree)
        for library in tree.glob("vllm/_moe_C*.so"):
            blank_other_gpus(library)
        target = out.resolve() / f"{name}.tar.xz"
        subprocess.run(["tar", "-C", tree, "-I", "xz -6 -T0", "-cf", target, "."], check=True)
    print(f"{target}: {target.stat().st_size / 2**20:.1f} MiB")
