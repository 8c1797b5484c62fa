"""Products with a weight, and the bias that follows them."""

from dataclasses import dataclass

import onnx_ir as ir

from ...graph.nodes import operands, weight
from .base import FusionBuilder, is_vector, source


@dataclass(frozen=True)
class Linear:
    """`data @ matrix + bias`."""

    data: ir.Value
    matrix: ir.Value
    bias: ir.Value | None
    nodes: tuple[ir.Node, ...]


def split_bias(value: ir.Value, near: ir.Node, builder: FusionBuilder) -> tuple[ir.Value, ir.Value] | None:
    """The two operands, if the value is a tensor plus a constant along its last axis."""
    if (node := source(value, near, "Add")) is not None:
        for data, bias in (operands(node), operands(node)[::-1]):
            if (dims := builder.shapes[data]) and is_vector(bias, dims[-1]):
                return data, bias
    return None


def linear(value: ir.Value, near: ir.Node, builder: FusionBuilder) -> Linear | None:
    result, bias = split_bias(value, near, builder) or (value, None)
    node = source(result, near, "MatMul")
    if node is None or (matrix := weight(node.inputs[1])) is None or len(matrix.shape) != 2:
        return None
    if bias is not None and weight(bias) is None:
        return None
    nodes = (node, source(value, near, "Add")) if bias is not None else (node,)
    return Linear(operands(node)[0], operands(node)[1], bias, tuple(each for each in nodes if each is not None))
