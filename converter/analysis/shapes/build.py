"""New nodes whose shapes are known, and that compute symbolic sizes from the earliest tensors that have them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import bodies, op, producer, stands_for
from ...graph.notes import ORIGINS
from .dims import Dim, Dims, Symbolic, terms, unknowns
from .infer import Shapes

INT64 = ir.DataType.INT64


class Builder:
    """Builds each value once per graph. `before` is always a node that was there when the builder was made."""

    def __init__(self, editor: Editor, shapes: Shapes) -> None:
        self.editor, self.shapes = editor, shapes
        self._built: dict[Hashable, ir.Value] = {}
        self._sizes: dict[ir.Value, Symbolic] = {}
        self._holders: dict[int, tuple[ir.Value, int | None]] = {}  # An axis, or None for the contents.
        self._places: dict[ir.Node | None, float] = {None: -1}
        self._parents: dict[ir.Graph, ir.Graph | None] = {}
        for value in editor.model.graph.inputs:
            self._hold(value)
        for place, node in enumerate(shapes.nodes()):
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
            if value is None or not any(graph is value.graph for graph in self.scopes(before)):
                return None
            if self._places[value.producer()] >= self._places[before]:
                return None
            found.append(value)
        return found

    def add(
        self, before: ir.Node, op: str, *inputs: ir.Value, dtype: ir.DataType | None = None, **attributes: Any
    ) -> ir.Value:
        """The result of a one-output node in front of `before`. Its type defaults to that of its first input."""
        value = self._built.get(key := (before.graph, op, inputs, repr(attributes)))
        # One that is in no graph was drafted for a near miss.
        if value is None or producer(value).graph is None or self._places[value.producer()] > self._places[before]:
            is_size = (dtype or inputs[0].dtype) in (INT64, ir.DataType.INT32)
            name = "size" if is_size else None
            value = self._built[key] = self.editor.add(before, op, *inputs, name=name, dtype=dtype, **attributes)
            node = producer(value)
            self._places[node] = self._places[before]
            self.shapes.learn(node)
            self.declare(value, self.shapes[value])
        return value

    def declare(self, value: ir.Value, dims: Sequence[Dim] | None) -> None:
        """Give a new value its shape."""
        self.shapes[value] = dims
        value.shape = None if dims is None else ir.Shape([dim if isinstance(dim, int) else None for dim in dims])

    def size_in(self, vector: ir.Value) -> Symbolic:
        """The size in a vector of one that `add` has made. Later shapes may be given in terms of it."""
        if vector not in self._sizes:
            self._sizes[vector] = size = self.shapes.name_size(vector)
            self._holders[unknowns(size)[0]] = vector, None
            self._places[vector.producer()] -= 0.25
        return self._sizes[vector]

    def after(self, value: ir.Value) -> ir.Node:
        """A node to build in front of, right behind the value's producer. Nothing reads it, so a sweep removes it."""
        maker, marker = producer(value), self.editor.node("Identity", [value], name=str(value.name))
        maker.append(marker)
        ORIGINS.set(marker, stands_for(maker))
        self._places[marker] = self._places[maker] + 0.5
        return marker

    def constant(self, numbers: Any, dtype: ir.DataType = INT64) -> ir.Value:
        if (key := (repr(numbers), dtype)) not in self._built:
            self._built[key] = self.editor.constant(np.array(numbers, dtype.numpy()), "constant")
        return self._built[key]

    def vector(self, dims: Sequence[Dim], before: ir.Node) -> ir.Value:
        """The sizes as an int64 vector. `sources` must have found them."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(list(dims))
        for value in self.sources(dims, before) or ():
            if self.shapes[value] == tuple(dims):
                return self.add(before, "Shape", value, dtype=INT64)
        if len(dims) > 1:
            return self.add(before, "Concat", *(self.vector([dim], before) for dim in dims), axis=0)
        parts = []
        for factors, scale in terms(dims[0]):
            values = [self._read(number, before) for number in factors]
            values += [self.constant([scale])] if scale != 1 or not factors else []
            parts.append(reduce(lambda a, b: self.add(before, "Mul", a, b), values))
        return reduce(lambda a, b: self.add(before, "Add", a, b), parts)

    def _read(self, number: int, before: ir.Node) -> ir.Value:
        value, axis = self._holders[number]
        if axis is None:
            return value
        return self.add(before, "Gather", self.add(before, "Shape", value, dtype=INT64), self.constant([axis]))

    def reshape(self, value: ir.Value, dims: Sequence[Dim], before: ir.Node) -> ir.Value:
        while self.shapes[value] != tuple(dims) and op(node := value.producer()) == "Reshape":
            assert node is not None and node.inputs[0] is not None
            value = node.inputs[0]
        if self.shapes[value] == tuple(dims):
            return value
        target = reshape_target(self.shapes[value] or (), dims)
        result = self.add(before, "Reshape", value, self.vector(dims if target.count(-1) > 1 else target, before))
        self.declare(result, dims)
        return result

    def slice(self, value: ir.Value, ends: Mapping[int, Dim], before: ir.Node, step: int = 1) -> ir.Value:
        """The value up to an end on each of some axes. Below opset 10, the ends must be static and the step 1."""
        starts, stops, axes, steps = [0] * len(ends), list(ends.values()), list(ends), [step] * len(ends)
        if self.editor.opset < 10:
            return self.add(before, "Slice", value, starts=starts, ends=stops, axes=axes)
        return self.add(before, "Slice", value, *(self.vector(each, before) for each in (starts, stops, axes, steps)))


def reshape_target(before: Dims, after: Sequence[Dim]) -> list[int]:
    """A constant target: 0 for a size that is kept, and -1 for each other symbolic one."""
    return [
        dim if isinstance(dim, int) else 0 if before[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(after)
    ]
