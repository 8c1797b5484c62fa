"""The check stage: compare the model as it will be written. On a miss, repair it unfused, then fuse it again."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial

from ..check.checker import Checker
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
from ..check.repair import fusions_to_leave_out, nodes_to_widen
from ..check.verdict import Verdict
from ..errors import InputError
from ..graph.nodes import key, stands_for
from ..options import DEFAULT_TOLERANCE
from ..precision.cost import CASTS_COST_MORE, arithmetic, costs
from ..precision.plan import NEAR_MISS, REPAIRED, UNJUDGED, Constraints, Plan, Refusal
from ..precision.weights_only import elements_read
from ..transforms.driver import Instance
from ..transforms.fuse import kinds
from ..transforms.fuse.low_weights import LowWeights
from .driver import variant
from .job import Job
from .plan_file import StoredPlan, digest
from .stages import LATER_OPSET


def check(job: Job) -> None:
    job.is_check_off = job.scratch is None and not job.options.lists_only  # With the lists alone, that is the default.
    if job.stored is not None:
        _check_replay(job, job.stored)
    elif job.checker is not None:
        job.verdict = job.checker.check(job.model)
        _Repair(job, job.checker).run()
        if job.verdict.errors and job.verdict.status != "failed":
            holds_for = (*job.verdict.holds_for, *job.edges.statements(_limits(job)))
            job.verdict = replace(job.verdict, holds_for=holds_for)
    is_repeated = job.stored is not None and job.verdict is job.stored.verdict
    if job.scratch is not None and not is_repeated and job.verdict.status == "unchecked" and not job.verdict.errors:
        low = stands_for(*(node for node in job.planner.nodes if job.plan.decisions[key(node)].is_low))
        job.verdict = replace(job.verdict, unjudged=tuple(each.output for each in low))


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
        _Repair(job, checker).run()
        if job.verdict.status != "failed":
            job.notices += ("As it stood, the plan did not pass its check, so it was repaired. Save it again.",)
    else:
        job.verdict = checker.diagnose(job.model, job.verdict)


def _is_worth_converting(left: Plan, planned: Plan) -> bool:
    """A model with no heavy op left in 16 bits is no conversion."""
    return left.low_heavy_ops > 0 if planned.low_heavy_ops else any(each.is_low for each in left.decisions.values())


def _low_share(plan: Plan, work: Mapping[str, int]) -> float:
    return sum(amount for name, amount in work.items() if plan.decisions[name].is_low) / (sum(work.values()) or 1)


class _Repair:
    def __init__(self, job: Job, checker: Checker) -> None:
        self.job, self.checker = job, checker
        self._errors: list[float] = []

    def run(self) -> None:
        """If nothing passes, the job keeps its model, with a verdict that refuses it."""
        job = self.job
        self._mend_on_enough_samples()
        if job.verdict.status == "failed" or job.options.lists_only:
            return
        if job.criteria.tolerance == DEFAULT_TOLERANCE[job.options.dtype]:  # The user's own is taken at its word.
            self._add_margin()
        self._hold_unjudged()

    def _mend_on_enough_samples(self) -> None:
        job = self.job
        self._mend_miss()
        if is_past_half(job.verdict) and (wider := self.checker.with_more_samples()) is not None:
            job.checker = self.checker = wider
            job.verdict = wider.check(job.model)
            self._mend_miss()

    def _is_tight(self) -> bool:
        """A model that is within half the tolerance by itself has room enough."""
        verdict, was_repaired = self.job.verdict, REPAIRED in self.job.constraints.held.values()
        return is_past_half(verdict) or (was_repaired and verdict.status == "passed")

    def _add_margin(self) -> None:
        """The samples pass, but other inputs may not."""
        job, is_thin = self.job, self.checker.reference.is_thin
        if is_thin and self._is_tight():
            self._pass_generated_samples_too()
        if self._is_tight() and is_near_miss(job.verdict):
            low = self._low_costs()
            runs = runs_to_widen(job.planner.model, low, job.verdict, partial(self.checker.trace, job.model))
            trials = self._widened(runs, low, 1 - 2 * ALLOWANCE)
            job.adopt(next((each for each in trials if is_clear_gain(job.verdict, each.verdict, is_thin=is_thin)), job))
        if job.target.longest_sums and lacks_room(job.verdict):
            self._leave_room_for_sums()

    def _widened(self, runs: Iterable[list[str]], work: Mapping[str, int], least: float) -> Iterator[Job]:
        """The job with each run in fp32, of those that leave this share of the work in 16 bits."""
        for constraints in (self._holding(names, NEAR_MISS) for names in runs):
            # Other nodes may follow these into fp32.
            if _low_share(self.job.planner.plan(constraints.held), work) >= least:
                yield self._attempt(constraints)

    def _pass_generated_samples_too(self) -> None:
        """One sample may be lucky in its roundings. Generated ones may be unlike it, so they may cost only a little."""
        job, trial, low = self.job, copy(self.job), self._low_costs()
        trial.criteria = replace(job.criteria, samples=None)
        if job.criteria.metric is not None or not can_afford_a_node(low):  # A metric may know only the user's samples.
            return
        with suppress(InputError):  # They may be too large to run.
            if (checker := trial.start_checker()) is not None:
                trial.verdict = checker.check(trial.model)
                _Repair(trial, checker)._mend_on_enough_samples()
        fresh = [name for name, each in trial.plan.decisions.items() if name in low and not each.is_low]
        trials = self._widened([fresh] if fresh else [], low, 1 - 4 * ALLOWANCE)
        job.adopt(next((each for each in trials if is_clear_gain(job.verdict, each.verdict, is_thin=True)), job))

    def _leave_room_for_sums(self) -> None:
        """The error of a 16-bit sum is emulated only in its size, so a result that barely passes may miss for real."""
        job = best = self.job
        work = arithmetic(job.planner.model, job.constraints.ranges)
        for trial in self._widened(first_runs(self._low_costs()), work, 1 / 2):
            if trial.verdict.status == "passed" and (trial.verdict.error or 0) < (best.verdict.error or 0):
                best = trial
            if not lacks_room(best.verdict):
                break
        job.adopt(best)

    def _hold_unjudged(self) -> None:
        """The verdict goes on saying what evidence is lacking."""
        job = trial = self.job
        while fresh := [name for name in trial.verdict.unjudged if name not in trial.constraints.held]:
            held = dict.fromkeys(fresh, UNJUDGED) | dict(trial.constraints.held)
            if not _is_worth_converting(job.planner.plan(held), job.plan):
                return
            trial = self._attempt(replace(job.constraints, held=held))
            _Repair(trial, self.checker)._mend_miss()
        if trial is not job and not trial.verdict.is_refused:
            missing = tuple(dict.fromkeys((*job.verdict.missing, *trial.verdict.missing)))
            trial.verdict = replace(trial.verdict, status="unchecked", why=missing[0], missing=missing)
            job.adopt(trial)

    def _mend_miss(self) -> None:
        job = fused = self.job
        if job.verdict.status != "failed":
            return
        is_raised = job.model.opset_imports.get("") != job.prepared.opset_imports.get("")
        if job.verdict.is_broken and is_raised and LATER_OPSET not in job.constraints.left_out:
            kept = replace(job.constraints, left_out=job.constraints.left_out | {LATER_OPSET})
            job.adopt(self._attempt(kept))
            return self._mend_miss()
        unfused = self._attempt(job.constraints, fuse=False) if job.fusions.outcomes else job
        if unfused.verdict.is_broken:
            return
        if unfused.verdict.status == "failed":
            miss = self.checker.diagnose(unfused.model, unfused.verdict)
            self._errors = [min(each for each in (job.verdict.error, miss.error) if each is not None)]
            repaired, cause = (None, "") if job.options.lists_only else self._repaired(unfused, miss)
            job.repair_errors = tuple(self._errors)
            if repaired is None:
                stored = self._with_only_weights_low()
                return job.adopt(stored) if stored else self._give_up(miss, cause)
            fused = self._attempt(repaired)
        job.adopt(fused if fused.verdict.status != "failed" else self._with_fewer_fusions(fused))

    def _with_only_weights_low(self) -> Job | None:
        """With all arithmetic in fp32, if the target stores the weights of such nodes in 16 bits and that passes."""
        job, options = self.job, self.job.options
        if LowWeights.kind not in job.target.fusions or not options.fuse or options.lists_only or options.weights_only:
            return None
        low = (key(node) for node in job.planner.nodes if job.plan.decisions[key(node)].is_low)
        trial = self._attempt(self._holding(low, REPAIRED))
        is_smaller = any(each.op and each.kind == LowWeights.kind for each in trial.fusions.outcomes)
        return trial if is_smaller and trial.verdict.status != "failed" else None

    def _give_up(self, miss: Verdict, cause: str) -> None:
        """`miss` is the unfused model's, and tells where. The errors are those of the model that --force writes."""
        job = self.job
        if job.verdict.is_broken:
            return
        why = "; ".join(filter(None, (miss.why, cause)))
        job.verdict = replace(job.verdict, first_bad_tensor=miss.first_bad_tensor, why=why)

    def _attempt(self, constraints: Constraints, *, fuse: bool = True) -> Job:
        options = self.job.options if fuse else replace(self.job.options, fuse=False)
        trial = variant(self.job, options=options, constraints=constraints)
        trial.verdict = self.checker.check(trial.model)
        if trial.verdict.error is not None and _is_worth_converting(trial.plan, self.job.plan):
            self._errors.append(trial.verdict.error)
        return trial

    def _low_costs(self) -> dict[str, int]:
        """Of the 16-bit nodes that the user did not choose."""
        job, model = self.job, self.job.planner.model
        cost = elements_read(model) if job.options.weights_only else costs(model, job.constraints.ranges)
        decisions, chosen = job.plan.decisions, job.options.lists.chosen
        return {name: cost[name] for name, each in decisions.items() if each.is_low and each.op not in chosen}

    def _holding(self, names: Iterable[str], why: Refusal) -> Constraints:
        nodes = {key(node): node for node in self.job.planner.nodes}
        held = {origin.output: why for name in names for origin in stands_for(nodes[name])}
        return replace(self.job.constraints, held=held | dict(self.job.constraints.held))

    def _repaired(self, unfused: Job, miss: Verdict) -> tuple[Constraints | None, str]:
        """The constraints with which it passes, or else why there are none."""
        job, planner = self.job, self.job.planner
        holding = partial(self._holding, why=REPAIRED)

        @lru_cache(maxsize=1)
        def attempt(names: frozenset[str]) -> Job:
            return self._attempt(holding(names), fuse=False) if names else unfused

        kept = nodes_to_widen(
            planner.model,
            self._low_costs(),
            miss,
            check=lambda names: attempt(frozenset(names)).verdict,
            trace=lambda names: self.checker.trace(attempt(frozenset(names)).model),
        )
        cause = "nothing in the model can be 16-bit within the tolerance"
        if kept is not None:
            if _is_worth_converting(left := planner.plan(holding(kept).held), job.plan):
                return holding(kept), ""
            if any(each.rule == CASTS_COST_MORE.rule for each in left.heavy):
                cause = "the layers that can be 16-bit within the tolerance are too small to repay their Casts"
        return None, "" if job.options.lists.chosen else cause

    def _without(self, fused: Job, left_out: Iterable[Instance]) -> Job:
        return self._attempt(replace(fused.constraints, left_out=fused.constraints.left_out.union(left_out)))

    def _with_fewer_fusions(self, fused: Job) -> Job:
        without = partial(self._without, fused)
        every_kind, made = kinds(fused.target), [each.instance for each in fused.fusions.outcomes if each.op]
        if (unfused := without(map(Instance, every_kind))).verdict.status == "failed":
            return unfused
        return without(fusions_to_leave_out(every_kind, made, lambda each: without(each).verdict.status != "failed"))
