"""The check stage: compare the model as it will be written. On a miss, repair it unfused, then fuse it again."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .graph.nodes import HEAVY
from .measure.checker import Checker
from .measure.repair import neighbours, repair
from .measure.verdict import Verdict
from .plan.cost import costs
from .plan.plan import Plan, Ranges
from .plan.planner import Planner
from .progress import stage
from .stages import Built, build


class Checked(NamedTuple):
    built: Built
    verdict: Verdict
    notices: tuple[str, ...] = ()


def check_and_repair(first: Built, planner: Planner, checker: Checker, ranges: Ranges) -> Checked:
    """If nothing passes, the first model comes back, with its failure."""
    model, plan = planner.model, first.plan

    def attempt(repairs: Iterable[str], *, fuse: bool) -> Checked:
        options = replace(plan.options, fuse=fuse and plan.options.fuse)
        built = build(model, replace(planner.plan(repairs), options=options, scales=plan.scales))
        return Checked(built, checker.attempt(built.model))

    with stage("Checking"):
        if (verdict := checker.attempt(first.model)).status == "passed":
            return Checked(first, verdict)
        if (unfused := attempt((), fuse=False)).verdict.status != "failed":
            return _without_fusions(unfused)
        failure = Checked(first, checker.diagnose(unfused.built.model, unfused.verdict))
    if plan.options.lists_only:
        return failure

    low = [name for name, each in plan.decisions.items() if each.is_low and each.op not in plan.options.lists.chosen]
    suspects = neighbours(model, failure.verdict.first_bad_tensor)
    kept = repair(low, suspects, costs(model, ranges), lambda repairs: attempt(repairs, fuse=False).verdict)
    # A model with no heavy op left in 16 bits is no conversion.
    if kept is None or _has_low_heavy_op(planner.plan(kept)) != _has_low_heavy_op(plan):
        return failure
    with stage("Checking"):
        fused = attempt(kept, fuse=True)
        return fused if fused.verdict.status == "passed" else _without_fusions(attempt(kept, fuse=False))


def _without_fusions(unfused: Checked) -> Checked:
    notice = "The fusions were left out: with them the model did not pass its check."
    return unfused._replace(notices=(notice,)) if unfused.verdict.status == "passed" else unfused


def _has_low_heavy_op(plan: Plan) -> bool:
    return any(each.is_low and each.op in HEAVY for each in plan.decisions.values())
