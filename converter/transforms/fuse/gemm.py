"""A Gemm on flattened rows as MatMul and Add, so that the op after it can take the bias in.

Where none does, the runtime makes a Gemm of the two again.
"""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, op, operand, operands, weight
from ..driver import NearMiss, Rewrite
from .base import Fusion, is_vector

_Found = tuple[ir.Node, ir.Value]  # The Gemm, and its result in the shape that it is given again.


class FlattenedGemm(Fusion[_Found]):
    kind, roots, is_reported = "flattened Gemm", ("Gemm",), False

    def match(self, node: ir.Node) -> _Found | None:
        tensor, reshape = weight(node.inputs[1]), self.builder.readers.only(node.outputs[0])
        if tensor is None or len(tensor.shape) != 2 or reshape is None or op(reshape) != "Reshape":
            return None
        if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
            return None
        width = tensor.shape.numpy()[0 if attribute(node, "transB") else 1]
        dims, bias = self.shapes[reshape.outputs[0]], operand(node, 2)
        fits = dims and dims[-1] == width and (bias is None or is_vector(bias, width))
        return (node, reshape.outputs[0]) if fits else None

    def check(self, match: _Found) -> None:
        node, builder = match[0], self.builder
        builder.require_type([node])
        if not (builder.has("MatMul") and builder.has("Add")):
            raise NearMiss("the target has no MatMul or Add of its type")
        if attribute(node, "transB") and builder.readers.only(operands(node)[1]) is not node:
            raise NearMiss("its weight would be stored twice")

    def rewrite(self, match: _Found) -> Rewrite:
        (node, old), builder = match, self.builder
        (data, matrix), bias, dims = operands(node)[:2], operand(node, 2), builder.dims(old)
        if attribute(node, "transB"):
            shape = ir.Shape(list(matrix.shape or ())[::-1])
            matrix = builder.editor.derive(np.transpose, [matrix], f"{matrix.name}_transposed", shape=shape)
        data = builder.reshape(data, (*dims[:-1], builder.dims(matrix)[0]), node)
        result = builder.fused(node, "MatMul", [data, matrix], dims, [node])
        return Rewrite({old: result if bias is None else builder.fused(node, "Add", [result, bias], dims, [node])})
