"""What a decoder makes of its mask and positions alone, worked out for a step of given sizes.

Exports spell their masks and rotary tables in endless ways. So these are run, not read.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ....analysis.decoder import decoder_of
from ....analysis.flow import downstream, is_plain
from ....analysis.roles import roles_of
from ....analysis.shapes import Dim, Shapes
from ....analysis.shapes.dims import substitute, unknowns
from ....analysis.shapes.rules import shape_part
from ....graph.nodes import MASKING, SHAPE_READERS, attribute, bodies, op, operands, rank, weight
from ....ops import RANDOM
from ...driver import NearMiss
from ..attention.match import Attention
from ..layout import Axis, leaves

LONGEST = 1 << 18  # Tokens. Nothing is known of a mask or a table beyond what was run.
_REFUSALS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)


class Step(NamedTuple):
    batch: int
    past: int
    new: int
    padding: int = 0
    """At the end of the last row."""

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.past, self.past + self.new)


class OutOfReach(NearMiss):
    """The model does not run at that length, as when a stored table ends."""


class Steps:
    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self.model, self.shapes, self.roles = model, shapes, roles_of(model)
        decoder = decoder_of(model, self.roles)
        if decoder is None or decoder.mask is None or decoder.padding:
            raise NearMiss("it has no mask of [batch, tokens] from which to tell how full the cache is")
        self.mask, self.tokens, self.positions = decoder.mask, decoder.tokens[0], decoder.positions
        self._inputs = {str(value.name): value for value in self.roles}
        self._kernel = cache(self._load)

    def fitted(self, step: Step) -> Step:
        """With the sizes that the model has fixed."""
        batch, new = (self.shapes[self.tokens] or (None, None))[:2]
        step = step._replace(batch=batch) if isinstance(batch, int) else step
        return step._replace(new=new, padding=min(step.padding, new - 1)) if isinstance(new, int) else step

    def size(self, dim: Dim, step: Step) -> int | None:
        if not self.shapes.input_axes.keys() >= set(unknowns(dim)):
            return None
        found = substitute(dim, lambda number: self._axis(*self.shapes.input_axes[number], step))
        return found if isinstance(found, int) else None

    def _axis(self, name: str, axis: int, step: Step) -> int:
        value = self._inputs.get(name)
        if value in self.positions:
            return step.new if axis + 1 == rank(value) else step.batch
        if axis == 0:
            return step.batch
        if value is not None and self.roles[value].kind == "cache":
            return step.past
        return step.past + step.new if value is self.mask else step.new

    def by_factor(self, contents: np.ndarray, axes: Sequence[Axis], last: Sequence[Axis], step: Step) -> np.ndarray:
        """An array that is broadcast to `axes`, with each of `last` as one axis at its end."""
        factors, wanted = leaves(*axes), leaves(*last)
        sizes = {factor: self.size(factor.size, step) or 0 for factor in (*factors, *wanted)}

        def lengths(some: Sequence[Axis]) -> list[int]:
            return [math.prod(sizes[each] for each in leaves(axis)) for axis in some]

        order = [factors.index(each) for each in factors if each not in wanted]
        try:
            apart = np.broadcast_to(contents, lengths(axes)).reshape([sizes[each] for each in factors])
            return apart.transpose([*order, *map(factors.index, wanted)]).reshape(-1, *lengths(last))
        except ValueError as error:
            raise OutOfReach("its mask or its angles do not have the shape of a step") from error

    def run(self, value: ir.Value, step: Step) -> dict[ir.Value, np.ndarray]:
        """The value, and all that it is made from."""
        known: dict[ir.Value, np.ndarray] = {}
        pending = [value]
        while pending:
            if (each := pending[-1]) not in known and (found := self._given(each, step)) is not None:
                known[each] = found
            if each in known:
                pending.pop()
            elif (node := each.producer()) is None or node.domain or op(node) in RANDOM or any(bodies(node)):
                raise NearMiss(f"its mask or its angles depend on {each.name!r}")
            elif missing := [source for source in operands(node) if source not in known]:
                pending += missing
            else:
                known |= zip(node.outputs, self._evaluate(node, known), strict=False)
        return known

    def _given(self, value: ir.Value, step: Step) -> np.ndarray | None:
        node = value.producer()
        if (tensor := weight(value)) is not None:
            return tensor.numpy()
        source = operands(node)[0] if node is not None and op(node) in SHAPE_READERS else value
        if (source is value and value not in (self.mask, *self.positions)) or (dims := self.shapes[source]) is None:
            return None
        sizes: list[Any] = [
            self.size(dim, step) for dim in (shape_part(node, dims) if node and op(node) == "Shape" else dims)
        ]
        if None in sizes or value.dtype is None:
            return None
        if value is self.mask:
            contents = np.ones(sizes)
            contents[-1, sizes[1] - step.padding :] = 0
        else:
            contents = np.broadcast_to(step.positions, sizes) if node is None else np.array(sizes)
        return (contents.prod() if op(node) == "Size" else contents).astype(value.dtype.numpy())

    def _load(self, node: ir.Node) -> Any:
        from onnx import GraphProto, ValueInfoProto
        from onnx.reference import ReferenceEvaluator

        # A node that is in no graph is taken to be of the newest opset.
        outputs = [ValueInfoProto(name=value.name) for value in node.outputs]
        graph = GraphProto(node=[ir.serde.serialize_node(node)], output=outputs)
        return ReferenceEvaluator(graph, opsets=dict(self.model.opset_imports))

    def _evaluate(self, node: ir.Node, known: dict[ir.Value, np.ndarray]) -> list[np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                return self._kernel(node).run(None, {each.name: known[each] for each in operands(node)})
        except _REFUSALS as error:
            raise OutOfReach(f"its {op(node)} cannot be worked out ahead of time") from error

    def longest(self) -> int:
        """The most tokens that the tables hold which the positions index. CUDA's Gather would not refuse more."""
        most = LONGEST
        for node in downstream(self.positions, is_plain):
            if op(node).startswith("Gather") and not self._is_past_end(node, 1) and self._is_past_end(node, most):
                most = bisect_left(range(most), True, lo=1, key=partial(self._is_past_end, node)) - 1
        return most

    def _is_past_end(self, node: ir.Node, total: int) -> bool:
        step = self.fitted(Step(1, 0, 1))
        try:
            known = self.run(operands(node)[1], step._replace(past=max(total - step.new, 0)))
        except NearMiss:
            return True
        dims = self.shapes[node.inputs[0]]
        rows = dims[attribute(node, "axis", 0)] if dims else None
        return not isinstance(rows, int) or known[operands(node)[1]].max(initial=0) >= rows

    def require_linear(self, value: ir.Value) -> None:
        """One that is cut from a square of all tokens cannot be run at a great length."""
        runs = (self.run(value, self.fitted(Step(1, past, 1))) for past in (15, 127))
        short, long = (
            max((each.size for name, each in run.items() if weight(name) is None), default=0) for run in runs
        )
        if long > 16 * short:
            raise NearMiss("its mask grows with the square of the cache")


def window_of(attention: Attention, steps: Steps) -> tuple[int | None, int]:
    """The tokens that each one sees, itself included, if that is bounded; and up to what length that holds."""
    for mask in attention.core.masks:
        steps.require_linear(mask.value)
    longest, new = LONGEST, steps.fitted(Step(1, 0, 1)).new
    while True:
        try:
            farthest = _seen(attention, steps, steps.fitted(Step(1, max(longest - new, 0), new)))
            break
        except OutOfReach:  # A stored table ends before that.
            if longest <= 32:
                raise
            longest //= 2
    count = int(farthest[0, -1].sum())
    window = count if count < longest else None
    edge = min(count, longest - 8)
    trials = (
        Step(2, 0, 5, 2),
        Step(2, 3, 1),
        Step(1, 2, 4),
        Step(1, max(edge - 2, 0), 5),
        Step(1, (edge + longest) // 3, 3),
    )
    is_band = all(_is_band(_seen(attention, steps, step), step, window) for step in map(steps.fitted, trials))
    if not is_band or not _is_band(farthest, Step(1, longest - new, new), window):
        raise NearMiss("its mask is more than causal, with or without a sliding window")
    return window, longest


def _is_band(seen: np.ndarray, step: Step, window: int | None) -> bool:
    distance = step.positions[:, None] - np.arange(step.past + step.new)
    return bool((seen == ((distance >= 0) & (distance < (window or np.inf))))[:, : step.new - step.padding].all())


def _seen(attention: Attention, steps: Steps, step: Step) -> np.ndarray:
    """By batch and head, row and key."""
    added = np.zeros((1, step.new, step.past + step.new), np.float32)
    for mask in attention.core.masks:
        contents = steps.run(mask.value, step)[mask.value]
        term = steps.by_factor(contents, mask.axes, (attention.rows, attention.core.keys), step)
        with np.errstate(over="ignore"):
            if mask.keeps is None:
                added = added + term.astype(np.float32) * mask.scale
            else:
                added = np.where(term == mask.keeps, added, -np.inf)
    if not ((added == 0) | (added <= MASKING)).all():
        raise NearMiss("a bias is added to its scores")
    return added == 0
