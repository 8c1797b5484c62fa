"""Nodes that compute symbolic sizes at run time, from the earliest tensors that have them."""

from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from ..edit import Editor
from ..nodes import bodies, walk
from .dims import Dim, Symbolic, terms, unknowns
from .infer import Shapes


class Sizes:
    """Builds each size once per graph. Ask in the order of the nodes, so that what is reused is already there."""

    def __init__(self, editor: Editor, shapes: Shapes) -> None:
        self.editor, self.shapes = editor, shapes
        self._built: dict[Hashable, ir.Value] = {}
        self._holders: dict[int, tuple[ir.Value, int]] = {}
        self._places: dict[ir.Node | None, int] = {None: -1}
        self._parents: dict[Any, Any] = {}
        for value in editor.model.graph.inputs:
            self._hold(value)
        for place, node in enumerate(walk(editor.model.graph)):
            self._places[node] = place
            self._parents.update(dict.fromkeys(bodies(node), node.graph))
            for value in node.outputs:
                self._hold(value)

    def _hold(self, value: ir.Value) -> None:
        for axis, dim in enumerate(self.shapes[value] or ()):
            if isinstance(dim, Symbolic) and dim.unknown is not None:
                self._holders.setdefault(dim.unknown, (value, axis))

    def scopes(self, node: ir.Node) -> Iterator[ir.Graph]:
        """The graphs whose values a node can read, from its own outwards."""
        graph = node.graph
        while graph is not None:
            yield graph
            graph = self._parents.get(graph)

    def sources(self, dims: Sequence[Dim], before: ir.Node) -> list[ir.Value] | None:
        """The tensors that the sizes would be read from, or None if one is not there yet at `before`."""
        found = []
        for number in (each for dim in dims for each in unknowns(dim)):
            value, _ = self._holders.get(number, (None, 0))
            if value is None or value.graph not in self.scopes(before):
                return None
            if self._places[value.producer()] >= self._places.get(before, 0):
                return None
            found.append(value)
        return found

    def vector(self, dims: Sequence[Dim], before: ir.Node) -> ir.Value:
        """The sizes as an int64 vector. `sources` must have found them."""
        dims = tuple(dims)
        numbers = [dim for dim in dims if isinstance(dim, int)]
        if len(numbers) == len(dims):
            if dims not in self._built:
                self._built[dims] = self.editor.integers(numbers, "sizes")
            return self._built[dims]
        for value in self.sources(dims, before) or ():
            if self.shapes[value] == dims:
                return self._add(before, "Shape", value)
        if len(dims) > 1:
            return self._add(before, "Concat", *(self.vector([dim], before) for dim in dims), axis=0)
        parts = []
        for factors, scale in terms(dims[0]):
            values = [self._read(number, before) for number in factors]
            values += [self.vector([scale], before)] if scale != 1 or not factors else []
            parts.append(reduce(lambda a, b: self._add(before, "Mul", a, b), values))
        return reduce(lambda a, b: self._add(before, "Add", a, b), parts)

    def scalar(self, dim: Dim, before: ir.Node) -> ir.Value:
        if isinstance(dim, int):
            return self.editor.integers(dim, "size")
        return self._add(before, "Squeeze", self.vector([dim], before))

    def _read(self, number: int, before: ir.Node) -> ir.Value:
        value, axis = self._holders[number]
        return self._add(before, "Gather", self._add(before, "Shape", value), self.vector([axis], before))

    def _add(self, before: ir.Node, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        value = self._built.get(key := (before.graph, op, inputs))
        node = None if value is None else value.producer()
        if value is None or self._places[node] > self._places[before]:
            value = self.editor.add(before, op, *inputs, name="size", dtype=ir.DataType.INT64, **attributes)
            self._built[key], node = value, value.producer()
            assert node is not None
            self._places[node] = self._places[before]
            self.shapes.learn(node)
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in self.shapes[value] or ()])
        return value
