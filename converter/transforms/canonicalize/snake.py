"""The Snake activation of vocoders, `x + b * sin(a * x) ** 2`, which is safe in 16 bits however large its angle.

Rounding the angle moves the result by at most `|a * b * x|` times the rounding error, and x itself is in the sum.
"""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import FLOAT, array, is_tensor, op, operands, producer, scalar, sole_reader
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
    if square is None or not _is_square_of(square, sine.outputs[0]):
        return False
    wave, height = square.outputs[0], np.ones(())
    total = sole_reader(wave)
    if total is not None and (scaled := _scaled(total)) is not None:
        wave, height = total.outputs[0], scaled[1]
        total = sole_reader(wave)
    if total is None or op(total) != "Add":
        return False
    x, angle = operands(total)[total.inputs[0] is wave], operands(sine)[0]
    source, frequency = (angle, np.ones(())) if angle is x else _scaled(angle.producer()) or (None, np.ones(()))
    if source is not x:
        return False
    if frequency.shape != height.shape:
        frequency = np.abs(frequency).max()
    return bool((np.abs(frequency * height) <= _STEEPEST).all() and (np.abs(height) <= _HIGHEST).all())


def _is_square_of(node: ir.Node, value: ir.Value) -> bool:
    if op(node) == "Pow":
        return node.inputs[0] is value and scalar(node.inputs[1]) == 2 and not operands(node)[1].shape
    return op(node) == "Mul" and node.inputs[0] is node.inputs[1]


def _scaled(node: ir.Node | None) -> tuple[ir.Value, np.ndarray] | None:
    """The operand and the factors, if the node multiplies or divides by constants."""
    if node is None:
        return None
    for place in {"Mul": (1, 0), "Div": (1,)}.get(op(node), ()):
        with np.errstate(all="ignore"):
            if (numbers := array(operands(node)[place])) is not None:
                return operands(node)[1 - place], numbers if op(node) == "Mul" else 1 / numbers
    return None
