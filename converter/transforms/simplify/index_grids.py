"""A Gather that takes each element from its own place, as exports do to spread a padding mask."""

import onnx_ir as ir

from ...analysis.shapes import Dim, ShapeBuilder, product
from ...analysis.shapes.grids import Grids
from ...graph.nodes import attribute, op


def gather_in_place(node: ir.Node, grids: Grids, builder: ShapeBuilder) -> ir.Value | None:
    """The same as a Reshape. Its indices cost a dozen kernels, and a copy from the CPU that bars CUDA graphs."""
    if op(node) not in ("Gather", "GatherND") or builder.opset < 10:
        return None
    found = (_flat_lengths if op(node) == "Gather" else _lengths)(node, grids)
    dims = grids.shapes[node.outputs[0]]
    if found is None or dims is None or builder.sources(dims) is None:
        return None
    data, lengths = found
    if [dim for dim in dims if dim != 1] != [dim for dim in lengths if dim != 1]:
        return None
    whole = grids.shapes[data] or ()
    ends = {axis: length for axis, length in enumerate(lengths) if length != whole[axis]}
    return builder.reshape(builder.slice(data, ends) if ends else data, dims)


def _lengths(node: ir.Node, grids: Grids) -> tuple[ir.Value, list[Dim]] | None:
    """The data, and how far the indices run along each of its axes."""
    indices, data, dims = grids.indices(node), node.inputs[0], grids.shapes[node.outputs[0]]
    if indices is None or data is None or dims is None:
        return None
    moves = [[(axis, step) for axis, step in enumerate(index.steps) if step != 0] for index in indices]
    in_order = [(axis, 1) for axis, dim in enumerate(dims) if dim != 1]
    if any(index.offset != 0 for index in indices) or any(len(move) > 1 for move in moves):
        return None
    if [each for move in moves for each in move] != in_order:
        return None
    return data, [dims[move[0][0]] if move else 1 for move in moves]


def _flat_lengths(node: ir.Node, grids: Grids) -> tuple[ir.Value, list[Dim]] | None:
    """The same, where the data was flattened and the indices are multiplied by its strides."""
    flat, index, dims = node.inputs[0], grids[node.inputs[1]], grids.shapes[node.inputs[1]]
    flatten = None if flat is None else flat.producer()
    if flatten is None or op(flatten) not in ("Flatten", "Reshape") or attribute(node, "axis", 0) != 0:
        return None
    data, whole = flatten.inputs[0], grids.shapes[flatten.inputs[0]]
    if data is None or not whole or dims is None or index is None or index.levels or index.offset != 0:
        return None
    moves = [(dim, step) for dim, step in zip(dims, index.steps, strict=True) if dim != 1]
    strides = [product(whole[axis + 1 :]) for axis, dim in enumerate(whole) if dim != 1]
    if [step for _, step in moves] != strides or product((grids.shapes[flat] or (0, 0))[1:]) != 1:
        return None
    lengths = iter(dim for dim, _ in moves)
    return data, [1 if dim == 1 else next(lengths) for dim in whole]
