"""The prove stage: make the overflow proof hold where that is free, and look for an overflow where it does not."""

import math
from dataclasses import replace

import onnx_ir as ir

from ..analysis.flow import sources
from ..files.save import saved_size
from ..graph.nodes import FLOAT, SHAPE_READERS, is_tensor, key, op, operands, walk, weight
from ..ops import HEAVY, NORMS
from ..precision.plan import PAST_BOUND, Constraints
from ..precision.rescale import scales_for_bounds
from . import checking, stages
from .driver import BUILD, PLAN, PREPARE, run, variant
from .job import Job

# These bounds are of the fp32 graph. In 16 bits they are wider, by the rounding that is allowed for.
_MARGIN = 1.1
_FURTHEST = 2.0**12  # No scale brings a bound back from further than this past the limit.
# Each layer loosens a bound, until one of these ops starts anew. Values far below a bound would underflow by its scale.
_MOST_LAYERS = 3
_SATURATING = {*NORMS, "Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Softsign", "Tanh"}
# Other roundings move an error either way: that of one text in T5 by up to two fifths, with the same mean.
_USUAL_GROWTH, _MOST_GROWTH, _CHANCE = 1.1, 1.5, 1e-4


def prove(job: Job) -> None:
    has_range = job.options.dtype == "bf16"  # It is nearly fp32's.
    if has_range or job.stored is not None or job.options.lists_only or job.verdict.is_refused or not job.proof.loose:
        return
    if job.scratch is None:
        _guard_unchecked(job)
    elif job.checker is not None and job.verdict.errors:
        _rescale_if_free(job)
        if (wider := job.checker.with_overflows(job.proof)) is not None:
            job.checker, job.constraints = wider, Constraints()
            run(job, (*PREPARE, stages.observe_ranges, *PLAN, *BUILD, checking.check), "again: ")


def _peaks(job: Job) -> dict[str, float]:
    """The bounds of the planned graph that are tight enough to act on. Masks have a limit of their own."""
    bounds, graph, layers = job.planned_bounds, job.prepared.graph, dict[ir.Value, int]()
    peaks = {value: bounds.peak(value) for value in graph.inputs}
    for node in walk(graph):
        before = (layers.get(value, 0) for value in sources(node))
        is_layer = op(node) in HEAVY and any(map(weight, node.inputs))
        count = 0 if op(node) in _SATURATING else max(before, default=0) + is_layer
        layers |= dict.fromkeys(node.outputs, count)
        if count <= _MOST_LAYERS:
            inside = bounds.inside.get(node, {}).values()
            peaks |= {value: _MARGIN * max([bounds.peak(value), *inside]) for value in node.outputs}
    floats = ((str(value.name), peak) for value, peak in peaks.items() if is_tensor(value, FLOAT))
    return {name: peak for name, peak in floats if peak < math.inf and name not in job.plan.mask_limits}


def _rescaled(job: Job, peaks: dict[str, float]) -> Job:
    """The job itself if nothing can be scaled."""
    more = scales_for_bounds(job.prepared, peaks, job.constants)
    if not more:
        return job
    before = job.constraints.scales
    totals = {name: before.get(name, 0) + more.get(name, 0) for name in sorted({*before, *more})}
    scales = {name: each for name, each in totals.items() if each}
    return variant(job, constraints=replace(job.constraints, scales=scales))


def _rescale_if_free(job: Job) -> None:
    """It must leave no bound past the limit, and cost neither speed, size nor accuracy."""
    assert job.checker is not None
    if max(each.excess for each in job.proof.loose) > _FURTHEST or (other := _rescaled(job, _peaks(job))) is job:
        return
    is_slower = other.plan.low_heavy_ops < job.plan.low_heavy_ops or _node_count(other) > _node_count(job)
    if is_slower or saved_size(other.model) > 1.01 * saved_size(job.model) + 4096:
        return
    if other.proof.loose or len(other.proof.unproved) >= len(job.proof.unproved):
        return
    before, after = job.verdict, job.checker.check(other.model)
    errors = ((error, after.errors.get(name, math.inf)) for name, error in before.errors.items())
    if not after.is_refused and all(new <= _by_chance(abs(old), before.tolerance) for old, new in errors):
        other.verdict = replace(before, errors=after.errors, cosine=after.cosine, top1=after.top1)
        job.adopt(other)


def _by_chance(error: float, tolerance: float) -> float:
    """What an error may grow to. Past half the tolerance, there is little to spare."""
    return max(error * _USUAL_GROWTH, min(error * _MOST_GROWTH, tolerance / 2)) + _CHANCE


def _node_count(job: Job) -> int:
    return sum(1 for _ in walk(job.model.graph))


def _guard_unchecked(job: Job) -> None:
    """What cannot be rescaled stays fp32."""
    peaks, limit = _peaks(job), float(job.options.low.max)
    other = _rescaled(job, peaks)
    past = {name for name, peak in peaks.items() if peak > limit * 2.0 ** other.plan.scales.get(name, 0)}
    nodes = (node for node in other.planner.nodes if op(node) not in SHAPE_READERS)
    beside = (node for node in nodes if any(value.name in past for value in (*operands(node), *node.outputs)))
    low = [node for node in beside if other.plan.decisions[key(node)].is_low]
    if low and other.proof.loose:  # A fused op may have a tighter bound than its parts.
        other = variant(other, constraints=other.constraints.holding(low, PAST_BOUND))
    job.adopt(other)
