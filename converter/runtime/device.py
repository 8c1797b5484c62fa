"""The GPU that a session is on."""

import ctypes
import sys
from contextlib import suppress
from ctypes.util import find_library
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from ..targets import CPU, Provider
from .providers import device_options, named, open_session
from .settings import NOTHING, Settings

_MAJOR, _MINOR = 75, 76  # The driver's numbers for these attributes.
_AMD = ("migraphx", "rocm")


class Device:
    def __init__(self, provider: Provider, number: int) -> None:
        self.provider, self.number = provider, number
        self.copiers: dict[tuple[int, ...], Any] = {}
        """The sessions of `Copier`, by their element types."""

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

    @cached_property
    def _idle(self) -> Any:
        return self.open(onnx.parser.parse_model(NOTHING).SerializeToString())

    @cached_property
    def capability(self) -> int:
        """Of an NVIDIA card that a session is on, as in 86. It is 0 if the driver does not say."""
        driver = _driver()
        card, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(card), self.number)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, card)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, card)
        return 10 * major.value + minor.value

    @cached_property
    def name(self) -> str:
        """What the driver calls the card, or else the provider's name."""
        name, card = ctypes.create_string_buffer(256), ctypes.c_int()
        with suppress(OSError, AttributeError):
            if self.provider.name in _AMD:
                ctypes.CDLL(find_library("amdhip64") or "libamdhip64.so").hipDeviceGetName(name, 256, self.number)
            elif self.provider is not CPU and not _driver().cuDeviceGet(ctypes.byref(card), self.number):
                _driver().cuDeviceGetName(name, 256, card)
        return name.value.decode(errors="replace") or self.provider.full_name

    def free_share(self) -> float:
        """Of an NVIDIA card's memory, or 0 if the driver does not say."""
        free, total = self.memory()
        return free / max(total, 1)

    def memory(self) -> tuple[int, int]:
        """An NVIDIA card's free and total bytes."""
        self.select()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        _driver().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
