"""Attention as the fastest op that the target has for it."""

from contextlib import suppress

import onnx_ir as ir

from ....analysis.shapes import Symbolic
from ....analysis.shapes.grids import Grids
from ....graph.nodes import TYPE_NAMES, label, op, operands
from ....graph.notes import PINNED
from ....ops import RESHAPES
from ....ops.attention import ATTENTION, MULTI_HEAD_ATTENTION, PACKED_ATTENTION
from ....targets import AttentionForm
from ...driver import Context, NearMiss, Rewrite
from ..base import Fusion, FusionBuilder, Phase, source
from ..layout import extent
from . import narrow_masks, sliding_window  # noqa: F401 (each registers its fusion)
from .alignment import is_dynamic
from .bias import has_window
from .call import Call
from .empty_rows import EmptyRowFinder, EmptyRows
from .kernels import ANY_SIZE, can_take_offsets
from .match import PRODUCTS, Attention, feeds_product, match_attention
from .ops import Packed, Separate, Standard
from .own_op import match_own_op

CALLS = {PACKED_ATTENTION: Packed, MULTI_HEAD_ATTENTION: Separate, ATTENTION: Standard}
_PROJECTION = (*PRODUCTS, *RESHAPES, "Add", "Cast", "Div", "Gather", "Gemm", "Mul", "Slice", "Split", "Transpose")
LARGEST = 1024  # The kernels give a thread to each head, or to each element of one.


class AttentionFusion(Fusion):
    kind, roots = "attention", ("Softmax", ATTENTION)
    phase = Phase.ATTENTION

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        builder = self.builder
        self._grids = Grids(builder.shapes)
        self._empty_rows = EmptyRowFinder(self._grids)
        self._forms = [form for form in builder.target.attention if builder.has(form.op, form.raises_opset_to)]

    def visit(self, node: ir.Node) -> None:
        self._grids.learn(node)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if op(node) == ATTENTION:
            return self._write_anew(node)
        if not feeds_product(node):
            return None
        builder = self.builder
        if not self._forms:
            dtype, opset = TYPE_NAMES[builder.dtype], builder.opset
            raise NearMiss(f"the target has no {dtype} attention op at opset {opset}")
        attention = match_attention(node, builder)
        return self._write(attention, self._forms, self._empty_rows.of(attention))

    def _write_anew(self, node: ir.Node) -> Rewrite | None:
        """It is one op already, so nothing is missed if it stays. A compiler sees to the layout by itself."""
        same = [form for form in self._forms if form.needs_alignment and form.op == ATTENTION]
        with suppress(NearMiss):
            if same and (attention := match_own_op(node, self.builder)) is not None:
                # A mask may leave a row with no key. Only the same op gives the same for that with no guard.
                return self._write(attention, same if attention.core.masks else self._forms, None)
        return None

    def _write(self, attention: Attention, forms: list[AttentionForm], rows: EmptyRows | None) -> Rewrite:
        builder, place = self.builder, self.builder.at(attention.last)
        for views in (attention.q, attention.k, attention.v):
            _require_low_source(views[-1].value, attention.last, builder)
        calls = [CALLS[form.op](attention, form, self._grids, place, rows) for form in forms]
        if not (calls := [call for call in calls if call.fits() and call.is_causal >= attention.core.is_causal]):
            if rows is not None and rows.fills.has_huge:
                raise NearMiss("a row may keep no key, and the target's op would not give the original's result for it")
            raise NearMiss("the target fuses only self-attention, with Q, K and V projected straight from one tensor")
        call = next((call for call in calls if self._is_always_fast(call)), calls[0])
        sizes = map(extent, (call.heads, attention.depth, attention.value_depth))
        if not all(isinstance(size, int) and size <= LARGEST for size in sizes):
            raise NearMiss(f"its head size is not a fixed number up to {LARGEST}")
        return call.write()

    def _is_always_fast(self, call: Call) -> bool:
        """Whether this op has a good kernel at each of the attention's sizes, and builds no plan for a new one."""
        builder, attention, rows = self.builder, call.attention, extent(call.attention.rows)
        if not call.form.builds_plans or ANY_SIZE not in builder.target.fusions:
            return True
        if not can_take_offsets(call.form, builder) or has_window(attention, self._grids):
            return False
        batch = extent(call.batch)
        if not is_dynamic(batch, rows, extent(attention.core.keys)):
            return True
        # One thread goes through the offsets in each layer, which takes too long for a batch of an image's windows.
        if isinstance(batch, Symbolic) and batch.unknown not in builder.shapes.input_axes:
            return False
        # The standard op takes the flash kernel where there is no bias, and needs no guard to zero a row.
        needs_zeros = call.empty_rows is not None and call.empty_rows.are_only_zeroed
        return isinstance(call, Packed) and call.has_bias and not needs_zeros


def _require_low_source(value: ir.Value, near: ir.Node, builder: FusionBuilder) -> None:
    """A projection that was kept in fp32, or a node that the user chose, keeps its attention as it is."""
    if (node := source(value, near, "Cast")) is None:
        return
    values = operands(node)
    for value in values:
        node = source(value, near, *_PROJECTION)
        if node is None or len(values) > 32:
            continue
        if value.dtype != builder.dtype and (op(node) in (*PRODUCTS, "Gemm") or PINNED.of(node)):
            raise NearMiss(f"{label(node)} is not {TYPE_NAMES[builder.dtype]}")
        if op(node) not in (*PRODUCTS, "Gemm"):
            values += operands(node) if op(node) in ("Add", "Mul") else operands(node)[:1]
