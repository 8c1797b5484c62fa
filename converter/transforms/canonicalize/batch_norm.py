"""BatchNormalization at inference is a scale and a shift per channel. They are worked out here, in double."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import FLOAT, array, attribute, is_tensor, op, operands, producer, rank, sole_reader
from ...graph.notes import PARAMETERS_FOLDED
from ..driver import Rewrite
from .base import Canonicalization, made_from
from .layer import layer_behind

# The least that every vendor's library accepts.
_EPSILON = 1e-5


def scale_and_shift(node: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    parameters = operands(node)[1:]
    arrays = [contents.astype(np.float64) for value in parameters if (contents := array(value)) is not None]
    is_training = attribute(node, "training_mode", 0) or any(value.name for value in node.outputs[1:])
    if len(arrays) != 4 or is_training or arrays[0].ndim != 1:
        return None
    if not all(is_tensor(value, FLOAT) for value in (node.outputs[0], *parameters)):
        return None
    gamma, beta, mean, variance = arrays
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, beta - mean * scale


class BatchNormIntoLayer(Canonicalization):
    kind, roots, phase = "BatchNorm into a layer", ("BatchNormalization",), 2

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        x = operands(node)[0]
        move = x.producer() if _brings_features_second(x) and sole_reader(x) is node else None
        layer = layer_behind(operands(move)[0], move) if move else layer_behind(x, node)
        if layer is None or (op(layer.node) == "MatMul") != bool(move) or (line := scale_and_shift(node)) is None:
            return None
        scale, shift = line
        if move and (len(scale) != layer.widths[1] or move.graph is not node.graph):
            return None
        rewrite = self.folded_into(layer, node, scale, shift)
        if move is None:
            return rewrite
        moved = made_from([move], self.builder.copy(move, rewrite.results[node.outputs[0]], *move.inputs[1:]))
        return rewrite._replace(results={node.outputs[0]: moved}, alike=[*rewrite.alike, (x, moved)])


def _brings_features_second(x: ir.Value) -> bool:
    """Whether its axis 1 was the last one of a MatMul's tokens, if it is as long."""
    node = x.producer()
    if node is not None and op(node) == "Transpose":
        order = attribute(node, "perm", ())
        return len(order) > 2 and order[1] == len(order) - 1
    return op(node) in ("Flatten", "Reshape") and rank(x) == 2


class BatchNormStatistics(Canonicalization):
    """Where no layer takes it in, the statistics, which may not fit 16 bits, become 0 and 1."""

    kind, roots, phase = "BatchNorm statistics", ("BatchNormalization",), 2

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if (line := scale_and_shift(node)) is None:
            return None
        (x, *old), (scale, shift) = operands(node), line
        trivial = (scale * np.sqrt(1 + _EPSILON), shift, np.zeros_like(scale), np.ones_like(scale))
        parameters = (
            self.editor.constant(contents.astype(np.float32), f"{value.name}_folded")
            for value, contents in zip(old, trivial, strict=True)
        )
        result = self.builder.copy(node, x, *parameters, epsilon=_EPSILON)
        PARAMETERS_FOLDED.set(producer(result), True)
        return self.folded([node], node, result)
