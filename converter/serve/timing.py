"""Measuring latency."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import CannotRunError, one_line
from ..runtime.device import Device
from ..runtime.providers import open_session
from ..runtime.settings import Libraries, Settings, library_paths
from ..runtime.tensors import bind, bind_outputs, to_value, upload
from ..targets import Provider
from .cuda_graphs import CALLS_BEFORE_CAPTURE
from .session import Session

Call = Callable[[], object]
Feed = Mapping[str, np.ndarray]

WARM_UP = CALLS_BEFORE_CAPTURE + 2
ROUNDS = 5


def _placed(feed: Feed, device: Device) -> tuple[Mapping[str, Any], int | None]:
    """The inputs on the GPU and its number, where that is possible, so that copies over the bus are not timed."""
    is_numeric = all(isinstance(each, np.ndarray) and each.dtype.kind not in "OSU" for each in feed.values())
    if feed and is_numeric and device.provider.takes_gpu_tensors:
        return upload(feed, device), device.number
    return feed, None


def session_call(session: Session, feed: Feed) -> Call:
    """One run through a Session."""
    return partial(session.run, _placed(feed, session._device)[0])


def plain_call(path: str | os.PathLike[str], provider: Provider, feed: Feed, custom_ops: Libraries = ()) -> Call:
    """One run with ONNX Runtime's default options, on inputs that are bound once."""
    session = open_session(path, provider, settings=Settings(libraries=library_paths(custom_ops)))
    tensors, device = _placed(feed, Device(provider, 0))
    inputs = {name: to_value(name, tensor) for name, tensor in tensors.items()}
    outputs = dict.fromkeys(output.name for output in session.get_outputs())
    binding = bind(session, inputs, outputs, device)

    def call() -> object:
        bind_outputs(binding, outputs, device)  # Else the run must fit the last run's outputs, whose shapes may differ.
        try:
            session.run_with_iobinding(binding)
        except Exception as error:  # ONNX Runtime's errors have no narrower common base.
            raise CannotRunError(f"{path} cannot run on these inputs: {one_line(error)}") from error
        return inputs  # A binding does not keep the arrays behind its inputs alive.

    return call


def median_ms(calls: Sequence[Call], runs: int) -> list[float]:
    """Each call's median time. The calls take turns, so that a drift in clock speed or load hits all alike."""
    for call in calls:
        for _ in range(WARM_UP):
            call()
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            for _ in range(turn, runs, ROUNDS):
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in times]
