"""What the tools that run a GPU provider of ONNX Runtime with no GPU share. Standard library only."""

import fcntl
import hashlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

INSIDE = "INSIDE_TOOL_VENV"
ONNX = ["onnx", "ml_dtypes!=0.7.0"]  # That release takes a second to import, and the tests start hundreds of tools.

Result = dict[str, Any]


class DiedError(Exception):
    """A forked process crashed or hung."""


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def call(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


@contextmanager
def locked_cache(tool: str) -> Iterator[Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / tool
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield cache


def make_venv(cache: Path, packages: Sequence[str], headers: Sequence[str] = (), plugins: Sequence[str] = ()) -> Path:
    """`plugins` are the modules of providers that come apart from onnxruntime."""
    venv = cache / f"venv-{digest(sys.version, *packages, *headers)}"
    if not (venv / "ready").exists():
        print(f"{cache.name}: installing ONNX Runtime in {venv}", file=sys.stderr)
        call(sys.executable, "-m", "venv", "--clear", venv)
        install: list[str | Path] = [venv / "bin/python", "-m", "pip", "install", "--quiet"]
        call(*install, *packages)
        if headers:
            # Kept out of site-packages, so that a real library that comes with the headers is never loaded.
            call(*install, "--no-deps", "--target", venv / "headers", *headers)
        # For PYTHONPATH: it replaces onnxruntime and its plugins, and no other package.
        (venv / "overlay").mkdir()
        for module in ("onnxruntime", *plugins):
            (venv / "overlay" / module).symlink_to(next(venv.glob(f"lib/python*/site-packages/{module}")))
        (venv / "ready").touch()
    return venv


def make_stand_ins(venv: Path, sources: Mapping[str, str], names: Iterable[str], *flags: str) -> Path:
    """A folder with one library under each of `names`. `sources` has the text of stand_ins.c, .map and any others."""
    folder = venv / f"stand-ins-{digest(*sources.values(), *names)}"
    if not (folder / "ready").exists():
        folder.mkdir(exist_ok=True)
        for name, text in sources.items():
            (folder / name).write_text(text)
        flags += ("-shared", "-fPIC", "-O1", "-Xlinker", f"--version-script={folder}/stand_ins.map")
        call("gcc", *flags, folder / "stand_ins.c", "-o", folder / "stand_ins.so")
        for name in names:
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to("stand_ins.so")
        (folder / "ready").touch()
    return folder


def with_stubs(source: Path, provider: Path, prefixes: tuple[str, ...]) -> dict[str, str]:
    """The sources for `make_stand_ins`: `source`, and a function that returns 0 for each import that it leaves out.

    The imports are those of the library `provider` whose names start with one of `prefixes`.
    """
    command = ["nm", "--dynamic", "--undefined-only", "--format=just-symbols", str(provider)]
    text = source.read_text()
    defined = set(re.findall(r"\w+", text))
    versions: dict[str, str] = defaultdict(str)
    for symbol in subprocess.run(command, check=True, capture_output=True, text=True).stdout.split():
        name, _, version = symbol.partition("@")
        if name.startswith(prefixes):
            versions[version] += f"{name}; "
            if name not in defined:
                text += f"int {name}(void) {{ return 0; }}\n"
    script = "".join(f"{version} {{ global: {names}}};\n" for version, names in versions.items() if version)
    return {"stand_ins.c": text, "stand_ins.map": script}


def write_registry(path: Path, kernels: Iterable[Any]) -> None:
    """Write a JSON list with one kernel per line. A last version of null means 'and later'."""
    rows = []
    for kernel in kernels:
        first, last = kernel.version_range
        row = {
            "op": kernel.op_name,
            "domain": kernel.domain,
            "versions": [first, None if last == 2**31 - 1 else last],
            "types": {name: sorted(types) for name, types in sorted(kernel.type_constraints.items())},
        }
        rows.append((kernel.op_name, kernel.domain, first, last, json.dumps(row)))
    path.write_text("[\n" + ",\n".join(row[-1] for row in sorted(rows)) + "\n]\n")


def prepend(folder: Path, variable: str) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def is_inside() -> bool:
    """Whether this process is the tool, started again by `restart`."""
    return INSIDE in os.environ


def restart(venv: Path, libraries: Path, command: Sequence[str] | None) -> NoReturn:
    """Replace this process with one that sees `libraries`: `command`, or else this tool in its own venv."""
    environment = os.environ | prepend(libraries, "LD_LIBRARY_PATH") | {"ORT_DISABLE_TELEMETRY": "1"}
    if command:
        os.execvpe(command[0], list(command), environment | prepend(venv / "overlay", "PYTHONPATH"))
    python = str(venv / "bin/python")
    # -E: a PYTHONPATH must not bring in another onnxruntime. -B: no __pycache__ beside the sources.
    os.execve(python, [python, "-E", "-B", *sys.argv], environment | {INSIDE: "1"})


def main(tool: str, args: Namespace, enter: Callable[[Namespace], None], check: Callable[[Namespace], int]) -> int:
    """A tool's exit code. `enter` ends in `restart`, and `check` then does the work inside."""
    try:
        if not is_inside():
            enter(args)
        return check(args)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"{tool}: {error}", file=sys.stderr)
        return 2


def send_all(work: Callable[[], Iterable[Result]], sender: Connection, log: Path) -> None:
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for result in work():
        sender.send(result)


def forked(work: Callable[[], Iterable[Result]], log: Path, seconds: float) -> Iterator[Result]:
    """What `work` yields in a forked process, whose output replaces `log`. Each result may take `seconds`."""
    log.write_text("")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_all, args=(work, sender, log))
    process.start()
    sender.close()
    try:
        while receiver.poll(seconds):
            yield receiver.recv()
        raise DiedError(f"no answer within {seconds} s")
    except EOFError:
        process.join()
        if process.exitcode:
            last_words = "".join(log.read_text(errors="replace").splitlines()[-1:])
            raise DiedError(f"the process ended with code {process.exitcode}; its last output: {last_words}") from None
    finally:
        receiver.close()
        process.kill()
        process.join()
