"""The fills that masks put on a Softmax's scores, and what they make of a row that keeps no key, in fp32.

| Fill | Such a row |
|---|---|
| Mild, as -100 or -1e4, and added | keeps its scores, since all of them sink alike |
| Huge, as -1e9, or put in the place of the scores | has lost its scores: the least masked keys get equal weights |
| -inf | is NaN, which some models then turn into zeros |
"""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.nodes import array, attribute, op, operand, operand_orders, operands, rank, scalar
from ..graph.notes import Note
from ..ops import MOVEMENT
from .flow import upstream

LEAST_FILL = 1024  # No fill is cut to less on its way into 16 bits.
_LEAST_FAINT = 16  # Sunk this far, 16-bit scores are 1/64 apart. Below LEAST_FILL, only its form tells a fill.
MILD_LIMIT = -12288.0  # Between a mild fill and a huge one that has been cut.
_ABSORBING = 2.0**25  # Added to a number that is this many times its size, a number is lost in fp32.
SWALLOWING = 2.0**26  # fp32 numbers of this size are 8 apart.
FED: Note[bool] = Note("fed_mask", False)  # On an input that goes onto the scores as it is. It may hold any fill.
_FED_MILD = 8191.0  # It stands for the mild fills of such an input, which may be any bias.
SUMS = ("Add", "Sub", "Sum")
CARRIERS = MOVEMENT | {*SUMS, "Cast", "Div", "Max", "Min", "Mul", "Neg", "ScatterND"}
_LARGEST_TABLE = 1 << 24
_DEEPEST = 48


class Fills(NamedTuple):
    sizes: frozenset[float] = frozenset()
    terms: int = 1
    """The most that are summed on one key."""
    is_pure: bool = False
    """Whether the tensor holds nothing but fills and zeros."""
    is_scaled: bool = False
    masks: int = 1
    """How many it is made from."""

    @property
    def are_summed(self) -> bool:
        return self.terms > 1

    @property
    def has_mild(self) -> bool:
        return any(size < SWALLOWING for size in self.sizes)

    @property
    def has_huge(self) -> bool:
        return any(SWALLOWING <= size < math.inf for size in self.sizes)

    @property
    def has_infinite(self) -> bool:
        return math.inf in self.sizes

    @property
    def are_absorbed(self) -> bool:
        """Whether the deepest stays the same when any other is added to it."""
        *others, deepest = sorted(self.sizes) or [0.0]
        return self.are_summed and bool(others) and others[-1] * _ABSORBING <= deepest < math.inf

    @property
    def are_mixed(self) -> bool:
        """Whether, cut to 16 bits, they may no longer tell the least masked keys, or those that lose their scores."""
        finite = self.sizes - {math.inf}
        is_near_huge = any(-MILD_LIMIT <= size < SWALLOWING for size in finite)
        if _FED_MILD in finite and sum(size < SWALLOWING for size in finite) > 1:
            return True
        if len(finite) > 1 and (is_near_huge or (self.has_huge and self.is_scaled)):
            return True
        return len(self.sizes) > 1 and (self.masks > 2 or (self.has_infinite and self.masks > self.terms))


class FillFinder:
    def __init__(self, selections: Container[ir.Node] = ()) -> None:
        """`selections` are the Where nodes that put a fill in the place of scores. Any such fill counts as huge."""
        self._selections, self._known = selections, dict[ir.Value, Fills]()

    def of(self, value: ir.Value, depth: int = 0) -> Fills:
        if value not in self._known:
            if depth > _DEEPEST:
                return Fills()
            self._known[value] = self._work_out(value, depth + 1)
        return self._known[value]

    def _work_out(self, value: ir.Value, depth: int) -> Fills:
        node = value.producer()
        if node is None:
            is_fed = FED.of(value)
            return (
                Fills(frozenset({_FED_MILD, SWALLOWING, math.inf})) if is_fed else _stored(array(value, _LARGEST_TABLE))
            )
        if op(node) == "ConstantOfShape":
            return _stored(attribute(node, "value").numpy() if "value" in node.attributes else np.zeros(1))
        data = _floats(node)
        if op(node) not in CARRIERS | {"Clip"} or not data:
            return Fills()
        if op(node) == "Gather" and data[0].is_initializer() and (rank(data[0]) or 0) > 1:
            return Fills()  # An embedding table is not worth reading.
        if op(node) in ("Div", "Mul"):
            return self._product(node, depth)
        if op(node) in ("Clip", "Max"):
            return self._floored(node, depth)
        parts = [self.of(each, depth) for each in data]
        if op(node) == "Where" and any(each.is_pure for each in parts):  # As in `Where(mask, 0, -100)`.
            parts = [part if part.sizes else _faint(each) or part for each, part in zip(data, parts, strict=True)]
        if node in self._selections:  # A faint fill there both replaces the scores and is mild, so it counts as two.
            faint = map(_faint, data)
            parts = [own._replace(masks=2) if own else part for own, part in zip(faint, parts, strict=True)]
        sizes = {
            size + SWALLOWING if node in self._selections and part.is_pure else size
            for part in parts
            for size in part.sizes
        }
        counts = [each.terms for each in parts if each.sizes] or [1]
        terms = sum(counts) if op(node) in SUMS else max(counts)
        masks = sum(each.masks for each in parts if each.sizes) or 1
        is_pure, is_scaled = all(each.is_pure for each in parts), any(each.is_scaled for each in parts)
        return Fills(frozenset(sizes), terms, is_pure, is_scaled, masks)

    def _product(self, node: ir.Node, depth: int) -> Fills:
        """Flags times a fill, as in `(1 - mask) * -1e9` and `padding * 1e9`, or a mask times flags or a scale."""
        is_product = op(node) == "Mul"
        if is_product and (size := max(abs(scalar(each) or 0) for each in node.inputs)) >= LEAST_FILL:
            return Fills(frozenset({size}), is_pure=True)
        for data, factor in operand_orders(node):
            if (found := self.of(data, depth)).sizes:
                return found._replace(is_scaled=found.is_scaled or abs(scalar(factor) or 1) != 1)
            if is_product and (faint := _faint(factor)) is not None and _are_flags(data):
                return faint
        return Fills()

    def _floored(self, node: ir.Node, depth: int) -> Fills:
        """The fills that reach a floor become one."""
        data, floor = floor_of(node)
        found = self.of(data, depth)
        sizes = frozenset(min(size, -floor) for size in found.sizes)
        if floor > -LEAST_FILL:
            return Fills()
        return found._replace(sizes=sizes, terms=1 if sizes == {-floor} else found.terms)


def floor_of(node: ir.Node) -> tuple[ir.Value, float]:
    """What a Clip or a Max works on, and its lower bound. That is -inf if it is no one number."""
    data, *bounds = operands(node)
    if op(node) == "Clip":
        floor = attribute(node, "min", scalar(operand(node, 1)))
    elif len(bounds) == 1 and scalar(data) is not None:
        data, floor = bounds[0], scalar(data)
    else:
        floor = scalar(bounds[0]) if len(bounds) == 1 else None
    return data, -math.inf if floor is None else floor


def _floats(node: ir.Node) -> list[ir.Value]:
    return [each for each in operands(node) if each.dtype is not None and each.dtype.is_floating_point()]


def _faint(value: ir.Value) -> Fills | None:
    size = abs(scalar(value) or 0)
    return Fills(frozenset({size}), is_pure=True) if _LEAST_FAINT <= size < LEAST_FILL else None


def _are_flags(value: ir.Value) -> bool:
    """Whether it is made from inputs, bools and integers, by no more than carries a mask."""
    makers = upstream([value], lambda node: op(node) in CARRIERS - {"Gather"}, _floats)
    starts = {value, *(each for node in makers for each in _floats(node))}
    return all(each.producer() in makers or op(each.producer()) in ("", "ConstantOfShape") for each in starts)


def _stored(contents: np.ndarray | None) -> Fills:
    if contents is None or not contents.size:
        return Fills()
    numbers = contents.astype(np.float32, copy=False)
    fills = numbers[numbers <= -LEAST_FILL]
    sizes = frozenset({-float(fills.max()), -float(fills.min())} if fills.size else ())
    return Fills(sizes, is_pure=np.count_nonzero(numbers) == fills.size)
