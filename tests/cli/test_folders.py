"""An encoder and its decoders in one folder."""

import json

import numpy as np
import onnx
import pytest
from transforms.test_shared_cache import low_names

from amp_convert import convert_model
from amp_convert.cli.main import main
from decoders import write_export
from helpers import casts, parse

CACHES = {"old_k", "old_v", "seen_k", "seen_v", "k", "v", "ck", "cv"}


@pytest.fixture
def run(tmp_path, capsys):
    def convert(*flags):
        if code := main([str(write_export(tmp_path / "export")), "-o", str(tmp_path / "out"), "--json", *flags]):
            return code, capsys.readouterr().err
        summaries = {each["output"].rpartition("/")[2][:-5]: each for each in json.loads(capsys.readouterr().out)}
        return summaries, {name: onnx.load(tmp_path / "out" / f"{name}.onnx") for name in summaries}

    return convert


def test_each_decoder_is_checked_on_what_comes_before_it(run, tmp_path):
    summaries, models = run("--cache", "low")
    for name, summary in summaries.items():
        assert summary["check"]["status"] == "passed" and summary["heavy_ops"]["low"] == summary["heavy_ops"]["total"]
        names = {each.name for each in (*models[name].graph.input, *models[name].graph.output)}
        assert low_names(models[name]) == names & CACHES and "--cache" not in str(summary["notices"])
    assert "first.onnx fed this model" in str(summaries["later"]["notices"])
    assert len(casts(models["merged"])) == 4  # The states, the logits, and the mask in each branch.
    assert convert_model(tmp_path / "export" / "first.onnx", cache="low", force=True).check.status == "failed"


def test_data_reaches_the_decoders_through_the_encoder(run, tmp_path):
    np.savez(tmp_path / "data.npz", words=np.arange(11)[None], mask=np.ones((1, 11), int))
    summaries, _ = run("--data", str(tmp_path / "data.npz"))
    assert summaries["encoder"]["check"]["measured_on"].startswith("1 given")
    for name in ("first", "later", "merged"):
        assert summaries[name]["check"]["status"] == "passed" and "from your samples" in str(summaries[name]["notices"])
        assert "11" in summaries[name]["check"]["holds_for"][0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("states", {"encoder": {"states"}, "first": {"encoder_states"}, "later": set(), "merged": {"encoder_states"}}),
        ("seen_k", {"encoder": set(), "first": {"ck"}, "later": {"seen_k"}, "merged": {"seen_k", "ck"}}),
    ],
)
def test_both_ends_get_one_type(run, name, expected):
    _, models = run("--low-io", name, "--no-check")
    assert {name: low_names(model) for name, model in models.items()} == expected


def test_a_name_that_no_model_has_is_refused(run, tmp_path):
    code, error = run("--low-io", "other")
    assert code == 2 and "matches 'other'" in error and not (tmp_path / "out").exists()


def test_data_that_no_model_takes_is_refused(run, tmp_path):
    np.savez(tmp_path / "data.npz", words=np.arange(11)[None])
    code, error = run("--data", str(tmp_path / "data.npz"))
    assert code == 2 and "encoder.onnx" in error and "'mask' is missing" in error


def test_a_model_that_the_data_does_not_reach_is_named(tmp_path, capsys):
    export = write_export(tmp_path / "export")
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), export / "other.onnx")
    np.savez(tmp_path / "data.npz", x=np.ones(2))
    assert main([str(export), "--data", str(tmp_path / "data.npz"), "--exclude", "y"]) == 0
    assert "encoder.onnx does not take the data" in capsys.readouterr().err
