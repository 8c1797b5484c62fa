"""Rules for the ops that move or pick entries, and for those that make tensors from sizes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from ...graph.nodes import is_integer, op, operand, operands, scalar
from .bound import ANY, ZERO, Ball, Bound, between, in_blocks, of_contents, union, with_filled_rows, with_head_lengths
from .site import NotKnownError, Rule, Site, entries, known, register, rule

_MOST_LAID_OUT = 1 << 17


def _anywhere(at: Site) -> Bound:
    """Any entry of the first input may end up in any place."""
    return at[0].plain.trailing(0)


def _transpose(at: Site) -> Bound:
    rank = len(at.dims())
    order = list(at.setting("perm", range(rank)[::-1]))
    x = at[0] if order[-1:] == [rank - 1] else at[0].across_rows
    return x.with_rank(rank).moved(lambda each: each.transpose(order))


def _reshape(at: Site) -> Bound:
    """The intervals are laid out anew if the axes that they vary along have fixed sizes, before and after."""
    x = at.broadcast(operands(at.node)[0])
    before, after = at.shapes[at.node.inputs[0]], at.shapes[at.node.outputs[0]]
    span = next((x.low.ndim - axis for axis, size in enumerate(x.low.shape) if size > 1), 0)
    if span and before and after:
        old, new = [dim for dim in before if dim != 1], [dim for dim in after if dim != 1]
        if old == new and None not in old:  # Only axes of 1 come or go.
            sizes = (size for size, dim in zip(x.with_rank(len(before)).low.shape, before, strict=True) if dim != 1)
            shape = [1 if dim == 1 else next(sizes) for dim in after]
            return x.moved(lambda each: each.reshape(shape))
        for old_sizes in _fixed_tails(before)[span - 1 :]:
            for new_sizes in (each for each in _fixed_tails(after) if math.prod(each) == math.prod(old_sizes)):
                return _laid_out(x.trailing(span), old_sizes, new_sizes)
    return x.trailing(1 if at.keeps_rows(at.node.inputs[0]) else 0)


def _fixed_tails(dims: Sequence[Any]) -> list[Sequence[int]]:
    """The last size, the last two and so on, while they are fixed and small."""
    tails = (dims[-count:] for count in range(1, len(dims) + 1))
    return list(takewhile(lambda each: 0 < entries(each) <= _MOST_LAID_OUT, tails))


def _laid_out(x: Bound, before: Sequence[int], after: Sequence[int]) -> Bound:
    return x.moved(lambda each: np.broadcast_to(each, before).reshape(after))


def _part(x: Bound, axis: int, picked: slice | None) -> Bound:
    """Of a slice along one axis. None is one that is not known."""
    x = x.across_rows if axis == -1 else x
    if -axis > x.low.ndim or picked is None or not range(x.low.shape[axis])[picked] or x.low.shape[axis] == 1:
        return x.merged([axis])
    return x.moved(lambda each: each.take(range(each.shape[axis])[picked], axis))


def _slice(at: Site) -> Bound:
    starts, ends, axes, steps = (
        at.shapes.integers(at.node, index, name) for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if axes is None and (at.has(3) or starts is None):
        return _anywhere(at)
    x = at[0]
    for place, axis in enumerate(axes or range(len(starts or ()))):
        step = steps[place] if steps else int(not at.has(4))
        x = _part(x, at.axis(axis), slice(starts[place], ends[place], step) if starts and ends and step > 0 else None)
    return x


def _split(at: Site) -> list[Bound]:
    axis = at.axis(at.setting("axis", 0))
    sizes = [known(at.shapes[value])[axis] for value in at.node.outputs]
    if entries(sizes) == math.inf:
        return [_part(at[0], axis, None)] * len(sizes)
    return [_part(at[0], axis, slice(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _concat(at: Site) -> Bound:
    axis, values = at.axis(at.setting("axis")), operands(at.node)
    parts, sizes = list(map(at.of, values)), [known(at.shapes[value])[axis] for value in values]
    whole = union(*(each.merged([axis]) for each in parts)).with_rank(-axis)
    if not 0 < entries(sizes) < math.inf or whole.low.size * sum(sizes) > _MOST_LAID_OUT:
        return whole
    if any(each.merged([axis]).low.ndim > whole.low.ndim for each in parts):  # The union has been made coarser.
        return whole

    def joined(ends: list[np.ndarray]) -> np.ndarray:
        shapes = ([*whole.low.shape[:axis], size, *whole.low.shape[axis:][1:]] for size in sizes)
        return np.concatenate(list(map(np.broadcast_to, ends, shapes)), axis)

    whole = replace(whole, low=joined([each.low for each in parts]), high=joined([each.high for each in parts]))
    if axis == -1 and at.head_size and all(each.image for each in parts):
        lengths = [each.lengths(size).max() for each, size in zip(parts, sizes, strict=True)]
        return with_head_lengths(whole, np.array([math.hypot(*lengths)]), at.head_size)
    return whole


def _gather(at: Site) -> Bound:
    axis = at.axis(at.setting("axis", 0))
    if (table := at.constant(0)) is not None and axis < -1:
        return _table_rows(table, -axis - 1)
    x = at[0].plain if axis == -1 else at[0]
    if (index := scalar(operand(at.node, 1))) is not None and -axis <= x.low.ndim and x.low.shape[axis] > 1:
        x = x.moved(lambda each: each.take([int(index)], axis))
    return x.trailing(-axis - 1)


def _table_rows(table: np.ndarray, kept_axes: int) -> Bound:
    rows = of_contents(table, kept_axes)
    if rows.has_minus_inf or not table.size:
        return rows
    blocks = in_blocks(table.reshape(-1, table.shape[-1]))
    longest = np.max([np.einsum("ij,ij->i", each, each, dtype=np.float64).max() for each in blocks])
    return replace(rows, ball=Ball(ZERO, np.sqrt(longest) * (1 + 2.0**-20)))


def _where(at: Site) -> Bound:
    a, b = map(at.broadcast, operands(at.node)[1:])
    masses = [each.mass if each.peak or each.has_minus_inf else 0 for each in (a, b)]
    return replace(union(a, b), mass=sum(masses))


def _pad(at: Site) -> Bound:
    fill = at[2] if at.has(2) else of_contents(np.array(at.setting("value", 0))).widened(at.rounding)
    pads, axes = at.setting("pads") or at.shapes.elements(operand(at.node, 1)), at.shapes.integers(at.node, 3, "axes")
    if not pads or (axes is None and at.has(3)):
        return union(_anywhere(at), fill.trailing(0))
    count = len(pads) // 2
    listed = range(-count, 0) if axes is None else map(at.axis, axes)
    padded = [axis for place, axis in enumerate(listed) if pads[place] != 0 or pads[place + count] != 0]
    x = at[0].merged(padded)
    return with_filled_rows(x.plain if -1 in padded else x, fill.plain.trailing(0))


def _scatter(at: Site) -> Bound:
    if at.setting("reduction", "none") not in ("none", "max", "min"):
        raise NotKnownError
    return union(_anywhere(at), at[2].trailing(0))


def _dropout(at: Site) -> Bound:
    return at[0] if not at.has(2) or scalar(at.node.inputs[2]) == 0 else ANY


def _filled(at: Site) -> Bound:
    fill = at.setting("value")
    return ZERO if fill is None else of_contents(fill.numpy(), 0)


def _sizes(at: Site) -> Bound:
    sizes = at.shapes.elements(at.node.outputs[0]) or [None]
    ends = [(each, each) if isinstance(each, int) else (0, math.inf) for each in sizes]
    found = between(*np.array(ends).T)
    return found if op(at.node) == "Shape" else found.trailing(0)


@rule("Range")
def _range(at: Site) -> Bound:
    if not is_integer(at.node.outputs[0]):  # Its steps are added up one by one.
        raise NotKnownError
    return union(at[0], at[1]).trailing(0)


@rule("Resize Upsample")
def _resize(at: Site) -> Bound:
    if at.setting("mode", "nearest") not in ("nearest", "linear", "bilinear"):
        raise NotKnownError
    outside = at.setting("extrapolation_value", 0)
    return union(_anywhere(at), between(min(outside, 0), max(outside, 0))).widened(at.sum_error(8))


_MOVES: dict[str, Rule] = {
    "Compress DepthToSpace GatherElements GatherND ReverseSequence SpaceToDepth Tile TopK": _anywhere,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Dropout": _dropout,
    "Expand": lambda at: at.broadcast(operands(at.node)[0]),
    "Flatten Reshape Squeeze Unsqueeze": _reshape,
    "Gather": _gather,
    "Identity": lambda at: at[0],
    "OneHot": lambda at: at[2].plain.trailing(0),
    "Pad": _pad,
    "Scatter ScatterElements ScatterND": _scatter,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
    "Trilu ms.Trilu": lambda at: union(at[0], ZERO),
    "Where": _where,
}
register(_MOVES, is_exact=True, takes_minus_inf=True)
register({"EyeLike": lambda at: between(0, 1), "Shape Size": _sizes}, is_exact=True)
