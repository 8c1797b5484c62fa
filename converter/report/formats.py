"""Which kind of report a file name asks for."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError


def as_json(data: Any) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def renderer(path: Path) -> Callable[[dict[str, Any]], str]:
    if path.suffix.lower() == ".json":
        return as_json
    if path.suffix.lower() in (".html", ".htm"):
        from .page import render

        return render
    raise InputError(f"cannot tell what kind of report {path} is; end its name in .html or .json")
