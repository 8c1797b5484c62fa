"""An attention's masks as one bias of [batch or 1, heads or 1, queries, keys]. Layers with equal masks share it."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ...graph.nodes import MASKING, operands
from ...graph.shapes import Dim
from ...graph.shapes.grids import Grids
from .attention_match import Attention, Mask
from .layout import Axis, View, arrange, broadcast_axes, extent, leaves, operand_view, trace, whole
from .rewriter import Rewriter, number, source

# Low enough to mask, and far enough from the largest fp16 for a score to be added. In bf16 too, since the fast
# kernels multiply it by log2(e), and take the row's maximum from it in a way that is not exact for huge numbers.
FLOOR = -32768.0


def plain_masks(attention: Attention, grids: Grids) -> tuple[bool, list[Mask]]:
    """Whether the attention is causal, and the masks that are left if the op sees to that."""
    kinds = [(_kind(mask, attention, grids), mask) for mask in attention.core.masks]
    masks = [mask for kind, mask in kinds if kind != "none"]
    # Together with a bias, the causal flag would rule out the fast kernels.
    is_causal = bool(masks) and all(kind != "other" for kind, _ in kinds)
    return is_causal, [] if is_causal else masks


def _kind(mask: Mask, attention: Attention, grids: Grids) -> str:
    grid, dims = grids.stored(mask.value), grids.shapes[mask.value]
    axes = None if dims is None else broadcast_axes(mask.axes, dims, grids.shapes)
    if grid is None or grid.levels is None or axes is None:
        return "other"
    added = [
        level * mask.scale if mask.keeps is None else 0 if bool(level) == mask.keeps else FLOOR for level in grid.levels
    ]
    if grid.fill is not None:
        return "none" if added[grid.levels.index(grid.fill)] == 0 else "other"
    rows, keys = leaves(attention.rows), leaves(attention.core.keys)
    steps: dict[tuple[object, ...], Dim] = {
        tuple(leaves(axis)): step for axis, step in zip(axes, grid.steps, strict=True) if step
    }
    # The scores are kept where row - key >= 0, or masked where key - row - 1 >= 0.
    for sign, offset, (kept, masked) in ((1, 0, added), (-1, -1, added[::-1])):
        if steps == {tuple(rows): sign, tuple(keys): -sign} and grid.offset == offset and kept == 0:
            return "causal" if masked <= MASKING and extent(rows) == extent(keys) else "other"
    return "other"


def mask_views(masks: list[Mask], rewriter: Rewriter, before: ir.Node) -> list[View]:
    """Each mask before it was spread over axes that it does not depend on."""
    views = (operand_view(mask.value, mask.axes, rewriter, before) for mask in masks)
    return [whole(trace(view, before, rewriter.shapes))[-1] for view in views]


def build_bias(
    attention: Attention, masks: list[Mask], views: list[View], axes: Sequence[Axis], rewriter: Rewriter
) -> ir.Value | None:
    """`axes` are the batch, the heads, the rows and the keys."""
    before, floor = attention.last, rewriter.constant(FLOOR, rewriter.dtype)
    # In fp16, one finite mask is as safe in the op as it was in the model.
    may_sink = attention.core.guarded or rewriter.dtype != ir.DataType.FLOAT16 or len(masks) > 1
    bias, bounded = None, False
    for mask, view in zip(masks, views, strict=True):
        floored = (
            _floored(view.value, rewriter, before) if may_sink and mask.scale == 1 and mask.keeps is None else None
        )
        own = [axis if any(factor in view.factors for factor in leaves(axis)) else [] for axis in axes]
        term = arrange(replace(view, value=floored or view.value), own, rewriter, before)
        if mask.keeps is not None:
            kept = bias or rewriter.constant(0.0, rewriter.dtype)
            bounded = bounded or bias is None
            bias = rewriter.add(before, "Where", term, *(kept, floor)[:: 1 if mask.keeps else -1], dtype=rewriter.dtype)
            continue
        if mask.scale != 1:
            term = rewriter.add(before, "Mul", term, rewriter.constant(mask.scale, rewriter.dtype))
        bounded = bias is None and floored is not None
        bias = term if bias is None else rewriter.add(before, "Add", bias, term)
    if bias is None:
        return None
    if may_sink and not bounded:
        bias = rewriter.add(before, "Max", bias, floor)
    # CUDA's kernels broadcast the batch and the heads, but not the rows or the keys. ROCm's get the whole of it.
    first = 0 if rewriter.target.name == "rocm" else 2
    full = tuple(extent(axis) if place >= first else 1 for place, axis in enumerate(axes))
    if rewriter.dims(bias)[first:] != full[first:]:
        bias = rewriter.add(before, "Expand", bias, rewriter.vector(full, before))
    return bias


def _floored(value: ir.Value, rewriter: Rewriter, before: ir.Node) -> ir.Value | None:
    """A choice between two constants, with neither below the floor. That saves a pass over the result."""
    node = source(value, before, "Where")
    numbers = [] if node is None else [fill for fill in map(number, node.inputs[1:]) if fill is not None]
    if node is None or len(numbers) != 2 or rewriter.shapes[node.inputs[0]] != rewriter.shapes[value]:
        return None
    if min(numbers) >= FLOOR:
        return value
    choices = (rewriter.constant(max(fill, FLOOR), rewriter.dtype) for fill in numbers)
    return rewriter.add(before, "Where", operands(node)[0], *choices, dtype=rewriter.dtype)
