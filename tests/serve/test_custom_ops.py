"""A library of custom ops, in Session and in the check."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from amp_convert import CannotRunError, InputError, Session, ToleranceError, convert_model, verify_model
from amp_convert.cli.main import main
from helpers import parse, relative_error, weights_of

FEED = {"x": np.arange(24, dtype=np.float32).reshape(3, 8)}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("no gcc")
    path = tmp_path_factory.mktemp("library") / "halve.so"
    subprocess.run(["gcc", "-shared", "-fPIC", Path(__file__).with_name("custom_op.c"), "-o", path], check=True)
    return path


def model():
    text = "g (float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w) b = test.Halve(a) y = MatMul(b, w) }"
    result = parse(text, w=(8, 8))
    result.opset_import.add(domain="test", version=1)
    return result


def test_a_session_takes_it_directly_or_in_its_options(library):
    registered, bare, w = onnxruntime.SessionOptions(), onnxruntime.SessionOptions(), weights_of(model())["w"]
    registered.register_custom_ops_library(str(library))
    for arguments in (
        {"custom_ops": library},
        {"session_options": registered},
        {"session_options": bare, "custom_ops": [library]},
    ):
        session = Session(model(), "cpu", **arguments)
        assert relative_error(session.run(FEED)["y"], FEED["x"] @ w @ w / 2) < 1e-6
    with pytest.raises(CannotRunError, match="Halve"):
        Session(model(), "cpu", session_options=bare)


def test_the_check_runs_with_it_and_no_file_remembers_it(library, tmp_path):
    result = convert_model(model(), custom_ops=library)
    assert result.check.status == "passed" and 0 < result.check.error < 1e-2
    assert verify_model(model(), result.model, custom_ops=library, provider="cpu").status == "passed"
    result.save_plan(plan := tmp_path / "plan.json")
    assert b"halve.so" not in plan.read_bytes() + result.model.SerializeToString()
    with pytest.raises(ToleranceError, match="custom_ops="):
        convert_model(model())


@pytest.mark.parametrize(
    "command",
    ["a.onnx --require-check", "verify a.onnx a.onnx", "run a.onnx", "bench a.onnx --plain", "tune a.onnx --budget=1"],
)
def test_each_command_takes_it(library, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(), "a.onnx")
    shutil.copy(library, "halve.so")
    assert main([*command.split(), "--custom-ops", "halve.so"]) == 0


@pytest.mark.parametrize("call", [Session, convert_model])
def test_a_file_that_is_no_library(call, tmp_path):
    with pytest.raises(InputError, match="no custom-op library at"):
        call(model(), custom_ops=tmp_path / "none.so")
    (path := tmp_path / "text.so").write_text("text")
    with pytest.raises(InputError, match="cannot be registered"):
        call(model(), custom_ops=path)


@pytest.mark.parametrize("call", [Session, convert_model])
def test_two_libraries_with_one_domain(call, library, tmp_path):
    with pytest.raises(InputError, match="the same domain"):
        call(model(), custom_ops=[library, shutil.copy(library, tmp_path / "again.so")])


def test_nothing_shows_that_it_can_be_padded(library):
    with pytest.raises(InputError, match=r"'N' cannot be padded.*Halve"):
        Session(model(), "cpu", buckets={"N": [4]}, custom_ops=library)


def test_ops_in_the_options_are_not_used_beside_custom_ops(library, tmp_path):
    (other := tmp_path / "other.so").write_bytes(library.read_bytes().replace(b"test\0", b"else\0"))
    (options := onnxruntime.SessionOptions()).register_custom_ops_library(str(library))
    with pytest.raises(InputError, match=r"Halve.*in one of the two ways"):
        Session(model(), "cpu", session_options=options, custom_ops=other)
