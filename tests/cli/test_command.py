import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from amp_convert.cli.main import commands, main
from helpers import ROOT, parse

TINY = ROOT / "models" / "tiny.onnx"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds m.onnx and m.npz. Returns the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(TINY, "m.onnx")
    shutil.copy(TINY.with_suffix(".npz"), "m.npz")
    return lambda line, *more: (main([*line.split(), *more]), *capsys.readouterr())


def read(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize("theirs", [TINY, TINY.with_suffix(".npz")], ids=["a model", "no model"])
def test_the_default_name_replaces_only_an_earlier_result(run, theirs):
    shutil.copy(theirs, "m_fp16.onnx")
    code, _, err = run("m.onnx --no-check")
    assert code == 2 and "amp-convert did not write it; give -o" in err and read("m_fp16.onnx") == read(theirs)
    assert run("m.onnx --no-check --weights-only -o m_fp16.onnx")[0] == 0
    named = read("m_fp16.onnx")
    assert run("m.onnx --no-check")[0] == 0 and read("m_fp16.onnx") != named


def test_the_plain_command(run):
    code, out, err = run("m.onnx")
    before, after = (
        sum(each.ByteSize() for each in onnx.load(path).graph.initializer) for path in ("m.onnx", "m_fp16.onnx")
    )
    assert (code, err) == (0, "") and after < 0.52 * before
    assert "17 of 17 in fp16" in out and out.splitlines()[-1].endswith("generated samples, emulated on the CPU")
    marks = {each.key: each.value for each in onnx.load("m_fp16.onnx").metadata_props}
    assert float(marks["amp_convert.error"]) < 5e-3 and marks["amp_convert.target"] == "cuda"
    assert run("verify m.onnx m_fp16.onnx --data m.npz")[0] == 0
    assert run("verify m.onnx m_fp16.onnx --tolerance 1e-6")[0] == 1
    assert run("m_fp16.onnx -o again.onnx")[0] == 0 and read("again.onnx") == read("m_fp16.onnx")


def test_two_processes_write_the_same_bytes(run):
    for seed in "12":
        command = [sys.executable, "-m", "amp_convert", "m.onnx", "-o", f"{seed}.onnx", "--save-plan", f"{seed}.json"]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, check=True, capture_output=True)
    assert (read("1.onnx"), read("1.json")) == (read("2.onnx"), read("2.json"))


def test_a_miss_exits_with_1_and_writes_no_model_unless_forced(run):
    text = "g (float[2,8] x) => (float[2,8] logits) { h = MatMul(x, w)  r = Relu(h)  logits = MatMul(r, w) }"
    onnx.save(parse(text, w=(8, 8)), "m.onnx")
    code, out, err = run("m.onnx -o out.onnx --tolerance 0 --json --report r.json")
    assert code == 1 and "output 'logits'" in err and "first bad tensor" in err
    assert json.loads(out)["check"]["status"] == "failed" and sorted(os.listdir()) == ["m.npz", "m.onnx", "r.json"]
    assert run("m.onnx -o out.onnx --tolerance 0 --force")[0] == 0 and os.path.exists("out.onnx")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.onnx", "missing.onnx"),
        ("m.npz", "m.npz"),
        ("m.onnx -o m.onnx", "m.onnx"),
        ("m.onnx --dtype int8", "fp16"),
        ("m.onnx --fp32 Softmx", "Softmax"),
        ("m.onnx --exclude nothing*", "No node matches"),
        ("m.onnx --shape batch", "AXIS=SIZE"),
        ("m.onnx --report r.txt", ".html"),
        ("m.onnx --save-plan m.onnx", "m.onnx"),
        ("m.onnx --data m.npz -o m.npz", "m.npz"),
        ("m.onnx -o r.json --report r.json", "two outputs"),
        ("m.onnx --plan m.npz", "not a whole plan"),
        ("m.onnx --nocheck", "--no-check"),
        ("m.onnx --data m.onnx", ".npz"),
        ("explain m.onnx nothing", "No node matches"),
        ("m.onnx -o no/such.onnx", "no"),
    ],
)
def test_bad_input_is_one_line_and_exit_2_and_nothing_is_written(run, line, message):
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err
    assert sorted(os.listdir()) == ["m.npz", "m.onnx"] and read("m.onnx") == read(TINY)


def test_flags_may_be_repeated_or_joined_by_commas(run):
    run("m.onnx -o a.onnx --no-check --exclude /head/*,/layer.0/* --fp32 gelu,tanh --dtype HALF")
    run("m.onnx -o b.onnx --no-check --exclude /head/* --exclude /layer.0/* --fp32 Gelu --fp32 Tanh")
    assert read("a.onnx") == read("b.onnx")


def test_a_folder_converts_with_its_other_files(run):
    os.makedirs("mein modèle/onnx")
    for name in ("encoder", "onnx/decoder"):
        shutil.copy(TINY, f"mein modèle/{name}.onnx")
    shutil.copy("m.npz", "mein modèle/config.json")
    code, out, _ = run("--json --no-check", "mein modèle")
    assert code == 0 and [each["output"] for each in json.loads(out)] == [
        "mein modèle_fp16/encoder.onnx",
        "mein modèle_fp16/onnx/decoder.onnx",
    ]
    assert read("mein modèle_fp16/config.json") == read("m.npz")


def test_external_data_goes_in_and_out(run):
    onnx.save(onnx.load(TINY), "e.onnx", save_as_external_data=True, all_tensors_to_one_file=True, location="weights")
    assert run("e.onnx -o out.onnx")[0] == 0 and os.path.getsize("out.onnx.data") > 0
    assert run("verify m.onnx out.onnx")[0] == 0


def test_explain_gives_the_reason_the_range_and_the_flag(run):
    code, out, _ = run("explain m.onnx /head/Gemm /layer.0/attention/Softmax --fp32 Softmax")
    assert code == 0 and out.count("Range") == 2
    assert "you put it in the fp32 list" in out and "--low Softmax" in out and "--exclude /head/Gemm" in out


def test_every_node_has_a_reason(run):
    rows = json.loads(run("explain m.onnx --json --no-check")[1])
    assert {name for row in rows if row["reason"] for name in row["names"]} >= {
        node.name for node in onnx.load(TINY).graph.node
    }


def test_names_stay_text_in_the_terminal(run):
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }")
    model.graph.node[0].name = "[bold]\x1b[2J\nx"
    onnx.save(model, "odd.onnx")
    assert run("explain odd.onnx")[1].startswith("[bold]\\x1b[2J\\nx (MatMul)")


@pytest.mark.parametrize(
    "flags", ["", "--data m.npz --tolerance 4e-4", "--dtype bf16 --fp32 Softmax --exclude /head/* --io-dtype low"]
)
def test_a_plan_repeats_a_conversion_with_no_data_and_no_runtime(run, monkeypatch, flags):
    assert run(f"m.onnx -o first.onnx --save-plan plan.json {flags}")[0] == 0
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert run("m.onnx -o second.onnx --plan plan.json")[0] == 0
    assert read("first.onnx") == read("second.onnx")


def retrain(factor):
    model = onnx.load(TINY)
    weight = next(each for each in model.graph.initializer if each.name == "head.weight")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * np.float32(factor), weight.name))
    onnx.save(model, "m.onnx")


def test_retrained_weights_are_checked_again_or_marked_unchecked(run):
    run("m.onnx --save-plan plan.json --data m.npz")
    retrain(1.5)
    assert "generated samples" in run("m.onnx --plan plan.json")[1]
    assert "UNCHECKED" in run("m.onnx --plan plan.json --no-check")[1]
    retrain(1e7)
    assert "'head.weight' is now too large" in run("m.onnx --plan plan.json")[2]


def test_a_plan_that_does_not_fit_names_the_first_difference(run):
    run("m.onnx --save-plan plan.json --no-check")
    assert "its own options" in run("m.onnx --plan plan.json --dtype bf16")[2]
    model = onnx.load(TINY)
    node = next(node for node in model.graph.node if node.op_type == "Softmax")
    node.op_type = "LogSoftmax"
    onnx.save(model, "m.onnx")
    code, _, err = run("m.onnx --plan plan.json")
    assert code == 2 and f"{node.output[0]!r} is LogSoftmax(" in err


def test_a_newer_plan_format_is_refused(run):
    with open("plan.json", "w") as file:
        json.dump({"format": 99}, file)
    assert "upgrade amp-convert" in run("m.onnx --plan plan.json")[2]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal(run):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "amp_convert", "m.onnx"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert b"Checking" in shown and process.communicate()[0].startswith(b"Wrote")


@pytest.mark.parametrize("mistake", ["--data missing.npz", "--fp32 Softmx", "--shape batch", "--nocheck", "--opset"])
def test_a_run_that_stops_leaves_no_earlier_report(run, mistake):
    onnx.save(parse("g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }"), "m.onnx")
    command = "m.onnx --no-check --report r.html --report=r.json"
    assert run(command)[0] == run(f"{command} --help")[0] == 0 and os.path.exists("r.html")
    assert run(f"{command} {mistake}")[0] == 2
    assert sorted(os.listdir()) == ["m.npz", "m.onnx", "m_fp16.onnx"]


def test_a_file_that_is_no_report_outlives_a_run_that_stops(run):
    run("m.onnx --no-check --save-plan plan.json")
    before = read("plan.json")
    assert run("m.onnx --plan plan.json --report plan.json")[0] == 2 and read("plan.json") == before


SQUARE = "g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }"


@pytest.mark.parametrize("mistake", ["--data", "--force=1"])
def test_a_mistake_before_the_flag_leaves_no_earlier_report(run, mistake):
    onnx.save(parse(SQUARE), "m.onnx")
    assert run("m.onnx --no-check --report r.html")[0] == 0
    assert run(f"m.onnx {mistake} --report r.html")[0] == 2 and not os.path.exists("r.html")


def test_only_our_own_report_is_removed(run):
    onnx.save(parse(SQUARE), "m.onnx")
    with open("summary.json", "w") as file:
        file.write(run("m.onnx --no-check --json --report r.html --report r.json")[1])
    with open("own.json", "w") as file:
        json.dump({"version": 1, "heavy_ops": 2}, file, indent=1)
    for source, copy in (("r.html", "keep.bak"), ("r.html", "page.json"), ("r.json", "data.html")):
        shutil.copy(source, copy)
    before = sorted(os.listdir())
    for name in ("keep.bak", "page.json", "data.html", "own.json", "summary.json"):
        assert run(f"missing.onnx --report {name}")[0] == 2
    for words in ("m.onnx --plan r.json", "m.onnx --lists=./r.json", "r.json", "m.onnx --plan r.json --oops"):
        assert run(f"{words} --report r.json")[0] == 2
    assert sorted(os.listdir()) == before


def test_a_miss_in_a_folder_names_its_model(run):
    os.mkdir("in")
    onnx.save(parse(SQUARE), path := os.path.join("in", "square.onnx"))
    code, out, err = run("in -o out --tolerance 1e-9 --json")
    assert code == 1 and err.startswith(f"amp-convert: {path}: output 'y'")
    assert [(each["model"], each["output"]) for each in json.loads(out)] == [(path, None)]


@pytest.mark.parametrize("command", ["convert", "explain", "tune"])
def test_help_shows_each_flag_once_under_what_it_is_for(run, command):
    sections = dict(re.findall(r"^(\S.*):\n((?: .*\n)+)", run(f"{command} --help")[1], re.MULTILINE))
    shown = {title: re.findall(r"^  (?:-\w, )?(--[\w-]+)", rows, re.MULTILINE) for title, rows in sections.items()}
    assert shown.pop("Other") == ["--help"] and "--exclude" in shown["Keep parts of the model in fp32"]
    flags = [each.opts[-1] for each in commands.commands[command].params if each.opts[-1].startswith("--")]
    assert sorted(name for names in shown.values() for name in names) == sorted(flags)
