"""The rotary embedding of Q and K, as tables with a row for each position."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....graph.nodes import FLOAT, attribute, op, operand, operands, producer, weight
from ....ops.attention import ROTARY
from ...driver import NearMiss
from ..base import FusionBuilder
from ..layout import Axis, View, extent, leaves
from .steps import LONGEST, Step, Steps

_ALIGNED = 16  # Of the head size, and of the part of it that turns.
_ROUNDING = 2.0**-6  # Twice that of bf16. A wrong angle is off by far more at a late position.


class RopeCache(NamedTuple):
    """Either stored tables, or `gain * cos(position * frequency)` and its sine."""

    interleaved: int
    frequencies: tuple[float, ...] = ()
    gain: float = 1.0
    tables: tuple[ir.Value, ...] = ()
    half: int = 0

    @property
    def stored(self) -> list[np.ndarray]:
        return [self.columns(tensor.numpy()) for tensor in map(weight, self.tables) if tensor is not None]

    @property
    def longest(self) -> int:
        return min(map(len, self.stored), default=LONGEST)

    def columns(self, table: np.ndarray) -> np.ndarray:
        """One of each pair, if the table has both."""
        rows = table.reshape(-1, table.shape[-1])
        return rows[:, ::2] if self.interleaved and rows.shape[1] > self.half else rows[:, : self.half]

    def at(self, positions: np.ndarray) -> list[np.ndarray]:
        if self.tables:
            return [table[positions] for table in self.stored]
        angles = positions.astype(np.float32)[:, None] * np.array(self.frequencies, np.float32)
        return [self.gain * np.cos(angles), self.gain * np.sin(angles)]

    def write(self, length: int, builder: FusionBuilder) -> list[ir.Value]:
        """Computed tables are nodes on constants: the runtime folds them at load, and the file stays small."""
        if self.tables:
            shape, dtype = (self.longest, self.half), builder.dtype
            return [
                builder.editor.derive(self.columns, [each], f"{each.name}_half", shape=shape, dtype=dtype)
                for each in self.tables
            ]
        positions = builder.add("Range", builder.constant(0), length, 1)
        column = builder.add("Reshape", positions, [-1, 1])
        numbers = builder.add("Cast", column, to=FLOAT)
        angles = builder.add("Mul", numbers, builder.constant(list(self.frequencies), FLOAT))
        tables = [builder.add(name, angles) for name in ("Cos", "Sin")]
        if self.gain != 1:
            tables = [builder.add("Mul", each, self.gain) for each in tables]
        return [builder.add("Cast", each, to=builder.dtype) for each in tables]


def rope_cache_of(view: View, rows: Axis, depth: Axis, steps: Steps) -> RopeCache | None:
    """For the result of a RotaryEmbedding. None if the attention op cannot take it over."""
    node, size, axes = producer(view.value), extent(depth), view.axes
    places, *tables = (operand(node, each) for each in ((1, 2, 3) if op(node) == ROTARY else (3, 1, 2)))
    half, heads = (steps.shapes[tables[0]] or (0,))[-1], attribute(node, "num_heads", 0) if len(axes) == 3 else 1
    if len(axes) < 3 or extent(axes[-1]) != size * heads or leaves(axes[-1])[-len(leaves(depth)) :] != leaves(depth):
        return None
    if not (isinstance(size, int) and isinstance(half, int)) or size % _ALIGNED or 2 * half % _ALIGNED:
        return None
    if (attribute(node, "rotary_embedding_dim") or size) != 2 * half or attribute(node, "scale", 1) != 1:
        return None

    def actual(step: Step) -> list[np.ndarray]:
        """By batch and head, new token and pair."""
        found = [steps.run(value, step)[value].astype(np.float32) for value in tables if value]
        if places is None:  # The tables have a row for each token of the batch.
            index = np.arange(found[0].size // half).reshape(found[0].shape[:-1])
        elif (index := steps.run(places, step)[places]).size == 1:
            index = index.ravel() + np.arange(steps.size(extent(axes[-2]), step) or 0)
        index = steps.by_factor(index, (axes[0], axes[-2]), [rows], step)
        if index.max() >= found[0].size // half:
            raise NearMiss("its tables are too short")
        return [table.reshape(-1, half)[index] for table in found]

    try:
        rope = _guess([*filter(None, tables)], RopeCache(attribute(node, "interleaved", 0), half=half), steps)
        if rope is None:
            return None
        last = rope.longest - steps.fitted(Step(1, 0, 1)).new
        # Some models change their frequencies once a text is long.
        for step in map(steps.fitted, (Step(2, 0, 5), Step(1, last // 7, 3), Step(1, last, 1))):
            pairs = zip(actual(step), rope.at(step.positions), strict=True)
            if not all(
                np.allclose(found, wanted.astype(np.float32), rtol=0, atol=_ROUNDING) for found, wanted in pairs
            ):
                return None
    except NearMiss:
        return None
    return rope


def _guess(given: list[ir.Value], blank: RopeCache, steps: Steps) -> RopeCache | None:
    """From what is made for the token at position 1."""
    step, widths = steps.fitted(Step(1, 1, 1)), (blank.half, 2 * blank.half)
    runs = [steps.run(value, step) for value in given]
    for value in (value for value in runs[0] if op(value.producer()) == "Cos"):
        angles = runs[0][operands(producer(value))[0]]
        if angles.ndim and angles.shape[-1] in widths and angles.dtype == np.float32:
            gain = steps.run(given[0], steps.fitted(Step(1, 0, 1)))[given[0]].flat[0]
            return blank._replace(frequencies=tuple(blank.columns(angles)[0].tolist()), gain=float(gain))
    tables = []
    for run in runs:  # Each is cut from the largest constant that it is made of.
        table = max((each for each in run if weight(each)), key=lambda each: run[each].size, default=None)
        if table is not None and run[table].ndim > 1 and run[table].shape[-1] in widths:
            tables.append(table)
    rope = blank._replace(tables=tuple(tables))
    return rope if len(tables) == 2 and rope.longest > 16 else None
