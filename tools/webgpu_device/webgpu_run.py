"""Run a model on the WebGPU provider, and note where its nodes went and which shaders it dispatched.

It works only in a process that webgpu-device has started. It uses nothing of amp_convert.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin
from harness import DiedError, Result, forked
from onnxruntime.capi import _pybind_state

WEBGPU = plugin.get_ep_name()
TIME_LIMIT = 600  # Seconds for a load or a run.
FLOATS = {"tensor(float16)": np.float16, "tensor(float)": np.float32}

SQUARE = """
<ir_version: 9, opset_import: ["": 18]>
g (float16[3] x) => (float16[3] y) { square = Mul(x, x)  y = Div(square, x) }
"""


class Run(NamedTuple):
    outputs: dict[str, Any]
    shaders: Counter[str]
    """How often each was dispatched."""

    @property
    def dispatches(self) -> int:
        return self.shaders.total()


def device() -> Any:
    def listed() -> list[Any]:
        return [each for each in ort.get_ep_devices() if each.ep_name == WEBGPU]

    if not listed():
        ort.set_default_logger_severity(4)
        ort.register_execution_provider_library(WEBGPU, plugin.get_library_path())
    if not listed():
        raise OSError("the WebGPU provider finds no device")
    return listed()[0]


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """The list has the runtime's lines once the block has ended. It writes them straight to file descriptor 2."""
    lines: list[str] = []
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        lines.extend(log)


class OnWebGpu:
    """An open model. `on_gpu` and `on_cpu` count its nodes by op, after the runtime's rewrites."""

    def __init__(
        self, model: onnx.ModelProto | Path | str, options: Mapping[str, str] | None = None, *, optimise: bool = True
    ) -> None:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 1  # Only the log tells of dispatches.
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings.add_provider_for_devices([device()], dict(options or {}))
        if not optimise:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
        with captured_log():
            self._session = ort.InferenceSession(source, settings, enable_fallback=False)
        self.on_gpu: Counter[str] = Counter()
        self.on_cpu: Counter[str] = Counter()
        for part in self._session.get_provider_graph_assignment_info():
            (self.on_gpu if part.ep_name == WEBGPU else self.on_cpu).update(node.op_type for node in part.get_nodes())

    def run(self, feed: Mapping[str, Any]) -> Run:
        """Floats are converted to the model's type, and arrays that it has no input for are left out."""
        inputs = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        fitted = {each.name: np.asarray(feed[each.name], FLOATS.get(each.type)) for each in inputs if each.name in feed}
        with captured_log() as lines:
            results = self._session.run(None, fitted)
        names = (each.name for each in self._session.get_outputs())
        shaders = Counter(re.findall(r'Starting program "(\w+)', "".join(lines)))
        return Run(dict(zip(names, results, strict=True)), shaders)


def require_16_bits() -> None:
    """In fp16, 300 * 300 overflows and 0.0001 * 0.0001 underflows. The CPU provider hides both."""
    try:
        result = OnWebGpu(onnx.parser.parse_model(SQUARE)).run({"x": [2, 300, 1e-4]}).outputs["y"].tolist()
    except Exception as error:  # ONNX Runtime's errors have no narrower common base.
        raise OSError(f"the WebGPU provider does not start: {error}") from error
    if result != [2, np.inf, 0]:
        raise OSError(f"the device does not compute in 16 bits: x * x / x gave {result}")


def kernels() -> list[Any]:
    return _pybind_state.get_registered_ep_kernel_defs(device().ep_name)


def findings(path: Path, inputs: Path | None) -> Iterator[Result]:
    try:
        model = OnWebGpu(onnx.load(path) if path.suffix == ".onnxtxt" else path)
        yield {"loads": True, "on_gpu": dict(model.on_gpu.most_common()), "on_cpu": dict(model.on_cpu.most_common())}
        if inputs:
            run = model.run(dict(np.load(inputs)))
            yield {"dispatches": run.dispatches, "shaders": dict(run.shaders.most_common())}
    except Exception as error:  # ONNX Runtime's errors have no narrower common base.
        yield {"error": str(error).strip()}


def examine(path: Path, inputs: Path | None, log: Path) -> Result:
    """Examine one model in a forked process, so that a crash or a hang does not take the other models along."""
    result: Result = {"model": str(path), "loads": False}
    try:
        for found in forked(partial(findings, path, inputs), log, TIME_LIMIT):
            result |= found
    except DiedError as error:
        result["error"] = str(error)
    return result
