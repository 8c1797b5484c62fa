"""Nodes that are not needed: they return an input, repeat an earlier node, or undo each other."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from ...analysis.shapes import ShapeBuilder, Shapes
from ...analysis.shapes.rules import slice_bounds
from ...graph.nodes import attribute, op, operand, operands, producer, scalar, sole_reader, stands_for
from ...graph.notes import EXCLUDED, ORIGINS, PINNED
from ...ops import RANDOM

# For each op: the number that changes nothing, and the inputs that may hold it.
NEUTRAL = {"Add": (0, (0, 1)), "And": (1, (0, 1)), "Div": (1, (1,)), "Mul": (1, (0, 1)), "Sub": (0, (1,))}
PLAIN = ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS")


def passed_through(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    """The input that the node returns unchanged, if it does."""
    name, first, result = op(node), operand(node, 0), node.outputs[0]
    if first is None:
        return None

    def keeps_shape(value: ir.Value | None) -> bool:
        return shapes[value] is not None and shapes[value] == shapes[result]

    match name:
        case "Identity":
            return first
        case "Cast" if first.dtype == attribute(node, "to"):
            return first
        case "Concat":
            filled = [value for value in node.inputs if 0 not in (shapes[value] or ())]
            return filled[0] if len(filled) == 1 and (len(node.inputs) == 1 or keeps_shape(filled[0])) else None
        case "Dropout" if operand(node, 2) is None or scalar(node.inputs[2]) == 0:
            return None if any(mask.uses() for mask in node.outputs[1:]) else first
        case "Expand" | "Reshape" | "Tile" if keeps_shape(first):
            return first
        case "Pad" if (pads := shapes.integers(node, 1, "pads")) is not None and not any(pads):
            return first
        case "Slice" if keeps_shape(first) and (bounds := slice_bounds(shapes, node)):
            return first if all(step == 1 for *_, step in bounds) else None
        case "Transpose" if (order := attribute(node, "perm")) and list(order) == sorted(order):
            return first
    number, places = NEUTRAL.get(name, (0, ()))
    for place in places:
        other = node.inputs[1 - place]
        if scalar(node.inputs[place]) == number and (shapes[node.inputs[place]] == () or keeps_shape(other)):
            return other
    return None


class Duplicates:
    """Common subexpressions."""

    def __init__(self, shapes: Shapes, builder: ShapeBuilder) -> None:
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


def softmax_in_place(node: ir.Node, builder: ShapeBuilder) -> ir.Value | None:
    """For the Reshape that undoes a Flatten around a Softmax, as onnx writes one that it raises past opset 12."""
    softmax = operands(node)[0].producer() if op(node) == "Reshape" else None
    if softmax is None or op(softmax) not in ("LogSoftmax", "Softmax") or sole_reader(softmax.outputs[0]) is not node:
        return None
    flatten, dims = operands(softmax)[0].producer(), builder.shapes[node.outputs[0]]
    if flatten is None or op(flatten) != "Flatten" or not dims or any(map(PINNED.of, (flatten, softmax, node))):
        return None
    x, last = operands(flatten)[0], len(dims) - 1
    if builder.shapes[x] != dims or attribute(flatten, "axis", 1) not in (-1, last):
        return None
    if attribute(softmax, "axis", -1) not in (-1, 1) or softmax.graph is not node.graph:
        return None
    result = builder.add(op(softmax), x, axis=last)
    ORIGINS.set(producer(result), stands_for(softmax, node))
    return result


def resized_fill(node: ir.Node, builder: ShapeBuilder) -> ir.Value | None:
    """A tensor of one number that is resized, as a mask of ones is for a feature map, is made at that size."""
    fill, sizes = operands(node)[0].producer() if op(node) == "Resize" else None, operand(node, 3)
    if fill is None or op(fill) != "ConstantOfShape" or sizes is None or "axes" in node.attributes:
        return None
    is_plain = attribute(node, "mode", "nearest") == "nearest" and "keep_aspect_ratio_policy" not in node.attributes
    if not is_plain or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if builder.shapes[sizes] in (None, (0,)) or PINNED.of(node) or EXCLUDED.of(fill):
        return None
    result = builder.repeat(fill, sizes)
    ORIGINS.set(producer(result), stands_for(node))
    return result
