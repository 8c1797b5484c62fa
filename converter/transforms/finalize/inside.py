"""Put 16-bit ops that sum between Casts, for a compiler that does not say how they sum, and folds the Casts in."""

import math

import onnx_ir as ir

from ...graph.nodes import FLOAT, attribute, is_low, op
from ..driver import Pattern

_FEW_TERMS = 16


class Fp32Inside(Pattern):
    kind = "fp32 inside"
    roots = (
        "AveragePool",
        "Einsum",
        "GlobalAveragePool",
        "LogSoftmax",
        "RMSNormalization",
        "ReduceMean",
        "ReduceSum",
        "Softmax",
    )

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        is_summed_low = {
            "AveragePool": math.prod(attribute(node, "kernel_shape", ())) > _FEW_TERMS,
            "Einsum": len(node.inputs) != 2,  # A product of two is a fusion's matter.
            "RMSNormalization": attribute(node, "stash_type", FLOAT) != FLOAT,
        }.get(op(node), True)
        if not is_summed_low or not is_low(node.outputs[0]):
            return None
        if op(node) == "RMSNormalization":
            return self.builder.copy(node, *node.inputs, stash_type=FLOAT)
        return self.builder.widened(node)
