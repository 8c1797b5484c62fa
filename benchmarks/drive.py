"""Sends one service's traffic through its rows, for traffic.py. Each row and card gets a forked process.

With --events it runs on the stand-ins, and counts. Without, it times. It prints a line of JSON for each result.
"""

import argparse
import hashlib
import json
import logging
import math
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

from decode import head_size_of
from estimate import Run, price
from services import PROMPT, SERVICES, Deployment, Request, Row, Serve, requests
from tracing import Call, Tracer, give_token_counts, stand_ins, taken_bytes

# isort: split
from harness import DiedError, forked  # tracing puts it on the path.

from amp_convert.errors import one_line
from amp_convert.serve.validation import log

ROW_SECONDS = 1800
MIB = 2**20

Result = dict[str, Any]


class Job(NamedTuple):
    row: Row
    deployment: Deployment
    first: Sequence[Request]
    traffic: Sequence[Request]
    has_stand_ins: bool
    events: Path
    sample: int

    def start(self) -> Serve:
        serve = self.row.server(self.deployment)
        for request in self.first:
            if self.has_stand_ins:
                give_token_counts(request.lengths)
            serve(request.payload)
        return serve


def sample(calls: Sequence[Call], size: int) -> list[tuple[Call, float]]:
    """Calls spread evenly over the sizes, and how many each stands for. If few are distinct, those are all taken."""
    distinct = Counter(map(id, calls))  # The replays of a graph are one object.
    if len(distinct) <= size:
        return [(call, distinct[key]) for key, call in {id(each): each for each in calls}.items()]
    ordered, stride = sorted(calls, key=lambda call: call.size), len(calls) / size
    return [(ordered[int((place + 0.5) * stride)], stride) for place in range(size)]


def estimated_seconds(tracer: Tracer, size: int) -> float:
    """Calls that differ in their model or their launches differ in more than size, so they are sampled apart."""
    groups: defaultdict[Any, list[Call]] = defaultdict(list)
    calls = [call for call in tracer.calls if call.launches]
    for call in calls:
        groups[call.opened.model, call.is_replay, call.launches].append(call)
    chosen = [each for group in groups.values() for each in sample(group, math.ceil(size * len(group) / len(calls)))]
    total = 0.0
    for (call, weight), nodes in zip(chosen, tracer.nodes([call for call, _ in chosen]), strict=True):
        total += weight * price(Run(call.launches, nodes))["with_graph_ms" if call.is_replay else "estimate_ms"]
    return total / 1000


def digest(calls: Sequence[Call]) -> str:
    """Cards on which a row makes the same calls have the same estimate."""
    shapes = ([each.shape for each in call.inputs.values()] for call in calls)
    outline = [
        (sizes, call.launches, call.attention, call.is_replay) for sizes, call in zip(shapes, calls, strict=True)
    ]
    return hashlib.sha256(repr(outline).encode()).hexdigest()


def count(job: Job, sm: int, estimates: Mapping[str, float]) -> Result:
    """`estimates` are those of the other cards, by digest."""
    stand_ins().dry_run_pose(sm)
    with Tracer(job.events, clears_results=job.row.is_ours) as tracer:
        serve = job.start()
        first_plans, first_captures, peak = tracer.plans, tracer.captures, taken_bytes()
        tracer.calls, tracer.seconds_inside, seconds = [], 0.0, 0.0
        for request in job.traffic:
            tracer.lengths = request.lengths
            give_token_counts(request.lengths)
            begun = time.process_time()
            serve(request.payload)
            seconds += time.process_time() - begun
            peak = max(peak, taken_bytes())
        key = digest(tracer.calls)
        return {
            "host_seconds": seconds - tracer.seconds_inside,
            "first_plans": first_plans,
            "plans": tracer.plans - first_plans,
            "captures": tracer.captures - first_captures,
            "replays": sum(call.is_replay for call in tracer.calls),
            "launches": sum(call.launches for call in tracer.calls) / len(job.traffic),
            "attention": Counter(kernel for call in tracer.calls for kernel in call.attention),
            "peak_mib": peak / MIB,
            "digest": key,
            "seconds": estimates[key] if key in estimates else estimated_seconds(tracer, job.sample),
        }


def on_each_card(job: Job, cards: Sequence[int]) -> Iterator[Result]:
    """Cards differ in their attention kernels and plans. A peer that has neither is run on the first alone."""
    estimates, result = {}, {}
    for sm in cards:
        if job.row.is_ours or result.get("attention", True) or result["plans"]:
            result = isolated(partial(count, job, sm, estimates))
        if "digest" in result:
            estimates[result["digest"]] = result["seconds"]
        yield {"sm": sm, **result}


def measure(job: Job) -> Result:
    """One request after another, from arrays on the host to arrays on the host."""
    begun = time.perf_counter()
    serve = job.start()
    start_seconds, peak, taken = time.perf_counter() - begun, taken_bytes(), []
    for request in job.traffic:
        if job.has_stand_ins:
            give_token_counts(request.lengths)
        begun = time.perf_counter()
        serve(request.payload)
        taken.append(time.perf_counter() - begun)
        peak = max(peak, taken_bytes())
    return {
        "seconds": sum(taken),
        "median_ms": 1000 * statistics.median(taken),
        "slowest_ms": 1000 * max(taken),
        "start_seconds": start_seconds,
        "peak_mib": peak / MIB,
    }


def isolated(work: Callable[[], Result]) -> Result:
    """A crash costs one result, and no plan, graph or memory reaches the next."""

    def attempt() -> Iterator[Result]:
        handler = BufferingHandler(sys.maxsize)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        with warnings.catch_warnings(record=True) as warned:
            try:
                result = work()
            except Exception as error:  # Any failure of a row is a result.
                result = {"error": one_line(error)[:300]}
        # Session logs each shortcut that it cannot take as "no ...".
        refusals = [text for each in handler.buffer if (text := each.getMessage()).startswith("no ")]
        yield result | {"notices": [*(str(each.message) for each in warned), *refusals]}

    with tempfile.NamedTemporaryFile() as printed:
        try:
            return next(forked(attempt, Path(printed.name), ROW_SECONDS))
        except DiedError as error:
            return {"error": str(error)[:300]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("service", choices=SERVICES)
    parser.add_argument("original", type=Path)
    parser.add_argument("models", type=json.loads, help="the file of each row")
    parser.add_argument("--requests", type=int, required=True)
    parser.add_argument("--cards", type=int, nargs="+")
    parser.add_argument("--sample", type=int)
    parser.add_argument("--has-stand-ins", action="store_true")
    parser.add_argument("--events", type=Path)
    args = parser.parse_args()
    service = SERVICES[args.service]
    first, traffic = requests(args.original, service.is_generation, args.requests)
    head_size = head_size_of(args.original) if service.is_generation else 0
    for name, model in args.models.items():
        deployment = Deployment(Path(model), first[0].payload, PROMPT + args.requests, head_size)
        job = Job(service.rows[name], deployment, first, traffic, args.has_stand_ins, args.events, args.sample)
        for result in on_each_card(job, args.cards) if args.events else [isolated(partial(measure, job))]:
            print(json.dumps({"row": name, **result}), flush=True)


if __name__ == "__main__":
    main()
