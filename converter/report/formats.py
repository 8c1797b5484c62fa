"""Which kind of report a file name asks for."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError

_BEGINNING = re.compile(rb'<!doctype html>.*<title>amp-convert report</title>|{\s*"version":.*"heavy_ops":', re.DOTALL)


def as_json(data: Any) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def renderer(path: Path) -> Callable[[dict[str, Any]], str]:
    if path.suffix.lower() == ".json":
        return as_json
    if path.suffix.lower() in (".html", ".htm"):
        from .page import render

        return render
    raise InputError(f"cannot tell what kind of report {path} is; end its name in .html or .json")


def is_report(path: Path) -> bool:
    """Whether a plain file begins as our reports do. Any other may be an input."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1000)
    return bool(_BEGINNING.match(head))
