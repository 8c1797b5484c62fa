"""BatchNormalization at inference is a scale and a shift per channel. They are worked out here, in double."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...graph.nodes import FLOAT, array, attribute, is_tensor, op, operands, producer
from ...graph.notes import EXCLUDED, PARAMETERS_FOLDED, PINNED
from ..driver import Rewrite
from .base import Fold, Region
from .layer import Layer, layer_behind

# The least that every vendor's library accepts.
_EPSILON = 1e-5


@dataclass(frozen=True)
class _Affine(Region):
    scale: np.ndarray
    shift: np.ndarray
    layer: Layer | None = None


def _affine(node: ir.Node) -> _Affine | None:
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
        return _Affine([node], node, scale, beta - mean * scale)


class BatchNormIntoLayer(Fold[_Affine]):
    kind, roots, turn = "BatchNorm into a layer", ("BatchNormalization",), 2

    def match(self, node: ir.Node) -> _Affine | None:
        layer = layer_behind(operands(node)[0], node)
        if layer is None or op(layer.node) == "MatMul":
            return None
        found = _affine(node)
        return found and replace(found, nodes=[*layer.nodes, node], layer=layer)

    def is_chosen(self, node: ir.Node) -> bool:
        """The layer stays the op that it was, so a choice about that op still holds."""
        return PINNED.of(node) if op(node) == "BatchNormalization" else bool(EXCLUDED.of(node))

    def rewrite(self, match: _Affine) -> Rewrite:
        layer = match.layer
        assert layer is not None
        x, bias = operands(layer.node)[0], layer.offsets() * match.scale + match.shift
        return self.folded(match, layer.rebuilt(self.editor, x, match.scale, bias, of_result=True), layer.nodes)


class BatchNormStatistics(Fold[_Affine]):
    """Where no layer takes it in, the statistics, which may not fit 16 bits, become 0 and 1."""

    kind, roots, turn = "BatchNorm statistics", ("BatchNormalization",), 2

    def match(self, node: ir.Node) -> _Affine | None:
        return _affine(node)

    def rewrite(self, match: _Affine) -> Rewrite:
        (x, *old), scale = operands(match.last), match.scale
        trivial = (scale * np.sqrt(1 + _EPSILON), match.shift, np.zeros_like(scale), np.ones_like(scale))
        parameters = (
            self.editor.constant(contents.astype(np.float32), f"{value.name}_folded")
            for value, contents in zip(old, trivial, strict=True)
        )
        result = self.editor.copy(match.last, x, *parameters, epsilon=_EPSILON)
        PARAMETERS_FOLDED.set(producer(result), True)
        return self.folded(match, result)
