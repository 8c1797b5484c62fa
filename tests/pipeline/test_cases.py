"""The models of tests/cases, judged as its README defines."""

import onnx
import onnxruntime
import pytest

from helpers import (
    CASES,
    convert,
    gpu_session,
    loads_on_cuda,
    low_heavy_ops,
    relative_error,
    run_emulated,
    run_plain,
    standard_feed,
    worst_error,
)

ALL = sorted(path for kind in ("numeric", "structure") for path in (CASES / kind).glob("*.onnxtxt"))
each_case = pytest.mark.parametrize("path", ALL, ids=lambda path: path.stem)


def read(path):
    return onnx.parser.parse_model(path.read_text())


@each_case
def test_case_passes_with_default_options(path):
    model = read(path)
    result = convert(model, check=True)
    onnxruntime.InferenceSession(result.model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert result.check.status == "passed"
    assert low_heavy_ops(result.model)[0] > low_heavy_ops(model)[0]
    assert worst_error(model, result.model) < 1e-2
    assert all(decision.reason and decision.rule != "repair" for decision in result.plan.decisions.values())


@pytest.mark.parametrize(
    "path", [path for path in ALL if path.stem != "feed_forward_output_overflow"], ids=lambda p: p.stem
)
def test_case_passes_by_the_static_rules_alone(path):
    model = read(path)
    assert worst_error(model, convert(model).model) < 1e-2


@each_case
def test_a_second_conversion_changes_nothing(path):
    once = convert(read(path)).model
    twice = convert(once, dtype="bf16")
    assert twice.model == once
    assert "converted to fp16 already" in str(twice)


@pytest.mark.dry_run
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bf16"},
        {"lists_only": True},
        {"lists_only": True, "dtype": "bf16"},
        {"io_dtype": "low"},
        {"keep_fp32_weights": True},
        {"target": "onnx"},
        {"opset": 21},
    ],
    ids=str,
)
def test_every_case_loads_on_cuda(options, tmp_path):
    results = loads_on_cuda({path.stem: convert(read(path), **options).model for path in ALL}, tmp_path)
    assert len(results) == len(ALL)


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 1e-2), ("bf16", 5e-2)])
def test_case_on_a_gpu_agrees_with_fp32_and_the_emulator(path, dtype, tolerance):
    model = read(path)
    converted, feed = convert(model, dtype=dtype, check=True).model, standard_feed(model)
    actual = gpu_session(converted).run(feed)
    for reference in (run_plain(model, feed), run_emulated(converted, feed)):
        for name, expected in reference.items():
            assert relative_error(actual[name], expected) < tolerance
