"""The prove stage: make the overflow proof hold where that is free, and look for an overflow where it does not."""

import math
from copy import copy
from dataclasses import replace

from ..errors import CannotRunError
from ..files.save import saved_size
from ..graph.nodes import FLOAT, is_tensor, key, producer, readers, stands_for, walk
from ..precision.plan import PAST_BOUND, Constraints
from ..precision.rescale import scales_for_bounds
from ..samples.aimed import aimed_samples, aims_at
from . import checking, stages
from .driver import BUILD, PLAN, PREPARE, run, variant
from .job import Job

# These bounds are of the fp32 graph. In 16 bits they are wider, by the rounding that is allowed for.
_MARGIN = 1.1
_LOOSEST = 2.0**12  # A bound that is further than this past the limit says nothing of what really happens.
_ERROR_GROWTH, _CHANCE = 1.1, 1e-4  # Other roundings move an error a little, either way.


def prove(job: Job) -> None:
    if job.stored is not None or job.options.lists_only or job.verdict.is_refused or not job.proof.loose:
        return
    if job.scratch is None:
        _guard_unchecked(job)
    elif job.checker is not None and job.verdict.errors:
        _rescale_if_free(job)
        if _finds_overflow(job):
            job.constraints = Constraints()
            run(job, (*PREPARE, stages.observe_ranges, *PLAN, *BUILD, checking.check), "again: ")


def _peaks(job: Job) -> dict[str, float]:
    """Of the planned graph's tensors that have a bound, but for masks."""
    bounds = job.planned_bounds
    peaks = {
        str(value.name): _MARGIN * max([bounds.peak(value), *bounds.inside.get(node, {}).values()])
        for node in walk(job.prepared.graph)
        for value in node.outputs
        if is_tensor(value, FLOAT) and value.name not in job.plan.mask_limits
    }
    return {name: peak for name, peak in peaks.items() if peak < math.inf}


def _rescaled(job: Job) -> Job:
    """The job itself if nothing can be scaled."""
    more = scales_for_bounds(job.prepared, _peaks(job), job.constants)
    if not more:
        return job
    before = job.constraints.scales
    totals = {name: before.get(name, 0) + more.get(name, 0) for name in sorted({*before, *more})}
    other = copy(job)
    other.constraints = replace(job.constraints, scales={name: each for name, each in totals.items() if each})
    # As a replay of its plan would.
    run(other, (*PREPARE, *(step for step in PLAN if step is not stages.choose_scales), *BUILD), "rescaled: ")
    return other


def _rescale_if_free(job: Job) -> None:
    """It must leave no bound past the limit, and cost neither speed, size nor accuracy."""
    assert job.checker is not None
    if max(each.excess for each in job.proof.loose) > _LOOSEST or (other := _rescaled(job)) is job:
        return
    is_slower = other.plan.low_heavy_ops < job.plan.low_heavy_ops or _node_count(other) > _node_count(job)
    if is_slower or saved_size(other.model) > 1.01 * saved_size(job.model) + 4096:
        return
    if other.proof.loose or len(other.proof.unproved) >= len(job.proof.unproved):
        return
    before, after = job.verdict, job.checker.check(other.model)
    errors = ((error, after.errors.get(name, math.inf)) for name, error in before.errors.items())
    if not after.is_refused and all(new <= abs(old) * _ERROR_GROWTH + _CHANCE for old, new in errors):
        other.verdict = replace(before, errors=after.errors, cosine=after.cosine, top1=after.top1)
        job.adopt(other)


def _node_count(job: Job) -> int:
    return sum(1 for _ in walk(job.model.graph))


def _guard_unchecked(job: Job) -> None:
    """What cannot be rescaled stays fp32. Bounds that would hold most of a model there are too loose to act on."""
    other, limit = _rescaled(job), float(job.options.low.max)
    past = {name for name, peak in _peaks(job).items() if peak > limit * 2.0 ** other.plan.scales.get(name, 0)}
    values = (value for node in walk(other.prepared.graph) for value in node.outputs if value.name in past)
    nodes = [node for value in values for node in (producer(value), *readers(value))]
    low = (node for node in nodes if other.plan.decisions[key(node)].is_low)
    if fresh := {origin.output: PAST_BOUND for origin in stands_for(*low)}:
        other = variant(other, constraints=replace(other.constraints, held=fresh | dict(other.constraints.held)))
    is_loose = max(each.excess for each in job.proof.loose) > _LOOSEST
    if not is_loose or 2 * other.plan.low_heavy_ops > job.plan.low_heavy_ops:
        job.adopt(other)


def _finds_overflow(job: Job) -> bool:
    """If so, the check has those samples from now on."""
    assert job.checker is not None
    if not job.proof.loose:
        return False
    aims = aims_at(job.proof.bounds, (each.value for each in job.proof.loose))
    checker = job.checker.suited_to(job.model)
    feeds = aimed_samples(job.original, checker.samples[0], aims, job.criteria.ranges or {})
    try:
        found = checker.overflowing(job.model, feeds) if feeds else []
    except CannotRunError:
        return False
    wider = job.checker.with_corners(found) if found else None
    job.checker = wider or job.checker
    return wider is not None
