"""The unknown sizes of a model, and what the graph proves about them.

Exports often give one name to axes that differ, such as the source and target lengths of a translation model. So
each input axis starts as its own unknown, and two become equal where the model fails unless they are.

Two that meet in a broadcast are equal unless one is 1. Attention cannot be fused without ruling that out, so a caller
may assume it of two axes of one name, or of two caches under one mask. These are listed, for the result to enforce.
"""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping

from .dims import Dim, Symbolic, divide, is_size, is_unwieldy, product, substitute, symbol, terms, unknowns


class Unknowns:
    def __init__(self, *, may_assume: bool = False) -> None:
        self.count, self._may_assume = 0, may_assume
        self.assumed: dict[tuple[Hashable, int, int, bool], None] = {}
        """In which graph an unknown was taken to equal which other, and whether it may be 1 instead."""
        self.broadcast_rows: set[int] = set()
        """The batch axes that may be 1 beside a larger namesake, as that of positions which all rows share."""
        self._graph: Hashable = None
        self._pasts: dict[Dim, Dim] = {}  # By the length of a cache that has grown: what was added to it.
        self._masks: dict[Dim, Dim] = {}  # By a length: the first of a grown cache that it was broadcast with.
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
        self._graph, (self._bound, self._results) = graph, self._scopes[graph]

    def fresh(self, name: str | None = None) -> Symbolic:
        dim = symbol(self.count)
        self.name(dim, name)
        self.count += 1
        return dim

    def name(self, dim: Dim | None, name: str | None) -> None:
        if name and isinstance(dim, Symbolic) and dim.unknown is not None:
            self._namesake[dim.unknown] = self._first_named.setdefault(name, dim)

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

    def clipped(self, wished: Dim, length: Dim, *bounds: Dim) -> Dim:
        """The length of a slice: `wished`, unless the axis, of that length, ends before that."""
        if wished in (grown := set(map(self.resolve, self._pasts))):  # A layer cuts the mask to its own keys.
            self.meet(length if length in grown else self._masks.setdefault(length, wished), wished)
            wished, length = self.resolve(wished), self.resolve(length)
            if wished == length and bounds[0] == 0:
                return wished
            bounds = tuple(map(self.resolve, bounds))
        dim = self.result("Slice", length, *bounds)
        if not (isinstance(length, int) and isinstance(bounds[0], int) and length - max(bounds[0], 0) > 1):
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
        if a == b:
            return a
        if shared := set(terms(a)) & set(terms(b)):  # As in `past + new` on both sides.
            common = sum(product(map(symbol, numbers)) * factor for numbers, factor in shared)
            if common != 0:
                return self.equate(a - common, b - common) + common
        for one, other in sorted([(a, b), (b, a)], key=lambda pair: -max(unknowns(pair[0]), default=-1)):
            number = one.unknown if isinstance(one, Symbolic) else None
            # Binding only to older unknowns rules out cycles.
            if number is not None and not self.settled and number > max(unknowns(other), default=-1):
                self._bind(number, other)
                return other
        return b if isinstance(b, int) else a

    def _bind(self, number: int, dim: Dim) -> None:
        self._bound[number] = dim
        if number not in self.broadcast_rows:
            self.broadcast_rows.difference_update(unknowns(dim))

    def meet(self, a: Dim, b: Dim, *, is_enforced: bool = False) -> bool:
        """Whether two sizes that meet on one axis are equal, given the names of the inputs' axes.

        With `is_enforced`, the op at hand fails on sizes that differ, so nothing is assumed.
        """
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a, int) or isinstance(b, int) or a == b:
            return a == b
        if self.settled or not (self._may_assume or is_enforced) or self._by_name(a) != self._by_name(b):
            return False
        left, right = set(unknowns(a)), set(unknowns(b))
        for one in sorted(left - right):
            twins = [each for each in right - left if self._namesake.get(each) == self._namesake.get(one)]
            if len(twins) == 1 and one not in self._bound and twins[0] not in self._bound:
                older, newer = sorted((one, twins[0]))
                self._bind(newer, symbol(older))
                if not is_enforced:
                    self.assumed[self._graph, newer, older, False] = None
        return self.resolve(a) == self.resolve(b)

    def grows(self, past: Dim, new: Dim) -> None:
        """Note that an input of that length comes out with `new` more."""
        if self._may_assume and isinstance(past, Symbolic) and past.unknown is not None:
            self._pasts[past + new] = new

    def _share_mask(self, keys: Dim, mask: Dim) -> None:
        """Caches that grow by as much are taken to be of one length if their layers share a mask."""
        self._pasts = {self.resolve(total): new for total, new in self._pasts.items()}
        if keys not in self._pasts:
            return
        for length in map(self.resolve, self._covers.get(mask, [mask])):
            first = length if length in self._pasts else self.resolve(self._masks.setdefault(length, keys))
            if first in self._pasts and self.resolve(self._pasts[first]) == self.resolve(self._pasts[keys]):
                self._assume_equal(*(self.resolve(each - self._pasts[each]) for each in (first, keys)))

    def _assume_equal(self, a: Dim, b: Dim) -> None:
        numbers = {each.unknown for each in (a, b) if isinstance(each, Symbolic) and each.unknown is not None}
        if len(numbers) == 2 and not self.settled:
            self._bind(max(numbers), symbol(min(numbers)))
            self.assumed[self._graph, max(numbers), min(numbers), False] = None

    def _spreads_over(self, rows: Dim, batch: Dim) -> bool:
        """Whether `rows` is taken to be 1 or `batch`."""
        if not isinstance(batch, Symbolic) or batch.unknown is None or self._is_broadcast_row(batch):
            return False
        parts = [self.resolve(each) for each in self._covers.get(rows, [rows])]
        if not all(self._is_broadcast_row(each) and self._by_name(each) == self._by_name(batch) for each in parts):
            return False
        self.assumed.update(dict.fromkeys((self._graph, unknowns(each)[0], batch.unknown, True) for each in parts))
        return True

    def _is_broadcast_row(self, dim: Dim) -> bool:
        return isinstance(dim, Symbolic) and dim.unknown in self.broadcast_rows

    def _by_name(self, dim: Dim) -> Dim:
        return substitute(dim, lambda number: self._namesake.get(number) or symbol(number))

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == 1 or b == 1 or a == b:
            return b if a == 1 else a
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        self._share_mask(a, b)
        self._share_mask(b, a)
        a, b = self.resolve(a), self.resolve(b)
        for one, other in ((a, b), (b, a)):
            if self._spreads_over(other, one):
                return one
            length = self._ends.get(other) or self.unclipped(other)
            if length == one or (not any(map(self._is_broadcast_row, (length, one))) and self.meet(length, one)):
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
