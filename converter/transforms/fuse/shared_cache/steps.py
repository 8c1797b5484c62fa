"""What a decoder makes of its mask and positions, proved for a step of any size that a shared cache takes.

Such a step has only right padding, so all keys up to a real token are real. `guard.py` makes the model fail on others.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import onnx_ir as ir

from ....analysis.decoder import decoder_of
from ....analysis.elements import Element, Elements
from ....analysis.flow import downstream, is_plain
from ....analysis.roles import roles_of
from ....analysis.shapes import Dim, Dims, Shapes, Symbolic
from ....analysis.shapes.dims import substitute, symbol, unknowns
from ....graph.nodes import MASKING, attribute, op, operands
from ...driver import NearMiss
from ..attention.match import Attention
from ..layout import Axis, Factor, extent, leaves

LONGEST = 1 << 18  # Tokens. The rotary tables have a row for each.
T = TypeVar("T")


class Steps:
    """`row` and `token` stand for any real token among the new ones, and `key` for any key."""

    def __init__(self, model: ir.Model, fused: Shapes) -> None:
        """`fused` has the shapes that the fusions work with."""
        decoder = decoder_of(model, roles_of(model))
        if decoder is None or decoder.mask is None or decoder.padding:
            raise NearMiss("it has no mask of [batch, tokens] from which to tell how full the cache is")
        self.mask, self.tokens, self.positions = decoder.mask, decoder.tokens[0], decoder.positions
        batch, new = (fused[self.tokens] or (1, 1))[:2]
        self.past: Dim = symbol(0)
        self.batch = batch if isinstance(batch, int) else symbol(1)
        self.new = new if isinstance(new, int) else symbol(2) + 1
        known = {batch: self.batch, new: self.new}
        given: dict[ir.Value, list[Dim | None]] = {}
        for value in (each for each in model.graph.inputs if fused[each] and not each.is_initializer()):
            given[value] = dims = [dim if isinstance(dim, int) else known.get(dim) for dim in fused[value] or ()]
            if value in decoder.growing and len(dims) == 4:
                dims[2] = self.past
            elif value in self.positions:
                dims[-1] = self.new
        given[self.mask] = [self.batch, self.past + self.new]
        self._fused, self._inputs = fused, {value.name: value for value in model.graph.inputs}
        shared = [each for each in self.positions if len(given.get(each, ())) == 2 and given[each][0] is None]
        self.shapes = Shapes(model, given=given, broadcast_rows=shared)
        self.row, self.token = (0 if size == 1 else self.shapes.unknowns.fresh() for size in (self.batch, self.new))
        self.key = self.shapes.unknowns.fresh()
        self.position = self.past + self.token

    def size(self, dim: Dim) -> Dim | None:
        """One of the fusions' sizes, in those of the step."""
        axes = self._fused.input_axes
        if not axes.keys() >= set(unknowns(dim)):
            return None
        return substitute(dim, lambda number: (self.shapes[self._inputs[axes[number][0]]] or ())[axes[number][1]])

    def elements(self, longest: int, *facts: Dim, is_key_real: bool = True, counts: bool = False) -> Elements:
        """With `counts`, the positions are taken to count the tokens from 0."""
        total = self.past + self.new

        def given(elements: Elements, value: ir.Value, index: Dims) -> Element:
            if value is self.mask and index[0] == self.row:
                if elements.facts.prove(self.position - index[1]):
                    return 1
                return int(is_key_real) if index[1] == self.key else None
            if counts and value in self.positions and elements.is_broadcast_of(index[-1], self.token):
                is_shared = (self.shapes[value] or ())[-2:-1] in ((), (1,))
                return self.position if is_shared or elements.is_broadcast_of(index[-2], self.row) else None
            return None

        bounds = [self.batch - self.row - 1, self.new - self.token - 1, total - self.key - 1, longest - total]
        return Elements(self.shapes, [*facts, *bounds], given, [self.position])

    def index(self, axes: Sequence[Axis], known: Sequence[tuple[Axis, Dim]], elements: Elements) -> tuple[Dims, Dims]:
        """An index along these axes, and their sizes. `known` has its part along some factors, and the rest is free."""
        places: dict[Factor, Dim] = {leaves(axis)[0]: each for axis, each in known if len(leaves(axis)) == 1}
        index, dims = [], []
        for axis in axes:
            flat: Dim = 0
            for factor in leaves(axis):
                if (size := self.size(factor.size)) is None:
                    raise NearMiss("its sizes do not follow from those of the tokens and the cache")
                flat = flat * size + (places[factor] if factor in places else elements.below(size))
            index.append(flat)
            dims.append(self.size(extent(axis)) or 0)
        return tuple(index), tuple(dims)

    def longest(self) -> int:
        """The most tokens that the tables hold which the positions index. CUDA's Gather would not refuse more."""
        most, elements = LONGEST, self.elements(LONGEST, counts=True)
        for node in (each for each in downstream(self.positions, is_plain) if op(each) == "Gather"):
            table, dims = (self.shapes[each] or () for each in node.inputs)
            index = [self.token if dim == self.new else self.row for dim in dims]
            picked = elements.at(operands(node)[1], index)
            if table and isinstance(picked, Symbolic):
                rows = table[attribute(node, "axis", 0)] - (picked - self.position)
                most = min(most, rows) if isinstance(rows, int) and rows > 0 else most
        return most


def within_tables(attempt: Callable[[int, set[int]], T | None]) -> tuple[T, int] | None:
    """What an attempt finds for the greatest length at which it succeeds. It notes the tables that end before that."""
    longest = LONGEST
    while True:
        lengths: set[int] = set()
        if (found := attempt(longest, lengths)) is not None:
            return found, longest
        if not (longest := max((each for each in lengths if each < longest), default=0)):
            return None


def window_of(attention: Attention, batch: Axis, steps: Steps) -> tuple[int | None, int]:
    """The tokens that each one sees, itself included, if that is bounded; and up to what length that holds."""
    distance = steps.position - steps.key
    known = [(batch, steps.row), (attention.rows, steps.token), (attention.core.keys, steps.key)]
    biases: list[Element] = []

    def is_seen(elements: Elements) -> bool | None:
        added = 0.0
        for mask in attention.core.masks:
            term = elements.broadcast(mask.value, *steps.index(mask.axes, known, elements))
            if not isinstance(term, int | float):
                biases.extend(filter(None, [term]))
                return None
            if mask.keeps is not None and bool(term) != mask.keeps:
                return False
            added += term * mask.scale if mask.keeps is None else 0
        biases.extend([added] if MASKING < added != 0 else [])
        return True if added == 0 else False if added <= MASKING else None

    def holds(longest: int, lengths: set[int], *facts: Dim, seen: bool, is_key_real: bool = True) -> bool:
        elements = steps.elements(longest, *facts, is_key_real=is_key_real)
        elements.table_lengths = lengths
        return elements.prove(lambda each: is_seen(each) is seen)

    def attempt(longest: int, lengths: set[int]) -> int | None:
        prove = partial(holds, longest, lengths)
        if not all(prove(-distance - 1, seen=False, is_key_real=each) for each in (True, False)):
            return None
        if prove(distance, seen=True):
            return 0
        low, high = 1, longest
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if prove(distance - middle, seen=False) else (middle + 1, high)
        return low if prove(distance, low - 1 - distance, seen=True) else None

    if (found := within_tables(attempt)) is not None:
        return found[0] or None, found[1]
    if biases:
        raise NearMiss("a bias is added to its scores")
    raise NearMiss("its mask cannot be shown to be just causal, with or without a sliding window")
