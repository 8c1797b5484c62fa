"""A division, `a / (b + epsilon)` or `a * (1 / (b + epsilon))`, where b is never negative and fits 16 bits.

In linear attention, a and b are matrix products, and so are stored in 16 bits anyway. In a norm that is no single op,
b is a length. The epsilon may be a floor instead. An fp32 Add and Div would only add three Casts.
"""

import math

import onnx_ir as ir

from ...graph.nodes import (
    COMPOSITE_DOMAIN,
    FLOAT,
    attribute,
    attributes,
    is_tensor,
    op,
    operand_orders,
    operands,
    weight,
)
from ...ops import RESHAPES
from ..driver import Rewrite
from .base import Canonicalization, made_from, require_private
from .signs import is_never_negative
from .statistics import Reader
from .unit_length import without_floor

_GUARDED = f"{COMPOSITE_DOMAIN}.Div"
_LEAST_NORMAL = 2.0**-14  # A larger epsilon keeps nothing in fp32.


class GuardedDivision(Canonicalization):
    """It comes last, so that no other pattern takes its composite for a plain Div."""

    kind, roots, phase, is_optional = "guarded division", ("Div", "Einsum", "Mul"), 5, True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if not is_tensor(node.outputs[0], FLOAT) or self.editor.opset < 8:  # Max broadcasts from then on.
            return None
        if op(node) == "Einsum":
            return self._in_einsum(node)
        return next(filter(None, (self._divide(node, *each) for each in operand_orders(node))), None)

    def _divide(self, node: ir.Node, dividend: ir.Value, other: ir.Value) -> Rewrite | None:
        reader, add = Reader(), self.builder.add
        while parts := reader.split(other, *RESHAPES):
            other = parts[0]
        reshapes = reader.nodes[::-1]  # Those between the sum and the division, in order.
        divisor, epsilon, guard = _guarded(reader, other, 1 if op(node) == "Div" else -1)
        is_small = 0 < epsilon < _LEAST_NORMAL
        if _is_length(divisor):
            is_wanted = weight(dividend) is None and (is_small or (op(node) == "Mul" and not epsilon))
        else:
            is_wanted = is_small and _is_product(dividend) and _is_product(divisor) and is_never_negative(divisor)
        if not is_wanted:
            return None
        nodes = [*reader.nodes[::-1], node]
        require_private(nodes, node)
        for each in reshapes:
            divisor = add(op(each), divisor, *each.inputs[1:], shape=each.outputs[0].shape, **attributes(each))
        if not epsilon:
            return self.folded(nodes, node, add("Div", dividend, divisor))
        return self.folded(nodes, node, add(_GUARDED, dividend, divisor, epsilon=epsilon, guard=guard))

    def _in_einsum(self, node: ir.Node) -> Rewrite | None:
        """The inverse is one of three or more operands, and has only axes that the result has too, in that order."""
        given, _, result = attribute(node, "equation").replace(" ", "").partition("->")
        terms, inputs, add = given.split(","), operands(node), self.builder.add
        for index, term in enumerate(terms if len(terms) > 2 and result.isalpha() and "." not in given else ()):
            reader, rest = Reader(), [*terms[:index], *terms[index + 1 :]]
            divisor, epsilon, guard = _guarded(reader, inputs[index], -1)
            if not (0 < epsilon < _LEAST_NORMAL and _is_product(divisor) and is_never_negative(divisor)):
                continue
            if term != "".join(each for each in result if each in term) or not {*result} <= {*"".join(rest)}:
                continue
            nodes = [*reader.nodes[::-1], node]
            require_private(nodes, node)
            equation = f"{','.join(rest)}->{result}"
            dividend = made_from([node], add("Einsum", *inputs[:index], *inputs[index + 1 :], equation=equation))
            if missing := [axis for axis, letter in enumerate(result) if letter not in term]:
                divisor = add("Unsqueeze", divisor, axes=missing)
            return self.folded(nodes, node, add(_GUARDED, dividend, divisor, epsilon=epsilon, guard=guard))
        return None


def _is_length(value: ir.Value) -> bool:
    """Whether it is the result of a ReduceL2, or a positive multiple of one."""
    scaled, factor = Reader().without_scalar(value, "Mul") or (value, 1)
    return factor > 0 and op(scaled.producer()) == "ReduceL2"


def _guarded(reader: Reader, value: ir.Value, exponent: int) -> tuple[ir.Value, float, str]:
    """The b, the epsilon and the op between them in `(b + epsilon) ** exponent`. NaN if it has another exponent."""
    base, found = reader.power(value)
    if found != exponent:
        return value, math.nan, ""
    if (added := reader.without_scalar(base, "Add")) is not None:
        return *added, "Add"
    return *without_floor(reader, base), "Max"


def _is_product(value: ir.Value) -> bool:
    node = value.producer()
    while node is not None and op(node) in (*RESHAPES, "Gather", "Slice", "Split", "Transpose"):
        node = operands(node)[0].producer()
    return op(node) in ("Einsum", "MatMul") or is_dot_product(node)


def is_dot_product(node: ir.Node | None) -> bool:
    """Whether it is the ReduceSum in `sum(a * b)`, where both are computed and differ."""
    factors = Reader().split(operands(node)[0], "Mul") if node is not None and op(node) == "ReduceSum" else []
    return len({each for each in factors if weight(each) is None}) == 2
