"""The `device` fixture, and what the markers `gpu` and `large` mean."""

import gc

import pytest
import torch

from tests.kernels.forcing import DECODERS, forced
from tests.kernels.pretend import card as card


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, when a test finds no GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs our CUDA kernels; skipped without a GPU")
    config.addinivalue_line("markers", "large: a GPU test that needs over 2 GB or thousands of launches")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # each later collection would spend half a second on what torch and transformers have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but torch finds no GPU", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _strict_on_gpu(request, monkeypatch):
    """A GPU test must not pass by way of the plain-torch path, and must leave memory for the other workers."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("MOE_LAYER_STRICT", "1")
    yield
    if request.node.get_closest_marker("large"):
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The string "cpu", then "cuda". Given the name of a decode kernel, it is "cuda" with that kernel forced."""
    if request.param in DECODERS:
        with forced(request.param):
            yield "cuda"
    else:
        yield request.param
