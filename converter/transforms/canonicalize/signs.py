"""Proving that a tensor is never negative, or that some rows of it are not."""

from typing import NamedTuple

import onnx_ir as ir

from ...graph.nodes import array, attribute, op, operand, operands, rank, scalar
from ...ops import RESHAPES

_DEEPEST = 12
_NEVER_NEGATIVE = ("Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Softplus")
_KEEP_FIRST = (*RESHAPES, "Expand", "Gather", "ReduceMean", "ReduceSum", "Slice", "Split", "Transpose")
_KEEP_ALL = ("Add", "Concat", "Einsum", "MatMul", "Mul")


class _Rows(NamedTuple):
    axis: int  # Counted from the end.
    start: int
    stop: int


def is_never_negative(value: ir.Value, rows: _Rows | None = None, depth: int = _DEEPEST) -> bool:
    node = value.producer()
    if node is None or not depth:
        contents = array(value, 1 << 22)
        return contents is not None and bool((contents >= 0).all())
    name, inputs = op(node), operands(node)

    def holds(each: ir.Value, part: _Rows | None = None) -> bool:
        return is_never_negative(each, part, depth - 1)

    if name in _NEVER_NEGATIVE or _is_shifted_elu(node):
        return True
    if name == "ConstantOfShape":
        return "value" not in node.attributes or bool(attribute(node, "value").numpy().item() >= 0)
    if name in _KEEP_FIRST:
        return holds(inputs[0], _cut_rows(value))
    if rows is not None and name == "MatMul" and min(rank(each) or 0 for each in inputs) >= 2:
        return holds(inputs[0], rows if rows.axis == -2 else None) and holds(
            inputs[1], rows if rows.axis == -1 else None
        )
    if rows is not None and name == "Pad":
        return _pads_rows(node, rows)
    if rows is not None and name == "Concat" and _from_end(attribute(node, "axis"), value) == rows.axis:
        sizes = [_size(each, rows.axis) for each in inputs]
        if all(sizes):
            spans = ((each, sum(sizes[:index]), sum(sizes[: index + 1])) for index, each in enumerate(inputs))
            return all(holds(each) for each, start, stop in spans if start < rows.stop and rows.start < stop)
    return name in _KEEP_ALL and all(map(holds, inputs))


def _is_shifted_elu(node: ir.Node) -> bool:
    for elu, shift in (operands(node), operands(node)[::-1]) if op(node) == "Add" else ():
        maker = elu.producer()
        if maker is not None and op(maker) == "Elu" and 0 <= attribute(maker, "alpha", 1) <= (scalar(shift) or -1):
            return True
    return False


def _size(value: ir.Value, axis: int) -> int:
    """0 if it is not fixed."""
    return size if value.shape and isinstance(size := value.shape[axis], int) else 0


def _from_end(axis: int, value: ir.Value) -> int:
    return axis if axis < 0 else axis - (rank(value) or 0)


def _cut_rows(value: ir.Value) -> _Rows | None:
    """The rows of its source that the result of a Slice or a Split holds."""
    node = value.producer()
    if node is None or not rank(source := operands(node)[0]):
        return None
    if op(node) == "Split":
        axis = _from_end(attribute(node, "axis", 0), source)
        sizes = [_size(each, axis) for each in node.outputs[: (value.index() or 0) + 1]]
        return _Rows(axis, sum(sizes[:-1]), sum(sizes)) if all(sizes) else None
    if op(node) != "Slice" or (operand(node, 4) is not None and scalar(node.inputs[4]) != 1):
        return None
    start, stop, given = (array(operand(node, index), 1) for index in (1, 2, 3))
    if start is None or stop is None or given is None or not given.size:
        return None
    axis = _from_end(given.item(), source)
    size = _size(source, axis)
    return _Rows(axis, *slice(start.item(), stop.item()).indices(size)[:2]) if size else None


def _pads_rows(pad: ir.Node, rows: _Rows) -> bool:
    """Whether the rows are all padding, of a number that is not negative."""
    pads, size = array(operand(pad, 1)), _size(pad.outputs[0], rows.axis)
    if pads is None or not size or operand(pad, 3) is not None or attribute(pad, "mode", "constant") != "constant":
        return False
    fill = 0 if operand(pad, 2) is None else scalar(pad.inputs[2])
    before, after = pads.reshape(2, -1)[:, rows.axis]
    return fill is not None and fill >= 0 and bool(rows.stop <= before or rows.start >= size - after)
