"""A layer as a Gemm on flattened rows, with its weights transposed.

WebGPU's shader for that form adds up four products at a time, which halves the error of a 16-bit sum at no cost, and it
adds the bias too. A sum that is still too long is split among several Gemms, each of which adds the one before it.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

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
_ROW_BY_ROW = (*ELEMENTWISE, BIAS_GELU, FAST_GELU, "Add", "Cast", "HardSwish", "Mul")


class _Rows(NamedTuple):
    matrix: ir.Value
    like: ir.Value
    """The tensor whose leading axes were flattened."""
    like_width: int


class GemmRows(Pattern):
    """What works row by row between two layers stays flat, since the CPU would have to compute its shape."""

    kind, roots = "Gemm rows", ("Gemm", "MatMul", *_ROW_BY_ROW)

    def prepare(self) -> None:
        self._rows: dict[ir.Value, _Rows] = {}
        self._widths: dict[ir.Value, int] = {}
        self._parts: dict[tuple[ir.Value, int], ir.Value] = {}

    def rewrite(self, node: ir.Node) -> Rewrite | ir.Value | None:
        if self.builder.opset < ALLOWZERO_SINCE or not (node.outputs[0].uses() or node.outputs[0].is_graph_output()):
            return None
        if op(node) == "MatMul":
            return self._layer(node)
        return self._gemm(node) if op(node) == "Gemm" else self._row_by_row(node)

    def _gemm(self, node: ir.Node) -> ir.Value | None:
        data, matrix = operands(node)[:2]
        is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        if not is_plain or not _gains(matrix, is_transposed := bool(attribute(node, "transB"))):
            return None
        if is_transposed and list(matrix.shape or ())[1] <= _LONGEST:  # type: ignore[operator]
            return None
        return self._product(data, matrix, operand(node, 2), is_transposed=is_transposed)

    def _layer(self, node: ir.Node) -> Rewrite | None:
        (data, matrix), result = operands(node), node.outputs[0]
        sizes = [each for each in matrix.shape or () if isinstance(each, int) and each > 0]
        if len(sizes) != 2 or rank(matrix) != 2 or (rank(data) or 0) < 2:
            return None
        (depth, width), add, covers, bias = sizes, sole_reader(result), [node], None
        if add is not None and op(add) == "Add" and add.graph is node.graph:
            vector = other_operand(add, result)
            if (tensor := weight(vector)) is not None and tuple(tensor.shape.numpy()) == (width,):
                covers, bias = [node, add], vector
        if not (_gains(matrix) or (bias is not None and (WIDENED.of(node) or result.dtype == FLOAT16))):
            return None
        rows = self._rows.get(data)
        if rows is None:
            flat = data if rank(data) == 2 else self.builder.add("Reshape", data, [-1, depth])
            rows = self._rows[data] = _Rows(flat, data, depth)
        elif rows.matrix.graph is not node.graph:
            rows = rows._replace(matrix=self.builder.add("Reshape", data, [-1, depth]))
        if _gains(matrix):
            product = self._product(rows.matrix, matrix, bias)
        else:
            product = self.builder.add("Gemm", rows.matrix, matrix, bias)
        ORIGINS.set(producer(product), stands_for(*covers))
        restored = self._restored(rows._replace(matrix=product), width)
        return Rewrite({covers[-1].outputs[0]: restored})

    def _product(
        self, data: ir.Value, matrix: ir.Value, bias: ir.Value | None, *, is_transposed: bool = False
    ) -> ir.Value:
        assert matrix.const_value is not None
        depth, width = matrix.const_value.shape.numpy()[:: -1 if is_transposed else 1]
        count = 1 if depth <= _LONGEST else min(-(-depth // _PART), _MOST_PARTS)
        sizes = [(depth // _GROUP + index) // count * _GROUP for index in range(count)]
        pieces = [data]
        if count > 1:
            pieces = list(producer(self.builder.add("Split", data, axis=1, split=sizes, outputs=count)).outputs)
        total = bias
        for index, piece in enumerate(pieces):
            columns = slice(sum(sizes[:index]), sum(sizes[: index + 1]))

            def part(contents: np.ndarray, columns: slice = columns) -> np.ndarray:
                return (contents if is_transposed else contents.T)[:, columns]

            if (matrix, index) not in self._parts:
                name, shape = f"{matrix.name}_rows", [width, sizes[index]]
                self._parts[matrix, index] = self.editor.derive(part, [matrix], name, shape=shape)
            total = self.builder.add("Gemm", piece, self._parts[matrix, index], *filter(None, [total]), transB=1)
        assert total is not None
        return total

    def _row_by_row(self, node: ir.Node) -> ir.Value | None:
        computed = [value for value in operands(node) if weight(value) is None]
        if not computed or not all(value in self._widths and value.graph is node.graph for value in computed):
            return None
        first, width = self._rows[computed[0]], self._widths[computed[0]]
        if any((self._rows[value].like, self._widths[value]) != (first.like, width) for value in computed):
            return None
        constants = (list(value.shape or ()) for value in operands(node) if value not in computed)
        if width == first.like_width or any(shape not in ([], [1], [width]) for shape in constants):
            return None
        inputs = (self._rows[value].matrix if value in computed else value for value in node.inputs)  # type: ignore[index]
        return self._restored(first._replace(matrix=self.builder.copy(node, *inputs)), width)

    def _restored(self, rows: _Rows, width: int) -> ir.Value:
        builder, like = self.builder, rows.like
        if rank(like) == 2:
            return rows.matrix
        leading = [each if isinstance(each, int) and each > 0 else -1 for each in (self.shapes[like] or [0] * 3)[:-1]]
        if leading.count(-1) <= 1:
            target = builder.constant([*leading, width])
        elif width == rows.like_width:
            target = builder.add("Shape", like)
        else:
            target = builder.add("Concat", builder.add("Slice", builder.add("Shape", like), [0], [-1]), [width], axis=0)
        result = builder.add("Reshape", rows.matrix, target, **({} if weight(target) else {"allowzero": 1}))
        self._rows[result], self._widths[result] = rows, width
        return result


def _gains(matrix: ir.Value, is_transposed: bool = False) -> bool:
    """Whether it is a 16-bit weight whose sums go in fours, and that would not be stored twice."""
    tensor = weight(matrix)
    if tensor is None or tensor.dtype != FLOAT16 or len(tensor.shape) != 2 or not tensor.size:
        return False
    is_own = all(
        op(node) in ("Gemm", "MatMul") and index == 1 and bool(attribute(node, "transB")) == is_transposed
        for node, index in matrix.uses()
    )
    return is_own and tensor.shape.numpy()[is_transposed] % _GROUP == 0
