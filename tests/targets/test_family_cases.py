"""The models of tests/cases/vision, quantised and slower, judged as the README there defines."""

import json
import tomllib

import numpy as np
import onnx
import pytest

from amp_convert.cli.main import main
from helpers import CASES, dry_run, interface, on_every_card, op_counts, standard_feed, worst_error

EXPECT = {
    CASES / folder / f"{name}.onnxtxt": each
    for folder in ("vision", "quantised", "slower")
    for name, each in tomllib.loads((CASES / folder / "expect.toml").read_text()).items()
}


def cases(*keys):
    chosen = [path for path, each in EXPECT.items() if not keys or not each.keys().isdisjoint(keys)]
    return pytest.mark.parametrize("case", chosen, ids=lambda path: path.stem, indirect=True)


@pytest.fixture
def case(request, tmp_path, capsys):
    """What is expected, the original's path, the result's, the flags, the summary and the inputs."""
    path, output, expect = request.param, tmp_path / "out.onnx", EXPECT[request.param]
    data = path.with_suffix(".npz")
    flags = [str(data) if each == "DATA" else each for each in expect.get("flags", "").split()]
    assert main([str(path), "-o", str(output), "--json", *flags]) == 0
    feed = dict(np.load(data)) if data.exists() else standard_feed(onnx.parser.parse_model(path.read_text()))
    return expect, path, output, flags, json.loads(capsys.readouterr().out), feed


@cases()
def test_case_is_right(case):
    expect, path, output, flags, summary, feed = case
    model, result, heavy = onnx.parser.parse_model(path.read_text()), onnx.load(output), summary["heavy_ops"]
    assert summary["check"]["status"] == "passed" and interface(result) == interface(model)
    assert heavy["low"] >= (heavy["total"] if expect.get("low") == "all" else expect.get("low", 1))
    assert summary["casts"] <= expect.get("casts", summary["casts"])
    assert op_counts(result).keys().isdisjoint(expect.get("lacks", ()))
    dequantised = {node.output[0] for node in result.graph.node if node.op_type == "DequantizeLinear"}
    assert not any(node.op_type == "Cast" and node.input[0] in dequantised for node in result.graph.node)
    if expect["outcome"] == "right":
        assert worst_error(model, result, feed) < 1e-2
    if expect.get("spoil"):
        name = next(node.input[1] for node in result.graph.node if node.op_type == "Conv")
        tensor = next(each for each in result.graph.initializer if each.name == name)
        tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), name))
        onnx.save(result, output)
        assert main(["verify", str(path), str(output), *flags]) == 1


@pytest.mark.dry_run
@cases("sm", "launches")
def test_case_runs_on_its_cards_within_its_launches(case, tmp_path):
    expect, _, output, _, _, feed = case
    (found,) = on_every_card([output], {"feed": feed}, tmp_path, expect.get("sm", [90]))
    assert found["run"]["launches"] <= expect.get("launches", found["run"]["launches"])
    if "sm" in expect:
        assert dry_run(output, "--option", "prefer_nhwc=1")[0]["memcpy"] == 0
