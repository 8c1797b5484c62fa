"""A layer that computes in fp32 from weights that are stored in 16 bits. The runtime casts them once, as it loads."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import FLOAT, TYPE_NAMES, is_tensor, op, operands, weight
from ...graph.notes import WIDENED
from ...ops import LAYERS
from ..driver import Rewrite
from .base import Fusion, Phase


class LowWeights(Fusion):
    kind, roots = "16-bit weights", LAYERS
    phase = Phase.LAST

    def prepare(self) -> None:
        self._stored: dict[ir.Value, ir.Value] = {}

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        data, matrix, *rest = operands(node)
        if not (is_tensor(matrix, FLOAT) and weight(matrix)) or not all(map(WIDENED.of, matrix.consumers())):
            return None
        if matrix not in self._stored:
            name = f"{matrix.name}_{TYPE_NAMES[self.builder.dtype]}"
            self._stored[matrix] = self.editor.derive(np.asarray, [matrix], name, dtype=self.builder.dtype)
        wide = self.builder.cast(self._stored[matrix], FLOAT)
        return Rewrite({node.outputs[0]: self.builder.copy(node, data, wide, *rest)}, op(node), [node])
