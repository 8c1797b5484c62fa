"""`amp-convert run` and `amp-convert bench`."""

import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from amp_convert.cli.main import main
from amp_convert.serve import timing
from amp_convert.targets import CPU
from helpers import ROOT, parse


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    for name, kind in [("a", "float"), ("b", "float16"), ("c", "bfloat16")]:
        model = parse(f"g ({kind}[batch, 2] x) => ({kind}[batch, 2] file) {{ file = Div(x, x) }}")
        onnx.save(model, tmp_path / f"{name}.onnx")
    np.savez(tmp_path / "in.npz", x=[[0.0, 3.0]])

    def call(line):
        code = main(line.split())
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=code, stdout=stdout, stderr=stderr)

    monkeypatch.chdir(tmp_path)
    return call


def test_run_describes_and_saves_bf16_outputs(command, tmp_path):
    done = command("run c.onnx --data in.npz --provider cpu -o out.npz")
    assert done.stdout.splitlines() == [
        "Provider: CPUExecutionProvider",
        "Sample 1:",
        "  file: bfloat16 [1, 2], from 1 to 1, 1 values not finite",
    ]
    assert re.fullmatch("Note: .*emulated.*\n", done.stderr)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["file"], [[np.nan, 1]])


def test_run_generates_inputs(command):
    assert "file: float32 [5, 2]" in command("run a.onnx --shape batch=5").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run a.onnx --provider rocm", "onnxruntime-rocm'`, or better, install its maker's own wheel"),
        ("run a.onnx --data in.npz -o in.npz", "is an input"),
        ("run a.onnx --data in.npz --shape batch=2", "--shape"),
        ("bench a.onnx missing.onnx", "missing.onnx"),
    ],
)
def test_errors_are_one_line(command, line, message):
    done = command(line)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


@pytest.mark.parametrize("flags", ["", "--plain"])
def test_bench_has_a_row_for_each_model(command, flags):
    done = command(f"bench a.onnx b.onnx --shape batch=3 --runs 2 {flags}")
    assert re.search(r"Inputs: x \[3, 2\]\n.*\na.onnx +[\d.]+ +1.00x\nb.onnx +[\d.]+ +[\d.]+x\n", done.stdout), done


def test_outputs_whose_shape_varies_can_be_timed(tmp_path):
    text = "g (float[N] x) => (int64[1, M] y) { r = RandomNormalLike(x) kept = Greater(r, x) y = NonZero(kept) }"
    onnx.save(parse(text), path := tmp_path / "model.onnx")
    assert timing.median_ms([timing.plain_call(path, CPU, {"x": np.zeros(1000, np.float32)})], 5)[0] > 0


def test_the_manuals_first_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float16[2] x) => (float16[2] y) { y = Identity(x) }"), "model_fp16.onnx")
    np.savez("samples.npz", x=[1, 2])
    page, names = (ROOT / "docs" / "running.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["outputs"]["y"].tolist() == [1, 2]


def test_the_median_leaves_out_the_warm_up(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def taking(*seconds):
        durations = iter([60] * timing.WARM_UP + list(seconds))
        return lambda: clock.append(clock.pop() + next(durations))

    assert timing.median_ms([taking(1, 9, 2), taking(4, 5, 3)], 3) == [2000, 4000]
