"""An If that only picks a shape, by a rank or a size that is known. TorchScript writes one for `squeeze` and `tile`."""

import onnx_ir as ir

from ...graph.nodes import attribute, bodies, op, scalar, walk
from ...graph.notes import PINNED
from ...ops import MOVEMENT


def inline_known_branches(model: ir.Model) -> bool:
    """Returns whether it found one. It finds none if some If computes.

    That one must stay, since the check may enter its dead branch by force. And once a rank is known that another If
    hid, such a branch may no longer load.
    """
    choices = [node for node in walk(model.graph) if op(node) == "If"]
    found = list(filter(_is_decided, choices)) if all(map(_only_moves, choices)) else []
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


def _only_moves(choice: ir.Node) -> bool:
    return all(op(node) in MOVEMENT for body in bodies(choice) for node in body)


def _is_decided(choice: ir.Node) -> bool:
    is_returned = any(value.is_graph_output() for value in choice.outputs)
    return scalar(choice.inputs[0]) is not None and not PINNED.of(choice) and not is_returned
