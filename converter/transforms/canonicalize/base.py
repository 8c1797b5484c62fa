"""What all canonicalizations share: they take in no node that the user chose, and no tensor that a plan has scaled."""

from collections.abc import Callable, Container, Sequence
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from ...graph.nodes import label, op, operands, producer, readers, stands_for
from ...graph.notes import EXCLUDED, ORIGINS, PINNED
from ...ops import LAYERS
from ..driver import Context, NearMiss, Pattern, Rewrite
from .layer import Layer

Guarded = Callable[[], Container[ir.Node]]  # Gives the nodes that a safety rule keeps in fp32.


class Canonicalization(Pattern):
    phase: ClassVar[int] = 0
    """Its pass. A layer takes in only the arithmetic that is no part of a norm or an activation."""
    is_optional: ClassVar[bool] = False
    """Whether it is made only for a target that asks for its kind."""

    def __init__(self, context: Context, scaled: Container[str], held: Container[str], guarded: Guarded) -> None:
        super().__init__(context)
        self.scaled, self.held, self.guarded = scaled, held, guarded

    def folded(
        self, nodes: Sequence[ir.Node], last: ir.Node, result: ir.Value, alike: Sequence[ir.Node] = ()
    ) -> Rewrite:
        """`result` in the place of that of `last`, one of `nodes`. The results of `alike` have its shape."""
        for node in nodes:
            # A layer stays the op that it was, so a choice about that op still holds.
            if EXCLUDED.of(node) if op(node) in LAYERS else PINNED.of(node):
                raise NearMiss(f"you made a choice about {label(node)}")
            inner = node.outputs[0]
            if node is not last and inner.name in self.scaled and {*inner.consumers()} <= {*nodes}:
                raise NearMiss(f"the plan scales {inner.name}")
        shapes = [(node.outputs[0], result) for node in alike]
        return Rewrite({last.outputs[0]: made_from(nodes, result)}, producer(result).op_type, nodes, shapes)

    def folded_into(self, layer: Layer, last: ir.Node, scale: np.ndarray, shift: np.ndarray) -> Rewrite:
        """The layer with the scale and the shift that `last` gives each channel of its result."""
        bias = layer.offsets() * scale + shift
        result = layer.rebuilt(self.builder, operands(layer.node)[0], scale, bias, of_result=True)
        if op(producer(result)) == "Add":  # The product holds the scale, so what holds for the scale holds for it.
            made_from([layer.node, last], operands(producer(result))[0])
        return self.folded([*layer.nodes, last], last, result, layer.nodes)


def made_from(nodes: Sequence[ir.Node], value: ir.Value) -> ir.Value:
    """Note that a new value's node stands for these, and return the value."""
    ORIGINS.set(producer(value), stands_for(*nodes))
    return value


def require_private(nodes: Sequence[ir.Node], last: ir.Node) -> None:
    """For a rewrite that takes several kernels, and so gains nothing unless the old ones go."""
    inside = set(nodes)
    for node in inside - {last}:
        if node.outputs[0].is_graph_output() or not inside.issuperset(readers(node.outputs[0])):
            raise NearMiss(f"the result of {label(node)} is read elsewhere")
