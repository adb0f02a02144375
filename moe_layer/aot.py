"""Compiles the planner's kernels for a model with nvcc, into a folder for MOE_LAYER_PREBUILT. CMake runs this."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path

from moe_layer import checkpoint, formats, kernels
from moe_layer.cli.options import DTYPES, add_format, add_fp8_activations, take_format
from moe_layer.cli.prepare import specs_of
from moe_layer.errors import KernelError, MoEError
from moe_layer.jit import builder, store, toolchain
from moe_layer.jit.spec import OPTIONS, KernelSpec, kernel_headers, key


def build_folder(specs: Iterable[KernelSpec], folder: Path, nvcc: str) -> None:
    """Adds the kernels that the folder does not hold yet."""
    if missing := [spec for spec in dict.fromkeys(specs) if store.read(folder, key(spec)) is None]:
        builder.in_parallel(missing, lambda spec: store.write(folder, key(spec), spec.source, _compile(spec, nvcc)))


def _compile(spec: KernelSpec, nvcc: str) -> store.Compiled:
    # With -arch=sm_90a nvcc would also make a pass for plain sm_90, which has no WGMMA.
    target = f"-gencode=arch={spec.arch.replace('sm_', 'compute_')},code={spec.arch}"
    options = [target, "--expt-relaxed-constexpr", *OPTIONS, f"-I{kernel_headers()}", f"-I{toolchain.cutlass().path}"]
    with tempfile.TemporaryDirectory() as scratch:
        source, cubin = Path(scratch, f"{spec.name}.cu"), Path(scratch, f"{spec.name}.cubin")
        source.write_text(spec.source)
        try:
            run = subprocess.run([nvcc, "-cubin", *options, "-o", cubin, source], capture_output=True, text=True)
        except OSError as error:
            raise KernelError(f"nvcc could not be started as {nvcc!r} ({error.strerror}).") from error
        if run.returncode:
            raise KernelError(f"Kernel {spec.name} did not compile with {nvcc}:\n{run.stdout}{run.stderr}")
        return store.Compiled(cubin.read_bytes(), run.stdout + run.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m moe_layer.aot", description=__doc__)
    parser.add_argument("--models", nargs="+", required=True, help="names in configs/models, or config.json files")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"])
    parser.add_argument("--archs", nargs="+", choices=kernels.CARDS, default=[kernels.H100.arch])
    add_format(parser, "dense")
    add_fp8_activations(parser)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--nvcc", default="nvcc")
    options = parser.parse_args(arguments)
    try:
        configs = [checkpoint.read_config(model) for model in options.models]
        format = take_format(vars(options))
        specs = [
            spec
            for config, dtype, arch in product(configs, options.dtypes, options.archs)
            for spec in specs_of(
                config, DTYPES[dtype], kernels.CARDS[arch], formats.for_layer(config, format), options.fp8_activations
            )
        ]
        build_folder(specs, options.output, options.nvcc)
    except (MoEError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"{len(set(specs))} kernels are ready. Use them with MOE_LAYER_PREBUILT={options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
