"""The stretch of a model around its attentions that can be run on another number of tokens.

Any set of token-wise nodes will do: tokens are changed where they enter it, and changed back where they leave. Each
such place costs a kernel, so the set is grown and trimmed to have few. In a transformer it has one of each.
"""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from ..graph.nodes import op, operands, producer
from .shapes import Builder, Dim, Dims, Shapes
from .shapes.build import reshape_target
from .tokenwise import TokenAxes, token_axis_after, token_inputs

# From a tensor, its token axis and the node to build in front of, to the tensor with the other tokens.
Change = Callable[[ir.Value, int, ir.Node], ir.Value]
Seed = tuple[int | None, TokenAxes]  # The token axis of a node's result, if it has one, and those of its inputs.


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

    def resize(self, builder: Builder, resized: Callable[[Dims, int], Dims], enter: Change, leave: Change) -> None:
        """Edits the nodes in place. `resized` gives a tensor's new shape from its old one and its token axis."""
        shapes, editor = self.shapes, builder.editor
        exits = {value: self.outside_uses(value) for value in self.exits}
        entered: dict[tuple[ir.Value, int], ir.Value] = {}
        for node in self.nodes:
            for index, axis in self.inputs[node].items():
                if (value := node.inputs[index]) is not None and self.axes.get(value) != axis:
                    if (value, axis) not in entered:
                        entered[value, axis] = enter(value, axis, node)
                    node.replace_input_with(index, entered[value, axis])
            for value in (each for each in node.outputs if each in self.axes):
                name, dims, declared = value.name, shapes[value] or (), value.shape
                value.name = editor.name(f"{name}_resized")
                builder.declare(value, resized(dims, self.axes[value]))
                if op(node) in ("Expand", "Reshape"):
                    self._retarget(node, builder)
                if value in exits:
                    back = leave(value, self.axes[value], builder.after(value))
                    shapes[back], back.name, back.shape = dims, name, declared
                    for reader, index in exits[value]:
                        reader.replace_input_with(index, back)
                    _hand_over_output(value, back)

    def _retarget(self, node: ir.Node, builder: Builder) -> None:
        before, after = (self.shapes[each] or () for each in (node.inputs[0], node.outputs[0]))
        target: list[Dim] = [1 if old == new else new for old, new in zip(before, after, strict=False)]
        if op(node) == "Reshape":
            short = reshape_target(before, after)
            target = [*(after if short.count(-1) > 1 else short)]
            node.attributes.pop("allowzero", None)
        node.replace_input_with(1, builder.vector(target, node))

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
