"""Integer inputs that pick entries of a computed tensor, or that say into which sum each entry goes."""

from collections.abc import Sequence

import onnx_ir as ir

from ..graph.nodes import attribute, op, readers, scalar, weight
from ..ops import MOVEMENT
from .flow import downstream
from .shapes import Dim, Shapes, shapes_of
from .shapes.dims import symbol

Bound = int | tuple[str, int] | None
"""The length of an axis: a number, or that of an input's axis, or None if the graph does not show it."""
Uses = Sequence[tuple[ir.Node, int]]

SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
_GATHERS = ("Gather", "GatherElements", "GatherND")
_PRODUCTS = ("Einsum", "Gemm", "MatMul")


def bounds_of(uses: Uses, model: ir.Model) -> tuple[Bound, ...]:
    """Empty unless the uses gather from something else than a table with a fixed number of rows."""
    nodes = [node for node, index in uses if index == 1 and op(node) in (*_GATHERS, *SCATTERS)]
    if all(op(node) in SCATTERS or _is_lookup(node) for node in nodes):
        return ()
    shapes = shapes_of(model)
    axes = {shapes.unknowns.resolve(symbol(number)): place for number, place in shapes.input_axes.items()}
    lengths = (dim for node in nodes for dim in _indexed(node, shapes))
    return tuple(dict.fromkeys(dim if dim is None or isinstance(dim, int) else axes.get(dim) for dim in lengths))


def _is_lookup(node: ir.Node) -> bool:
    shape = node.inputs[0].shape if node.inputs[0] else None
    return op(node) == "Gather" and shape is not None and isinstance(shape[attribute(node, "axis", 0)], int)


def _indexed(node: ir.Node, shapes: Shapes) -> Sequence[Dim | None]:
    dims, indices = shapes[node.inputs[0]], shapes[node.inputs[1]]
    if not dims:
        return [None]
    if not op(node).endswith("ND"):
        return [dims[attribute(node, "axis", 0)]]
    depth = indices[-1] if indices and isinstance(indices[-1], int) else len(dims)
    return dims[attribute(node, "batch_dims", 0) :][:depth]


def is_segment(uses: Uses) -> bool:
    """Whether it is made one-hot, to sum the entries of each segment: a scatter spelled as a product."""
    one_hots = [
        node.outputs[0]
        for node, index in uses
        if (op(node) == "OneHot" and index == 0)
        or (op(node) == "Equal" and scalar(node.inputs[1 - index]) is None)
        or (op(node) == "Gather" and index == 1 and _is_square(node.inputs[0]))
    ]
    moves = downstream(one_hots, lambda node: op(node) in MOVEMENT | {"Cast", "Mul"})
    ends = [node for value in (*one_hots, *(each.outputs[0] for each in moves)) for node in readers(value)]
    return any(
        op(node) == "ReduceSum" or (op(node) in _PRODUCTS and all(weight(each) is None for each in node.inputs[:2]))
        for node in ends
    )


def _is_square(table: ir.Value | None) -> bool:
    """As an identity matrix is, whose rows are one-hot."""
    tensor = weight(table)
    return tensor is not None and len(tensor.shape) == 2 and tensor.shape[0] == tensor.shape[1]
