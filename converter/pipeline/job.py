"""One conversion, as the stages hand it on and as the reports read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from ..analysis.bounds import Bounds
from ..check.checker import Checker
from ..check.edges import Edges
from ..check.overflow import Proof, premises, prove
from ..check.reference import Criteria
from ..check.trials import Trial
from ..check.verdict import Verdict
from ..errors import CannotRunError
from ..files.save import Scratch
from ..options import DEFAULT_TOLERANCE, Options
from ..precision.fit import ConstantFit
from ..precision.plan import Constraints, Plan
from ..precision.planner import Planner
from ..precision.rules import Rule
from ..targets import TARGETS, Target
from ..transforms.fuse import Fusions
from .plan_file import StoredPlan


@dataclass(frozen=True)
class Engine:
    """What came of building the result, for a target that is compiled."""

    status: Literal["built", "failed", "unbuilt"]
    """It has failed only if the original builds."""
    why: str = ""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    activation_bytes: int | None = None
    weight_bytes: int | None = None


@dataclass
class Job:
    original: ir.Model
    """The first stage normalises it, and no other changes it."""
    model: ir.Model
    """The one that the stages change."""
    options: Options
    criteria: Criteria
    rules: Sequence[Rule] = ()
    scratch: Scratch | None = None
    """Where the check writes. With none, the check is off."""
    stored: StoredPlan | None = None
    """The plan to repeat."""
    check_anew: bool = False
    """Whether the criteria are other than that plan's."""

    constraints: Constraints = field(default_factory=Constraints)
    notices: tuple[str, ...] = ()
    fusions: Fusions = field(default_factory=Fusions)
    checker: Checker | None = None
    edges: Edges = field(default_factory=Edges)
    engine: Engine | None = None
    repair_errors: tuple[float, ...] = ()
    """After a repair: the error before it, then that of each attempt that left enough in 16 bits."""
    is_check_off: bool = False
    """Whether the user turned it off."""
    fits: dict[str, ConstantFit] = field(default_factory=dict)
    """By type. Variants share it, so that each constant is read once."""
    trials: Sequence[Trial] = ()
    """What the result was checked on, once the job is done."""
    _proof: Proof | None = None
    _planned_bounds: tuple[ir.Model, Bounds] | None = None
    prepared: ir.Model = field(init=False)
    """Canonicalized and rescaled, in fp32: the graph that the plan speaks of."""
    planner: Planner = field(init=False)
    plan: Plan = field(init=False)
    verdict: Verdict = field(init=False)

    def __post_init__(self) -> None:
        self.prepared, self.plan = self.model, Plan(self.options, {})
        self.leave_unchecked("the check is off; leave out --no-check, or give --data with --lists-only")

    @property
    def target(self) -> Target:
        """Less the fusions and attention ops that tuning left out."""
        target, without = TARGETS[self.options.target], self.options.without
        fusions = tuple(kind for kind in target.fusions if kind not in without)
        attention = tuple(form for form in target.attention if form.op not in without)
        return replace(target, fusions=fusions, attention=attention) if without else target

    @property
    def has_default_tolerance(self) -> bool:
        """One of the user's own is taken at its word, and gets no margin."""
        return self.criteria.tolerance == DEFAULT_TOLERANCE[self.options.dtype]

    @property
    def constants(self) -> ConstantFit:
        return self.fits.setdefault(self.options.dtype, ConstantFit(self.options.low))

    @property
    def proof(self) -> Proof:
        """For the finished model."""
        if self._proof is None or self._proof.model is not self.model:
            ranges = self.criteria.ranges or self.constraints.input_ranges
            self._proof = prove(self.original, self.model, self.target, ranges)
        return self._proof

    @property
    def planned_bounds(self) -> Bounds:
        """Of the graph that the plan speaks of."""
        if self._planned_bounds is None or self._planned_bounds[0] is not self.prepared:
            given = premises(self.proof.ranges, self.proof.masks)
            self._planned_bounds = self.prepared, Bounds(self.prepared, self.target, given)
        return self._planned_bounds[1]

    def adopt(self, variant: "Job") -> None:
        """Go on with a variant in place of this job."""
        vars(self).update(vars(variant))

    def leave_unchecked(self, why: str) -> None:
        self.verdict = Verdict.unchecked(self.criteria.tolerance, why)

    def start_checker(self) -> Checker | None:
        """Run the original. None if the check is off, or cannot be made here."""
        self.checker = None
        try:
            if self.scratch is not None:
                self.checker = Checker(self.original, self.criteria, self.scratch)
        except CannotRunError as error:
            self.leave_unchecked(str(error))
        return self.checker


Stage = Callable[[Job], None]
