"""The bias of a layer behind a LayerNorm, as part of its matrix. On its own, it is a kernel and a pass over the result.

A normalised row sums to zero. So for each row `x` of the norm's result, `sum(x / scale)` is the same number,
`sum(shift / scale)`, and a matrix can make any constant from it. That number is usually near 0, where rounding would
swamp it. It is moved by adding a little to every channel, which the layers take out again and a later norm ignores.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph.edit import rms
from ...graph.nodes import attribute, attributes, op, operands, producer, weight
from ...ops import RESHAPES
from ...ops.norms import SKIP_LAYER_NORM
from ..driver import NearMiss, Rewrite
from .base import Fusion, Linear, Phase, is_vector, linear, with_bias

# Within these, the bias is usually rounded about as much as the product beside it.
_MOST_SHIFT = 2  # The root mean square of `shift / scale`.
_MOST_BIAS = 2  # That of the bias, over that of the product.
_LEAST_SCALE = 2.0**-10


class BiasIntoMatrix(Fusion):
    kind, roots = "bias into its matrix", ("LayerNormalization", SKIP_LAYER_NORM)
    phase = Phase.LAST

    def rewrite(self, norm: ir.Node) -> Rewrite | None:
        builder, place = self.builder, 3 if op(norm) == SKIP_LAYER_NORM else 2  # That of the shift.
        rows, layers = self._readers(norm.outputs[0])
        if not any(each.bias for each in layers) or rows[0].dtype != builder.dtype:
            return None
        dims, parameters = builder.dims(rows[0]), [*filter(None, norm.inputs[place - 1 : place + 1])]
        if attribute(norm, "axis", -1) not in (-1, len(dims) - 1):
            return None
        if not all(weight(each) and is_vector(each, dims[-1]) for each in parameters):
            return None
        scale, *given = map(_contents, parameters)
        old_shift = given[0] if given else np.zeros_like(scale)
        shift = _moved(scale, old_shift).astype(builder.dtype.numpy())
        stored = self.editor.constant(shift, f"{rows[0].name}_shift")
        results = self._norm_with(norm, [*norm.inputs[:place], stored, *norm.inputs[place + 1 :]])
        reader = 1 / scale / np.sum(shift / scale)
        biased = partial(_biased_matrix, shift - old_shift, reader)
        for layer in layers:
            _require_small_bias(layer, scale, builder.dtype.max / 2 / np.abs(reader).max())
            last, sources = layer.nodes[-1], [*filter(None, [layer.matrix, layer.bias])]
            inputs = [layer.data, self.editor.derive(biased, sources, f"{layer.matrix.name}_biased")]
            results[last.outputs[0]] = builder.at(last).fused("MatMul", inputs, None, layer.nodes)
        covers = [node for layer in layers for node in layer.nodes]
        return Rewrite(results, "MatMul", covers, shifted=[results[rows[0]], *rows[1:]])

    def _norm_with(self, norm: ir.Node, inputs: Sequence[ir.Value | None]) -> dict[ir.Value, ir.Value]:
        """A copy on other inputs: its result for each of the norm's."""
        first = self.builder.fused(op(norm), inputs, None, [norm], outputs=len(norm.outputs), **attributes(norm))
        producer(first).domain = norm.domain  # A composite stays one.
        pairs = list(zip(norm.outputs, producer(first).outputs, strict=True))
        for skipped in (new for old, new in pairs if not old.name):
            skipped.name = ""
        return {old: new for old, new in pairs if old.name}

    def _readers(self, result: ir.Value) -> tuple[list[ir.Value], list[Linear]]:
        """The tensors that hold the norm's rows, and the layers on them: none, if a reader would see the change."""
        rows, layers = [result], list[Linear]()
        for value in rows:
            if (nodes := self.builder.readers.few(value)) is None:
                return rows, []
            for node in nodes:
                if self._keeps_rows(node, value):
                    rows.append(node.outputs[0])
                elif (layer := self._layer(node, value)) is not None:
                    layers.append(layer)
                elif not _ignores_shift(node, value):
                    return rows, []
        return rows, layers

    def _keeps_rows(self, node: ir.Node, value: ir.Value) -> bool:
        before, after = self.shapes[value], self.shapes[node.outputs[0]]
        if not before or not after or before[-1] != after[-1]:
            return False
        if op(node) == "Transpose":
            return list(attribute(node, "perm", ()))[-1:] == [len(after) - 1]
        return op(node) in RESHAPES

    def _layer(self, node: ir.Node, value: ir.Value) -> Linear | None:
        if op(node) != "MatMul" or not self.builder.readers.is_private(operands(node)[1]):
            return None
        layer = linear(with_bias(node.outputs[0], self.builder)[0], node, self.builder)
        return layer if layer and layer.data is value else None


def _ignores_shift(node: ir.Node, value: ir.Value) -> bool:
    """Whether it normalises a sum of which the value is a term, and returns nothing else."""
    if op(node) != SKIP_LAYER_NORM or value in node.inputs[2:]:
        return False
    return not any(each.uses() or each.is_graph_output() for each in node.outputs[1:])


def _contents(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy().astype(np.float64)


def _moved(scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """The shift plus the number that brings `sum(shift / scale)` to the length of a normalised row."""
    with np.errstate(all="ignore"):
        moved = shift + (math.sqrt(len(scale)) - np.sum(shift / scale)) / np.sum(1 / scale)
        if not (np.abs(scale).min() >= _LEAST_SCALE and rms(moved / scale) <= _MOST_SHIFT):
            raise NearMiss("the norm's scale is too small beside its shift")
    return moved


def _require_small_bias(layer: Linear, scale: np.ndarray, most: float) -> None:
    """Its error is the same for all columns of a row, so a product of two such rows would add it up."""
    if layer.bias is not None:
        bias, squares = _contents(layer.bias), np.square(scale) @ np.square(_contents(layer.matrix))
        if not (rms(bias) <= _MOST_BIAS * math.sqrt(squares.mean()) and np.abs(bias).max() <= most):
            raise NearMiss("the bias is large beside the product")


def _biased_matrix(added: np.ndarray, reader: np.ndarray, matrix: np.ndarray, *bias: np.ndarray) -> np.ndarray:
    """`added` is in each row too, and a row times `reader` is 1."""
    wide = matrix.astype(np.float32)
    constant = sum(each.astype(np.float32) for each in bias) - added.astype(np.float32) @ wide
    return wide + np.outer(reader.astype(np.float32), constant)
