"""Running a graph exactly as it is written, on the CPU, in the worker process."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import CannotRunError
from ..files.save import Scratch
from ..graph.nodes import FLOAT, attribute, is_tensor, op, walk
from ..ops import RANDOM
from . import execute
from .memory import pieces
from .providers import import_runtime
from .worker import TimeLimitError, Worker

Feed = dict[str, Any]

LONG = 3600.0  # Seconds for what is sure to end.


class WorkerSession(Worker):
    """A model file that is open in the worker for one `with` block, where a kernel's crash does not end the caller."""

    def __init__(self, path: Path, libraries: tuple[str, ...], threads: int = 0) -> None:
        """With no number of threads, the runtime chooses."""
        import_runtime()
        self._path, self._libraries, self._threads, self._was_loaded = str(path), libraries, threads, False

    def __exit__(self, *_: object) -> None:
        with suppress(CannotRunError):  # So that it holds no weights while it waits.
            if self.is_alive:
                self.call(execute.close, seconds=LONG)
        super().__exit__()

    @property
    def is_loaded(self) -> bool:
        return self._was_loaded and self.is_alive

    def load(self, *, optimise: bool = False) -> None:
        self.call(execute.load, self._path, optimise, self._libraries, self._threads, seconds=LONG)
        self._was_loaded = True

    def run(self, feed: Feed, seconds: float = LONG) -> Feed:
        if not self.is_loaded:
            self.load()
        return self.call(execute.run, self._path, feed, seconds=seconds)

    def states_after(self, lead_in: execute.LeadIn, seconds: float) -> Feed:
        """`seconds` is the limit for each step."""
        return self.call(execute.states_after, self._path, lead_in, seconds=seconds * lead_in.steps)


@dataclass
class Runner:
    """Runs models that are in memory, a piece at a time."""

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

    def attempt(
        self, model: ir.Model, feeds: Sequence[Mapping[str, Any]], lead_ins: Sequence[execute.LeadIn | None] = ()
    ) -> list[Feed | CannotRunError]:
        """For each feed, the outputs or why it was refused. One that cannot run or end here raises instead.

        A feed with a lead-in gets the model's own states in place of its own, unless the model runs in pieces.
        """
        states: list[Feed | CannotRunError] = [dict(feed) for feed in feeds]
        for piece in pieces(model):
            with WorkerSession(self.scratch.write(piece), self.libraries, int(_has_race(piece))) as session:
                self._advance(states, piece, session, dict(enumerate(lead_ins)) if piece is model else {})
        names = [str(value.name) for value in model.graph.outputs]
        return [{name: each[name] for name in names} if isinstance(each, dict) else each for each in states]

    def load(self, model: ir.Model, *, optimise: bool) -> None:
        """Raise CannotRunError if the runtime does not take the model."""
        with WorkerSession(self.scratch.write(model), self.libraries) as session:
            session.load(optimise=optimise)

    def _advance(
        self,
        states: list[Feed | CannotRunError],
        model: ir.Model,
        session: WorkerSession,
        lead_ins: Mapping[int, execute.LeadIn | None],
    ) -> None:
        is_float = {value.name: is_tensor(value, FLOAT) for value in model.graph.inputs}
        # In a new session, seeded random ops start afresh. So no feed's draws depend on the feeds before it.
        is_random = any(op(node) in RANDOM or op(node) == "Dropout" for node in walk(model.graph))

        def typed(feed: Mapping[str, Any]) -> Feed:
            return {k: np.asarray(v, np.float32) if is_float[k] else v for k, v in feed.items() if k in is_float}

        for index, state in enumerate(states):
            if not isinstance(state, dict):
                continue
            if is_random or not session.is_loaded:
                session.load()
            feed, start = typed(state), time.monotonic()
            try:
                if lead_in := lead_ins.get(index):
                    feed |= session.states_after(lead_in._replace(frames=[*map(typed, lead_in.frames)]), self.seconds)
                    start = time.monotonic()
                state |= session.run(feed, self.seconds)
            except (TimeLimitError, execute.MissingKernelError):
                raise
            except CannotRunError as error:
                states[index] = error
            self.slowest = max(self.slowest, time.monotonic() - start)


def _has_race(model: ir.Model) -> bool:
    """The threads of the CPU's ScatterND lose some of the updates to one index."""
    return any(op(node) == "ScatterND" and attribute(node, "reduction", "none") != "none" for node in walk(model.graph))


def all_ran(results: Sequence[Feed | CannotRunError]) -> list[Feed]:
    """The outputs for each feed. Raises the first refusal, if there is one."""
    for each in results:
        if isinstance(each, CannotRunError):
            raise each
    return [each for each in results if isinstance(each, dict)]
