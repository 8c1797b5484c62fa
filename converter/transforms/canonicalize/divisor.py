"""Linear attention's division, `a / (b + epsilon)` or `a * (1 / (b + epsilon))`, where b is never negative.

a and b are matrix products, and so are stored in 16 bits anyway. An fp32 Add and Div would only add three Casts.
"""

import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, attributes, is_tensor, op, operand_orders, operands
from ...ops import RESHAPES
from ..driver import Rewrite
from .base import Canonicalization, require_private
from .signs import is_never_negative
from .statistics import Reader

_LEAST_NORMAL = 2.0**-14  # A larger epsilon keeps nothing in fp32.


class GuardedDivision(Canonicalization):
    """It comes last, so that no other pattern takes its composite for a plain Div."""

    kind, roots, phase, is_optional = "guarded division", ("Div", "Mul"), 4, True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if not is_tensor(node.outputs[0], FLOAT) or self.editor.opset < 8:  # Max broadcasts from then on.
            return None
        for dividend, other in operand_orders(node):
            reader = Reader()
            while parts := reader.split(other, *RESHAPES):
                other = parts[0]
            reshapes = reader.nodes[::-1]  # Those between the sum and the division, in order.
            guarded, exponent = reader.power(other)
            divisor, epsilon = reader.without_scalar(guarded, "Add") or (guarded, 0.0)
            if exponent != (1 if op(node) == "Div" else -1) or not 0 < epsilon < _LEAST_NORMAL:
                continue
            if _is_product(dividend) and _is_product(divisor) and is_never_negative(divisor):
                nodes, add = [*reader.nodes[::-1], node], self.builder.add
                require_private(nodes, node)
                for each in reshapes:
                    divisor = add(op(each), divisor, *each.inputs[1:], shape=each.outputs[0].shape, **attributes(each))
                return self.folded(nodes, node, add(f"{COMPOSITE_DOMAIN}.Div", dividend, divisor, epsilon=epsilon))
        return None


def _is_product(value: ir.Value) -> bool:
    node = value.producer()
    while node is not None and op(node) in (*RESHAPES, "Gather", "Slice", "Split", "Transpose"):
        node = operands(node)[0].producer()
    return op(node) in ("Einsum", "MatMul")
