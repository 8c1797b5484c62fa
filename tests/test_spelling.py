"""A message names an argument to a Python caller, and a flag on the command line."""

import ast
import inspect
import json
import re

import numpy as np
import onnx
import pytest

from amp_convert import InputError, Session, ToleranceError, convert_folder, convert_model, tune_model, verify_model
from amp_convert.cli.main import commands, main
from amp_convert.spelling import as_arguments, as_flags, entry_point, flag, warn
from helpers import ROOT, parse

FLAGS = {name for command in commands.commands.values() for each in command.params for name in each.opts}
FUNCTIONS = (convert_model, convert_folder, verify_model, tune_model)
ARGUMENTS = {name for each in FUNCTIONS for name in inspect.signature(each).parameters}
# These are shown only by the command, or in a report, which keeps its flags as a plan does.
ONLY_FLAGS = ("cli/", "spelling.py", "pipeline/flags.py")
# What stands in for a value that is formatted into a message, by the words before it.
VALUES = {"--dtype ": "bf16", "--target ": "cuda", "--provider ": "cuda"}


def messages():
    """Every text in the source, but for docstrings."""
    for path in sorted((ROOT / "converter").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        parts = {each for node in nodes if isinstance(node, ast.JoinedStr) for each in node.values}
        skipped = parts | {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            is_text = isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str)
            if is_text and node not in skipped:
                yield path.relative_to(ROOT / "converter").as_posix(), filled(node)


def filled(node):
    text = ""
    for part in getattr(node, "values", [node]):
        value = next((value for words, value in VALUES.items() if text.endswith(words)), "11")
        text += part.value if isinstance(part, ast.Constant) else value
    return text


def test_no_message_leaks_a_flag_to_python():
    found = [text for name, text in messages() if not name.startswith(ONLY_FLAGS) and re.search("--[a-z]", text)]
    assert len(found) > 60
    for text in found:
        spelled = as_arguments(text)
        assert not FLAGS.intersection(re.findall(r"--[\w-]+", spelled)), spelled
        assert set(re.findall(r"(?<![\w(])([a-z_]\w*)=", spelled)) <= ARGUMENTS, spelled
        assert not re.search(r"\w= (11|bf16|cuda)\b", spelled), spelled


def test_no_message_leaks_an_argument_to_the_command():
    with_flags = ({name[2:].replace("-", "_") for name in FLAGS} & ARGUMENTS) | {"shapes", "ranges", "check", "fuse"}
    as_written_in_python = "|".join(name if "_" in name else f"{name}=" for name in with_flags)
    sentences = [text for name, text in messages() if name != "spelling.py" and " " in text]
    assert [text for text in sentences if re.search(rf"(?<!\S)({as_written_in_python})", as_flags(text))] == []


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("that needs --opset 11.", "that needs opset=11."),
        ("give --tolerance 1e-06, if that will do", "give tolerance=1e-06, if that will do"),
        ("leave out --no-check, or give --data", "leave out check=False, or give data="),
        ("so --cache changed nothing; --cache low can", "so cache= changed nothing; cache='low' can"),
        ("--shape: no input is called '--shape'", "shapes: no input is called '--shape'"),
        ("leave out --low-io a:0,b --io-dtype low: then", "leave out low_io=['a:0', 'b'], io_dtype='low': then"),
        ("--low MatMul, and leave out --lists-only", "lists.move(lower_precision=['MatMul']), and leave out lists_only=True"),
        (flag("--exclude", "it's, a", "--data"), "exclude=[\"it's, a\", '--data']"),
        ("the plan's verdict on dir/--data and --data.npz", "the plan's verdict on dir/--data and --data.npz"),
        ("run `pip install --upgrade onnx`", "run `pip install --upgrade onnx`"),
    ],
)  # fmt: skip
def test_a_flag_becomes_its_argument(written, read):
    assert as_arguments(written) == read == as_arguments(read)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[2,8] x) => (float[2,8] y) { [first] y = MatMul(x, w) }", w=(8, 8)), "m.onnx")
    return "m.onnx"


def test_an_error_names_what_its_caller_gave(model, capsys):
    with pytest.raises(InputError, match=r"^opset=11 is out of range"):
        convert_model(model, opset=11)
    assert main([model, "--opset", "11"]) == 2 and ": --opset 11 is out of range" in capsys.readouterr().err
    with pytest.raises(ToleranceError, match=r"give data= or ranges=.*give tolerance=.*with force=True"):
        convert_model(model, tolerance=0, force=True).check.require()


def test_a_result_names_arguments_and_its_files_keep_the_flags(model, tmp_path, capsys):
    result = convert_model(model, check=False)
    for text in (result.check.why, result.summary()["check"]["missing"][0], str(result)):
        assert "leave out check=False" in text and "--" not in text
    assert result.explain()[0]["change"] == "exclude=['first']"
    result.save_plan("plan.json")
    result.save_report("report.json")
    for name in ("plan.json", "report.json"):
        assert "leave out --no-check" in json.loads((tmp_path / name).read_text())["check"]["why"]
    assert main([model, "--plan", "plan.json"]) == 0 and "leave out --no-check" in capsys.readouterr().out


def test_a_verdict_of_verify_names_arguments(model):
    assert verify_model(model, model, data={"x": np.zeros((2, 8), "f")}).why.endswith("give other data=")


def test_a_warning_is_spelled_for_the_outermost_caller():
    message = "use provider tensorrt, or convert with --target cuda"
    with entry_point(), pytest.warns(RuntimeWarning, match="use provider tensorrt, or convert with target='cuda'"):
        warn(message)
    with entry_point(caller="command"), entry_point(), pytest.warns(RuntimeWarning, match="--provider.*--target cuda"):
        warn(message)


@pytest.mark.parametrize("name", ["--data", "--shape", "my --opset 11"])
def test_a_file_keeps_its_name(model, name):
    calls = (
        lambda: convert_model(name),
        lambda: convert_model(model, data=name),
        lambda: convert_model(model, plan=name),
        lambda: convert_model(model, lists=name),
        lambda: verify_model(model, name),
        lambda: tune_model(model, provider="cpu", data=name),
        lambda: Session(name, "cpu"),
        lambda: Session(model, "cpu", custom_ops=name),
    )
    for call in calls:
        with pytest.raises(InputError, match=name):
            call()


def test_a_file_keeps_its_name_on_the_command_line(model, capsys):
    assert main(["custom_ops"]) == 2 and "amp-convert: custom_ops: no such file" in capsys.readouterr().err


def test_a_node_keeps_its_name_beside_the_remedy_of_that_name():
    text = "g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)  y = Softsign(h) }"
    model = parse(text, w=np.full((8, 8), 3e4, "f"))
    model.graph.node[1].name = "--data"
    result = convert_model(model)
    [row] = result.explain("--data")
    assert row["names"] == ["--data"] and "Softsign --data cannot carry" in row["rescaling"]
    assert "give data= or ranges=" in str(result)
