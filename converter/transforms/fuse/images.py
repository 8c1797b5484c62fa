"""Images with their channels last. A fusion puts a Transpose on each side of its op, and neighbours' cancel."""

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import Dims
from ...graph.nodes import weight
from .base import FusionBuilder
from .layout import Axis, View, cost, fresh_axes, trace_back, whole

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def moved(dims: Dims, order: list[int]) -> Dims:
    return tuple(dims[axis] for axis in order)


def last_axes(axes: list[Axis]) -> list[Axis]:
    return [axes[axis] for axis in TO_LAST]


def in_order(views: list[View], axes: list[Axis]) -> View | None:
    """The earliest of the views that holds its data in the order of these axes."""
    return next((view for view in reversed(whole(views)) if not cost(view, axes)), None)


def padded(dims: Dims) -> Dims:
    """As it is broadcast against an image."""
    return (1,) * (4 - len(dims)) + dims


def stored_last(value: ir.Value, near: ir.Node, builder: FusionBuilder) -> ir.Value | None:
    """A tensor that already holds the image's data with its channels last, whatever its shape."""
    axes = fresh_axes(padded(dims := builder.dims(value)))
    views = trace_back(View(value, axes[4 - len(dims) :]), near, builder.shapes)
    found = in_order(views, last_axes(axes))
    return None if found is None else found.value


def to_last(value: ir.Value, before: ir.Node, builder: FusionBuilder) -> ir.Value:
    """An image, or what is broadcast against one, with its channels last."""
    dims = padded(builder.dims(value))
    if set(dims) == {1}:
        return value
    if (tensor := weight(value)) is not None:
        sizes = (1,) * (4 - len(tensor.shape)) + tuple(tensor.shape.numpy())
        return builder.derived(
            value,
            "last",
            lambda contents: np.transpose(contents.reshape(sizes), TO_LAST),
            [sizes[axis] for axis in TO_LAST],
        )
    if (found := stored_last(value, before, builder)) is not None:
        return builder.reshape(found, moved(dims, TO_LAST), before)
    return builder.add(before, "Transpose", builder.reshape(value, dims, before), perm=TO_LAST)


def to_first(value: ir.Value, before: ir.Node, builder: FusionBuilder) -> ir.Value:
    return builder.add(before, "Transpose", value, perm=TO_FIRST)
