"""The lengths past which a graph acts differently: an attention's window, a chunk, the farthest relative position."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ..graph.nodes import attribute, is_integer, is_tensor, op, operand, operands, scalar, walk
from .flow import downstream, is_plain

_BOUNDS = ("Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod")
_LEAST, _MOST = 16, 8192


def windows_of(model: ir.Model, positions: Iterable[ir.Value]) -> list[int]:
    """Longest first. `positions` are the inputs that hold some."""
    nodes = list(walk(model.graph))

    def counts(node: ir.Node) -> bool:
        return op(node) == "Range" or (op(node) == "CumSum" and is_tensor(node.outputs[0], ir.DataType.INT64))

    places = downstream([*positions, *(node.outputs[0] for node in nodes if counts(node))], _keeps_positions)
    shapes = (node.outputs[0] for node in nodes if op(node) == "Shape")
    sizes = downstream(shapes, lambda node: all(map(is_integer, operands(node))))
    bounds = [node for node in places if op(node) in (*_BOUNDS, "Add", "Div", "Sub")]
    bounds += [node for node in sizes if op(node) in _BOUNDS]
    numbers = [scalar(value) for node in bounds for value in operands(node)]
    numbers += [each for node in nodes for each in _own_windows(node)]
    return sorted({int(abs(each)) for each in numbers if each and _LEAST <= abs(each) <= _MOST}, reverse=True)


def _keeps_positions(node: ir.Node) -> bool:
    """A position ends where it selects, is turned into an angle, or is looked up in a table."""
    is_looked_up = op(node) == "Gather" and not is_integer(node.outputs[0])
    return is_plain(node) and not is_looked_up and op(node) not in ("Cos", "Sin", "Softmax", "Where")


def _own_windows(node: ir.Node) -> Iterator[float | None]:
    yield attribute(node, "local_window_size")
    if op(node) == "Trilu":
        yield scalar(operand(node, 1))
    if op(node) in ("AveragePool", "MaxPool") and len(kernel := attribute(node, "kernel_shape")) == 1:
        yield kernel[0]
    if op(node) == "Slice" and (axis := scalar(operand(node, 3))) is not None:
        shape = operands(node)[0].shape
        # The last of four axes holds a head's features, as in a rotary embedding. Its size is often not inferred.
        if shape and not isinstance(shape[int(axis)], int) and (len(shape), int(axis) % len(shape)) != (4, 3):
            yield from map(scalar, node.inputs[1:3])
