"""The stages in order."""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from .errors import CannotRunError
from .graph.marks import marked_dtype
from .graph.nodes import HEAVY, operands
from .graph.normalise import normalise
from .graph.save import Scratch
from .measure.checker import Checker, Criteria
from .measure.repair import neighbours, repair
from .measure.verdict import Verdict
from .options import Options
from .plan.constants import Constants
from .plan.cost import costs
from .plan.plan import Plan, Ranges
from .plan.planner import Planner
from .plan.rescale import apply_scales, choose_scales, scaled_ranges
from .plan.rules import Rule
from .progress import stage
from .record import Record
from .stages import Built, build, prepare, runnable, seal


def convert(
    original: ir.Model, options: Options, criteria: Criteria, *, check: bool, rules: Iterable[Rule] = ()
) -> Record:
    verdict = Verdict("unchecked", criteria.tolerance, why="the check is off")
    if marked_dtype(original):
        return Record.unchanged(original, options, criteria.tolerance)
    with stage("Reading the graph"):
        normalise(original)
        model = original.clone()
        notices = prepare(model, options)
    with Scratch() as scratch:
        checker, ranges = None, {}
        if check:
            try:
                with stage("Running the original"):
                    checker = Checker(original, criteria, scratch)
                    tensors = {value.name for node in model.graph for value in (*operands(node), *node.outputs)}
                    ranges = checker.ranges(runnable(model, options), tensors)
            except CannotRunError as error:
                checker, verdict = None, replace(verdict, why=str(error))
        with stage("Planning"):
            constants = Constants(options.low)
            scales = {} if options.lists_only else choose_scales(model, ranges, constants)
            apply_scales(model, scales)
            planner = Planner(model, options, scaled_ranges(ranges, scales), constants, rules)
            built = build(model, replace(planner.plan(), scales=scales))
        if checker is not None:
            built, verdict = _check(built, planner, checker, ranges, notices)
    seal(built, verdict)
    return Record(
        original,
        model,
        built,
        verdict,
        notices,
        ranges,
        replace(criteria, samples=checker.samples) if checker else None,
    )


def _check(
    built: Built, planner: Planner, checker: Checker, ranges: Ranges, notices: list[str]
) -> tuple[Built, Verdict]:
    """Check the model as it will be written. On a miss, repair it unfused, then fuse and compare once more."""
    model, first = planner.model, built.plan

    def rebuilt(repairs: Iterable[str], *, fuse: bool) -> Built:
        options = replace(first.options, fuse=fuse and first.options.fuse)
        return build(model, replace(planner.plan(repairs), options=options, scales=first.scales))

    with stage("Checking"):
        if (verdict := checker.attempt(built.model)).status == "passed":
            return built, verdict
        unfused = rebuilt((), fuse=False)
        if (plain_verdict := checker.attempt(unfused.model) if built.fusions else verdict).status == "failed":
            plain_verdict = checker.diagnose(unfused.model, plain_verdict)
    if plain_verdict.status == "failed" and not first.options.lists_only:
        low = [
            name for name, each in first.decisions.items() if each.is_low and each.op not in first.options.lists.chosen
        ]
        suspects = neighbours(model, plain_verdict.first_bad_tensor)
        kept = repair(
            low, suspects, costs(model, ranges), lambda kept: checker.attempt(rebuilt(kept, fuse=False).model)
        )
        # A model with no heavy op left in 16 bits is no conversion.
        if kept is not None and _has_low_heavy_op((repaired := rebuilt(kept, fuse=False)).plan) == _has_low_heavy_op(
            first
        ):
            with stage("Checking"):
                fused = rebuilt(kept, fuse=True)
                if (verdict := checker.attempt(fused.model)).status == "passed":
                    return fused, verdict
                unfused, plain_verdict = repaired, checker.attempt(repaired.model)
    if plain_verdict.status == "failed":
        return built, plain_verdict
    if plain_verdict.status == "passed":
        notices.append("The fusions were left out: with them the model did not pass its check.")
    return unfused, plain_verdict


def _has_low_heavy_op(plan: Plan) -> bool:
    return any(each.is_low and each.op in HEAVY for each in plan.decisions.values())
