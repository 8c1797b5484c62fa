"""Mish, `x * tanh(softplus(x))`. A lone Softplus stays fp32, as it may overflow. Before a Tanh, that is harmless."""

import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, is_tensor, operand_orders
from ..driver import Rewrite
from .base import Canonicalization, require_private
from .statistics import Reader


class Mish(Canonicalization):
    kind, roots, is_optional = "Mish", ("Mul",), True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        for x, gate in operand_orders(node) if is_tensor(node.outputs[0], FLOAT) else ():
            reader = Reader(nodes=[node])
            if (inner := reader.split(gate, "Tanh")) and reader.split(inner[0], "Softplus") == [x]:
                require_private(reader.nodes, node)
                return self.folded(reader.nodes[::-1], node, self.builder.add(f"{COMPOSITE_DOMAIN}.Mish", x))
        return None
