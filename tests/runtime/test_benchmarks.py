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


def test_engines_are_compared_on_each_kind_of_memory(latency):
    engines = importlib.import_module("engines")
    small, large = (engines.Build(activation_bytes=2**20, weight_bytes=size << 20) for size in (1, 2))
    broken = latency.Failure("does not build", "")
    pairs = ((small, large), (small, small), (large, small), (broken, small), (small, broken))
    found = [engines.excess({"amp-convert": ours, "modelopt": theirs}) for ours, theirs in pairs]
    assert found == [[], [], ["weights"], ["no engine"], []]


def test_every_default_model_works_offline(latency):
    assert {path.name for path in latency.stripped.GRAPHS.iterdir()} >= {f"{name}.onnx.xz" for name in latency.DEFAULT}


def test_the_mean_covers_transformers_and_owns_up_to_failed_rows(latency):
    cells = [("bert", 2.0, 1.0), ("vit", 8.0, 1.0), ("resnet50", 1.0, 1.0), ("t5", latency.Failure("broken", ""), 1.0)]
    rows = [latency.Row(name, name, {"ort-opt": rival, "amp-convert": ours}) for name, rival, ours in cells]
    (line,) = latency.against_rival(rows, "Time")
    assert line.endswith("on 2 of 3 transformer rows: geometric mean 4.00, lowest 2.00")
    assert "| t5 | broken | 1.0 |" in latency.table("", rows, ".1f")


@pytest.fixture
def estimate(latency):
    return importlib.import_module("estimate")


@pytest.mark.parametrize(
    ("op", "shapes", "expected"),
    [
        ("MatMul", [(10, 8), (8, 16), (10, 16)], {"bytes": 736, "matmul16": 1280}),
        ("MatMul", [(10, 8), (8, 15), (10, 15)], {"bytes": 700, "odd matmul": 1200}),
        ("Conv", [(1, 2, 4, 4), (3, 2, 3, 3), (1, 3, 4, 4)], {"nchw conv bytes": 268, "matmul16": 864}),
        ("Gather", [(1000, 8), (2, 8)], {"bytes": 64, "elements": 16}),
        ("MultiHeadAttention", [(1, 4, 8), (1, 6, 8), (1, 6, 8), (1, 4, 8)], {"bytes": 320, "attention": 384}),
        ("Attention", [(1, 4, 8), (8, 24), (1, 4, 8)], {"bytes": 896, "attention": 256, "matmul16": 768}),
    ],
)
def test_the_work_of_each_kind_of_node(estimate, op, shapes, expected):
    *inputs, output = (estimate.Tensor("float16", shape) for shape in shapes)
    work = estimate.node_work(estimate.Node(op, inputs, [output]), is_nhwc=False)
    assert {kind: round(amount * 1e9) for kind, amount in work.items()} == expected


def test_the_host_overlaps_the_gpu_and_a_graph_removes_it(estimate):
    billion = [estimate.Tensor("float16", [10**9])]
    nodes = [estimate.Node(op, billion, billion, op != "Acosh") for op in ("Relu", "Reshape", "Acosh")]
    result = estimate.price(estimate.Run(300, nodes))
    parts = {"launches": 1.068, "host launches": 2.712, "host nodes": 0.002, "bytes": 0.52, "elements": 1.53}
    assert result == {"estimate_ms": 3.492, "with_graph_ms": 3.118, "launches": 300, "moved_gb": 4, "parts_ms": parts}


@pytest.mark.dry_run
def test_an_estimated_table_says_so_and_a_bad_size_costs_one_cell(latency, tmp_path, monkeypatch, capsys):
    text = "g (int64[B, 128] input_ids) => (y) { a = Gather(table, input_ids) y = MatMul(a, w) }"
    for name, dtype in (("gpt2", np.float32), ("ort-opt", np.float32), ("amp-convert", np.float16)):
        model = parse(text, table=np.zeros((8, 512), dtype), w=np.zeros((512, 512), dtype))
        onnx.save(model, tmp_path / f"{name}.onnx")
    monkeypatch.setattr(latency, "REAL", tmp_path)
    monkeypatch.setattr(latency, "convert", lambda peer, *_: tmp_path / f"{peer}.onnx")
    arguments = "gpt2 --estimate --peers ort-opt amp-convert --shapes 512x128 1x64"
    monkeypatch.setattr(sys, "argv", ["latency.py", *arguments.split()])
    latency.main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Estimated ms on an H100") and lines[0].endswith("not measurements.")
    assert lines[2] == "| Model | fp32 | ort-opt | amp-convert | amp-convert + Session |"
    assert lines[4:6] == ["| gpt2, 512 x 128 | 0.31 | 0.31 | 0.14 | 0.14 |", "| gpt2, 1 x 64 |" + " does not run |" * 4]
    assert lines[7].startswith("Estimated time of ort-opt over amp-convert, on 1 of 2 transformer rows")


@pytest.mark.parametrize(("flags", "code"), [(["-S"], 3), ([], 1)])  # -S hides the installed packages.
def test_a_missing_peer_is_told_from_a_failing_one(flags, code, tmp_path):
    command = [sys.executable, *flags, ROOT / "benchmarks" / "peers.py", "amp-convert", "absent.onnx", "out.onnx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (code, 1)
