"""The models of tests/cases/cards, judged as its README defines."""

import json
import tomllib

import numpy as np
import onnx
import pytest

from amp_convert.cli.main import main
from helpers import CASES, interface, on_every_card, op_counts, standard_feed, worst_error

FOLDER = CASES / "cards"
EXPECT = tomllib.loads((FOLDER / "expect.toml").read_text())


@pytest.fixture
def case(request, tmp_path, capsys):
    """What is expected, the original, the result's path, its summary and the inputs."""
    path, output, expect = FOLDER / f"{request.param}.onnxtxt", tmp_path / "out.onnx", EXPECT[request.param]
    assert main([str(path), "-o", str(output), "--json", *expect.get("flags", "").split()]) == 0
    model, data = onnx.parser.parse_model(path.read_text()), path.with_suffix(".npz")
    feed = dict(np.load(data)) if data.exists() else standard_feed(model)
    return expect, model, output, json.loads(capsys.readouterr().out), feed


@pytest.mark.parametrize("case", EXPECT, indirect=True)
def test_case_is_right(case):
    expect, model, output, summary, feed = case
    result = onnx.load(output)
    assert summary["check"]["status"] == "passed" and summary["heavy_ops"]["low"] >= expect["low"]
    assert worst_error(model, result, feed) < 1e-2 and interface(result) == interface(model)
    assert op_counts(result).keys().isdisjoint(expect.get("lacks", ()))
    if expect.get("rocm"):
        attention = [node for node in result.graph.node if "Attention" in node.op_type]
        assert all(node.op_type == "Attention" and "scale" not in str(node.attribute) for node in attention)


@pytest.mark.dry_run
@pytest.mark.parametrize("case", [name for name, each in EXPECT.items() if "sm" in each], indirect=True)
def test_case_runs_on_its_cards(case, tmp_path):
    expect, _, output, _, feed = case
    assert len(on_every_card([output], {"feed": feed}, tmp_path, expect["sm"])) == len(expect["sm"])
