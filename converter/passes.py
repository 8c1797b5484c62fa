"""The stages as onnx-ir passes, to compose with other passes.

`ConvertPass` is the whole conversion, check included. The other four are its static stages, in this order:
`PreparePass`, `PrecisionPass`, `FusePass`, `FinishPass`. Until the last, folded norms and GELUs are nodes of the
`amp_convert` domain, which no runtime loads.
"""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from . import stages
from .api import convert_model, options_from
from .errors import InputError
from .graph.load import load
from .graph.marks import marked_dtype
from .graph.normalise import normalise
from .measure.verdict import Verdict
from .options import DEFAULT_TOLERANCE, Options
from .plan.constants import Constants
from .plan.plan import Plan
from .plan.planner import Planner
from .plan.rules import Rule
from .rewrite.rewriter import rewrite

__all__ = ["ConvertPass", "FinishPass", "FusePass", "PrecisionPass", "PreparePass"]

_OPTIONS, _FUSIONS = "amp_convert.options", "amp_convert.fusions"


class ConvertPass(ir.passes.FunctionalPass):
    """Takes the arguments of `convert_model`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._arguments = arguments

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        converted = convert_model(model, **self._arguments)._record.built.model
        return ir.passes.PassResult(converted, modified=not marked_dtype(model))


class PreparePass(ir.passes.FunctionalPass):
    """Normalise, simplify and fold, in fp32. Takes `convert_model`'s `dtype` to `opset`, for all four stages."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._options = options_from(**arguments)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model = load(model)
        if not marked_dtype(model):
            normalise(model)
            stages.prepare(model, self._options)
            model.graph.meta[_OPTIONS] = self._options
        return ir.passes.PassResult(model, modified=not marked_dtype(model))


class _LaterStage(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if marked_dtype(model):
            return ir.passes.PassResult(model, modified=False)
        if _OPTIONS not in model.graph.meta:
            raise InputError(f"{type(self).__name__} needs a prepared model; run PreparePass first")
        normalise(model)  # Another pass may have added nodes.
        self._apply(model, model.graph.meta[_OPTIONS])
        return ir.passes.PassResult(model, modified=True)

    def _apply(self, model: ir.Model, options: Options) -> None:
        raise NotImplementedError


class PrecisionPass(_LaterStage):
    """Plan by the lists and the safety rules, yours included, and insert the Casts."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        super().__init__()
        self._rules = tuple(rules)

    def _apply(self, model: ir.Model, options: Options) -> None:
        rewrite(model, Planner(model, options, {}, Constants(options.low), self._rules).plan())


class FusePass(_LaterStage):
    """Use the target's fused ops where a whole region is 16-bit."""

    def _apply(self, model: ir.Model, options: Options) -> None:
        model.graph.meta[_FUSIONS] = stages.fuse_if_asked(model, options)


class FinishPass(_LaterStage):
    """Write the folded nodes as ops that the target has, and mark the model as converted but unchecked."""

    def _apply(self, model: ir.Model, options: Options) -> None:
        stages.make_loadable(model, options)
        built = stages.Built(model, Plan(options, {}), model.graph.meta.get(_FUSIONS, []))
        stages.seal(built, Verdict("unchecked", DEFAULT_TOLERANCE[options.dtype]))
