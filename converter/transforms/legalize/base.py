"""What all legalizations share: they leave the user's choices alone, and write only ops that the target has."""

from collections.abc import Sequence

import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, label, op
from ...graph.notes import EXCLUDED, PINNED
from ...ops.base import Decomposer
from ..driver import NearMiss, Pattern, Rewrite


class Legalization(Pattern):
    def applies(self, node: ir.Node) -> bool:
        raise NotImplementedError

    def write(self, g: Decomposer) -> Sequence[ir.Value | None]:
        """The results of `g.node`, in order. None is one that is not made."""
        raise NotImplementedError

    def check(self, node: ir.Node) -> None:
        if PINNED.of(node) and not EXCLUDED.of(node):
            raise NearMiss(f"you put {label(node)} in a list")

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if not self.applies(node):
            return None
        self.check(node)
        g, kernels = (
            Decomposer(self.editor, node, self.target.kernels, lambda each: self.shapes[each]),
            self.target.kernels,
        )
        # A result may be one of the node's inputs, and an output of the graph needs a node of its own.
        made = [g.add("Identity", each) if each and each in node.inputs else each for each in self.write(g)]
        for new in self.editor.drafted:
            if new.domain != COMPOSITE_DOMAIN and not kernels.has_kernel(op(new), g.opset, {}):
                raise NearMiss(f"the target has no {op(new)} at opset {g.opset}")
        results = {old: new for old, new in zip(node.outputs, made, strict=False) if new is not None and old.name}
        for value in node.outputs:
            if value not in results and (value.uses() or value.is_graph_output()):
                raise NearMiss(f"its output {value.name!r} is read")
        return Rewrite(results, op(node), [node])
