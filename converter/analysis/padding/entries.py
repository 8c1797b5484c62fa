"""What the entries of a padded tensor are shown to hold: zeros, a fill that hides them, or a real token's place."""

import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from ...graph.nodes import attribute, op, operands, producer
from ..attention import AttentionSite, is_causal
from ..axis_maps import product_letters, reduced_along
from ..elements import Element, Elements, is_masked, is_ordinary
from ..shapes import Dim, Dims, Shapes, Symbolic, divide
from ..shapes.grids import INTEGERS
from ..shapes.rules import slice_bounds

Layout = dict[int, Dim]
"""For each axis that grows: how many of its entries belong to one step of the padded axis, as in [batch * tokens]."""


class Contract(NamedTuple):
    """What the caller sees to in each request. It pads all other inputs with their last entry."""

    masks: Mapping[ir.Value, int]
    """Each marks the padding with this value, and has a real token in each row."""
    lengths: frozenset[ir.Value]
    """These are from 1 to the real size."""


class Entries:
    def __init__(self, shapes: Shapes, length: Symbolic, contract: Contract) -> None:
        self.shapes, self.length, self.contract = shapes, length, contract
        self.indices: set[ir.Value] = set()
        """The inputs that must be from 0 to below the real size too."""
        self.unmasked = 0
        """How many of each row's first tokens the masks must keep. Otherwise a masked token may be left with no key."""
        self._real = shapes.unknowns.fresh() + 1
        self.layouts: dict[ir.Value, Layout] = {}
        """Of the tensors that the walk has reached."""

    def dims(self, value: ir.Value | None) -> Dims:
        return tuple(map(self.shapes.unknowns.unclipped, self.shapes[value] or ()))

    def outer(self, value: ir.Value, axis: int, layout: Layout) -> Dim | None:
        return divide(self.dims(value)[axis], layout[axis] * self.length)

    def repeats(self, value: ir.Value) -> bool:
        """Whether its padding is copies of its last entry."""
        return _before_casts(value).is_graph_input() and _before_casts(value) not in self.contract.masks

    def _elements(self, kept: Dim | None = None, *, picks: bool = False) -> Elements:
        """`kept` is a token that no mask hides."""
        masks, real = self.contract.masks, self._real

        def given(elements: Elements, value: ir.Value, index: Dims) -> Element:
            if value in masks:
                if elements.facts.prove(index[-1] - real):
                    return masks[value]
                return 1 - masks[value] if index[-1] == kept else None
            node = value.producer()
            if node is not None and op(node) == "Softmax" and self._is_padded_key(node, index, elements):
                return 0  # `hides` has shown that the row keeps another.
            is_count = op(node) == "ReduceSum" and masks.get(_before_casts(operands(producer(value))[0])) == 0
            if value in self.contract.lengths or (is_count and picks and self._is_along_length(producer(value))):
                return elements.below(real) + 1
            if op(node) in ("ArgMax", "ArgMin") and self._is_along_length(producer(value)):
                return elements.below(real)
            if picks and value.is_graph_input() and value.dtype in INTEGERS:
                self.indices.add(value)
                return elements.below(real)
            return None

        return Elements(self.shapes, [self.length - real - 1], given)

    def _is_padded_key(self, softmax: ir.Node, index: Dims, elements: Elements) -> bool:
        key = index[attribute(softmax, "axis", -1)]
        return elements.facts.prove(key - self._real) and is_masked(elements.at(operands(softmax)[0], index))

    def _is_along_length(self, node: ir.Node) -> bool:
        dims = self.dims(node.inputs[0])
        return [dims[axis] for axis in reduced_along(node, self.shapes) or ()] == [self.length]

    def _real_index(self, value: ir.Value, elements: Elements) -> list[Dim]:
        layout, index = self.layouts.get(value, {}), []
        for axis, dim in enumerate(self.dims(value)):
            is_outermost = axis in layout and self.outer(value, axis, layout) == 1
            index.append(elements.below(self._real * layout[axis] if is_outermost else dim))
        return index

    def in_padding(self, value: ir.Value, axis: int, test: Callable[[Element], bool], *reduced: int) -> bool:
        """Along the `reduced` axes, the padding counts too."""
        elements = self._elements()
        index = self._real_index(value, elements)
        for other in reduced:
            index[other] = elements.below(self.dims(value)[other])
        index[axis] = self._real + elements.below(self.length - self._real)
        return elements.prove(lambda each: test(each.at(value, index)))

    def is_zero(self, value: ir.Value, axis: int, *reduced: int) -> bool:
        return self.in_padding(value, axis, lambda each: each == 0, *reduced)

    def has_zero_factor(self, node: ir.Node, index: int, axis: int) -> bool:
        if (letters := product_letters(node, self.shapes)) is None:
            return False
        letter = letters[index][axis]
        sides = [(value, own) for value, own in zip(operands(node), letters, strict=False) if letter in own]
        if not all(own.index(letter) in self.layouts.get(value, {}) for value, own in sides):
            return False
        return any(
            self.is_zero(value, own.index(letter), *(own.index(each) for each in own if each not in letters[-1]))
            for value, own in sides
        )

    def hides(self, scores: ir.Value, axis: int) -> bool:
        """A row with no key left would spread its weight over the padding too."""
        return self.in_padding(scores, axis, is_masked) and self._keeps_a_key(scores, axis)

    def _keeps_a_key(self, scores: ir.Value, axis: int) -> bool:
        """The one that a lone mask is sure to keep, or else the first, or else each token's own."""
        masks = self.contract.masks
        rows = [each for each in self.layouts[scores] if each != axis and self.dims(scores)[each] == self.length]
        some = self.shapes.unknowns.fresh()

        if (len(masks) == 1 and self.keeps(scores, {axis: some}, some)) or self.keeps(scores, {axis: 0}, None):
            return True
        if self.keeps(scores, {axis: 0}, 0):
            self.unmasked = max(self.unmasked, 1)
            return True
        self.unmasked = sys.maxsize
        are_flat = all(len(self.dims(each)) == 2 for each in masks)
        return are_flat and any(self.keeps(scores, {axis: some, row: some}, some) for row in rows)

    def keeps(self, scores: ir.Value, at: Mapping[int, Dim], kept: Dim | None, *whole: int) -> bool:
        """Whether the scores at these places are unmasked. Along the `whole` axes, those in the padding too."""
        elements = self._elements(kept)
        elements.facts.known.append(self._real - (kept or 0) - 1)
        index = [at.get(axis, each) for axis, each in enumerate(self._real_index(scores, elements))]
        for axis in whole:
            index[axis] = elements.below(self.dims(scores)[axis])
        return elements.prove(lambda each: is_ordinary(each.at(scores, index)))

    def hides_keys(self, site: AttentionSite, index: int, axis: int) -> bool:
        node, bias = site.node, site.bias
        is_of_bias = index == site.bias_input and axis == len(self.dims(bias)) - 1
        if not site.has_only_offsets or (site.key_axes.get(index) != axis and not is_of_bias):
            return False
        if bias is None or (last := len(self.dims(bias)) - 1) not in self.layouts.get(bias, {}):
            return is_causal(node) and bias is None
        if bias.dtype == ir.DataType.BOOL:  # A row with no key gives zeros.
            return is_causal(node) or self.is_zero(bias, last)
        return (is_causal(node) or self.in_padding(bias, last, is_masked)) and self._keeps_a_key(bias, last)

    def picks_real(self, node: ir.Node, axis: int) -> bool:
        data, layout = operands(node)[0], self.layouts[operands(node)[0]]
        if self.outer(data, axis, layout) != 1:
            return False
        elements, real = self._elements(picks=True), self._real * layout[axis]
        picked: Element
        if op(node) == "Slice":
            cuts = [
                each[1:] for each in slice_bounds(self.shapes, node) or () if each[0] % len(self.dims(data)) == axis
            ]
            if len(cuts) != 1 or not all(isinstance(each, int) and each >= 0 for each in cuts[0]):
                return False
            picked = cuts[0][1] - 1
        else:
            picked = elements.at(operands(node)[1], self._real_index(operands(node)[1], elements))
        return isinstance(picked, int | Symbolic) and all(map(elements.facts.prove, (picked, real - picked - 1)))


def _before_casts(value: ir.Value) -> ir.Value:
    while op(value.producer()) == "Cast":
        value = operands(producer(value))[0]
    return value
