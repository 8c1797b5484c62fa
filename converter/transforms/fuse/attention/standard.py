"""Attention as the standard op, which takes grouped heads as they are."""

import onnx_ir as ir

from ....analysis.attention import STANDARD
from ....analysis.shapes import Dim
from ....graph.nodes import producer
from ...driver import Rewrite
from ..layout import Axis, extent
from .call import Call
from .projections import Packing, own_projections


class Standard(Call):
    op = STANDARD

    def write(self) -> Rewrite:
        # A runtime's kernel may copy K and V for each head of a group, and gains from one product. A compiler does not.
        for_kernels = self.form.needs_alignment
        if for_kernels and (found := own_projections(self.attention, self.batch, self.heads, self.builder)):
            return self._from_one_product(found)
        attention, heads, rows = self.attention, self.heads, self.attention.rows
        kv_heads = self.kv_heads if self.kv_heads == heads[: len(self.kv_heads)] else heads
        if for_kernels and not self.is_causal and extent(rows) != extent(attention.core.keys):
            (heads, rows), kv_heads = self.groups_as_rows(), self.kv_heads
        elif for_kernels and extent(attention.depth) != extent(attention.value_depth):
            kv_heads = heads  # No fused kernel takes grouped heads with another head size for V.
        head_major = self.prefers_head_major(kv_heads)
        inputs, views = self.operands(self.layout(heads, rows, attention.depth, head_major), kv_heads, head_major)
        return self.made(
            [*inputs, self.bias(heads, rows)],
            self.layout(heads, rows, attention.value_depth, head_major),
            [node for view in views for node in view.nodes],
            scale=self.scale(*views),
            is_causal=int(self.is_causal),
            **({} if head_major else _counts(heads, kv_heads)),
        )

    def _from_one_product(self, found: Packing) -> Rewrite:
        builder, attention, before = self.builder, self.attention, self.attention.last
        found, depth = self.with_fast_heads(found)
        dims = (extent(self.batch), extent(attention.rows), extent(self.heads) * depth)
        product = found.product(self.projected_from(found), builder, before)
        sizes = builder.constant([dims[2]] * 3)
        if builder.editor.opset < 13:
            first = builder.fused(before, "Split", [product], dims, found.nodes, axis=2, split=[dims[2]] * 3, outputs=3)
        else:
            first = builder.fused(before, "Split", [product, sizes], dims, found.nodes, axis=2, outputs=3)
        parts: list[ir.Value | None] = [*producer(first).outputs]
        for each in producer(first).outputs:
            each.dtype = builder.dtype
            builder.declare(each, dims)
        return self.made_from_projections(
            [*parts, self.bias(self.heads, attention.rows)],
            found,
            depth,
            scale=self.scale(attention.q[-1], attention.k[-1]),
            is_causal=int(self.is_causal),
            **_counts(self.heads, self.heads),
        )


def _counts(heads: Axis, kv_heads: Axis) -> dict[str, Dim]:
    return {"q_num_heads": extent(heads), "kv_num_heads": extent(kv_heads)}
