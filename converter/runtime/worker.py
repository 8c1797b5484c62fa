"""A process for the calls that may crash or never end. One is kept for the next caller, since it is slow to start.

It is no `multiprocessing` child: a fork is not safe beside the runtime's threads, and a spawn runs the caller's script
again.
"""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, Self, TypeVar

from ..errors import CannotRunError

T = TypeVar("T")

_START = f"""
import os, pickle, sys
pipe = os.fdopen(os.dup(0), "rb")
sys.path[:] = pickle.load(pipe)
from {__name__} import serve
serve(pipe)
"""
_READY = b"The worker is ready.\n"
_idle: list["subprocess.Popen[bytes]"] = []


class CrashError(CannotRunError):
    """The worker died."""


class TimeLimitError(CannotRunError):
    """The worker was stopped at its time limit."""


class Worker:
    """Calls within one `with` block share a process, and so its module state, until one crashes or is stopped."""

    def __enter__(self) -> Self:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(IndexError):
            self._process = _idle.pop()
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            _idle.append(self._process)

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def call(self, function: Callable[..., T], *arguments: Any, seconds: float) -> T:
        """Call a module-level function. What it raises is raised here."""
        request = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        is_new = not self.is_alive
        if self._process is None or is_new:
            self._process = _start()
        process, expired = self._process, threading.Event()
        assert process.stdin and process.stdout

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
        try:
            timer.start()
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            while is_new and process.stdout.readline() not in (_READY, b""):  # Python may print as it starts.
                pass
            failure, result = pickle.load(process.stdout)
        except BaseException as error:
            self._process = None
            _stop(process)
            if expired.is_set():
                raise TimeLimitError(f"it had not ended after {seconds:.3g} s") from None
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise CrashError(f"it crashed ({_cause(process.returncode)})") from None
            raise
        finally:
            timer.cancel()
        if failure is not None:
            raise failure
        return result


def _start() -> "subprocess.Popen[bytes]":
    # In a session of its own, Ctrl-C reaches only the caller, which then stops it.
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    pickle.dump(sys.path, process.stdin)
    return process


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()
    process.wait()


def _cause(code: int) -> str:
    return signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def serve(pipe: BinaryIO) -> None:
    """The worker's own life. It ends as soon as the caller is gone, even in the middle of a call."""
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # On Windows, a library that is loaded looks at stdin, and would wait for ever behind the thread that reads it.
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for an answer.
    answers.write(b"\n" + _READY)

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(pipe))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        pickle.dump(_answer(requests.get()), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _answer(request: bytes) -> tuple[Exception | None, Any]:
    try:
        function, arguments = pickle.loads(request)
        return None, function(*arguments)
    except Exception as error:  # It is raised again in the caller.
        return error, None
