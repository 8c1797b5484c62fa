"""Attention within a sliding window, block by block, so that its memory and its work grow with the window.

Each block of queries is given the keys that any of them can see. The mask is worked out again for just those pairs,
from the vectors that it was made of. A sequence that is no longer than those keys is one block.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from ....analysis.attention import AttentionSite, attention_site
from ....analysis.fills import FillFinder
from ....analysis.mask_bounds import window as window_of
from ....analysis.shapes import Dim, product
from ....analysis.shapes.grids import Grids
from ....graph.nodes import BOOL, attribute, attributes, op, operands, producer
from ....graph.notes import PINNED
from ....ops import RESHAPES
from ....ops.attention import ATTENTION
from ...driver import Context, NearMiss
from ..base import Fusion, Phase
from ..layout import padded
from .alignment import MULTIPLE
from .empty_rows import ADDED_KEY, EMPTY_ROWS
from .narrow_masks import POINTWISE
from .row_guards import RowGuard

_TILE = 64  # The kernel's block of queries.
_DEEPEST = 32


class _Blocks(NamedTuple):
    number: Dim
    rows: Dim
    keys: Dim
    row_indices: ir.Value
    key_indices: ir.Value
    """Both are [blocks, entries], and stay on the last token where they would run past it."""
    is_key: ir.Value


class SlidingWindow(Fusion):
    kind, roots, is_reported = "sliding window", (ATTENTION,), False
    phase = Phase.AFTER_ATTENTION

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._grids = Grids(self.shapes)
        self._windows: dict[ir.Value, tuple[int, int] | None] = {}

    def visit(self, node: ir.Node) -> None:
        self._grids.learn(node)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        site = attention_site(node, self.shapes)
        if site is None or (bias := site.bias) is None or site.rows != site.keys or self.builder.opset < 13:
            return None
        if site.row_axis != 1 or attribute(node, "is_causal") or bias.dtype == BOOL or PINNED.of(node):
            return None
        if bias not in self._windows:
            self._windows[bias] = window_of(self._grids, bias)
        if (reach := self._windows[bias]) is None:
            return None
        back, ahead = reach
        most_rows = math.ceil(max((back + ahead) // 2, 1) / _TILE) * _TILE
        most_keys = math.ceil((most_rows + back + ahead) / MULTIPLE) * MULTIPLE
        if isinstance(site.rows, int) and site.rows <= 2 * most_keys:
            return None
        empty = EMPTY_ROWS.of(node)
        if empty is not None and (empty.have_levels or empty.fills.has_mild):
            raise NearMiss("a row that keeps no key weighs keys outside its window")
        self.builder.require_type([node])
        builder, blocks = self.builder, self._blocks(site.rows, back, most_rows, most_keys)
        batch = site.batch * blocks.number

        def in_blocks(value: ir.Value, indices: ir.Value, length: Dim) -> ir.Value:
            gathered = builder.add("Gather", value, indices, axis=1)
            return builder.reshape(gathered, (batch, length, builder.dims(value)[2]))

        q, k, v, bias = operands(node)
        inputs = [in_blocks(q, blocks.row_indices, blocks.rows)]
        inputs += [in_blocks(each, blocks.key_indices, blocks.keys) for each in (k, v)]
        bias = builder.add("Where", blocks.is_key, self._again(bias, site, blocks), ADDED_KEY.of(node))
        if builder.dims(bias) != (full := (site.batch, blocks.number, blocks.rows, blocks.keys)):
            bias = builder.expand(bias, full)
        inputs.append(builder.reshape(bias, (batch, 1, blocks.rows, blocks.keys)))
        width = builder.dims(node.outputs[0])[2]
        result = builder.fused(ATTENTION, inputs, (batch, blocks.rows, width), [node], **attributes(node))
        ADDED_KEY.set(producer(result), ADDED_KEY.of(node))
        EMPTY_ROWS.set(producer(result), empty if empty and empty.are_zeroed else None)
        rows = (site.batch, blocks.number * blocks.rows)
        result = builder.reshape(result, (*rows, width))
        if empty is not None and empty.fills.has_huge:  # Such a row weighs all keys alike, not just its block's.
            guard = RowGuard(empty, FillFinder(), builder)
            has_key = builder.reshape(guard.add("Greater", guard.top(bias), guard.limit), (*rows, 1))
            result = builder.add("Where", has_key, result, _mean_value(node, guard))
        return builder.slice(result, {1: site.rows})

    def _blocks(self, length: Dim, back: int, most_rows: int, most_keys: int) -> _Blocks:
        builder = self.builder

        def add(name: str, *inputs: ir.Value | int) -> ir.Value:
            return builder.add(name, *([each] if isinstance(each, int) else each for each in inputs))

        def ramp(count: Dim, step: Dim) -> ir.Value:
            bounds = (builder.reshape(builder.vector([each]), ()) for each in (0, count * step, step))
            return builder.declare(builder.add("Range", *bounds), (count,))

        rows: Dim = most_rows
        keys: Dim = most_keys
        size = builder.vector([length])
        if isinstance(length, int):
            count: Dim = -(-length // most_rows)
        else:  # In multiples of 8, so that the bias is known to be aligned.
            units, most = add("Div", add("Add", size, MULTIPLE - 1), MULTIPLE), most_keys // MULTIPLE
            is_long = add("Min", add("Div", units, most + 1), 1)
            row_units = add("Add", units, add("Mul", is_long, add("Sub", most_rows // MULTIPLE, units)))
            count = builder.size_in(add("Div", add("Sub", add("Add", units, row_units), 1), row_units))
            rows, keys = (MULTIPLE * builder.size_in(each) for each in (row_units, add("Min", units, most)))
        firsts = builder.reshape(ramp(count, rows), (count, 1))
        row_indices = add("Add", firsts, ramp(rows, 1))
        key_indices = add("Add", add("Max", add("Sub", firsts, back), 0), ramp(keys, 1))
        within = (add("Min", each, add("Sub", size, 1)) for each in (row_indices, key_indices))
        is_key = builder.reshape(add("Less", key_indices, size), (count, 1, keys))
        return _Blocks(count, rows, keys, next(within), next(within), is_key)

    def _again(self, value: ir.Value, site: AttentionSite, blocks: _Blocks, depth: int = 0) -> ir.Value:
        """A part of the mask, as [batch, blocks, rows, keys], with 1 for each axis that it does not depend on."""
        builder, dims = self.builder, padded(self.builder.dims(value))
        if len(dims) != 4 or dims[1] != 1 or not {*dims[2:]} <= {1, site.rows} or depth > _DEEPEST:
            raise NearMiss("its mask differs from head to head")
        if dims[2:] == (1, 1):
            return value if product(dims) == 1 else builder.reshape(value, dims)
        if 1 in dims[2:]:
            is_row, vector = dims[3] == 1, builder.reshape(value, (dims[0], site.rows))
            gathered = builder.add("Gather", vector, blocks.row_indices if is_row else blocks.key_indices, axis=1)
            sizes = (blocks.rows, 1) if is_row else (1, blocks.keys)
            return builder.reshape(gathered, (dims[0], blocks.number, *sizes))
        name = op(value.producer())
        inputs = operands(producer(value)) if name else []
        if name == "Expand" or (name in RESHAPES and padded(builder.dims(inputs[0])) == dims):
            return self._again(inputs[0], site, blocks, depth + 1)
        if name not in POINTWISE or None in producer(value).inputs:
            raise NearMiss("its mask is not worked out entry by entry")
        parts = (self._again(each, site, blocks, depth + 1) for each in inputs)
        return builder.repeat(producer(value), *parts)


def _mean_value(node: ir.Node, guard: RowGuard) -> ir.Value:
    """Of [batch, 1, heads * depth]."""
    builder, heads, kv_heads = guard.builder, attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
    mean = guard.add("ReduceMean", operands(node)[2], axes=[1])
    if heads == kv_heads:
        return mean
    copies = builder.add("Expand", builder.add("Reshape", mean, [0, kv_heads, 1, -1]), [heads // kv_heads, 1])
    return builder.add("Reshape", copies, [0, 1, -1])
