"""An attention's masks as one bias of [batch or 1, heads or 1, queries, keys]. Layers with equal masks share it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ....analysis.attention import FLOOR
from ....analysis.mask_bounds import KEY, QUERY, window
from ....analysis.shapes import Dim
from ....analysis.shapes.grids import Grids
from ....graph.nodes import MASKING, operands
from ....targets import AttentionForm
from ..base import FusionBuilder, number, source
from ..layout import Axis, View, arrange, broadcast_axes, extent, leaves, operand_view, trace_back, whole
from .match import Attention, Mask


def plain_masks(attention: Attention, grids: Grids, *, takes_flag: bool) -> tuple[bool, list[Mask]]:
    """Whether the attention is causal, and the masks that are left if the op sees to that."""
    kinds = [(_kind(mask, attention, grids), mask) for mask in attention.core.masks]
    masks = [mask for kind, mask in kinds if kind != "none"]
    # Together with a bias, the causal flag would rule out the fast kernels.
    is_causal = takes_flag and bool(masks) and all(kind != "other" for kind, _ in kinds)
    return is_causal, [] if is_causal else masks


def _kind(mask: Mask, attention: Attention, grids: Grids) -> str:
    grid, dims = grids.stored(mask.value), grids.shapes[mask.value]
    axes = None if dims is None else broadcast_axes(mask.axes, dims, grids.shapes)
    if grid is None or grid.levels is None or axes is None:
        return "other"
    if mask.keeps is None:
        added = [level * mask.scale for level in grid.levels]
    else:
        added = [0 if bool(level) == mask.keeps else FLOOR for level in grid.levels]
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


def has_window(attention: Attention, grids: Grids) -> bool:
    """Whether a mask bounds how far a query sees, both back and ahead."""
    names = {tuple(leaves(attention.rows)): QUERY, tuple(leaves(attention.core.keys)): KEY}
    for mask in attention.core.masks:
        labels = tuple(names.get(tuple(leaves(axis))) for axis in mask.axes)
        if window(grids, mask.value, labels, None if mask.keeps is None else not mask.keeps) is not None:
            return True
    return False


def mask_views(masks: list[Mask], builder: FusionBuilder) -> list[View | None]:
    """Each mask before it was spread over axes that it does not depend on. None if it may or may not be broadcast."""
    axes = (broadcast_axes(mask.axes, builder.dims(mask.value), builder.shapes) for mask in masks)
    return [
        None if own is None else whole(trace_back(View(mask.value, own), builder.node, builder.shapes))[-1]
        for mask, own in zip(masks, axes, strict=True)
    ]


def build_bias(
    attention: Attention,
    masks: list[Mask],
    views: list[View | None],
    axes: Sequence[Axis],
    builder: FusionBuilder,
    floor: float,
    *,
    keeps_levels: bool,
) -> ir.Value | None:
    """`axes` are the batch, the heads, the rows and the keys. It has just those that it depends on.

    With `keeps_levels`, the fills are summed as the model sums them, and only then raised to the floor.
    """
    # In fp16, one finite mask is as safe in the op as it was in the model.
    may_sink = attention.core.guarded or builder.dtype != ir.DataType.FLOAT16 or len(masks) > 1
    bias, bounded = None, False
    for mask, spread in zip(masks, views, strict=True):
        view = spread or operand_view(mask.value, mask.axes, builder)
        may_floor = may_sink and mask.scale == 1 and mask.keeps is None and not keeps_levels
        floored = _floored(view.value, builder) if may_floor else None
        own = [axis if any(factor in view.factors for factor in leaves(axis)) else [] for axis in axes]
        term = arrange(replace(view, value=floored or view.value), own, builder)
        if mask.keeps is not None:
            bounded, kept = not keeps_levels and (bounded or bias is None), bias or 0
            fill = mask.fill if keeps_levels else floor
            bias = builder.add("Where", term, kept, fill) if mask.keeps else builder.add("Where", term, fill, kept)
            continue
        if mask.scale != 1:
            term = builder.add("Mul", term, mask.scale)
        bounded = bias is None and floored is not None
        bias = term if bias is None else builder.add("Add", bias, term)
    if bias is not None and may_sink and not bounded and floor > -math.inf:
        return builder.add("Max", bias, floor)
    return bias


def spread_bias(bias: ir.Value, axes: Sequence[Axis], form: AttentionForm, builder: FusionBuilder) -> ir.Value:
    """No kernel broadcasts the rows or the keys."""
    first = 2 if form.broadcasts_bias else 0
    full = tuple(extent(axis) if place >= first else 1 for place, axis in enumerate(axes))
    if builder.dims(bias)[first:] != full[first:]:
        bias = builder.add("Expand", bias, builder.vector(full))
    return bias


def _floored(value: ir.Value, builder: FusionBuilder) -> ir.Value | None:
    """A choice between two constants, with neither below the floor. That saves a pass over the result."""
    node = source(value, builder.node, "Where")
    numbers = [] if node is None else [fill for fill in map(number, node.inputs[1:]) if fill is not None]
    if node is None or len(numbers) != 2 or builder.shapes[node.inputs[0]] != builder.shapes[value]:
        return None
    if min(numbers) >= FLOOR:
        return value
    return builder.add("Where", operands(node)[0], *(max(fill, FLOOR) for fill in numbers))
