"""New nodes whose shapes are known, and that compute symbolic sizes from the earliest tensors that have them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, Self

import onnx_ir as ir

from ...graph.builder import Builder, Operand, result_type
from ...graph.edit import Editor
from ...graph.nodes import INT32, INT64, attributes, bodies, op, operands, producer
from .dims import Dim, Dims, Symbolic, terms, unknowns
from .infer import Shapes


class ShapeBuilder(Builder):
    """Builds each value once per graph. It goes only in front of nodes that were there when it was made."""

    def __init__(self, editor: Editor, shapes: Shapes) -> None:
        super().__init__(editor)
        self.shapes = shapes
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

    def sources(self, dims: Sequence[Dim]) -> list[ir.Value] | None:
        """The tensors that the sizes would be read from, or None if one is not there yet."""
        found = []
        for number in (each for dim in dims for each in unknowns(dim)):
            value, _ = self._holders.get(number, (None, 0))
            if value is None or not any(graph is value.graph for graph in self.scopes(self.node)):
                return None
            if self._places[value.producer()] >= self._places[self.node]:
                return None
            found.append(value)
        return found

    def add(self, op: str, *inputs: Operand, **settings: Any) -> ir.Value:
        return self._once(op, self.values(op, inputs), settings)

    def repeat(self, node: ir.Node, *inputs: ir.Value) -> ir.Value:
        """A one-output node again, on inputs of other shapes."""
        return self._once(op(node), inputs, {**attributes(node), "dtype": node.outputs[0].dtype})

    def _once(self, op: str, inputs: Sequence[ir.Value | None], settings: dict[str, Any]) -> ir.Value:
        dtype = settings.pop("dtype", None)
        key, place = (self.node.graph, op, tuple(inputs), repr(settings)), self._places[self.node]
        value = self._built.get(key)
        # One that is in no graph was drafted for a near miss.
        if value is None or producer(value).graph is None or self._places[value.producer()] > place:
            is_size = (dtype or result_type(op, inputs, settings)) in (INT32, INT64)
            value = self._built[key] = super().add(
                op, *inputs, name="size" if is_size else None, dtype=dtype, **settings
            )
            self._places[value.producer()] = place
            self.shapes.learn(producer(value))
            self.declare(value, self.shapes[value])
        return value

    def new(self, op: str, *inputs: Operand, **settings: Any) -> ir.Value:
        """A node of its own, whose shape is not worked out."""
        return super().add(op, *inputs, **settings)

    def declare(self, value: ir.Value, dims: Sequence[Dim] | None) -> ir.Value:
        """Give a new value its shape, and return it."""
        self.shapes[value] = dims
        value.shape = None if dims is None else ir.Shape([dim if isinstance(dim, int) else None for dim in dims])
        return value

    def size_in(self, vector: ir.Value) -> Symbolic:
        """The size in a vector of one that `add` has made. Later shapes may be given in terms of it."""
        if vector not in self._sizes:
            self._sizes[vector] = size = self.shapes.name_size(vector)
            self._holders[unknowns(size)[0]] = vector, None
            self._places[vector.producer()] -= 0.25
        return self._sizes[vector]

    def after(self, value: ir.Value) -> Self:
        """It builds in front of a marker that nothing reads, which a sweep removes."""
        marker = producer(Builder.add(super().after(value), "Identity", value, name=value.name))
        self._places[marker] = self._places[value.producer()] + 0.5
        return self.at(marker)

    def vector(self, dims: Sequence[Dim]) -> ir.Value:
        """The sizes as an int64 vector. `sources` must have found them."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(list(dims))
        for value in self.sources(dims) or ():
            if self.shapes[value] == tuple(dims):
                return self.add("Shape", value)
        if len(dims) > 1:
            return self.add("Concat", *(self.vector([dim]) for dim in dims), axis=0)
        parts = []
        for factors, scale in terms(dims[0]):
            values = [self._read(number) for number in factors]
            values += [self.constant([scale])] if scale != 1 or not factors else []
            parts.append(reduce(lambda a, b: self.add("Mul", a, b), values))
        return reduce(lambda a, b: self.add("Add", a, b), parts)

    def _read(self, number: int) -> ir.Value:
        value, axis = self._holders[number]
        if axis is None:
            return value
        return self.size(value, [axis])

    def reshape(self, value: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        while self.shapes[value] != tuple(dims) and op(value.producer()) == "Reshape":
            value = operands(producer(value))[0]
        if self.shapes[value] == tuple(dims):
            return value
        target = reshape_target(self.shapes[value] or (), dims)
        if target.count(-1) > 1:
            return self.declare(self.reshape_exactly(value, self.vector(dims)), dims)
        return self.declare(self.add("Reshape", value, self.vector(target)), dims)

    def slice(self, value: ir.Value, ends: Mapping[int, Dim], step: int = 1) -> ir.Value:
        """The value up to an end on each of some axes. Below opset 10, the ends must be static and the step 1."""
        starts, stops, axes, steps = [0] * len(ends), list(ends.values()), list(ends), [step] * len(ends)
        if self.opset < 10:
            return self.add("Slice", value, starts=starts, ends=stops, axes=axes)
        return self.add("Slice", value, *(self.vector(each) for each in (starts, stops, axes, steps)))


def reshape_target(before: Dims, after: Sequence[Dim]) -> list[int]:
    """A constant target: 0 for a size that is kept, and -1 for each other symbolic one."""
    symbolic = [0 if before[axis : axis + 1] == (dim,) else -1 for axis, dim in enumerate(after)]
    return [dim if isinstance(dim, int) else mark for dim, mark in zip(after, symbolic, strict=True)]
