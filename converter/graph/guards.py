"""Nodes that make a model fail where a condition of its rewrites is broken. ONNX has no op that asserts.

The runtime's error names the node that failed, so that node's name states the condition.
"""

from collections.abc import Sequence

import onnx_ir as ir

from .builder import Builder
from .nodes import FLOAT, INT64, op, operands


def joined(builder: Builder, parts: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    return builder.add("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


def require_zeros(builder: Builder, carrier: ir.Value, gaps: Sequence[ir.Value], condition: str) -> ir.Value:
    """The carrier, through a Reshape that fails unless these vectors of sizes hold only zeros. It takes no kernel.

    Some node must compute with the result: ONNX Runtime drops a Reshape that only leads to a static shape.
    """
    worst = builder.add("ReduceMax", builder.add("Abs", joined(builder, gaps)))
    target = builder.add("Add", builder.add("Shape", carrier), worst)
    guarded = builder.add("Reshape", carrier, target, name=condition)
    guarded.shape = carrier.shape
    return guarded


def is_size_guard(node: ir.Node) -> bool:
    """Whether it is such a Reshape, which keeps its input's shape on every run that does not fail."""
    target = node.inputs[1].producer() if op(node) == "Reshape" and node.inputs[1] else None
    if target is None or op(target) != "Add":
        return False
    shape, worst = (each.producer() for each in operands(target))
    if op(shape) != "Shape" or op(worst) != "ReduceMax" or shape is None or worst is None:
        return False
    return shape.inputs[0] is node.inputs[0] and not shape.attributes and op(operands(worst)[0].producer()) == "Abs"


def one_if_zero(builder: Builder, faults: ir.Value, dtype: ir.DataType, condition: str) -> ir.Value:
    """A divisor of 1, given a count that should be 0.

    For any other count, the Gather fails on the CPU. A GPU cannot fail on a tensor's contents without waiting for them,
    so there it gives 0, and what is divided by that is not finite.
    """
    assert faults.dtype == FLOAT
    return builder.add("Gather", builder.constant([1], dtype), builder.cast(faults, INT64), name=condition)
