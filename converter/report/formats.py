"""Which kind of report a file name asks for."""

import json
import re
from collections.abc import Callable
from pathlib import Path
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
        from .page import render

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
