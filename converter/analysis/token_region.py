"""The stretch of a model around its attentions that can be run on another number of tokens.

Any set of nodes that work on each token by itself will do: tokens are changed where they enter it, and changed back
where they leave. Each such place costs a kernel, so the set is grown and trimmed to have few.

A tensor's token axis has the size of the sequence, or a multiple of it with the tokens innermost, as in
[batch * tokens, width].
"""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from ..graph.nodes import array, op, operand, operands, producer
from ..ops import RESHAPES
from ..ops.attention import ROTARY, STANDARD_ROTARY
from .axis_maps import axis_map, ignores_places
from .shapes import Dim, Dims, ShapeBuilder, Shapes, divide, product
from .shapes.build import reshape_target
from .shapes.rules import slice_bounds

RESIZED = "_resized"  # Ends the name of a tensor that has other tokens than the original's.
TokenAxes = dict[int, int]  # For each input that has the tokens: their axis.
# From a tensor, its token axis and a builder at the place, to the tensor with the other tokens.
Change = Callable[[ir.Value, int, ShapeBuilder], ir.Value]
Seed = tuple[int | None, TokenAxes]  # The token axis of a node's result, if it has one, and those of its inputs.


def token_inputs(node: ir.Node, axis: int, length: Dim, shapes: Shapes) -> TokenAxes | None:
    """Given the token axis of the node's results. None unless each token's results follow from that token alone."""
    name, dims, data = op(node), shapes[node.outputs[0]], shapes[operand(node, 0)]
    if not dims or data is None or axis >= len(dims) or divide(shapes.unknowns.unless_one(dims[axis]), length) is None:
        return None
    if name in RESHAPES:
        before = _same_stride(dims, axis, data, length)
        return None if before is None else {0: before}
    if name == ROTARY:
        start, tables = array(node.inputs[1]), [shapes[each] or (0,) for each in node.inputs[2:]]
        has_row_each = start is not None and start.tolist() == [0] and all(each[0] == dims[axis] for each in tables)
        return {0: axis, 2: 0, 3: 0} if has_row_each and axis == len(dims) - 2 else None
    if name == STANDARD_ROTARY and len(node.inputs) == 3:  # With no positions, its tables have a row for each token.
        has_row_each = all((shapes[each] or ())[1:2] == (dims[axis],) for each in node.inputs[1:])
        return {0: 1, 1: 1, 2: 1} if has_row_each and (len(dims), axis) == (3, 1) else None
    return _mapped(node, axis, dims, shapes) if ignores_places(node) and _takes_any_count(node, axis, shapes) else None


def token_axis_after(node: ir.Node, index: int, axis: int, length: Dim, shapes: Shapes) -> tuple[int, TokenAxes] | None:
    """Given the token axis of one input: that of the results, and those of all inputs."""
    for result_axis in range(len(shapes[node.outputs[0]] or ())):
        if (found := token_inputs(node, result_axis, length, shapes)) is not None and found.get(index) == axis:
            return result_axis, found
    return None


def _same_stride(dims: Dims, axis: int, other: Dims, length: Dim) -> int | None:
    stride = product(dims[axis + 1 :])
    for place, size in enumerate(other):
        if size != 1 and divide(size, length) is not None and product(other[place + 1 :]) == stride:
            return place
    return None


def _mapped(node: ir.Node, axis: int, dims: Dims, shapes: Shapes) -> TokenAxes | None:
    """The axes in front of the tokens must pass through too, since packing merges them with the tokens."""
    if any(value is not None and shapes[value] is None for value in node.inputs):
        return None
    found, size = {}, shapes.unknowns.unless_one(dims[axis])
    for index, value in enumerate(node.inputs):
        own, mapped = shapes[value] or (), axis_map(node, index, node.outputs[0], shapes)
        for place in (before for before, after in mapped.items() if after == axis and own[before] != 1):
            keeps_front = all(mapped.get(each) == each + axis - place for each in range(place))
            if not keeps_front or shapes.unknowns.unless_one(own[place]) != size:
                return None
            found[index] = place
    return found or None


def _takes_any_count(node: ir.Node, axis: int, shapes: Shapes) -> bool:
    """Whether the sizes that the node is given leave the tokens and the axes in front of them alone."""
    data, dims = (shapes[each] or () for each in (node.inputs[0], node.outputs[0]))
    if op(node) == "Expand":
        is_same_front = len(data) == len(dims) and data[: axis + 1] == dims[: axis + 1]
        return is_same_front and all(isinstance(each, int) for each in dims[axis + 1 :])
    if op(node) == "Slice":
        bounds = slice_bounds(shapes, node)
        return bounds is not None and all(each % len(data) > axis for each, *_ in bounds)
    return True


class TokenRegion:
    def __init__(self, seeds: Mapping[ir.Node, Seed], length: Dim, shapes: Shapes) -> None:
        """The seeds are of one graph."""
        self.length, self.shapes, self.graph = length, shapes, next(iter(seeds)).graph
        self.inputs: dict[ir.Node, TokenAxes] = {}
        self.axes: dict[ir.Value, int] = {}
        for node, seed in seeds.items():
            self._add(node, *seed)
        nodes = [node for node in self.graph or () if node not in seeds]
        for node in nodes:
            self._grow_forward(node)
        for node in reversed(nodes):
            if node in self.inputs:
                self._trim(node)
        for node in reversed(nodes):
            if node not in self.inputs:
                self._grow_back(node)
        self.nodes = [node for node in self.graph or () if node in self.inputs]

    def is_worth_holding(self, crossings: int, saved: int) -> bool:
        """For a node at the edge: how many tensors enter or leave because it is held, and how many no longer do."""
        return crossings <= saved

    def can_hold(self, node: ir.Node, axis: int, inputs: TokenAxes) -> bool:
        """Only floats can be padded on every provider."""
        has_shapes = all(self.shapes[value] is not None for value in node.outputs if value.name)
        values = (node.inputs[index] for index in inputs)
        return has_shapes and all(each and each.dtype and each.dtype.is_floating_point() for each in values)

    def outside_uses(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        return [(node, index) for node, index in value.uses() if self._read_as(node, index) != self.axes[value]]

    @property
    def exits(self) -> list[ir.Value]:
        return [value for value in self.axes if self._is_exit(value)]

    def resize(self, builder: ShapeBuilder, resized: Callable[[Dims, int], Dims], enter: Change, leave: Change) -> None:
        """Edits the nodes in place. `resized` gives a tensor's new shape from its old one and its token axis."""
        shapes, editor = self.shapes, builder.editor
        exits = {value: self.outside_uses(value) for value in self.exits}
        entered: dict[tuple[ir.Value, int], ir.Value] = {}
        for node in self.nodes:
            for index, axis in self.inputs[node].items():
                if (value := node.inputs[index]) is not None and self.axes.get(value) != axis:
                    if (value, axis) not in entered:
                        entered[value, axis] = enter(value, axis, builder.at(node))
                    node.replace_input_with(index, entered[value, axis])
            for value in (each for each in node.outputs if each in self.axes):
                name, dims, declared = value.name, shapes[value] or (), value.shape
                value.name = editor.name(f"{name}{RESIZED}")
                builder.declare(value, resized(dims, self.axes[value]))
                if op(node) in ("Expand", "Reshape"):
                    self._retarget(node, builder)
                if value in exits:
                    back = leave(value, self.axes[value], builder.after(value))
                    shapes[back], back.name, back.shape = dims, name, declared
                    for reader, index in exits[value]:
                        reader.replace_input_with(index, back)
                    _hand_over_output(value, back)

    def _retarget(self, node: ir.Node, builder: ShapeBuilder) -> None:
        before, after = (self.shapes[each] or () for each in (node.inputs[0], node.outputs[0]))
        target: list[Dim] = [1 if old == new else new for old, new in zip(before, after, strict=False)]
        if op(node) == "Reshape":
            short = reshape_target(before, after)
            target = [*(after if short.count(-1) > 1 else short)]
            node.attributes.pop("allowzero", None)
        node.replace_input_with(1, builder.at(node).vector(target))

    def _add(self, node: ir.Node, axis: int | None, inputs: TokenAxes) -> None:
        self.inputs[node] = inputs
        if axis is not None:
            self.axes |= {value: axis for value in node.outputs if value.name}

    def _read_as(self, node: ir.Node, index: int) -> int | None:
        return self.inputs.get(node, {}).get(index)

    def _is_exit(self, value: ir.Value) -> bool:
        return value.is_graph_output() or bool(self.outside_uses(value))

    def _is_read_by_others(self, node: ir.Node, value: ir.Value | None) -> bool:
        uses = () if value is None else value.uses()
        return any(reader is not node and self._read_as(reader, index) is not None for reader, index in uses)

    def _grow_forward(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value in self.axes:
                found = token_axis_after(node, index, self.axes[value], self.length, self.shapes)
                if found is not None and self.can_hold(node, *found):
                    self._add(node, *found)
                return

    def _trim(self, node: ir.Node) -> None:
        """Let go of a last node, unless more tensors would then leave."""
        if any(self._is_read_by_others(node, value) for value in node.outputs):
            return
        results = [value for value in node.outputs if value in self.axes]
        held = {value for value in operands(node) if value in self.axes and not self._is_exit(value)}
        if not self.is_worth_holding(len(results) + 1, len(held)):  # On a tie, the smaller region wins.
            del self.inputs[node]
            for value in results:
                del self.axes[value]

    def _grow_back(self, node: ir.Node) -> None:
        """Take in a node that only the region reads, unless more tensors would then enter."""
        results = [value for value in node.outputs if value.name]
        axes = {self._read_as(*use) for value in results for use in value.uses()}
        if len(axes) != 1 or (axis := axes.pop()) is None or any(value.is_graph_output() for value in results):
            return
        if (inputs := token_inputs(node, axis, self.length, self.shapes)) and self.can_hold(node, axis, inputs):
            fresh = {value for index in inputs if not self._is_read_by_others(node, value := node.inputs[index])}
            if self.is_worth_holding(len(fresh), len(results)):
                self._add(node, axis, inputs)


def _hand_over_output(old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output() and (graph := producer(old).graph) is not None:
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
        for index in [index for index, each in enumerate(graph.outputs) if each is old]:
            graph.outputs[index] = new
