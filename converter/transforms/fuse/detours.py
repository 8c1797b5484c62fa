"""Stretches of a graph that turn an image's channels last, and first again, around ops that work in either layout.

Exports from channels-last frameworks have one between any two convolutions. ONNX Runtime drops their Transposes when
it loads the model, so a change of layout saves nothing there.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ...analysis.flow import components
from ...analysis.shapes import Shapes
from ...analysis.shapes.rules import BROADCASTING
from ...graph.nodes import attribute, op, operands, readers, weight
from ...ops import ELEMENTWISE
from .base import uncast
from .images import TO_FIRST, TO_LAST

_ANY_LAYOUT = ELEMENTWISE | BROADCASTING | {"Cast", "Concat", "Exp", "Log", "Pad", "Slice", "Split", "Sqrt", "Where"}


def detours(nodes: Sequence[ir.Node], shapes: Shapes) -> set[ir.Node]:
    """The nodes of each such stretch, with the Transposes at its ends."""

    def images(node: ir.Node) -> list[ir.Value]:
        return [each for each in operands(node) if weight(uncast(each)) is None and len(shapes[each] or ()) == 4]

    starts = {node for node in nodes if _turns(node, TO_LAST)}
    ends = {node for node in nodes if _turns(node, TO_FIRST)}
    steps = [node for node in nodes if (op(node) in _ANY_LAYOUT and images(node)) or node in ends]
    links = ((node, value.producer()) for node in steps for value in images(node) if value.producer() not in ends)
    found = set[ir.Node]()
    for stretch in components([*starts, *steps], links):
        inside = set(stretch)
        sources = (value.producer() for node in inside - starts for value in images(node))
        results = [value for node in inside - ends for value in node.outputs]
        is_closed = all(inside.issuperset(readers(value)) and not value.is_graph_output() for value in results)
        if is_closed and inside.issuperset(sources):
            found |= inside
    return found


def _turns(node: ir.Node, order: list[int]) -> bool:
    return op(node) == "Transpose" and list(attribute(node, "perm", ())) == order
