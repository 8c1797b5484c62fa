"""Padding tokens, so that an attention with a bias gets a fused kernel at every length.

That kernel reads the bias in rows of 8. So the tokens are padded once, where they enter the layers, and cut off where
they leave. A padded token is a copy of the last one, so it brings no value that the model would not have had; the bias
gives it no weight as a key. Keys that come from a cache can only be padded in each layer.
"""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from ....analysis.attention import AttentionSite
from ....analysis.shapes import Dim, Dims, ShapeBuilder, divide
from ....analysis.token_region import Seed, TokenRegion
from ....graph.nodes import op, operands, producer
from ....targets import AttentionForm
from ..base import FusionBuilder
from .empty_rows import ADDED_KEY

MULTIPLE = 8
FIRST_OPSET = 11  # From here on, Pad takes sizes that are computed.
# Four to an octave, so that at most a fifth of a long sequence is padding. With more than 100 of them, ONNX
# Runtime would work the size out on the GPU and copy it back.
BUCKETS = (8, 16, 24, *(steps << shift for shift in range(3, 27) for steps in (4, 5, 6, 7)))


class Need:
    """Which of an attention's two lengths must be padded."""

    def __init__(self, site: AttentionSite, form: AttentionForm, *, in_buckets: bool) -> None:
        self.site, self.in_buckets = site, in_buckets
        has_bias = site.bias is not None or (in_buckets and is_dynamic(site.keys))  # Padded keys need one.
        rows = (has_bias and form.aligns_rows) or (in_buckets and is_dynamic(site.rows))
        self.keys = has_bias and self._is_short(site.keys)
        self.rows = (rows or (self.keys and site.rows == site.keys)) and self._is_short(site.rows)

    def _is_short(self, length: Dim) -> bool:
        return divide(length, MULTIPLE) is None or (self.in_buckets and is_dynamic(length))

    def lengths(self) -> list[Dim]:
        return [length for length, is_needed in ((self.site.rows, self.rows), (self.site.keys, self.keys)) if is_needed]


def is_dynamic(*sizes: Dim) -> bool:
    return not all(isinstance(size, int) for size in sizes)


class _Padding:
    """Of one length, in one graph."""

    def __init__(self, length: Dim, builder: FusionBuilder, needs: Sequence[Need]) -> None:
        self.length = length
        self.padded: Dim
        if isinstance(length, int):
            self.extra, self.padded = builder.constant([-length % MULTIPLE]), length + -length % MULTIPLE
            return
        size = builder.vector([length])
        if any(need.in_buckets for need in needs):  # A bucket that is too small is 2^40 away.
            gaps = builder.add("Sub", BUCKETS, size)
            self.extra = builder.add("ReduceMin", builder.add("Mod", gaps, [1 << 40]))
        else:
            self.extra = builder.add("Mod", builder.add("Neg", size), [MULTIPLE])
        self.padded = builder.size_in(builder.add("Add", size, self.extra))

    def resized(self, dims: Dims, axis: int) -> Dims:
        return (*dims[:axis], (divide(dims[axis], self.length) or 1) * self.padded, *dims[axis + 1 :])

    def enter(self, value: ir.Value, axis: int, builder: ShapeBuilder) -> ir.Value:
        dims = builder.shapes[value] or ()
        if (outer := divide(dims[axis], self.length) or 1) == 1:
            return self.pad(value, axis, builder)
        apart = builder.reshape(value, (*dims[:axis], outer, self.length, *dims[axis + 1 :]))
        return builder.reshape(self.pad(apart, axis + 1, builder), self.resized(dims, axis))

    def leave(self, value: ir.Value, axis: int, builder: ShapeBuilder) -> ir.Value:
        dims = builder.shapes[value] or ()
        if (outer := divide(dims[axis], self.padded) or 1) == 1:
            return builder.slice(value, {axis: self.length})
        apart = builder.reshape(value, (*dims[:axis], outer, self.padded, *dims[axis + 1 :]))
        cut = builder.slice(apart, {axis + 1: self.length})
        builder.declare(cut, (*dims[:axis], outer, self.length, *dims[axis + 1 :]))
        return builder.reshape(cut, (*dims[:axis], outer * self.length, *dims[axis + 1 :]))

    def pad(self, value: ir.Value, axis: int, builder: ShapeBuilder, fill: float | None = None) -> ir.Value:
        """With no fill, the last entry is repeated."""
        dims = builder.shapes[value] or ()
        front, back = [0] * (len(dims) + axis), [0] * (len(dims) - axis - 1)
        if isinstance(self.length, int):
            pads = builder.constant([*front, -self.length % MULTIPLE, *back])
        else:
            pads = builder.add("Concat", front, self.extra, *([back] if back else []), axis=0)
        padded = builder.add("Pad", value, pads, mode="edge") if fill is None else builder.add("Pad", value, pads, fill)
        return builder.declare(padded, (*dims[:axis], self.padded, *dims[axis + 1 :]))


def align(needs: Sequence[Need], builder: FusionBuilder) -> list[ir.Value]:
    """For the attentions of one graph. Returns the tensors that say how many tokens are added to a dynamic length."""
    by_length: defaultdict[Dim, list[Need]] = defaultdict(list)
    for need in needs:
        for length in dict.fromkeys(need.lengths()):
            by_length[length].append(need)
    rows: dict[ir.Node, _Padding] = {}
    keys: dict[ir.Node, _Padding] = {}
    extras = []
    for length, own in by_length.items():
        seeds = {need.site.node: seed for need in needs if (seed := _seed(need, length)) is not None}
        region = TokenRegion(seeds, length, builder.shapes)
        padding = _Padding(length, builder.at(region.nodes[0]), own)
        region.resize(builder, padding.resized, padding.enter, padding.leave)
        rows |= {node: padding for node, (axis, _) in seeds.items() if axis is not None}
        keys |= {need.site.node: padding for need in own if need.keys and need.site.keys == length}
        extras += [] if isinstance(length, int) else [padding.extra]
    for need in needs:
        site = need.site
        if site.node in keys or (site.node in rows and site.bias is not None):
            site.set_input(site.bias_input, _padded_bias(need, rows.get(site.node), keys.get(site.node), builder))
    return extras


def _seed(need: Need, length: Dim) -> Seed | None:
    """Rows have no effect on each other, so an attention lets padded rows through though it does not need them."""
    site, has_keys = need.site, need.keys and need.site.keys == length
    if site.rows == length and (has_keys or site.keys != length):
        return site.row_axis, {0: site.row_axis} | (site.key_axes if has_keys else {})
    return (None, site.key_axes) if has_keys else None


def _padded_bias(need: Need, rows: _Padding | None, keys: _Padding | None, builder: FusionBuilder) -> ir.Value:
    """One that was spread over the rows or the keys is padded before that, while it is small."""
    site, fill = need.site, ADDED_KEY.of(need.site.node)
    builder, bias = builder.at(site.node), site.bias
    if bias is None:
        bias = builder.constant([[[[0.0]]]], builder.dtype)
        full: Dims = (1, 1, site.rows, site.keys)
    else:
        full = builder.dims(bias)
        if op(bias.producer()) == "Expand" and len(builder.dims(operands(producer(bias))[0])) == len(full):
            bias = operands(producer(bias))[0]
    last = len(full) - 1
    if keys is not None:
        if builder.dims(bias)[last] != site.keys:
            bias = builder.add("Expand", bias, builder.vector([site.keys]))
        bias = keys.pad(bias, last, builder, 0 if bias.dtype == ir.DataType.BOOL else fill)
    if rows is not None and (builder.dims(bias)[-2] != 1 or site.rows == 1):
        bias = rows.pad(bias, last - 1, builder)
    full = (*full[:-2], rows.padded if rows else site.rows, keys.padded if keys else site.keys)
    if (dims := builder.dims(bias)) == full:
        return bias
    repeats = [1 if own == size else size for own, size in zip(dims, full, strict=True)]
    return builder.declare(builder.add("Expand", bias, builder.vector(repeats)), full)
