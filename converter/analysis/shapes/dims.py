"""The size of an axis: a whole number, or a polynomial in unknown sizes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

Term: TypeAlias = tuple[tuple[int, ...], int]  # the unknowns that are multiplied, and their factor


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A polynomial that is not constant. Unknowns are numbered and never negative. Equal means provably equal."""

    terms: tuple[Term, ...]

    @property
    def unknown(self) -> int | None:
        """The unknown's number, if the polynomial is just one unknown."""
        (unknowns, factor), *others = self.terms
        return unknowns[0] if not others and factor == 1 and len(unknowns) == 1 else None

    def __add__(self, other: "Dim") -> "Dim":
        return _collect([*self.terms, *terms(other)])

    def __mul__(self, other: "Dim") -> "Dim":
        return _collect((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms(other))

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Symbolic
Dims: TypeAlias = tuple[Dim, ...]


def symbol(number: int) -> Symbolic:
    return Symbolic((((number,), 1),))


def terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Symbolic) else (((), int(dim)),)


def unknowns(dim: Dim) -> list[int]:
    return [each for numbers, _ in terms(dim) for each in numbers]


def _collect(parts: Iterable[Term]) -> Dim:
    factors: defaultdict[tuple[int, ...], int] = defaultdict(int)
    for numbers, factor in parts:
        factors[numbers] += factor
    kept = tuple(sorted(term for term in factors.items() if term[1]))
    return Symbolic(kept) if kept and kept[-1][0] else factors[()]


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def substitute(dim: Dim, meaning: Callable[[int], Dim]) -> Dim:
    """The size with each unknown replaced by what it means."""
    return sum(product(map(meaning, numbers)) * factor for numbers, factor in terms(dim))


def is_size(dim: Dim) -> bool:
    """Whether it can never be negative."""
    return all(factor >= 0 for _, factor in terms(dim))


def is_unwieldy(dim: Dim) -> bool:
    """Polynomials must stay small, or a long chain of nodes would take quadratic time."""
    return len(unknowns(dim)) > 16 or any(abs(factor) >= 1 << 63 for _, factor in terms(dim))


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The exact quotient, if there is one."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor

    def leading(dim: Dim) -> Term:
        return max(terms(dim), key=lambda term: (len(term[0]), term[0]))

    below, scale = leading(divisor)
    quotient: Dim = 0
    while dividend != 0:
        above, factor = leading(dividend)
        if factor % scale or any(above.count(each) < below.count(each) for each in below):
            return None
        rest = list(above)
        for each in below:
            rest.remove(each)
        step = _collect([(tuple(rest), factor // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient
