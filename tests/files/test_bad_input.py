"""Input that is wrong in one known way gets one line that names the cause, exit code 2, and no file."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

from amp_convert import convert_model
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
        ("s = Shape(x)  y = ConstantOfShape<value=float[2] {1, 2}>(s)", "has a value of 2 elements"),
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
        ("x = {" + "a." * 100_000 + "a = 1}", "nested too deeply"),
        ("[" + '"=" . ' * 100_000 + "a]", "nested too deeply"),
        ("format = " + "9" * 5000, "too many digits"),
        ("format = 0x" + "f" * 5000, "too many digits"),
    ],
    ids=["arrays", "keys", "inline", "quoted", "decimal", "hexadecimal"],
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


@pytest.mark.parametrize(("offset", "byte", "cause"), [(8, 1, "'x.npy' is encrypted"), (10, 9, "compression method")])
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


@pytest.mark.parametrize("gains", [(3,), (4,)])
def test_a_stumble_is_blamed_on_the_model_only_if_onnx_refuses_it(refusal, gains):
    text = "g (float[1,4,2,2] x) => (float[1,4,2,2] y) { c = Conv(x, w)  y = BatchNormalization(c, gain, b, b, b) }"
    model = parse(text, w=(4, 4, 1, 1), gain=gains, b=np.ones(4, "f"))
    if gains == (3,):
        onnx.save(model, "m.onnx")
        assert "the model is invalid ((op_type:BatchNormalization" in refusal("m.onnx", "--no-check")
    else:
        with pytest.raises(ZeroDivisionError):
            convert_model(model, check=False, rules=[lambda _: 1 / 0])


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': (), 'fortran_order': False, 'shape': (1,)}",
        "{'descr': 'V0', 'fortran_order': False, 'shape': (2199023255552, 32)}",
        "-" * 9000 + "1",
    ],
    ids=["no type", "no width", "signs"],
)
def test_a_damaged_header(refusal, header):
    with open("x.npy", "wb") as file:
        file.write(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode())
    assert "damaged header" in refusal("m.onnx", "--data", "x.npy")


def test_a_damaged_zstandard_archive(refusal, monkeypatch):
    """Only Python 3.14 reads one, so its decompressor is played here."""

    class ZstdError(Exception):
        pass

    def fail(*_):
        raise ZstdError("unknown frame")

    np.savez("x.npz", x=np.ones((1, 32), "f"))
    monkeypatch.setattr(zipfile.ZipExtFile, "read", fail)
    assert "unknown frame" in refusal("m.onnx", "--data", "x.npz")


def test_a_python_without_lzma(refusal):
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_LZMA) as archive, archive.open("x.npy", "w") as file:
        np.save(file, np.ones((1, 32), "f"))
    script = """import runpy, sys
sys.modules["lzma"] = sys.modules["_lzma"] = None
sys.modules.pop("zipfile", None)
runpy.run_module("amp_convert", run_name="__main__")"""
    done = subprocess.run([sys.executable, "-c", script, "m.onnx", "--data", "x.npz"], capture_output=True, text=True)
    assert done.returncode == 2 and "(missing) lzma module" in done.stderr


def test_complex_samples(refusal):
    np.savez("x.npz", x=np.full((1, 32), 1 + 1j))
    assert "input 'x' is complex" in refusal("m.onnx", "--data", "x.npz")
