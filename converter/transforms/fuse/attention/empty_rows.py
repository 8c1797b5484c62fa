"""Which attentions can have a row that keeps no key. `analysis/fills.py` says what the original gives for one."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....analysis.attention import ABSENT, HIDING
from ....analysis.fills import CARRIERS, FED, MILD_LIMIT, SWALLOWING, FillFinder, Fills
from ....analysis.flow import float_sources, upstream
from ....analysis.mask_bounds import KEY, ONE, QUERY, ZERO, Interval, Labels, MaskBounds
from ....analysis.shapes import Shapes
from ....analysis.shapes.grids import Grids
from ....graph.nodes import FLOAT, MASKING, array, op, operand, operands, scalar, walk, weight
from ....graph.notes import Note
from ....ops import BIAS_INPUT
from ....ops.attention import ATTENTION, MULTI_HEAD_ATTENTION, is_windowed
from ...driver import NearMiss
from ..layout import leaves
from .match import Attention, Mask, mask_steps

_LARGEST_TABLE = 1 << 24


class EmptyRows(NamedTuple):
    """What the original makes of them."""

    fills: Fills
    are_zeroed: bool
    """Whether it turns the NaN of a row of -inf into zeros."""

    @property
    def are_only_zeroed(self) -> bool:
        """Whether -inf is the only fill, and ends as zeros."""
        return self.are_zeroed and self.fills.sizes == {math.inf}

    @property
    def have_levels(self) -> bool:
        """Whether it matters how deeply each key is masked."""
        fills = self.fills
        if self.are_zeroed and len(fills.sizes) > 1:
            return True
        may_differ = fills.are_summed or (fills.is_scaled and fills.masks > 1)
        return fills.has_huge and (may_differ or sum(SWALLOWING <= size < math.inf for size in fills.sizes) > 1)


# On each masked Softmax, from before its fills were cut. Later also on a fused op whose rows are to be guarded.
EMPTY_ROWS: Note[EmptyRows | None] = Note("empty_rows", None)
# On an attention op: the bias of a key that is added to it. It is -inf where the op is to give zeros for a row of -inf,
# which a key with any other bias would spoil.
ADDED_KEY: Note[float] = Note("added_key", ABSENT)


def note_fills(model: ir.Model) -> None:
    """For the model in fp32."""
    softmaxes = [node for node in walk(model.graph) if op(node) == "Softmax"]
    steps = dict(step for node in softmaxes for step in mask_steps(node))
    biases = {node: bias for node in walk(model.graph) if (bias := _own_bias(node)) is not None}
    _note_fed(model)
    finder = FillFinder({node for node in steps if op(node) == "Where"})
    for softmax in softmaxes:
        if (fills := finder.of(operands(softmax)[0])).sizes:
            tests = {op(each) for each in softmax.outputs[0].consumers()}
            EMPTY_ROWS.set(softmax, EmptyRows(fills, fills.has_infinite and "IsNaN" in tests))
    for node in (node for node in biases if op(node) == ATTENTION):
        ADDED_KEY.set(node, -math.inf)
    if finite := [node for node, bias in biases.items() if finder.of(bias).has_huge or finder.of(bias).has_mild]:
        grids = grids_of(model)
        for node in (
            node for node in finite if is_windowed(node) or may_empty(biases[node], None, (QUERY, KEY), grids)
        ):
            fills = finder.of(biases[node])
            EMPTY_ROWS.set(node, EmptyRows(fills, op(node) == ATTENTION and max(fills.sizes) >= -HIDING))


def beyond_guards(model: ir.Model) -> set[ir.Node]:
    """The model's own ops that finish their queries inside, where no guard reaches those of an empty row."""
    biases = {node: bias for node in walk(model.graph) if (bias := _bias(node)) and not _own_bias(node)}
    if not biases:
        return set()
    _note_fed(model)
    finder = FillFinder()
    if not (nodes := [node for node, bias in biases.items() if finder.of(bias).has_huge]):
        return set()
    grids = grids_of(model)
    return {node for node in nodes if may_empty(biases[node], None, (QUERY, KEY), grids)}


def under_mixed_fills(model: ir.Model) -> list[ir.Node]:
    """Each Softmax or attention op whose empty rows no guard can give, and the nodes that bring its fills.

    An op's own window counts as a further mask, of -inf.
    """
    may_be_empty = {node: rows for node in walk(model.graph) if (rows := EMPTY_ROWS.of(node))}
    noted = [node for node, rows in may_be_empty.items() if rows.fills.are_mixed or is_windowed(node)]
    if not noted:
        return []
    grids, finder, found = grids_of(model), FillFinder(), list[ir.Node]()
    for node in noted:
        steps = mask_steps(node) if op(node) == "Softmax" else ()
        masks = [each for step, scores in steps for each in operands(step) if each is not scores]
        if not masks or any(may_empty(each, None, (QUERY, KEY), grids) for each in masks):
            found += [node, *upstream(node.inputs, lambda each: bool(finder.of(each.outputs[0]).sizes))]
    return found


def fed_masks(model: ir.Model) -> set[ir.Value]:
    """The inputs that go onto an attention's scores as they are. One that goes onto other logits is no mask."""
    steps = dict(step for node in walk(model.graph) if op(node) == "Softmax" for step in mask_steps(node))
    terms = [each for node, scores in steps.items() for each in float_sources(node) if each is not scores]
    biases = (operand(node, BIAS_INPUT[op(node)]) for node in walk(model.graph) if op(node) in BIAS_INPUT)
    terms += filter(None, biases)
    carriers = upstream(terms, lambda node: op(node) in CARRIERS - {"Mul"} or _is_scaling(node))
    return {*terms, *(each for node in carriers for each in float_sources(node))}.intersection(model.graph.inputs)


def _note_fed(model: ir.Model) -> None:
    for value in fed_masks(model):
        FED.set(value, True)


def grids_of(model: ir.Model) -> Grids:
    grids = Grids(shapes := Shapes(model))
    for node in shapes.nodes():
        grids.learn(node)
    return grids


def shows_scores(node: ir.Node) -> bool:
    """Whether an attention op returns its scores, which a guard or another fill would change."""
    return any(each.uses() or each.is_graph_output() for each in node.outputs[3:])


def _bias(node: ir.Node) -> ir.Value | None:
    bias = operand(node, BIAS_INPUT[op(node)]) if op(node) in BIAS_INPUT and not shows_scores(node) else None
    return bias if bias is not None and bias.dtype == FLOAT else None


def _own_bias(node: ir.Node) -> ir.Value | None:
    """That of an attention op which takes its queries as they are."""
    is_plain = op(node) == ATTENTION or (op(node) == MULTI_HEAD_ATTENTION and operand(node, 1) and not operand(node, 3))
    return _bias(node) if is_plain else None


def _is_scaling(node: ir.Node) -> bool:
    return op(node) == "Mul" and any(0 < (scalar(each) or 0) < -MASKING / 10 for each in node.inputs)


def may_empty(mask: ir.Value, keeps: bool | None, labels: Labels, grids: Grids) -> bool:
    """`mask` and `keeps` are as in `Mask`."""
    if (table := array(mask, _LARGEST_TABLE)) is not None and table.ndim and labels[-1] == KEY:
        kept = table.astype(np.float32) > MASKING / 10 if keeps is None else table == keeps
        return not kept.any(-1).all()
    own_key = MaskBounds(grids, Interval(0, 0)).of(mask, labels)
    if own_key.is_masked if keeps is None else own_key == (ZERO if keeps else ONE):
        return True
    makers = upstream([mask], lambda node: op(node) not in ("ConstantOfShape", "Range"), operands)
    return any(each.producer() is None and weight(each) is None for each in (mask, *_inputs_of(makers)))


def _inputs_of(nodes: dict[ir.Node, None]) -> list[ir.Value]:
    return [each for node in nodes for each in operands(node)]


class EmptyRowFinder:
    def __init__(self, grids: Grids) -> None:
        self._grids, self._fills = grids, FillFinder()

    def of(self, attention: Attention) -> EmptyRows | None:
        """None if no row can be empty."""
        if (rows := next(filter(None, map(EMPTY_ROWS.of, attention.core.nodes)), None)) is None:
            return None
        names = {tuple(leaves(attention.rows)): QUERY, tuple(leaves(attention.core.keys)): KEY}
        labels = [tuple(names.get(tuple(leaves(axis))) for axis in mask.axes) for mask in attention.core.masks]
        masks = [each for each in zip(attention.core.masks, labels, strict=True) if self._size(each[0])]
        emptying = [mask for mask, own in masks if may_empty(mask.value, mask.keeps, own, self._grids)]
        if not emptying:
            return None
        if not rows.fills.has_mild:
            return rows
        if any(mask.keeps is not None and self._size(mask) < -MILD_LIMIT for mask, _ in masks):
            raise NearMiss("a row that keeps no key loses some of its scores and keeps others")
        if all(self._size(mask) < -MILD_LIMIT for mask in emptying):  # Then no row is without its scores.
            return EmptyRows(Fills(frozenset({-MASKING})), are_zeroed=False)
        return rows

    def _size(self, mask: Mask) -> float:
        """Of its largest fill, as it is now."""
        return -mask.fill if mask.keeps is not None else max(self._fills.of(mask.value).sizes, default=0)
