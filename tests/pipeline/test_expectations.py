"""The cases that have a line in an expect.toml, judged as tests/cases/README.md defines."""

import json
import shutil
import tomllib
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from conversions import converted, flags_of

from amp_convert.cli.main import main
from helpers import (
    CASES,
    all_nodes,
    dry_run,
    emulated,
    interface,
    on_every_card,
    op_counts,
    plain,
    relative_error,
    standard_feed,
)

# The decoders have their own test, with their caches.
EXPECT = {
    path.with_name(f"{name}.onnxtxt"): each
    for path in sorted(CASES.glob("*/expect.toml"))
    if path.parent.name != "decoders"
    for name, each in tomllib.loads(path.read_text()).items()
}


def cases(*keys):
    chosen = [path for path, each in EXPECT.items() if not keys or not each.keys().isdisjoint(keys)]
    return pytest.mark.parametrize("case", chosen, ids=lambda path: f"{path.parent.name}/{path.stem}", indirect=True)


@pytest.fixture
def case(request):
    path, expect = request.param, EXPECT[request.param]
    model, made = onnx.parser.parse_model(path.read_text()), converted(path, *flags_of(path))
    feeds = [dict(np.load(each)) for each in sorted(path.parent.glob(f"{path.stem}.*npz"))] or [standard_feed(model)]
    return SimpleNamespace(path=path, expect=expect, flags=flags_of(path), model=model, feeds=feeds, **made._asdict())


def last_step(run, model, feed, expect):
    """The outputs after `steps` runs, with those of `feedback` fed back."""
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in model.graph.input}
    stacked = {name for name, array in feed.items() if "steps" in expect and array.ndim > ranks[name]}
    state = {}
    for step in range(expect.get("steps", 1)):
        outputs = run(feed | {name: feed[name][step % len(feed[name])] for name in stacked} | state)
        state = {name: outputs[output] for output, name in expect.get("feedback", {}).items()}
    return outputs


def assert_right(case, result):
    axis, runs = case.expect.get("channels"), (plain(case.model), emulated(result))
    for feed in case.feeds:
        expected, actual = (last_step(run, case.model, feed, case.expect) for run in runs)
        for name in expected:
            pair = actual[name], expected[name]
            slices = [pair] if axis is None else zip(*(np.moveaxis(each, axis, 0) for each in pair), strict=True)
            assert np.max([relative_error(*each) for each in slices]) < 1e-2, name


def negate_first_conv(path):
    model = onnx.load(path)
    name = next(node.input[1] for node in model.graph.node if node.op_type == "Conv")
    tensor = next(each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), name))
    onnx.save(model, path)


@cases()
def test_case(case, tmp_path, monkeypatch):
    expect, outcome = case.expect, case.expect["outcome"]
    if outcome == "refused":
        assert (case.code, case.err.count("\n"), case.output.exists()) == (2, 1, False)
        return
    summary = json.loads(case.out)
    if outcome == "not-written" or (outcome.endswith("-or-refused") and not case.output.exists()):
        assert (case.code, case.output.exists()) == (1, False) and summary["check"]["why"]
        return
    assert case.code == 0, case.err
    assert summary["check"]["status"] == "passed" or outcome == "right-or-refused"
    result, heavy = onnx.load(case.output), summary["heavy_ops"]
    assert {"--io-dtype", "--cache"} & {*case.flags} or interface(result) == interface(case.model)
    assert heavy["low"] >= (heavy["total"] if expect.get("low") == "all" else expect.get("low", 0))
    assert summary["arithmetic_share"] >= expect.get("share", 0)
    assert summary["casts"] <= expect.get("casts", summary["casts"])
    ops = {*op_counts(result), *(f"{node.domain}.{node.op_type}" for node in all_nodes(result.graph))}
    assert ops.isdisjoint(expect.get("lacks", ()))
    dequantised = {node.output[0] for node in result.graph.node if node.op_type == "DequantizeLinear"}
    assert not any(node.op_type == "Cast" and node.input[0] in dequantised for node in result.graph.node)
    if outcome.startswith("right"):
        assert_right(case, result)
    if expect.get("cpu"):
        assert plain(result)(case.feeds[0]).keys() == {each.name for each in case.model.graph.output}
    if expect.get("rocm"):
        attention = [node for node in result.graph.node if "Attention" in node.op_type]
        assert all(node.op_type == "Attention" and "scale" not in str(node.attribute) for node in attention)
    if expect.get("spoil"):
        monkeypatch.chdir(case.path.parent)
        copy = shutil.copy(case.output, tmp_path)
        verify = ["verify", case.path.name, copy, *case.flags]
        assert main(verify) == 0
        negate_first_conv(copy)
        assert main(verify) == 1


@pytest.mark.dry_run
@cases("sm", "launches")
def test_case_runs_on_its_cards_within_its_launches(case, tmp_path):
    found = on_every_card([case.output], {"feed": case.feeds[0]}, tmp_path, case.expect.get("sm", [90]))
    launches = max(each["run"]["launches"] for each in found)
    assert launches <= case.expect.get("launches", launches)
    if case.path.parent.name == "vision" and "sm" in case.expect:
        assert dry_run(case.output, "--option", "prefer_nhwc=1")[0]["memcpy"] == 0
