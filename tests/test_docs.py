"""The manual's examples run: each `python` block, and each `amp-convert` line of an `sh` block.

A block that cannot run here has a comment `<!-- Not run: why -->` on the line before it.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys

import onnx
import pytest

import amp_convert
from amp_convert import convert_model
from amp_convert.cli.main import commands, main
from decoders import decoder, write_export
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- Not run.*\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def examples(page):
    for skipped, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python" and not skipped:
            yield text
        elif language == "sh" and not skipped:
            commands = (shlex.split(each, comments=True) for each in re.split(r"\n|&&", text.replace("\\\n", " ")))
            yield from (words[1:] for words in commands if words[:1] == ["amp-convert"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if list(examples(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name, copy in (("tiny.onnx", "model.onnx"), ("tiny.onnx", "models/tiny.onnx"), ("tiny.npz", "samples.npz")):
        shutil.copy(ROOT / "models" / name, copy)
    convert_model("model.onnx").save("model_fp16.onnx")
    onnx.save(decoder(), "decoder.onnx")
    write_export(tmp_path / "export")
    scope = {}
    for example in examples(page):
        if isinstance(example, list):
            assert main(example) == 0, example
        else:
            if "import torch" in example:
                pytest.importorskip("torch")
            exec(example, scope)


def test_the_worked_fusion_is_one_file_and_one_line(tmp_path):
    page = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")
    fusion, test = (text for _, language, text in BLOCK.findall(page) if language == "python")
    package = shutil.copytree(ROOT / "converter", tmp_path / "amp_convert")
    (package / "transforms" / "fuse" / "leaky.py").write_text(fusion)
    target = package / "targets" / "cuda.py"
    target.write_text(target.read_text().replace("fusions=(", 'fusions=("leaky maximum",'))
    calls = [f"{name}()" for name in re.findall(r"^def (test_\w+)", test, re.MULTILINE)]
    paths = os.pathsep.join(map(str, (tmp_path, ROOT / "tests")))
    command = [sys.executable, "-c", "\n".join([test, *calls])]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert (len(calls), done.returncode, done.stderr) == (2, 0, "")


def anchors(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("tools/*/README.md"))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_manual_names_all_that_is_public():
    words = set(re.findall(r"\w+", " ".join(page.read_text(encoding="utf-8") for page in PAGES)))
    assert {*amp_convert.__all__, *commands.commands} - words <= {"__version__"}
