"""A large angle keeps too few digits in 16 bits: at position 4000, fp16 is off by a radian."""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import downstream, is_plain, upstream
from ...graph.nodes import op, walk
from ...ops import HEAVY
from ...transforms.canonicalize.snake import is_snake

_PERIODIC = ("Sin", "Cos", "Tan", "Atan")


def angles(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    nodes = list(walk(model.graph))
    ends = [node.outputs[0] for node in nodes if op(node) in _PERIODIC and not is_snake(node)]
    if not ends:
        return
    learned = downstream((value for node in nodes if op(node) in HEAVY for value in node.outputs), lambda _: True)

    def makes_angles(node: ir.Node) -> bool:
        """A product counts if it takes raw positions, or is an outer product. A layer's features are no positions."""
        if op(node) not in ("MatMul", "Gemm", "Einsum"):
            return is_plain(node)
        left = node.inputs[0]
        return node not in learned or (left is not None and bool(left.shape) and list(left.shape or ())[-1] == 1)

    for node in upstream(ends, makes_angles):
        yield node, "computes an angle for Sin, Cos, Tan or Atan"
