"""Writes down what the cases and the real models convert to, so that a refactoring can show that it changed nothing.

    python tools/digests.py before        # Then change the source.
    python tools/digests.py after && diff -r before after

Each result is one text file: the summary, each node's decision, and the graph with a hash of each weight. Inner values
are numbered in order, so a new name for one is no change.
"""

import argparse
import hashlib
import json
import warnings
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import onnx

from amp_convert import AmpConvertError, convert_model
from amp_convert.spelling import entry_point

ROOT = Path(__file__).parent.parent
UNCHECKED = {"check": False}
CASE_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {"force": True},
    "bf16": {"dtype": "bf16", **UNCHECKED},
    "lists_only": {"lists_only": True},
    "unfused": {"fuse": False, **UNCHECKED},
    "shared": {"cache": "shared", **UNCHECKED},
    **{target: {"target": target, **UNCHECKED} for target in ("onnx", "rocm", "migraphx", "tensorrt")},
}
REAL_OPTIONS = {name: CASE_OPTIONS[name] for name in ("default", "rocm")}


def graph_lines(graph: onnx.GraphProto, names: dict[str, str], numbers: Iterator[int]) -> Iterator[str]:
    def label(name: str) -> str:
        if name not in names:
            names[name] = f"%{next(numbers)}"
        return names[name]

    for tensor in graph.initializer:
        names[tensor.name] = tensor_label(tensor)
    yield "inputs " + " ".join(label(value.name) for value in graph.input)
    for node in graph.node:
        plain = sorted(attribute_label(each) for each in node.attribute if not each.HasField("g"))
        call = f"{node.domain}.{node.op_type}({', '.join([*map(label, node.input), *plain])})"
        yield f"{' '.join(map(label, node.output))} = {call}"
        for body in (each.g for each in node.attribute if each.HasField("g")):
            yield from (f"  {line}" for line in graph_lines(body, names, numbers))
    yield "outputs " + " ".join(label(value.name) for value in graph.output)


def tensor_label(tensor: onnx.TensorProto) -> str:
    array = onnx.numpy_helper.to_array(tensor)
    content = array.tolist() if array.size <= 8 or array.dtype == object else hashlib.sha256(array).hexdigest()[:12]
    return f"{array.dtype}{list(array.shape)}:{content}"


def attribute_label(attribute: onnx.AttributeProto) -> str:
    value = tensor_label(attribute.t) if attribute.HasField("t") else onnx.helper.get_attribute_value(attribute)
    return f"{attribute.name}={value}"


def digest(path: Path, options: dict[str, Any]) -> Iterator[str]:
    try:
        result = convert_model(path, **options)
    except AmpConvertError as error:
        yield f"{type(error).__name__}: {error}".replace(str(path), path.name)
        return
    model = result.model
    yield json.dumps({name: each for name, each in result.summary().items() if name != "bytes"}, indent=1, default=str)
    yield from (f"{name}: {each.precision} {each.rule}" for name, each in result.plan.decisions.items())
    yield str(sorted((each.domain, each.version) for each in model.opset_import))
    yield from sorted(f"{each.key}: {each.value}" for each in model.metadata_props)
    names = {"": "_"} | {each.name: each.name for each in (*model.graph.input, *model.graph.output)}
    yield from graph_lines(model.graph, names, count())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--real", action="store_true", help="the models of models/fetch.py, in place of the cases")
    parser.add_argument("-k", default="", help="only the results whose file name has this text")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    models = ROOT.glob("models/real/**/*.onnx" if arguments.real else "tests/cases/*/*.onnxtxt")
    for path in sorted(models):
        for title, options in (REAL_OPTIONS if arguments.real else CASE_OPTIONS).items():
            if arguments.k in (name := f"{path.parent.name}.{path.stem}.{title}.txt"):
                (arguments.folder / name).write_text("\n".join(digest(path, options)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with entry_point(caller="command"):  # So that messages name flags.
        main()
