"""A layer or a lookup in fp32, of weights that are stored in 16 bits. The runtime casts them once, as it loads."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import FLOAT, TYPE_NAMES, is_tensor, operands, producer, rank, weight
from ...graph.notes import WIDENED
from ...ops import LAYERS, RECURRENT
from ..driver import Rewrite
from .base import Fusion, Phase


class LowWeights(Fusion):
    kind, roots = "16-bit weights", (*LAYERS, *RECURRENT, "Einsum", "Gather")
    phase = Phase.LAST

    def prepare(self) -> None:
        self._stored: dict[ir.Value, ir.Value] = {}

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if not self.builder.has("Cast"):
            return None
        inputs = [self._through_16_bits(each) if each and _may_be_low(each) else each for each in node.inputs]
        if inputs == list(node.inputs):
            return None
        twin = producer(self.builder.copy(node, *inputs))
        twin.resize_outputs(len(node.outputs))
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.name, new.type = old.name and self.editor.name(old.name), old.type
        results = {old: new for old, new in zip(node.outputs, twin.outputs, strict=True) if old.name}
        return Rewrite(results, "16-bit weight", [node])

    def _through_16_bits(self, matrix: ir.Value) -> ir.Value:
        if matrix not in self._stored:
            name = f"{matrix.name}_{TYPE_NAMES[self.builder.dtype]}"
            self._stored[matrix] = self.editor.derive(np.asarray, [matrix], name, dtype=self.builder.dtype)
        return self.builder.cast(self._stored[matrix], FLOAT)


def matrices(node: ir.Node) -> list[ir.TensorProtocol]:
    """The weights of a node that would be stored so."""
    return [value.const_value for value in operands(node) if value.const_value is not None and _is_matrix(value)]


def _is_matrix(value: ir.Value) -> bool:
    return is_tensor(value, FLOAT) and weight(value) is not None and (rank(value) or 0) > 1


def _may_be_low(value: ir.Value) -> bool:
    return _is_matrix(value) and all(map(WIDENED.of, value.consumers()))
