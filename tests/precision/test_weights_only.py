"""Weights in 16 bits, for arithmetic in fp32."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from amp_convert import InputError, OpLists, Session, convert_model, tune_model
from amp_convert.cli.main import main
from amp_convert.precision import weights_only
from helpers import ROOT, convert, op_counts, parse, relative_error, run_plain, weights_of

TINY = ROOT / "models" / "tiny.onnx"
RNG = np.random.default_rng(0)
W, X = (RNG.standard_normal(shape).astype(np.float32) for shape in ((64, 64), (3, 64)))
SPREAD = np.logspace(-12, 12, 64, dtype=np.float32)


def layer(body="y = MatMul(x, w)", **weights):
    return parse(f"g (float[n,64] x) => (float[n,64] y) {{ {body} }}", **weights)


def stored(model, **options):
    return convert(model, weights_only=True, **options)


def halved(result):
    """The names, in the original, of the weights that are 16-bit."""
    return {name.rpartition("_")[0] for name, each in weights_of(result.model).items() if each.itemsize == 2}


def ops_after_loading(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "loaded.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return op_counts(onnx.load(options.optimized_model_filepath))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_runtime_runs_the_same_ops_as_for_the_original(dtype, tmp_path):
    result = stored(model := onnx.load(TINY), dtype=dtype, check=True)
    assert ops_after_loading(result.model, tmp_path) == ops_after_loading(model, tmp_path)
    summary = result.summary()
    assert result.check.status == "passed" and summary["weights_share"] > 0.9 and summary["heavy_ops"]["low"] == 0
    assert summary["bytes"]["after"] < 0.7 * summary["bytes"]["before"]


@pytest.mark.filterwarnings("error")
def test_session_runs_bf16_weights_without_emulating():
    result = stored(layer(w=W), dtype="bf16")
    assert relative_error(Session(result.model, "cpu").run({"x": X})["y"], X @ W) < 5e-3


@pytest.mark.parametrize(
    ("rows", "columns"), [(1e-9, 1), (1e9, 1), (SPREAD, 1), (1, SPREAD), (SPREAD ** (1 / 3), SPREAD[::-1] ** (1 / 3))]
)
def test_a_weight_is_scaled_until_each_row_and_column_keeps_its_digits(rows, columns, tmp_path):
    w = (W * np.reshape(rows, (-1, 1)) * columns).astype(np.float32)
    result = stored(layer(w=w))
    found = run_plain(result.model, {"x": np.eye(64, dtype=np.float32)})["y"]
    assert max(relative_error(*pair) for pair in (*zip(found, w, strict=True), *zip(found.T, w.T, strict=True))) < 1e-3
    assert ops_after_loading(result.model, tmp_path) == {"MatMul": 1}
    assert halved(result) == {"w"} and "scaled" in result.explain("y")[0]["reason"]


@pytest.mark.parametrize(
    ("body", "w"),
    [
        ("y = MatMul(x, w)", np.where(np.eye(64), -1e30, W)),
        ("y = MatMul(x, w)", np.triu(np.full((64, 64), np.finfo(np.float32).min))),
        ("d = Div(v, w)  y = MatMul(x, d)", np.where(np.eye(64), 1e-9, W)),
        ("a = MatMul(x, w)  y = Sin(a)", W),
    ],
    ids=["outliers", "the least float", "a divisor", "angles"],
)
def test_a_weight_that_16_bits_would_spoil_stays(body, w):
    assert "w" not in halved(stored(layer(body, w=w.astype(np.float32), v=W)))


@pytest.mark.parametrize(
    "options", [{"exclude": "second"}, {"lists": OpLists.preset().move(fp32=["Gemm"])}], ids=["exclude", "list"]
)
def test_a_choice_keeps_a_weight_for_all_its_readers(options):
    body = "a = MatMul(x, v)  [first] b = MatMul(a, w)  t = Transpose(w)  [second] y = Gemm(b, t)"
    result = stored(layer(body, w=W, v=W), **options)
    assert halved(result) == {"v"} and "shares a weight" in result.explain("first")[0]["reason"]


def test_small_constants_and_weights_that_can_be_overridden_stay():
    text = "g (float[n,64] x, float[64,64] v) => (float[n,64] y) { a = Gemm(x, w, b)  y = MatMul(a, v) }"
    assert halved(stored(parse(text, w=W, v=W, b=W[0]))) == {"w"}


def test_a_miss_is_repaired_and_its_plan_repeats_it(tmp_path):
    body = "h = MatMul(x, v)  a = MatMul(h, w)  b = MatMul(h, near)  y = Sub(a, b)"
    model = layer(body, v=W, w=W, near=W + W.T / 1000)
    result = stored(model, check=True)
    assert halved(result) == {"v"} and result.explain("a")[0]["rule"] == "repair"
    assert relative_error(run_plain(result.model, {"x": X})["y"], run_plain(model, {"x": X})["y"]) < 2e-3
    result.save_plan(plan := tmp_path / "plan.json")
    again = convert_model(model, plan=plan, check=False)
    assert (again.model, again.check) == (result.model, result.check) and json.loads(plan.read_text())["format"] == 4


@pytest.mark.parametrize(
    "factors", [1, SPREAD[:, None] ** 0.25 / 1e3, SPREAD**0.25 / 1e3], ids=["plain", "rows", "columns"]
)
def test_a_weight_that_is_too_large_to_cast_at_load(factors, monkeypatch):
    monkeypatch.setattr(weights_only, "MOST_FOLDED_BYTES", 1000)
    text = "g (int64[n,2] i) => (float[n,2,64] y) { rows = Gather(table, i)  y = MatMul(rows, w) }"
    table, feed = (W * factors).astype(np.float32), {"i": np.array([[0, 5], [-1, 5]])}
    result = stored(parse(text, table=table, w=W))
    assert halved(result) == {"table"} and result.model.graph.node[0].op_type == "Gather"
    found, expected = run_plain(result.model, feed)["y"], table[feed["i"]] @ W
    assert max(map(relative_error, found.reshape(4, -1), expected.reshape(4, -1))) < 1e-3


def test_weights_in_a_body():
    body = """s = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(s)
        y = If(c) <then_branch = a () => (float[n,64] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[n,64] q) { q = Neg(x) }>"""
    result = stored(layer(body, w=W))
    assert halved(result) == {"w"} and relative_error(run_plain(result.model, {"x": X})["y"], X @ W) < 1e-3


@pytest.mark.parametrize(
    "other",
    [
        {"target": "tensorrt"},
        {"io_dtype": "low"},
        {"low_io": "x"},
        {"cache": "low"},
        {"keep_fp32_weights": True},
        {"lists_only": True},
    ],
    ids=str,
)
def test_an_option_that_conflicts_is_named(other):
    with pytest.raises(InputError, match=f"weights_only=True .* either that or {next(iter(other))}"):
        convert_model(TINY, weights_only=True, **other)


def test_it_is_not_tuned():
    with pytest.raises(InputError, match="nothing to tune"):
        tune_model(TINY, weights_only=True)


def test_the_command_with_a_report(tmp_path, capsys):
    report = tmp_path / "report.json"
    arguments = [TINY, "-o", tmp_path / "out.onnx", "--weights-only", "--exclude", "*/layer.0/*", "--report", report]
    assert main(list(map(str, arguments))) == 0
    assert "stored in fp16; all arithmetic is fp32" in capsys.readouterr().out
    data = json.loads(report.read_text())
    assert "--weights-only" in data["flags"]
    assert all(row["change"] for row in data["nodes"] if row["precision"] in ("fp16", "fp32"))
