"""What a recording hands to the driver. The driver's call itself is replaced, so no GPU is needed."""

import random

import pytest

from moe_layer.jit import KernelSpec, queues
from moe_layer.jit.arguments import Struct
from moe_layer.jit.launch import Kernel

pytest.importorskip("cuda.bindings")


def test_a_recording_repeats_what_launching_afresh_would_pass(monkeypatch):
    fields = Struct(("16s", "blob"), ("P", "a"), ("i", "count"), ("P", "b c"), ("Q", "policy"), ("f", "scale"))
    kernel, seen = Kernel(KernelSpec("toy", "", "sm_90a"), fields, 64, 0, False), []

    def start(launch, stream):
        seen.append((bytes(launch.words)[: fields.size], launch.config.gridDimX, launch.config.blockDimX, stream))

    monkeypatch.setattr(Kernel, "load", lambda self, device: None)
    monkeypatch.setattr(queues, "is_current", lambda device: True)
    monkeypatch.setattr(queues._Launch, "start", start)

    def enqueue(queue, addresses):
        a, b, c = addresses
        queue.launch(kernel, 3, blob=b"\xff" * 16, a=a, count=-1, b=b + 2**33, c=0, policy=2**48, scale=0.5)
        queue.launch(kernel, 5, blob=b"", a=c + 256, count=7, b=2**47, c=a + 8, policy=2**63, scale=1.0, threads=32)

    recording, rng = queues.Recording(0, 3, enqueue), random.Random(0)
    assert not seen
    addresses = (0, 0, 0)
    for stream in range(100):
        addresses = tuple(rng.choice([0, old, old, rng.randrange(2**47)]) for old in addresses)
        recording.repeat(stream, addresses)
        enqueue(queues.Queue(0, stream), addresses)
        assert len(seen) == 4 and seen[:2] == seen[2:]
        seen.clear()
