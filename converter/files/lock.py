"""One writer at a time in a folder, across threads and processes.

The lock is the system's, so a killed holder frees it, and a lock file that is left over stops nobody. On a file system
with no locks, writers go ahead without one. The filelock package would leave its file in the user's folder.
"""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

_NAME = ".amp-convert-lock.tmp"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_PAUSE, _MOST_REFUSALS = 0.05, 100


def locked(folder: Path) -> AbstractContextManager[None]:
    """Waits for the lock. Its file is there only while it is held, since the folder is the user's."""
    return (_on_windows if sys.platform == "win32" else _on_posix)(folder / _NAME)


@contextmanager
def _on_posix(path: Path) -> Iterator[None]:
    import fcntl

    while True:
        with open(_open(path), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                break
            try:
                if _is_at(path, file.fileno()):  # Otherwise the last holder has removed this one.
                    try:
                        yield
                    finally:
                        _remove(path)
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not free it while a forked child has the file.
    _remove(path)
    yield


@contextmanager
def _on_windows(path: Path) -> Iterator[None]:
    import msvcrt

    locking, take, free = (getattr(msvcrt, name) for name in ("locking", "LK_NBLCK", "LK_UNLCK"))
    try:
        with open(_open(path), "rb") as file:
            is_held = False
            while not is_held:
                try:
                    locking(file.fileno(), take, 1)
                    is_held = True
                except PermissionError:
                    time.sleep(_PAUSE)
                except OSError as error:
                    if error.errno not in _NO_LOCKS:
                        raise
                    break
            try:
                yield
            finally:
                if is_held:
                    locking(file.fileno(), free, 1)
    finally:
        _remove(path)


def _open(path: Path) -> int:
    """A refusal may pass: Windows is deleting the file, or another user has made it and not yet shared it."""
    for _ in range(_MOST_REFUSALS):
        with suppress(PermissionError, FileNotFoundError):
            return _open_shared(path)
        time.sleep(_PAUSE)
    return _open_shared(path)


def _open_shared(path: Path) -> int:
    flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0)
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return os.open(path, flags)  # In a sticky folder, Linux refuses O_CREAT on another user's file.
    if sys.platform != "win32":
        with suppress(OSError):  # Some file systems have no modes.
            os.fchmod(descriptor, 0o666)  # Whatever the umask: the folder may have other writers.
    return descriptor


def _remove(path: Path) -> None:
    """It stays if it is another user's in a sticky folder, or if a waiter on Windows has it open."""
    with suppress(FileNotFoundError, PermissionError):
        path.unlink()


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
