"""Where launches go: onto a stream at once, or into a recording that can be repeated at little cost on the host."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from moe_layer.jit.launch import Kernel, checked, driver, is_current, setting_up

Enqueue = Callable[["Queue", Sequence[int]], None]
_MAX_ARGUMENT_BYTES = 4096
_thread = threading.local()


class Ready(NamedTuple):
    """A launch whose arguments are packed."""

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    arguments: bytes


class _Launch:
    """A kernel's arguments and settings, as the driver takes them. It copies both when it is called."""

    def __init__(self, size: int) -> None:
        self.cuda = cuda = driver()
        self.words = (ctypes.c_uint64 * -(-size // 8))()
        self.bytes = memoryview(self.words).cast("B")
        self.pointers = ctypes.c_void_p(ctypes.addressof(self.words))
        self.arguments = ctypes.addressof(self.pointers)
        overlap = cuda.CUlaunchAttribute()
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.config = config = cuda.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs = [overlap]
        self.stream = 0

    def fill(self, device: int, ready: Ready) -> Self:
        config = self.config
        kernel, config.gridDimX, config.blockDimX, config.sharedMemBytes, arguments = ready
        self.bytes[: len(arguments)] = arguments
        self.name, self.function, config.numAttrs = kernel.spec.name, kernel.load(device), kernel.overlaps
        return self

    def start(self, stream: int) -> None:
        if stream != self.stream:
            self.config.hStream = self.stream = stream
        result = self.cuda.cuLaunchKernelEx(self.config, self.function, self.arguments, 0)
        if result[0]:
            checked(result, f"launching {self.name}")


def _start(launches: Sequence[_Launch], device: int, stream: int) -> None:
    if is_current(device):
        for launch in launches:
            launch.start(stream)
    else:
        with setting_up(device):
            for launch in launches:
                launch.start(stream)


class Queue:
    """A stream of a device."""

    def __init__(self, device: int, stream: int) -> None:
        self.device, self.stream = device, stream

    def launch(self, kernel: Kernel, blocks: int, threads: int = 0, shared_bytes: int = 0, **fields: object) -> None:
        """`fields` are the kernel's arguments. `threads` and `shared_bytes` may lower its own."""
        threads, shared_bytes = threads or kernel.threads, shared_bytes or kernel.shared_bytes
        self.submit(Ready(kernel, blocks, threads, shared_bytes, kernel.arguments.pack(**fields)))

    def submit(self, ready: Ready) -> None:
        if not hasattr(_thread, "launch"):
            _thread.launch = _Launch(_MAX_ARGUMENT_BYTES)
        _start((_thread.launch.fill(self.device, ready),), self.device, self.stream)


class Listing(Queue):
    """The launches of `enqueue(queue, addresses)`, which are not made."""

    def __init__(self, device: int, enqueue: Enqueue, addresses: Sequence[int]) -> None:
        self.device, self.launches = device, list[Ready]()
        enqueue(self, addresses)

    def submit(self, ready: Ready) -> None:
        self.launches.append(ready)


class Recording:
    """The launches of `enqueue(queue, addresses)`, to be repeated with other addresses. It holds no device memory.

    `enqueue` may only add offsets to the addresses and pass them on. It runs twice, with each address moved by a
    different amount, which shows the words of the arguments that follow each one.
    """

    _STEP = 2**48

    def __init__(self, device: int, count: int, enqueue: Enqueue) -> None:
        first, second = (
            [_Launch(len(ready.arguments)).fill(device, ready) for ready in Listing(device, enqueue, places).launches]
            for places in ([self._STEP] * count, [self._STEP * (2 + i) for i in range(count)])
        )
        self._device, self._launches, self._lock = device, first, threading.Lock()
        # For each address, the words that follow it, with their offsets from it.
        self._patches: list[list[tuple[Any, int, int]]] = [[] for _ in range(count)]
        for launch, moved in zip(first, second, strict=True):
            for at, (before, after) in enumerate(zip(launch.words, moved.words, strict=True)):
                if before != after:
                    self._patches[(after - before) // self._STEP - 1].append((launch.words, at, before - self._STEP))
        self._patched: Sequence[int] = ()  # the addresses that the words hold, if known

    def repeat(self, stream: int, addresses: Sequence[int]) -> None:
        with self._lock:
            if addresses != (old := self._patched):
                self._patched = ()  # in case of an interrupt
                for which, address in enumerate(addresses):
                    if not old or address != old[which]:
                        for words, at, offset in self._patches[which]:
                            words[at] = address + offset
                self._patched = tuple(addresses)
            _start(self._launches, self._device, stream)
