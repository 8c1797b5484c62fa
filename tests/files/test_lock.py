import errno
import os
import subprocess
import sys
import types

import pytest

from amp_convert.files import lock
from amp_convert.files.load import load
from amp_convert.files.save import save

fcntl = pytest.importorskip("fcntl")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_with_no_locks(store, weights, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    save(load(path := store("in/in.onnx", "w.bin")), tmp_path / "out.onnx")
    assert weights(tmp_path / "out.onnx") == weights(path)
    assert sorted(os.listdir(tmp_path)) == ["in", "out.onnx", "out.onnx.data"]


def test_any_user_can_take_the_lock(tmp_path):
    with lock.locked(tmp_path):
        assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o666]


def test_a_child_that_has_the_file_does_not_keep_the_lock(tmp_path, monkeypatch):
    descriptors, real = [], lock._open
    monkeypatch.setattr(lock, "_open", lambda path: descriptors.append(real(path)) or descriptors[-1])
    with lock.locked(tmp_path):
        waiter = os.open(next(tmp_path.iterdir()), os.O_RDWR)
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=descriptors)
        with pytest.raises(BlockingIOError):
            fcntl.flock(waiter, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with child, open(waiter):
        fcntl.flock(waiter, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_windows_waits_out_a_deletion_and_a_holder_but_not_a_stale_file(tmp_path, monkeypatch):
    calls, refusals, real = [], [PermissionError()] * 2, lock._open_shared

    def locking(_descriptor, mode, _count):
        calls.append(mode)
        if len(calls) == 1:
            raise PermissionError

    def opening(path):
        if refusals:
            raise refusals.pop()
        return real(path)

    monkeypatch.setitem(sys.modules, "msvcrt", types.SimpleNamespace(locking=locking, LK_NBLCK="take", LK_UNLCK="free"))
    monkeypatch.setattr(lock, "_open_shared", opening)
    monkeypatch.setattr(lock, "_PAUSE", 0)
    (path := tmp_path / "stale").touch()
    with lock._on_windows(path):
        assert calls == ["take", "take"]
    assert calls[2:] == ["free"] and not path.exists()
    refusals += [PermissionError()] * 1000
    with pytest.raises(PermissionError), lock._on_windows(path):
        pytest.fail("it was taken")
