"""A report as a file: JSON, or one HTML page with the data and the style and script that lay it out."""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from ..errors import InputError

_PAGE_SUFFIXES = (".html", ".htm")
_PAGE_BEGINNING = re.compile(
    rb'<!doctype html>\s<html lang="en">\s<head>\s(<meta [^<>]*>\s)+<title>amp-convert report</title>\s<style>'
)
# Every release's report has these. A saved summary lacks the last four.
_FIELDS = {"version", "dtype", "target", "heavy_ops", "check", "limits", "ranges", "fp32_regions", "nodes"}


def as_json(data: Any) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def renderer(path: Path) -> Callable[[dict[str, Any]], str]:
    if path.suffix.lower() == ".json":
        return as_json
    if path.suffix.lower() in _PAGE_SUFFIXES:
        return render
    raise InputError(f"cannot tell what kind of report {path} is; end its name in .html or .json")


def is_report(path: Path) -> bool:
    """Whether a plain file is a report of ours, of the kind that its name asks for."""
    if path.suffix.lower() not in (".json", *_PAGE_SUFFIXES) or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1000)
        if path.suffix.lower() in _PAGE_SUFFIXES:
            return bool(_PAGE_BEGINNING.match(head))
        try:
            return head.startswith(b'{\n "version": ') and json.loads(head + file.read()).keys() >= _FIELDS
        except (ValueError, RecursionError):
            return False


def render(data: dict[str, Any]) -> str:
    from amp_lists.signatures import known_ops  # It imports onnx, which --help must not wait for.

    style, script = _asset("page.css"), _asset("page.js")
    # The browser then runs this one script and fetches nothing, whatever the model's names hold.
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    # Without "<", no name can end the element that holds the data.
    payload = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    ops = " ".join(sorted(known_ops()))  # A search for one of these is for that op alone.
    return Template(_asset("page.html")).substitute(policy=policy, style=style, script=script, data=payload, ops=ops)


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
