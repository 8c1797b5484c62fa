"""Runs of made-up inputs, on the CPU provider. They are made in the worker, since they may crash a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import CannotRunError, one_line
from ..runtime import execute
from ..runtime.providers import open_session
from ..runtime.settings import Settings
from ..runtime.worker import CrashError, Worker
from ..targets import CPU

_SECONDS = 3600


class Rehearsal:
    def __init__(self, path: Path, settings: Settings, worker: Worker) -> None:
        self._path, self._settings, self._worker = str(path), settings, worker
        self._is_loaded = False
        self._here: Any = None

    def load(self) -> None:
        if not (self._is_loaded and self._worker.is_alive):
            self._worker.call(execute.load, self._path, False, self._settings.libraries, seconds=_SECONDS)
            self._is_loaded = True

    def load_anywhere(self) -> None:
        """What the caller's SessionOptions hold, such as custom ops, cannot be sent to another process."""
        try:
            self.load()
        except execute.LoadError:
            if not self._settings.is_fixed:
                raise
            self._here = open_session(self._path, CPU, optimise=False, settings=self._settings)

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        if self._here is None:
            self.load()
            return self._worker.call(execute.run, self._path, feed, seconds=_SECONDS)
        try:
            return dict(zip((each.name for each in self._here.get_outputs()), self._here.run(None, feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors have no narrower common base.
            raise CannotRunError(one_line(error)[:300]) from error


@contextmanager
def rehearsal(path: Path, settings: Settings) -> Iterator[Rehearsal]:
    with Worker() as worker:
        try:
            yield Rehearsal(path, settings, worker)
        finally:
            if worker.is_alive:
                worker.call(execute.close, seconds=_SECONDS)


def require_no_crash(path: Path, settings: Settings, feed: dict[str, Any]) -> None:
    """Any other failure may be the CPU provider's alone, and is safe to meet again."""
    try:
        with rehearsal(path, settings) as model:
            model.run(feed)
    except CannotRunError as error:
        if isinstance(error, CrashError):
            raise
