"""The hook around every stage, as AMP_CONVERT_DEBUG turns it on."""

import re

import onnx_ir as ir
import pytest

from amp_convert import InputError, convert_model, passes
from amp_convert.cli.main import main
from amp_convert.pipeline import STAGES, stages
from helpers import CASES, ROOT, parse

TINY = ROOT / "models" / "tiny.onnx"


def layer():
    return parse("g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)  [act] y = Relu(h) }", w=(8, 8))


def timed(text):
    return re.findall(r"^ +\d+\.\d{3} s  (.+)$", text, re.MULTILINE)


def test_it_is_silent_unless_asked(monkeypatch, capsys):
    monkeypatch.delenv("AMP_CONVERT_DEBUG", raising=False)
    convert_model(layer())
    assert capsys.readouterr() == ("", "")


def test_the_command_the_api_and_the_passes_time_each_stage(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("AMP_CONVERT_DEBUG", "time")
    every = [stage.__name__ for group in STAGES.values() for stage in group]
    assert main([str(TINY), "-o", str(tmp_path / "out.onnx"), "--no-check"]) == 0
    printed = capsys.readouterr()
    assert timed(printed.err) == every and not timed(printed.out)
    convert_model(TINY, check=False)
    assert timed(capsys.readouterr().err) == every
    ir.passes.Sequential(passes.PreparePass(), passes.PrecisionPass(), passes.FinishPass())(ir.load(TINY))
    assert timed(capsys.readouterr().err)[-5:] == ["study", "decide", "cast", "finalize", "seal"]


def test_the_graph_is_printed_after_each_stage(monkeypatch, capsys):
    monkeypatch.setenv("AMP_CONVERT_DEBUG", "print")
    convert_model(layer(), check=False)
    graphs = dict(each.split("\n", 1) for each in capsys.readouterr().err.split("# After ")[1:])
    assert "MatMul" in graphs["decide"] and "Cast" not in graphs["decide"] and "Cast" in graphs["cast"]


def test_a_variant_runs_only_the_stages_that_its_options_affect(monkeypatch, capsys):
    model = parse("g (float[2,8] x) => (float[2,8] y) { [exp] y = Exp(x) }")
    listed, excluded = (convert_model(model, check=False, exclude=names) for names in ((), "exp"))
    monkeypatch.setenv("AMP_CONVERT_DEBUG", "time")
    listed.explain()
    ran = timed(capsys.readouterr().err)
    assert "variant: decide" in ran and not {"variant: simplify", "variant: cast"} & set(ran)
    excluded.explain()
    assert "variant: simplify" in timed(capsys.readouterr().err)


@pytest.mark.parametrize("path", sorted(CASES.glob("*/*.onnxtxt")), ids=lambda path: path.stem)
def test_every_stage_leaves_a_valid_graph(path, monkeypatch):
    monkeypatch.setenv("AMP_CONVERT_DEBUG", "verify")
    try:
        assert convert_model(path, check=False).plan.decisions
    except InputError as error:
        assert "export" in str(error)  # A case of bad input.


def reads_a_removed_node(graph):
    graph.remove(graph[0])


def repeats_a_name(graph):
    graph[0].outputs[0].name = "x"


def lacks_an_input(graph):
    graph[0].resize_inputs(1)


def mixes_types(graph):
    graph.inputs[0].type = ir.TensorType(ir.DataType.FLOAT16)


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (reads_a_removed_node, "Relu act reads 'h', which nothing before it makes"),
        (repeats_a_name, "'x' is defined twice"),
        (lacks_an_input, "lacks its input B"),
        (mixes_types, "inconsistent type"),
    ],
)
def test_the_stage_that_broke_the_graph_is_named(damage, fault, monkeypatch):
    monkeypatch.setenv("AMP_CONVERT_DEBUG", "verify")
    monkeypatch.setattr(stages.simplifications, "simplify", lambda model, **_: damage(model.graph))
    with pytest.raises(RuntimeError, match=f"the stage 'simplify' broke the graph: .*{fault}"):
        convert_model(layer(), check=False)


def test_an_unknown_word_is_refused(monkeypatch):
    monkeypatch.setenv("AMP_CONVERT_DEBUG", "print,verfy")
    with pytest.raises(InputError, match="AMP_CONVERT_DEBUG has 'verfy'"):
        convert_model(layer())
