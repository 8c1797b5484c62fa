"""One decode step of a language model: amp-convert's three forms, beside ort-opt and onnxruntime-genai's builder.

    python benchmarks/decode.py [--model models/real/smollm2_past.onnx --repo REPO] [--past 2048]

Always prints the launches of a step in the dry run and the estimate of estimate.py, which are no measurements. Where
the CUDA provider has a GPU, it also measures greedy tokens a second. A peer that is not installed says so in its row.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from estimate import estimates

from amp_convert import AmpConvertError, Session, convert_model
from amp_convert.runtime.providers import import_runtime, open_session
from amp_convert.targets import PROVIDERS

HERE = Path(__file__).resolve().parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMED = 128

Step = Callable[[np.ndarray], np.ndarray]  # The logits of new tokens. Several tokens are a prompt, and start a text.


def amp_convert(cache: Any) -> Callable[[argparse.Namespace, Path], Path]:
    def convert(args: argparse.Namespace, folder: Path) -> Path:
        convert_model(args.model, cache=cache, check=not args.no_check).save(folder / "model.onnx")
        return folder / "model.onnx"

    return convert


def _run(*command: object) -> None:
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError("".join(done.stderr.splitlines()[-1:]))


def ort_opt(args: argparse.Namespace, folder: Path) -> Path:
    _run(HERE / "peers.py", "ort-opt", args.model, folder / "model.onnx", "--model-type", "gpt2")
    return folder / "model.onnx"


def genai(args: argparse.Namespace, folder: Path) -> Path:
    options = ["-o", folder, "-c", folder / "cache", "-p", "fp16", "-e", "cuda", "--extra_options", "hf_token=false"]
    _run("-m", "onnxruntime_genai.models.builder", "-m", args.repo, *options)
    return folder / "model.onnx"


ROWS: dict[str, Callable[[argparse.Namespace, Path], Path]] = {
    "fp32": lambda args, _: args.model,
    "ort-opt": ort_opt,
    "genai": genai,
    "amp-convert": amp_convert("keep"),
    "--cache low": amp_convert("low"),
    "--cache shared": amp_convert("shared"),
}


def inputs_of(path: Path) -> list[onnx.ValueInfoProto]:
    graph = onnx.load(path, load_external_data=False).graph
    return [deepcopy(value) for value in graph.input]  # A copy does not keep the weights alive.


def step(path: Path, new: int, past: int, head_size: int) -> dict[str, np.ndarray]:
    """Every row has the input names of Hugging Face's exports. The builder leaves the head size open."""
    feed = {"input_ids": np.ones((1, new), np.int64), "attention_mask": np.ones((1, past + new), np.int64)}
    feed["position_ids"] = np.arange(past, past + new)[None]
    inputs = inputs_of(path)
    for value in inputs:
        if value.name not in feed:
            tensor = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feed[value.name] = np.zeros((1, tensor.shape.dim[1].dim_value, past, head_size), dtype)
    return {value.name: feed[value.name] for value in inputs}


def head_size_of(model: Path) -> int:
    shapes = (value.type.tensor_type.shape.dim for value in inputs_of(model))
    return next(dims[3].dim_value for dims in shapes if len(dims) == 4)


def by_hand(path: Path, longest: int, head_size: int, *, shares: bool) -> Step:
    """A step of plain ONNX Runtime, with the cache bound on the GPU: in one buffer, if the model can share it."""
    runtime, session = import_runtime(), open_session(path, PROVIDERS["cuda"])
    first = step(path, 1, longest if shares else 0, head_size)
    empty = {name: runtime.OrtValue.ortvalue_from_numpy(each, "cuda") for name, each in first.items() if each.ndim == 4}
    caches, length = {}, 0

    def run(tokens: np.ndarray) -> np.ndarray:
        nonlocal caches, length
        if tokens.shape[1] > 1:
            caches, length = dict(empty), 0
        positions, length = np.arange(length, length + tokens.shape[1])[None], length + tokens.shape[1]
        given = {"input_ids": tokens, "attention_mask": np.ones((1, length), np.int64), "position_ids": positions}
        binding = session.io_binding()
        binding.bind_output("logits", "cpu")
        for name in given.keys() & first.keys():
            binding.bind_cpu_input(name, given[name])
        for name, value in caches.items():
            binding.bind_ortvalue_input(name, value)
            present = re.sub("^past(_key_values)?", "present", name)
            binding.bind_ortvalue_output(present, value) if shares else binding.bind_output(present, "cuda")
        session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        caches.update({} if shares else zip(list(caches), presents, strict=True))
        return logits.numpy()

    return run


def through_decode(path: Path, longest: int) -> Step:
    decoding = Session(path, "cuda", cuda_graphs="auto").decode(longest)

    def run(tokens: np.ndarray) -> np.ndarray:
        if tokens.shape[1] > 1:
            decoding.reset()
        return decoding.step({"input_ids": tokens})["logits"]

    return run


def tokens_a_second(run: Step, past: int) -> str:
    tokens = np.ones((1, past), np.int64)
    for count in (8, TIMED):  # The first round warms up.
        start = time.perf_counter()
        for _ in range(count):
            tokens = run(tokens)[:, -1:].argmax(-1)
    return f"{TIMED / (time.perf_counter() - start):.0f}"


def card() -> str | None:
    try:
        return Session(HERE.parent / "models" / "tiny.onnx", "cuda")._device.name
    except AmpConvertError:
        return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, default=HERE.parent / "models" / "real" / "smollm2_past.onnx")
    parser.add_argument("--repo", default=SMOLLM2, help="the same model, for the builder")
    parser.add_argument("--past", type=int, default=2048, help="cached tokens (default: 2048)")
    parser.add_argument("--only", action="append", choices=ROWS)
    parser.add_argument("--no-check", action="store_true", help="convert without the check")
    args, gpu = parser.parse_args(), card()
    head_size, longest = head_size_of(args.model), args.past + 2 * TIMED
    print(f"Tokens a second: {f'on {gpu}' if gpu else 'not measured, for want of a GPU'}\n")
    print("| | Launches | Estimated ms | With a CUDA graph | Tokens a second | Through `decode` |\n" + "|---" * 6 + "|")
    for name in args.only or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                path = ROWS[name](args, Path(folder))
                np.savez(feed := Path(folder, "feed.npz"), **step(path, 1, args.past, head_size))
                (found,) = estimates(path, [feed])
            except RuntimeError as error:
                print(f"| {name} | {error} |")
                continue
            shares, speeds = name in ("genai", "--cache shared"), ["", ""]
            if gpu:
                speeds[0] = tokens_a_second(by_hand(path, longest, head_size, shares=shares), args.past)
                if name not in ("fp32", "ort-opt", "genai"):
                    speeds[1] = tokens_a_second(through_decode(path, longest), args.past)
            graph = f"{found['with_graph_ms']:.1f}" if shares else ""
            print(
                "|",
                " | ".join([name, str(found["launches"]), f"{found['estimate_ms']:.1f}", graph, *speeds]),
                "|",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
