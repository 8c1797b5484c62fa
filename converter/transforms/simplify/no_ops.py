"""Nodes whose result is one of their inputs."""

import onnx_ir as ir

from ...analysis.shapes import Shapes
from ...analysis.shapes.rules import slice_bounds
from ...graph.nodes import attribute, op, operand, scalar

# For each op: the number that changes nothing, and the inputs that may hold it.
NEUTRAL = {"Add": (0, (0, 1)), "And": (1, (0, 1)), "Div": (1, (1,)), "Mul": (1, (0, 1)), "Sub": (0, (1,))}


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
