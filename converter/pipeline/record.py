"""All that is known about one finished conversion, for the result and the reports to draw on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import onnx_ir as ir

from ..check.reference import Criteria
from ..check.trials import Trial
from ..check.verdict import Verdict
from ..graph.metadata import DTYPE
from ..options import Options
from ..precision.plan import Constraints, Plan
from ..transforms.fuse import Fusions


@dataclass(frozen=True)
class Engine:
    """What came of building the result, for a target that is compiled."""

    status: Literal["built", "failed", "unbuilt"]
    """It has failed only if the original builds."""
    why: str = ""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    activation_bytes: int | None = None
    weight_bytes: int | None = None


@dataclass(frozen=True)
class Record:
    original: ir.Model
    """Normalised, unless it was a converted model."""
    prepared: ir.Model
    """Folded and rescaled, in fp32: the graph that the plan speaks of."""
    model: ir.Model
    plan: Plan
    verdict: Verdict
    notices: Sequence[str] = ()
    fusions: Fusions = field(default_factory=Fusions)
    constraints: Constraints = field(default_factory=Constraints)
    criteria: Criteria | None = None
    trials: Sequence[Trial] = ()
    """If the original was run."""
    engine: Engine | None = None

    @classmethod
    def unchanged(cls, model: ir.Model, options: Options, tolerance: float) -> Self:
        notice = f"The model was converted to {DTYPE.of(model)} already, and is unchanged. Start from its original."
        verdict = Verdict.unchecked(tolerance, "nothing was converted; check it with verify and its original")
        return cls(model, model, model, Plan(options, {}), verdict, [notice])
