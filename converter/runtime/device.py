"""The GPU that a session is on, and the lock that keeps other GPU work away from a CUDA graph capture."""

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from ctypes.util import find_library
from functools import cached_property
from typing import Any

import numpy as np

from ..targets import Provider
from .providers import device_options, named, open_session
from .settings import NOTHING, Settings, small_model

_MAJOR, _MINOR = 75, 76  # The driver's numbers for these attributes.
_AMD, _NVIDIA = ("migraphx", "rocm"), ("cuda", "tensorrt", "tensorrt-rtx")


class CaptureLock:
    """A lock that many may share or one may hold. A thread must not enter it twice."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._changed = threading.Condition()
        self._inside = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entrance, self._changed:
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entrance:
            with self._changed:
                self._changed.wait_for(lambda: self._inside == 0)
            yield


# While ONNX Runtime captures a graph, CUDA fails every allocation and synchronisation in the process.
GPU = CaptureLock()


class Device:
    def __init__(self, provider: Provider, number: int) -> None:
        self.provider, self.number = provider, number
        self.copiers: dict[tuple[int, ...], Any] = {}
        """The sessions of `Copier`, by their element types."""
        self.returned: deque[Any] = deque()
        """What keeps the memory of results that another library has dropped. Its kernels may still be reading them."""

    def open(self, model: bytes, **options: Any) -> Any:
        """A session that runs the model as it is written."""
        provider = named(self.provider.leaves_to) if self.provider.leaves_to else self.provider  # It needs no engine.
        settings = Settings(has_threads=False)
        return open_session(model, provider, device_options(self.number) | options, optimise=False, settings=settings)

    def select(self) -> None:
        """Make this the thread's current GPU: the one that the runtime waits on, and that torch shares tensors from.

        The runtime has no call for it, but any run without a CUDA graph does it.
        """
        self._idle.run(None, {"x": np.empty(0, np.float32)})

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For work on GPU tensors: select this GPU, and share the capture lock."""
        has_gpu = self.provider.takes_gpu_tensors
        with GPU.shared() if has_gpu else nullcontext():
            if has_gpu:
                self.select()
            yield

    def reclaim(self) -> None:
        """Let runs use the memory of the returned results again, once all the GPU's work so far is done."""
        if not self.returned:
            return
        with self.in_use():
            waiting = []
            with suppress(IndexError):  # Other threads add to it and take from it.
                while True:
                    waiting.append(self.returned.popleft())
            self._idle.io_binding().synchronize_inputs()
            waiting.clear()

    @cached_property
    def _idle(self) -> Any:
        return self.open(small_model(NOTHING))

    @cached_property
    def capability(self) -> int:
        """Of an NVIDIA GPU that a session is on, as in 86. It is 0 if the driver does not say."""
        driver = _driver()
        gpu, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(gpu), self.number)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, gpu)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, gpu)
        return 10 * major.value + minor.value

    @cached_property
    def name(self) -> str:
        """What the driver calls the GPU, or else the provider's name."""
        name, gpu = ctypes.create_string_buffer(256), ctypes.c_int()
        with suppress(OSError, AttributeError):
            if self.provider.name in _AMD:
                ctypes.CDLL(find_library("amdhip64") or "libamdhip64.so").hipDeviceGetName(name, 256, self.number)
            elif self.provider.name in _NVIDIA and not _driver().cuDeviceGet(ctypes.byref(gpu), self.number):
                _driver().cuDeviceGetName(name, 256, gpu)
        return name.value.decode(errors="replace") or self.provider.full_name

    def memory(self) -> tuple[int, int]:
        """An NVIDIA GPU's free and total bytes."""
        self.select()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        _driver().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
