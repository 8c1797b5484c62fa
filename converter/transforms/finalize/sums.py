"""16-bit ops that sum, between Casts. TensorRT compiles each into one 16-bit kernel that sums in fp32.

Left bare, they may sum in 16 bits, which the check does not emulate. Tensor cores sum bf16 products in fp32 only.
"""

import math

import onnx_ir as ir

from ...graph.nodes import FLOAT, FLOAT16, attribute, is_low, op, producer
from ...ops.base import Decomposer
from ...targets.base import has_extreme_factor
from ..driver import Pattern

_PRODUCTS = ("Einsum", "Gemm", "MatMul")
_SUMS = ("AveragePool", "GlobalAveragePool", "LogSoftmax", "RMSNormalization", "ReduceMean", "ReduceSum", "Softmax")
_FEW_TERMS = 16


class Fp32Sums(Pattern):
    kind, roots = "fp32 sums", (*_PRODUCTS, *_SUMS)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        name, result = op(node), node.outputs[0]
        is_product = name in _PRODUCTS and (name != "Einsum" or len(node.inputs) == 2)
        if not is_low(result) or (is_product and result.dtype != FLOAT16):
            return None
        if name == "AveragePool" and math.prod(attribute(node, "kernel_shape", ())) <= _FEW_TERMS:
            return None
        if name == "RMSNormalization":
            is_wide = attribute(node, "stash_type", FLOAT) == FLOAT
            return None if is_wide else self.builder.copy(node, *node.inputs, stash_type=FLOAT)
        if name == "Gemm" and not has_extreme_factor(node):  # Gemm takes its factors in fp32, and a Mul in fp16.
            return self._gemm(Decomposer(self.editor, node))
        return self.builder.widened(node)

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
