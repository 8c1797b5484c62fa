"""Build each model with TensorRT-RTX: in fp32, from ModelOpt's AutoCast, and from `--target tensorrt`.

    python benchmarks/engines.py [MODEL ...] [--offline]

Prints the builder's memory figures, which need no GPU, and exits with 1 if ours are over ModelOpt's anywhere. Where one
of ONNX Runtime's TensorRT providers starts, it times the engines too.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from latency import OURS, REAL, Failure, Files, attempt, convert, each_file, prepare
from workloads import DEFAULT, WORKLOADS, Feed

from amp_convert import Session, convert_model
from amp_convert.runtime.engine import Build, Profile, build_engine, is_installed
from amp_convert.runtime.providers import choose
from amp_convert.runtime.worker import Worker
from amp_convert.serve.timing import median_ms, session_call
from amp_convert.targets import TARGETS

RIVAL = "modelopt"
SIZED = ("bert", "gpt2", "t5", "vit", "resnet50", "minilm", "smollm2")
MODELS = (*SIZED, "dinov2", "smollm2_past")
BATCH, TOKENS, RUNS = 8, 512, 50
BUILD_SECONDS = 1800


def feed_for(name: str, data: Path) -> Feed:
    """A batch of 8, and 512 tokens. The other models keep the sizes of its sample."""
    return WORKLOADS[name].feed((BATCH, TOKENS)) if name in SIZED else dict(np.load(data))


def ours(model: Path, data: Path, folder: Path) -> Path:
    """On the sample that the rival is calibrated on."""
    convert_model(model, target="tensorrt", data=data).save(path := folder / f"{OURS}.onnx")
    return path


def build(feed: Feed, path: Path) -> Build | Failure:
    with Worker() as worker:
        result = worker.call(build_engine, str(path), Profile.of(feed), seconds=BUILD_SECONDS)
    return Failure("does not build", result.refusal) if result.refusal else result


def milliseconds(files: Files, provider: str, feed: Feed) -> dict[str, Any]:
    def ready(path: Path) -> Any:
        (call := session_call(Session(path, provider, cuda_graphs="auto"), feed))()
        return call

    calls = each_file(files, ready)
    good = {key: call for key, call in calls.items() if not isinstance(call, Failure)}
    return calls | dict(zip(good, median_ms(list(good.values()), RUNS), strict=True))


def excess(builds: dict[str, Any]) -> list[str]:
    """What ours needs more of than the rival's, to the tenth of a MiB that the table shows."""
    mine, theirs = builds[OURS], builds[RIVAL]
    if isinstance(mine, Failure) or isinstance(theirs, Failure):
        return [] if isinstance(theirs, Failure) else ["no engine"]
    return [name for name, a, b in zip(("activations", "weights"), mib(mine), mib(theirs), strict=True) if a > b]


def mib(result: Build) -> list[float]:
    return [round((count or 0) / 2**20, 1) for count in (result.activation_bytes, result.weight_bytes)]


def cell(result: Any) -> str:
    if isinstance(result, Failure):
        return result.label
    return " / ".join(map(str, mib(result))) if isinstance(result, Build) else f"{result:.2f}"


def table(title: str, rows: dict[str, dict[str, Any]]) -> str:
    lines = [
        ("Model", "fp32", RIVAL, OURS),
        ("---",) * 4,
        *((name, *map(cell, row.values())) for name, row in rows.items()),
    ]
    failures = [
        (name, key, each) for name, row in rows.items() for key, each in row.items() if isinstance(each, Failure)
    ]
    notes = [f"- {name}, {key}: {each.reason}" for name, key, each in failures]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--offline", action="store_true", help="use the weight-stripped graphs")
    args = parser.parse_args()
    names = args.models or (DEFAULT if args.offline else MODELS)
    if not is_installed():
        parser.error("install amp-convert with its extra [tensorrt]")
    if missing := [
        each for each in names if not (each in DEFAULT if args.offline else (REAL / f"{each}.onnx").exists())
    ]:
        parser.error(f"there is no {missing[0]}: run python models/fetch.py, without --offline")
    providers = (each.name for each in TARGETS["tensorrt"].providers)
    provider = next((name for name in providers if not isinstance(attempt(partial(choose, name)), Failure)), None)
    memory, times = {}, {}
    for name in names:
        with tempfile.TemporaryDirectory() as temporary:
            model, data = prepare(name, folder := Path(temporary), args.offline)
            files: Files = {"fp32": model, RIVAL: convert(RIVAL, name, model, data, folder)}
            files[OURS] = attempt(partial(ours, model, data, folder))
            memory[name] = each_file(files, partial(build, feed := feed_for(name, data)))
            if provider:
                times[name] = milliseconds(files, provider, feed)
    print(table("MiB of activations / of weights, from TensorRT-RTX's builder:", memory))
    print(table(f"Median ms on the {provider} provider:", times) if provider else "Time is not measured: no GPU.")
    over = [f"{name} ({', '.join(excess(row))})" for name, row in memory.items() if excess(row)]
    if over:
        print(f"More than {RIVAL}: {', '.join(over)}", file=sys.stderr)
    is_void = all(isinstance(row[RIVAL], Failure) for row in memory.values())
    if is_void:
        print(f"Nothing was compared: {RIVAL} gave no engine", file=sys.stderr)
    return int(bool(over) or is_void)


if __name__ == "__main__":
    sys.exit(main())
