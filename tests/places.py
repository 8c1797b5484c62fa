"""Tests that need a GPU build of ONNX Runtime, which cannot share a process with the CPU build.

Mark one with `runs_on(cuda(80), GPU)`, and it is a test for each of those places. conftest.py sends it to a worker
process, one for each place, that runs this file. Its arguments are pickled, but for the fixtures in `LOCAL`.
With `runs_on(WEBGPU)`, it has the real WebGPU provider on a software device, and may call `on_webgpu`.
"""

import builtins
import gc
import io
import logging
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest

from helpers import DRY_RUN, PLACEMENT, ROCM_DRY_RUN, ROOT

WEBGPU_DEVICE = [sys.executable, ROOT / "tools" / "webgpu_device" / "webgpu-device"]


class Place(NamedTuple):
    name: str
    command: tuple = ()
    """The tool that the worker starts under. With none, it is on a real GPU."""
    gpus: int = 1
    mark: str = "dry_run"
    """It says what the place needs. See conftest.py."""


def cuda(sm=90, gpus=1):
    return Place(f"sm{sm}" if gpus == 1 else f"{gpus}xsm{sm}", (*DRY_RUN, f"--sm={sm}", "--exec"), gpus)


GPU = Place("gpu", mark="gpu")
ROCM = Place("rocm", (*ROCM_DRY_RUN, "--exec"))
MIGRAPHX = Place("migraphx", (*PLACEMENT, "--exec"))
WEBGPU = Place("webgpu", (*WEBGPU_DEVICE, "--exec"), mark="webgpu")


def runs_on(*places):
    """A function's mark takes the place of its module's."""
    return pytest.mark.runs_on.with_args(*places)


def on_webgpu(model, options=None, *, optimise=True):
    """A ModelProto or a path, open on the provider with nothing of ours in between.

    `on_gpu` and `on_cpu` count its nodes by op. `run(feed)` gives `outputs`, `dispatches` and `shaders`.
    """
    sys.path += {str(ROOT / "tools"), str(ROOT / "tools" / "webgpu_device")} - {*sys.path}
    return import_module("webgpu_run").OnWebGpu(model, options, optimise=optimise)


def has_stand_ins():
    return "DRY_RUN_EVENTS" in os.environ


def events():
    """What the CUDA stand-ins have noted since the test began, or since `clear_events`."""
    return Path(os.environ["DRY_RUN_EVENTS"]).read_text().splitlines()


def clear_events():
    Path(os.environ["DRY_RUN_EVENTS"]).write_text("")


class Worker:
    def __init__(self, place, folder):
        self._output = folder / "output"
        environment = {"DRY_RUN_EVENTS": str(folder / "events"), "DRY_RUN_GPUS": str(place.gpus)}
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [*place.command, sys.executable, __file__],
                env=os.environ | (environment if place.mark == "dry_run" else {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
            )

    @property
    def is_alive(self):
        return self._process.poll() is None

    def run(self, path, name, arguments, filters):
        """Run a test function there, and fail or skip here as it does."""
        module = ".".join(path.relative_to(Path(__file__).parent).with_suffix("").parts)
        arguments = {key: None if key in LOCAL else each for key, each in arguments.items()}
        request, start = pickle.dumps((module, name, arguments, filters)), self._output.stat().st_size
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            outcome, text = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            outcome, text = "failed", f"the worker ended with code {self._process.wait()}"
        print(self._output.read_bytes()[start:].decode(errors="replace"), end="")
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def close(self):
        """It ends by itself, so that its temporary files go. A crash on the way out is a failure too."""
        was_alive = self.is_alive
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=60)
        self._process.kill()
        assert self._process.wait() == 0 or not was_alive, self._output.read_text(errors="replace")[-2000:]


class Log(io.StringIO):
    text = property(io.StringIO.getvalue)


@contextmanager
def _caplog():
    """Its `text` has the package's messages from INFO up."""
    logger, handler = logging.getLogger("amp_convert"), logging.StreamHandler(Log())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)


LOCAL = {
    "caplog": _caplog,
    "monkeypatch": pytest.MonkeyPatch.context,
    "recwarn": lambda: warnings.catch_warnings(record=True, action="always"),
}


def _outcome(module, name, arguments, filters):
    gc.collect()  # The sessions of the test before release their graphs and their memory.
    if has_stand_ins():
        clear_events()
    try:
        test = getattr(import_module(module), name)
        with warnings.catch_warnings(), ExitStack() as stack:
            for action, message, category in (each.split(":") for each in filters):
                warnings.filterwarnings(action, message, getattr(builtins, category))
            test(**arguments | {key: stack.enter_context(LOCAL[key]()) for key in arguments if key in LOCAL})
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except (Exception, pytest.fail.Exception) as error:
        # Asserts are not rewritten here, so the values of the locals say what went wrong.
        report = "".join(traceback.TracebackException.from_exception(error, capture_locals=True).format())
        return "failed", "\n".join(line[:300] for line in report.splitlines())
    return "passed", ""


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a test prints must not pass for an answer.
    with suppress(EOFError):
        while True:
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), answers)
            sys.stdout.flush()
            answers.flush()
