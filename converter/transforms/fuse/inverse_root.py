"""An fp32 `1 / sqrt(x)` as one Pow, which repays one of the Casts around it, as in a demodulation behind its Conv."""

import onnx_ir as ir

from ...graph.nodes import FLOAT, is_tensor, op, operands, producer, rank, scalar, sole_reader
from ...graph.notes import PINNED
from .base import Fusion, Phase


class InverseRoot(Fusion):
    kind, roots, is_reported = "inverse root", ("Div", "Reciprocal"), False
    phase = Phase.AFTER_EPILOGUES

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        *dividend, root = operands(node)
        if op(root.producer()) != "Sqrt" or not is_tensor(root, FLOAT) or sole_reader(root) is not node:
            return None
        is_inverse = all(scalar(each) == 1 and rank(each) == 0 for each in dividend)
        if not is_inverse or PINNED.of(node) or PINNED.of(producer(root)):
            return None
        return self.builder.new("Pow", operands(producer(root))[0], -0.5)
