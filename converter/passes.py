"""The stages as onnx-ir passes, to compose with other passes.

`ConvertPass` is the whole conversion, check included. The other four are its static stages, in this order:
`PreparePass`, `PrecisionPass`, `FusePass`, `FinishPass`. Until the last, folded norms and GELUs are nodes of the
`amp_convert` domain, which no runtime loads.
"""

from collections.abc import Iterable
from copy import copy
from typing import Any

import onnx_ir as ir

from .api import convert_model, options_from
from .check.reference import Criteria
from .errors import InputError
from .files.load import load
from .graph.metadata import DTYPE
from .graph.notes import Note
from .options import DEFAULT_TOLERANCE
from .pipeline import stages, widening
from .pipeline.driver import PREPARE, run
from .pipeline.job import Job, Stage
from .precision.rules import Rule
from .transforms.normalise import normalise

__all__ = ["ConvertPass", "FinishPass", "FusePass", "PrecisionPass", "PreparePass"]

_JOB: Note[Job | None] = Note("amp_convert.job", None)


class ConvertPass(ir.passes.FunctionalPass):
    """Takes the arguments of `convert_model`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._arguments = arguments

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        converted = convert_model(model, **self._arguments)._job.model
        return ir.passes.PassResult(converted, modified=not DTYPE.of(model))


class PreparePass(ir.passes.FunctionalPass):
    """Normalise, simplify and fold, in fp32. Takes `convert_model`'s `dtype` to `opset`, for all four stages."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._options = options_from(**arguments)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if DTYPE.of(model := load(model)):
            return ir.passes.PassResult(model, modified=False)
        job = Job(model, model, self._options, Criteria(DEFAULT_TOLERANCE[self._options.dtype]))
        run(job, (stages.normalise, widening.widen, *PREPARE))
        _JOB.set(job.model.graph, job)
        return ir.passes.PassResult(job.model, modified=True)


class _LaterStage(ir.passes.InPlacePass):
    _steps: tuple[Stage, ...]
    _rules: tuple[Rule, ...] = ()

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if DTYPE.of(model):
            return ir.passes.PassResult(model, modified=False)
        if (job := copy(_JOB.of(model.graph))) is None:
            raise InputError(f"{type(self).__name__} needs a prepared model; run PreparePass first")
        normalise(model)  # Another pass may have added nodes, or made a copy.
        job.model, job.rules = model, self._rules
        run(job, self._steps)
        if (result := job.model) is not model:  # A stage went on with a copy.
            model.graph, model.ir_version, job.model = result.graph, result.ir_version, model
            model.metadata_props.update(result.metadata_props)
        _JOB.set(model.graph, job)
        return ir.passes.PassResult(model, modified=True)


class PrecisionPass(_LaterStage):
    """Plan by the lists and the safety rules, yours included, and insert the Casts."""

    _steps = (stages.study, stages.decide, stages.cast)

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        super().__init__()
        self._rules = tuple(rules)


class FusePass(_LaterStage):
    """Use the target's fused ops where a whole region is 16-bit."""

    _steps = (stages.fuse,)


class FinishPass(_LaterStage):
    """Write the folded nodes as ops that the target has, and mark the model as converted but unchecked."""

    _steps = (stages.finalize, stages.seal)
