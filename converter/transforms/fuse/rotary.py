"""Rotary position embedding, `x * cos + rotated(x) * sin`, as one kernel."""

from collections.abc import Sequence
from functools import cache
from itertools import permutations, takewhile

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import Shapes
from ...analysis.shapes.grids import TABLE_LIMIT
from ...analysis.shapes.rules import slice_bounds
from ...graph.nodes import array, attribute, attributes, op, operand, operands, other_operand, producer
from ...graph.notes import PINNED
from ...ops import RESHAPES
from ...ops.attention import ROTARY, STANDARD_ROTARY
from ..driver import NearMiss, Rewrite
from .base import Fusion, FusionBuilder, Phase, source
from .layout import (
    LONGEST_CHAIN,
    Axis,
    Factor,
    View,
    arrange,
    extent,
    fresh_axes,
    in_order,
    leaves,
    operand_view,
    part,
    scaling,
    trace_back,
    whole,
)


class Rotary(Fusion):
    kind, roots = "rotary embedding", ("Add",)
    phase = Phase.FIRST

    def prepare(self) -> None:
        builder = self.builder
        self._name = next(filter(builder.has, (ROTARY, STANDARD_ROTARY)), None)
        self._repeats = cache(lambda value, interleaved: _repeats(value, interleaved, builder.shapes))

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        products = [each for value in node.inputs if (each := source(value, node, "Mul")) is not None]
        if self._name is None or len(products) != 2:
            return None
        for plain, turned in permutations(products):
            for rotated, sin in permutations(operands(turned)):
                found = _rotation(rotated, node, self.shapes)
                if found is not None and found[0] in plain.inputs:
                    data, interleaved, nodes = found
                    tables = other_operand(plain, data), sin
                    return self._fused(self._name, data, tables, interleaved, [plain, *nodes, turned, node])
        return None

    def _fused(
        self, name: str, data: ir.Value, cos_sin: Sequence[ir.Value], interleaved: bool, covers: list[ir.Node]
    ) -> Rewrite:
        builder, last = self.builder, covers[-1]
        builder.require_type(covers)
        dims = builder.dims(data)
        if dims != builder.dims(last.outputs[0]) or any(builder.dims(each)[-1:] != dims[-1:] for each in cos_sin):
            raise NearMiss("its cosines and sines do not fit its input")
        if not all(self._repeats(each, interleaved) for each in cos_sin):
            raise NearMiss("the two elements of a pair cannot be shown to turn by the same angle")
        data, old = _whole_head(data, last.outputs[0], builder)
        turned, dims, covers = dims[-1], builder.dims(data), [*covers, producer(old)]
        if not isinstance(turned, int) or not isinstance(dims[-1], int) or dims[-1] > 1024:
            raise NearMiss("its head size is not a fixed number up to 1024")
        axes, pairs = fresh_axes(dims), fresh_axes((turned // 2,))
        views = whole(trace_back(View(data, axes), last, builder.shapes))
        size, count = len(leaves(axes[-1])), len(leaves(*axes))
        view = [each for each in views if len(each.factors) == count and each.factors[-size:] == leaves(axes[-1])][-1]
        step, end = (2, turned) if interleaved else (1, turned // 2)
        halves = (builder.slice(table, {len(builder.dims(table)) - 1: end}, step) for table in cos_sin)
        tables = [operand_view(half, axes[:-1] + pairs, builder) for half in halves]
        batch, rows, heads = _roles(view.factors[:-size], {*tables[0].factors, *tables[1].factors})

        layout = [batch, rows, [*heads, *axes[-1]]]
        settings = {"interleaved": int(interleaved), "num_heads": extent(heads), "rotary_embedding_dim": turned}
        arguments = [arrange(view, layout, builder)]
        # The tables have a row for each token, so the positions simply count from zero.
        arguments += [builder.constant([0])] if name == ROTARY else []
        table_layout = [rows, *pairs] if name == ROTARY else [batch, rows, *pairs]
        arguments += [arrange(table, table_layout, builder) for table in tables]
        result = builder.fused(name, arguments, [extent(axis) for axis in layout], covers, **settings)
        return Rewrite({old: arrange(View(result, layout), axes, builder)}, name, covers)


class FlatRotary(Fusion):
    """A model's own standard op, moved before the Transpose of its heads, which attention then takes in."""

    kind, roots = "flat rotary embedding", (STANDARD_ROTARY,)
    phase = Phase.FIRST

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        (data, *tables), builder = operands(node), self.builder
        dims = self.shapes[data] or ()
        if len(dims) != 4 or not isinstance(dims[1] * dims[3], int) or data.dtype != builder.dtype or PINNED.of(node):
            return None
        batch, heads, rows, depth = axes = fresh_axes(dims)
        layout = [batch, rows, [*heads, *depth]]
        view = in_order(trace_back(View(data, axes), node, builder.shapes), layout)
        if view is None or "Transpose" not in map(op, view.nodes):
            return None
        arguments, settings = [arrange(view, layout, builder), *tables], attributes(node) | {"num_heads": dims[1]}
        result = builder.fused(op(node), arguments, [extent(axis) for axis in layout], [node], **settings)
        return Rewrite({node.outputs[0]: arrange(View(result, layout), axes, builder)}, op(node), [node])


def _roles(factors: Axis, varying: set[Factor]) -> tuple[Axis, Axis, Axis]:
    """The batch, rows and heads. Only rows may have different angles, and the data stays in its order."""
    heads = list(takewhile(lambda each: each not in varying and isinstance(each.size, int), factors[::-1]))[::-1]
    rest = factors[: len(factors) - len(heads)]
    batch = list(takewhile(lambda each: each not in varying, rest))
    return batch, rest[len(batch) :], heads


def _rotation(value: ir.Value, near: ir.Node, shapes: Shapes) -> tuple[ir.Value, bool, list[ir.Node]] | None:
    """x, if the value has (-b, a) for each pair (a, b) of x. The pairs are neighbours, or half an axis apart."""
    merge = source(value, near, *RESHAPES)
    concat = source(value if merge is None else merge.inputs[0], near, "Concat")
    if concat is None or len(concat.inputs) != 2 or not _on_last_axis(concat, shapes):
        return None
    nodes, halves = [concat], operands(concat)
    if merge is not None:
        lifts = [lift for each in halves if (lift := source(each, near, *RESHAPES)) is not None]
        if len(lifts) != 2 or any(shapes[lift.outputs[0]] != (*(shapes[lift.inputs[0]] or ()), 1) for lift in lifts):
            return None
        nodes, halves = [*lifts, concat, merge], [operands(lift)[0] for lift in lifts]
    negation, dims = source(halves[0], near, "Neg"), shapes[value]
    if negation is None or not dims or not isinstance(dims[-1], int) or dims[-1] % 2 or dims[-1] < 4:
        return None
    halves, half = [halves[1], operands(negation)[0]], dims[-1] // 2
    first, second = (part(each, shapes) for each in halves)
    if first is None or shapes[first[0]] != dims or any(shapes[each] != (*dims[:-1], half) for each in halves):
        return None
    start, step = (half, 1) if merge is None else (1, 2)
    if first[1:] != (len(dims) - 1, 0, step) or second != (first[0], len(dims) - 1, start, step):
        return None
    return first[0], merge is not None, [*map(producer, halves), negation, *nodes]


def _on_last_axis(concat: ir.Node, shapes: Shapes) -> bool:
    return attribute(concat, "axis") in (-1, len(shapes[concat.outputs[0]] or ()) - 1)


def _whole_head(data: ir.Value, result: ir.Value, builder: FusionBuilder) -> tuple[ir.Value, ir.Value]:
    """The head before and after. Only its first part may be turned, and the rest joined to it again."""
    shapes = builder.shapes
    concat, front, dims = builder.readers.only(result), part(data, shapes), shapes[data] or ()
    if concat is None or op(concat) != "Concat" or concat.inputs[:-1] != (result,) or not _on_last_axis(concat, shapes):
        return data, result
    if front is None or front[1:] != (len(dims) - 1, 0, 1) or shapes[concat.outputs[0]] != shapes[front[0]]:
        return data, result
    is_rest = part(operands(concat)[1], shapes) == (*front[:2], dims[-1], 1)
    return (front[0], concat.outputs[0]) if is_rest else (data, result)


def _repeats(value: ir.Value, interleaved: bool, shapes: Shapes) -> bool:
    """Whether the two elements of each pair along the last axis are provably equal."""
    for _ in range(LONGEST_CHAIN):
        node, dims = value.producer(), shapes[value]
        if node is None or not dims:
            table = array(value, TABLE_LIMIT)
            if table is None:
                return False
            first, second = (table[..., ::2], table[..., 1::2]) if interleaved else np.split(table, 2, -1)
            return np.array_equal(first, second)
        if op(node) == "Concat" and _on_last_axis(node, shapes):
            return not interleaved and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        earlier, _factor = scaling(node) or (operand(node, 0), 1)
        before = shapes[earlier] or ()
        if op(node) in RESHAPES and before[-1:] != dims[-1:]:
            views = trace_back(View(value, axes := fresh_axes(dims)), node, shapes)
            pair = leaves(axes[-1])[-1 if interleaved else 0]
            return pair.size == 2 and pair not in views[-1].factors
        if earlier is None or before[-1:] != dims[-1:] or not _keeps_last_axis(node, len(before), shapes):
            return False
        value = earlier
    return False


def _keeps_last_axis(node: ir.Node, rank: int, shapes: Shapes) -> bool:
    """Whether the elements along the last axis stay in their order, given that its size stays."""
    match op(node):
        case "Gather":
            return attribute(node, "axis", 0) % rank < rank - 1
        case "Slice":
            bounds = slice_bounds(shapes, node)
            return bounds is not None and all(step == 1 for *_, step in bounds)
        case "Transpose":
            return list(attribute(node, "perm", ()))[-1:] == [rank - 1]
    return op(node) in (*RESHAPES, "Cast", "Cos", "Expand", "Sin") or scaling(node) is not None
