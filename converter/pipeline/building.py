"""For a target that is compiled: have its own builder take the result, at the size of the largest sample.

A table goes by op and type, and the parser also refuses some forms of an op in 16 bits. Those go back to fp32.
"""

import re
from dataclasses import replace

import onnx_ir as ir

from .. import progress
from ..check.verdict import Verdict
from ..errors import CannotRunError
from ..files.save import Scratch
from ..graph.nodes import op, opset_of, origins, stands_for, walk
from ..precision.plan import Refusal
from ..runtime.engine import Build, Profile, build_engine, is_installed
from ..runtime.worker import CrashError, TimeLimitError, Worker
from ..samples.generate import generate_samples
from ..transforms.normalise import denormalise
from .checking import check
from .driver import variant
from .job import Engine, Job

_TIME_LIMIT = 1800
_MOST_ROUNDS = 8


def build(job: Job) -> None:
    if not job.target.builds_engine:
        return
    try:
        with progress.stage("Building an engine"):
            job.engine = _engine(job)
    except CannotRunError as error:
        job.engine = Engine("unbuilt", f"{error}{_lacking(job)}")
    if job.engine.status == "failed":
        job.verdict = Verdict("failed", job.criteria.tolerance, why=job.engine.why)


def _engine(job: Job) -> Engine:
    if (scratch := job.scratch) is None:
        raise CannotRunError("the check is off")
    if not is_installed():
        raise CannotRunError("to have one built, which needs no GPU, install amp-convert with its extra [tensorrt]")
    samples = job.checker.samples if job.checker else job.criteria.samples
    samples = samples or generate_samples(job.original, job.criteria.shapes or {})
    sizes = max(map(Profile.of, samples), key=lambda each: each.elements)
    shapes = {name: list(dims) for name, dims in sizes.shapes.items()}
    trial, first = job, _attempt(job.model, sizes, scratch)
    result = first
    for _ in range(_MOST_ROUNDS):
        if not result.refusal or (narrower := _without_culprit(trial, result)) is None:
            break
        trial, result = narrower, _attempt(narrower.model, sizes, scratch)
    if not result.refusal:
        job.adopt(trial)
        return Engine("built", "", shapes, result.activation_bytes, result.weight_bytes)
    denormalise(original := job.original.clone())
    if _attempt(original, sizes, scratch).refusal:
        doubt = "" if job.checker or job.criteria.samples else ". If the generated sizes are at fault, give --data"
        why = f"{_describe(trial.model, result)}, and does not build the original either{doubt}"
        return Engine("unbuilt", why, shapes)
    return Engine("failed", f"{_describe(job.model, first)}, though it builds the original", shapes)


def _attempt(model: ir.Model, sizes: Profile, scratch: Scratch) -> Build:
    try:
        with Worker() as worker:
            return worker.call(build_engine, str(scratch.write(model)), sizes, seconds=_TIME_LIMIT)
    except CrashError as error:
        return Build(str(error))
    except TimeLimitError as error:
        raise CannotRunError(f"TensorRT-RTX was stopped: {error}") from error


def _without_culprit(job: Job, result: Build) -> Job | None:
    """The job again, with the node that was refused in fp32, and every other of its form. None if that is no cure."""
    is_fixed = job.stored is not None or job.options.lists_only
    # Only the parser is sure of the node.
    if is_fixed or not result.op or (culprit := _culprit(job.model, result)) is None:
        return None
    low = {name for each in job.plan.decisions.values() if each.is_low for name in each.nodes}
    if low.isdisjoint(origins(culprit)):
        return None
    form = _form(culprit)
    alike = stands_for(*(node for node in walk(job.model.graph) if op(node) == op(culprit) and _form(node) == form))
    refusal = Refusal("kernel", f"TensorRT-RTX does not build this form of it in {job.options.dtype}")
    if not (fresh := {each.output: refusal for each in alike if each.output not in job.constraints.held}):
        return None
    trial = variant(job, constraints=replace(job.constraints, held=fresh | dict(job.constraints.held)))
    check(trial)
    return trial


def _form(node: ir.Node) -> tuple[object, ...]:
    return repr(sorted(node.attributes.items())), [value and value.dtype for value in node.inputs]


def _culprit(model: ir.Model, result: Build) -> ir.Node | None:
    """The parser says at which node it stopped. The builder quotes nodes, and first the one at fault."""
    nodes = list(walk(model.graph))
    if result.op:
        return next((node for node in nodes if node.op_type == result.op and result.node == _name(node)), None)
    # The layers that it makes of a node have numbers after the node's name.
    words = [each for word in result.quoted for each in (word, re.sub(r"_\d+$", "", word))]
    places = {word: place for place, word in reversed(list(enumerate(words)))}
    return min((node for node in nodes if _name(node) in places), key=lambda node: places[_name(node)], default=None)


def _name(node: ir.Node) -> str:
    """What the builder calls it."""
    return node.name or f"node_of_{node.outputs[0].name}"


def _describe(model: ir.Model, result: Build) -> str:
    node = _culprit(model, result)
    what = (result.op or "the model") if node is None else f"{op(node)} {origins(node)[0]!r}"
    return f"TensorRT-RTX refuses {what} ({result.refusal})"


def _lacking(job: Job) -> str:
    """What can be told with no builder."""
    model, kernels = job.model, job.target.kernels
    ops = {op(node) for node in walk(model.graph) if not kernels.has_kernel(op(node), opset_of(node, model), {})}
    return f". Without a plugin, TensorRT has no {', '.join(sorted(ops))}" if ops else ""
