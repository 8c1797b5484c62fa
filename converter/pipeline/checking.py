"""The check stage: compare the model as it will be written, and repair it on a miss."""

from dataclasses import replace

from ..check.checker import Checker
from ..graph.nodes import key, origins, readers, stands_for
from ..precision.plan import READS_FAINT, TOO_FAINT
from . import stages
from .driver import BUILD, run
from .job import Job
from .margins import add_margin
from .plan_file import StoredPlan, digest
from .repairing import Repair


def check(job: Job) -> None:
    job.is_check_off = job.scratch is None and not job.options.lists_only  # With the lists alone, that is the default.
    if job.stored is not None:
        _check_replay(job, job.stored)
    elif job.checker is not None:
        _hold_faint(job)
        job.verdict = job.checker.check(job.model)
        _settle(job, job.checker)
        if job.verdict.status != "failed" and _hold_faint(job):  # A repair may have left an attention unfused.
            return check(job)
        if job.verdict.errors and job.verdict.status != "failed":
            holds_for = (*job.verdict.holds_for, *job.edges.statements(_limits(job)))
            job.verdict = replace(job.verdict, holds_for=holds_for)
    is_repeated = job.stored is not None and job.verdict is job.stored.verdict
    if job.scratch is not None and not is_repeated and job.verdict.status == "unchecked" and not job.verdict.errors:
        low = stands_for(*(node for node in job.planner.nodes if job.plan.decisions[key(node)].is_low))
        job.verdict = replace(job.verdict, unjudged=tuple(each.output for each in low))


def _settle(job: Job, checker: Checker) -> None:
    (repair := Repair(job, checker)).mend()
    if job.verdict.status == "failed" or job.options.lists_only:
        return
    if job.has_default_tolerance:
        add_margin(repair)
    repair.hold_unjudged()


def _hold_faint(job: Job) -> bool:
    """Keep in fp32 what would underflow at the usual sizes, and what reads it. Returns whether that changed the job.

    CUDA's fused attention kernels never store their probabilities, so only the finished model shows what is left.
    """
    if job.options.dtype != "fp16" or job.options.lists_only or job.options.weights_only or not job.edges.faint:
        return False
    has_kernels = any(form.needs_alignment for form in job.target.attention)
    fused = (each for each in job.fusions.outcomes if each.op.endswith("Attention") and not each.unfused)
    inside = {name for each in fused if has_kernels for name in each.nodes}
    makers = [node for node in job.planner.nodes if key(node) in job.edges.faint and inside.isdisjoint(origins(node))]
    takers = [reader for node in makers for value in node.outputs for reader in readers(value)]
    constraints = job.constraints.holding(makers, TOO_FAINT).holding(takers, READS_FAINT)
    if constraints.held.keys() == job.constraints.held.keys():
        return False
    job.constraints, job.model = constraints, job.prepared
    run(job, (stages.study, stages.decide, *BUILD), "again: ")  # The study settles the outputs' types.
    return True


def _limits(job: Job) -> dict[str, float]:
    """For each tensor that is stored in 16 bits, the most that it may hold before it is rescaled."""
    plan, names = job.plan, list(job.plan.low_io)
    for node in job.planner.nodes:
        decision = plan.decisions[key(node)]
        values = (
            *(node.inputs[each] for each in decision.low_inputs),
            *(node.outputs[each] for each in decision.low_outputs),
        )
        names += [str(value.name) for value in values if value is not None]
    return {
        name: float(job.options.low.max) * 2.0 ** plan.scales.get(name, 0)
        for name in names
        if name not in plan.mask_limits
    }


def _check_replay(job: Job, stored: StoredPlan) -> None:
    """A stored verdict holds for the model that it was made on, and for no other."""
    is_repeated = bool(stored.output_digest) and digest(job.model) == stored.output_digest
    # An edit, or another release, gave another result for the plan's own model.
    has_drifted = not is_repeated and digest(job.original) == stored.input_digest
    if not job.check_anew and (is_repeated or (has_drifted and stored.verdict.status == "unchecked")):
        job.verdict = stored.verdict
        return
    job.leave_unchecked("the plan's verdict does not apply, and the check is off; leave out --no-check")
    if (checker := job.start_checker()) is None:
        return
    job.verdict = checker.check(job.model)
    if job.verdict.status != "failed":
        return
    if has_drifted and stored.has_own_criteria and not job.check_anew and not job.verdict.is_broken:
        # Generated samples cannot overrule the user's, which are not here.
        missed = f"on generated samples it is off by {job.verdict.error:.2g}"
        job.leave_unchecked(
            f"the plan's verdict, on your own samples or metric, may not hold for this result: {missed}; give --data"
        )
    elif has_drifted:
        _settle(job, checker)
        if job.verdict.status != "failed":
            job.notices += ("As it stood, the plan did not pass its check, so it was repaired. Save it again.",)
    else:
        job.verdict = checker.diagnose(job.model, job.verdict)
