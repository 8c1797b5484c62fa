"""Sizes that a converted model cannot take, though its original can. They are stored in its metadata."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import InputError

# A factor, and the input axes that it is multiplied by.
Term = tuple[int, tuple[tuple[str, int], ...]]


class SizeLimit(NamedTuple):
    """On the batch of a fused op."""

    most: int
    terms: tuple[Term, ...]
    """The batch is their sum. Empty if it does not follow from the inputs' shapes."""
    below_sm: int = 0
    """If set, it holds only on cards below this compute capability."""

    @property
    def subject(self) -> str:
        products = (
            [*[str(factor)] * (factor != 1 or not axes), *(f"axis {axis} of {name!r}" for name, axis in axes)]
            for factor, axes in self.terms
        )
        return " + ".join(map(" x ".join, products)) or "the batch of a fused op"

    @property
    def bound(self) -> str:
        return str(self.most) + f" below sm{self.below_sm}" * bool(self.below_sm)

    def size(self, shapes: Mapping[str, Sequence[int]]) -> int:
        def length(name: str, axis: int) -> int:
            return shapes[name][axis] if axis < len(shapes.get(name, ())) else 0

        return sum(factor * math.prod(length(*each) for each in axes) for factor, axes in self.terms)


def describe(*limits: SizeLimit) -> str:
    bounds = defaultdict(list)
    for limit in limits:
        bounds[limit.subject].append(limit.bound)
    return "; ".join(f"{subject} may be at most {', or '.join(each)}" for subject, each in bounds.items())


def dump_limits(limits: Sequence[SizeLimit]) -> str:
    return json.dumps([each._asdict() for each in limits], separators=(",", ":"))


def parse_limits(text: str) -> list[SizeLimit]:
    def term(factor: int, axes: list[tuple[str, int]]) -> Term:
        return int(factor), tuple((str(name), abs(int(axis))) for name, axis in axes)

    try:
        return [
            SizeLimit(int(each["most"]), tuple(term(*part) for part in each["terms"]), int(each["below_sm"]))
            for each in json.loads(text)
        ]
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError("the size limits in the model's metadata are damaged; convert its original again") from error
