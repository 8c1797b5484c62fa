"""A tanh GELU in fp32, where it may have an odd number of entries.

With no bias, CUDA's 16-bit kernel works on pairs, and leaves the last entry of an odd number unwritten.
"""

import onnx_ir as ir

from ...analysis.shapes import divide
from ...graph.nodes import attribute, is_low, op, operand
from ...ops.activations import FAST_GELU
from ..driver import Pattern


class OddGelu(Pattern):
    kind, roots = "odd GELU", ("Gelu", FAST_GELU)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        is_tanh = op(node) == FAST_GELU or attribute(node, "approximate") == "tanh"
        if not is_tanh or operand(node, 1) is not None or not is_low(node.outputs[0]):
            return None
        if any(divide(size, 2) is not None for size in self.shapes[node.inputs[0]] or ()):
            return None
        return self.builder.widened(node)
