"""An If that only picks a shape, by a rank or a size that is known. TorchScript writes one for `squeeze` and `tile`."""

import onnx_ir as ir

from ...graph.nodes import attribute, bodies, op, scalar, walk
from ...graph.notes import PINNED
from ...ops import MOVEMENT


def inline_known_branches(model: ir.Model) -> bool:
    """Returns whether it found one. A branch that computes stays, since the check may enter it by force."""
    found = [node for node in walk(model.graph) if _is_decided(node)]
    for node in found:
        assert node.graph is not None
        branch = attribute(node, "then_branch" if scalar(node.inputs[0]) else "else_branch")
        steps, results = list(branch), list(branch.outputs)
        branch.outputs.clear()
        branch.remove(steps)
        node.graph.insert_before(node, steps)
        for old, new in zip(node.outputs, results, strict=True):
            old.replace_all_uses_with(new)
    return bool(found)


def _is_decided(node: ir.Node) -> bool:
    if op(node) != "If" or scalar(node.inputs[0]) is None or PINNED.of(node):
        return False
    only_moves = all(op(each) in MOVEMENT and not body.initializers for body in bodies(node) for each in body)
    return only_moves and not any(value.is_graph_output() for value in node.outputs)
