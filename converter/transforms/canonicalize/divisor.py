"""Linear attention's division, `a / (b + epsilon)` or `a * (1 / (b + epsilon))`, where b is never negative.

a and b are matrix products, and so are stored in 16 bits anyway. An fp32 Add and Div would only add three Casts.
"""

from dataclasses import dataclass

import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, attributes, is_tensor, op, operands
from ...ops import RESHAPES
from ..driver import Rewrite
from .base import Fold, Region
from .signs import is_never_negative
from .statistics import Reader

_LEAST_NORMAL = 2.0**-14  # A larger epsilon keeps nothing in fp32.


@dataclass(frozen=True)
class _Found(Region):
    dividend: ir.Value
    divisor: ir.Value
    epsilon: float
    reshapes: list[ir.Node]
    """Those between the sum and the division, in order."""


class GuardedDivision(Fold[_Found]):
    """It comes last, so that no other fold takes its unit for a plain Div."""

    kind, roots, turn, is_optional = "guarded division", ("Div", "Mul"), 4, True

    def match(self, node: ir.Node) -> _Found | None:
        if not is_tensor(node.outputs[0], FLOAT) or self.editor.opset < 8:  # Max broadcasts from then on.
            return None
        first, second = operands(node)
        return _find(node, first, second) or (_find(node, second, first) if op(node) == "Mul" else None)

    def check(self, match: _Found) -> None:
        super().check(match)
        self.require_private(match)

    def rewrite(self, match: _Found) -> Rewrite:
        divisor = match.divisor
        for reshape in match.reshapes:
            divisor = self.editor.add(
                match.last,
                op(reshape),
                divisor,
                *reshape.inputs[1:],
                shape=reshape.outputs[0].shape,
                **attributes(reshape),
            )
        unit = self.editor.add(match.last, f"{COMPOSITE_DOMAIN}.Div", match.dividend, divisor, epsilon=match.epsilon)
        return self.folded(match, unit)


def _find(last: ir.Node, dividend: ir.Value, other: ir.Value) -> _Found | None:
    reader = Reader()
    while parts := reader.split(other, *RESHAPES):
        other = parts[0]
    reshapes = reader.nodes[::-1]
    guarded, exponent = reader.power(other)
    divisor, epsilon = reader.without_scalar(guarded, "Add") or (guarded, 0.0)
    if exponent != (1 if op(last) == "Div" else -1) or not 0 < epsilon < _LEAST_NORMAL:
        return None
    if not (_is_product(dividend) and _is_product(divisor) and is_never_negative(divisor)):
        return None
    return _Found([*reader.nodes[::-1], last], last, dividend, divisor, epsilon, reshapes)


def _is_product(value: ir.Value) -> bool:
    node = value.producer()
    while node is not None and op(node) in (*RESHAPES, "Gather", "Slice", "Split", "Transpose"):
        node = operands(node)[0].producer()
    return op(node) in ("Einsum", "MatMul")
