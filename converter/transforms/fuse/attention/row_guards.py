"""Giving a row that keeps no key the original's result, however the runtime holds its scores.

A fill that is cut to 16 bits no longer swallows scores that are held in fp32, and a mild one rounds away those that
are held in 16 bits. So the fills are taken apart from all else that is summed before the Softmax:

1. Where a fill swallows, it takes the place of the sum. A fused op adds its scores inside, so there the row's query
   is multiplied by zero.
2. Mild fills have the row's largest taken from them before they are added.
3. Where the original turns a row of -inf into zeros, a fused op's result is multiplied by zero, unless the op
   does that itself.

All that is done with the fills is done once, for the layers that share them.
"""

import math
from typing import Any, NamedTuple

import onnx_ir as ir

from ....analysis.attention import FLOOR, HIDING, is_causal
from ....analysis.fills import LEAST_FILL, MILD_LIMIT, SWALLOWING, FillFinder, floor_of
from ....analysis.flow import downstream, upstream
from ....analysis.mask_bounds import KEY, QUERY
from ....analysis.shapes import divide
from ....analysis.shapes.grids import Grids
from ....graph.builder import Operand
from ....graph.edit import Editor, sweep
from ....graph.metadata import PADDING
from ....graph.nodes import BOOL, FLOAT, attribute, op, operand, operands, producer, scalar, walk
from ....ops import BIAS_INPUT, RESHAPES
from ....ops.attention import ATTENTION
from ....ops.base import OPS
from ....targets import Target
from ..base import FusionBuilder
from ..layout import padded, scaling
from .empty_rows import ADDED_KEY, EMPTY_ROWS, EmptyRows, grids_of, may_empty

_LOWEST = -3.4028234663852886e38
_WHERE_SINCE, _RANGE_SINCE = 9, 11


class _Parts(NamedTuple):
    """Their sum is the tensor. None stands for zero."""

    rest: ir.Value | None
    fills: ir.Value | None
    are_added: bool = False
    """If not, each entry has only one of the two."""


class RowGuard:
    """For one Softmax or fused op. The builder is in front of the node whose input changes."""

    def __init__(self, rows: EmptyRows, finder: FillFinder, builder: FusionBuilder) -> None:
        self.rows, self.finder, self.builder = rows, finder, builder
        is_clear = not any(LEAST_FILL / 4 < size < SWALLOWING for size in rows.fills.sizes)
        self.limit = -LEAST_FILL / 2 if is_clear else MILD_LIMIT
        """A fill below this has swallowed what it was added to."""

    def add(self, name: str, *inputs: Operand, **settings: Any) -> ir.Value:
        """In fp32, if the target has no 16-bit kernel."""
        builder = self.builder
        if builder.has(name) or not any(isinstance(each, ir.Value) and each.dtype == builder.dtype for each in inputs):
            return builder.add(name, *inputs, **settings)
        wide = (
            self._wide(each) if isinstance(each, ir.Value) and each.dtype == builder.dtype else each for each in inputs
        )
        result = builder.add(name, *wide, **settings)
        return result if result.dtype == BOOL else builder.add("Cast", result, to=builder.dtype)

    def _wide(self, value: ir.Value) -> ir.Value:
        source = operands(producer(value))[0] if op(value.producer()) == "Cast" else value
        return source if source.dtype == FLOAT else self.builder.cast(value, FLOAT)

    def parts(self, value: ir.Value) -> _Parts:
        found, node = self.finder.of(value), value.producer()
        if not found.sizes:
            return _Parts(value, None)
        if found.is_pure or node is None:
            return _Parts(None, value)
        if op(node) in ("Add", "Sub") and len(node.inputs) == 2:
            a, b = map(self.parts, operands(node))
            are_added = a.are_added or b.are_added or bool((a.rest and b.fills) or (a.fills and b.rest))
            return _Parts(self._sum(node, a.rest, b.rest), self._sum(node, a.fills, b.fills), are_added)
        if op(node) == "Where":
            return self._choice(node)
        scaled = scaling(node)
        data = scaled[0] if scaled else floor_of(node)[0] if op(node) == "Max" else operands(node)[0]
        if not (scaled or op(node) in ("Cast", "Clip", "Max")):
            return _Parts(None, value)

        def again(part: ir.Value | None) -> ir.Value | None:
            return part and self.builder.repeat(node, *(part if each is data else each for each in operands(node)))

        inner = self.parts(data)
        return _Parts(inner.rest if op(node) == "Max" else again(inner.rest), again(inner.fills), inner.are_added)

    def _sum(self, node: ir.Node, a: ir.Value | None, b: ir.Value | None) -> ir.Value | None:
        if a is not None and b is not None:
            return self.add(op(node), a, b)
        return self.add("Neg", b) if b is not None and op(node) == "Sub" else a or b

    def _choice(self, node: ir.Node) -> _Parts:
        flags, *sides = operands(node)
        a, b = map(self.parts, sides)
        fills = self.add("Where", flags, a.fills or 0, b.fills or 0)
        # A fill that swallows hides whatever is beside it.
        is_hidden = not self.rows.fills.has_mild and any(map(scalar, (a.fills, b.fills)))
        rest = a.rest or b.rest
        if rest is not None and not (is_hidden and None in (a.rest, b.rest)):
            rest = self.add("Where", flags, a.rest or 0, b.rest or 0)
        return _Parts(rest, fills, a.are_added or b.are_added)

    def levelled(self, parts: _Parts) -> _Parts:
        """Once they are cut, the deepest fill no longer absorbs the others."""
        if parts.fills is None or not self.rows.fills.are_absorbed:
            return parts
        return parts._replace(fills=self.add("Max", parts.fills, -max(self.finder.of(parts.fills).sizes)))

    def top(self, fills: ir.Value, count: int = 1) -> ir.Value:
        """The largest entry of each row, which runs over the last `count` axes."""
        builder, rank = self.builder, len(self.builder.dims(fills))
        wide = fills if builder.has("ReduceMax") or fills.dtype == FLOAT else self._wide(fills)
        top = builder.add("ReduceMax", wide, axes=list(range(max(rank - count, 0), rank)))
        # Where each row is known to keep a key, a zero in its place takes the guard out again.
        model = builder.editor.model
        PADDING.set(model, list(dict.fromkeys([*PADDING.of(model), top.name])))
        return top if top.dtype == fills.dtype else builder.add("Cast", top, to=fills.dtype)

    def joined(self, parts: _Parts, shift: ir.Value | None) -> ir.Value:
        """The sum as fp32 would have it, less the shift."""
        rest, fills = parts.rest, parts.fills
        assert fills is not None
        shifted = fills if shift is None else self.add("Sub", fills, shift)
        if rest is None:
            return shifted
        if self.rows.fills.has_huge and self.builder.opset < _WHERE_SINCE:
            return self.add("Add", self.add("Mul", rest, _above(fills, self.limit, self)), shifted)
        is_plain = self.finder.of(fills).is_pure and not self.rows.fills.has_mild
        kept = rest if is_plain else self.add("Add", rest, shifted)
        if self.rows.fills.has_mild and not self.rows.fills.has_huge:
            return kept
        choice = fills.producer()
        if shift is None and op(choice) == "Where" and scalar(producer(fills).inputs[1]) == 0 and is_plain:
            flags, _, fill = operands(producer(fills))
            if scalar(fill):
                return self.add("Where", flags, kept, fill)
        return self.add("Where", self.add("Greater", fills, self.limit), kept, shifted)

    def keep_infinities(self, scores: ir.Value, below: float = _LOWEST) -> None:
        """The Clip that cuts an fp32 mask for 16 bits takes its -inf too."""
        for node in upstream([scores], lambda each: bool(self.finder.of(each.outputs[0]).sizes), operands):
            cut, data = node.outputs[0], operands(node)[0] if node.inputs else None
            casts = [each for each in cut.consumers() if op(each) == "Cast"]
            if op(node) == "Clip" and casts and data and data.dtype == FLOAT and self.finder.of(data).has_infinite:
                builder = self.builder.after(cut)
                whole = builder.add("Where", builder.add("Less", data, below), -math.inf, cut)
                for cast in casts:
                    cast.replace_input_with(0, whole)


def guard_softmaxes(model: ir.Model, target: Target, dtype: ir.DataType) -> None:
    """The Softmaxes that are left after the fusions, and the model's own attention ops if there were none."""
    noted = {node: rows for node in walk(model.graph) if (rows := EMPTY_ROWS.of(node))}
    if not noted:
        return
    grids, finder = grids_of(model), FillFinder()
    shapes = grids.shapes
    builder = FusionBuilder(Editor(model), shapes, target, dtype)
    for node in shapes.nodes():
        if node not in noted or op(node) != "Softmax":
            continue
        masked = upstream(node.inputs, lambda each: bool(finder.of(each.outputs[0]).sizes), operands)
        if any(each.outputs[0].dtype == dtype for each in masked):
            _guard_softmax(node, RowGuard(noted[node], finder, builder.at(node)), grids)
    guard_fused(builder)
    sweep(model)


def _guard_softmax(softmax: ir.Node, guard: RowGuard, grids: Grids) -> None:
    reader, scores, fills = softmax, operands(softmax)[0], guard.rows.fills
    if guard.rows.are_zeroed:
        guard.keep_infinities(scores)
    while (node := scores.producer()) is not None and node.graph is softmax.graph:
        if (scaled := scaling(node)) is None and op(node) not in (*RESHAPES, "Cast", "Clip", "Max"):
            break
        if fills.has_mild and guard.builder.readers.only(scores) is not reader:  # Another reader would see the shift.
            break
        reader, scores = node, scaled[0] if scaled else floor_of(node)[0] if op(node) == "Max" else operands(node)[0]
    guard.builder = builder = guard.builder.at(reader)
    parts = guard.parts(scores)
    if parts.fills is None or not parts.are_added or not (fills.has_mild or fills.has_huge):
        return
    if not may_empty(parts.fills, None, (QUERY, KEY), grids):
        return
    parts, count = guard.levelled(parts), _axes_of_a_row(softmax, scores, builder)
    assert parts.fills is not None
    shift = guard.top(parts.fills, count) if fills.has_mild and count and builder.shapes[parts.fills] else None
    reader.replace_input_with(reader.inputs.index(scores), guard.joined(parts, shift))


def _axes_of_a_row(softmax: ir.Node, scores: ir.Value, builder: FusionBuilder) -> int:
    """How many of the scores' last axes the Softmax runs over. 0 if it runs over others."""
    dims, own = builder.shapes[softmax.inputs[0]], builder.shapes[scores]
    if not dims or not own:
        return 0
    count = len(dims) - attribute(softmax, "axis", 1 if builder.opset < 13 else -1) % len(dims)
    return count if (count == 1 or builder.opset < 13) and dims[-count:] == own[-count:] else 0


def guard_fused(builder: FusionBuilder) -> None:
    """The attention ops that are noted, each of them once."""
    finder = FillFinder()
    for node in list(builder.shapes.nodes()):
        if op(node) in BIAS_INPUT and (rows := EMPTY_ROWS.of(node)) is not None:
            EMPTY_ROWS.set(node, None)
            if node.outputs[0].dtype == builder.dtype:
                builder.shapes.unknowns.enter(node.graph)
                _guard_fused(node, RowGuard(rows, finder, builder.at(node)))


def _guard_fused(node: ir.Node, guard: RowGuard) -> None:
    builder, rows, index = guard.builder, guard.rows, BIAS_INPUT[op(node)]
    rounding = {ATTENTION, *(form.op for form in builder.target.attention if form.rounds_biased_scores)}
    shifts = rows.fills.has_mild and op(node) in rounding
    # In bf16 the floor would make all levels one.
    shifts |= rows.have_levels and builder.dtype != ir.DataType.FLOAT16
    if (whole := node.inputs[index]) is None:
        return
    # A mild fill also rounds away a bias that it is added to.
    shifts |= rows.fills.has_mild and not guard.finder.of(whole).is_pure
    if not (shifts or rows.fills.has_huge or rows.are_zeroed):
        return
    zeroes_rows = ADDED_KEY.of(node) == -math.inf
    if rows.are_zeroed:
        guard.keep_infinities(whole, HIDING if zeroes_rows else _LOWEST)
    if zeroes_rows and rows.are_only_zeroed:
        return
    bias = operands(producer(whole))[0] if op(whole.producer()) == "Expand" else whole
    is_floored = op(bias.producer()) == "Max" and floor_of(producer(bias))[1] == FLOOR and rows.have_levels
    parts = guard.levelled(guard.parts(floor_of(producer(bias))[0] if is_floored else bias))
    if parts.fills is None:
        return
    if is_causal(node):
        parts = parts._replace(fills=_seen_fills(parts.fills, node, guard))
    assert parts.fills is not None
    top = guard.top(builder.reshape(parts.fills, padded(builder.dims(parts.fills))))
    if shifts or rows.fills.are_absorbed or (parts.are_added and rows.fills.has_huge):
        shift = guard.add("Max", top, _least(builder)) if rows.fills.has_infinite else top
        changed = guard.joined(parts, shift if shifts else None)
        changed = guard.add("Max", changed, FLOOR) if is_floored else changed
        dims = builder.dims(whole)
        dims = (*[1] * (len(builder.dims(changed)) - len(dims)), *dims)
        node.replace_input_with(index, changed if builder.dims(changed) == dims else builder.expand(changed, dims))
    if rows.fills.has_huge:
        node.replace_input_with(0, _times(operands(node)[0], _above(top, guard.limit, guard), node, guard))
    if rows.are_zeroed:
        result, readers = node.outputs[0], list(node.outputs[0].uses())
        if len(rows.fills.sizes) == 1:
            flags = _above(top, guard.limit, guard)
        else:
            # cuDNN's maximum of a row of -inf may be the lowest finite number.
            flags = builder.add("Cast", guard.add("Greater", top, _least(builder)), to=builder.dtype)
        guard.builder = builder.after(result)
        zeroed = _times(result, flags, node, guard)
        for reader, place in readers:
            reader.replace_input_with(place, zeroed)
        _take_over(result, zeroed)


def _seen_fills(fills: ir.Value, node: ir.Node, guard: RowGuard) -> ir.Value:
    """With the keys that a causal op hides below all others, so that they do not count as kept."""
    builder, bias = guard.builder, operand(node, BIAS_INPUT[op(node)])
    if bias is None or builder.opset < _RANGE_SINCE or len(dims := builder.dims(bias)) < 2:
        return fills
    slots = OPS[op(node)].cache_slots
    past = operand(node, min(slots))
    if any(node.inputs[max(slots) + 1 :]):  # Lengths that are fed move the diagonal.
        return fills

    def size(value: ir.Value, axis: int) -> ir.Value:
        """From the earliest tensor that has it, so that the layers share it."""
        own = builder.shapes[value]
        is_known = own is not None and builder.sources([own[axis]]) is not None
        return builder.add("Gather", builder.vector([own[axis]]), 0) if own and is_known else builder.size(value, axis)

    rows, keys = (builder.add("Range", 0, size(bias, axis), 1) for axis in (-2, -1))
    if past is not None:
        rows = builder.add("Add", rows, size(past, -2))
    elif op(node) != ATTENTION and dims[-2] != dims[-1]:  # Its CUDA kernels end the diagonal at the last key.
        rows = builder.add("Add", rows, builder.add("Sub", size(bias, -1), size(bias, -2)))
    is_ahead = builder.declare(builder.add("Greater", keys, builder.add("Unsqueeze", rows, axes=[1])), dims[-2:])
    return builder.declare(
        guard.add("Where", is_ahead, _least(builder), fills), (*builder.dims(fills)[:-2], *dims[-2:])
    )


def _least(builder: FusionBuilder) -> float:
    return float(builder.dtype.min)


def _take_over(old: ir.Value, new: ir.Value) -> None:
    """The name belongs to the tensor that holds what the original's did."""
    old.name, new.name = new.name, old.name
    if old.is_graph_output() and (graph := producer(old).graph) is not None:
        new.shape, new.doc_string = old.shape, old.doc_string
        for index in [index for index, each in enumerate(graph.outputs) if each is old]:
            graph.outputs[index] = new


def _above(top: ir.Value, limit: float, guard: RowGuard) -> ir.Value:
    """1 above the limit and 0 well below it, in one launch. Unlike bools, such flags can be padded with the tokens."""
    step = LEAST_FILL / 2
    return guard.add("HardSigmoid", top, alpha=1 / step, beta=1 - limit / step)


def drop_guard(top: ir.Value) -> None:
    """Take out the products with flags that come from this largest entry of each row."""
    steps = (*RESHAPES, "Cast", "Greater", "HardSigmoid", "Pad", "Transpose")
    for node in downstream([top], lambda each: op(each) in steps):
        for product in (each for each in node.outputs[0].consumers() if op(each) == "Mul"):
            if not product.outputs[0].is_graph_output():
                product.outputs[0].replace_all_uses_with(operands(product)[0])


def _times(value: ir.Value, flags: ir.Value, node: ir.Node, guard: RowGuard) -> ir.Value:
    """Q or the result of a fused op, times flags of [batch, heads, rows, 1]."""
    builder = guard.builder
    dims, (batch, heads, rows, _) = builder.dims(value), builder.dims(flags)
    if len(dims) == 3 and heads != 1:
        count = attribute(node, "num_heads") or attribute(node, "q_num_heads")
        apart = builder.reshape(value, (*dims[:2], count, divide(dims[2], count) or 0))
        product = guard.add("Mul", apart, guard.add("Transpose", flags, perm=[0, 2, 1, 3]))
        return builder.reshape(builder.declare(product, builder.dims(apart)), dims)
    flags = builder.reshape(flags, (batch, rows, 1)) if len(dims) == 3 else flags
    return builder.declare(guard.add("Mul", value, flags), dims)
