"""Where launches go: onto a stream at once, or into a recording that can be repeated at little cost on the host."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

from moe_layer.jit.launch import Kernel, checked, driver, is_current, setting_up

_MAX_ARGUMENT_BYTES = 4096
_thread = threading.local()


class _Launch:
    """A kernel's arguments and settings, as the driver takes them. It copies both when it is called."""

    def __init__(self, size: int) -> None:
        self.cuda = cuda = driver()
        self.words = (ctypes.c_uint64 * -(-size // 8))()
        self.pointers = ctypes.c_void_p(ctypes.addressof(self.words))
        self.arguments = ctypes.addressof(self.pointers)
        overlap = cuda.CUlaunchAttribute()
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.config = config = cuda.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs = [overlap]
        self.stream = 0

    def fill(
        self, device: int, kernel: Kernel, blocks: int, fields: dict[str, object], threads: int, shared_bytes: int
    ) -> None:
        ctypes.memmove(self.words, kernel.arguments(**fields), kernel.arguments.size)
        self.name, self.function, config = kernel.spec.name, kernel.load(device), self.config
        config.gridDimX = blocks
        config.blockDimX = threads or kernel.threads
        config.sharedMemBytes = shared_bytes or kernel.shared_bytes
        config.numAttrs = kernel.overlaps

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
        try:
            launch = _thread.launch
        except AttributeError:
            launch = _thread.launch = _Launch(_MAX_ARGUMENT_BYTES)
        launch.fill(self.device, kernel, blocks, fields, threads, shared_bytes)
        _start((launch,), self.device, self.stream)


class _Recorder(Queue):
    def __init__(self, device: int) -> None:
        super().__init__(device, 0)
        self.launches: list[_Launch] = []

    def launch(self, kernel: Kernel, blocks: int, threads: int = 0, shared_bytes: int = 0, **fields: object) -> None:
        self.launches.append(_Launch(kernel.arguments.size))
        self.launches[-1].fill(self.device, kernel, blocks, fields, threads, shared_bytes)


class Recording:
    """The launches of `enqueue(queue, addresses)`, to be repeated with other addresses. It holds no device memory.

    `enqueue` may only add offsets to the addresses and pass them on. It runs twice, with each address moved by a
    different amount, which shows the words of the arguments that follow each one.
    """

    _STEP = 2**48

    def __init__(self, device: int, count: int, enqueue: Callable[[Queue, Sequence[int]], None]) -> None:
        first, second = _Recorder(device), _Recorder(device)
        enqueue(first, [self._STEP] * count)
        enqueue(second, [self._STEP * (2 + i) for i in range(count)])
        self._device, self._launches, self._lock = device, first.launches, threading.Lock()
        self._patches: list[tuple[Any, int, int, int]] = [
            (launch.words, at, (after - before) // self._STEP - 1, before - self._STEP)
            for launch, moved in zip(first.launches, second.launches, strict=True)
            for at, (before, after) in enumerate(zip(launch.words, moved.words, strict=True))
            if before != after
        ]

    def repeat(self, stream: int, addresses: Sequence[int]) -> None:
        with self._lock:
            for words, at, which, offset in self._patches:
                words[at] = addresses[which] + offset
            _start(self._launches, self._device, stream)
