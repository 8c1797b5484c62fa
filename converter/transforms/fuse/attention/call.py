"""What the attention ops have in common: a batch, heads, masks as a flag or a bias, and a scale."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import onnx_ir as ir

from ....analysis.attention import FLOOR
from ....analysis.shapes import Dim, divide
from ....analysis.shapes.grids import Grids
from ....graph.nodes import TYPE_NAMES, op, producer
from ....ops import RESHAPES
from ....ops.attention import PACKED_ATTENTION
from ....targets import AttentionForm
from ...driver import Rewrite
from ..base import FusionBuilder
from ..layout import Axis, View, arrange, cost, extent, leaves, trace_back, whole
from .alignment import FIRST_OPSET, MULTIPLE
from .bias import build_bias, mask_views, plain_masks, spread_bias
from .empty_rows import ADDED_KEY, EMPTY_ROWS, EmptyRows
from .match import Attention
from .projections import Projections


class Call:
    """One attention as one op, built in front of its last node. Only `write`, and what it calls, adds to the graph."""

    def __init__(
        self,
        attention: Attention,
        form: AttentionForm,
        grids: Grids,
        builder: FusionBuilder,
        empty_rows: EmptyRows | None = None,
    ) -> None:
        self.attention, self.form, self.empty_rows, self.builder = attention, form, empty_rows, builder
        takes_flag = form.takes_causal_flag(*map(extent, (attention.rows, attention.depth, attention.value_depth)))
        self.is_causal, self._masks = plain_masks(attention, grids, takes_flag=takes_flag)
        self.is_causal |= takes_flag and attention.core.is_causal
        # Following the masks back may split the factors that the heads are found among.
        self._spread = mask_views(self._masks, builder)
        self.batch, self.heads = _batch_and_heads(attention)
        # Grouped heads share their K and V.
        shared = {*whole(attention.k)[-1].factors, *whole(attention.v)[-1].factors}
        self.kv_heads = [factor for factor in self.heads if factor in shared]
        self._has_fast_heads = all(divide(extent(each), MULTIPLE) for each in (attention.depth, attention.value_depth))

    @property
    def has_bias(self) -> bool:
        return bool(self._masks)

    @property
    def _is_own_op(self) -> bool:
        return op(self.attention.last) == self.form.op

    @property
    def _zeroes_empty_rows(self) -> bool:
        """Whether the rows of -inf are left to the op."""
        rows = self.empty_rows
        return self._is_own_op or (self.form.zeroes_empty_rows and rows is not None and rows.are_only_zeroed)

    def fits(self) -> bool:
        """Whether the op can express this attention. If not, the target's next one is tried."""
        return True

    def write(self) -> Rewrite:
        raise NotImplementedError

    def bias(self, heads: Axis, rows: Axis) -> ir.Value | None:
        axes = [self.batch, heads, rows, self.attention.core.keys]
        keeps_levels = self.empty_rows is not None and self.empty_rows.have_levels
        attention, keeps_levels = self.attention, keeps_levels or self._zeroes_empty_rows
        floor = -math.inf if self._zeroes_empty_rows else max(attention.core.floor, FLOOR)
        bias = build_bias(attention, self._masks, self._spread, axes, self.builder, floor, keeps_levels=keeps_levels)
        return None if bias is None else spread_bias(bias, axes, self.form, self.builder)

    def scale(self, *views: View) -> float:
        """Its factors were rounded to the type. The op takes it in fp32, so it gets the usual one exactly."""
        scale = self.attention.core.scale * math.prod(view.scale for view in views)
        is_usual = abs(scale / self.usual_scale - 1) <= float(ml_dtypes.finfo(self.builder.dtype.numpy()).eps)
        return self.usual_scale if is_usual else scale

    @property
    def usual_scale(self) -> float:
        size = extent(self.attention.depth)
        assert isinstance(size, int)
        return size**-0.5

    def layout(self, heads: Axis, tokens: Axis, depth: Axis, head_major: bool = False) -> list[Axis]:
        return [self.batch, heads, tokens, depth] if head_major else [self.batch, tokens, [*heads, *depth]]

    def groups_as_rows(self) -> tuple[Axis, Axis]:
        """The heads and the rows. As more rows of one head, a group needs no copies of K and V."""
        return self.kv_heads, [*self.attention.rows, *(factor for factor in self.heads if factor not in self.kv_heads)]

    def projected_from(self, found: Projections) -> ir.Value:
        attention, axes = self.attention, [self.batch, self.attention.rows, found.source.axes[-1]]
        views = whole(trace_back(found.source, attention.last, self.builder.shapes))
        return arrange(self.cheapest(views, axes), axes, self.builder)

    def with_fast_heads(self, found: Projections) -> tuple[Projections, int]:
        """The projections with a head size that the fused kernels take, and that size."""
        depth = extent(self.attention.depth)
        assert isinstance(depth, int)
        extra, self._has_fast_heads = -depth % MULTIPLE if self.form.needs_alignment else 0, True
        return found.widened(depth, extra), depth + extra

    def made_from_projections(
        self, inputs: Sequence[ir.Value | None], found: Projections, depth: int, **attributes: Any
    ) -> Rewrite:
        attention, builder = self.attention, self.builder
        axes = self.layout(self.heads, attention.rows, attention.value_depth, head_major=False)
        if depth == extent(attention.depth):
            return self.made(inputs, axes, found.nodes, **attributes)
        covers, dims = [*found.nodes, *attention.core.nodes], (*map(extent, axes[:2]), extent(self.heads), depth)
        result = self._op(inputs, (*dims[:2], dims[2] * depth), covers, attributes)
        cut = builder.slice(builder.reshape(result, dims), {3: extent(attention.depth)})
        return self.placed(cut, [*axes[:2], self.heads, attention.value_depth], covers)

    def prefers_head_major(self, heads: Axis) -> bool:
        """Whether K and V already have their heads before their tokens, as a cache does."""
        attention = self.attention
        pairs = ((whole(attention.k)[-1], attention.depth), (whole(attention.v)[-1], attention.value_depth))

        def kernels(head_major: bool) -> int:
            return sum(cost(view, self.layout(heads, attention.core.keys, depth, head_major)) for view, depth in pairs)

        return extent(attention.depth) == extent(attention.value_depth) and kernels(True) < kernels(False)

    def cheapest(self, views: list[View], axes: Sequence[Axis]) -> View:
        """The tensor from which the data with these axes takes the fewest kernels in all."""
        wanted = set(leaves(*axes))

        def kernels(view: View) -> int:
            return cost(view, axes) - sum(op(node) not in RESHAPES for node in view.nodes)

        return min((view for view in views[::-1] if wanted.issuperset(view.factors)), key=kernels, default=views[-1])

    def sources(self, q_axes: list[Axis], kv_heads: Axis, head_major: bool) -> list[tuple[View, list[Axis]]]:
        """For Q, K and V: what to make it from, and its axes."""
        attention, keys = self.attention, self.attention.core.keys
        kv_axes = (self.layout(kv_heads, keys, depth, head_major) for depth in (attention.depth, attention.value_depth))
        wanted = zip((attention.q, attention.k, attention.v), (q_axes, *kv_axes), strict=True)
        return [(self.cheapest(whole(views), axes), axes) for views, axes in wanted]

    def operands(self, q_axes: list[Axis], kv_heads: Axis, head_major: bool) -> tuple[list[ir.Value], list[View]]:
        """Q, K and V as three tensors, and where each was made from."""
        chosen = self.sources(q_axes, kv_heads, head_major)
        return [arrange(*each, self.builder) for each in chosen], [view for view, _ in chosen]

    def made(
        self, inputs: Sequence[ir.Value | None], axes: list[Axis], covers: Sequence[ir.Node], **attributes: Any
    ) -> Rewrite:
        """The op, whose result has these axes, in the place of the attention and of `covers`."""
        covers, dims = [*covers, *self.attention.core.nodes], [extent(axis) for axis in axes]
        return self.placed(self._op(inputs, dims, covers, attributes), axes, covers)

    def _op(
        self,
        inputs: Sequence[ir.Value | None],
        dims: Sequence[Dim],
        covers: Sequence[ir.Node],
        attributes: dict[str, Any],
    ) -> ir.Value:
        result = self.builder.fused(self.form.op, inputs, dims, covers, **attributes)
        if self._zeroes_empty_rows:
            ADDED_KEY.set(producer(result), -math.inf)
        EMPTY_ROWS.set(producer(result), EMPTY_ROWS.of(self.attention.last) if self._is_own_op else self.empty_rows)
        return result

    def placed(self, result: ir.Value, axes: list[Axis], covers: Sequence[ir.Node]) -> Rewrite:
        attention = self.attention
        result = arrange(View(result, axes), attention.result.axes, self.builder)
        return Rewrite({attention.result.value: result}, self.form.op, covers, unfused=self._why_unfused())

    def _why_unfused(self) -> str:
        """Why the op will run its unfused kernel on some card, if it will."""
        dtype, form = TYPE_NAMES[self.builder.dtype], self.form
        if not form.needs_alignment:
            return ""
        if not self._has_fast_heads:
            return f"the head size is no multiple of {MULTIPLE}"
        if dtype in form.unfused_types and (self.has_bias or form.op == PACKED_ATTENTION):
            return f"in {dtype} only the standard Attention is always fused, and that needs opset 23"
        is_aligned = all(divide(extent(each), MULTIPLE) for each in (self.attention.rows, self.attention.core.keys))
        if self.has_bias and not is_aligned and self.builder.opset < FIRST_OPSET:
            return f"its tokens cannot be padded below --opset {FIRST_OPSET}"
        return ""


def _batch_and_heads(attention: Attention) -> tuple[Axis, Axis]:
    """Any split of the shared axes is right. The one that needs no Transpose has the heads after the rows."""
    outer, order = leaves(*attention.outer), whole(attention.q)[-1].factors
    last_row = max((order.index(factor) for factor in leaves(attention.rows) if factor in order), default=len(order))
    candidates = [factor for factor in order[last_row:] if factor in outer] or leaves(*attention.outer[1:])
    heads = [factor for factor in outer if factor in candidates and isinstance(factor.size, int)]
    return [factor for factor in outer if factor not in heads], heads
