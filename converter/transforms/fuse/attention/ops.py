"""How an attention is written as each of the three ops that a target may have for it."""

import ml_dtypes
import numpy as np

from ....analysis.shapes import Dim
from ....graph.nodes import producer, weight
from ...driver import NearMiss, Rewrite
from ..layout import Axis, extent
from .alignment import FIRST_OPSET
from .call import Call
from .faults import suits_bias
from .projections import Projections, own_projections


class Packed(Call):
    """Self-attention whose three projections become one product, inside ONNX Runtime's own Attention."""

    _found: Projections

    def fits(self) -> bool:
        if self.empty_rows is not None and self.empty_rows.fills.has_huge:  # The guard cannot reach its Q.
            return False
        if (found := own_projections(self.attention, self.batch, self.heads, self.builder)) is not None:
            self._found = found
        return found is not None

    @property
    def _scale(self) -> float:
        return self.scale(self.attention.q[-1], self.attention.k[-1])

    @property
    def _gain(self) -> float:
        """Where the kernel has one scale of its own, Q's weights make up the difference."""
        return 1.0 if self.form.reads_scale else self._scale / self.usual_scale

    def _require_room_for_gain(self) -> None:
        if self._gain == 1:
            return
        layer, limits = self._found.layers[0], ml_dtypes.finfo(self.builder.dtype.numpy())
        tensors = filter(None, map(weight, (layer.matrix, layer.bias)))
        peak = self._gain * max(float(np.abs(each.numpy()[..., self._found.columns[0]]).max()) for each in tensors)
        if not float(limits.smallest_normal) * 64 < peak < float(limits.max):
            raise NearMiss("the kernel ignores its scale, and Q's weights have no room to take it in")

    def write(self) -> Rewrite:
        self._require_room_for_gain()
        found, depth = self.with_fast_heads(self._found)
        data, bias = self.projected_from(found), self.bias(self.heads, self.attention.rows)
        return self.made_from_projections(
            [data, *found.weights(self.builder, self._gain), None, None, bias],
            found,
            depth,
            **({"scale": self._scale} if self.form.reads_scale else {}),
            num_heads=extent(self.heads),
            unidirectional=int(self.is_causal),
        )


class Separate(Call):
    """On three tensors, as MultiHeadAttention."""

    def _require_aligned_keys(self) -> None:
        is_safe = suits_bias(extent(self._heads_and_rows()[1]), extent(self.attention.core.keys))
        if self.has_bias and not is_safe and self.builder.opset < FIRST_OPSET:
            raise NearMiss(f"on some cards its keys must be padded, which needs --opset {FIRST_OPSET}")

    def write(self) -> Rewrite:
        self._require_aligned_keys()
        attention, (heads, rows) = self.attention, self._heads_and_rows()
        q_axes, bias = self.layout(heads, rows, attention.depth), self.bias(heads, rows)
        head_major = self._needs_head_major(q_axes, heads, bias is not None) or self.prefers_head_major(heads)
        inputs, views = self.operands(q_axes, heads, head_major)
        return self.made(
            [*inputs, None, None, bias],
            self.layout(heads, rows, attention.value_depth),
            [node for view in views for node in view.nodes],
            scale=self.scale(*views),
            num_heads=extent(heads),
            unidirectional=int(self.is_causal),
        )

    def _heads_and_rows(self) -> tuple[Axis, Axis]:
        """With a cache, copies of K and V would be the bulk of the work."""
        is_square = extent(self.attention.rows) == extent(self.attention.core.keys)
        return (self.heads, self.attention.rows) if self.is_causal or is_square else self.groups_as_rows()

    def _needs_head_major(self, q_axes: list[Axis], heads: Axis, has_bias: bool) -> bool:
        """Whether some card's kernel would go wrong on K and V with their heads side by side."""
        count, depth, value_depth = map(extent, (heads, self.attention.depth, self.attention.value_depth))
        assert isinstance(count, int) and isinstance(depth, int) and isinstance(value_depth, int)
        is_too_wide = not (self.form.takes_flat(count, depth) and self.form.takes_flat(count, value_depth))
        # The op has no other layout for these, and the kernel that drops the scale is not used.
        if depth != value_depth:
            if is_too_wide:
                raise NearMiss("it is too wide for the kernel that takes V with another head size")
            return False
        scale = self.scale(*(view for view, _ in self.sources(q_axes, heads, head_major=False)))
        takes_it = self.form.takes_flat_unmasked(depth, has_usual_scale=scale == self.usual_scale)
        return is_too_wide or not (has_bias or self.is_causal or takes_it)


class Standard(Call):
    """As the standard op, which takes grouped heads as they are."""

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
        head_major, bias = self.prefers_head_major(kv_heads), self.bias(heads, rows)
        inputs, views = self.operands(self.layout(heads, rows, attention.depth, head_major), kv_heads, head_major)
        return self.made(
            [*inputs, bias],
            self.layout(heads, rows, attention.value_depth, head_major),
            [node for view in views for node in view.nodes],
            scale=self.scale(*views),
            is_causal=int(self.is_causal),
            **({} if head_major else _counts(heads, kv_heads)),
        )

    def _from_one_product(self, found: Projections) -> Rewrite:
        builder, attention = self.builder, self.attention
        found, depth = self.with_fast_heads(found)
        dims = (extent(self.batch), extent(attention.rows), extent(self.heads) * depth)
        product = found.product(self.projected_from(found), builder)
        first = builder.fused("Split", [product], dims, found.nodes, axis=2, split=[dims[2]] * 3, outputs=3)
        q, k, v = (builder.declare(each, dims) for each in producer(first).outputs)
        bias = self.bias(self.heads, attention.rows)
        return self.made_from_projections(
            [q, k, v, bias],
            found,
            depth,
            scale=self.scale(attention.q[-1], attention.k[-1]),
            is_causal=int(self.is_causal),
            **_counts(self.heads, self.heads),
        )


def _counts(heads: Axis, kv_heads: Axis) -> dict[str, Dim]:
    return {"q_num_heads": extent(heads), "kv_num_heads": extent(kv_heads)}
