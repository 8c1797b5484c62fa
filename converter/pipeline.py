"""The stages in order."""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from .check import check_and_repair
from .errors import CannotRunError
from .graph.nodes import operands
from .graph.save import Scratch
from .measure.checker import Checker, Criteria
from .measure.verdict import Verdict
from .options import Options
from .plan.constants import Constants
from .plan.planner import Planner
from .plan.rescale import apply_scales, choose_scales, scaled_ranges
from .plan.rules import Rule
from .progress import stage
from .record import Record
from .stages import build, prepare, runnable, seal


def convert(
    original: ir.Model, options: Options, criteria: Criteria, *, check: bool, rules: Iterable[Rule] = ()
) -> Record:
    """Convert a normalised model, which is not changed."""
    with stage("Folding"):
        model = original.clone()
        notices = prepare(model, options)
    checker, ranges, verdict = None, {}, Verdict("unchecked", criteria.tolerance, why="the check is off")
    with Scratch() as scratch:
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
            built, verdict, more = check_and_repair(built, planner, checker, ranges)
            notices += more
    seal(built, verdict)
    used = replace(criteria, samples=checker.samples) if checker else None
    return Record(original, model, built, verdict, notices, ranges, used)
