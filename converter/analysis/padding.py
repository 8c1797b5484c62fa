"""Proving from the graph that padding one dynamic axis changes no result.

One walk finds, for each tensor, its axes that grow with the padding. Its other entries must be what they were:

1. A node may work entry by entry along such an axis.
2. It may sum along it, or take a Softmax or a maximum, where the padding is shown to be zero or masked.
3. It may pick entries that are shown to be real.
4. No padding that may be NaN is mixed with real entries, since a factor of zero does not hide it.
5. The padded size may shape a tensor, and may not go into its values.

Any other node spoils its results and all that is made from them. That matters only if it reaches an output.
"""

import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import SHAPE_READERS, attribute, bodies, label, op, operand, operands, producer, scalar, walk
from ..ops import BIAS_INPUT, RANDOM, RESHAPES
from ..ops.attention import ATTENTION, ROTARY
from .attention import AttentionSite, attention_site, is_causal
from .axis_maps import axis_map, product_letters, reduced_along
from .elements import Element, Elements, is_masked, is_ordinary
from .fills import FillFinder
from .flow import downstream, upstream
from .shapes import Dim, Dims, Shapes, Symbolic, divide, product
from .shapes.dims import unknowns
from .shapes.grids import INTEGERS
from .shapes.rules import slice_bounds

Layout = dict[int, Dim]
"""For each axis that grows: how many of its entries belong to one step of the padded axis, as in [batch * tokens]."""

# The input that only says how large the result is.
_SIZE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Resize": 3, "Slice": 2}
_POLES = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0}  # The input that must not be zero.


class Contract(NamedTuple):
    """What the caller sees to in each request. It pads all other inputs with their last entry."""

    masks: Mapping[ir.Value, int]
    """Each marks the padding with this value, and has a real token in each row."""
    lengths: frozenset[ir.Value]
    """These are from 1 to the real size."""


class PaddingProof:
    def __init__(self, shapes: Shapes, length: Symbolic, contract: Contract) -> None:
        self.shapes, self.length, self.contract = shapes, length, contract
        self.indices: set[ir.Value] = set()
        """The inputs that must be from 0 to below the real size too."""
        self.unmasked = 0
        """How many of each row's first tokens the masks must keep. Otherwise a masked token may be left with no key."""
        self._real = shapes.unknowns.fresh() + 1
        self._layouts: dict[ir.Value, Layout] = {}
        self._spoilt: dict[ir.Value, str] = {}
        self._nans: dict[ir.Value, str] = {}  # Those whose padding may be NaN, and the node that makes it so.
        self._masked = {*contract.masks, *(each for node in downstream(contract.masks) for each in node.outputs)}
        self._fills = FillFinder()
        self._fixed = set(shapes.input_axes) - set(unknowns(length))  # The unknowns that padding does not change.
        for value in shapes.model.graph.inputs:
            self._layouts[value] = {axis: 1 for axis, dim in enumerate(shapes[value] or ()) if dim == length}
        for node in shapes.model.graph:
            self._visit(node)

    def cuts(self, output: ir.Value) -> list[int]:
        """The axes along which it is cut back. Raises NearMiss unless that gives what it was."""
        if output in self._spoilt:
            raise NearMiss(f"it may change output {output.name!r}: {self._spoilt[output]}")
        layout = self._layouts.get(output, {})
        if any(self._dims(output)[axis] != self.length for axis in layout):
            raise NearMiss(f"output {output.name!r} has it merged with another axis")
        return sorted(layout)

    def _dims(self, value: ir.Value | None) -> Dims:
        return tuple(map(self.shapes.unknowns.unclipped, self.shapes[value] or ()))

    def _is_fixed(self, sizes: list[Dim | None] | Dims | None) -> bool:
        return sizes is not None and all(each is not None and self._fixed.issuperset(unknowns(each)) for each in sizes)

    def _visit(self, node: ir.Node) -> None:
        for value in (each for each in node.outputs if each.name):
            try:
                self._layouts[value] = layout = self._layout(node, value)
            except NearMiss as miss:
                if not self._is_fixed(self.shapes.elements(value)):  # As for the batch that is read from a Shape.
                    self._spoilt[value] = str(miss)
                continue
            if layout and (cause := self._nan_in(node) or (self._may_make_nan(node) and label(node))):
                self._nans[value] = cause
            sizes = [dim for axis, dim in enumerate(self.shapes[value] or ()) if axis not in layout]
            sizes += filter(None, self.shapes.elements(value) or ())
            self._fixed |= {number for dim in sizes for number in unknowns(dim)} - set(unknowns(self.length))

    def _nan_in(self, node: ir.Node) -> str | None:
        return next(filter(None, map(self._nans.get, operands(node))), None)

    def _may_make_nan(self, node: ir.Node) -> bool:
        """In the padding. That differs from a real entry only where it is made from a mask."""
        name = op(node)
        if name in _POLES and (name != "Pow" or (scalar(node.inputs[1]) or -1) < 0):
            value = operands(node)[_POLES[name]]
            return value in self._masked and bool(self._layouts.get(value)) and not _is_kept_from_zero(value)
        if name == "Softmax" and all(op(each) != "IsNaN" for each in node.outputs[0].consumers()):
            scores, axis = node.inputs[0], attribute(node, "axis", -1)
        elif name in BIAS_INPUT and name != ATTENTION:  # The standard op gives zeros for a row of -inf.
            scores, axis = operand(node, BIAS_INPUT[name]), -1
        else:
            return False
        if scores is None or not self._layouts.get(scores) or not self._fills.of(scores).has_infinite:
            return False
        axis %= len(self._dims(scores))
        rows, some = [each for each in self._layouts[scores] if each != axis], self.shapes.unknowns.fresh()
        return not any(self._keeps(scores, {axis: key}, key, *rows) for key in (some, 0))

    def _layout(self, node: ir.Node, result: ir.Value) -> Layout:
        name, inner = op(node), [each for body in bodies(node) for each in walk(body)]
        if any(op(each) in RANDOM for each in (node, *inner)):
            raise NearMiss(f"{label(node)} is random")
        site = attention_site(node, self.shapes) if name in BIAS_INPUT else None
        ignored = site.mask if site is not None and site.has_only_offsets else None
        read = {index: value for index, value in enumerate(node.inputs) if value is not None and value is not ignored}
        sized = read.pop(_SIZE_INPUT[name]) if read.get(_SIZE_INPUT.get(name, -1)) in self._spoilt else None
        captured = [value for each in inner for value in operands(each)]
        captured += [value for body in bodies(node) for value in body.outputs]
        for value in (each for each in (*read.values(), *captured) if each in self._spoilt):
            raise NearMiss(self._spoilt[value])
        if sized is None and not any(map(self._layouts.get, (*read.values(), *captured))):
            return {}
        if name in SHAPE_READERS:
            raise NearMiss(f"{label(node)} reads its size")
        if inner or any(self.shapes[each] is None for each in (result, *read.values())):
            raise NearMiss(f"nothing is known of how {label(node)} treats it")
        layout = self._reshaped(node) if name in RESHAPES else self._mapped(node, result, read, site)
        if sized is not None:
            layout |= self._grown(node, layout)
        others = tuple(dim for axis, dim in enumerate(self._dims(result)) if axis not in layout)
        is_grown = any(set(unknowns(dim)) & set(unknowns(self.length)) for dim in others)
        if sized is not None and not self._is_fixed(others):
            raise NearMiss(self._spoilt[sized])
        if is_grown:
            raise NearMiss(f"{label(node)} changes its length")
        return layout

    def _reshaped(self, node: ir.Node) -> Layout:
        """A reshape keeps the distance in memory from one step of the padded axis to the next."""
        before, after, layout = self._dims(node.inputs[0]), self._dims(node.outputs[0]), {}
        for axis, inner in self._layouts.get(operands(node)[0], {}).items():
            stride = inner * product(before[axis + 1 :])
            for place, dim in enumerate(after):
                own = divide(stride, product(after[place + 1 :]))
                if own is not None and divide(dim, own * self.length) is not None and place not in layout:
                    layout[place] = own
                    break
            else:
                raise NearMiss(f"{label(node)} mixes it with other axes")
        return layout

    def _grown(self, node: ir.Node, layout: Layout) -> Layout:
        """The axes that a node makes as long as the padded one. A longer result only has more at its end."""
        found = {}
        for axis, dim in enumerate(self._dims(node.outputs[0])):
            inner = divide(dim, self.length) if axis not in layout and op(node) not in ("Reshape", "Resize") else None
            if inner is not None and self._is_fixed([inner]) and (inner == 1 or op(node) == "Range"):
                found[axis] = inner
        return found

    def _mapped(self, node: ir.Node, result: ir.Value, read: dict[int, ir.Value], site: AttentionSite | None) -> Layout:
        maps = {index: axis_map(node, index, result, self.shapes) for index in read}
        if site is not None:
            maps[0][site.row_axis] = site.row_axis
            if site.bias is not None:
                count = len(self._dims(site.bias))
                maps[site.bias_input] = {count - 2: site.row_axis} | ({0: 0} if count == 4 else {})
        layout: Layout = {}
        for index, value in read.items():
            for axis, inner in self._layouts.get(value, {}).items():
                if site is not None and site.key_axes.get(index) == maps[index].get(axis) == axis:
                    self._across(node, index, axis, site)  # One input holds both the rows and the keys.
                if axis not in maps[index]:
                    layout |= self._across(node, index, axis, site)
                elif layout.setdefault(maps[index][axis], inner) != inner:
                    raise NearMiss(f"{label(node)} mixes it with other axes")
        for index, value in read.items():
            fixed = (axis for axis, place in maps[index].items() if place in layout)
            if any(axis not in self._layouts.get(value, {}) and self._dims(value)[axis] != 1 for axis in fixed):
                raise NearMiss(f"{label(node)} joins it with an axis that is not padded")
        if op(node) in ("CumSum", "Trilu", ROTARY) or site is not None:  # These count places along an axis.
            has_own_rows = op(node) == ROTARY and self._layouts.get(operands(node)[2])
            if not has_own_rows and any(self._outer(result, axis, layout) != 1 for axis in layout if axis or not site):
                raise NearMiss(f"{label(node)} has it merged with another axis")
        return layout

    def _outer(self, value: ir.Value, axis: int, layout: Layout) -> Dim | None:
        return divide(self._dims(value)[axis], layout[axis] * self.length)

    def _across(self, node: ir.Node, index: int, axis: int, site: AttentionSite | None) -> Layout:
        """For an axis along which the node mixes its entries. Returns the result's axis, if it keeps one."""
        name, value = op(node), node.inputs[index]
        assert value is not None
        is_whole = self._dims(value)[axis] == self.length
        if name in ("Gather", "GatherElements", "Slice") and not index and self._picks_real(node, axis):
            return {}
        if cause := self._nan_in(node):
            raise NearMiss(f"{label(node)} may read the padding, where {cause} may give NaN")
        if is_whole and site is not None and self._hides_keys(site, index, axis):
            return {}
        if is_whole and name == "Softmax" and self._hides(value, axis):
            return {axis: 1}
        if is_whole and name in ("Einsum", "MatMul") and self._has_zero_factor(node, index, axis):
            return {}
        if is_whole and axis in (reduced := reduced_along(node, self.shapes) or ()):
            is_sum = name in ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
            if is_sum and self._is_zero(value, axis, *reduced):
                return {}
            is_extreme = name in ("ArgMax", "ArgMin", "ReduceMax", "ReduceMin")
            if is_extreme and self._repeats(value) and not attribute(node, "select_last_index"):
                return {}
            if name in ("ArgMax", "ReduceMax") and self._in_padding(value, axis, is_masked, *reduced):
                return {}
        hint = "" if self.contract.masks or self.contract.lengths else ", and no input is a mask"
        raise NearMiss(f"{label(node)} may read the padding{hint}")

    def _repeats(self, value: ir.Value) -> bool:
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
                return 0  # `_hides` has shown that the row keeps another.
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
        dims = self._dims(node.inputs[0])
        return [dims[axis] for axis in reduced_along(node, self.shapes) or ()] == [self.length]

    def _real_index(self, value: ir.Value, elements: Elements) -> list[Dim]:
        layout, index = self._layouts.get(value, {}), []
        for axis, dim in enumerate(self._dims(value)):
            is_outermost = axis in layout and self._outer(value, axis, layout) == 1
            index.append(elements.below(self._real * layout[axis] if is_outermost else dim))
        return index

    def _in_padding(self, value: ir.Value, axis: int, test: Callable[[Element], bool], *reduced: int) -> bool:
        """Along the `reduced` axes, the padding counts too."""
        elements = self._elements()
        index = self._real_index(value, elements)
        for other in reduced:
            index[other] = elements.below(self._dims(value)[other])
        index[axis] = self._real + elements.below(self.length - self._real)
        return elements.prove(lambda each: test(each.at(value, index)))

    def _is_zero(self, value: ir.Value, axis: int, *reduced: int) -> bool:
        return self._in_padding(value, axis, lambda each: each == 0, *reduced)

    def _has_zero_factor(self, node: ir.Node, index: int, axis: int) -> bool:
        if (letters := product_letters(node, self.shapes)) is None:
            return False
        letter = letters[index][axis]
        sides = [(value, own) for value, own in zip(operands(node), letters, strict=False) if letter in own]
        if not all(own.index(letter) in self._layouts.get(value, {}) for value, own in sides):
            return False
        return any(
            self._is_zero(value, own.index(letter), *(own.index(each) for each in own if each not in letters[-1]))
            for value, own in sides
        )

    def _hides(self, scores: ir.Value, axis: int) -> bool:
        """A row with no key left would spread its weight over the padding too."""
        return self._in_padding(scores, axis, is_masked) and self._keeps_a_key(scores, axis)

    def _keeps_a_key(self, scores: ir.Value, axis: int) -> bool:
        """The one that a lone mask is sure to keep, or else the first, or else each token's own."""
        masks = self.contract.masks
        rows = [each for each in self._layouts[scores] if each != axis and self._dims(scores)[each] == self.length]
        some = self.shapes.unknowns.fresh()

        if (len(masks) == 1 and self._keeps(scores, {axis: some}, some)) or self._keeps(scores, {axis: 0}, None):
            return True
        if self._keeps(scores, {axis: 0}, 0):
            self.unmasked = max(self.unmasked, 1)
            return True
        self.unmasked = sys.maxsize
        are_flat = all(len(self._dims(each)) == 2 for each in masks)
        return are_flat and any(self._keeps(scores, {axis: some, row: some}, some) for row in rows)

    def _keeps(self, scores: ir.Value, at: Mapping[int, Dim], kept: Dim | None, *whole: int) -> bool:
        """Whether the scores at these places are unmasked. Along the `whole` axes, those in the padding too."""
        elements = self._elements(kept)
        elements.facts.known.append(self._real - (kept or 0) - 1)
        index = [at.get(axis, each) for axis, each in enumerate(self._real_index(scores, elements))]
        for axis in whole:
            index[axis] = elements.below(self._dims(scores)[axis])
        return elements.prove(lambda each: is_ordinary(each.at(scores, index)))

    def _hides_keys(self, site: AttentionSite, index: int, axis: int) -> bool:
        node, bias = site.node, site.bias
        is_of_bias = index == site.bias_input and axis == len(self._dims(bias)) - 1
        if not site.has_only_offsets or (site.key_axes.get(index) != axis and not is_of_bias):
            return False
        if bias is None or (last := len(self._dims(bias)) - 1) not in self._layouts.get(bias, {}):
            return is_causal(node) and bias is None
        if bias.dtype == ir.DataType.BOOL:  # A row with no key gives zeros.
            return is_causal(node) or self._is_zero(bias, last)
        return (is_causal(node) or self._in_padding(bias, last, is_masked)) and self._keeps_a_key(bias, last)

    def _picks_real(self, node: ir.Node, axis: int) -> bool:
        data, layout = operands(node)[0], self._layouts[operands(node)[0]]
        if self._outer(data, axis, layout) != 1:
            return False
        elements, real = self._elements(picks=True), self._real * layout[axis]
        picked: Element
        if op(node) == "Slice":
            cuts = [
                each[1:] for each in slice_bounds(self.shapes, node) or () if each[0] % len(self._dims(data)) == axis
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


def _is_kept_from_zero(value: ir.Value) -> bool:
    """By an epsilon or a floor, as in a norm, or as an exponential is."""
    steps = upstream([value], lambda node: op(node) in (*RESHAPES, "Cast", "Expand", "Pow", "Sqrt"))
    makers = [value.producer(), *(operands(node)[0].producer() for node in steps)]
    floors = (node for node in makers if node is not None and op(node) in ("Add", "Clip", "Max"))
    return "Exp" in map(op, makers) or any(scalar(each) for node in floors for each in node.inputs[:2])
