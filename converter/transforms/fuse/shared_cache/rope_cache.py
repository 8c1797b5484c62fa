"""The rotary embedding of Q and K, as tables with a row for each position."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....analysis.elements import Element, Elements, Entry, Wave
from ....analysis.shapes import Dim, Symbolic, product
from ....graph.nodes import FLOAT, attribute, op, operand, producer, weight
from ....ops.attention import ROTARY
from ...driver import NearMiss
from ..base import FusionBuilder
from ..layout import Axis, View, extent, leaves
from .steps import LONGEST, Steps, within_tables

_ALIGNED = 16  # Of the head size, and of the part of it that turns.


class RopeCache(NamedTuple):
    """Either stored tables, or `gain * cos(position * frequency)` and its sine."""

    interleaved: int
    frequencies: tuple[float, ...] = ()
    gain: float = 1.0
    tables: tuple[ir.Value, ...] = ()
    half: int = 0
    longest: int = LONGEST

    def columns(self, table: np.ndarray) -> np.ndarray:
        """One of each pair, if the table has both."""
        rows = table.reshape(-1, table.shape[-1])[: self.longest]
        return rows[:, ::2] if self.interleaved and rows.shape[1] > self.half else rows[:, : self.half]

    def write(self, length: int, builder: FusionBuilder) -> list[ir.Value]:
        """Computed tables are nodes on constants: the runtime folds them at load, and the file stays small."""
        if self.tables:
            shape = (self.longest, self.half)
            return [
                builder.editor.derive(self.columns, [each], f"{each.name}_half", shape=shape, dtype=builder.dtype)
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


def rope_cache_of(view: View, batch: Axis, rows: Axis, depth: Axis, steps: Steps) -> RopeCache | None:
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

    def read(elements: Elements, table: ir.Value | None) -> list[Element]:
        """What the op turns each pair of a token by."""
        index, dims = steps.index((axes[0], axes[-2]), [(batch, steps.row), (rows, steps.token)], elements)
        if table is None:
            return []
        if places is None:  # The tables have a row for each token of the batch.
            return [elements.broadcast(table, (*index, pair), (*dims, half)) for pair in range(half)]
        row = elements.broadcast(places, index, dims)
        if not isinstance(row, int | Symbolic):
            return []
        if product(steps.shapes[places] or ()) == 1:  # It is the first token's.
            row += index[1]
        return [elements.at(table, (row, pair)) for pair in range(half)]

    def attempt(longest: int, lengths: set[int]) -> RopeCache | None:
        elements = steps.elements(longest, counts=True)
        elements.table_lengths = lengths
        blank = RopeCache(attribute(node, "interleaved", 0), half=half, longest=longest)
        cosines, sines = (read(elements, table) for table in tables)
        return _computed(cosines, sines, blank, steps.position) or _stored(cosines, sines, blank, steps.position)

    try:
        found = within_tables(attempt)
    except NearMiss:
        return None
    return found[0] if found else None


def _computed(cosines: list[Element], sines: list[Element], blank: RopeCache, position: Dim) -> RopeCache | None:
    waves = [each for each in cosines if isinstance(each, Wave)]
    if len(waves) != blank.half or not isinstance(position, Symbolic):
        return None
    frequencies, gain = tuple(each.frequency for each in waves), waves[0].gain
    expected = [[Wave(position, each, function, gain) for each in frequencies] for function in ("Cos", "Sin")]
    return blank._replace(frequencies=frequencies, gain=gain) if [cosines, sines] == expected else None


def _stored(cosines: list[Element], sines: list[Element], blank: RopeCache, position: Dim) -> RopeCache | None:
    rope = blank
    for entries in (cosines, sines):
        if not entries or not isinstance(entries[0], Entry) or (tensor := weight(entries[0].table)) is None:
            return None
        table, shape = entries[0].table, tensor.shape.numpy()
        columns = blank.columns(np.arange(shape[-1])[None])[0].tolist()
        if entries != [Entry(table, (*[0] * (len(shape) - 2), position, column)) for column in columns]:
            return None
        rope = rope._replace(tables=(*rope.tables, table), longest=min(rope.longest, shape[-2]))
    return rope
