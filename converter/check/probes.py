"""Looking at every tensor of a running model without keeping any: the graph itself reduces each to a few numbers.

In the main graph those numbers are outputs. A body returns them as one more result: a table with a row for each tensor
in it or below it, and -inf where that did not run. Each entry is a maximum, so the steps of a loop merge too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.edit import Editor
from ..graph.nodes import FLOAT, attribute, bodies, is_tensor, op
from ..precision.plan import Range

_SAMPLED = 4096
_GROUP = 128  # The tensors that share their outputs. The runtime takes quadratic time in a graph's outputs.
_AXES = 6  # A row is the least value negated, the largest, and this many sizes.


class Glimpse(NamedTuple):
    low: float
    high: float
    some: np.ndarray
    """Evenly spread elements: the same ones of any two tensors of one size."""


def observable(model: ir.Model) -> Iterator[ir.Value]:
    """The float tensors that can be probed."""

    def values(graph: ir.Graph) -> Iterator[ir.Value]:
        yield from graph.inputs
        for node in graph:
            yield from (value for body in _open_bodies(node, model) for value in values(body))
            yield from node.outputs

    return (value for value in values(model.graph) if value.name and is_tensor(value, FLOAT))


def _open_bodies(node: ir.Node, model: ir.Model) -> list[ir.Graph]:
    is_open = op(node) in ("If", "Loop") or (op(node) == "Scan" and model.opset_imports[""] > 8)
    return list(bodies(node)) if is_open else []


def merged(runs: Iterable[Mapping[str, Range]]) -> dict[str, Range]:
    """Each tensor's range over several runs, with its largest shape."""
    seen = defaultdict(list)
    for run in runs:
        for name, each in run.items():
            seen[name].append(each)
    return {
        name: Range(
            min(e.low for e in each),
            max(e.high for e in each),
            max((e.shape for e in each), key=np.prod),
            any(e.is_grown for e in each),
        )
        for name, each in seen.items()
    }


class RangeProbes:
    """Gives the model outputs from which `read` tells the range of these `observable` tensors."""

    def __init__(self, model: ir.Model, values: Iterable[ir.Value]) -> None:
        self._builder, self._model = Builder(Editor(model)), model
        self._wanted: dict[ir.Graph | None, list[ir.Value]] = defaultdict(list)
        for value in values:
            self._wanted[value.graph].append(value)
        main = self._wanted.pop(model.graph, [])
        self._groups = [self._group(main[start : start + _GROUP]) for start in range(0, len(main), _GROUP)]
        tables = [self._lift(node) for node in list(model.graph)] if self._wanted else []
        self._tables = {_expose(model, table): names for table, names in filter(None, tables)}

    def made(self, run: Mapping[str, Any]) -> dict[str, Range]:
        """Of the tensors that were made, and were not empty. An end may be NaN."""
        found: list[tuple[Any, ...]] = []
        for names, ends, sizes in self._groups:
            shapes = [each[1:] for each in np.split(run[sizes], np.flatnonzero(run[sizes] < 0))[1:]]
            found += zip(names, run[ends][::2], run[ends][1::2], shapes, strict=True)
        for table, names in self._tables.items():
            rows = zip(names, run[table].reshape(len(names), -1), strict=True)
            found += [(name, -row[0], row[1], row[2:][row[2:] >= 0]) for name, row in rows if row[2] > -np.inf]
        return {
            name: Range(float(low), float(high), tuple(map(int, shape)))
            for name, low, high, shape in found
            if shape.all()
        }

    def read(self, run: Mapping[str, Any]) -> dict[str, Range]:
        """Those of them whose ends are numbers."""
        return {name: each for name, each in self.made(run).items() if each.low <= each.high}

    def _summary(self, value: ir.Value) -> list[ir.Value]:
        """Three vectors: its least value, its largest and its shape."""
        add = self._builder.after(value).add  # So that the tensor can be freed soon.
        ends = (add("Unsqueeze", add(kind, value, keepdims=0), axes=[0]) for kind in ("ReduceMin", "ReduceMax"))
        return [*ends, add("Shape", value)]

    def _group(self, values: Sequence[ir.Value]) -> tuple[list[str], str, str]:
        """The tensors' names, and two outputs: their ends, and their shapes with a -1 in front of each."""
        summaries, add = list(map(self._summary, values)), self._builder.add
        ends = add("Concat", *(end for each in summaries for end in each[:2]), axis=0)
        sizes = add("Concat", *(part for each in summaries for part in ([-1], each[2])), axis=0)
        return [str(value.name) for value in values], _expose(self._model, ends), _expose(self._model, sizes)

    def _constant(self, contents: Any) -> ir.Value:
        return self._builder.constant(contents, FLOAT)

    def _table(self, body: ir.Graph) -> tuple[list[ir.Value], list[str]]:
        """The vectors that make up a body's table, and the tensor of each row."""
        parts, names = [], []
        lifted = [each for node in list(body) if (each := self._lift(node))]
        add = self._builder.at_end(body).add
        for value in self._wanted.get(body, []):
            low, high, shape = self._summary(value)
            sizes = add("Concat", add("Cast", shape, to=FLOAT), self._constant([-1] * _AXES), axis=0)
            parts += [add("Neg", low), high, add("Gather", sizes, range(_AXES))]
            names.append(str(value.name))
        return [*parts, *(table for table, _ in lifted)], [*names, *(name for _, each in lifted for name in each)]

    def _lift(self, node: ir.Node) -> tuple[ir.Value, list[str]] | None:
        """The table of all the node's bodies, as a tensor of the node's own graph."""
        tables = {body: self._table(body) for body in _open_bodies(node, self._model)}
        if not (names := [name for _, each in tables.values() for name in each]):
            return None

        def blank(rows: int) -> np.ndarray:
            return np.full(rows * (2 + _AXES), -np.inf)

        for body in tables:
            parts = [
                part
                for other, (own, rows) in tables.items()
                for part in (own if other is body else [self._constant(blank(len(rows)))] * bool(rows))
            ]
            body.outputs.append(table := self._builder.at_end(body).add("Concat", *parts, axis=0))
            table.shape = ir.Shape(blank(len(names)).shape)
        node.resize_outputs(len(node.outputs) + 1)
        result = node.outputs[-1]
        result.name, result.type = self._builder.editor.name("probe"), ir.TensorType(FLOAT)
        if op(node) == "If":
            return result, names
        for name in (name for name in ("scan_output_axes", "scan_output_directions") if name in node.attributes):
            node.attributes.add(ir.AttrInt64s(name, [*attribute(node, name), 0]))
        add = self._builder.after(result).add
        steps = add("Concat", result, self._constant([blank(len(names))]), axis=0)
        return add("ReduceMax", steps, axes=[0], keepdims=0), names


class GlimpseProbes:
    """Gives the model outputs from which `read` tells a `Glimpse` of these tensors of its main graph."""

    def __init__(self, model: ir.Model, values: Sequence[ir.Value]) -> None:
        builder, self._outputs = Builder(Editor(model)), {}
        for value in values:
            add = builder.after(value).add
            ends = [add(kind, value, keepdims=0) for kind in ("ReduceMin", "ReduceMax")]
            some = add("Reshape", value, [-1])
            if builder.opset >= 10:  # Before that, Slice has no step.
                # An odd step does not keep hitting the same channel.
                step = add("Add", add("Mul", add("Div", add("Shape", some), 2 * _SAMPLED), 2), 1)
                some = add("Slice", some, [0], [2**62], [0], step)
            self._outputs[str(value.name)] = [_expose(model, each) for each in (*ends, some)]

    def read(self, run: Mapping[str, Any]) -> dict[str, Glimpse]:
        return {
            name: Glimpse(float(run[low]), float(run[high]), run[some])
            for name, (low, high, some) in self._outputs.items()
            if run[some].size
        }


def _expose(model: ir.Model, value: ir.Value) -> str:
    model.graph.outputs.append(value)
    return str(value.name)
