"""What many tests share: models from text, inputs, and the dry run."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
REAL = ROOT / "models" / "real"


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


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def op_counts(model):
    return Counter(node.op_type for node in all_nodes(model.graph))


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


def dry_run(*arguments):
    """What the CUDA provider does with each model: one dict per model. Mark the test `dry_run`."""
    command = [sys.executable, ROOT / "tools" / "cuda_dry_run" / "cuda-dry-run", "--json", *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
