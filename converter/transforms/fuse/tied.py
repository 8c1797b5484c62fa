"""An output matrix that is the embedding table again, transposed, reads that table and is not stored."""

from collections import defaultdict
from functools import cache

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ...graph.nodes import op, operands, walk, weight
from ..driver import Rewrite
from .base import Fusion, Phase
from .padding import ALIGNED, FOLDED

_SMALL = 1 << 10  # Elements.
_ROWS = 1 << 10  # That are compared at a time.
_FACTORS = [2.0**power for power in sorted(range(-12, 13), key=abs)]


class TiedWeight(Fusion):
    kind, roots = "tied weight", ("MatMul",)
    phase = Phase.FIRST

    def prepare(self) -> None:
        self._tables: dict[object, dict[ir.Value, None]] = defaultdict(dict)
        for table in (operands(node)[0] for node in walk(self.editor.model.graph) if op(node) == "Gather"):
            tensor = weight(table)
            if tensor and tensor.dtype.is_floating_point() and len(tensor.shape) == 2 and tensor.size > _SMALL:
                self._tables[tensor.dtype, tensor.shape.numpy()[::-1]][table] = None
        self._twin = cache(self._find)

    def _find(self, matrix: ir.Value) -> tuple[ir.Value, float] | None:
        """The table, and the matrix over the table: rescaling may have divided either by a power of two."""
        tensor = weight(matrix)
        if tensor is None or (tensor.nbytes > FOLDED and tensor.shape.numpy()[-1] % ALIGNED):
            return None
        for table in self._tables.get((tensor.dtype, tensor.shape.numpy()), ()):
            factor = _factor(own.numpy(), tensor.numpy().T) if (own := weight(table)) else None
            if factor == 1 or (factor and not tensor.shape.numpy()[-1] % ALIGNED):  # Gemm takes it for nothing.
                return table, factor
        return None

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        twin = self._twin(operands(node)[1]) if self.shapes[node.outputs[0]] else None
        if twin is None or twin[0].graph is not self.editor.model.graph:
            return None
        (table, factor), builder = twin, self.builder
        data, (width, depth) = operands(node)[0], builder.dims(table)
        if isinstance(width, int) and width % ALIGNED:
            # The runtime transposes it when it loads the model, and then it can be padded.
            result = builder.copy(node, data, builder.add("Transpose", table, perm=[1, 0]))
        else:
            rows = builder.add("Reshape", data, builder.constant([-1, depth]))
            # Before opset 11, Gemm needs a bias.
            zero = [builder.constant([0], table.dtype or builder.dtype)] if builder.opset < 11 else []
            product = builder.add("Gemm", rows, table, *zero, transB=1, alpha=factor)
            result = builder.reshape_exactly(product, builder.vector(builder.dims(node.outputs[0])))
        return Rewrite({node.outputs[0]: result}, "tied weight", [node])


def _factor(table: np.ndarray, matrix: np.ndarray) -> float | None:
    """The smaller of the two may have lost the last digit of its subnormal numbers."""
    step = float(ml_dtypes.finfo(table.dtype).smallest_subnormal)

    def fits(factor: float, rows: slice) -> bool:
        first, second = (each[rows].astype(np.float32) for each in (table, matrix))
        return np.allclose(first * factor, second, rtol=0, atol=(factor != 1) * max(factor, 1) * step)

    pieces = [slice(start, start + _ROWS) for start in range(0, len(table), _ROWS)]
    return next((factor for factor in _FACTORS if all(fits(factor, rows) for rows in pieces)), None)
