"""The Snake activation of vocoders, `x + b * sin(a * x) ** 2`, which is safe in 16 bits however large its angle.

Rounding the angle moves the result by at most `|a * b * x|` times the rounding error, and x itself is in the sum.
"""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import (
    FLOAT,
    affine,
    is_tensor,
    op,
    operands,
    other_operand,
    producer,
    rank,
    sole_reader,
    squared,
)
from ..driver import Rewrite
from .base import Canonicalization

_STEEPEST = 16  # The largest a * b.
_HIGHEST = 1024  # The largest b: it magnifies a square that has underflowed.


class SnakeSquare(Canonicalization):
    """The square as a product, since Pow is an fp32 op."""

    kind, roots = "Snake", ("Pow",)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        sine = operands(node)[0]
        if sine.producer() is None or not is_snake(producer(sine)):
            return None
        return self.folded([node], node, self.builder.add("Mul", sine, sine))


def is_snake(sine: ir.Node) -> bool:
    """Whether the node is the Sin of a Snake, and of nothing else."""
    if op(sine) != "Sin" or not is_tensor(sine.outputs[0], FLOAT):
        return False
    square = sole_reader(sine.outputs[0])
    if square is None or squared(square) is not sine.outputs[0] or (op(square) == "Pow" and rank(square.inputs[1])):
        return False
    wave, height = square.outputs[0], np.ones(())
    total = sole_reader(wave)
    if total is not None and op(total) in ("Div", "Mul") and (scaled := affine(total)):
        wave, height = total.outputs[0], scaled[1]
        total = sole_reader(wave)
    if total is None or op(total) != "Add":
        return False
    x, angle, frequency = other_operand(total, wave), operands(sine)[0], np.ones(())
    if angle is not x and op(angle.producer()) in ("Div", "Mul") and (scaled := affine(angle.producer())):
        angle, frequency, _ = scaled
    if angle is not x:
        return False
    if frequency.shape != height.shape:
        frequency = np.abs(frequency).max()
    return bool((np.abs(frequency * height) <= _STEEPEST).all() and (np.abs(height) <= _HIGHEST).all())
