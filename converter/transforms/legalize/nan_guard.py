"""`Where(IsNaN(p), 0, p)` after a Softmax, which PyTorch exports for rows that are fully masked.

A probability is never negative and NaN is never greater than 0, so this is `Where(p > 0, p, 0)`. Unlike a test of
`p != p`, that also survives a compiler that assumes there is no NaN.
"""

import onnx_ir as ir

from ...graph.nodes import attribute, op, operands, producer, rank, scalar, sole_reader
from .base import BOOL, Respelling, Speller


def _is_guard(node: ir.Node | None) -> bool:
    if node is None or op(node) != "Where":
        return False
    test, zero, kept = operands(node)
    is_choice = op(test.producer()) == "IsNaN" and producer(test).inputs[0] is kept and scalar(zero) == 0
    return is_choice and op(kept.producer()) == "Softmax"


class NanGuard(Respelling):
    kind, roots = "NaN guard", ("Where",)

    def match(self, node: ir.Node) -> ir.Node | None:
        return node if _is_guard(node) else None

    def spell(self, speller: Speller) -> ir.Value:
        _, zero, kept = operands(speller.node)
        return speller("Where", speller("Greater", kept, zero, dtype=BOOL), kept, zero, dtype=kept.dtype)


class LateNanGuard(Respelling):
    """Guard the product with V instead, for a compiler that fuses no attention with a guard in it.

    A Softmax makes a whole row NaN or none of it, and so does the product. An overflow in V spoils only its own
    columns, so a NaN becomes zero only if its row is NaN at both ends too. To test them all would take memory.
    """

    kind, roots = "late NaN guard", ("MatMul",)

    def match(self, node: ir.Node) -> ir.Node | None:
        guarded = operands(node)[0]
        if not _is_guard(guarded.producer()) or sole_reader(guarded) is not node:
            return None
        if self.editor.opset < 10:  # Slice takes its bounds as inputs from then on.
            return None
        _, zero, kept = operands(producer(guarded))
        axis = attribute(producer(kept), "axis", -1 if self.editor.opset >= 13 else 1)
        return (
            node
            if axis in (-1, (rank(kept) or 0) - 1) and (rank(zero) or 0) <= 1 and rank(node.inputs[1]) != 1
            else None
        )

    def spell(self, speller: Speller) -> ir.Value:
        _, zero, kept = operands(producer(speller.x))
        product = speller("MatMul", kept, speller.node.inputs[1])
        is_dead = speller("IsNaN", product, dtype=BOOL)
        for start, end in ((0, 1), (-1, 2**31 - 1)):
            column = speller("Slice", product, *(self.editor.integers([each]) for each in (start, end, -1)))
            is_dead = speller("And", is_dead, speller("IsNaN", column, dtype=BOOL))
        return speller("Where", is_dead, zero, product, dtype=product.dtype)
