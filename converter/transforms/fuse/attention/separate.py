"""Attention on three tensors, as com.microsoft.MultiHeadAttention."""

from ....analysis.attention import SEPARATE
from ....analysis.shapes import divide
from ...driver import NearMiss, Rewrite
from ..layout import Axis, extent
from .alignment import FIRST_OPSET, MULTIPLE
from .call import Call


class Separate(Call):
    op = SEPARATE

    def check(self) -> None:
        """Below sm90 the runtime picks its kernel by the rows, and that kernel then refuses unaligned keys."""
        rows, keys = extent(self._heads_and_rows()[1]), extent(self.attention.core.keys)
        is_safe = rows == keys or divide(keys, MULTIPLE) or (isinstance(rows, int) and rows % MULTIPLE)
        if self.has_bias and not is_safe and self.builder.editor.opset < FIRST_OPSET:
            raise NearMiss(f"on some cards its keys must be padded, which needs --opset {FIRST_OPSET}")

    def write(self) -> Rewrite:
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
