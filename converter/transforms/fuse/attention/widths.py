"""Where onnx cannot infer the width of a standard Attention's V, its result gets a width of 0, and fails to load."""

import onnx_ir as ir

from ....analysis.shapes import Shapes
from ....graph.builder import Builder
from ....graph.edit import Editor
from ....graph.nodes import array, op, operands, walk, weight
from ....ops.attention import ATTENTION


def state_widths(editor: Editor, shapes: Shapes | None = None) -> None:
    """For a pass that may have hidden a width, as a Pad or a size guard does."""
    model, builder = editor.model, Builder(editor)
    for node in [each for each in walk(model.graph) if op(each) == ATTENTION and not _is_evident(operands(each)[2])]:
        shapes = shapes or Shapes(model)
        if len(dims := shapes[node.inputs[2]] or ()) == 3 and isinstance(dims[2], int):
            node.replace_input_with(2, builder.at(node).add("Reshape", node.inputs[2], [0, 0, dims[2]]))


def _is_evident(values: ir.Value) -> bool:
    if (maker := values.producer()) is None:
        return True
    if op(maker) == "Reshape":
        return (sizes := array(maker.inputs[1])) is not None and sizes[-1] > 0
    return op(maker) in ("Add", "MatMul", "Split") and any(map(weight, maker.inputs))
