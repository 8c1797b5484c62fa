import re
import runpy
import shlex

from click.testing import CliRunner

from amp_convert.cli.main import lists as command
from amp_lists import OpLists
from helpers import ROOT

PAGE = (ROOT / "docs" / "lists.md").read_text(encoding="utf-8")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_page_is_current():
    assert runpy.run_path(str(ROOT / "tools" / "make_lists_page.py"))["page"]() == PAGE, "run tools/make_lists_page.py"


def test_the_examples_run_and_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in examples("sh")[0].splitlines():
        assert CliRunner().invoke(command, shlex.split(line)[2:]).exit_code == 0
    scope = {}
    for code in examples("python"):
        exec(code, scope)
    (tmp_path / "example.toml").write_text(examples("toml")[0])
    assert OpLists.load("example.toml") == scope["lists"]
