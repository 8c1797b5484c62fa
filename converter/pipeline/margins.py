"""Keeping a little more in fp32 where a job passes narrowly. `check/margin.py` says when, and what to try."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial

from ..check.margin import (
    ALLOWANCE,
    can_afford_a_node,
    first_runs,
    is_clear_gain,
    is_near_miss,
    is_past_half,
    lacks_room,
    runs_to_widen,
)
from ..errors import InputError
from ..precision.cost import arithmetic
from ..precision.plan import NEAR_MISS, REPAIRED, Plan
from .job import Job
from .repairing import Repair


def _is_tight(repair: Repair) -> bool:
    """A model that is within half the tolerance by itself has room enough."""
    verdict, was_repaired = repair.job.verdict, REPAIRED in repair.job.constraints.held.values()
    return is_past_half(verdict) or (was_repaired and verdict.status == "passed")


def add_margin(repair: Repair) -> None:
    """The samples pass, but other inputs may not."""
    job, is_thin = repair.job, repair.checker.reference.is_thin
    if is_thin and _is_tight(repair):
        _pass_generated_samples_too(repair)
    if _is_tight(repair) and is_near_miss(job.verdict):
        low = repair.low_costs()
        runs = runs_to_widen(job.planner.model, low, job.verdict, partial(repair.checker.trace, job.model))
        trials = _widened(repair, runs, low, 1 - 2 * ALLOWANCE)
        job.adopt(next((each for each in trials if is_clear_gain(job.verdict, each.verdict, is_thin=is_thin)), job))
    if job.target.longest_sums and lacks_room(job.verdict):
        _leave_room_for_sums(repair)


def _widened(repair: Repair, runs: Iterable[list[str]], work: Mapping[str, int], least: float) -> Iterator[Job]:
    """The job with each run in fp32, of those that leave this share of the work in 16 bits."""
    for constraints in (repair.holding(names, NEAR_MISS) for names in runs):
        # Other nodes may follow these into fp32.
        if _low_share(repair.job.planner.plan(constraints.held), work) >= least:
            yield repair.attempt(constraints)


def _pass_generated_samples_too(repair: Repair) -> None:
    """One sample may be lucky in its roundings. Generated ones may be unlike it, so they may cost only a little."""
    job, trial, low = repair.job, copy(repair.job), repair.low_costs()
    trial.criteria = replace(job.criteria, samples=None)
    if job.criteria.metric is not None or not can_afford_a_node(low):  # A metric may know only the user's samples.
        return
    with suppress(InputError):  # They may be too large to run.
        if (checker := trial.start_checker()) is not None:
            trial.verdict = checker.check(trial.model)
            Repair(trial, checker).mend()
    fresh = [name for name, each in trial.plan.decisions.items() if name in low and not each.is_low]
    trials = _widened(repair, [fresh] if fresh else [], low, 1 - 4 * ALLOWANCE)
    job.adopt(next((each for each in trials if is_clear_gain(job.verdict, each.verdict, is_thin=True)), job))


def _leave_room_for_sums(repair: Repair) -> None:
    """The error of a 16-bit sum is emulated only in its size, so a result that barely passes may miss for real."""
    job = best = repair.job
    work = arithmetic(job.planner.model, job.constraints.ranges)
    for trial in _widened(repair, first_runs(repair.low_costs()), work, 1 / 2):
        if trial.verdict.status == "passed" and (trial.verdict.error or 0) < (best.verdict.error or 0):
            best = trial
        if not lacks_room(best.verdict):
            break
    job.adopt(best)


def _low_share(plan: Plan, work: Mapping[str, int]) -> float:
    return sum(amount for name, amount in work.items() if plan.decisions[name].is_low) / (sum(work.values()) or 1)
