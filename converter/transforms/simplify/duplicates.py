"""Nodes that compute what an earlier node already has."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from ...analysis.shapes import Builder, Shapes
from ...graph.notes import PINNED
from ...ops import RANDOM

PLAIN = ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS")


class Duplicates:
    def __init__(self, shapes: Shapes, builder: Builder) -> None:
        self.shapes, self.builder = shapes, builder
        self._seen: dict[Hashable, ir.Node] = {}

    def earlier(self, node: ir.Node) -> Sequence[ir.Value]:
        """The results of an earlier node that equal this one's, if there is such a node."""
        key = self._meaning(node)
        if key is None:
            return ()
        for graph in self.builder.scopes(node):
            if (first := self._seen.get((graph, key))) is not None:
                return first.outputs
        self._seen[node.graph, key] = node
        return ()

    def _meaning(self, node: ir.Node) -> Hashable:
        # An op of another domain may be random or keep state.
        if node.domain or node.op_type in RANDOM or node.op_type == "Dropout":
            return None
        contents = self.shapes.contents(node.outputs[0])
        if contents is not None and contents.dtype == object and None not in (sizes := tuple(contents.flat)):
            return node.outputs[0].dtype, contents.shape, sizes
        attributes = []
        for name, each in sorted(node.attributes.items()):
            if each.type.name in PLAIN:
                attributes.append((name, repr(each.value)))
            elif each.type == ir.AttributeType.TENSOR and each.value.size == 1:
                attributes.append((name, f"{each.value.dtype}{each.value.numpy().tolist()}"))
            else:
                return None
        present = tuple(bool(value.name) for value in node.outputs)
        # The user's choices go by name, so a node that they chose stands for itself alone.
        chosen = node if PINNED.of(node) else None
        return node.op_type, tuple(node.inputs), tuple(attributes), present, chosen
