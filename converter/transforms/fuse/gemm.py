"""A Gemm on flattened rows as MatMul and Add, so that the op after it can take the bias in.

Where none does, the runtime makes a Gemm of the two again.
"""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, op, operand, operands, weight
from ..driver import NearMiss, Rewrite
from .base import Fusion, Phase, is_vector


class FlattenedGemm(Fusion):
    kind, roots, is_reported = "flattened Gemm", ("Gemm",), False
    phase = Phase.FIRST

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        tensor, reshape = weight(node.inputs[1]), self.builder.readers.only(node.outputs[0])
        if tensor is None or len(tensor.shape) != 2 or reshape is None or op(reshape) != "Reshape":
            return None
        if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
            return None
        width = tensor.shape.numpy()[0 if attribute(node, "transB") else 1]
        dims, bias = self.shapes[reshape.outputs[0]], operand(node, 2)
        if not dims or dims[-1] != width or (bias is not None and not is_vector(bias, width)):
            return None
        builder, (data, matrix) = self.builder, operands(node)[:2]
        builder.require_type([node])
        if not (builder.has("MatMul") and builder.has("Add")):
            raise NearMiss("the target has no MatMul or Add of its type")
        if attribute(node, "transB"):
            if builder.readers.only(matrix) is not node:
                raise NearMiss("its weight would be stored twice")
            shape = ir.Shape(list(matrix.shape or ())[::-1])
            matrix = builder.editor.derive(np.transpose, [matrix], f"{matrix.name}_transposed", shape=shape)
        data = builder.reshape(data, (*dims[:-1], builder.dims(matrix)[0]))
        result = builder.fused("MatMul", [data, matrix], dims, [node])
        return Rewrite(
            {reshape.outputs[0]: result if bias is None else builder.fused("Add", [result, bias], dims, [node])}
        )
