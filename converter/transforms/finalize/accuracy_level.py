"""MatMulNBits in 16 bits, without the attribute that lets a kernel quantise its input."""

import onnx_ir as ir

from ...graph.nodes import is_low, op
from ...ops.layers import MATMUL_N_BITS
from ..driver import Pattern


class AccuracyLevel(Pattern):
    """WebGPU's int8 shader multiplies two scales in fp16, which underflows on a small input."""

    kind, roots = "accuracy level", (MATMUL_N_BITS,)

    def visit(self, node: ir.Node) -> None:
        if op(node) in self.roots and is_low(node.outputs[0]):
            node.attributes.pop("accuracy_level", None)

    def rewrite(self, node: ir.Node) -> None:
        """An attribute goes, and every result stays."""
