"""A Softmax between a Flatten and the Reshape that undoes it, as onnx writes one that it raises past opset 12."""

import onnx_ir as ir

from ...analysis.shapes import Builder
from ...graph.nodes import attribute, op, operands, producer, sole_reader, stands_for
from ...graph.notes import ORIGINS, PINNED


def softmax_in_place(node: ir.Node, builder: Builder) -> ir.Value | None:
    softmax = operands(node)[0].producer() if op(node) == "Reshape" else None
    if softmax is None or op(softmax) not in ("LogSoftmax", "Softmax") or sole_reader(softmax.outputs[0]) is not node:
        return None
    flatten, dims = operands(softmax)[0].producer(), builder.shapes[node.outputs[0]]
    if flatten is None or op(flatten) != "Flatten" or not dims or any(map(PINNED.of, (flatten, softmax, node))):
        return None
    x, last = operands(flatten)[0], len(dims) - 1
    if builder.shapes[x] != dims or attribute(flatten, "axis", 1) not in (-1, last):
        return None
    if attribute(softmax, "axis", -1) not in (-1, 1) or softmax.graph is not node.graph:
        return None
    result = builder.add(node, op(softmax), x, axis=last)
    ORIGINS.set(producer(result), stands_for(softmax, node))
    return result
