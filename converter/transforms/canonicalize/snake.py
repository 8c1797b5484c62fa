"""The Snake activation of vocoders, `x + b * sin(a * x) ** 2`, which is safe in 16 bits however large its angle.

Rounding the angle moves the result by at most `|a * b * x|` times the rounding error, and x itself is in the sum.
"""

from typing import NamedTuple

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
    scalar_beside,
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


class SnakeCosine(Canonicalization):
    """`1 - cos(t)` as `2 * sin(t / 2) ** 2`, which loses no small angle."""

    kind, roots = "Snake", ("Cos",)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        drop, add = sole_reader(node.outputs[0]), self.builder.add
        if drop is None or op(drop) != "Sub" or scalar_beside(operands(drop)[0], node.outputs[0]) != 1:
            return None
        if (snake := _snake(operands(node)[0], drop.outputs[0], gain=2)) is None:
            return None
        halved, height = (self.editor.constant(np.asarray(each, np.float32), "snake") for each in snake[2:])
        last = producer(snake.term)
        sine = add("Sin", add("Mul", snake.x, halved))
        return self.folded([*dict.fromkeys([node, drop, last])], last, add("Mul", add("Mul", sine, sine), height))


class _Snake(NamedTuple):
    x: ir.Value
    term: ir.Value
    """What is added to x."""
    frequency: np.ndarray
    height: np.ndarray


def is_snake(sine: ir.Node) -> bool:
    """Whether the node is the Sin of a Snake, and of nothing else."""
    square = sole_reader(sine.outputs[0]) if op(sine) == "Sin" else None
    if square is None or squared(square) is not sine.outputs[0] or (op(square) == "Pow" and rank(square.inputs[1])):
        return False
    return _snake(operands(sine)[0], square.outputs[0]) is not None


def _snake(angle: ir.Value, wave: ir.Value, gain: int = 1) -> _Snake | None:
    """For a wave of `gain * sin(angle / gain) ** 2`."""
    height, frequency, total = np.ones(()), np.ones(()), sole_reader(wave)
    if total is not None and op(total) in ("Div", "Mul") and (scaled := affine(total)):
        wave, height = total.outputs[0], scaled[1]
        total = sole_reader(wave)
    if total is None or op(total) != "Add" or not is_tensor(wave, FLOAT):
        return None
    x = other_operand(total, wave)
    if angle is not x and op(angle.producer()) in ("Div", "Mul") and (scaled := affine(angle.producer())):
        angle, frequency, _ = scaled
    steepness = np.abs(height) * (np.abs(frequency) if frequency.shape == height.shape else np.abs(frequency).max())
    is_safe = angle is x and (steepness <= _STEEPEST).all() and (np.abs(height) * gain <= _HIGHEST).all()
    return _Snake(x, wave, frequency / gain, height * gain) if is_safe else None
