"""A layer as a Gemm on flattened rows, with its weights transposed.

WebGPU's shader for that form adds up four products at a time, which halves the error of a 16-bit sum at no cost, and it
adds the bias too. A sum that is still too long is split among several Gemms, each of which adds the one before it.

The rows must get their axes back with no arithmetic on sizes, which would run on the CPU. So the new shape is a
constant, or that of the input. A feed-forward block stays flat until it is as wide as its input again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.flow import is_plain, upstream
from ...graph.nodes import (
    FLOAT16,
    attribute,
    op,
    operand,
    operands,
    other_operand,
    producer,
    rank,
    sole_reader,
    stands_for,
    walk,
    weight,
)
from ...graph.notes import ORIGINS, WIDENED
from ...ops import ELEMENTWISE
from ...ops.activations import BIAS_GELU, FAST_GELU
from ..driver import Pattern, Rewrite

ALLOWZERO_SINCE = 14
_GROUP = 4
_LONGEST, _PART = 4096, 2048  # A longer sum is half the tolerance off by itself, so it is split into such parts.
_MOST_PARTS = 7  # A shader may bind only eight buffers.
_ROW_BY_ROW = {*ELEMENTWISE, BIAS_GELU, FAST_GELU, "Add", "Cast", "Mul"}
_LARGEST_BLOCK = 16


class _Layer(NamedTuple):
    depth: int
    width: int


class GemmRows(Pattern):
    kind, roots = "Gemm rows", ("Gemm", "MatMul")

    def prepare(self) -> None:
        self._parts: dict[tuple[ir.Value, int], ir.Value] = {}
        self._done: set[ir.Node] = set()
        self._places = {node: place for place, node in enumerate(walk(self.editor.model.graph))}

    def rewrite(self, node: ir.Node) -> Rewrite | ir.Value | None:
        if self.builder.opset < ALLOWZERO_SINCE or node in self._done:
            return None
        if op(node) == "Gemm":
            return self._gemm(node)
        if (layer := _layer(node)) is None or not (_gains(node) or _bias(node)):
            return None
        data, nodes = operands(node)[0], [node]
        leading = [each if isinstance(each, int) and each > 0 else -1 for each in (self.shapes[data] or [0] * 3)[:-1]]
        if rank(data) != 2 and leading.count(-1) > 1 and layer.width != layer.depth:
            nodes = _block(node, layer, self._places)
        if not nodes:
            return None
        result, product = self._on_rows(nodes, data, layer.depth)
        builder = self.builder.after(product)
        if rank(data) != 2 and leading.count(-1) > 1:
            if "Transpose" in map(
                op, upstream([data], lambda each: op(each) != "Reshape" and is_plain(each), operands)
            ):
                # The runtime would push that through the Shape, which takes a Gather on the CPU.
                data = builder.add("Reshape", data, [*[0] * len(leading), layer.depth])
            product = builder.add("Reshape", product, builder.add("Shape", data), allowzero=1)
        elif rank(data) != 2:
            product = builder.add("Reshape", product, [*leading, layer.width])
        self._done.update(nodes)
        return Rewrite({result: product}, alike=[(nodes[-1].outputs[0], product)])

    def _on_rows(self, nodes: list[ir.Node], data: ir.Value, depth: int) -> tuple[ir.Value, ir.Value]:
        """The nodes again, on the rows of `data`. Returns the old result of the last one, and the new."""
        flat = {data: data if rank(data) == 2 else self.builder.add("Reshape", data, [-1, depth])}
        for node in nodes:
            result, inputs = node.outputs[0], [value and flat.get(value, value) for value in node.inputs]
            if result in flat:  # A bias, which its layer has taken.
                continue
            if op(node) != "MatMul":
                flat[result] = self.builder.copy(node, *inputs)
                continue
            add, bias = _bias(node) or (node, None)
            result = add.outputs[0]
            flat[result] = self._product(node, flat[operands(node)[0]], bias)
            ORIGINS.set(producer(flat[result]), stands_for(node, add))
        return result, flat[result]

    def _gemm(self, node: ir.Node) -> ir.Value | None:
        is_usual = not attribute(node, "transA") and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        if not is_usual or (layer := _layer(node)) is None or not _gains(node):
            return None
        if attribute(node, "transB") and layer.depth <= _LONGEST:
            return None
        return self._product(node, operands(node)[0], operand(node, 2))

    def _product(self, node: ir.Node, rows: ir.Value, bias: ir.Value | None) -> ir.Value:
        builder, matrix, layer = self.builder.at(node), operands(node)[1], _layer(node)
        if layer is None or not _gains(node):
            return builder.add("Gemm", rows, matrix, *filter(None, [bias]))
        count = 1 if layer.depth <= _LONGEST else min(-(-layer.depth // _PART), _MOST_PARTS)
        sizes = [(layer.depth // _GROUP + index) // count * _GROUP for index in range(count)]
        pieces = (
            producer(builder.add("Split", rows, axis=1, split=sizes, outputs=count)).outputs if count > 1 else [rows]
        )
        is_transposed, total = attribute(node, "transB"), bias
        for index, piece in enumerate(pieces):
            columns = slice(sum(sizes[:index]), sum(sizes[: index + 1]))

            def part(contents: np.ndarray, columns: slice = columns) -> np.ndarray:
                return (contents if is_transposed else contents.T)[:, columns]

            if (matrix, index) not in self._parts:
                name, shape = f"{matrix.name}_rows", [layer.width, sizes[index]]
                self._parts[matrix, index] = self.editor.derive(part, [matrix], name, shape=shape)
            total = builder.add("Gemm", piece, self._parts[matrix, index], *filter(None, [total]), transB=1)
        assert total is not None
        return total


def _layer(node: ir.Node) -> _Layer | None:
    """If the node is a product with a stored matrix, in 16 bits or from 16-bit weights."""
    matrix = operands(node)[1]
    sizes = [each for each in matrix.shape or () if isinstance(each, int) and each > 0]
    is_stored = (weight(matrix) is not None and matrix.dtype == FLOAT16) or WIDENED.of(node)
    if not is_stored or len(sizes) != 2 or rank(matrix) != 2 or (rank(node.inputs[0]) or 0) < 2:
        return None
    return _Layer(*sizes[:: -1 if attribute(node, "transB") else 1])


def _gains(node: ir.Node) -> bool:
    """Whether its 16-bit sums would go in fours, and its weight would not be stored twice."""
    matrix, layer = operands(node)[1], _layer(node)
    forms = {(op(reader), index, attribute(reader, "transB", 0)) for reader, index in matrix.uses()}
    return layer is not None and matrix.dtype == FLOAT16 and layer.depth % _GROUP == 0 and len(forms) == 1


def _bias(node: ir.Node) -> tuple[ir.Node, ir.Value] | None:
    """The Add that follows a layer, and its vector."""
    add, layer = sole_reader(node.outputs[0]), _layer(node)
    if add is None or layer is None or op(add) != "Add" or add.graph is not node.graph:
        return None
    vector = other_operand(add, node.outputs[0])
    return (add, vector) if weight(vector) is not None and list(vector.shape or ()) == [layer.width] else None


def _block(first: ir.Node, layer: _Layer, places: Mapping[ir.Node, int]) -> list[ir.Node]:
    """A feed-forward block that starts with this layer, in order. Empty if there is none.

    Layers of one width read its input, a few ops work on their results row by row, and a last layer gives that width.
    """
    data, (depth, width), last = operands(first)[0], layer, first
    for _ in range(_LARGEST_BLOCK):
        last = next(iter(last.outputs[0].consumers()), first)
        if op(last) not in _ROW_BY_ROW:
            break
    if op(last) != "MatMul" or last.graph is not first.graph or _layer(last) != (width, depth):
        return []
    inside, pending = {last}, [operands(last)[0]]
    while pending:
        if (node := pending.pop().producer()) is None or node.graph is not first.graph or len(inside) > _LARGEST_BLOCK:
            return []
        is_layer = op(node) == "MatMul" and node.inputs[0] is data and _layer(node) == layer
        constants = [list(value.shape or ()) for value in operands(node) if weight(value) is not None]
        if not is_layer and (op(node) not in _ROW_BY_ROW or any(each not in ([], [1], [width]) for each in constants)):
            return []
        if node not in inside and not is_layer:
            pending += [value for value in operands(node) if weight(value) is None]
        inside.add(node)
    results = [node.outputs[0] for node in inside if node is not last]
    if any(value.is_graph_output() or not inside.issuperset(value.consumers()) for value in results):
        return []
    return sorted(inside, key=places.__getitem__) if min(map(places.__getitem__, inside)) == places[first] else []
