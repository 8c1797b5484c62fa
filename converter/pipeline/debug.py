"""The hook around every stage. AMP_CONVERT_DEBUG=print,verify,time, or any of the three, turns it on."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from ..errors import InputError
from ..files.blame import inference_error
from ..files.save import skeleton
from ..files.validate import check_nodes, check_wiring
from ..graph.nodes import bodies, label, operands
from ..transforms.normalise import denormalise
from .job import Job

SWITCH = "AMP_CONVERT_DEBUG"


@contextmanager
def instrumented(name: str, job: Job) -> Iterator[None]:
    wanted = set(os.environ.get(SWITCH, "").replace(",", " ").split())
    if unknown := wanted - {"print", "verify", "time"}:
        raise InputError(f"{SWITCH} has {min(unknown)!r}; give print, verify or time, with commas between them")
    start = time.perf_counter()
    yield
    if "time" in wanted:
        print(f"{time.perf_counter() - start:8.3f} s  {name}", file=sys.stderr)
    if "print" in wanted:
        print(f"# After {name}\n{job.model.graph}", file=sys.stderr)
    if "verify" in wanted and (fault := _fault(job)):
        raise RuntimeError(f"the stage {name!r} broke the graph: {fault}")


def _fault(job: Job) -> str:
    """What is wrong with the graph's order, wiring, nodes or types. onnx's checker refuses too much that runs."""
    if fault := _undefined(job.model.graph, set()):
        return fault
    try:
        check_wiring(proto := skeleton(job.model))
        check_nodes(proto)
    except InputError as error:
        return str(error).partition(";")[0]
    if not (fault := inference_error(job.model)):
        return ""
    denormalise(given := job.original.clone())
    return "" if inference_error(given) else fault  # No stage is to blame if onnx refuses the original too.


def _undefined(graph: ir.Graph, outer: set[ir.Value]) -> str:
    """By identity, since a value of another graph or of a removed node may have the right name."""
    defined = {*outer, *graph.inputs, *graph.initializers.values()}
    for node in graph:
        for value in operands(node):
            if value not in defined:
                return f"{label(node)} reads {value.name!r}, which nothing before it makes"
        for body in bodies(node):
            if fault := _undefined(body, defined):
                return fault
        defined.update(node.outputs)
    return ""
