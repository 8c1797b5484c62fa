"""The parts that an output is put together from, such as boxes and scores. Each has a scale of its own.

To tell which entry belongs to which part, the original gets a shadow of the ops that move the parts into the output. It
moves each part's number in place of its values.
"""

from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

import onnx_ir as ir

from ..analysis.flow import float_sources, sources, upstream
from ..analysis.shapes import shapes_of
from ..graph.builder import Builder
from ..graph.edit import Editor
from ..graph.nodes import (
    FLOAT,
    SHAPE_READERS,
    attributes,
    graphs_in,
    is_tensor,
    op,
    operands,
    producer,
    readers,
    scalar,
    walk,
    weight,
)
from ..ops import BIAS_INPUT, MOVEMENT, RANDOM, RESHAPES

_MOST_PARTS = 32
_SQUASHING = ("HardSigmoid", "Sigmoid", "Softmax")
_KEEP_PROBABILITIES = MOVEMENT | {"Cast", "If", "MaxPool", "Mul", "ReduceMax", "ReduceMean", "Resize", "TopK"}
_KEEP_DISTRIBUTIONS = frozenset({*RESHAPES, "Cast", "ReduceMean", "Transpose"})
# These make zeros of their own, which would pass for the first part.
_MOVES = MOVEMENT - {"Pad", "Trilu", "Where"}


class Part(NamedTuple):
    is_computed: bool = True
    """Whether floats were computed for it from the inputs. If not, rounding cannot hide in it, whatever it holds."""
    is_probability: bool = False
    tensor: str = ""
    is_distribution: bool = False
    """Whether its probabilities sum to 1. Small ones then say that there are many, and not that nothing was found."""

    @property
    def may_find_nothing(self) -> bool:
        return self.is_probability and not self.is_distribution


class Partition(NamedTuple):
    """How one output divides into parts."""

    parts: tuple[Part, ...] = (Part(),)
    labels: str = ""
    """With several parts: the output that gives each entry's part."""
    is_mask: bool = False
    """Whether its fills only go into a Softmax besides, so that they need only stay hugely negative."""
    is_logits: bool = False
    """Whether a model of tokens makes it by a linear layer. With enough columns, those are its vocabulary."""


class Parts:
    def __init__(self, model: ir.Model, cut: Iterable[ir.Value] = ()) -> None:
        """The values in `cut` count as given, whatever they were computed from."""
        self._model, cut = model, set(cut)
        self._shapes = cache(partial(shapes_of, model))
        varying = {value for graph in graphs_in(model.graph) for value in graph.inputs if weight(value) is None}
        self._computed: set[ir.Value] = set()
        for node in walk(model.graph):
            if op(node) in (*SHAPE_READERS, "OptionalHasElement") or (
                varying.isdisjoint(read := sources(node)) and op(node) not in RANDOM
            ):
                continue
            varying.update(results := set(node.outputs) - cut)
            has_floats = any(value.dtype is not None and value.dtype.is_floating_point() for value in read)
            if op(node) in ("IsInf", "IsNaN") or (op(node) == "Mul" and 0 in map(scalar, read)):
                continue  # With finite values, these are rightly constant.
            if not self._computed.isdisjoint(read) or (has_floats and op(node) not in MOVEMENT | {"Cast", "If"}):
                self._computed.update(results)

    def _moves(self, node: ir.Node) -> bool:
        """A Slice that is always empty brings no part in."""
        return op(node) in _MOVES and not self._is_empty(node.outputs[0])

    def _is_empty(self, value: ir.Value) -> bool:
        return op(value.producer()) == "Slice" and 0 in (self._shapes()[value] or ())

    def part(self, value: ir.Value) -> Part:
        carriers = upstream([value], lambda node: op(node) in _KEEP_PROBABILITIES)
        makers = [each.producer() for each in (value, *(each for node in carriers for each in float_sources(node)))]
        ends = [op(node) for node in makers if node not in carriers]
        is_whole = ends == ["Softmax"] and _KEEP_DISTRIBUTIONS.issuperset(map(op, carriers))
        return Part(value in self._computed, all(name in _SQUASHING for name in ends), str(value.name), is_whole)

    def partition(self, output: ir.Value, editor: Editor) -> Partition:
        """Gives the model an output with the labels, if this one has several parts."""
        is_mask = any(
            op(node) == "Softmax" or BIAS_INPUT.get(op(node)) == index or _adds_to_scores(node)
            for node, index in output.uses()
        )
        moves = upstream([output], self._moves, _data)
        leaves = list(dict.fromkeys(each for node in moves for each in _data(node) if each.producer() not in moves))
        if not is_tensor(output, FLOAT) or not 1 < len(leaves) <= _MOST_PARTS or editor.opset < 8:
            return Partition((self.part(output),), is_mask=is_mask)
        graph, builder, shadows = self._model.graph, Builder(editor), {}
        for number, leaf in enumerate(leaves):
            shadows[leaf] = builder.add("Expand", builder.constant(number, FLOAT), builder.add("Shape", leaf))
        for node in [node for node in graph if node in moves]:
            inputs = [shadows[each] if each in _data(node) else each for each in node.inputs]
            first = builder.add(op(node), *inputs, outputs=len(node.outputs), **attributes(node))
            shadows |= zip(node.outputs, producer(first).outputs, strict=True)
        graph.outputs.append(labels := builder.add("Cast", shadows[output], name="part", to=ir.DataType.UINT8))
        parts = (Part(is_computed=False) if self._is_empty(each) else self.part(each) for each in leaves)
        return Partition(tuple(parts), str(labels.name), is_mask)


def _data(node: ir.Node) -> list[ir.Value]:
    return operands(node)[: None if op(node) == "Concat" else 1]


def _adds_to_scores(node: ir.Node) -> bool:
    return op(node) == "Add" and any(op(each) == "Softmax" for each in readers(node.outputs[0]))
