"""Nodes that work on each token by itself, so that tokens may be added, dropped or reordered around them.

A tensor's token axis has the size of the sequence, or a multiple of it with the tokens innermost, as in
[batch * tokens, width].
"""

import onnx_ir as ir

from ..graph.nodes import array, attribute, op, operand, weight
from ..ops import ELEMENTWISE, RESHAPES
from .shapes import Dim, Dims, Shapes, divide, product
from .shapes.rules import BROADCASTING, slice_bounds

TokenAxes = dict[int, int]  # For each input that has the tokens: their axis.

# fmt: off
_POINTWISE = ELEMENTWISE | BROADCASTING | {
    "Cast", "Cos", "Exp", "Log", "Not", "PRelu", "Reciprocal", "Sin", "Sqrt",
    "com.microsoft.BiasAdd", "com.microsoft.BiasGelu", "com.microsoft.FastGelu",
}
_ON_THE_LAST_AXIS = (
    "com.microsoft.BiasSplitGelu", "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
)
_FROM_AN_AXIS_ON = (
    "LayerNormalization", "LpNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "Softmax",
)
# fmt: on


def token_inputs(node: ir.Node, axis: int, length: Dim, shapes: Shapes) -> TokenAxes | None:
    """Given the token axis of the node's results. None unless each token's results follow from that token alone."""
    name, dims, data = op(node), shapes[node.outputs[0]], shapes[operand(node, 0)]
    if not dims or data is None or axis >= len(dims) or divide(shapes.unknowns.unless_one(dims[axis]), length) is None:
        return None
    if name in RESHAPES:
        before = _same_stride(dims, axis, data, length)
        return None if before is None else {0: before}
    if name in _POINTWISE or (name in _ON_THE_LAST_AXIS and axis < len(dims) - 1):
        return _broadcast(node, axis, dims, shapes)
    if name == "Gather" and weight(node.inputs[0]) is not None and not attribute(node, "axis", 0):
        return {1: axis} if axis < len(shapes[node.inputs[1]] or ()) else None
    if name in _FROM_AN_AXIS_ON:
        first = attribute(node, "axis", 1 if name == "Softmax" and shapes.model.opset_imports[""] < 13 else -1)
        return _broadcast(node, axis, dims, shapes) if first % len(dims) > axis else None
    if name == "com.microsoft.RotaryEmbedding":
        start, tables = array(node.inputs[1]), [shapes[each] or (0,) for each in node.inputs[2:]]
        has_row_each = start is not None and start.tolist() == [0] and all(each[0] == dims[axis] for each in tables)
        return {0: axis, 2: 0, 3: 0} if has_row_each and axis == len(dims) - 2 else None
    if data[: axis + 1] != dims[: axis + 1] or axis >= len(data) - 1 or not _keeps_first_axes(node, axis, shapes):
        return None
    return dict.fromkeys(range(len(node.inputs) if name == "Concat" else 1), axis)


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


def _broadcast(node: ir.Node, axis: int, dims: Dims, shapes: Shapes) -> TokenAxes | None:
    found = {}
    for index, value in enumerate(node.inputs):
        if (own := () if value is None else shapes[value]) is None:
            return None
        place = axis - len(dims) + len(own)
        if place >= 0 and own[place] != 1:
            if shapes.unknowns.unless_one(own[place]) != shapes.unknowns.unless_one(dims[axis]):
                return None
            found[index] = place
    return found


def _keeps_first_axes(node: ir.Node, axis: int, shapes: Shapes) -> bool:
    """Whether the node works along later axes alone."""
    data, dims, second = (shapes[each] or () for each in (node.inputs[0], node.outputs[0], operand(node, 1)))
    match op(node):
        case "MatMul":
            return len(second) == 2
        case "com.microsoft.MatMulNBits":
            return True
        case "Gemm":
            return not attribute(node, "transA") and len(shapes[operand(node, 2)] or ()) < 2
        case "Concat" | "Gather" | "Split":
            return attribute(node, "axis", 0) % len(data) > axis
        case "Expand":
            return len(data) == len(dims) and all(isinstance(each, int) for each in dims[axis + 1 :])
        case "Slice":
            bounds = slice_bounds(shapes, node)
            return bounds is not None and all(each % len(data) > axis for each, *_ in bounds)
        case name if name.startswith("Reduce"):
            axes = shapes.integers(node, 1, "axes")
            return bool(axes) and all(each % len(data) > axis for each in axes or ())
    return False
