"""A Shape that reads its sizes from where they first appear, so that it keeps no tensor alive that a fusion removes."""

import onnx_ir as ir

from ...analysis.flow import sources, upstream
from ...analysis.shapes import Dims
from ...graph.nodes import operands
from ..driver import Rewrite
from ..simplify.shape_arithmetic import earlier_sizes
from .base import Fusion, FusionBuilder


class EarlyShape(Fusion[tuple[ir.Node, Dims]]):
    kind, roots, is_reported = "early shape", ("Shape",), False

    def match(self, node: ir.Node) -> tuple[ir.Node, Dims] | None:
        dims = None if node.outputs[0].is_graph_output() else earlier_sizes(node, self.builder)
        return None if dims is None else (node, dims)

    def rewrite(self, match: tuple[ir.Node, Dims]) -> Rewrite:
        node, dims = match
        return Rewrite({node.outputs[0]: self.builder.vector(dims, node)})


class LastShape(EarlyShape):
    """The same again, for each tensor that the fusions have left with nothing but its shape to give."""

    def __init__(self, builder: FusionBuilder) -> None:
        super().__init__(builder)
        self._live = upstream(builder.editor.model.graph.outputs, lambda _: True, sources)

    def match(self, node: ir.Node) -> tuple[ir.Node, Dims] | None:
        maker = operands(node)[0].producer()
        return None if maker is None or maker in self._live else super().match(node)
