"""What can be proved of a mask or a bias at some of its entries, by interval arithmetic.

Each axis of a tensor is labelled with what it runs over. The caller says which entries it asks about: those whose key
is so far from the query, or those where an input has a given value.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import NamedTuple

import onnx_ir as ir

from ..graph.nodes import MASKING, array, attribute, op, operands, producer
from ..ops import MOVEMENT, RESHAPES
from .shapes import Dims
from .shapes.grids import Grid, Grids

BATCH, HEAD, QUERY, KEY = SCORES = ("batch", "head", "query", "key")
Labels = tuple[str | None, ...]

_DEEPEST = 40
_WIDEST_WINDOW = 1 << 16


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_masked(self) -> bool:
        """As a bias. Half of the mildest fill leaves room for a learned bias beside it."""
        return self.high <= MASKING / 2

    @property
    def is_kept(self) -> bool:
        return self.low >= MASKING / 10


ANYTHING, ZERO, ONE = Interval(), Interval(0, 0), Interval(1, 1)
_FLAG = Interval(0, 1)


class MaskBounds:
    def __init__(
        self, grids: Grids, distance: Interval = ANYTHING, given: Mapping[tuple[ir.Value, Labels], Interval] = {}
    ) -> None:
        """`distance` is the key's index less the query's. `given` has what a tensor holds, if it is laid out so."""
        self._grids, self._shapes, self._distance, self._given = grids, grids.shapes, distance, given
        self._cached = cache(self._work_out)

    def of(self, value: ir.Value, labels: Labels, depth: int = 0) -> Interval:
        """`labels` are those of the tensor that the value is broadcast to."""
        dims = self._shapes[value]
        if dims is None or depth > _DEEPEST:
            return _of_type(value)
        padded = ((None,) * len(dims) + labels)[len(labels) :]
        return self._cached(
            value, tuple(None if dim == 1 else each for dim, each in zip(dims, padded, strict=True)), depth
        )

    def _work_out(self, value: ir.Value, labels: Labels, depth: int) -> Interval:
        if (value, labels) in self._given:
            return self._given[value, labels]
        if (grid := self._grids.stored(value)) is not None and (found := self._of_grid(grid, labels)) is not None:
            return found
        if (contents := array(value)) is not None and contents.size and value.dtype != ir.DataType.STRING:
            return _between(float(contents.min()), float(contents.max()))
        if (node := value.producer()) is None or node.domain:
            return _of_type(value)
        if op(node) in RESHAPES:
            source = operands(node)[0]
            while op(source.producer()) in RESHAPES:
                source = operands(producer(source))[0]
            return self.of(source, _relabelled(labels, self._shapes[value], self._shapes[source]), depth + 1)
        if op(node) in MOVEMENT - {"Concat", "Expand", "Pad", "Trilu", "Where"}:
            return self.of(operands(node)[0], (), depth + 1)
        if op(node) not in _RULES or None in node.inputs or (op(node) == "Clip" and len(node.inputs) != 3):
            return _of_type(value)
        data = operands(node)[: 1 if op(node) == "Expand" else None]
        return _RULES[op(node)](node, *(self.of(each, labels, depth + 1) for each in data))

    def _of_grid(self, grid: Grid, labels: Labels) -> Interval | None:
        if grid.fill is not None:
            return Interval(grid.fill, grid.fill)
        steps = [(label, step) for label, step in zip(labels, grid.steps, strict=True) if step != 0]
        slope = dict(steps).get(KEY)
        if not isinstance(slope, int) or not isinstance(grid.offset, int):
            return None
        if len(steps) != 2 or (QUERY, -slope) not in steps:
            return None
        line = _between(*(grid.offset + slope * each for each in self._distance))
        if grid.levels is None:
            return line
        return _between(
            *(level for level, is_met in zip(grid.levels, (line.high >= 0, line.low < 0), strict=True) if is_met)
        )


def window(grids: Grids, bias: ir.Value, labels: Labels = SCORES, masks: bool | None = None) -> tuple[int, int] | None:
    """How far back and how far ahead a query can see, if both are bounded.

    With `masks`, the value is no bias but a flag, which masks where it has that truth.
    """

    def is_masked(distance: Interval) -> bool:
        found = MaskBounds(grids, distance).of(bias, labels)
        return found.is_masked if masks is None else found == (ONE if masks else ZERO)

    def reach(sign: int) -> int | None:
        low, high = 0, _WIDEST_WINDOW
        if not is_masked(_between(sign * (high + 1), sign * math.inf)):
            return None
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if is_masked(_between(sign * (middle + 1), sign * math.inf)) else (middle + 1, high)
            )
        return low

    back, ahead = reach(-1), reach(1)
    return None if back is None or ahead is None else (back, ahead)


def _relabelled(labels: Labels, dims: Dims | None, source: Dims | None) -> Labels:
    """Through a reshape that only adds or drops axes of 1."""
    kept = [(dim, label) for dim, label in zip(dims or (), labels, strict=True) if dim != 1]
    if source is None or [dim for dim, _ in kept] != [dim for dim in source if dim != 1]:
        return ()
    rest = (label for _, label in kept)
    return tuple(None if dim == 1 else next(rest) for dim in source)


def _of_type(value: ir.Value) -> Interval:
    return _FLAG if value.dtype == ir.DataType.BOOL else ANYTHING


def _between(*numbers: float) -> Interval:
    return ANYTHING if any(map(math.isnan, numbers)) else Interval(min(numbers), max(numbers))


def _truth(is_sure: bool, is_possible: bool) -> Interval:
    return Interval(int(is_sure), int(is_possible))


def _product(node: ir.Node, a: Interval, b: Interval) -> Interval:
    """What is not known is taken to be finite."""
    return _between(*(x * y if x and y else 0 for x in a for y in b))


def _cast(node: ir.Node, a: Interval) -> Interval:
    to = ir.DataType(attribute(node, "to"))
    if to == ir.DataType.BOOL:
        return _truth(a.low > 0 or a.high < 0, a != ZERO)
    if a in (ZERO, ONE, _FLAG):
        return a
    if to.is_floating_point():  # It may round, by up to a part in 256.
        return Interval(
            *(
                each if math.isinf(each) else each + abs(each) * side / 256
                for each, side in zip(a, (-1, 1), strict=True)
            )
        )
    return a if to == ir.DataType.INT64 and operands(node)[0].dtype == ir.DataType.INT32 else ANYTHING


def _choice(node: ir.Node, flag: Interval, a: Interval, b: Interval) -> Interval:
    return {ONE: a, ZERO: b}.get(flag) or _between(*a, *b)


def _greatest(node: ir.Node, *parts: Interval) -> Interval:
    return reduce(lambda a, b: Interval(max(a.low, b.low), max(a.high, b.high)), parts)


def _least(node: ir.Node, *parts: Interval) -> Interval:
    return reduce(lambda a, b: Interval(min(a.low, b.low), min(a.high, b.high)), parts)


_RULES: dict[str, Callable[..., Interval]] = {
    "Abs": lambda node, a: Interval(max(a.low, -a.high, 0), max(a.high, -a.low)),
    "Add": lambda node, a, b: _between(a.low + b.low, a.high + b.high),
    "And": _least,
    "Cast": _cast,
    "Clip": lambda node, a, low, high: _least(node, _greatest(node, a, low), high),
    "Equal": lambda node, a, b: _truth(a == b and a.low == a.high, a.low <= b.high and b.low <= a.high),
    "Expand": lambda node, a: a,
    "Greater": lambda node, a, b: _truth(a.low > b.high, a.high > b.low),
    "GreaterOrEqual": lambda node, a, b: _truth(a.low >= b.high, a.high >= b.low),
    "Less": lambda node, a, b: _truth(a.high < b.low, a.low < b.high),
    "LessOrEqual": lambda node, a, b: _truth(a.high <= b.low, a.low <= b.high),
    "Max": _greatest,
    "Min": _least,
    "Mul": _product,
    "Neg": lambda node, a: Interval(-a.high, -a.low),
    "Not": lambda node, a: Interval(1 - a.high, 1 - a.low),
    "Or": _greatest,
    "Sub": lambda node, a, b: _between(a.low - b.high, a.high - b.low),
    "Where": _choice,
}
