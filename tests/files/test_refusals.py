import io
import pickle
import random
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from amp_convert.errors import InputError
from amp_convert.files.load import load
from amp_convert.files.save import to_proto
from helpers import parse

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n"


def refused(source, words):
    with pytest.raises(InputError, match=words) as caught:
        load(source)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500


def archive(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(name, "")
    return buffer.getvalue()


FILES = {
    "empty": b"",
    "git lfs pull": LFS,
    "PyTorch checkpoint": archive("model/data.pkl"),
    "pickle": pickle.dumps({"a": 1}, 2),
    "zip archive": archive("a.npy"),
    "safetensors": (2).to_bytes(8, "little") + b"{}",
    "web page": b"<!DOCTYPE html><html>",
    "suffix .onnxtxt": b'<ir_version: 8, opset_import: ["": 17]> g () => () {}',
    "not an ONNX model": numpy_helper.from_array(np.ones(3)).SerializeToString(),
}


@pytest.mark.parametrize("words", FILES)
def test_other_kinds_of_file(words, tmp_path_factory):
    path = tmp_path_factory.mktemp("kind") / "m.onnx"
    path.write_bytes(FILES[words])
    refused(path, words)


def test_ort_format(store, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(store(), options, providers=["CPUExecutionProvider"])
    refused(tmp_path / "m.ort", r"\.ort format")


def test_no_file(tmp_path):
    refused(tmp_path / "m.onnx", "no such file")
    refused(tmp_path, "this is a folder")
    refused(b"bytes", "expected a path")
    refused(onnx.ModelProto(), "no graph")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"g (float x) => (float y) { y = }", r"not valid ONNX text.*line: 1"),
        (b"<ir_version: 99999999999999999999999> g () => () {}", "not valid ONNX text"),
        (b"\xff\xfe<\0", "UTF-8"),
        (LFS, "git lfs pull"),
        (b"g (" + b"seq(" * 100_000, "nested"),
    ],
    ids=range(5),
)
def test_bad_text(text, words, tmp_path):
    (tmp_path / "m.onnxtxt").write_bytes(text)
    refused(tmp_path / "m.onnxtxt", words)


def test_a_file_cut_anywhere(store):
    path = store()
    whole = path.read_bytes()
    for size in (*range(1, len(whole), 97), *range(len(whole) - 12, len(whole))):
        path.write_bytes(whole[:size])
        refused(path, "truncated|incomplete")


def test_damaged_bytes_give_a_model_or_a_refusal(store):
    path, rng, refusals = store(location="in.data", size_threshold=0), random.Random(0), 0
    whole = path.read_bytes()
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            to_proto(load(path))
        except InputError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert 0 < refusals < 1500


def test_bad_data_file(store):
    path = store(location="in.data")
    data = path.with_name("in.data")
    refused(onnx.load(path, load_external_data=False), "pass the model's path")
    data.write_bytes(data.read_bytes()[:-1])
    refused(path, "'in.data' is too short")
    data.write_bytes(LFS)
    refused(path, "git lfs pull")
    data.unlink()
    refused(path, "'in.data' is missing")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("location", "../other/in.data", "outside the model's folder"),
        ("location", "{root}/other/in.data", "outside the model's folder"),
        ("location", "link.data", "outside the model's folder"),
        ("location", "linked/in.data", "outside the model's folder"),
        ("location", "", "is missing"),
        ("offset", "-8", "offset or length"),
        ("offset", str(2**60), "too short"),
        ("length", "4", "offset or length"),
    ],
)
def test_bad_reference_to_data(store, tmp_path, key, value, words):
    path, other = store("model/in.onnx", "in.data"), store("other/in.onnx", "in.data")
    path.with_name("link.data").symlink_to(other.with_name("in.data"))
    path.with_name("linked").symlink_to(other.parent)
    proto = onnx.load(path, load_external_data=False)
    next(each for each in proto.graph.initializer[0].external_data if each.key == key).value = value.format(
        root=tmp_path
    )
    path.write_bytes(proto.SerializeToString())
    refused(path, words)


@pytest.mark.parametrize("contents", [{}, {"raw_data": bytes(8)}, {"raw_data": bytes(4096)}, {"float_data": [1]}])
@pytest.mark.parametrize("dims", [[2**20, 2**20], [3], [-1, -2], [0, 2**62]])
def test_declared_sizes(dense, tmp_path, contents, dims):
    proto = dense()
    proto.graph.initializer.add(name="t", data_type=1, dims=dims, **contents)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    for source in (proto, tmp_path / "m.onnx"):
        refused(source, "tensor 't' (holds|has an impossible)")


@pytest.mark.parametrize(("index", "size", "words"), [(0, 2**40, "limit of 2 GiB"), (4, 4, "do not fit")])
def test_bad_sparse_tensor(dense, index, size, words):
    proto = dense()
    values, indices = numpy_helper.from_array(np.float32([1]), "s"), numpy_helper.from_array(np.int64([index]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    refused(proto, words)


def branch(nodes, result="r"):
    other = "e () => (float s) { s = Neg(x) }"
    return f"If (c) <then_branch = t () => (float {result}) {{ {nodes} }}, else_branch = {other}>"


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle through"),
        ("y = Add(x, y)", "cycle through the 'Add' node 'y'"),
        (f"a = {branch('r = Relu(y)')}  y = Relu(a)", "cycle through"),
        ("y = Add(x, ghost)", "'ghost', which is undefined"),
        (f"y = {branch('r = Relu(ghost)')}", "'ghost', which is undefined"),
        (f"a = {branch('r = Relu(x)')}  y = Relu(r)", "'r', which is undefined"),
        (f"y = {branch('', 'x')}", "Identity"),
        ("a = Relu(x)", "output 'y' is undefined"),
        ("y = Relu(x)  y = Neg(x)", "'y' is defined twice"),
    ],
)
def test_bad_wiring(nodes, words):
    refused(parse(f"g (float x, bool c) => (float y) {{ {nodes} }}"), words)


def test_versions():
    text, newest = "g (float x) => (float y) { y = Relu(x) }", onnx.defs.onnx_opset_version()
    assert [load(parse(text, opset)).opset_imports[""] for opset in (7, newest)] == [7, newest]
    refused(parse(text, newest + 1), f"opset {newest + 1} is newer")
    refused(parse(text, 6), "opset 6 is older")
    refused(parse(text, ir_version=99), "IR version 99 is newer")


def nested(depth):
    proto = parse("g (float x, bool c) => (float y0) {}")
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH)
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.append(helper.make_tensor_value_info(f"y{level + 1}", 1, [1]))
    graph.node.add(op_type="Relu", input=["x"], output=[f"y{depth}"])
    return proto


@pytest.mark.parametrize("depth", [25, 40, 400])
def test_nesting(depth, tmp_path):
    assert len(list(load(nested(24)).graphs())) == 49
    (tmp_path / "m.onnx").write_bytes(nested(depth).SerializeToString())
    refused(nested(depth), "limit of 24")
    refused(tmp_path / "m.onnx", "limit of 24")


def calls(count, body, last="y = Relu(x)"):
    """F0 calls F1 and so on. In `body`, NEXT is the next function."""
    bodies = [*(body.replace("NEXT", f"local.F{index + 1}") for index in range(count)), last]
    head = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = "".join(f"{head} F{index} <b> (x) => (y) {{ {each} }}" for index, each in enumerate(bodies))
    return parse("g (float x) => (float y) { y = local.F0(x) }" + functions)


def test_function_expansion():
    twice = "a = NEXT(x)  y = NEXT(a)"
    assert len(load(calls(12, twice)).functions) == 13
    refused(calls(40, twice), "500,000 nodes")
    refused(calls(2000, "y = NEXT(x)"), "limit of 64")
    refused(calls(2, "y = NEXT(x)", "y = local.F0(x)"), "calls itself")
    refused(calls(30, f"c = IsNaN(x)  y = {branch('r = NEXT(x)')}"), "limit of 24")
    heavy = calls(12, twice, "y = Constant <value = float {1}> ()")
    heavy.functions[-1].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.ones(1 << 18, np.float32)))
    refused(heavy, "500,000 nodes")


def test_expansion_through_graph_attributes():
    uses = "  ".join(f"r{index} = If (x) <then_branch: graph = @b, else_branch: graph = @b>" for index in range(4))
    refused(calls(10, f"y = NEXT <b = t () => (float r0) {{ {uses} }}> (x)", f"{uses}  y = Relu(x)"), "500,000 nodes")
