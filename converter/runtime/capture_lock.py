"""Keeping the process's other GPU work away from a CUDA graph capture."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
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
GPU = Gate()
