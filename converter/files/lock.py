"""One writer at a time in a folder, across threads and processes. The system frees the lock if its holder is killed."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NAME = ".amp-convert-lock.tmp"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for the lock. Its file is there only while it is held, since the folder is the user's."""
    path = folder / _NAME
    if sys.platform == "win32":
        while True:
            with suppress(FileExistsError):
                descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_TEMPORARY)
                break
            time.sleep(0.05)
        with open(descriptor, "rb"):
            yield
    else:
        import fcntl

        while True:
            with open(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o666), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if _is_at(path, file.fileno()):  # Otherwise the last holder has removed this one.
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
