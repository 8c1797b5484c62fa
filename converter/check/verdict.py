"""The outcome of a check, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ..errors import ToleranceError

GIVE_DATA = "give --data or --range, since the samples were generated and may be unlike your inputs"


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "unchecked"]
    tolerance: float
    errors: Mapping[str, float] = field(default_factory=dict)
    """By output: the relative L2 error. With the user's own metric, its one value under `metric`."""
    measured_on: str = ""
    chaotic: tuple[str, ...] = ()
    """Outputs that the original itself cannot hold within the tolerance, and so cannot be judged."""
    first_bad_tensor: str = ""
    why: str = ""
    """Why the model is unchecked, or what is wrong with the first bad tensor."""
    missing: tuple[str, ...] = ()
    """What `passed` would need besides, each with how to supply it."""
    holds_for: tuple[str, ...] = ()
    """The sizes and values that were tried, and how far beyond them nothing overflows."""
    remedies: tuple[str, ...] = ()
    """What to try after a miss, or where the samples hold heavy ops in fp32. The likeliest comes first."""
    unjudged: tuple[str, ...] = ()
    """The original's tensors that are computed in 16 bits, though no sample judged them."""
    cosine: Mapping[str, float] = field(default_factory=dict)
    """By output that holds embeddings: the least cosine between one of them and the original's."""
    top1: Mapping[str, float] = field(default_factory=dict)
    """By output that scores classes or tokens: the share of its rows whose top one is the original's."""
    overflow: Mapping[str, Any] = field(default_factory=dict)
    """From `verify`: what is proved about overflow. A conversion has this in its summary."""
    worst_stretch: float = field(default=0.0, compare=False, repr=False)
    """The error of the worst stretch of an output, which other inputs may reach. It fails nothing."""

    @classmethod
    def unchecked(cls, tolerance: float, why: str) -> Self:
        """With nothing compared."""
        return cls("unchecked", tolerance, why=why, missing=(why,))

    @property
    def is_broken(self) -> bool:
        """Whether the result does not even run."""
        return self.status == "failed" and not self.errors

    @property
    def is_refused(self) -> bool:
        """Whether it takes --force to write the result."""
        return self.status == "failed" or bool(self.unjudged)

    @property
    def error(self) -> float | None:
        """The largest error of the outputs that count."""
        return max((error for name, error in self.errors.items() if name not in self.chaotic), default=None)

    def require(self, *, passed: bool = False) -> None:
        """Raise ToleranceError if the result is refused or, with `passed`, if it did not pass."""
        if self.unjudged and self.status != "failed" and not passed:
            raise ToleranceError(f"the result could not be checked: {self.why}. Or convert it unchecked with --force")
        if passed and self.status == "unchecked":
            raise ToleranceError(f"a check is required, but {self.why}")
        if self.is_broken:
            raise ToleranceError(f"{self.why}. Keep the nodes at fault in fp32 with --exclude")
        if self.status != "failed":
            return
        name = max(self.errors, key=lambda name: (name not in self.chaotic, self.errors[name]))
        size = (
            f"is off by {self.errors[name]:.2g}"
            if self.errors[name] < float("inf")
            else "is not finite or has another shape"
        )
        where = f"; the first bad tensor is {self.first_bad_tensor!r}, which" if self.first_bad_tensor else ";"
        where = f"{where} {self.why}" if self.why else ""
        general = [] if "given" in self.measured_on else [GIVE_DATA]
        general.append("give a larger --tolerance")
        remedy = "; or ".join((*(self.remedies or general), "keep the result with --force"))
        raise ToleranceError(f"output {name!r} {size} (tolerance {self.tolerance:g}){where}. To mend it, {remedy}")
