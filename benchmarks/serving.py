"""Requests a second from many threads, for texts of random lengths: a Session with buckets beside plain ONNX Runtime.

    python benchmarks/serving.py models/real/minilm.onnx --provider cuda
    tools/cuda_dry_run/cuda-dry-run --sm 75 --exec python benchmarks/serving.py models/real/minilm.onnx --count-only

Under the dry run nothing is computed, so `--count-only` times nothing, and prints what the requests made the GPU do.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tracing import printed_to, taken_bytes

from amp_convert import Session, convert_model
from amp_convert.analysis.roles import roles_of
from amp_convert.files.load import load
from amp_convert.runtime import traits
from amp_convert.runtime.providers import named, open_session
from amp_convert.samples.generate import synthetic_request
from amp_convert.transforms.normalise import normalised_copy

Feed = dict[str, np.ndarray]
ROUNDS = 3


def serve(run: Callable[[Feed], Any], feeds: Sequence[Feed], threads: int) -> float:
    """Requests a second."""
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        for _ in pool.map(run, feeds):
            pass
        return len(feeds) / (time.perf_counter() - start)


def rates(original: Path, converted: Path, feeds: Sequence[Feed], arguments: argparse.Namespace) -> dict[str, Any]:
    session = Session(converted, arguments.provider, buckets={arguments.axis: arguments.buckets})
    session.warm_up()
    provider = named(session.provider)
    runs = {
        "fp32, plain": partial(open_session(original, provider).run, None),
        "converted, plain": partial(open_session(converted, provider).run, None),
        "converted, Session": session.run,
    }
    # The first round is the warm-up.
    rounds = [[serve(run, feeds, arguments.threads) for run in runs.values()] for _ in range(1 + ROUNDS)]
    medians = np.median(rounds[1:], axis=0).round(1).tolist()
    return {"card": session._device.name, "requests a second": dict(zip(runs, medians, strict=True))}


def counts(converted: Path, feeds: Sequence[Feed], arguments: argparse.Namespace) -> dict[str, Any]:
    events, printed = converted.with_name("events"), converted.with_name("printed")
    os.environ |= {"DRY_RUN_EVENTS": str(events), "ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO": "1"}
    with printed_to(printed):
        session = Session(converted, "cuda", buckets={arguments.axis: arguments.buckets})
        loaded = taken_bytes()
        session.warm_up()
        warmed, warm_up = taken_bytes(), events.read_text().splitlines()
        serve(session.run, feeds, arguments.threads)
    kinds = Counter(line.split()[0] for line in events.read_text().splitlines()[len(warm_up) :])
    return {
        "card": session._device.name,
        "graphs": sum(line.startswith("capture") for line in warm_up),
        "replays": kinds["replay"],
        "other launches": sum(kinds[each] for each in ("capture", "cublas", "cudnn", "kernel")),
        "attention": Counter(re.findall(r"SdpaKernel=(MATH|[A-Z_]+ATTENTION)", printed.read_text())),
        "MiB": {
            name: round(count / 2**20, 1)
            for name, count in (
                ("weights", traits.weight_bytes(load(converted))),
                ("weights of each graph's own", session._model.loaded.private_bytes),
                ("loaded", loaded),
                ("warmed up", warmed),
            )
        },
    }


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an fp32 text encoder")
    parser.add_argument("--converted", type=Path, help="its conversion, such as a tuned one (default: convert it)")
    parser.add_argument("--provider")
    parser.add_argument("--axis", default="sequence_length")
    parser.add_argument("--buckets", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--count-only", action="store_true")
    arguments = parser.parse_args(words)

    roles = roles_of(normalised_copy(load(arguments.model)))
    lengths = np.random.default_rng(0).integers(1, max(arguments.buckets) + 1, arguments.requests).tolist()
    feeds = [synthetic_request(roles, {arguments.axis: length}, seed=length) for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder) / "converted.onnx"
        convert_model(arguments.converted or arguments.model, check=False).save(converted)
        measure = counts if arguments.count_only else partial(rates, arguments.model)
        print(json.dumps(measure(converted, feeds, arguments)))


if __name__ == "__main__":
    main(sys.argv[1:])
