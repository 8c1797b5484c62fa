"""The least cosine and the top-1 agreement."""

import json

import numpy as np
import onnx
import pytest

from amp_convert import convert_model, verify_model
from amp_convert.check.agreement import Measure, measure_of, measured
from amp_convert.cli.main import main
from amp_convert.files.load import load
from helpers import ROOT, parse

TINY = ROOT / "models" / "tiny.onnx"


@pytest.mark.parametrize(
    ("output", "last", "expected"),
    [
        ("float[n,8] y", "y = Add(h, b)", ("top1", -1)),
        ("float[n,8] y", "y = Softmax<axis=1>(h)", ("top1", 1)),
        ("int64[n,1] y", "y = ArgMax<axis=1>(h)", ("top1", None)),
        ("float[n,8] y", "y = LayerNormalization(h, b)", ("cosine", -1)),
        ("float[n,8] text_embeds", "text_embeds = Add(h, b)", ("cosine", -1)),
        ("float[n,8] y", "y = Sigmoid(h)", None),
        ("float[n,2,4,1] y", "y = Reshape(h, s)", None),
    ],
)
def test_an_output_is_known_by_what_makes_it(output, last, expected):
    model = parse(f"g (float[n,8] x) => ({output}) {{ h = MatMul(x, w)  {last} }}", w=(8, 8), b=(8,), s=np.array([0, 2, 4, 1]))  # fmt: skip
    assert measure_of(load(model).graph.outputs[0]) == expected


def test_the_figures_are_those_of_the_results():
    text = "g (float[n,8] x) => (float[n,8] scores, float[n,8] vector) { scores = MatMul(x, w)  vector = Tanh(scores) }"
    rng = np.random.default_rng(0)
    x, w, noise = (rng.standard_normal(shape).astype("f") for shape in ((50, 8), (8, 8), (8, 8)))
    verdict = verify_model(parse(text, w=w), parse(text, w=w + noise / 4), data=[{"x": x[:20]}, {"x": x[20:]}])
    a, b = x @ w, x @ (w + noise / 4)
    assert verdict.top1 == {"scores": np.mean(a.argmax(1) == b.argmax(1))} and verdict.top1["scores"] < 1
    a, b = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in np.tanh([a, b]))
    assert verdict.cosine == {"vector": pytest.approx((a * b).sum(1).min())}


def test_an_index_is_counted_by_the_results_own_choice():
    text = "g (float[n,2] x) => (int64[n,1] y) { h = MatMul(x, w)  y = ArgMax<axis=1>(h) }"
    first, second = (parse(text, w=np.float32([[1, 0], [0, each]])) for each in (1, 1.001))
    assert verify_model(first, second, data={"x": [[1, 0.9999], [1, 0], [0, 1], [2, 1]]}).top1 == {"y": 0.75}


@pytest.mark.parametrize("name", ["cosine", "top1"])
def test_padding_does_not_count_and_a_lost_result_never_agrees(name):
    expected, real = np.eye(8, dtype="f")[None, :2], np.array([[True, False]])
    actual = expected * np.float32([[1], [-1]])
    assert measured(Measure(name), [expected], [actual], [real]) == 1
    assert measured(Measure(name), [expected], [actual], [None]) == {"cosine": -1, "top1": 0.5}[name]
    assert not measured(Measure(name), [expected], [actual * np.nan], [real])
    assert measured(Measure(name), [expected], [actual[:, :1]], [real]) is None


def test_they_are_shown_and_a_plan_repeats_them(tmp_path, capsys):
    result = convert_model(TINY)
    (name,) = result.check.top1
    assert f"top1 the same in 100% of {name!r}" in str(result)
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert_model(TINY, plan=plan).check == result.check
    onnx.save(result.model, tmp_path / "low.onnx")
    assert main(["verify", str(TINY), str(tmp_path / "low.onnx"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["top1"] == {name: 1}


def test_an_output_that_overflows_has_no_agreement():
    text = "g (float[n,2] x) => (float[n,2] y) { y = MatMul(x, w) }"
    first, second = (parse(text, w=np.float32([[each, 0], [0, 1]])) for each in (4, 3e38))
    verdict = verify_model(first, second, data={"x": [[2, 1], [3, 1]]})
    assert (verdict.status, verdict.top1) == ("failed", {})
