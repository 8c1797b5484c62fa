"""Reductions that are spelled out and are no part of a norm. As one op, they save as much as their Casts take."""

import math
from typing import Any

import onnx_ir as ir

from ...graph.nodes import FLOAT, INT64, attribute, is_tensor, op, operands, producer, rank, size
from ...ops import RESHAPES
from ..driver import Rewrite
from .base import Canonicalization, made_from, require_private
from .statistics import Axes, Reader, static_dims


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
    """A standard deviation with no epsilon under its root, as ReduceL2 and a factor."""

    kind, roots, phase, is_optional = "root of squares", ("Sqrt",), 4, True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        reader = Reader(self.context, [node])
        mean = reader.mean(operands(node)[0]) if is_tensor(node.outputs[0], FLOAT) else None
        if mean is None or mean.factor <= 0 or (x := reader.squared(mean.of)) is None or not rank(x):
            return None
        nodes, count = reader.nodes[::-1], math.prod(static_dims(mean.of, mean.axes) or ())
        reductions = [each for each in nodes if op(each) in ("ReduceMean", "ReduceSum")]
        # Over a single entry, CUDA's kernel copies it with its sign.
        if count <= 1 or len(reductions) != 1 or any(op(each) in RESHAPES for each in nodes):
            return None
        if rank(x) != rank(mean.of) or rank(node.outputs[0]) != rank(reductions[0].outputs[0]):
            return None
        require_private(nodes, node)
        result = self.builder.add("ReduceL2", x, shape=node.outputs[0].shape, **_like(reductions[0], x, mean.axes))
        if mean.factor != count:
            result = self.builder.add("Mul", made_from(nodes, result), math.sqrt(mean.factor / count))
        return self.folded(nodes, node, result)


def _like(reduction: ir.Node, x: ir.Value, axes: Axes) -> dict[str, Any]:
    """The attributes of another reduction of x. Before opset 11, an axis is not counted from the end."""
    return {"axes": [axis + (rank(x) or 0) for axis in axes], "keepdims": attribute(reduction, "keepdims", 1)}
