"""Write amp_lists/kernels/tensorrt.json by asking TensorRT-RTX's parser and builder. It needs the `tensorrt` extra.

Each op is built in the forms of onnx's own node tests. It gets a 16-bit type if every form that builds in fp32 builds
in that type too. The parser reads every version of an op alike, so the answer goes to all of them.

The table's `max_opset` and `computes_in_fp32` are written by hand, and kept.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from make_kernel_tables import FLOATS, Kernel, Kernels, write_kernels
from onnx import TensorProto, helper, numpy_helper

from amp_convert.runtime.engine import Profile, build_engine, import_builder
from amp_convert.runtime.worker import CrashError, Worker
from amp_convert.targets.tensorrt import TARGET
from amp_lists.signatures import Signature, known_ops, versions

LOW = {"tensor(float16)": TensorProto.FLOAT16, "tensor(bfloat16)": TensorProto.BFLOAT16}
MOST_FORMS = 6
# For ops whose node tests have no fp32 tensor, or feed one that TensorRT wants fixed.
OWN_FORMS = (
    "(float[] y) { y = Cast<to=1>(x) }",
    "(float[] y) { y = CastLike(x, x) }",
    "(float[] y) <int64[1] s = {4}> { y = ConstantOfShape<value = float[1] {2}>(s) }",
    "(float[] y) <int64 axis = {3}> { y = CumSum(x, axis) }",
    '(float[] y) { y = Einsum<equation = "bhid,bhjd->bhij">(x, x) }',
    "(bool[] y) <float zero = {0}> { y = Equal(x, zero) }",
    "(int64[] y) { y = NonZero(x) }",
    "(float[] y) { y = Trilu(x) }",
)


def forms() -> dict[str, list[onnx.ModelProto]]:
    """The node tests of one op with no float but fp32, less the forms that the target refuses. One input is fed."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    found = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.name):
        model = deepcopy(case.model)  # onnx hands the same objects to every caller.
        graph, inputs = model.graph, case.data_sets[0][0]
        kinds = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        if len(graph.node) > 1 or graph.node[0].domain or not kinds.isdisjoint((0, TensorProto.DOUBLE, *LOW.values())):
            continue
        for value, contents in list(zip(graph.input, inputs, strict=True))[1:]:
            array = numpy_helper.to_array(contents) if isinstance(contents, TensorProto) else np.asarray(contents)
            graph.initializer.append(numpy_helper.from_array(array, value.name))
        del graph.input[1:]
        if graph.node[0].op_type.endswith("Normalization"):  # The parser makes none of the statistics.
            del graph.output[1:], graph.node[0].output[1:]
        if not TARGET.refuses_form(graph.node[0].op_type, ir.from_proto(model).graph[0]):
            found[graph.node[0].op_type].append(model)
    for text in OWN_FORMS:
        header = '<ir_version: 10, opset_import: ["": 23]> g (float[1,2,8,64] x) => '
        model = onnx.parser.parse_model(header + text)
        found[model.graph.node[0].op_type] = [model]
    return found


def schema_of(model: onnx.ModelProto) -> Signature:
    """The newest, which has the most types. The parser does not hold a model to its opset."""
    return versions(model.graph.node[0].op_type)[0]


def retyped(model: onnx.ModelProto, params: Iterable[str], dtype: int) -> onnx.ModelProto:
    """A copy in which these type parameters, where they are fp32, have another type."""
    model, schema = onnx.ModelProto.FromString(model.SerializeToString()), schema_of(model)
    node = model.graph.node[0]
    kept = {name for index, name in enumerate(node.input) if schema.input_param(index) not in params}
    kept |= {name for index, name in enumerate(node.output) if schema.output_param(index) not in params}
    _retype(model.graph, kept, dtype)
    return model


def _retype(graph: onnx.GraphProto, kept: set[str], dtype: int) -> None:
    for value in (*graph.input, *graph.output):
        if value.name not in kept and value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = dtype
    attributes = [each for node in graph.node if kept.isdisjoint(node.output) for each in node.attribute]
    for tensor in (*(each for each in graph.initializer if each.name not in kept), *(each.t for each in attributes)):
        if tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(dtype))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for each in attributes:
        if each.name in ("to", "dtype") and each.i == TensorProto.FLOAT:
            each.i = dtype
        elif each.HasField("g"):
            _retype(each.g, set(), dtype)


class Builder:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "form.onnx"

    def builds(self, model: onnx.ModelProto) -> bool:
        onnx.save(model, self.path)
        try:
            with Worker() as worker:
                return not worker.call(build_engine, str(self.path), Profile({}, {}), seconds=120).refusal
        except CrashError:
            return False

    def low_kernels(self, models: list[onnx.ModelProto]) -> Iterator[Kernel]:
        """What the planner asks for: every float in 16 bits, or the data alone."""
        floats = _spread([model for model in models if TensorProto.FLOAT in _types(model)], 3 * MOST_FORMS)
        if not (good := _spread(list(filter(self.builds, floats)), MOST_FORMS)):
            return
        schema = schema_of(good[0])
        for name, dtype in LOW.items():
            free = [param for param in schema.float_params if name in schema.allowed[param]]
            for params in dict.fromkeys((tuple(free), tuple(free[:1])) if free else ()):
                if all(self.builds(retyped(model, params, dtype)) for model in good):
                    yield {param: frozenset([name if param in params else FLOATS[0]]) for param in schema.float_params}


def _spread(models: list[onnx.ModelProto], most: int) -> list[onnx.ModelProto]:
    return models[:: len(models) // (most + 1) + 1]


def _types(model: onnx.ModelProto) -> set[int]:
    return {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}


def for_version(row: Kernel, newest: Signature, schema: Signature) -> Kernel:
    """Parameters are renamed, split and joined between versions, but keep their order."""
    return dict(zip(schema.float_params, (row[param] for param in newest.float_params), strict=False))


def ask(ops: Iterable[str]) -> Kernels:
    trt = import_builder()
    log = trt.Logger(trt.Logger.ERROR)
    network = trt.Builder(log).create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, tests = trt.OnnxParser(network, log), forms()
    kernels: Kernels = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        builder = Builder(Path(folder))
        for op in filter(parser.supports_operator, sorted(ops)):
            rows = list(builder.low_kernels(tests[op]))
            print(op, *(",".join(each for types in row.values() for each in types) for row in rows), flush=True)
            for schema in (each for each in versions(op) if each.standard):
                wide = {param: schema.allowed[param] - LOW.keys() for param in schema.float_params}
                kernels[op][schema.since] = [wide, *(for_version(row, schema_of(tests[op][0]), schema) for row in rows)]
    return kernels


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    write_kernels("tensorrt", ask(op for op in known_ops() if "." not in op))


if __name__ == "__main__":
    main()
