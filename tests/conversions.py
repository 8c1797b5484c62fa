"""Conversions that several tests look at. Each is made once in a run of pytest, by the first worker that needs it."""

import hashlib
import io
import json
import os
import tomllib
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from amp_convert.cli.main import main

FOLDER = "AMP_CONVERT_TEST_CONVERSIONS"  # The environment variable that names their folder. conftest.py sets it.


class Converted(NamedTuple):
    """Tests must not change its files."""

    code: int
    out: str
    err: str
    output: Path
    plan: Path

    @property
    def summary(self):
        return json.loads(self.out)


def expected_of(case):
    """Its line in the expect.toml beside it."""
    table = case.with_name("expect.toml")
    return tomllib.loads(table.read_text()).get(case.stem, {}) if table.exists() else {}


def flags_of(case):
    return expected_of(case).get("flags", "").replace("DATA", f"{case.stem}.npz").split()


def converted(path, *flags):
    """What the command makes of a model or a folder. It runs in the folder that holds it."""
    flags = [*map(str, flags)]
    folder = Path(os.environ[FOLDER], hashlib.sha256(repr((str(path), flags)).encode()).hexdigest())
    output, plan, printed = (
        folder / (path.stem if path.is_dir() else "model.onnx"),
        folder / "plan.json",
        folder / "log",
    )
    with FileLock(folder.with_suffix(".lock")):
        if not printed.exists():
            folder.mkdir(exist_ok=True)
            saving = [] if path.is_dir() else ["--save-plan", str(plan)]
            with chdir(path.parent), redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
                code = main([path.name, "-o", str(output), "--json", *saving, *flags])
            printed.write_text(json.dumps([code, out.getvalue(), err.getvalue()]))
    return Converted(*json.loads(printed.read_text()), output, plan)
