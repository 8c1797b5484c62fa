"""Repeating a conversion from its plan. Nothing is decided again."""

from dataclasses import replace

import onnx_ir as ir

from .errors import CannotRunError, InputError
from .graph.nodes import key, walk
from .graph.save import Scratch
from .measure.checker import Checker, Criteria
from .measure.verdict import Verdict
from .plan.constants import Constants
from .plan.masks import find_masks
from .plan.plan import Plan
from .plan.rescale import apply_scales
from .plan_file import StoredPlan, digest, require_fit
from .progress import stage
from .record import Record
from .stages import build, prepare, seal


def replay(original: ir.Model, stored: StoredPlan, criteria: Criteria, *, check: bool, check_anew: bool) -> Record:
    """Convert a normalised model. If it is the plan's own, the plan's verdict stands, unless `check_anew` is set."""
    options = stored.plan.options
    with stage("Applying the plan"):
        model = original.clone()
        notices = prepare(model, options)
        require_fit(stored, model)
        apply_scales(model, stored.plan.scales)
        # Masks hold constants, whose names may differ from one export to the next.
        limits = {str(value.name): limit for value, limit in find_masks(model, options.low).limits.items()}
        plan = replace(stored.plan, mask_limits=limits)
        if not (is_same := digest(original) == stored.digest):
            _require_weights_fit(model, plan)
        built = build(model, plan)
    verdict = Verdict("unchecked", criteria.tolerance, why="the plan's verdict does not apply, and the check is off")
    if is_same and not check_anew:
        verdict = stored.verdict
    elif check:
        with Scratch() as scratch, stage("Checking"):
            try:
                checker = Checker(original, criteria, scratch)
                if (verdict := checker.check(built.model)).status == "failed":
                    verdict = checker.diagnose(built.model, verdict)
            except CannotRunError as error:
                verdict = replace(verdict, why=str(error))
    seal(built, verdict)
    return Record(original, model, built, verdict, notices)


def _require_weights_fit(model: ir.Model, plan: Plan) -> None:
    constants = Constants(plan.options.low)
    for node in walk(model.graph):
        for value in (node.inputs[index] for index in plan.decisions[key(node)].low_inputs):
            tensor = value.const_value if value is not None and value.name not in plan.mask_limits else None
            if value is not None and tensor is not None and (misfit := constants.misfit(tensor, node)):
                change = f"{value.name!r} is now {misfit} for {plan.options.dtype}"
                raise InputError(f"the plan does not fit: {change}; convert this model without --plan")
