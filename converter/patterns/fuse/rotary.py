"""Rotary position embedding, `x * cos + rotated(x) * sin`, as one kernel."""

from functools import cache
from itertools import permutations, takewhile

import numpy as np
import onnx_ir as ir

from ...graph.nodes import array, attribute, key, op, operand, operands
from ...graph.shapes import Shapes
from ...graph.shapes.grids import TABLE_LIMIT
from ...graph.shapes.rules import slice_bounds
from .layout import (
    LONGEST_CHAIN,
    RESHAPES,
    Axis,
    Factor,
    View,
    arrange,
    extent,
    fresh_axes,
    leaves,
    operand_view,
    part,
    scaling,
    trace,
    whole,
)
from .rewriter import Fusion, NearMiss, Rewriter, made, missed, only_reader, producer, source

CONTRIB, STANDARD = "com.microsoft.RotaryEmbedding", "RotaryEmbedding"


class Rotary:
    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.name = next(filter(rewriter.has, (CONTRIB, STANDARD)), None)
        self._repeats = cache(lambda value, interleaved: _repeats(value, interleaved, rewriter.shapes))

    def fuse(self, node: ir.Node) -> Fusion | None:
        products = [source(value, node, "Mul") for value in node.inputs] if op(node) == "Add" else []
        if self.name is None or len(products) != 2 or None in products:
            return None
        for plain, turned in permutations(each for each in products if each is not None):
            for rotated, sin in permutations(operands(turned)):
                found = _rotation(rotated, node, self.rewriter.shapes)
                if found is not None and found[0] in plain.inputs:
                    data, interleaved, nodes = found
                    cos, anchor, covers = (
                        operands(plain)[plain.inputs[0] is data],
                        key(node),
                        [plain, *nodes, turned, node],
                    )
                    try:
                        self._rewrite(self.name, data, cos, sin, interleaved, covers)
                    except NearMiss as miss:
                        return missed("rotary embedding", node, miss)
                    return made("rotary embedding", anchor, self.name, covers)
        return None

    def _rewrite(
        self, name: str, data: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool, covers: list[ir.Node]
    ) -> None:
        rewriter, last = self.rewriter, covers[-1]
        rewriter.require_type(covers)
        dims, old = rewriter.dims(data), last.outputs[0]
        turned = dims[-1]
        assert isinstance(turned, int)
        if dims != rewriter.dims(old) or any(rewriter.dims(table)[-1:] != (turned,) for table in (cos, sin)):
            raise NearMiss("its cosines and sines do not fit its input")
        if not (self._repeats(cos, interleaved) and self._repeats(sin, interleaved)):
            raise NearMiss("the two elements of a pair cannot be shown to turn by the same angle")
        if (joined := _rest_rejoined(data, old, rewriter.shapes)) is not None:
            data, old = joined
            dims, covers = rewriter.dims(data), [*covers, producer(old)]
        if not isinstance(dims[-1], int) or dims[-1] > 1024:
            raise NearMiss("its head size is not a fixed number up to 1024")

        axes, pairs = fresh_axes(dims), fresh_axes((turned // 2,))
        views = whole(trace(View(data, axes), last, rewriter.shapes))
        size = len(leaves(axes[-1]))
        view = [
            each
            for each in views
            if len(each.factors) == len(leaves(*axes)) and each.factors[-size:] == leaves(axes[-1])
        ][-1]
        step, end = (2, turned) if interleaved else (1, turned // 2)
        halves = (rewriter.slice(table, {len(rewriter.dims(table)) - 1: end}, last, step) for table in (cos, sin))
        tables = [operand_view(half, axes[:-1] + pairs, rewriter, last) for half in halves]
        batch, rows, heads = _roles(view.factors[:-size], {*tables[0].factors, *tables[1].factors})

        layout = [batch, rows, [*heads, *axes[-1]]]
        attributes = {"interleaved": int(interleaved), "num_heads": extent(heads), "rotary_embedding_dim": turned}
        arguments = [arrange(view, layout, rewriter, last)]
        # The tables have a row for each token, so the positions simply count from zero.
        arguments += [rewriter.constant([0])] if name == CONTRIB else []
        table_layout = [rows, *pairs] if name == CONTRIB else [batch, rows, *pairs]
        arguments += [arrange(table, table_layout, rewriter, last) for table in tables]
        result = rewriter.fused(last, name, arguments, [extent(axis) for axis in layout], covers, **attributes)
        rewriter.replace(old, arrange(View(result, layout), axes, rewriter, last))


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


def _rest_rejoined(data: ir.Value, result: ir.Value, shapes: Shapes) -> tuple[ir.Value, ir.Value] | None:
    """The whole head before and after, where only its first part is turned."""
    concat, front, dims = only_reader(result), part(data, shapes), shapes[data] or ()
    if concat is None or op(concat) != "Concat" or concat.inputs[:-1] != (result,) or not _on_last_axis(concat, shapes):
        return None
    if front is None or front[1:] != (len(dims) - 1, 0, 1) or shapes[concat.outputs[0]] != shapes[front[0]]:
        return None
    return (front[0], concat.outputs[0]) if part(operands(concat)[1], shapes) == (*front[:2], dims[-1], 1) else None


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
            views = trace(View(value, axes := fresh_axes(dims)), node, shapes)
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
