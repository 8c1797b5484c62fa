"""Error, dispatches and size of each converter's fp16 model on ONNX Runtime's WebGPU provider.

    tools/webgpu_device/webgpu-device --exec python benchmarks/webgpu.py [MODEL ...]

The kernels are the provider's own, on a software device. So the numbers are real, and times would mean nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from workloads import WORKLOADS, Feed

from amp_convert.files.load import load, source_of
from amp_convert.ops import HEAVY
from amp_convert.runtime.distance import relative_error

HERE = Path(__file__).resolve().parent
REAL = HERE.parent / "models" / "real"
sys.path += [str(HERE.parent / "tools"), str(HERE.parent / "tools" / "webgpu_device")]

from webgpu_run import OnWebGpu  # noqa: E402

CONVERTERS = {"occ": "onnxconverter-common", "ort-opt": "ONNX Runtime's optimizer", "amp-convert": "amp-convert"}
HEAVY_OPS = {name.rpartition(".")[2] for name in HEAVY}  # On the CPU, they save dispatches and lose time.
HINTS = {name: each.hints for name, each in WORKLOADS.items()} | {
    "distilbert": ("bert", 12, 768),
    "t5_small": ("t5", 6, 384),
}
HEADER = ("Model", "Converter", "Error", "Dispatches", "Nodes on the CPU", "MB", "Arithmetic in fp16")


def convert(peer: str, source: Path, target: Path) -> subprocess.CompletedProcess[str]:
    """The optimizer is told a known model's type. amp-convert is told the provider, and gets no samples."""
    command = [HERE / "peers.py", peer, source, target]
    if peer == "amp-convert":
        command = ["-m", "amp_convert", source, "-o", target, "--target=webgpu", "--json"]
    elif hints := HINTS.get(source.stem):
        family, heads, width = hints
        command += [f"--model-type={family}", f"--heads={heads}", f"--hidden={width}"]
    return subprocess.run([sys.executable, *command], capture_output=True, text=True)


def read_feed(path: Path) -> Feed:
    """Sentences are joined into one text, since the provider has another attention kernel from 32 tokens on."""
    feed = dict(np.load(path))
    if (mask := feed.get("attention_mask")) is None or any(each.shape != mask.shape for each in feed.values()):
        return feed
    return {name: each[mask == 1][None] for name, each in feed.items()}


def measure(model: Path, feed: Feed, expected: Feed) -> list[str]:
    """The error is the largest relative L2 error of any output."""
    try:
        opened = OnWebGpu(model)
        run = opened.run(feed)
    except Exception as error:  # A model that does not load or run is a result.
        return failed("does not run", str(error))
    worst = np.max([relative_error(each, run.outputs[name]) for name, each in expected.items()])
    heavy = ", ".join(f"{count} {op}" for op, count in opened.on_cpu.items() if op in HEAVY_OPS)
    on_cpu = f"{opened.on_cpu.total()}, with {heavy}" if heavy else str(opened.on_cpu.total())
    size = sum(each.stat().st_size for each in source_of(load(model)).files)
    return [f"{worst:.1e}", str(run.dispatches), on_cpu, f"{size / 1e6:.1f}"]


def failed(what: str, why: str) -> list[str]:
    print(f"{what}: {' '.join(why.split())[-300:]}", file=sys.stderr)
    return [what, "", "", ""]


def rows(source: Path, feed: Feed) -> Iterator[list[str]]:
    reference = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    feed = {each.name: feed[each.name] for each in reference.get_inputs()}
    expected = dict(zip((each.name for each in reference.get_outputs()), reference.run(None, feed), strict=True))
    yield [source.stem, "none (fp32)", *measure(source, feed, expected), ""]
    for peer, title in CONVERTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            done = convert(peer, source, converted := Path(folder) / "model.onnx")
            cells = failed("does not convert", done.stderr) if done.returncode else measure(converted, feed, expected)
            share = json.loads(done.stdout)["arithmetic_share"] if peer == "amp-convert" and cells[1] else None
            yield [source.stem, title, *cells, "" if share is None else f"{share:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models",
        nargs="*",
        default=["minilm", "distilbert", "t5_small", "dinov2", "resnet50"],
        help="names of models/fetch.py, or .onnx files with their inputs in an .npz file of the same name",
    )
    paths = [Path(each) if each.endswith(".onnx") else REAL / f"{each}.onnx" for each in parser.parse_args().models]
    if missing := [each for path in paths for each in (path, path.with_suffix(".npz")) if not each.is_file()]:
        parser.error(f"there is no {missing[0]}: for a model that is named, run python models/fetch.py NAME")
    print(f"| {' | '.join(HEADER)} |\n|{'---|' * len(HEADER)}")
    for path in paths:
        for row in rows(path, read_feed(path.with_suffix(".npz"))):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
