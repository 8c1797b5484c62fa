"""The stages that change a model, grouped as the pipeline repeats them."""

from typing import NamedTuple

import onnx_ir as ir

from .errors import InputError
from .graph.marks import mark
from .graph.normalise import finish
from .graph.opset import raise_for_type, raise_opset
from .measure.verdict import Verdict
from .options import Options
from .patterns.fold import fold
from .patterns.fuse import OLDEST_RUNTIME, Fusion, fuse
from .patterns.simplify import simplify
from .patterns.units import write_units
from .plan.plan import Plan
from .plan.selection import mark_choices
from .rewrite.barrier import shield_norms
from .rewrite.rewriter import rewrite


class Built(NamedTuple):
    model: ir.Model
    plan: Plan
    fusions: list[Fusion]


def prepare(model: ir.Model, options: Options) -> list[str]:
    """Everything that is exact and needs no data, on a normalised model. Returns notices."""
    notices = []
    if options.opset is not None:
        if options.opset > (newest := options.kernels.max_opset):
            raise InputError(f"--opset {options.opset} is too new for {options.target}; choose {newest} or lower")
        raise_opset(model, options.opset)
    elif options.dtype == "bf16":
        notices += raise_for_type(model, options.kernels, options.dtype)
    mark_choices(model, options)
    if not options.lists_only:
        simplify(model)
        fold(model)
    return notices


def build(prepared: ir.Model, plan: Plan) -> Built:
    """The converted model. `prepared` is not changed, so that another plan can be tried on it."""
    model, options = prepared.clone(), plan.options
    rewrite(model, plan)
    fusions = fuse_if_asked(model, options)
    make_loadable(model, options)
    return Built(model, plan, fusions)


def fuse_if_asked(model: ir.Model, options: Options) -> list[Fusion]:
    return fuse(model, options.kernels, options.low) if options.fuse and not options.lists_only else []


def make_loadable(model: ir.Model, options: Options) -> None:
    write_units(model, options.kernels)
    shield_norms(model)
    finish(model)


def seal(built: Built, verdict: Verdict) -> None:
    """Mark the model as converted."""
    error = (
        "unchecked" if verdict.error is None else f"{verdict.error:.2g}" + " (failed)" * (verdict.status == "failed")
    )
    needs = [OLDEST_RUNTIME[each.op] for each in built.fusions if each.op in OLDEST_RUNTIME]
    mark(built.model, built.plan.options.dtype, built.plan.options.target, error, needs)


def runnable(prepared: ir.Model, options: Options) -> ir.Model:
    """A copy of a prepared model that a runtime can load."""
    model = prepared.clone()
    make_loadable(model, options)
    return model
