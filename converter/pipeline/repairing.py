"""Making a job that missed its check pass: repair it unfused, then fuse it again."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial

from ..check.checker import Checker
from ..check.margin import (
    is_past_half,
)
from ..check.repair import fusions_to_leave_out, nodes_to_widen
from ..check.verdict import Verdict
from ..graph.nodes import key
from ..precision.cost import CASTS_COST_MORE, costs
from ..precision.plan import REPAIRED, UNJUDGED, Constraints, Plan, Refusal
from ..precision.weights_only import elements_read
from ..transforms.driver import Instance
from ..transforms.fuse import kinds
from ..transforms.fuse.low_weights import LowWeights
from .driver import variant
from .job import Job
from .stages import LATER_OPSET


def _is_worth_converting(left: Plan, planned: Plan) -> bool:
    """A model with no heavy op left in 16 bits is no conversion."""
    return left.low_heavy_ops > 0 if planned.low_heavy_ops else any(each.is_low for each in left.decisions.values())


class Repair:
    def __init__(self, job: Job, checker: Checker) -> None:
        self.job, self.checker = job, checker
        self._errors: list[float] = []

    def mend(self) -> None:
        """If nothing passes, the job keeps its model, with a verdict that refuses it."""
        job = self.job
        self._mend_miss()
        if (
            job.has_default_tolerance
            and is_past_half(job.verdict)
            and (wider := self.checker.with_more_samples()) is not None
        ):
            job.checker = self.checker = wider
            job.verdict = wider.check(job.model)
            self._mend_miss()

    def hold_unjudged(self) -> None:
        """The verdict goes on saying what evidence is lacking."""
        job = trial = self.job
        while fresh := [name for name in trial.verdict.unjudged if name not in trial.constraints.held]:
            held = dict.fromkeys(fresh, UNJUDGED) | dict(trial.constraints.held)
            if not _is_worth_converting(job.planner.plan(held), job.plan):
                return
            trial = self.attempt(replace(job.constraints, held=held))
            Repair(trial, self.checker)._mend_miss()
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
            job.adopt(self.attempt(kept))
            return self._mend_miss()
        unfused = self.attempt(job.constraints, fuse=False) if job.fusions.outcomes else job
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
            fused = self.attempt(repaired)
        job.adopt(fused if fused.verdict.status != "failed" else self._with_fewer_fusions(fused))

    def _with_only_weights_low(self) -> Job | None:
        """With all arithmetic in fp32, if the target stores the weights of such nodes in 16 bits and that passes."""
        job, options = self.job, self.job.options
        if LowWeights.kind not in job.target.fusions or not options.fuse or options.lists_only or options.weights_only:
            return None
        low = (key(node) for node in job.planner.nodes if job.plan.decisions[key(node)].is_low)
        trial = self.attempt(self.holding(low, REPAIRED))
        is_smaller = any(each.op and each.kind == LowWeights.kind for each in trial.fusions.outcomes)
        return trial if is_smaller and trial.verdict.status != "failed" else None

    def _give_up(self, miss: Verdict, cause: str) -> None:
        """`miss` is the unfused model's, and tells where. The errors are those of the model that --force writes."""
        job = self.job
        if job.verdict.is_broken:
            return
        why = "; ".join(filter(None, (miss.why, cause)))
        job.verdict = replace(job.verdict, first_bad_tensor=miss.first_bad_tensor, why=why)

    def attempt(self, constraints: Constraints, *, fuse: bool = True) -> Job:
        options = self.job.options if fuse else replace(self.job.options, fuse=False)
        trial = variant(self.job, options=options, constraints=constraints)
        trial.verdict = self.checker.check(trial.model)
        if trial.verdict.error is not None and _is_worth_converting(trial.plan, self.job.plan):
            self._errors.append(trial.verdict.error)
        return trial

    def low_costs(self) -> dict[str, int]:
        """Of the 16-bit nodes that the user did not choose."""
        job, model = self.job, self.job.planner.model
        cost = elements_read(model) if job.options.weights_only else costs(model, job.constraints.ranges)
        decisions, chosen = job.plan.decisions, job.options.lists.chosen
        return {name: cost[name] for name, each in decisions.items() if each.is_low and each.op not in chosen}

    def holding(self, names: Iterable[str], why: Refusal) -> Constraints:
        nodes = {key(node): node for node in self.job.planner.nodes}
        return self.job.constraints.holding((nodes[name] for name in names), why)

    def _repaired(self, unfused: Job, miss: Verdict) -> tuple[Constraints | None, str]:
        """The constraints with which it passes, or else why there are none."""
        job, planner = self.job, self.job.planner
        holding = partial(self.holding, why=REPAIRED)

        @lru_cache(maxsize=1)
        def attempt(names: frozenset[str]) -> Job:
            return self.attempt(holding(names), fuse=False) if names else unfused

        kept = nodes_to_widen(
            planner.model,
            self.low_costs(),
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
        return self.attempt(replace(fused.constraints, left_out=fused.constraints.left_out.union(left_out)))

    def _with_fewer_fusions(self, fused: Job) -> Job:
        without = partial(self._without, fused)
        every_kind, made = kinds(fused.target), [each.instance for each in fused.fusions.outcomes if each.op]
        if (unfused := without(map(Instance, every_kind))).verdict.status == "failed":
            return unfused
        return without(fusions_to_leave_out(every_kind, made, lambda each: without(each).verdict.status != "failed"))
