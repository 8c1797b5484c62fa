"""Padding that is added where a kernel would otherwise refuse the bias.

The runtime picks that kernel when the rows are a multiple of some number, and it then needs the keys to be one too. So
at those sizes alone, either masked keys make up a multiple, or one more row keeps that kernel away. At any other size,
each Pad adds nothing, and is a plain copy.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ....graph.shapes import Dim, divide
from ...driver import NearMiss
from ..base import FusionBuilder
from .bias import FLOOR

# Below any real key's bias, so that even a fully masked row gives the padding no weight. With a score it is finite.
_FILL = 1.5 * FLOOR


def needs_padding(rows: Dim, keys: Dim, multiple: int) -> bool:
    """Whether the rows can be a multiple while the keys are not."""
    return not (rows == keys or divide(keys, multiple) is not None or (isinstance(rows, int) and rows % multiple))


class Padding:
    def __init__(self, rows: Dim, keys: Dim, multiple: int, builder: FusionBuilder, before: ir.Node) -> None:
        if builder.editor.opset < 11:
            raise NearMiss("on some cards its keys must be padded, which needs --opset 11")
        self.builder, self.before, self._rows, self._multiple = builder, before, rows, multiple
        step = builder.constant([multiple])

        def short_of(size: Dim) -> ir.Value:
            """From 1 up to `multiple`, which it is for a size that is a multiple."""
            return self._add("Sub", step, self._add("Mod", builder.vector([size], before), step))

        self._keys = self._add("Mul", self._add("Mod", short_of(keys), step), self._add("Div", short_of(rows), step))

    def of_keys(self, k: ir.Value, v: ir.Value, bias: ir.Value, axis: int) -> tuple[ir.Value, ir.Value, ir.Value]:
        return self._pad(k, axis, self._keys), self._pad(v, axis, self._keys), self._pad(bias, 3, self._keys, _FILL)

    def of_rows(self, q: ir.Value, bias: ir.Value) -> tuple[ir.Value, ir.Value]:
        almost, step = (self.builder.constant([each]) for each in (self._multiple - 1, self._multiple))
        extra = self._add("Div", self._add("Add", self._keys, almost), step)
        return self._pad(q, 1, extra), self._pad(bias, 2, extra)

    def without_rows(self, result: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        cut = self.builder.slice(result, {1: self._rows}, self.before)
        self.builder.declare(cut, dims)
        return cut

    def _add(self, op: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        return self.builder.add(self.before, op, *inputs, dtype=None, **attributes)

    def _pad(self, value: ir.Value, axis: int, extra: ir.Value, fill: float = 0.0) -> ir.Value:
        builder, dims = self.builder, self.builder.dims(value)
        front, back = [0] * (len(dims) + axis), [0] * (len(dims) - axis - 1)
        parts = (builder.constant(front), extra, *([builder.constant(back)] if back else []))
        padded = self._add("Pad", value, self._add("Concat", *parts, axis=0), builder.constant(fill, builder.dtype))
        length = builder.shapes.unknowns.result("padded", extra)
        builder.declare(padded, (*dims[:axis], length, *dims[axis + 1 :]))
        return padded
