"""Attention on three tensors, as com.microsoft.MultiHeadAttention."""

import onnx_ir as ir

from ....graph.nodes import op, operands
from ...driver import NearMiss, Rewrite
from ..layout import Axis, extent
from .alignment import Padding, needs_padding
from .call import Call


class Separate(Call):
    op = "com.microsoft.MultiHeadAttention"

    def write(self) -> Rewrite:
        attention, heads, rows, keys = self.attention, self.heads, self.attention.rows, self.attention.core.keys
        if not self.is_causal and (not self.kv_heads or extent(rows) != extent(keys)):
            # As more rows of one head, a group needs no copies of K and V, which with a cache are the bulk.
            rows, heads = [*rows, *(factor for factor in heads if factor not in self.kv_heads)], self.kv_heads
        q_axes, bias = self.layout(heads, rows, attention.depth), self.bias(heads, rows)
        head_major = self._needs_head_major(q_axes, heads, bias is not None) or self.prefers_head_major(heads)
        (q, k, v), views = self.operands(q_axes, heads, head_major)
        row_padding = None
        if bias is not None and needs_padding(extent(rows), extent(keys), self.form.bias_alignment):
            padding = Padding(extent(rows), extent(keys), self.form.bias_alignment, self.builder, attention.last)
            if head_major and _is_cached(views[1].value):  # Padding the keys would copy the whole cache at every step.
                (q, bias), row_padding = padding.of_rows(q, bias), padding
            else:
                k, v, bias = padding.of_keys(k, v, bias, 2 if head_major else 1)
        axes = self.layout(heads, rows, attention.value_depth)
        covers = [*(node for view in views for node in view.nodes), *attention.core.nodes]
        dims = [extent(axis) for axis in axes]
        result = self.builder.fused(
            attention.last,
            self.op,
            [q, k, v, None, None, bias],
            (*self.builder.dims(q)[:2], dims[2]),
            covers,
            scale=self.scale(*views),
            num_heads=extent(heads),
            unidirectional=int(self.is_causal),
        )
        return self.placed(row_padding.without_rows(result, dims) if row_padding else result, axes, covers)

    def _needs_head_major(self, q_axes: list[Axis], heads: Axis, has_bias: bool) -> bool:
        """Whether some card's kernel would go wrong on K and V with their heads side by side."""
        count, depth, value_depth = map(extent, (heads, self.attention.depth, self.attention.value_depth))
        assert isinstance(count, int) and isinstance(depth, int) and isinstance(value_depth, int)
        is_too_wide = not (self.form.takes_flat(count, depth) and self.form.takes_flat(count, value_depth))
        if (
            depth != value_depth
        ):  # The op has no other layout for these, and the kernel that drops the scale is not used.
            if is_too_wide:
                raise NearMiss("it is too wide for the kernel that takes V with another head size")
            return False
        scale = self.scale(*(view for view, _ in self.sources(q_axes, heads, head_major=False)))
        return is_too_wide or not (
            self.form.flat_reads_scale or has_bias or self.is_causal or scale == self.usual_scale
        )


def _is_cached(keys: ir.Value) -> bool:
    while (node := keys.producer()) is not None and op(node) in ("Cast", "Concat"):
        keys = operands(node)[0]
    return keys.is_graph_input()
