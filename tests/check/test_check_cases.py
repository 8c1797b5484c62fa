"""The models of tests/cases/check, judged as the README there defines."""

import json
import tomllib

import numpy as np
import onnx
import pytest

from amp_convert.cli.main import main
from helpers import CASES, all_nodes, relative_error, run_emulated, run_plain, standard_feed

FOLDER = CASES / "check"
EXPECT = tomllib.loads((FOLDER / "expect.toml").read_text())


def assert_right(model, result, feed, axis):
    actual = run_emulated(result, feed)
    for name, expected in run_plain(model, feed).items():
        pairs = [(actual[name], expected)]
        for found, wanted in (
            pairs if axis is None else zip(*(np.moveaxis(each, axis, 0) for each in pairs[0]), strict=True)
        ):
            assert relative_error(found, wanted) < 1e-2


def negate_first_conv(path):
    model = onnx.load(path)
    name = next(node.input[1] for node in model.graph.node if node.op_type == "Conv")
    tensor = next(each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), name))
    onnx.save(model, path)


@pytest.mark.parametrize("name", EXPECT)
def test_case(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(FOLDER)
    expect, source, output = EXPECT[name], f"{name}.onnxtxt", tmp_path / "out.onnx"
    flags = expect.get("flags", "").replace("DATA", f"{name}.npz").split()
    code, printed = main([source, "-o", str(output), "--json", *flags]), capsys.readouterr()
    if expect["outcome"] == "refused":
        assert (code, printed.err.count("\n"), output.exists()) == (2, 1, False)
        return
    summary = json.loads(printed.out)
    status = summary["check"]["status"]
    assert (code, output.exists()) == ((1, False) if status == "failed" else (0, True))
    if status != "passed":
        assert expect["outcome"].endswith("told") and summary["check"]["why"]
        return
    assert expect["outcome"] != "told"
    assert summary["heavy_ops"]["low"] >= expect.get("low", 0) and summary["arithmetic_share"] >= expect.get("share", 0)
    model, result = onnx.parser.parse_model((FOLDER / source).read_text()), onnx.load(output)
    assert {f"{node.domain}.{node.op_type}" for node in all_nodes(result.graph)}.isdisjoint(expect.get("lacks", ()))
    if expect["outcome"] != "passed":
        for feed in [dict(np.load(each)) for each in FOLDER.glob(f"{name}.*npz")] or [standard_feed(model)]:
            assert_right(model, result, feed, expect.get("channels"))
    if expect.get("spoil"):
        assert main(["verify", source, str(output), *flags]) == 0
        negate_first_conv(output)
        assert main(["verify", source, str(output), *flags]) == 1 and "FAILED" in capsys.readouterr().out
