"""Zero columns for a large matrix whose width keeps it off the tensor cores' fast kernels."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import operands, weight
from ..driver import Rewrite
from .base import Fusion, source

ALIGNED, PADDED = 8, 64  # Rows of 16 bytes are enough for the fast kernels, and rows of 128 suit them best.
FOLDED = (1 << 30) - (1 << 24)  # Bytes. The runtime computes no larger constant when it loads a model.
LARGE = 1 << 20  # Elements. Below this, the Slice afterwards would cost more than is gained.


class PaddedMatrix(Fusion):
    kind, roots = "padded matrix", ("MatMul",)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        builder, (data, matrix) = self.builder, operands(node)
        transpose = source(matrix, node, "Transpose")
        tensor = weight(transpose.inputs[0] if transpose else matrix)
        if tensor is None or len(tensor.shape) != 2 or tensor.size < LARGE:
            return None
        if node.outputs[0].dtype != builder.dtype or not self.shapes[node.outputs[0]]:
            return None
        if tensor.nbytes > FOLDED and (transpose or builder.readers.only(matrix) is not node):
            return None
        depth, width = builder.dims(matrix)
        assert isinstance(depth, int) and isinstance(width, int)
        if not width % ALIGNED or depth % ALIGNED:
            return None
        dims, extra = builder.dims(node.outputs[0]), -width % PADDED
        if weight(matrix) is not None and builder.readers.only(matrix) is node:
            pad, name = ((0, 0), (0, extra)), f"{matrix.name}_padded"
            wide = builder.editor.derive(lambda each: np.pad(each, pad), [matrix], name, shape=[depth, width + extra])
        else:
            # A shared weight stays stored once. The runtime builds the padded copy when it loads the model.
            zeros = builder.editor.constant(np.zeros((depth, extra), builder.dtype.numpy()), "padding")
            wide = builder.add("Concat", matrix, zeros, axis=1)
        result = builder.fused("MatMul", [data, wide], (*dims[:-1], width + extra), [node])
        return Rewrite({node.outputs[0]: builder.slice(result, {len(dims) - 1: width})}, "MatMul", [node])
