"""The sizes that convolutions, pools and resizing give. Two paths through a network can then be shown to agree."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, attributes, op, operand
from ...ops import is_plain_resize
from .dims import Dim, Dims
from .known import Known


def windowed(shapes: Known, node: ir.Node, data: Dims, weights: Dims = (), *_: Dims) -> list[Dim | None] | None:
    """Conv, and the pools that have a window."""
    count, kernel = len(data) - 2, attribute(node, "kernel_shape") or weights[2:]
    strides, dilations = (attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    padding = attribute(node, "auto_pad", "NOTSET")
    pads = (attribute(node, "pads") if padding == "NOTSET" else None) or [0] * 2 * count
    if count < 1 or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {count} or min(strides) < 1:
        return None
    result: list[Dim | None] = [data[0], weights[0] if weights else data[1]]
    for axis, (size, stride) in enumerate(zip(data[2:], strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis]
        lost = 0 if padding.startswith("SAME") else reach - pads[axis] - pads[axis + count]
        total = size - lost + (stride - 1) * (2 if attribute(node, "ceil_mode") else 1)
        is_sure = isinstance(lost, int) and not (isinstance(size, int) and size <= lost)
        if is_sure and op(node) == "Conv" and node.graph is shapes.model.graph:  # Its input covers its kernel.
            shapes.unknowns.require_at_least(total, stride)
        result.append(shapes.unknowns.quotient(total, stride) if is_sure else None)
    return result


def resized(shapes: Known, node: ir.Node, data: Dims) -> list[Dim | None] | None:
    """None where the form is rare: onnx's own rule then serves."""
    axes = attribute(node, "axes") or range(len(data))
    if not is_plain_resize(attributes(node)) or not all(-len(data) <= axis < len(data) for axis in axes):
        return None
    sizes = shapes.elements(operand(node, 3))
    scales = shapes.contents(operand(node, 1 if op(node) == "Upsample" or len(node.inputs) == 2 else 2))
    if not sizes and scales is not None and scales.size == len(axes):
        sizes = [_scaled(shapes, data[axis], scale) for axis, scale in zip(axes, scales.ravel().tolist(), strict=True)]
    if not sizes or len(sizes) != len(axes):
        return None
    result: list[Dim | None] = list(data)
    for axis, size in zip(axes, sizes, strict=True):
        result[axis] = size
    return result


def _scaled(shapes: Known, size: Dim, scale: float) -> Dim | None:
    """A runtime multiplies in fp32 and onnx in fp64, which makes 7 and 6 of 10 x 0.7. Powers of two are exact."""
    if isinstance(size, int):
        is_agreed = 0 <= size * scale < 1 << 48 and int(size * scale) == int(np.float32(size) * np.float32(scale))
        return int(size * scale) if is_agreed else None
    if scale >= 1 and scale.is_integer():
        return size * int(scale)
    return shapes.unknowns.quotient(size, int(1 / scale)) if scale in (0.5, 0.25, 0.125) else None
