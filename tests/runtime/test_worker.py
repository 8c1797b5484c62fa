"""A check always ends, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest

from amp_convert import InputError, convert_model, verify_model
from amp_convert.files.load import load
from amp_convert.files.save import Scratch
from amp_convert.runtime.cpu import Runner
from amp_convert.runtime.worker import CrashError, TimeLimitError, Worker
from helpers import CASES, convert, parse

ENDLESS = parse(
    """g (float[4,4] x) => (float[4,4] y) <bool yes = {1}> { y = Loop("", yes, x) <body =
        l (int64 i, bool go, float[4,4] s) => (bool on, float[4,4] t) { on = Identity(go)  t = Tanh(s) }> }"""
)


def test_a_call_returns_raises_crashes_or_is_stopped():
    with Worker() as worker:
        first = worker.call(os.getpid, seconds=60)
        with pytest.raises(ValueError, match="invalid literal"):
            worker.call(int, "x", seconds=60)
        assert worker.call(print, "noise", seconds=60) is None and worker.call(os.getpid, seconds=60) == first
        with pytest.raises(CrashError, match="SIGFPE"):
            worker.call(signal.raise_signal, signal.SIGFPE, seconds=60)
        with pytest.raises(TimeLimitError, match=r"0\.2 s"):
            worker.call(time.sleep, 60, seconds=0.2)
        assert worker.call(abs, -2, seconds=60) == 2 and not psutil.pid_exists(first)


def test_what_python_prints_as_it_starts_is_no_answer(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("amp_convert.runtime.worker._idle", [])
    with Worker() as worker:
        assert worker.call(abs, -2, seconds=60) == 2
        with pytest.raises(CrashError, match="exit code 3"):
            worker.call(os._exit, 3, seconds=60)


def test_stdin_is_not_the_pipe_that_a_thread_waits_on():
    """On Windows, loading numpy would then never end."""
    with Worker() as worker:
        assert os.path.samestat(worker.call(os.fstat, 0, seconds=60), os.stat(os.devnull))


def test_an_original_that_never_ends_is_unchecked():
    check = convert_model(ENDLESS, time_limit=0.5).check
    assert check.status == "unchecked" and "time_limit=" in check.why


def test_a_result_that_never_ends_fails():
    model = onnx.parser.parse_model((CASES / "check" / "loop_until_converged.onnxtxt").read_text())
    verdict = verify_model(model, convert(model, lists_only=True).model, time_limit=1)
    assert verdict.status == "failed" and "had not ended" in verdict.why


def test_a_sample_that_kills_the_runtime_is_bad_input():
    with pytest.raises(InputError, match="sample 2: the original does not run"):
        data = [{"waveform": np.ones((1, length))} for length in (800, 40)]
        convert_model(CASES / "check" / "scan_framing_short_sample.onnxtxt", data=data)


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


@pytest.mark.parametrize(
    ("number", "word"),
    [
        (signal.SIGINT, "interrupted"),
        (signal.SIGTERM, "terminated"),
        (signal.SIGHUP, "terminated"),
        (signal.SIGKILL, ""),
    ],
)
def test_a_signal_ends_the_command_and_its_worker(number, word, tmp_path):
    onnx.save(ENDLESS, tmp_path / "model.onnx")
    (scratch := tmp_path / "scratch").mkdir()
    process = subprocess.Popen(
        [sys.executable, "-m", "amp_convert", "model.onnx"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)],
    )
    children = psutil.Process(process.pid).children
    wait_until(lambda: any(each.cpu_times().user > 1 for each in children()))
    (worker,) = children()
    process.send_signal(number)
    lines = process.communicate()[1].split("\n")
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    if word:
        assert [each for each in lines if each] == [f"amp-convert: {word}; no unfinished file was left"]
        assert process.returncode == 128 + number and not list(scratch.glob("amp-convert*"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "scratch"]


def test_no_update_of_a_scatter_is_lost_to_another_thread():
    model = parse(
        """g (float[4,64] x, int64[N,1] at, float[N,64] updates) => (float[4,64] y)
        { y = ScatterND<reduction="add">(x, at, updates) }"""
    )
    feed = {"x": np.zeros((4, 64), "f"), "at": np.zeros((100_000, 1), np.int64), "updates": np.ones((100_000, 64), "f")}
    with Scratch() as scratch:
        results = Runner(scratch).run(load(model), [feed] * 8)
    assert all((each["y"][0] == 100_000).all() for each in results)
