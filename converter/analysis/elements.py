"""What a tensor holds at a symbolic index, for all sizes at once.

Exports spell their masks and rotary angles in endless ways, but always from a few plain ops. So one element is followed
back through them, to the positions and the mask's entries that it is made from. Nothing is run.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ..graph.nodes import BOOL, FLOAT, MASKING, array, attribute, op, operand, operands, weight
from ..ops import RESHAPES
from .shapes import Dim, Dims, Shapes, Symbolic, divide, product
from .shapes.dims import symbol, terms
from .shapes.facts import Facts
from .shapes.grids import COMPARISONS, INTEGERS, NOT_REAL, TABLE_LIMIT, Grids
from .shapes.rules import slice_bounds, subscripts

_DEEPEST = 120  # Nodes.
_MOST_CASES = 5  # Questions that one proof may split on.


@dataclass(frozen=True)
class Wave:
    """`gain * function(frequency * position)`. With no function, it is the angle."""

    position: Symbolic
    frequency: float = 1.0
    function: str = ""
    gain: float = 1.0


@dataclass(frozen=True)
class Entry:
    """Of a stored table."""

    table: ir.Value
    index: Dims


@dataclass(frozen=True)
class Score:
    """A learned number. It is taken to be finite, and small beside a mask's fill."""


Element: TypeAlias = Dim | float | Wave | Entry | Score | None
"""A flag is 0 or 1. None is anything."""
Given: TypeAlias = Callable[["Elements", ir.Value, Dims], Element]


def is_masked(element: Element) -> bool:
    """As a score. Half of the mildest fill leaves room for a scale."""
    return isinstance(element, int | float) and element <= MASKING / 2


def is_ordinary(element: Element) -> bool:
    """Whether it is known, and far above any mask's fill."""
    if isinstance(element, Entry):
        table = array(element.table, TABLE_LIMIT)
        return table is not None and float(table.min()) >= MASKING / 10
    return element >= MASKING / 10 if isinstance(element, int | float) else element is not None


class Elements:
    def __init__(self, shapes: Shapes, facts: Iterable[Dim], given: Given, witnesses: Sequence[Dim] = ()) -> None:
        """`given` is asked first about each element. `witnesses` are indices to try where one entry settles a flag."""
        self.shapes, self.facts, self._given, self._witnesses = shapes, Facts(facts), given, witnesses
        self.table_lengths: set[int] = set()
        """Of the tables that a slice could not be shown to stay within."""
        self._grids, self._depth = Grids(shapes), 0
        self._known: dict[tuple[ir.Value, Dims], Element] = {}
        self._undecided: list[Dim] = []
        self._broadcast_from: dict[Dim, Dim] = {}

    def prove(self, claim: Callable[["Elements"], bool], cases: int = _MOST_CASES) -> bool:
        """Where the claim hangs on a comparison that the facts leave open, it must hold for both answers."""
        if self.facts.are_contradictory or claim(self):
            return True
        if not cases or not self._undecided:
            return False
        for fact in (self._undecided[0], -self._undecided[0] - 1):
            case = Elements(self.shapes, [*self.facts.known, fact], self._given, self._witnesses)
            case.table_lengths = self.table_lengths
            if not case.prove(claim, cases - 1):
                return False
        return True

    def decide(self, dim: Dim) -> bool | None:
        """Whether it is at least 0."""
        if self.facts.prove(dim):
            return True
        if self.facts.prove(-dim - 1):
            return False
        self._undecided.append(dim)
        return None

    def below(self, size: Dim) -> Dim:
        """Any index of an axis of that size."""
        if size == 1:
            return 0
        index = self.shapes.unknowns.fresh()
        self.facts.known.append(size - index - 1)
        return index

    def is_broadcast_of(self, index: Dim, wide: Dim) -> bool:
        """Whether the index is `wide`, or else 0 on an axis that has turned out to be of size 1."""
        while index != wide and index in self._broadcast_from:
            index = self._broadcast_from[index]
        return index == wide

    def dims(self, value: ir.Value | None) -> Dims | None:
        """A slice has the length that it asked for. Its elements are known only where that is proved."""
        dims = self.shapes[value]
        return dims and tuple(map(self.shapes.unknowns.unclipped, dims))

    def at(self, value: ir.Value, index: Sequence[Dim]) -> Element:
        dims = self.dims(value)
        if dims is None or len(dims) != len(index) or self._depth > _DEEPEST or value.dtype in (None, *NOT_REAL):
            return None
        index = tuple(0 if dim == 1 else each for dim, each in zip(dims, index, strict=True))
        if (value, index) not in self._known:
            self._depth += 1
            found = self._given(self, value, index)
            self._known[value, index] = self._work_out(value, index, dims) if found is None else found
            self._depth -= 1
        return self._known[value, index]

    def broadcast(self, value: ir.Value, index: Sequence[Dim], wide: Sequence[Dim]) -> Element:
        """The element that goes to this index of a tensor of the sizes `wide`."""
        dims = self.dims(value)
        if dims is None or len(dims) > len(index):
            return None
        own, extra = [], len(index) - len(dims)
        for dim, size, each in zip(dims, wide[extra:], index[extra:], strict=True):
            if dim in (1, size) or each == 0 or self.facts.prove(dim - each - 1):
                own.append(each)
            else:
                own.append(self.below(dim))
                self._broadcast_from[own[-1]] = each
        return self.at(value, own)

    def _work_out(self, value: ir.Value, index: Dims, dims: Dims) -> Element:
        if (found := self._stored(value, index)) is not None:
            return found
        node = value.producer()
        if node is None or node.domain or len(node.outputs) > 1:
            return None
        if op(node) in _POINTWISE:
            parts = [each and self.broadcast(each, index, dims) for each in node.inputs]
            return self._pointwise(node, parts)
        if op(node) == "ConstantOfShape":
            fill = attribute(node, "value")
            return 0.0 if fill is None else _number(fill.numpy().item())
        before = self.dims(operand(node, 0))
        if before is None:
            return None
        moved = self._source_index(node, index, dims, before)
        return self._computed(node, index, dims, before) if moved is None else self.at(operands(node)[0], moved)

    def _stored(self, value: ir.Value, index: Dims) -> Element:
        contents = self.shapes.contents(value)
        contents = array(value, TABLE_LIMIT) if contents is None else contents
        if contents is not None and contents.size:
            place = tuple(each if isinstance(each, int) else slice(None) for each in index)
            if any(isinstance(each, int) and each >= size for each, size in zip(index, contents.shape, strict=True)):
                return None
            part = np.asarray(contents[place])
            if (part == part.flat[0]).all():
                return part.flat[0] if part.dtype == object else _number(part.flat[0].item())
            if part.ndim == 1 and part.dtype.kind == "i" and (np.diff(part) == part[1] - part[0]).all():
                along = next(each for each in index if isinstance(each, Symbolic))
                return along * int(part[1] - part[0]) + int(part[0])
        if weight(value) is None:
            return None
        if (triangle := self._grids.stored(value)) is not None and triangle.levels:
            is_below = self.decide(index[-2] - index[-1])
            return None if is_below is None else triangle.levels[not is_below]
        return Entry(value, index)

    def _source_index(self, node: ir.Node, index: Dims, dims: Dims, before: Dims) -> Sequence[Dim] | None:
        """For an op that only moves the elements of its first input."""
        match op(node):
            case name if name in RESHAPES:
                return self._reshaped(index, dims, before)
            case "Transpose":
                order = list(attribute(node, "perm") or range(len(dims))[::-1])
                return [index[order.index(axis)] for axis in range(len(dims))]
            case "Tile":
                sides = zip(index, before, dims, strict=True)
                return [each if old == new else self._divided(each, old)[1] for each, old, new in sides]
            case "Slice":
                return self._sliced(node, index, before)
            case "Gather":
                axis = attribute(node, "axis", 0) % len(before)
                end = axis + len(dims) - len(before) + 1
                picked = self.at(operands(node)[1], index[axis:end])
                if isinstance(picked, int) and picked < 0:
                    picked = before[axis] + picked
                elif not isinstance(picked, int | Symbolic) or not self.facts.prove(picked):
                    picked = self.below(before[axis])
                return (*index[:axis], picked, *index[end:])
            case "GatherElements":
                axis = attribute(node, "axis", 0) % len(before)
                return (*index[:axis], self.below(before[axis]), *index[axis + 1 :])
            case "GatherND" if not attribute(node, "batch_dims") and (stack := self.dims(node.inputs[1])):
                count = len(stack) - 1
                depth = stack[-1] if isinstance(stack[-1], int) else 0
                parts: list[Any] = [self.at(operands(node)[1], (*index[:count], each)) for each in range(depth)]
                if parts and all(isinstance(each, int | Symbolic) and self.facts.prove(each) for each in parts):
                    return (*parts, *index[count:])
        return None

    def _reshaped(self, index: Dims, dims: Dims, before: Dims) -> list[Dim]:
        """Axes are matched from the last, in groups of one size."""
        ours = [(each, dim) for each, dim in zip(index, dims, strict=True) if dim != 1]
        found: list[Dim] = []
        flat: Dim = 0
        room: Dim = 1
        for size in reversed(before):
            while (rest := divide(room, size)) is None and ours:
                each, dim = ours.pop()
                flat, room = flat + each * room, room * dim
            if rest is None:
                return [self.below(each) for each in before]
            flat, own = (0, flat) if rest == 1 else self._divided(flat, size, rest)
            found.append(own)
            room = rest
        return found[::-1]

    def _divided(self, flat: Dim, size: Dim, outer: Dim | None = None) -> tuple[Dim, Dim]:
        """The quotient and the remainder."""
        if size == 1:
            return flat, 0
        if isinstance(flat, int) and isinstance(size, int):
            return divmod(flat, size)
        numbers, factor = max(terms(size), key=lambda term: len(term[0]))
        leading = product(map(symbol, numbers)) * factor
        quotient = sum(divide(product(map(symbol, own)) * scale, leading) or 0 for own, scale in terms(flat))
        rest = flat - quotient * size
        if self.facts.prove(rest) and self.facts.prove(size - rest - 1):
            return quotient, rest
        return self.shapes.unknowns.fresh() if outer is None else self.below(outer), self.below(size)

    def _sliced(self, node: ir.Node, index: Dims, before: Dims) -> list[Dim] | None:
        bounds, found = slice_bounds(self.shapes, node), list(index)
        clipped = self.shapes[node.outputs[0]] or ()
        for axis, start, _, step in bounds or ():
            if start is None or not isinstance(step, int) or step < 1:
                return None
            first = start if self.facts.prove(start) else start + before[axis]
            if first is not start and not (self.facts.prove(-start - 1) and self.facts.prove(first)):
                return None
            wished, length = self.shapes.unknowns.unclipped(clipped[axis]), before[axis]
            if wished != clipped[axis] and not self.facts.prove(length - first - wished):
                self.table_lengths.update([length] if isinstance(length, int) else [])
                return None
            found[axis] = first + index[axis] * step
        return found if bounds else None

    def _computed(self, node: ir.Node, index: Dims, dims: Dims, before: Dims) -> Element:
        first, *others = operands(node)
        match op(node):
            case "Expand":
                return self.broadcast(first, index, dims)
            case "Range":
                start, step = (self.broadcast(each, [0], [1]) for each in (first, others[1]))
                return self._narrowed(_sum(start, _product(index[0], step)), first.dtype)
            case "Concat":
                return self._joined(node, index)
            case "Trilu":
                shift = self.broadcast(others[0], [0], [1]) if others else 0
                if isinstance(shift, int | Symbolic):
                    is_kept = self.decide((index[-1] - index[-2] - shift) * (1 if attribute(node, "upper", 1) else -1))
                    return None if is_kept is None else self.at(first, index) if is_kept else 0
            case "ScatterND" if attribute(node, "reduction", "none") == "none" and self._overwrites(node, dims):
                return self.at(others[1], index)
            case "MatMul" | "Einsum":
                return self._outer_product(node, index, dims)
            case "CumSum" if not attribute(node, "reverse") and (axes := self.shapes.integers(node, 1, "axis")):
                axis = axes[0] % len(dims)
                each = self.at(first, (*index[:axis], self.below(index[axis] + 1), *index[axis + 1 :]))
                count = index[axis] + (not attribute(node, "exclusive"))
                return self._narrowed(_product(count, each), first.dtype) if each in (0, 1) else None
            case "ReduceMax" | "ReduceMin" | "ReduceSum":
                return self._any_or_all(node, index, before)
            case "ArgMax" | "ArgMin":
                return self.below(before[attribute(node, "axis", 0)])
        return None

    def _joined(self, node: ir.Node, index: Dims) -> Element:
        place, axis = list(index), attribute(node, "axis")
        for part in operands(node)[:-1]:
            dims = self.shapes[part]
            is_later = None if dims is None else self.decide(place[axis] - dims[axis])
            if dims is None or not is_later:
                return None if is_later is None else self.at(part, place)
            place[axis] -= dims[axis]
        return self.at(operands(node)[-1], place)

    def _overwrites(self, node: ir.Node, dims: Dims) -> bool:
        """Whether a ScatterND puts each update at its own index, as an assignment to a whole slice does."""
        _, indices, updates = operands(node)
        if self.dims(updates) != dims or self.dims(indices) != (*dims, len(dims)):
            return False
        index = [self.below(dim) for dim in dims]
        return all(self.at(indices, (*index, axis)) == each for axis, each in enumerate(index))

    def _outer_product(self, node: ir.Node, index: Dims, dims: Dims) -> Element:
        shapes = [self.dims(each) or () for each in node.inputs]
        letters = subscripts(attribute(node, "equation", "...ij,...jk->...ik"), list(map(len, shapes)))
        if letters is None or len(letters[-1]) != len(index):
            return Score()
        places, sizes = (dict(zip(letters[-1], each, strict=True)) for each in (index, dims))
        sides = list(zip(operands(node), letters, shapes, strict=False))
        if any(
            dim != 1 and each not in places for _, own, shape in sides for each, dim in zip(own, shape, strict=True)
        ):
            return Score()
        parts = (
            self.broadcast(value, [places.get(each, 0) for each in own], [sizes.get(each, 1) for each in own])
            for value, own, _ in sides
        )
        return reduce(_product, parts)

    def _any_or_all(self, node: ir.Node, index: Dims, before: Dims) -> Element:
        """Of flags, along one axis."""
        data, axes = operands(node)[0], self.shapes.integers(node, 1, "axes") or []
        maker = data.producer()
        is_flag = data.dtype == BOOL or (maker and op(maker) == "Cast" and operands(maker)[0].dtype == BOOL)
        if len(axes) != 1 or not is_flag:
            return None
        axis, settling = axes[0] % len(before), int(op(node) != "ReduceMin")
        after = index[axis + attribute(node, "keepdims", 1) :]
        for witness in (each for each in self._witnesses if self.facts.prove(before[axis] - each - 1)):
            if self.at(data, (*index[:axis], witness, *after)) == settling:
                return self.shapes.unknowns.fresh() + 1 if op(node) == "ReduceSum" else settling
        return None

    def _pointwise(self, node: ir.Node, parts: list[Any]) -> Element:
        name, dtype = op(node), node.outputs[0].dtype
        first, last = parts[0], parts[-1]
        match name:
            case "Where":
                if first is not None:
                    return parts[1] if first == 1 else last if first == 0 else None
                return last if parts[1] == last else None
            case "And" | "Or":
                settling = int(name == "Or")
                return settling if settling in parts else 1 - settling if parts == [1 - settling] * 2 else None
            case "Not":
                return 1 - first if first in (0, 1) else None
            case "Cast" if dtype == BOOL:
                return {0: 1, 1: 0}.get(self._compare("Equal", first, 0))
            case "Cast":
                return self._narrowed(first, dtype)
            case "Cos" | "Sin":
                angle = Wave(first) if isinstance(first, Symbolic) else first
                return replace(angle, function=name) if isinstance(angle, Wave) and not angle.function else None
            case "Abs":
                return self._extreme("Max", first, _product(first, -1))
            case "Max" | "Min":
                return reduce(lambda a, b: self._extreme(name, a, b), parts)
            case "Clip":
                found = first
                for place, (side, key) in enumerate((("Max", "min"), ("Min", "max")), 1):
                    if operand(node, place) is not None or key in node.attributes:
                        found = self._extreme(
                            side, found, attribute(node, key, parts[place : place + 1] and parts[place])
                        )
                return found
            case "Div" if dtype not in INTEGERS and isinstance(last, int | float) and last:
                return self._narrowed(_product(first, 1 / last), dtype)
            case _ if name in _ARITHMETIC:
                return self._narrowed(_ARITHMETIC[name](*parts), dtype)
            case _ if name in (*COMPARISONS, "Equal"):
                return self._compare(name, first, last)
        return None

    def _compare(self, name: str, a: Element, b: Element) -> Any:
        if isinstance(a, int | float) and isinstance(b, int | float):
            return int(_ORDERS[name](a, b))
        a, b = _whole(a), _whole(b)
        if a is None or b is None:
            return None
        if name == "Equal":
            sides = self.decide(a - b), self.decide(b - a)
            return 0 if False in sides else None if None in sides else 1
        sign, shift = COMPARISONS[name]
        found = self.decide((a - b) * sign + shift)
        return None if found is None else int(found)

    def _extreme(self, name: str, a: Element, b: Element) -> Element:
        for one, other in ((a, b), (b, a)):
            if isinstance(one, Score) and is_masked(other):
                return one if name == "Max" else other
        is_first = self._compare("GreaterOrEqual" if name == "Max" else "LessOrEqual", a, b)
        return None if is_first is None else a if is_first else b

    def _narrowed(self, element: Element, dtype: ir.DataType | None) -> Element:
        """As that type holds it. 16 bits do not hold a position or an angle."""
        if dtype is None or element is None:
            return None
        if isinstance(element, int | float):
            if not dtype.is_floating_point() and not math.isfinite(element):
                return None
            with np.errstate(all="ignore"):
                return _number(np.array(element).astype(dtype.numpy()).item())
        if isinstance(element, Symbolic):
            return element if dtype in (*INTEGERS, FLOAT, ir.DataType.DOUBLE) else None
        if isinstance(element, Wave) and not element.function:
            return element if dtype in (FLOAT, ir.DataType.DOUBLE) else None
        return element if dtype.is_floating_point() else None


def _number(item: Any) -> int | float:
    return item if isinstance(item, float) else int(item)


def _whole(element: Element) -> Dim | None:
    """As a polynomial, if it is one. fp32 holds these numbers exactly."""
    if isinstance(element, float):
        return int(element) if element.is_integer() and abs(element) < 1 << 22 else None
    return element if isinstance(element, int | Symbolic) else None


def _sum(a: Element, b: Element) -> Element:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a + b
    for one, other in ((a, b), (b, a)):
        if other == 0:
            return one
        if is_masked(other) and isinstance(one, Score | Entry | Wave):
            return other
        if isinstance(other, Score | Entry) and is_ordinary(one) and is_ordinary(other):
            return Score()
    a, b = _whole(a), _whole(b)
    return None if a is None or b is None else a + b


def _product(a: Element, b: Element) -> Element:
    """What is not known is taken to be finite."""
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a * b
    for one, other in ((a, b), (b, a)):
        if other in (0, 1):
            return one if other else 0
        if isinstance(other, float) and isinstance(one, Symbolic) and other != -1:
            return Wave(one, other)
        if isinstance(other, int | float) and isinstance(one, Wave):
            field = "gain" if one.function else "frequency"
            changed: dict[str, Any] = {field: getattr(one, field) * other}
            return replace(one, **changed)
        if isinstance(other, int | float) and isinstance(one, Score):
            return one if abs(other) < -MASKING / 10 else None
    a, b = _whole(a), _whole(b)
    return None if a is None or b is None else a * b


_ARITHMETIC: dict[str, Callable[..., Element]] = {
    "Add": _sum,
    "Mul": _product,
    "Neg": lambda a: _product(a, -1),
    "Sub": lambda a, b: _sum(a, _product(b, -1)),
}
_ORDERS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_POINTWISE = {
    *_ARITHMETIC,
    *_ORDERS,
    "Abs",
    "And",
    "Cast",
    "Clip",
    "Cos",
    "Div",
    "Max",
    "Min",
    "Not",
    "Or",
    "Sin",
    "Where",
}
