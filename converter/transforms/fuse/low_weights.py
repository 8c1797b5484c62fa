"""A layer or a lookup in fp32, of weights that are stored in 16 bits. The runtime casts them once, as it loads."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import FLOAT, TYPE_NAMES, is_tensor, rank, weight
from ...graph.notes import WIDENED
from ...ops import LAYERS
from ..driver import Rewrite
from .base import Fusion, Phase


class LowWeights(Fusion):
    kind, roots = "16-bit weights", (*LAYERS, "Einsum", "Gather")
    phase = Phase.LAST

    def prepare(self) -> None:
        self._stored: dict[ir.Value, ir.Value] = {}

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        inputs = [self._through_16_bits(each) if each and _may_be_low(each) else each for each in node.inputs]
        if inputs == list(node.inputs):
            return None
        return Rewrite({node.outputs[0]: self.builder.copy(node, *inputs)}, "16-bit weight", [node])

    def _through_16_bits(self, matrix: ir.Value) -> ir.Value:
        if matrix not in self._stored:
            name = f"{matrix.name}_{TYPE_NAMES[self.builder.dtype]}"
            self._stored[matrix] = self.editor.derive(np.asarray, [matrix], name, dtype=self.builder.dtype)
        return self.builder.cast(self._stored[matrix], FLOAT)


def _may_be_low(value: ir.Value) -> bool:
    is_matrix = is_tensor(value, FLOAT) and weight(value) is not None and (rank(value) or 0) > 1
    return is_matrix and all(map(WIDENED.of, value.consumers()))
