"""An fp16 matrix product between Casts, which TensorRT compiles into one fp16 kernel that sums in fp32.

Left bare, the product may sum in fp16, which the check does not emulate. Tensor cores sum bf16 in fp32 only.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, is_tensor, op, operand, operands, producer
from ..driver import Rewrite
from .base import Fusion


class Fp32Sums(Fusion[ir.Node]):
    kind, roots, is_reported = "fp32 sums", ("Einsum", "Gemm", "MatMul"), False

    def match(self, node: ir.Node) -> ir.Node | None:
        if op(node) == "Gemm" and not all(_is_normal(attribute(node, name, 1)) for name in ("alpha", "beta")):
            return None
        is_product = op(node) != "Einsum" or len(node.inputs) == 2
        return node if is_product and is_tensor(node.outputs[0], ir.DataType.FLOAT16) else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        return Rewrite(
            {match.outputs[0]: self._gemm(match) if op(match) == "Gemm" else self.builder.editor.widened(match)}
        )

    def _gemm(self, node: ir.Node) -> ir.Value:
        """With a factor or a bias between the Casts, TensorRT would store the weights in fp32."""
        editor = self.builder.editor
        add = partial(editor.add, node)

        def times(value: ir.Value, name: str) -> ir.Value:
            factor = attribute(node, name, 1)
            return value if factor == 1 else add("Mul", value, self.builder.constant(factor, self.builder.dtype))

        sides = zip(operands(node), ("transA", "transB"), strict=False)
        product = add(
            "MatMul", *(add("Transpose", each, perm=[1, 0]) if attribute(node, flag) else each for each, flag in sides)
        )
        result, bias = times(editor.widened(producer(product)), "alpha"), operand(node, 2)
        return result if bias is None else add("Add", result, times(bias, "beta"))


def _is_normal(factor: float) -> bool:
    """Gemm takes its factors in fp32, and a Mul in fp16."""
    limits = np.finfo(np.float16)
    return factor == 0 or float(limits.smallest_normal) <= abs(factor) <= float(limits.max)
