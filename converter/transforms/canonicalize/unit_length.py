"""L1 or L2 normalisation along one axis or the last few: `x / max(length, floor)` or `x / (length + offset)`.

The length is a ReduceL1 or a ReduceL2, a sum of magnitudes, or the root of a sum of squares. The floor may be put under
that root. An epsilon that is added under it makes it an RMSNorm, which is `norm.py`'s.
"""

import math
from functools import partial

import onnx_ir as ir

from ...graph.nodes import (
    COMPOSITE_DOMAIN,
    FLOAT,
    is_tensor,
    op,
    operand_orders,
    operands,
    rank,
    weight,
)
from ..driver import Rewrite
from .base import Canonicalization, made_from, require_private
from .hard_sigmoid import clipped
from .statistics import Axes, Reader, is_trailing, static_dims

_NO_CEILING = 3e38  # Exporters write the largest float.


class UnitLength(Canonicalization):
    kind, roots, is_optional = "unit length", ("Div", "Mul"), True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if not is_tensor(node.outputs[0], FLOAT) or self.editor.opset < 8:  # Max broadcasts from then on.
            return None
        return next(filter(None, (self._rewrite(node, x, factor) for x, factor in operand_orders(node))), None)

    def _rewrite(self, last: ir.Node, x: ir.Value, factor: ir.Value) -> Rewrite | None:
        reader = Reader(self.context, [last])
        guarded, outer = reader.power(reader.unexpanded(factor))
        outer *= 1 if op(last) == "Div" else -1
        # The guard is on the length itself (an outer power of 1), or on its square.
        guarded, offset = reader.without_scalar(guarded, "Add") or (guarded, 0.0)
        guarded, floor = without_floor(reader, guarded)
        base, inner = reader.power(guarded)
        magnitudes = _sum_of_magnitudes(reader, base) if outer == inner == 1 else None
        if magnitudes or op(base.producer()) == "ReduceL2":
            inner *= 0.5
        if outer not in (0.5, 1) or outer * inner != 0.5 or min(floor, offset) < 0 or (offset and outer != 1):
            return None
        if (summed := magnitudes or _sum_of_squares(reader, base)) is None:
            return None
        source, axes = summed
        if source is not x or weight(x) is not None or not reader.fits(factor, x, axes):
            return None
        if not rank(x) or (len(axes) > 1 and not is_trailing(axes)):
            return None
        nodes, add = reader.nodes[::-1], self.builder.add
        require_private(nodes, last)
        name, order = f"{COMPOSITE_DOMAIN}.LpNormalization", 1 if magnitudes else 2
        normalise = partial(add, name, p=order, floor=floor**outer, offset=offset)
        axis = axes[0] + (rank(x) or 0)  # Before opset 11, an axis is not counted from the end.
        if len(axes) == 1:
            return self.folded(nodes, last, normalise(x, axis=axis))
        dims = static_dims(x, axes)
        rows = add("Flatten", x, axis=axis, shape=ir.Shape([None, math.prod(dims) if dims else None]))
        normalised = made_from(nodes, normalise(rows, axis=1, shape=rows.shape))
        return self.folded(nodes, last, self.builder.reshape_exactly(normalised, add("Shape", x)))


def without_floor(reader: Reader, value: ir.Value) -> tuple[ir.Value, float]:
    node = value.producer()
    cut = clipped(node) if node is not None and op(node) in ("Clip", "Max") else None
    if node is None or cut is None or cut[2] < _NO_CEILING or not math.isfinite(cut[1]):
        return value, 0.0
    reader.nodes.append(node)
    return cut[0], float(cut[1])


def _sum_of_magnitudes(reader: Reader, value: ir.Value) -> tuple[ir.Value, Axes] | None:
    node = value.producer()
    if node is None or op(node) != "ReduceSum":
        return reader.reduction(value, "ReduceL1")
    summed = reader.reduction(value, "ReduceSum") if op(operands(node)[0].producer()) == "Abs" else None
    return summed and (reader.split(summed[0], "Abs")[0], summed[1])


def _sum_of_squares(reader: Reader, value: ir.Value) -> tuple[ir.Value, Axes] | None:
    reduced = reader.reduction(value, "ReduceL2", "ReduceSum", "ReduceSumSquare")
    if reduced is None or op(value.producer()) != "ReduceSum":
        return reduced
    if (x := reader.squared(reduced[0])) is None:
        return None
    return next(iter(reader.split(x, "Abs")), x), reduced[1]
