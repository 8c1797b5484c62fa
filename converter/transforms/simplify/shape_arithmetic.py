"""Shapes that are known ahead of time, or that can be read from an earlier tensor."""

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import ShapeBuilder, Shapes
from ...analysis.shapes.build import reshape_target
from ...analysis.shapes.rules import shape_part
from ...graph.nodes import attribute, op, weight
from .constants import ConstantPool

_SHAPE_PARTS_SINCE = 15


def record_shape(value: ir.Value, shapes: Shapes) -> None:
    """Write the rank and the static sizes to the value, for the stages that follow."""
    dims = shapes[value]
    if dims is not None and not value.is_graph_output() and isinstance(value.type, ir.TensorType):
        old = list(value.shape) if value.shape is not None and len(value.shape) == len(dims) else [None] * len(dims)
        names = [None if isinstance(was, int) else was for was in old]  # A size that only onnx gives is not sure.
        new = [dim if isinstance(dim, int) else name for dim, name in zip(dims, names, strict=True)]
        if value.shape is None or new != old:
            value.shape = ir.Shape(new)


def constant_target(node: ir.Node, shapes: Shapes, constants: ConstantPool) -> None:
    """Give a Reshape a constant target, with 0 for a size that it keeps and -1 for one that follows from the rest."""
    if op(node) != "Reshape" or weight(node.inputs[1]) is not None:
        return
    before, after, asked = shapes[node.inputs[0]] or (), shapes[node.outputs[0]], shapes.elements(node.inputs[1])
    if after is None or asked is None or 0 in after:
        return
    target = reshape_target(before, after)
    # Beside a size that may be zero, a -1 has no single answer. So it is not brought in there.
    if -1 in target and (target.count(-1) > 1 or (0 in target and asked[target.index(-1)] != -1)):
        return
    node.replace_input_with(1, constants.get(np.array(target, np.int64), "target"))
    if attribute(node, "allowzero"):
        del node.attributes["allowzero"]


def earlier_shape(node: ir.Node, builder: ShapeBuilder, *, spares_cpu: bool = False) -> ir.Value | None:
    """Read a Shape from where its sizes first appear, so that it keeps no tensor alive that a fold removes.

    With `spares_cpu`, sizes that lie side by side there are read by one Shape, with no Gather or Concat.
    """
    dims = builder.shapes[node.inputs[0]] if op(node) == "Shape" else None
    sources = None if dims is None else builder.sources(shape_part(node, dims))
    if dims is None or sources is None or all(value is node.inputs[0] for value in sources):
        return None
    wanted = tuple(shape_part(node, dims))
    for value in sources if spares_cpu and builder.opset >= _SHAPE_PARTS_SINCE else ():
        held = builder.shapes[value] or ()
        for start in range(len(held)):
            if held[start : start + len(wanted)] == wanted:
                return builder.add("Shape", value, start=start, end=start + len(wanted))
    return builder.vector(wanted)
