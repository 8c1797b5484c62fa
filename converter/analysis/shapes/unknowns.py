"""The unknown sizes of a model, and what the graph proves about them.

Exports often give one name to axes that differ, such as the source and target lengths of a translation model. So
each input axis starts as its own unknown, and two of one name become equal only when they meet on one axis.
"""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping

from .dims import Dim, Symbolic, divide, is_size, is_unwieldy, substitute, symbol, terms, unknowns


class Unknowns:
    def __init__(self) -> None:
        self.count = 0
        self.settled = False  # Once the model has been read, new nodes prove nothing more.
        self._bound: MutableMapping[int, Dim] = {}
        self._first_named: dict[str, Symbolic] = {}
        self._namesake: dict[int, Symbolic] = {}
        self._results: MutableMapping[Hashable, Symbolic] = {}
        self._scopes: dict[Hashable, tuple[MutableMapping[int, Dim], MutableMapping[Hashable, Symbolic]]] = {}
        self._covers: dict[Dim, frozenset[Dim]] = {}
        self._wished: dict[Dim, Dim] = {}
        self._may_be_one: set[Dim] = set()
        self._ends: dict[Dim, Dim] = {}  # The first or last element of an axis, which is missing only if that is empty.
        self._quotients: dict[Dim, tuple[Dim, int]] = {}
        self.least: dict[int, int] = {}  # By unknown: the least that it can be, where that is above 0.
        self.lacked_bound = False  # Whether a size was given up because it might be negative.

    def begin(self, graph: Hashable, parent: Hashable) -> None:
        """Start a graph's facts. A body's hold only while it runs: the other branch may get dummy inputs."""
        outer = self._scopes.get(parent)
        self._scopes[graph] = ({}, {}) if outer is None else (ChainMap({}, outer[0]), ChainMap({}, outer[1]))
        self.enter(graph)

    def enter(self, graph: Hashable) -> None:
        self._bound, self._results = self._scopes[graph]

    def fresh(self, name: str | None = None) -> Symbolic:
        dim = symbol(self.count)
        if name:
            self._namesake[self.count] = self._first_named.setdefault(name, dim)
        self.count += 1
        return dim

    def result(self, *formula: Hashable) -> Symbolic:
        """The size that a formula gives, where no polynomial can say it."""
        if formula not in self._results:
            self._results[formula] = self.fresh()
        return self._results[formula]

    def quotient(self, dividend: Dim, divisor: int) -> Dim:
        """The floor of a quotient that is not negative. One that is taken in steps equals the one taken at once."""
        offset = dict(terms(dividend)).get((), 0)
        if (whole := divide(dividend - offset, divisor)) is not None and is_size(whole + offset // divisor):
            return whole + offset // divisor
        if (inner := self._quotients.get(dividend - offset)) is not None and inner[1] * divisor < 1 << 31:
            dividend, divisor = inner[0] + offset * inner[1], inner[1] * divisor
        dim = self.result("Div", dividend, divisor)
        self._quotients[dim] = dividend, divisor
        if isinstance(lowest := substitute(dividend, lambda number: self.least.get(number, 0)), int) and lowest > 0:
            self.require_at_least(dim, lowest // divisor * self.is_never_negative(dividend))
        return self.resolve(dim)

    def is_never_negative(self, dim: Dim) -> bool:
        found = is_size(substitute(dim, lambda number: symbol(number) + self.least.get(number, 0)))
        self.lacked_bound |= not found
        return found

    def require_at_least(self, dim: Dim, least: int) -> None:
        """Note that the model fails unless an unknown, plus a number, is so large."""
        offset = dict(terms(dim)).get((), 0)
        if not isinstance(bare := dim - offset, Symbolic) or bare.unknown is None:
            return
        if least - offset > self.least.get(bare.unknown, 0):
            self.least[bare.unknown] = least - offset
            if bare in self._quotients:
                dividend, divisor = self._quotients[bare]
                self.require_at_least(dividend, (least - offset) * divisor)

    def clipped(self, wished: Dim, length: Dim, *bounds: Dim) -> Symbolic:
        """The length of a slice: `wished`, unless the axis, of that length, ends before that."""
        dim = self.result("Slice", length, *bounds)
        if not (isinstance(length, int) and length > 1):
            self._may_be_one.add(dim)
        self._wished[dim] = wished
        if wished == 1 and bounds[0] in (0, -1):
            self._ends[dim] = length
        return dim

    def unclipped(self, dim: Dim) -> Dim:
        """The length that a slice asked for. Any other size is returned as it is."""
        return self.resolve(self._wished.get(dim, dim))

    def unless_one(self, dim: Dim) -> Dim:
        """Like `unclipped`, but not for a slice of an axis that may have one element, which would be broadcast."""
        return dim if dim in self._may_be_one else self.unclipped(dim)

    def resolve(self, dim: Dim) -> Dim:
        """The size in terms of unknowns that are still free."""
        while isinstance(dim, Symbolic) and any(each in self._bound for each in unknowns(dim)):
            number = dim.unknown
            if number is not None:
                dim = self._follow(number)
            if isinstance(dim, Symbolic):
                dim = substitute(dim, self._follow)
        return dim

    def _follow(self, number: int) -> Dim:
        path, dim = [], self._bound.get(number, symbol(number))
        while isinstance(dim, Symbolic) and dim.unknown is not None and dim.unknown in self._bound:
            path.append(number)
            number, dim = dim.unknown, self._bound[dim.unknown]
        self._bound.update(dict.fromkeys(path, dim))
        return dim

    def equate(self, a: Dim, b: Dim) -> Dim:
        """Note that the model fails unless two sizes are equal."""
        a, b = self.resolve(a), self.resolve(b)
        if a == b or self.meet(a, b):
            return self.resolve(a)
        for one, other in sorted([(a, b), (b, a)], key=lambda pair: -max(unknowns(pair[0]), default=-1)):
            number = one.unknown if isinstance(one, Symbolic) else None
            # Binding only to older unknowns rules out cycles.
            if number is not None and not self.settled and number > max(unknowns(other), default=-1):
                self._bound[number] = other
                return other
        return b if isinstance(b, int) else a

    def meet(self, a: Dim, b: Dim) -> bool:
        """Whether two sizes that meet on one axis are equal, given the names of the inputs' axes."""
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a, int) or isinstance(b, int) or a == b:
            return a == b
        if self.settled or self._by_name(a) != self._by_name(b):
            return False
        left, right = set(unknowns(a)), set(unknowns(b))
        for one in sorted(left - right):
            twins = [each for each in right - left if self._namesake.get(each) == self._namesake.get(one)]
            if len(twins) == 1 and one not in self._bound and twins[0] not in self._bound:
                self._bound[max(one, twins[0])] = symbol(min(one, twins[0]))
        return self.resolve(a) == self.resolve(b)

    def _by_name(self, dim: Dim) -> Dim:
        return substitute(dim, lambda number: self._namesake.get(number) or symbol(number))

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == 1 or b == 1 or a == b:
            return b if a == 1 else a
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        for one, other in ((a, b), (b, a)):
            if self.meet(self._ends.get(other) or self.unclipped(other), one):
                return self.resolve(one)
        covers = [frozenset(map(self.resolve, self._covers.get(dim, [dim]))) for dim in (a, b)]
        both = covers[0] | covers[1]
        if both in covers:
            return a if both == covers[0] else b
        dim = self.result("broadcast", both)
        if len(both) <= 8:
            self._covers[dim] = both
        return self.resolve(dim)

    def tame(self, dim: Dim | None) -> Dim:
        return self.fresh() if dim is None or (isinstance(dim, Symbolic) and is_unwieldy(dim)) else dim
