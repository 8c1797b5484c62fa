"""Sums that gain nothing from fp32: the kernel adds in fp32 anyway, and the next layer rounds the result at once."""

from collections.abc import Container, Mapping

import onnx_ir as ir

from ..analysis.flow import is_read_only_by, leading_to_layers
from ..graph.nodes import op, operands, reduced_axes, walk
from ..ops import MOVEMENT


def rounded_sums(model: ir.Model, wide_sums: Mapping[str, Container[str]]) -> set[ir.Node]:
    """`wide_sums` is as in `Target`."""
    rounding = leading_to_layers(model, MOVEMENT)
    sums = (node for node in walk(model.graph) if op(node) in wide_sums and is_read_only_by(node, rounding))
    return {node for node in sums if _position(node) in wide_sums[op(node)]}


def _position(reduction: ir.Node) -> str:
    """Where its axes may lie among those that are longer than 1. An open axis may have a size of 1."""
    shape, listed = operands(reduction)[0].shape, reduced_axes(reduction)
    if not shape or listed is None or not len(listed):
        return "first"
    axes = [axis % len(shape) for axis in listed]
    long = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1]
    if not long or long[0] >= min(axes):
        return "first"
    return "middle" if long[-1] > max(axes) else "last"
