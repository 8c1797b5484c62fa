"""Input that is wrong in one known way gets one line that names the cause, exit code 2, and no file."""

import json
import os
import shutil
import sys

import numpy as np
import onnx
import pytest

from amp_convert.cli.main import main
from helpers import ROOT, parse

PLANS = ROOT / "tests" / "stored" / "plans"


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", w=(32, 32)), "m.onnx")

    def run(*words):
        before, code, (out, err) = sorted(os.listdir()), main(words), capsys.readouterr()
        assert (code, out, err.count("\n"), sorted(os.listdir())) == (2, "", 1, before)
        return err

    return run


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = RandomNormalLike<dtype=99>(x)", "dtype=99, which is no element type"),
        ("y = Cast<to=0>(x)", "to=0, which is no element type"),
        ("y = Cast(x)", "lacks its attribute to"),
        ("y = MatMul(x)", "lacks its input B"),
        ("y = Relu(x, x)", "has 2 inputs, and can have 1"),
        ("y = Softmax<axis=1.5>(x)", "axis of type FLOAT, which must be INT"),
        ("y = Softmax<axis=7>(x)", "has axis 7"),
        ("c = Constant<value_int=1, value_float=1.0>()  y = Add(x, c)", "has 2 values"),
        ("g = com.microsoft.Gelu(x)  s = MatMul(g, g)  p = Softmax<axis=7>(s)  y = MatMul(p, x)", "has axis 7"),
    ],
)
def test_a_malformed_node(refusal, nodes, cause):
    onnx.save(parse(f"g (float[2,8,8] x) => (float[2,8,8] y) {{ {nodes} }}"), "m.onnx")
    assert cause in refusal("m.onnx", "--no-check")


def test_a_call_that_leaves_out_what_its_function_needs(refusal):
    with open("m.onnxtxt", "w") as file:
        file.write("""<ir_version: 8, opset_import: ["": 17, "f": 1]> g (float[2,2] x) => (float[2,2] y) { y = f.F(x) }
            <domain: "f", opset_import: ["": 17]> F (a, b) => (c) { c = MatMul(a, b) }""")
    assert "lacks its input B" in refusal("m.onnxtxt")


def test_an_axis_that_nothing_can_hold(refusal):
    for size in (2**40, 2**62, 10**30):
        assert "does not fit in memory" in refusal("m.onnx", "--shape", f"n={size}")
    assert "--shape" in refusal("m.onnx", "--shape", "n=" + "9" * 5000)
    onnx.save(parse(f"g (float[{2**62},8] x) => (float[?,8] y) {{ y = Relu(x) }}"), "m.onnx")
    assert f"'x' has an axis of {2**62}" in refusal("m.onnx")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("format" + ".a" * 100_000 + " = 1", "nested too deeply"),
        ("format = " + "9" * 5000, "too many digits"),
        ("format = 0x" + "f" * 5000, "too many digits"),
    ],
    ids=["arrays", "keys", "decimal", "hexadecimal"],
)
def test_a_list_file(refusal, text, cause):
    with open("lists.toml", "w") as file:
        file.write(text)
    assert cause in refusal("m.onnx", "--lists", "lists.toml")


@pytest.mark.parametrize(
    ("table", "value", "cause"),
    [
        ("scales", {"y": 5000}, "<= 126"),
        ("ranges", [{"tensor": "y", "low": 0, "high": 1, "shape": [-1]}], "ranges[0].shape[0]"),
        ("check", {"status": "fine"}, "status cannot be 'fine'"),
        ("options", {"cache": "big"}, "option cache cannot be"),
        ("options", {"settings": [1]}, "option settings cannot be"),
        ("options", {"speed": 1}, "option 'speed' is unknown"),
    ],
)
def test_a_plan(refusal, table, value, cause):
    shutil.copy(PLANS / "hardswish_opset11.onnxtxt", "m.onnxtxt")
    plan = json.loads((PLANS / "hardswish_opset11.plan-2.json").read_text())
    with open("plan.json", "w") as file:
        json.dump(plan | {table: plan[table] | value if isinstance(value, dict) else value}, file)
    assert cause in refusal("m.onnxtxt", "--plan", "plan.json")


@pytest.mark.parametrize(("offset", "byte", "cause"), [(8, 1, "x.npy is encrypted"), (10, 9, "compression method")])
def test_an_encrypted_or_deflate64_archive(refusal, offset, byte, cause):
    np.savez("x.npz", x=np.ones((1, 32), "f"))
    with open("x.npz", "r+b") as file:
        file.seek(file.read().index(b"PK\1\2") + offset)
        file.write(bytes([byte]))
    assert cause in refusal("m.onnx", "--data", "x.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf8_cannot_have_a_data_file(refusal):
    onnx.save(onnx.load("m.onnx"), "e.onnx", save_as_external_data=True)
    assert "not a UTF-8 name" in refusal("e.onnx", "--no-check", "-o", os.fsdecode(b"caf\xe9.onnx"))
