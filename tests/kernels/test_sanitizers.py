"""The kernels under compute-sanitizer, which comes with the CUDA toolkit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "synccheck", "racecheck"])
def test_no_report(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--target-processes", "application-only"]
    command += ["--launch-timeout", "0"]  # importing torch may take longer than the default
    command += ["--report-api-errors", "no"]  # cuda-python asks the driver for functions that it may not have
    if tool != "initcheck":  # which has to see what torch's kernels write
        command += ["--kernel-name", "kns=moe_"]
    if tool == "racecheck":  # which keeps each launch's accesses in host memory until the next synchronisation
        command += ["--num-cuda-barriers", "96", "--force-synchronization-limit", "1"]
    # Without torch's cache each tensor is an allocation of its own, with known bounds and no earlier contents.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command += [sys.executable, "-m", "tests.kernels.every_kernel"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0 and "every kernel has run" in run.stdout, run.stdout[:20_000] + run.stderr[-4000:]
