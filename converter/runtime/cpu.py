"""Running a graph exactly as it is written, on the CPU, in the worker process."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import CannotRunError
from ..files.save import Scratch
from ..graph.nodes import FLOAT, is_tensor, op, walk
from ..ops import RANDOM
from . import execute
from .pieces import pieces
from .providers import import_runtime
from .worker import CrashError, TimeLimitError, Worker

Feed = dict[str, Any]

LONG = 3600.0  # Seconds for what is sure to end.


@dataclass
class Runner:
    scratch: Scratch
    seconds: float = LONG
    """The limit on a run of one feed."""
    slowest: float = 0.0
    """The seconds of the longest run so far."""
    libraries: tuple[str, ...] = ()
    """Of custom ops."""

    def run(self, model: ir.Model, feeds: Sequence[Mapping[str, Any]]) -> list[Feed]:
        """Every output for each feed."""
        return all_ran(self.attempt(model, feeds))

    def attempt(self, model: ir.Model, feeds: Sequence[Mapping[str, Any]]) -> list[Feed | CannotRunError]:
        """For each feed, the outputs or why it was refused. One that cannot run or end here raises instead."""
        states: list[Feed | CannotRunError] = [dict(feed) for feed in feeds]
        with _worker() as worker:
            for piece in pieces(model):
                self._advance(states, piece, worker)
        names = [str(value.name) for value in model.graph.outputs]
        return [{name: each[name] for name in names} if isinstance(each, dict) else each for each in states]

    def load(self, model: ir.Model, *, optimise: bool) -> None:
        """Raise CannotRunError if the runtime does not take the model."""
        with _worker() as worker:
            worker.call(execute.load, str(self.scratch.write(model)), optimise, self.libraries, seconds=LONG)

    def _advance(self, states: list[Feed | CannotRunError], model: ir.Model, worker: Worker) -> None:
        path, is_loaded = str(self.scratch.write(model)), False
        is_float = {value.name: is_tensor(value, FLOAT) for value in model.graph.inputs}
        # In a new session, seeded random ops start afresh. So no feed's draws depend on the feeds before it.
        is_random = any(op(node) in RANDOM or op(node) == "Dropout" for node in walk(model.graph))
        for index, state in enumerate(states):
            if not isinstance(state, dict):
                continue
            if not is_loaded:
                worker.call(execute.load, path, False, self.libraries, seconds=LONG)
            feed = {k: np.asarray(v, np.float32) if is_float[k] else v for k, v in state.items() if k in is_float}
            is_loaded, start = not is_random, time.monotonic()
            try:
                state |= worker.call(execute.run, path, feed, seconds=self.seconds)
            except (TimeLimitError, execute.MissingKernelError):
                raise
            except CannotRunError as error:
                states[index], is_loaded = error, is_loaded and not isinstance(error, CrashError)
            self.slowest = max(self.slowest, time.monotonic() - start)


def all_ran(results: Sequence[Feed | CannotRunError]) -> list[Feed]:
    for refusal in (each for each in results if isinstance(each, CannotRunError)):
        raise refusal
    return [each for each in results if isinstance(each, dict)]


@contextmanager
def _worker() -> Iterator[Worker]:
    import_runtime()
    with Worker() as worker:
        try:
            yield worker
        finally:
            with suppress(CannotRunError):  # So that it holds no weights while it waits.
                if worker.is_alive:
                    worker.call(execute.close, seconds=LONG)
