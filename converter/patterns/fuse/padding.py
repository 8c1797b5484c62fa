"""Zero columns for a large matrix whose width keeps it off the tensor cores' fast kernels."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import key, op, operands, weight
from .rewriter import Fusion, NearMiss, Rewriter, made, missed, only_reader, source

ALIGNED, PADDED = 8, 64  # Rows of 16 bytes are enough for the fast kernels, and rows of 128 suit them best.
LARGE = 1 << 20  # Elements. Below this, the Slice afterwards would cost more than is gained.


def pad_matrix(node: ir.Node, rewriter: Rewriter) -> Fusion | None:
    if op(node) != "MatMul" or node.outputs[0].dtype != rewriter.dtype or rewriter.target.name == "onnx":
        return None
    data, matrix = operands(node)
    transpose = source(matrix, node, "Transpose")
    tensor, dims = weight(transpose.inputs[0] if transpose else matrix), rewriter.shapes[node.outputs[0]]
    if tensor is None or len(tensor.shape) != 2 or tensor.size < LARGE or not dims:
        return None
    depth, width = rewriter.dims(matrix)
    if not isinstance(depth, int) or not isinstance(width, int) or width % ALIGNED == 0 or depth % ALIGNED:
        return None
    anchor, extra = key(node), -width % PADDED
    try:
        if transpose is None and only_reader(matrix) is node:
            pad = ((0, 0), (0, extra))
            wide = rewriter.editor.derive(
                lambda each: np.pad(each, pad), [matrix], f"{matrix.name}_padded", shape=[depth, width + extra]
            )
        else:
            # A shared weight stays stored once. The runtime builds the padded copy when it loads the model.
            zeros = rewriter.editor.constant(np.zeros((depth, extra), rewriter.dtype.numpy()), "padding")
            wide = rewriter.add(node, "Concat", matrix, zeros, axis=1)
        result = rewriter.fused(node, "MatMul", [data, wide], (*dims[:-1], width + extra), [node])
        rewriter.replace(node.outputs[0], rewriter.slice(result, {len(dims) - 1: width}, node))
    except NearMiss as miss:
        return missed("padded matrix", node, miss)
    return made("padded matrix", anchor, "MatMul", [node])
