"""The parts of benchmarks/ that a wrong table could hide."""

import importlib
import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import ROOT, parse


@pytest.fixture
def latency(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("latency")


def test_refilled_weights_have_the_real_spread_and_small_constants_stay(latency, tmp_path):
    variance = np.random.default_rng(5).uniform(1, 3, (64, 64)).astype(np.float32)
    text = "g (float[64, 64] x) => (float[64, 64] y) { a = Div(x, variance) y = Add(a, epsilon) }"
    onnx.save(parse(text, variance=variance, epsilon=np.float32(1e-12)), tmp_path / "real.onnx")
    latency.stripped.strip(tmp_path / "real.onnx", tmp_path / "stripped")
    latency.stripped.refill(tmp_path / "stripped", tmp_path / "refilled.onnx")
    refilled, epsilon = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "refilled.onnx").graph.initializer)
    assert (tmp_path / "stripped").stat().st_size < 500
    assert (refilled.mean(), refilled.std()) == pytest.approx((variance.mean(), variance.std()), rel=0.1)
    assert refilled.min() >= 1
    assert epsilon == np.float32(1e-12)


def test_every_default_model_works_offline(latency):
    assert {path.name for path in latency.stripped.GRAPHS.iterdir()} >= {f"{name}.onnx.xz" for name in latency.DEFAULT}


def test_the_mean_covers_transformers_and_owns_up_to_failed_rows(latency):
    cells = [("bert", 2.0, 1.0), ("vit", 8.0, 1.0), ("resnet50", 1.0, 1.0), ("t5", latency.Failure("broken", ""), 1.0)]
    rows = [latency.Row(name, name, {"ort-opt": rival, "amp-convert": ours}) for name, rival, ours in cells]
    (line,) = latency.against_rival(rows, "Time")
    assert line.endswith("on 2 of 3 transformer rows: geometric mean 4.00, lowest 2.00")
    assert "| t5 | broken | 1.0 |" in latency.table("", rows, ".1f")


@pytest.mark.parametrize(("flags", "code"), [(["-S"], 3), ([], 1)])  # -S hides the installed packages.
def test_a_missing_peer_is_told_from_a_failing_one(flags, code, tmp_path):
    command = [sys.executable, *flags, ROOT / "benchmarks" / "peers.py", "amp-convert", "absent.onnx", "out.onnx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (code, 1)
