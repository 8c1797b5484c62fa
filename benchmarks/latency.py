"""Compare the speed of each converter's fp16 model, in one run and with the same provider options.

    python benchmarks/latency.py [MODEL ...] [--offline] [--dry-run | --estimate]

Prints Markdown tables. A converter that is not installed, or whose model does not work, is shown as such.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import stripped
from estimate import DRY_RUN, estimates
from peers import MISSING, PEERS
from workloads import DEFAULT, PLAIN_CNNS, WITH_DATA, WORKLOADS, Feed, Shape

from amp_convert.errors import AmpConvertError, one_line
from amp_convert.runtime.providers import choose, import_runtime, open_session
from amp_convert.serve.session import Session
from amp_convert.serve.timing import Call, median_ms, plain_call, session_call
from amp_convert.targets import PROVIDERS

HERE = Path(__file__).resolve().parent
REAL = HERE.parent / "models" / "real"
OURS, RIVAL, SESSION, TORCH = "amp-convert", "ort-opt", "amp-convert + Session", "autocast"
CONVERSION_SECONDS = 900

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    label: str
    reason: str


@dataclass
class Row:
    model: str
    title: str
    cells: dict[str, Any] = field(default_factory=dict)  # A number or a Failure for each column.


Files = dict[str, Path | Failure]


def attempt(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except ModuleNotFoundError as error:
        return Failure("not installed", one_line(error))
    except Exception as error:  # Any failure of a peer is a result.
        return Failure("does not run", one_line(error)[:300])


def prepare(name: str, folder: Path, offline: bool) -> tuple[Path, Path]:
    """The fp32 model, and its sample inputs."""
    if not offline:
        return REAL / f"{name}.onnx", REAL / f"{name}.npz"
    model, data = folder / "fp32.onnx", folder / "sample.npz"
    stripped.refill(stripped.GRAPHS / f"{name}.onnx.xz", model)
    np.savez(data, **WORKLOADS[name].feed((2, 32)))
    return model, data


def convert(peer: str, name: str, model: Path, data: Path, folder: Path, *flags: str) -> Path | Failure:
    """In a process of its own, so that a crash or a hang costs one cell."""
    print(f"{name}: converting with {peer}", file=sys.stderr)
    target = folder / f"{peer}.onnx"
    command = [sys.executable, HERE / "peers.py", peer, model, target, "--data", data, *flags]
    if hints := name in WORKLOADS and WORKLOADS[name].hints:
        command += [f"--{flag}={hint}" for flag, hint in zip(("model-type", "heads", "hidden"), hints, strict=True)]
    elif family := name in WORKLOADS and WORKLOADS[name].family:
        command += [f"--model-type={family}"]
    command += ["--check-on-data"] * (name in WITH_DATA)
    quiet = os.environ | {"TQDM_DISABLE": "1"}  # A progress bar would be the last line, in place of the error.
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=CONVERSION_SECONDS, env=quiet)
    except subprocess.TimeoutExpired:
        return Failure("does not convert", f"no answer in {CONVERSION_SECONDS} s")
    if done.returncode == 0:
        return target
    reason = "".join(done.stderr.splitlines()[-1:]) or f"exit code {done.returncode}"
    return Failure("not installed" if done.returncode == MISSING else "does not convert", reason)


def each_file(files: Files, work: Callable[[Path], Any]) -> dict[str, Any]:
    return {key: file if isinstance(file, Failure) else attempt(partial(work, file)) for key, file in files.items()}


def launches(data: Path, model: Path) -> int:
    command = [sys.executable, DRY_RUN, "--json", model, "--inputs", data]
    done = subprocess.run(command, capture_output=True, text=True)
    result = json.loads(done.stdout) if done.stdout else {"error": done.stderr}
    run = result.get("run", result)
    if "launches" not in run:
        raise RuntimeError(run["error"])
    return run["launches"]


def errors(files: Files, provider: str, feed: Feed) -> dict[str, Any]:
    """Each model's relative L2 error against the fp32 model on the same provider, padding left out."""
    kept = feed["attention_mask"] == 1 if "attention_mask" in feed else ...
    outputs = each_file(
        files, lambda path: open_session(path, PROVIDERS[provider]).run(None, feed)[0][kept].astype(np.float64)
    )
    if isinstance(expected := outputs["fp32"], Failure):
        return dict.fromkeys(files, expected)
    return {
        key: each if isinstance(each, Failure) else np.linalg.norm(each - expected) / np.linalg.norm(expected)
        for key, each in outputs.items()
    }


def latencies(name: str, files: Files, shape: Shape, args: argparse.Namespace) -> dict[str, Any]:
    feed = WORKLOADS[name].feed(shape)

    def tried(call: Call) -> Call:
        call()
        return call

    calls = each_file(files, lambda path: tried(plain_call(path, PROVIDERS[args.provider], feed)))
    if OURS in files:
        calls |= each_file(
            {SESSION: files[OURS]},
            lambda path: tried(session_call(Session(path, args.provider, cuda_graphs="auto"), feed)),
        )
    if TORCH in args.peers and not WORKLOADS[name].torch_class:
        calls[TORCH] = Failure("not compared", "the benchmark has no PyTorch model for it")
    elif TORCH in args.peers:
        calls[TORCH] = attempt(lambda: tried(WORKLOADS[name].autocast_call(feed, args.provider != "cpu")))
    working = {key: call for key, call in calls.items() if not isinstance(call, Failure)}
    return calls | dict(zip(working, median_ms(list(working.values()), args.runs), strict=True))


def estimate_each(model: Path, feeds: list[Path], options: list[str], key: str) -> list[float | Failure]:
    """One load serves all feeds. If that fails, each is tried alone, so that a bad size costs one cell."""
    together = attempt(lambda: [each[key] for each in estimates(model, feeds, options)])
    if not isinstance(together, Failure):
        return together
    return [together] if len(feeds) == 1 else [estimate_each(model, [feed], options, key)[0] for feed in feeds]


def estimated(name: str, files: Files, shapes: list[Shape], folder: Path) -> list[dict[str, Any]]:
    """The cells of `latencies` for each shape, but for PyTorch's."""
    feeds = [folder / f"feed{index}.npz" for index in range(len(shapes))]
    for feed, shape in zip(feeds, shapes, strict=True):
        np.savez(feed, **WORKLOADS[name].feed(shape))
    columns = each_file(files, lambda path: estimate_each(path, feeds, [], "estimate_ms"))
    if OURS in files:
        # Session replays a CUDA graph, and runs a plain convolutional network channels-last.
        options = ["prefer_nhwc=1"] * (name in PLAIN_CNNS)
        columns |= each_file({SESSION: files[OURS]}, lambda path: estimate_each(path, feeds, options, "with_graph_ms"))
    return [
        {key: cells if isinstance(cells, Failure) else cells[index] for key, cells in columns.items()}
        for index in range(len(shapes))
    ]


def markdown(caption: str, head: list[str], lines: list[list[str]]) -> str:
    return f"{caption}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *lines))


def table(caption: str, rows: list[Row], style: str) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, Failure):
            return value.label
        return format(value, style) if np.isfinite(value) else "not finite"

    columns = list(rows[0].cells)
    lines = [[row.title, *(cell(row.cells[column]) for column in columns)] for row in rows]
    return markdown(caption, ["Model", *columns], lines)


def against_rival(rows: list[Row], measure: str) -> Iterable[str]:
    rows = [row for row in rows if WORKLOADS[row.model].hints]
    for column in (each for each in (OURS, SESSION) if rows and {each, RIVAL} <= rows[0].cells.keys()):
        pairs = [(row.cells[RIVAL], row.cells[column]) for row in rows]
        if ratios := [pair[0] / pair[1] for pair in pairs if not any(isinstance(each, Failure) for each in pair)]:
            yield (
                f"{measure} of {RIVAL} over {column}, on {len(ratios)} of {len(rows)} transformer rows: "
                f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"
            )


def failures(rows: list[Row]) -> Iterable[str]:
    cells = ((row.model, column, each) for row in rows for column, each in row.cells.items())
    return dict.fromkeys(f"- {name}, {key}: {each.reason}" for name, key, each in cells if isinstance(each, Failure))


def batch_and_length(text: str) -> Shape:
    batch, length = map(int, text.split("x"))
    return batch, length


def parse_arguments() -> argparse.Namespace:
    columns = [*PEERS, TORCH]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=DEFAULT, metavar="MODEL", help=f"default: {' '.join(DEFAULT)}")
    parser.add_argument("--offline", action="store_true", help="use benchmarks/graphs, with random weights")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="count kernel launches instead; needs no GPU")
    instead.add_argument("--estimate", action="store_true", help="estimate an H100's times instead; needs no GPU")
    parser.add_argument("--provider", choices=PROVIDERS, default="cuda", help="default: cuda")
    parser.add_argument("--peers", nargs="+", choices=columns, default=columns, help="default: all")
    parser.add_argument("--shapes", nargs="+", type=batch_and_length, metavar="BATCHxLENGTH", help="other shapes")
    parser.add_argument("--runs", type=int, default=100, help="timed runs for each cell (default: 100)")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    for name in args.models:
        if name not in WORKLOADS:
            parser.error(f"unknown model {name}; choose from {', '.join(WORKLOADS)}")
        if args.offline and not (stripped.GRAPHS / f"{name}.onnx.xz").exists():
            parser.error(f"{name} has no stripped graph: make one with benchmarks/stripped.py")
        if not args.offline and not (REAL / f"{name}.onnx").exists():
            parser.error(f"{name} is not in models/real: run models/fetch.py, or pass --offline")
    if args.estimate and args.provider != "cuda":
        parser.error("--estimate knows only an H100, on the cuda provider")
    if not args.dry_run and not args.estimate:
        try:
            choose(args.provider)
        except AmpConvertError as error:
            parser.error(f"{error}. Without a GPU, pass --estimate or --dry-run")
    return args


def main() -> None:
    args = parse_arguments()
    rows, accuracy = [], []
    for name in args.models:
        with tempfile.TemporaryDirectory(prefix="latency-") as scratch:
            model, data = prepare(name, Path(scratch), args.offline)
            files: Files = {"fp32": model}
            files |= {peer: convert(peer, name, model, data, Path(scratch)) for peer in PEERS if peer in args.peers}
            if args.dry_run:
                rows.append(Row(name, name, each_file(files, partial(launches, data))))
                continue
            usual = WORKLOADS[name].shapes
            shapes = [each[: len(usual[0])] for each in args.shapes or usual]
            titles = [f"{name}, {' x '.join(map(str, shape))}" for shape in shapes]
            if args.estimate:
                print(f"{name}: estimating", file=sys.stderr)
                rows += map(partial(Row, name), titles, estimated(name, files, shapes, Path(scratch)))
                continue
            accuracy.append(Row(name, name, errors(files, args.provider, dict(np.load(data)))))
            for title, shape in zip(titles, shapes, strict=True):
                print(f"{title}: timing", file=sys.stderr)
                rows.append(Row(name, title, latencies(name, files, shape, args)))

    weights = "random weights" if args.offline else "real weights"
    if args.dry_run:
        print(table(f"Launches in one run under tools/cuda_dry_run, with {weights}. These are not times.", rows, "d"))
    elif args.estimate:
        caption = f"Estimated ms on an H100, by benchmarks/estimate.py, with {weights}. These are not measurements."
        print(table(caption, rows, ".2f"))
    else:
        where = f"{PROVIDERS[args.provider].full_name} {import_runtime().__version__}, with {weights}"
        print(table(f"Median ms of {args.runs} runs on {where}.", rows, ".2f"))
        print(table("Relative L2 error against fp32 on that provider.", accuracy, ".1e"))
    summary = against_rival(rows, "Launches" if args.dry_run else "Estimated time" if args.estimate else "Time")
    print(*summary, "", *failures(rows + accuracy), sep="\n")


if __name__ == "__main__":
    main()
