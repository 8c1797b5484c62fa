"""ONNX Runtime makes one kernel of `SiLU(a) * b`, if it can see that a and b have one shape."""

import onnx_ir as ir

from ...analysis.shapes import Dim, Shapes
from ...graph.nodes import op, operands, producer, walk
from ...ops.activations import QUICK_GELU

GATE_SIZES = "gate sizes"


def name_gate_sizes(model: ir.Model) -> None:
    """Give the dynamic axes of both sides the same names, where they are proved equal."""
    if QUICK_GELU not in map(op, walk(model.graph)):
        return
    shapes, names = Shapes(model), dict[tuple[ir.Graph | None, Dim], str]()
    for node in (each for each in shapes.nodes() if op(each) == "Mul"):
        sides, dims = operands(node), shapes[node.outputs[0]]
        gated = [operands(producer(each))[0] for each in sides if op(each.producer()) == QUICK_GELU]
        values = [*sides, *gated]
        if not gated or dims is None or any(shapes[each] != dims for each in sides):
            continue
        if all(each.producer() and each.graph is node.graph and not each.is_graph_output() for each in values):
            named = [
                dim if isinstance(dim, int) else names.setdefault((node.graph, dim), f"amp_convert_gate_{len(names)}")
                for dim in dims
            ]
            for value in values:
                value.shape = ir.Shape(named)
