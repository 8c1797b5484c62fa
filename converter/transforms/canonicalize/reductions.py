"""Reductions that are spelled out and are no part of a norm. As one op, they save as much as their Casts take."""

import math
from typing import Any

import onnx_ir as ir

from ...graph.nodes import FLOAT, INT64, attribute, is_tensor, op, operands, producer, rank, scalar_beside, size, weight
from ...ops import RESHAPES
from ..driver import Rewrite
from .base import Canonicalization, made_from, require_private
from .statistics import Axes, Reader, static_dims

_PAD_INPUTS_SINCE = 11
_LEAST_ENTRY = 2.0**-17  # fp16 holds it within 0.4%.


class SumOverCount(Canonicalization):
    """A sum over open axes that is divided by their size, as ReduceMean. The size then need not get to the GPU."""

    kind, roots, is_optional = "sum over its count", ("Div",), True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        total, divisor = operands(node)
        reader, counts = Reader(self.context), Reader().split(divisor, "Cast")
        if not counts or counts[0].dtype != INT64 or size(divisor) != 1 or not is_tensor(total, FLOAT):
            return None
        summed = reader.reduction(total, "ReduceSum")
        if summed is None or not rank(summed[0]) or (rank(divisor) or 0) > (rank(total) or 0):
            return None
        if not reader.is_count(counts[0], *summed):
            return None
        (x, axes), nodes = summed, [producer(total), node]
        require_private(nodes, node)
        return self.folded(nodes, node, self.builder.add("ReduceMean", x, **_like(nodes[0], x, axes)))


class RootOfSquares(Canonicalization):
    """The root of a sum or a mean of squares as ReduceL2, or that of two such sums' product, as in a cosine, as two.

    An epsilon under the root becomes further entries of the vector: one Pad takes the place of three nodes.
    """

    kind, roots, phase, is_optional = "root of squares", ("Pow", "Sqrt"), 4, True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        total, *given = operands(node)
        exponent = scalar_beside(given[0], total) if given else 0.5
        if exponent not in (0.5, -0.5) or not is_tensor(node.outputs[0], FLOAT):
            return None
        reader = Reader(self.context, [node])
        is_product = op(total.producer()) == "Mul" and not any(map(weight, producer(total).inputs))
        lengths = [self._length(reader, each) for each in (reader.split(total, "Mul") if is_product else [total])]
        if None in lengths or any(op(each) in RESHAPES for each in reader.nodes):
            return None
        nodes = reader.nodes[::-1]
        require_private(nodes, node)
        result = self.builder.add("Mul", *lengths) if is_product else lengths[0]
        assert result is not None
        if exponent < 0:
            result = self.builder.add("Reciprocal", made_from(nodes, result))
        return self.folded(nodes, node, result)

    def _length(self, reader: Reader, total: ir.Value) -> ir.Value | None:
        first, add = len(reader.nodes), self.builder.add
        inner, epsilon = reader.without_scalar(total, "Add") or (total, 0.0)
        mean = reader.mean(inner)
        if mean is None or mean.factor <= 0 or epsilon < 0 or (x := reader.squared(mean.of)) is None or not rank(x):
            return None
        nodes, dims = reader.nodes[first:][::-1], static_dims(mean.of, mean.axes) or ()
        reductions, count = [each for each in nodes if op(each) in ("ReduceMean", "ReduceSum")], math.prod(dims)
        # Over a single entry, CUDA's kernel copies it with its sign.
        if count <= 1 or len(reductions) != 1:
            return None
        if rank(x) != rank(mean.of) or rank(total) != rank(reductions[0].outputs[0]):
            return None
        like = _like(reductions[0], x, mean.axes)
        if epsilon:
            # One more place along the longest axis adds `count / max(dims)` entries.
            entry = math.sqrt(epsilon * max(dims) / mean.factor)
            if entry < _LEAST_ENTRY or self.editor.opset < _PAD_INPUTS_SINCE:
                return None
            axis, sizes = like["axes"][dims.index(max(dims))], list(mean.of.shape or ())
            pads = [int(place == len(sizes) + axis) for place in range(2 * len(sizes))]
            sizes[axis] = max(dims) + 1
            x = made_from(nodes, add("Pad", x, pads, entry, shape=ir.Shape(sizes)))
        result = made_from(nodes, add("ReduceL2", x, shape=total.shape, **like))
        if mean.factor != count:
            result = made_from(nodes, add("Mul", result, math.sqrt(mean.factor / count), shape=total.shape))
        return result


def _like(reduction: ir.Node, x: ir.Value, axes: Axes) -> dict[str, Any]:
    """The attributes of another reduction of x. Before opset 11, an axis is not counted from the end."""
    return {"axes": [axis + (rank(x) or 0) for axis in axes], "keepdims": attribute(reduction, "keepdims", 1)}
