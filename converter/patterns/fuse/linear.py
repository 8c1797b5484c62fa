"""Products with a weight, and the bias that follows them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, op, operand, operands, weight
from .rewriter import NearMiss, Rewriter, is_vector, only_reader, source


@dataclass(frozen=True)
class Linear:
    """`data @ matrix + bias`."""

    data: ir.Value
    matrix: ir.Value
    bias: ir.Value | None
    nodes: tuple[ir.Node, ...]


def split_bias(value: ir.Value, near: ir.Node, rewriter: Rewriter) -> tuple[ir.Value, ir.Value] | None:
    """The two operands, if the value is a tensor plus a constant along its last axis."""
    if (node := source(value, near, "Add")) is not None:
        for data, bias in (operands(node), operands(node)[::-1]):
            if (dims := rewriter.shapes[data]) and is_vector(bias, dims[-1]):
                return data, bias
    return None


def linear(value: ir.Value, near: ir.Node, rewriter: Rewriter) -> Linear | None:
    result, bias = split_bias(value, near, rewriter) or (value, None)
    node = source(result, near, "MatMul")
    if node is None or (matrix := weight(node.inputs[1])) is None or len(matrix.shape) != 2:
        return None
    if bias is not None and weight(bias) is None:
        return None
    nodes = (node, source(value, near, "Add")) if bias is not None else (node,)
    return Linear(operands(node)[0], operands(node)[1], bias, tuple(each for each in nodes if each is not None))


def unflatten_gemm(node: ir.Node, rewriter: Rewriter) -> None:
    """Write a Gemm on flattened rows as MatMul and Add, so that the op after it can take the bias in.

    Where none does, the runtime makes a Gemm of the two again.
    """
    if node.outputs[0].dtype != rewriter.dtype or (tensor := weight(node.inputs[1])) is None:
        return
    if (
        len(tensor.shape) != 2
        or attribute(node, "transA")
        or attribute(node, "alpha", 1) != 1
        or attribute(node, "beta", 1) != 1
    ):
        return
    data, matrix, bias, reshape = operands(node)[0], operands(node)[1], operand(node, 2), only_reader(node.outputs[0])
    depth, width = rewriter.dims(matrix)[:: -1 if attribute(node, "transB") else 1]
    dims = rewriter.shapes[reshape.outputs[0]] if reshape is not None and op(reshape) == "Reshape" else None
    if reshape is None or not dims or dims[-1] != width or not (bias is None or is_vector(bias, width)):
        return
    if attribute(node, "transB") and only_reader(matrix) is not node:
        return
    try:
        data = rewriter.reshape(data, (*dims[:-1], depth), node)
    except NearMiss:
        return
    if attribute(node, "transB"):
        shape = tensor.shape.numpy()[::-1]
        matrix = rewriter.editor.derive(np.transpose, [matrix], f"{matrix.name}_transposed", shape=shape)
    result = rewriter.fused(node, "MatMul", [data, matrix], dims, [node])
    if bias is not None:
        result = rewriter.fused(node, "Add", [result, bias], dims, [node])
    rewriter.replace(reshape.outputs[0], result)
