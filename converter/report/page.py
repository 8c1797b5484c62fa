"""The report as one HTML file: the data, and the style and script that lay it out in the browser."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any

from amp_lists.signatures import known_ops


def render(data: dict[str, Any]) -> str:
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
