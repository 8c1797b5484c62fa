"""Attention within a sliding window, block by block, so that its memory and its work grow with the window.

Each block of queries is given the keys that any of them can see. The mask is worked out again for just those pairs,
from the vectors that it was made of. A sequence that is no longer than those keys is one block.
"""

from typing import NamedTuple

import onnx_ir as ir

from ....analysis.attention import ABSENT, STANDARD, AttentionSite, attention_site
from ....analysis.mask_bounds import window
from ....analysis.shapes import Builder, Dim, Dims, product
from ....analysis.shapes.grids import Grids
from ....graph.nodes import attribute, attributes, op, operands, producer
from ....graph.notes import PINNED
from ....ops import RESHAPES
from ...driver import NearMiss, Rewrite
from ..base import Fusion, FusionBuilder
from .alignment import MULTIPLE
from .narrow_masks import POINTWISE

_TILE = 64  # The kernel's block of queries.
_DEEPEST = 32
BOOL = ir.DataType.BOOL


class _Blocks(NamedTuple):
    number: Dim
    rows: Dim
    keys: Dim
    row_indices: ir.Value
    key_indices: ir.Value
    """Both are [blocks, entries], and stay on the last token where they would run past it."""
    is_key: ir.Value


class _Windowed(NamedTuple):
    site: AttentionSite
    back: int
    ahead: int

    @property
    def most_rows(self) -> int:
        return _rounded_up(max((self.back + self.ahead) // 2, 1), _TILE)

    @property
    def most_keys(self) -> int:
        return _rounded_up(self.most_rows + self.back + self.ahead, MULTIPLE)


class SlidingWindow(Fusion[_Windowed]):
    kind, roots, is_reported = "sliding window", (STANDARD,), False

    def __init__(self, builder: FusionBuilder) -> None:
        super().__init__(builder)
        self._grids = Grids(builder.shapes)
        self._windows: dict[ir.Value, tuple[int, int] | None] = {}

    def visit(self, node: ir.Node) -> None:
        self._grids.learn(node)

    def match(self, node: ir.Node) -> _Windowed | None:
        site = attention_site(node, self.shapes)
        if site is None or (bias := site.bias) is None or site.rows != site.keys or self.builder.editor.opset < 13:
            return None
        if site.row_axis != 1 or attribute(node, "is_causal") or bias.dtype == BOOL or PINNED.of(node):
            return None
        if bias not in self._windows:
            self._windows[bias] = window(self._grids, bias)
        if (reach := self._windows[bias]) is None:
            return None
        found = _Windowed(site, *reach)
        return None if isinstance(site.rows, int) and site.rows <= 2 * found.most_keys else found

    def check(self, match: _Windowed) -> None:
        self.builder.require_type([match.site.node])

    def rewrite(self, match: _Windowed) -> Rewrite:
        builder, site, blocks = self.builder, match.site, self._blocks(match)
        node, batch = site.node, site.batch * blocks.number

        def in_blocks(value: ir.Value, indices: ir.Value, length: Dim) -> ir.Value:
            gathered = builder.add(node, "Gather", value, indices, axis=1)
            return builder.reshape(gathered, (batch, length, builder.dims(value)[2]), node)

        q, k, v, bias = operands(node)
        inputs = [in_blocks(q, blocks.row_indices, blocks.rows)]
        inputs += [in_blocks(each, blocks.key_indices, blocks.keys) for each in (k, v)]
        absent = builder.constant(ABSENT, builder.dtype)
        bias = builder.add(node, "Where", blocks.is_key, self._again(bias, site, blocks), absent, dtype=builder.dtype)
        if builder.dims(bias) != (full := (site.batch, blocks.number, blocks.rows, blocks.keys)):
            bias = builder.add(node, "Expand", bias, builder.vector(full, node))
            builder.declare(bias, full)
        inputs.append(builder.reshape(bias, (batch, 1, blocks.rows, blocks.keys), node))
        width = builder.dims(node.outputs[0])[2]
        result = builder.fused(node, STANDARD, inputs, (batch, blocks.rows, width), [node], **attributes(node))
        result = builder.reshape(result, (site.batch, blocks.number * blocks.rows, width), node)
        return Rewrite({node.outputs[0]: builder.slice(result, {1: site.rows}, node)})

    def _blocks(self, match: _Windowed) -> _Blocks:
        builder, node, length = self.builder, match.site.node, match.site.rows

        def add(name: str, *inputs: ir.Value | int) -> ir.Value:
            values = (builder.constant([each]) if isinstance(each, int) else each for each in inputs)
            return builder.add(node, name, *values, dtype=BOOL if name == "Less" else None)

        def ramp(count: Dim, step: Dim) -> ir.Value:
            bounds = (builder.reshape(builder.vector([each], node), (), node) for each in (0, count * step, step))
            builder.declare(values := builder.add(node, "Range", *bounds), (count,))
            return values

        rows: Dim = match.most_rows
        keys: Dim = match.most_keys
        size = builder.vector([length], node)
        if isinstance(length, int):
            count: Dim = -(-length // match.most_rows)
        else:  # In multiples of 8, so that the bias is known to be aligned.
            units, most = add("Div", add("Add", size, MULTIPLE - 1), MULTIPLE), match.most_keys // MULTIPLE
            is_long = add("Min", add("Div", units, most + 1), 1)
            row_units = add("Add", units, add("Mul", is_long, add("Sub", match.most_rows // MULTIPLE, units)))
            count = builder.size_in(add("Div", add("Sub", add("Add", units, row_units), 1), row_units))
            rows, keys = (MULTIPLE * builder.size_in(each) for each in (row_units, add("Min", units, most)))
        firsts = builder.reshape(ramp(count, rows), (count, 1), node)
        row_indices = add("Add", firsts, ramp(rows, 1))
        key_indices = add("Add", add("Max", add("Sub", firsts, match.back), 0), ramp(keys, 1))
        within = (add("Min", each, add("Sub", size, 1)) for each in (row_indices, key_indices))
        is_key = builder.reshape(add("Less", key_indices, size), (count, 1, keys), node)
        return _Blocks(count, rows, keys, next(within), next(within), is_key)

    def _again(self, value: ir.Value, site: AttentionSite, blocks: _Blocks, depth: int = 0) -> ir.Value:
        """A part of the mask, as [batch, blocks, rows, keys], with 1 for each axis that it does not depend on."""
        builder, before, dims = self.builder, site.node, _four_axes(self.builder.dims(value))
        if len(dims) != 4 or dims[1] != 1 or not {*dims[2:]} <= {1, site.rows} or depth > _DEEPEST:
            raise NearMiss("its mask differs from head to head")
        if dims[2:] == (1, 1):
            return value if product(dims) == 1 else builder.reshape(value, dims, before)
        if 1 in dims[2:]:
            is_row, vector = dims[3] == 1, builder.reshape(value, (dims[0], site.rows), before)
            gathered = builder.add(
                before, "Gather", vector, blocks.row_indices if is_row else blocks.key_indices, axis=1
            )
            sizes = (blocks.rows, 1) if is_row else (1, blocks.keys)
            return builder.reshape(gathered, (dims[0], blocks.number, *sizes), before)
        name = op(value.producer())
        inputs = operands(producer(value)) if name else []
        if name == "Expand":
            return self._again(inputs[0], site, blocks, depth + 1)
        if name in RESHAPES and _four_axes(builder.dims(inputs[0])) == dims:
            return self._again(inputs[0], site, blocks, depth + 1)
        if name not in POINTWISE or None in producer(value).inputs:
            raise NearMiss("its mask is not worked out entry by entry")
        parts = (self._again(each, site, blocks, depth + 1) for each in inputs)
        return Builder.add(builder, before, name, *parts, dtype=value.dtype, **attributes(producer(value)))


def _four_axes(dims: Dims) -> Dims:
    return (1,) * (4 - len(dims)) + dims


def _rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple
