"""Sums and squares overflow fp16 long before their terms do, and the epsilons beside them underflow.

What follows a sum stays fp32 by itself, as the widest input of each op, up to the division that brings it back.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import is_plain, upstream
from ...graph.nodes import op, operands, scalar, walk
from ...ops import MOVEMENT

SUMS = frozenset({"CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"})
_STEEP_AT_ZERO = ("Div", "Log", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt")
_SMALLEST_NORMAL_FP16 = 2.0**-14


def is_square(node: ir.Node) -> bool:
    return op(node) == "Pow" or (op(node) == "Mul" and node.inputs[0] is node.inputs[1])


def sums(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    ends = []
    for node in walk(model.graph):
        if op(node) in SUMS:
            yield node, "sums many values"
        if op(node) in SUMS or op(node) in ("Sqrt", "Log", "Div", "Reciprocal", "GlobalAveragePool", "AveragePool"):
            ends.append(operands(node)[op(node) == "Div"])

    def follow(node: ir.Node) -> list[ir.Value]:
        return [] if is_square(node) else operands(node)

    for node in upstream(ends, lambda node: is_square(node) or op(node) in MOVEMENT | {"Add", "Sub", "Sum"}, follow):
        if is_square(node):
            yield node, "squares values on their way into a sum or a root"


def epsilons(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """A small number that is added is an epsilon only if something divides by the sum, or takes its root or log."""
    nodes = list(walk(model.graph))
    guarded = upstream((operands(node)[op(node) == "Div"] for node in nodes if op(node) in _STEEP_AT_ZERO), is_plain)
    for node in nodes:
        is_guard = op(node) in ("Max", "Clip") or (op(node) == "Add" and node in guarded)
        numbers = map(scalar, operands(node)) if is_guard else ()
        if any(number and abs(number) < _SMALLEST_NORMAL_FP16 for number in numbers):
            yield node, "applies a small epsilon"
