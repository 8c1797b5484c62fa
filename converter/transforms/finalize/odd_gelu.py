"""A tanh GELU that may have an odd number of entries.

With no bias, CUDA's fp16 kernel works on pairs, and leaves the last of those unwritten. So the op runs in fp32. One
that is spelled out, as with constants of few digits, gets a barrier: ONNX Runtime would fuse it when it loads.
"""

import onnx_ir as ir

from ...analysis.shapes import divide
from ...graph.nodes import FLOAT16, attribute, is_tensor, op, operand, operands, scalar
from ...ops.activations import FAST_GELU
from ..driver import Pattern


class OddGelu(Pattern):
    kind, roots = "odd GELU", ("Gelu", FAST_GELU, "Tanh")

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if not is_tensor(node.outputs[0], FLOAT16) or not _may_reach_the_kernel(node):
            return None
        if any(divide(size, 2) is not None for size in self.shapes[node.inputs[0]] or ()):
            return None
        if op(node) == "Tanh":
            return self.builder.behind_barrier(node)
        return self.builder.widened(node)


def _may_reach_the_kernel(node: ir.Node) -> bool:
    if op(node) == "Tanh":
        sums = (each for each in node.outputs[0].consumers() if op(each) == "Add")
        return op(operands(node)[0].producer()) == "Mul" and any(1 in map(scalar, each.inputs) for each in sums)
    return operand(node, 1) is None if op(node) == FAST_GELU else attribute(node, "approximate") == "tanh"
