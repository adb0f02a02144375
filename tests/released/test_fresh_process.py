"""A pickle brings all that it needs: it loads and runs in a process that has imported nothing but torch."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests import oracle
from tests.released.samples import HERE, RELEASES, read, same_transformers

LOAD = """
import pickle
import sys

import torch

torch.set_grad_enabled(False)
outputs = []
for file, x in torch.load(sys.argv[1]):
    with open(file, "rb") as stream:
        loaded = pickle.load(stream) if file.endswith(".pkl") else torch.load(stream, weights_only=False)
    y = None if x is None else loaded.float()(x)
    outputs.append(getattr(y, "logits", y))
torch.save(outputs, sys.argv[2])
"""


def cases(release):
    """Each file, with an input, its output and a tolerance if it is to be run."""
    samples, tensors = read(release), load_file(release / "outputs.safetensors")
    for name, facts in samples["layers"].items():
        if file := facts["files"].get("whole"):
            tolerance = 0.08 if facts["format"] == "Fp8Block" else 1e-5
            yield file, tensors[f"{name}.x"].float(), tensors[f"{name}.float32"], tolerance
        yield from ((file, None, None, None) for file in facts["files"].values() if file.endswith(".pkl"))
    if same_transformers(release):
        # That one first: it needs our implementation registered with transformers, which the others would see to.
        for name in sorted(samples["models"], key=lambda name: name != "by_name"):
            yield f"models/{name}.pt", tensors["input_ids"], tensors[f"models.{name}"], 1e-5
        yield "models/changed_top_k.pt", None, None, None


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_pickle_loads_with_torch_alone(release, tmp_path):
    wanted, jobs, results = list(cases(release)), tmp_path / "jobs.pt", tmp_path / "results.pt"
    torch.save([(str(release / file), x) for file, x, *_ in wanted], jobs)
    subprocess.run([sys.executable, "-c", LOAD, jobs, results], cwd=HERE.parents[1], check=True)
    for (file, x, expected, tolerance), y in zip(wanted, torch.load(results), strict=True):
        assert x is None or oracle.token_errors(y, expected).max() <= tolerance, file
