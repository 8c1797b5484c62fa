"""GELU, exact or by tanh. It is matched as a polynomial, so the order and grouping of its factors do not matter."""

import math
from collections import defaultdict

import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, is_tensor, op, operands, readers, scalar, scalar_beside
from ..driver import Rewrite
from .base import Canonicalization

# (power of x, power of the Erf or Tanh) -> coefficient
Polynomial = dict[tuple[int, int], float]

_ROOT = math.sqrt(2 / math.pi)
_ARGUMENTS: dict[str, Polynomial] = {"Erf": {(1, 0): math.sqrt(0.5)}, "Tanh": {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}}
_RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
_REACH = 6


class Gelu(Canonicalization):
    kind, roots = "GELU", tuple(_ARGUMENTS)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        argument, squashed = operands(node)[0], node.outputs[0]
        for x in _before(argument) if is_tensor(squashed, FLOAT) else ():
            algebra = _Algebra(x, squashed)
            if not _same(algebra.of(argument), _ARGUMENTS[op(node)]):
                continue
            for last in _after(squashed):
                whole = _Algebra(x, squashed)
                if _same(whole.of(last.outputs[0]), _RESULT):
                    approximate = "tanh" if op(node) == "Tanh" else "none"
                    result = self.builder.at(last).add(f"{COMPOSITE_DOMAIN}.Gelu", x, approximate=approximate)
                    return self.folded([*algebra.nodes, node, *whole.nodes], last, result)
        return None


def _before(value: ir.Value) -> list[ir.Value]:
    """The values that could be x, nearest first."""
    found, layer = [], [value]
    for _ in range(_REACH):
        nodes = (node for each in layer if (node := each.producer()) is not None and op(node) in _ARITHMETIC)
        layer = list(dict.fromkeys(each for node in nodes for each in operands(node) if scalar(each) is None))
        found += layer
    return list(dict.fromkeys(found))


def _after(value: ir.Value) -> list[ir.Node]:
    """The nodes that could be the last of the GELU, nearest first."""
    found, layer = [], [value]
    for _ in range(4):
        nodes = list(dict.fromkeys(node for each in layer for node in readers(each) if op(node) in _ARITHMETIC))
        found += nodes
        layer = [node.outputs[0] for node in nodes]
    return found


def _same(actual: Polynomial | None, wanted: Polynomial) -> bool:
    # Exporters write the constants with as few as five digits.
    return actual is not None and all(
        math.isclose(actual.get(term, 0), wanted.get(term, 0), rel_tol=2e-5) for term in actual | wanted
    )


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (a, b), first in left.items():
        for (c, d), second in right.items():
            result[a + c, b + d] += first * second
    return result


class _Algebra:
    def __init__(self, x: ir.Value, squashed: ir.Value) -> None:
        self.x, self.squashed = x, squashed
        self.nodes: list[ir.Node] = []

    def of(self, value: ir.Value, depth: int = _REACH) -> Polynomial | None:
        if value is self.x or value is self.squashed:
            return {(1, 0) if value is self.x else (0, 1): 1.0}
        if (number := scalar_beside(value, self.x)) is not None:
            return {(0, 0): number}
        node = value.producer()
        if node is None or op(node) not in _ARITHMETIC or not depth:
            return None
        first, second = operands(node)
        if (left := self.of(first, depth - 1)) is None or (right := self.of(second, depth - 1)) is None:
            return None
        self.nodes.append(node)
        match op(node), scalar(second):
            case ("Add" | "Sub") as kind, _:
                sign = 1 if kind == "Add" else -1
                return {term: left.get(term, 0) + sign * right.get(term, 0) for term in left | right}
            case "Mul", _:
                return _product(left, right)
            case "Div", divisor if divisor:
                return _product(left, {(0, 0): 1 / divisor})
            case "Pow", 2:
                return _product(left, left)
            case "Pow", 3:
                return _product(left, _product(left, left))
        return None
