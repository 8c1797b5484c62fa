"""Proving from the graph that padding one dynamic axis changes no result.

One walk finds, for each tensor, its axes that grow with the padding. Its other entries must be what they were:

1. A node may work entry by entry along such an axis.
2. It may sum along it, or take a Softmax or a maximum, where the padding is shown to be zero or masked.
3. It may pick entries that are shown to be real.
4. No padding that may be NaN is mixed with real entries, since a factor of zero does not hide it.
5. The padded size may shape a tensor, and may not go into its values.

Any other node spoils its results and all that is made from them. That matters only if it reaches an output.
"""

import onnx_ir as ir

from ...graph.builder import NearMiss
from ...graph.nodes import SHAPE_READERS, attribute, bodies, label, op, operands, walk
from ...ops import BIAS_INPUT, RANDOM, RESHAPES
from ...ops.attention import ROTARY
from ..attention import AttentionSite, attention_site
from ..axis_maps import axis_map, reduced_along
from ..elements import is_masked
from ..shapes import Dim, Dims, Shapes, Symbolic, divide, product
from ..shapes.dims import unknowns
from .entries import Contract, Entries, Layout
from .nans import Nans

# The input that only says how large the result is.
_SIZE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Resize": 3, "Slice": 2}


class PaddingProof:
    def __init__(self, shapes: Shapes, length: Symbolic, contract: Contract) -> None:
        self.shapes, self.length = shapes, length
        self.entries = Entries(shapes, length, contract)
        self._layouts, self._dims, self._nans = self.entries.layouts, self.entries.dims, Nans(self.entries)
        self._spoilt: dict[ir.Value, str] = {}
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
            if layout:
                self._nans.learn(node, value)
            sizes = [dim for axis, dim in enumerate(self.shapes[value] or ()) if axis not in layout]
            sizes += filter(None, self.shapes.elements(value) or ())
            self._fixed |= {number for dim in sizes for number in unknowns(dim)} - set(unknowns(self.length))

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
            if not has_own_rows and any(
                self.entries.outer(result, axis, layout) != 1 for axis in layout if axis or not site
            ):
                raise NearMiss(f"{label(node)} has it merged with another axis")
        return layout

    def _across(self, node: ir.Node, index: int, axis: int, site: AttentionSite | None) -> Layout:
        """For an axis along which the node mixes its entries. Returns the result's axis, if it keeps one."""
        name, value = op(node), node.inputs[index]
        assert value is not None
        is_whole = self._dims(value)[axis] == self.length
        if name in ("Gather", "GatherElements", "Slice") and not index and self.entries.picks_real(node, axis):
            return {}
        if cause := self._nans.read_by(node):
            raise NearMiss(f"{label(node)} may read the padding, where {cause} may give NaN")
        if is_whole and site is not None and self.entries.hides_keys(site, index, axis):
            return {}
        if is_whole and name == "Softmax" and self.entries.hides(value, axis):
            return {axis: 1}
        if is_whole and name in ("Einsum", "MatMul") and self.entries.has_zero_factor(node, index, axis):
            return {}
        if is_whole and axis in (reduced := reduced_along(node, self.shapes) or ()):
            is_sum = name in ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
            if is_sum and self.entries.is_zero(value, axis, *reduced):
                return {}
            is_extreme = name in ("ArgMax", "ArgMin", "ReduceMax", "ReduceMin")
            if is_extreme and self.entries.repeats(value) and not attribute(node, "select_last_index"):
                return {}
            if name in ("ArgMax", "ReduceMax") and self.entries.in_padding(value, axis, is_masked, *reduced):
                return {}
        hint = "" if self.entries.contract.masks or self.entries.contract.lengths else ", and no mask covers that axis"
        raise NearMiss(f"{label(node)} may read the padding{hint}")
