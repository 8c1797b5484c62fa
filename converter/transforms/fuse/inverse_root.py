"""An fp32 `1 / sqrt(x)` as one Pow, which repays one of the Casts around it, as in a demodulation behind its Conv."""

import onnx_ir as ir

from ...graph.nodes import FLOAT, is_tensor, op, operands, producer, rank, scalar, sole_reader
from ...graph.notes import PINNED
from ..driver import Rewrite
from .base import Fusion


class InverseRoot(Fusion[ir.Node]):
    kind, roots, is_reported = "inverse root", ("Div", "Reciprocal"), False

    def match(self, node: ir.Node) -> ir.Node | None:
        *dividend, root = operands(node)
        if op(root.producer()) != "Sqrt" or not is_tensor(root, FLOAT) or sole_reader(root) is not node:
            return None
        if PINNED.of(node) or PINNED.of(producer(root)):
            return None
        return node if all(scalar(each) == 1 and rank(each) == 0 for each in dividend) else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        base = operands(producer(match.inputs[-1]))[0]
        exponent = self.builder.constant(-0.5, FLOAT)
        return Rewrite({match.outputs[0]: self.builder.editor.add(match, "Pow", base, exponent)})
