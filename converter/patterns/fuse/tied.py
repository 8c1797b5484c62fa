"""An output matrix that is the embedding table again, transposed, reads that table and is not stored."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import op, operands, walk, weight
from ..driver import Rewrite
from .base import Fusion, FusionBuilder
from .padding import ALIGNED, FOLDED

_SMALL = 1 << 10  # Elements.


class _Tie(NamedTuple):
    node: ir.Node
    table: ir.Value


class TiedWeight(Fusion[_Tie]):
    kind, roots = "tied weight", ("MatMul",)

    def __init__(self, builder: FusionBuilder) -> None:
        super().__init__(builder)
        self._tables: dict[object, dict[ir.Value, None]] = defaultdict(dict)
        for table in (operands(node)[0] for node in walk(builder.editor.model.graph) if op(node) == "Gather"):
            if (tensor := weight(table)) is not None and len(tensor.shape) == 2 and tensor.size > _SMALL:
                self._tables[tensor.dtype, tensor.shape.numpy()[::-1]][table] = None
        self._twin = cache(self._find)

    def _find(self, matrix: ir.Value) -> ir.Value | None:
        tensor = weight(matrix)
        if tensor is None or (tensor.nbytes > FOLDED and tensor.shape.numpy()[-1] % ALIGNED):
            return None
        tables = self._tables.get((tensor.dtype, tensor.shape.numpy()), ())
        return next(
            (each for each in tables if (own := weight(each)) and np.array_equal(own.numpy().T, tensor.numpy())), None
        )

    def match(self, node: ir.Node) -> _Tie | None:
        table = self._twin(operands(node)[1]) if self.shapes[node.outputs[0]] else None
        return None if table is None or table.graph is not self.builder.editor.model.graph else _Tie(node, table)

    def rewrite(self, match: _Tie) -> Rewrite:
        (node, table), builder = match, self.builder
        data, (width, depth) = operands(node)[0], builder.dims(table)
        if isinstance(width, int) and width % ALIGNED:
            # The runtime transposes it when it loads the model, and then it can be padded.
            result = builder.editor.copy(node, data, builder.add(node, "Transpose", table, perm=[1, 0]))
        else:
            rows = builder.add(node, "Reshape", data, builder.constant([-1, depth]))
            # Before opset 11, Gemm needs a bias.
            zero = [builder.constant([0], table.dtype or builder.dtype)] * (builder.editor.opset < 11)
            product = builder.add(node, "Gemm", rows, table, *zero, transB=1)
            result = builder.add(node, "Reshape", product, builder.vector(builder.dims(node.outputs[0]), node))
        return Rewrite({node.outputs[0]: result}, "tied weight", [node])
