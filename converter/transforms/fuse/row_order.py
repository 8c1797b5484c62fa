"""A layer between two Transposes of its rows, computed in the order that it is read in, so that both go.

`nn.MultiheadAttention` has the tokens before the batch, and both its callers and the fused attention have them behind.
"""

import onnx_ir as ir

from ...graph.nodes import op
from ...ops import BIAS_INPUT
from ..driver import Rewrite
from .attention.projections import packing
from .base import Fusion, Phase
from .layout import View, arrange, extent, follow, fresh_axes, in_order, leaves, trace_back, whole


class RowOrder(Fusion):
    kind, roots, is_reported = "row order", ("Transpose",), False
    phase = Phase.AFTER_ATTENTION

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        builder, result = self.builder, node.outputs[0]
        if (dims := self.shapes[result]) is None or result.dtype != builder.dtype:
            return None
        views = trace_back(View(result, axes := fresh_axes(dims)), node, self.shapes)
        end, rows = views[-1], leaves(*views[-1].axes[:-1])
        count = sum(not set(leaves(axis)).isdisjoint(rows) for axis in axes)  # The axes of rows come first.
        wanted = axes[:count]
        if leaves(*wanted) == rows or set(leaves(*wanted)) != set(rows):
            return None
        found = packing([end], [leaves(*axes[count:])], node, builder)
        if found is None or not builder.readers.is_private(found.layers[0].matrix):
            return None
        is_part = len(whole(views)) < len(views)
        if not (self._is_key_or_value(views) if is_part else self._is_private(views, found.nodes)):
            return None
        layout, sources = [*wanted, found.source.axes[-1]], whole(trace_back(found.source, node, self.shapes))
        if (data := in_order(sources, layout)) is None and not is_part:
            return None
        product = found.product(arrange(data or found.source, layout, builder), builder)
        builder.declare(product, (*map(extent, wanted), len(found.columns[0])))
        return Rewrite({result: builder.reshape(product, dims)})

    def _is_private(self, views: list[View], layer: list[ir.Node]) -> bool:
        """Whether the old layer will go."""
        values = [*(each.value for each in views[1:]), *(node.outputs[0] for node in layer)]
        return all(map(self.builder.readers.only, values))

    def _is_key_or_value(self, views: list[View]) -> bool:
        """Whether it is half of a product whose other half will be rewritten too."""
        reader = self.builder.readers.only(follow(views[0], self.builder).value)
        halves = [each.size for each in views[-1].factors if each.pick is not None]
        is_whole_read = any(each.value.is_graph_output() for each in views)
        return op(reader) in BIAS_INPUT and halves == [2] and not is_whole_read
