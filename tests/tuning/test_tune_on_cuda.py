"""Tuning on the real CUDA provider, under the dry run's stand-ins."""

import io
import json
from contextlib import redirect_stdout

import numpy as np
import onnx
import onnxruntime
from tuning.support import favour, layer

from amp_convert import Session, tune_model
from amp_convert.cli.main import main
from helpers import parse
from places import clear_events, cuda, events, runs_on

pytestmark = runs_on(cuda(80))

CONVOLUTIONS = "g (float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y) { a = Conv(x, w, b) r = Relu(a) y = Conv(r, w, b) }"


def test_settings_that_win_are_used_by_a_session_on_that_card(monkeypatch):
    favour(monkeypatch, "fuse_conv_bias=1", "cudnn_conv_algo_search=HEURISTIC", "no CUDA graphs")
    # The stand-ins compute nothing, so only a metric that is blind passes.
    result = tune_model(parse(CONVOLUTIONS, w=(8, 8, 1, 1), b=(8,)), metric=lambda *_: 0)
    marks = {each.key: each.value for each in result.model.metadata_props}
    assert marks["amp_convert.card"] == "cuda-dry-run sm80"
    assert marks["amp_convert.settings"] == "fuse_conv_bias=1 cudnn_conv_algo_search=HEURISTIC cuda_graphs=0"
    session = Session(result)
    options = session._model.loaded.plain.get_provider_options()[session.provider]
    assert (options["fuse_conv_bias"], options["cudnn_conv_algo_search"], session._model.graphs) == (
        "1",
        "HEURISTIC",
        None,
    )
    assert "enable_gemm_auto_tune" not in str(result)


def test_a_session_times_the_kernels_of_small_products_if_that_won_and_the_caller_has_not_forbidden_it(monkeypatch):
    favour(monkeypatch, "enable_gemm_auto_tune=1")
    model = parse("g (float[N, 256] x) => (float[N, 256] y) { a = MatMul(x, w) y = MatMul(a, w) }", w=(256, 256))
    result, forbidding = tune_model(model, metric=lambda *_: 0), onnxruntime.SessionOptions()
    assert result.summary()["tuning"]["settings"] == ["ep.cuda.enable_gemm_auto_tune=1"]
    forbidding.add_session_config_entry("ep.cuda.enable_gemm_auto_tune", "0")
    # The process remembers each size's winner, so each case has a size of its own.
    for rows, options, is_tuned in (
        (41, None, True),
        (42, onnxruntime.SessionOptions(), True),
        (43, forbidding, False),
    ):
        session = Session(result, session_options=options)
        clear_events()
        session.warm_up({"x": np.zeros((rows, 256), np.float32)})
        noted = " ".join(events())
        assert ("small_n_gemv" in noted) == is_tuned and "replay" in noted


def test_attention_kernels_are_tried_on_the_form_that_won(monkeypatch):
    favour(monkeypatch, "without attention at any size", "cuDNN attention first")
    result = tune_model(layer(is_masked=True), metric=lambda *_: 0)
    kept = [row["choice"] for row in result.summary()["tuning"]["choices"] if row["outcome"] == "kept"]
    assert kept == ["without attention at any size", "cuDNN attention first", "all that were kept"]
    assert " ".join(str(result).split()).count("a server with buckets") == 1


def test_the_command_tries_each_choice_and_writes_nothing_that_is_wrong_on_the_device(tmp_path, monkeypatch):
    favour(monkeypatch, "without attention")
    onnx.save(layer(is_masked=True), path := tmp_path / "model.onnx")
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["tune", str(path), "--provider=cuda", "--json"]) == 1
    outcomes = {row["choice"]: row["outcome"] for row in json.loads(printed.getvalue())["tuning"]["choices"]}
    assert outcomes.pop("without attention") == "refused" and set(outcomes.values()) == {"within the noise"}
    assert {"memory-efficient attention first", "another op for Attention", "no CUDA graphs", "fp32"} <= set(outcomes)
    assert list(tmp_path.iterdir()) == [path]
