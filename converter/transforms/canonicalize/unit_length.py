"""L2 normalisation along one axis or the last few: `x / max(length, floor)` or `x / (length + offset)`.

The length is a ReduceL2 or the root of a sum of squares, and the floor may be put under that sum. An epsilon that is
added under the root makes it an RMSNorm, which is `norm.py`'s.
"""

import math
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, is_tensor, op, operands, producer, rank, stands_for, weight
from ...graph.notes import ORIGINS
from ..driver import Rewrite
from .base import Fold, Region
from .hard_sigmoid import clipped
from .statistics import Axes, Reader, is_trailing, static_dims

_NO_CEILING = 3e38  # Exporters write the largest float.


@dataclass(frozen=True)
class _Found(Region):
    x: ir.Value
    axes: Axes
    floor: float
    offset: float


class UnitLength(Fold[_Found]):
    kind, roots, is_optional = "unit length", ("Div", "Mul"), True

    def match(self, node: ir.Node) -> _Found | None:
        if not is_tensor(node.outputs[0], FLOAT) or self.editor.opset < 8:  # Max broadcasts from then on.
            return None
        first, second = operands(node)
        return self._find(node, first, second) or (self._find(node, second, first) if op(node) == "Mul" else None)

    def _find(self, last: ir.Node, x: ir.Value, factor: ir.Value) -> _Found | None:
        reader = Reader(self.shapes, [last])
        guarded, outer = reader.power(reader.unexpanded(factor))
        outer *= 1 if op(last) == "Div" else -1
        # The guard is on the length itself (an outer power of 1), or on its square.
        guarded, offset = reader.without_scalar(guarded, "Add") or (guarded, 0.0)
        guarded, floor = _without_floor(reader, guarded)
        base, inner = reader.power(guarded)
        if op(base.producer()) == "ReduceL2":
            inner *= 0.5
        if outer not in (0.5, 1) or outer * inner != 0.5 or min(floor, offset) < 0 or (offset and outer != 1):
            return None
        if (summed := _sum_of_squares(reader, base)) is None:
            return None
        source, axes = summed
        if source is not x or weight(x) is not None or not reader.fits(factor, x, axes):
            return None
        if not rank(x) or (len(axes) > 1 and not is_trailing(axes)):
            return None
        return _Found(reader.nodes[::-1], last, x, axes, floor**outer, offset)

    def check(self, match: _Found) -> None:
        super().check(match)
        self.require_private(match)

    def rewrite(self, match: _Found) -> Rewrite:
        add, x = partial(self.editor.add, match.last), match.x
        normalise = partial(add, f"{COMPOSITE_DOMAIN}.LpNormalization", floor=match.floor, offset=match.offset)
        axis = match.axes[0] + (rank(x) or 0)  # Before opset 11, an axis is not counted from the end.
        if len(match.axes) == 1:
            return self.folded(match, normalise(x, axis=axis))
        dims = static_dims(x, match.axes)
        rows = add("Flatten", x, axis=axis, shape=ir.Shape([None, math.prod(dims) if dims else None]))
        unit = normalise(rows, axis=1, shape=rows.shape)
        ORIGINS.set(producer(unit), stands_for(*match.nodes))
        return self.folded(match, add("Reshape", unit, add("Shape", x, dtype=ir.DataType.INT64)))


def _without_floor(reader: Reader, value: ir.Value) -> tuple[ir.Value, float]:
    node = value.producer()
    cut = clipped(node) if node is not None and op(node) in ("Clip", "Max") else None
    if node is None or cut is None or cut[2] < _NO_CEILING or not math.isfinite(cut[1]):
        return value, 0.0
    reader.nodes.append(node)
    return cut[0], float(cut[1])


def _sum_of_squares(reader: Reader, value: ir.Value) -> tuple[ir.Value, Axes] | None:
    reduced = reader.reduction(value, "ReduceL2", "ReduceSum", "ReduceSumSquare")
    if reduced is None or op(value.producer()) != "ReduceSum":
        return reduced
    if (x := reader.squared(reduced[0])) is None:
        return None
    return next(iter(reader.split(x, "Abs")), x), reduced[1]
