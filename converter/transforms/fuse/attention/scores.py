"""The nodes around a Softmax that make it attention. This looks at the graph's structure alone, not at shapes."""

from collections.abc import Iterator

import onnx_ir as ir

from ....analysis.flow import Readers
from ....graph.nodes import op, operands, weight
from ....ops import RESHAPES
from ..base import number, uncast
from ..layout import scaling

PRODUCTS = ("Einsum", "MatMul")
LONGEST_PATH = 12

# A node between the product of Q and K and the Softmax, and its operand that carries the scores.
Link = tuple[ir.Node, ir.Value]


def _carriers(node: ir.Node) -> list[ir.Value]:
    if (scaled := scaling(node)) is not None:
        return [scaled[0]]
    if op(node) in (*RESHAPES, "Cast", "Clip", "Transpose"):
        return operands(node)[:1]
    return {"Add": operands(node), "Max": operands(node), "Where": operands(node)[1:]}.get(op(node), [])


def path_to_product(softmax: ir.Node) -> list[Link] | None:
    """The steps back from the Softmax to the nearest product of two activations."""
    paths: list[list[Link]] = [[(softmax, operands(softmax)[0])]]
    seen = set()
    for path in paths:
        node = path[-1][1].producer()
        if node is None or node.graph is not softmax.graph or node in seen or len(path) > LONGEST_PATH:
            continue
        seen.add(node)
        if op(node) in PRODUCTS and len(node.inputs) == 2 and weight(uncast(node.inputs[1])) is None:
            return path
        if len(paths) < 4 * LONGEST_PATH:
            paths += [[*path, (node, value)] for value in _carriers(node)[:2]]
    return None


def mask_steps(softmax: ir.Node) -> Iterator[Link]:
    return (step for step in path_to_product(softmax) or () if op(step[0]) in ("Add", "Where"))


def feeds_product(softmax: ir.Node) -> bool:
    """Whether the result soon weighs another activation. A Softmax that does not is no near miss of attention."""
    values = [softmax.outputs[0]]
    for value in values:
        for node in value.consumers() if len(values) < LONGEST_PATH else ():
            if op(node) in PRODUCTS and all(weight(uncast(each)) is None for each in node.inputs):
                return True
            if op(node) in (*RESHAPES, "Cast", "Dropout", "Mul", "Transpose", "Where"):
                values.append(node.outputs[0])
    return False


def nan_guard(value: ir.Value, readers: Readers) -> tuple[ir.Node, ir.Node] | None:
    """The two nodes of `Where(IsNaN(value), 0, value)`, if they alone read it."""
    nodes = sorted(readers.few(value) or [], key=op)
    if [op(node) for node in nodes] != ["IsNaN", "Where"]:
        return None
    test, choice = nodes
    is_guard = choice.inputs[0] is test.outputs[0] and number(choice.inputs[1]) == 0 and choice.graph is value.graph
    return (test, choice) if is_guard else None
