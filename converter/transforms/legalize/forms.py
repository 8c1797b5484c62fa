"""Forms of ops that the target has, but refuses or gets wrong."""

import numpy as np
import onnx_ir as ir

from ...analysis.flow import upstream
from ...graph.nodes import FLOAT, array, attributes, is_tensor, op, operand, operands, size
from ...ops import MOVEMENT
from .base import BOOL, Respelling, Speller


class InfiniteTriangle(Respelling):
    """A causal mask as Trilu of -inf. A target that multiplies by the triangle gives NaN where zeros belong."""

    kind, roots = "infinite triangle", ("Trilu",)

    def match(self, node: ir.Node) -> ir.Node | None:
        data = operands(node)[0]
        makers = upstream([data], lambda each: op(each) in MOVEMENT or op(each) == "ConstantOfShape")
        fills = [array(value) for value in (data, *(value for each in makers for value in operands(each)))]
        fills += [
            each.attributes["value"].value.numpy()
            for each in makers
            if "value" in each.attributes and op(each) != "Pad"
        ]
        is_infinite = any(each is not None and each.dtype.kind == "f" and np.isinf(each).any() for each in fills)
        return node if is_tensor(data, FLOAT) and is_infinite else None

    def spell(self, speller: Speller) -> ir.Value:
        node, data = speller.node, speller.x
        ones = speller("Expand", speller.number(1), speller("Shape", data, dtype=ir.DataType.INT64))
        triangle = speller("Trilu", ones, *node.inputs[1:], **attributes(node))
        return speller("Where", speller("Cast", triangle, dtype=BOOL, to=BOOL), data, speller.number(0), dtype=FLOAT)


class SkippedAxes(Respelling):
    """A Slice that has steps and leaves its axes out."""

    kind, roots = "skipped axes", ("Slice",)

    def match(self, node: ir.Node) -> ir.Node | None:
        return node if operand(node, 3) is None and size(operand(node, 4)) else None

    def spell(self, speller: Speller) -> ir.Value:
        data, starts, ends, steps = operands(speller.node)
        axes = np.arange(size(steps) or 0, dtype=(steps.dtype or ir.DataType.INT64).numpy())
        return speller("Slice", data, starts, ends, speller.editor.constant(axes, "axes"), steps)
