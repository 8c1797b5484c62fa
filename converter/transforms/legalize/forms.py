"""Forms of ops that the target has, but refuses or gets wrong."""

import numpy as np
import onnx_ir as ir

from ...analysis.flow import upstream
from ...graph.nodes import (
    BOOL,
    FLOAT,
    INT64,
    array,
    attribute,
    attributes,
    is_tensor,
    op,
    operand,
    operands,
    producer,
    rank,
    scalar,
    size,
    sole_reader,
)
from ...ops import MOVEMENT
from ...ops.base import END, Decomposer
from ...ops.roundings import einsum_in_pairs
from .base import Legalization


class InfiniteTriangle(Legalization):
    """A causal mask as Trilu of -inf. A target that multiplies by the triangle gives NaN where zeros belong."""

    kind, roots = "infinite triangle", ("Trilu",)

    def applies(self, node: ir.Node) -> bool:
        data = operands(node)[0]
        makers = upstream([data], lambda each: op(each) in MOVEMENT or op(each) == "ConstantOfShape")
        fills = [array(value) for value in (data, *(value for each in makers for value in operands(each)))]
        fills += [
            each.attributes["value"].value.numpy()
            for each in makers
            if "value" in each.attributes and op(each) != "Pad"
        ]
        is_infinite = any(each is not None and each.dtype.kind == "f" and np.isinf(each).any() for each in fills)
        return is_tensor(data, FLOAT) and is_infinite

    def write(self, g: Decomposer) -> list[ir.Value]:
        ones = g.add("Expand", g.constant(1, FLOAT), g.add("Shape", g.x))
        triangle = g.add("Trilu", ones, *g.node.inputs[1:], **attributes(g.node))
        return [g.add("Where", g.cast(triangle, BOOL), g.x, 0)]


class SkippedAxes(Legalization):
    """A Slice that has steps and leaves its axes out."""

    kind, roots = "skipped axes", ("Slice",)

    def applies(self, node: ir.Node) -> bool:
        return operand(node, 3) is None and bool(size(operand(node, 4)))

    def write(self, g: Decomposer) -> list[ir.Value]:
        data, starts, ends, steps = operands(g.node)
        return [g.add("Slice", data, starts, ends, g.constant(range(size(steps) or 0), steps.dtype or INT64), steps)]


class EinsumInPairs(Legalization):
    """A kernel stores the product of each pair of operands. As tensors of their own, those are planned and checked."""

    kind, roots = "Einsum in pairs", ("Einsum",)

    def applies(self, node: ir.Node) -> bool:
        return len(node.inputs) > 2 and is_tensor(node.outputs[0], FLOAT)

    def write(self, g: Decomposer) -> list[ir.Value]:
        return [einsum_in_pairs(g, [self.shapes[each] or () for each in operands(g.node)])]


class NanGuard(Legalization):
    """`Where(IsNaN(p), 0, p)` after a Softmax, which PyTorch exports for rows that are fully masked.

    A probability is never negative and NaN is never greater than 0, so this is `Where(p > 0, p, 0)`. Unlike a test of
    `p != p`, that also survives a compiler that assumes there is no NaN.
    """

    kind, roots = "NaN guard", ("Where",)

    def applies(self, node: ir.Node) -> bool:
        return _is_guard(node)

    def write(self, g: Decomposer) -> list[ir.Value]:
        _, zero, kept = operands(g.node)
        return [g.add("Where", g.add("Greater", kept, zero), kept, zero)]


class LateNanGuard(Legalization):
    """Guard the product with V instead, for a compiler that fuses no attention with a guard in it.

    A Softmax makes a whole row NaN or none of it, and so does the product. An overflow in V spoils only its own
    columns, so a NaN becomes zero only if its row is NaN at both ends too. To test them all would take memory.
    """

    kind, roots = "late NaN guard", ("MatMul",)

    def applies(self, node: ir.Node) -> bool:
        # From opset 10, Slice takes its bounds as inputs.
        guarded, opset = operands(node)[0], self.editor.opset
        if opset < 10 or not _is_guard(guarded.producer()) or sole_reader(guarded) is not node:
            return False
        _, zero, kept = operands(producer(guarded))
        axis = attribute(producer(kept), "axis", -1 if opset >= 13 else 1)
        return axis in (-1, (rank(kept) or 0) - 1) and (rank(zero) or 0) <= 1 and rank(node.inputs[1]) != 1

    def write(self, g: Decomposer) -> list[ir.Value]:
        _, zero, kept = operands(producer(g.x))
        product = g.add("MatMul", kept, g.node.inputs[1])
        is_dead = g.add("IsNaN", product)
        for start, end in ((0, 1), (-1, END)):
            is_dead = g.add("And", is_dead, g.add("IsNaN", g.add("Slice", product, [start], [end], [-1])))
        return [g.add("Where", is_dead, zero, product)]


def _is_guard(node: ir.Node | None) -> bool:
    if node is None or op(node) != "Where":
        return False
    test, zero, kept = operands(node)
    is_choice = op(test.producer()) == "IsNaN" and producer(test).inputs[0] is kept and scalar(zero) == 0
    return is_choice and op(kept.producer()) == "Softmax"
