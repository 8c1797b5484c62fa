"""The onnx package's own node tests: every float32 case that ONNX Runtime runs, with its ops forced to 16 bits."""

import warnings
from fnmatch import fnmatch
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

from amp_convert import OpLists
from amp_convert.check.compare import error
from helpers import all_nodes, convert, dry_run, loads_on_cuda, run_emulated, sweep_types

pytestmark = pytest.mark.xdist_group("node tests")

# Cases whose fp16 result differs from the expected output by more than 1e-2, each for a reason.
EXCEPTIONS = {
    "test_*softmax_large_number*": "the inputs are 10000 to 10003, which fp16 rounds to one number",
    "test_reduce_prod_default_axes_keepdims_example": "the result is 479001600, far past fp16's range",
    "test_mvn_zero_variance_expanded*": "a variance of zero, found by subtraction, does not survive rounding",
    "test_dynamicquantizelinear_expanded": "one input is near a rounding tie, and its byte is off by one",
}
# The CUDA provider refuses these in fp32 too.
NOT_ON_CUDA = {"test_batchnorm_example_training_mode", "test_batchnorm_epsilon_training_mode"}


def plain(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
        if isinstance(value, np.generic)
        else value
    )


def miss(expected, actual):
    return max(error(expected[name], actual[name]) for name in expected)


@cache
def cases():
    """By name: the model, its inputs and its expected outputs (None if the runtime's own results differ from them)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    found = {}
    for case in collected:
        graph = case.model.graph
        if not any("elem_type: 1\n" in str(value.type) for value in (*graph.input, *graph.output)):
            continue
        inputs, outputs = case.data_sets[0]
        feed = {value.name: plain(each) for value, each in zip(graph.input, inputs, strict=True)}
        expected = {value.name: plain(each) for value, each in zip(graph.output, outputs, strict=True)}
        try:
            onnx.checker.check_model(case.model, full_check=True)
            actual = onnxruntime.InferenceSession(case.model.SerializeToString(), options).run(None, feed)
        except Exception:
            continue
        agrees = miss(expected, dict(zip(expected, actual, strict=True))) < 1e-3
        found[case.name] = case.model, feed, expected if agrees else None
    return found


@cache
def converted(dtype):
    results = {}
    for name, (model, _, _) in cases().items():
        lists = OpLists.preset(dtype=dtype)
        ops = {f"{node.domain}.{node.op_type}".lstrip(".") for node in all_nodes(model.graph)}
        try:
            results[name] = convert(model, lists=lists.move(lower_precision=[op for op in ops if lists.kind(op)])).model
        except Exception as error:
            results[name] = error
    return results


@sweep_types
def test_every_case_converts_and_passes_the_checker(dtype):
    assert len(cases()) > 800
    assert {name: repr(each) for name, each in converted(dtype).items() if isinstance(each, Exception)} == {}


def test_fp16_results_match_the_expected_outputs():
    misses = set()
    for name, model in converted("fp16").items():
        _, feed, expected = cases()[name]
        actual = run_emulated(model, feed)
        if expected is not None and miss(expected, actual) > 1e-2:
            misses.add(name)
    assert {name for name in misses if not any(fnmatch(name, each) for each in EXCEPTIONS)} == set()


@pytest.mark.slow
@pytest.mark.dry_run
@sweep_types
def test_every_case_loads_on_cuda(dtype, tmp_path):
    models = {name: model for name, model in converted(dtype).items() if name not in NOT_ON_CUDA}
    assert len(loads_on_cuda(models, tmp_path)) == len(models)


@pytest.mark.dry_run
def test_the_cases_left_out_do_not_load_on_cuda_in_fp32_either(tmp_path):
    for name in NOT_ON_CUDA:
        onnx.save(cases()[name][0], tmp_path / f"{name}.onnx")
    assert [result["loads"] for result in dry_run(*tmp_path.iterdir())] == [False] * len(NOT_ON_CUDA)
