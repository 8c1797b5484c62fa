"""An fp16 matrix product between Casts, which TensorRT compiles into one fp16 kernel that sums in fp32.

Left bare, the product may sum in fp16, which the check does not emulate. Tensor cores sum bf16 in fp32 only.
"""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, is_tensor, op, producer
from ...ops.base import Decomposer
from .base import Fusion, Phase


class Fp32Sums(Fusion):
    kind, roots, is_reported = "fp32 sums", ("Einsum", "Gemm", "MatMul"), False
    phase = Phase.LAST

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if op(node) == "Gemm" and not all(_is_normal(attribute(node, name, 1)) for name in ("alpha", "beta")):
            return None
        if (op(node) == "Einsum" and len(node.inputs) != 2) or not is_tensor(node.outputs[0], ir.DataType.FLOAT16):
            return None
        return self._gemm(Decomposer(self.editor, node)) if op(node) == "Gemm" else self.builder.widened(node)

    def _gemm(self, g: Decomposer) -> ir.Value:
        """With a factor or a bias between the Casts, TensorRT would store the weights in fp32."""
        *sides, bias = g.inputs(3)
        flagged = zip(sides, ("transA", "transB"), strict=True)
        product = g.add(
            "MatMul", *(g.add("Transpose", each, perm=[1, 0]) if g.setting(flag) else each for each, flag in flagged)
        )
        return g.plus(
            g.times(g.widened(producer(product)), g.setting("alpha")), bias and g.times(bias, g.setting("beta"))
        )


def _is_normal(factor: float) -> bool:
    """Gemm takes its factors in fp32, and a Mul in fp16."""
    limits = np.finfo(np.float16)
    return factor == 0 or float(limits.smallest_normal) <= abs(factor) <= float(limits.max)
