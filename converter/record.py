"""All that is known about one conversion, for the result and the reports to draw on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import onnx_ir as ir

from .graph.marks import marked_dtype
from .measure.checker import Criteria
from .measure.verdict import Verdict
from .options import Options
from .plan.plan import Plan, Ranges
from .stages import Built


@dataclass(frozen=True)
class Record:
    original: ir.Model
    """Normalised, unless it was a converted model."""
    prepared: ir.Model
    """Folded and rescaled, in fp32: the graph that the plan speaks of."""
    built: Built
    verdict: Verdict
    notices: Sequence[str] = ()
    ranges: Ranges = field(default_factory=dict)
    """Before rescaling."""
    criteria: Criteria | None = None
    """With the samples that were used, if the original was run."""

    @classmethod
    def unchanged(cls, model: ir.Model, options: Options, tolerance: float) -> Self:
        notice = f"The model was converted to {marked_dtype(model)} already, and is unchanged. Start from its original."
        verdict = Verdict("unchecked", tolerance, why="nothing was converted")
        return cls(model, model, Built(model, Plan(options, {}), []), verdict, [notice])
