"""What many tests share: models from text, inputs, and the dry run."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import amp_convert
from amp_convert.files.load import load
from amp_convert.files.save import Scratch
from amp_convert.graph.nodes import walk
from amp_convert.runtime.cpu import Runner
from amp_convert.runtime.emulation import emulate
from amp_convert.transforms.normalise import normalise

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
REAL = ROOT / "models" / "real"
DRY_RUN = [sys.executable, ROOT / "tools" / "cuda_dry_run" / "cuda-dry-run"]
PLACEMENT = [sys.executable, ROOT / "tools" / "migraphx_placement" / "migraphx-placement"]
ROCM_DRY_RUN = [sys.executable, ROOT / "tools" / "rocm_dry_run" / "rocm-dry-run"]
CARDS = (75, 80, 89, 90, 120)
sweep_types = pytest.mark.parametrize("dtype", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])


def parse(text, opset=17, ir_version=8, **weights):
    """A model from ONNX text with no header. Each keyword is an initializer: an array, or a shape to fill at random."""
    imports = f'"": {opset}' + (', "com.microsoft": 1' if "com.microsoft" in text else "")
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    rng = np.random.default_rng(1)
    for name, array in weights.items():
        if isinstance(array, tuple):
            array = (rng.standard_normal(array) / np.sqrt(array[0] if len(array) > 1 else 1)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def fetched(name, suffix=".onnx"):
    """The path of a real model. A missing one skips the test, but fails it where REQUIRE_REAL_MODELS is set."""
    if not (path := REAL / f"{name}{suffix}").exists():
        (pytest.fail if os.environ.get("REQUIRE_REAL_MODELS") else pytest.skip)(f"run: python models/fetch.py {name}")
    return path


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def op_counts(model):
    return Counter(node.op_type for node in all_nodes(model.graph))


def case_feed(path):
    """A case's own inputs, or standard ones. Of inputs that are stacked for many steps, the first."""
    model, data = onnx.parser.parse_model(path.read_text()), path.with_suffix(".npz")
    if not data.exists():
        return standard_feed(model)
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in model.graph.input}
    return {name: each[0] if each.ndim > ranks.get(name, each.ndim) else each for name, each in np.load(data).items()}


def standard_feed(model, dynamic=3):
    """Floats standard normal, integers 1, bools true. Dynamic axes get the size `dynamic`."""
    rng = np.random.default_rng(0)
    stored = {tensor.name for tensor in model.graph.initializer}
    feed = {}
    for value in model.graph.input:
        if value.name not in stored:
            tensor = value.type.tensor_type
            shape = [dim.dim_value if dim.HasField("dim_value") else dynamic for dim in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feed[value.name] = np.asarray(np.ones(shape) if dtype.kind in "iub" else rng.standard_normal(shape), dtype)
    return feed


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def _tool(command, arguments):
    done = subprocess.run([*map(str, (*command, *arguments))], capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def dry_run(*arguments):
    """What the CUDA provider does with each model: one dict per model and card. Mark the test `dry_run`."""
    return _tool([*DRY_RUN, "--json"], arguments)


def migraphx_placement(*paths):
    """What the MIGraphX provider takes of each model. Mark the test `dry_run`."""
    return _tool(PLACEMENT, paths)


def rocm_dry_run(*runs):
    """What the ROCm provider does with each pair of a model and an .npz file. Mark the test `dry_run`."""
    return _tool(ROCM_DRY_RUN, [each for model, feed in runs for each in (model, "--inputs", feed)])


def on_every_card(paths, feeds, folder, cards=CARDS):
    """The dry run's results, after asserting that each model runs each feed on each card with no float on the CPU."""
    inputs = Path(tempfile.mkdtemp(dir=folder))
    for name, feed in feeds.items():
        np.savez(inputs / f"{name}.npz", **feed)
    results = dry_run(*paths, "--inputs", inputs, *(f"--sm={sm}" for sm in cards))
    assert [
        (each["model"], each.get("error"), each.get("cpu_float")) for each in results if each.get("cpu_float", 1)
    ] == []
    runs = [(each["model"], each["sm"], run) for each in results for run in each["runs"]]
    assert len(runs) == len(paths) * len(cards) * len(feeds)
    assert [each for each in runs if each[2]["status"] != "ok"][:3] == []
    return results


def convert(model, **options):
    """A conversion that passes the checker and keeps the model's interface. Static unless `check` is given."""
    result = amp_convert.convert_model(model, **{"check": False} | options)
    onnx.checker.check_model(result.model, full_check=True)
    if options.get("io_dtype") != "low":
        assert interface(result.model) == interface(model)
    return result


def interface(model):
    weights = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else ()
    return [
        (value.name, value.type) for value in (*model.graph.input, *model.graph.output) if value.name not in weights
    ]


def precisions(result):
    """Each node's planned precision, by its output's name."""
    return {name: decision.precision for name, decision in result.plan.decisions.items()}


def in_fp32(result):
    return {name for name, precision in precisions(result).items() if precision == "fp32"}


def casts(model):
    """The names of the tensors that are cast, sorted."""
    return sorted(node.input[0] for node in all_nodes(model.graph) if node.op_type == "Cast")


def weights_of(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def plain(model):
    """The reference, as a function of a feed: ONNX Runtime's CPU provider, with nothing of ours in between."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return lambda feed: dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def run_plain(model, feed):
    return plain(model)(feed)


def run_emulated(model, feed):
    """Run a model once with true 16-bit storage. Its 16-bit inputs and outputs are float32 arrays here."""
    with Scratch() as scratch:
        return Runner(scratch).run(emulate(load(model)), [feed])[0]


def emulated(model):
    """`run_emulated` as a function of a feed, for a small model that is run many times."""
    run = plain(ir.to_proto(emulate(load(model))))
    return lambda feed: run({name: each.astype("f") if each.dtype == "e" else each for name, each in feed.items()})


def worst_error(original, converted, feed=None):
    """The largest relative L2 error of any output, with true 16-bit storage."""
    feed = feed or standard_feed(original)
    expected, actual = run_plain(original, feed), run_emulated(converted, feed)
    errors = [relative_error(actual[name], expected[name]) for name in expected]
    return np.max(errors)


def low_heavy_ops(model):
    """How many MatMuls, Gemms and Convs read 16-bit tensors, told from the model alone."""
    graph = load(model)
    normalise(graph)
    heavy = [node for node in walk(graph.graph) if node.op_type in ("MatMul", "Gemm", "Conv")]
    return sum(node.inputs[0].dtype.bitwidth == 16 for node in heavy), len(heavy)


def loads_on_cuda(models, folder):
    """The dry run's result for each model of a dict, after asserting that all of them load."""
    paths = [folder / f"{name}.onnx" for name in models]
    for path, model in zip(paths, models.values(), strict=True):
        onnx.save(model, path)
    results = dict(zip(models, dry_run(*paths), strict=True))
    assert {name: each["error"] for name, each in results.items() if not each["loads"]} == {}
    return results


def gpu_session(model):
    session = amp_convert.Session(model)
    assert session.provider != "CPUExecutionProvider", "there is a GPU, but no runtime for it: install the gpu extra"
    return session


def session_runs(monkeypatch):
    """A list that grows by one with each run of any InferenceSession."""
    calls = []

    def counted(method):
        return lambda *arguments, **options: calls.append(method) or method(*arguments, **options)

    for name in ("run", "run_with_iobinding"):
        monkeypatch.setattr(onnxruntime.InferenceSession, name, counted(getattr(onnxruntime.InferenceSession, name)))
    return calls
