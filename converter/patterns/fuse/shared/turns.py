"""The rotary embedding of Q and K, as tables with a row for each position."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....graph.nodes import FLOAT, attribute, op, operands, producer, weight
from ...driver import NearMiss
from ..base import FusionBuilder
from ..layout import Axis, View, extent, leaves
from .steps import LONGEST, Step, Steps

_ALIGNED = 16  # Of the head size, and of the part of it that turns.
_ROUNDING = 2.0**-6  # Twice that of bf16. A wrong angle is off by far more at a late position.


class Turns(NamedTuple):
    """Either stored tables, or `gain * cos(position * frequency)` and its sine."""

    interleaved: int
    frequencies: tuple[float, ...] = ()
    gain: float = 1.0
    tables: tuple[ir.Value, ...] = ()
    half: int = 0

    @property
    def longest(self) -> int:
        return min(
            (len(self.columns(tensor.numpy())) for each in self.tables if (tensor := weight(each))), default=LONGEST
        )

    def columns(self, table: np.ndarray) -> np.ndarray:
        """One of each pair, if the table has both."""
        rows = table.reshape(-1, table.shape[-1])
        return rows[:, ::2] if self.interleaved and rows.shape[1] > self.half else rows[:, : self.half]

    def at(self, positions: np.ndarray) -> list[np.ndarray]:
        if self.tables:
            return [self.columns(tensor.numpy())[positions] for each in self.tables if (tensor := weight(each))]
        angles = positions.astype(np.float32)[:, None] * np.array(self.frequencies, np.float32)
        return [self.gain * np.cos(angles), self.gain * np.sin(angles)]

    def write(self, total: ir.Value, builder: FusionBuilder, before: ir.Node) -> list[ir.Value]:
        if self.tables:
            shape, dtype = (self.longest, self.half), builder.dtype
            return [
                builder.editor.derive(self.columns, [each], f"{each.name}_half", shape=shape, dtype=dtype)
                for each in self.tables
            ]
        positions = builder.add(before, "Range", builder.constant(0), total, builder.constant(1))
        column = builder.add(before, "Reshape", positions, builder.constant([-1, 1]))
        numbers = builder.add(before, "Cast", column, dtype=FLOAT, to=FLOAT)
        angles = builder.add(before, "Mul", numbers, builder.constant(list(self.frequencies), FLOAT))
        tables = [builder.add(before, name, angles) for name in ("Cos", "Sin")]
        if self.gain != 1:
            tables = [builder.add(before, "Mul", each, builder.constant(self.gain, FLOAT)) for each in tables]
        return [builder.add(before, "Cast", each, dtype=builder.dtype, to=builder.dtype) for each in tables]


def turns_of(view: View, rows: Axis, depth: Axis, steps: Steps) -> Turns | None:
    """For the result of a RotaryEmbedding. None if the attention op cannot take it over."""
    node, size = producer(view.value), extent(depth)
    half, heads = (steps.shapes[node.inputs[2]] or (0,))[-1], attribute(node, "num_heads", 0)
    if (
        len(view.axes) != 3
        or extent(view.axes[2]) != size * heads
        or leaves(view.axes[2])[-len(leaves(depth)) :] != leaves(depth)
    ):
        return None
    if not (isinstance(size, int) and isinstance(half, int)) or size % _ALIGNED or 2 * half % _ALIGNED:
        return None

    def actual(step: Step) -> list[np.ndarray]:
        """By batch and head, new token and pair."""
        places, *tables = (steps.run(value, step)[value] for value in operands(node)[1:4])
        count = steps.size(extent(view.axes[1]), step) or 0
        places = places.ravel() + np.arange(count) if places.size == 1 else places
        index = steps.by_factor(places, view.axes[:2], [rows], step)
        if index.max() >= len(tables[0]):
            raise NearMiss("its tables are too short")
        return [table[index].astype(np.float32) for table in tables]

    try:
        turns = _guess(node, Turns(attribute(node, "interleaved", 0), half=half), steps)
        if turns is None:
            return None
        last = turns.longest - steps.fitted(Step(1, 0, 1)).new
        # Some models change their frequencies once a text is long.
        for step in map(steps.fitted, (Step(2, 0, 5), Step(1, last // 7, 3), Step(1, last, 1))):
            pairs = zip(actual(step), turns.at(step.positions), strict=True)
            if not all(
                np.allclose(found, wanted.astype(np.float32), rtol=0, atol=_ROUNDING) for found, wanted in pairs
            ):
                return None
    except NearMiss:
        return None
    return turns


def _guess(node: ir.Node, blank: Turns, steps: Steps) -> Turns | None:
    """From what is made for the token at position 1."""
    step, widths = steps.fitted(Step(1, 1, 1)), (blank.half, 2 * blank.half)
    runs = [steps.run(value, step) for value in operands(node)[2:4]]
    for value in (value for value in runs[0] if op(value.producer()) == "Cos"):
        angles = runs[0][operands(producer(value))[0]]
        if angles.ndim and angles.shape[-1] in widths and angles.dtype == np.float32:
            gain = steps.run(table := operands(node)[2], steps.fitted(Step(1, 0, 1)))[table].flat[0]
            return blank._replace(frequencies=tuple(blank.columns(angles)[0].tolist()), gain=float(gain))
    stored = [
        max((each for each in run if weight(each)), key=lambda each: run[each].size, default=None) for run in runs
    ]
    tables = tuple(
        each
        for each, run in zip(stored, runs, strict=True)
        if each and run[each].ndim > 1 and run[each].shape[-1] in widths
    )
    return blank._replace(tables=tables) if len(tables) == 2 and blank._replace(tables=tables).longest > 16 else None
