"""A constant scale or shift, one number or one for each channel, goes into the weights of the layer beside it."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from ...analysis.flow import Readers, downstream
from ...graph.edit import rms
from ...graph.nodes import (
    affine,
    array,
    attribute,
    attributes,
    op,
    operands,
    rank,
    readers,
    sole_reader,
    weight,
)
from ...ops import MOVEMENT
from ..driver import NearMiss, Rewrite
from .base import Canonicalization, made_from
from .batch_norm import scale_and_shift
from .layer import Layer, is_padded, layer_at, layer_behind, per_channel

_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_BATCH_NORM = "BatchNormalization"
_GATES = ("HardSigmoid", "Sigmoid")
_ACTIVATIONS = (*_GATES, "Clip", "Elu", "Gelu", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Tanh")
_BOUNDED = (*_ACTIVATIONS, "Log")
# Past these, a node may have to stay fp32 by itself, and would take the layer with it.
_LARGEST_SCALE, _LARGEST_SHIFT = 256, 1024
_SMALL_SCALE = 2.0**-6  # Below this the weights are read, to see that they stay normal numbers in fp16.
_SMALLEST_NORMAL = 2.0**-14
_LONGEST = 4


class _Affine(Canonicalization):
    def prepare(self) -> None:
        self._readers = Readers()
        self._left: Counter[ir.Value] = Counter()  # For each weight: the replaced layers that still read it.

    def require_safe(self, nodes: list[ir.Node], layer: Layer, scale: np.ndarray, shift: np.ndarray) -> None:
        if any(node in self.guarded() for node in nodes if node not in layer.nodes):
            raise NearMiss("a safety rule keeps its arithmetic in fp32")
        if np.abs(scale).max() > _LARGEST_SCALE or np.abs(shift).max() > _LARGEST_SHIFT:
            raise NearMiss("its scale or shift is large")
        if (scale != 1).any() and len(self._readers.few(layer.kernel) or ()) != 1 + self._left[layer.kernel]:
            raise NearMiss("its weights would be stored twice")
        typical = rms(scale)
        if typical < _SMALL_SCALE and typical * rms(layer.tensor.numpy()) < _SMALLEST_NORMAL:
            raise NearMiss("the scaled weights would lose digits in 16 bits")


class AffineAfterLayer(_Affine):
    kind, roots, phase = "scale after a layer", _ARITHMETIC, 2

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        x = _variable(node)
        if x is None or (layer := layer_behind(x, node)) is None:
            return None
        if (line := _line(node, x, layer.widths[1], layer.trailing)) is None:
            return None
        scale, shift = line
        if layer.bias is None and op(node) in ("Add", "Sub") and op(layer.node) == "MatMul":
            return None  # It is the bias.
        if op(node) in ("Div", "Mul") and np.ptp(scale) == 0 and _feeds_attention(node):
            return None  # Its kernel takes the scale for nothing, and some kernels take only the usual one.
        self.require_safe([*layer.nodes, node], layer, scale, shift)
        rewrite = self.folded_into(layer, node, scale, shift)
        self._left[layer.kernel] += 1
        return rewrite


class AffineBeforeLayer(_Affine):
    """Only after an activation or a Log. An input or a sum may need the scale to fit 16 bits."""

    kind, roots, phase = "scale before a layer", ("Conv", "Gemm", "MatMul"), 3

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if (layer := layer_at(node)) is None or attribute(node, "transA"):
            return None
        x, nodes, scale, shift = operands(node)[0], [node], np.ones(layer.widths[0]), np.zeros(layer.widths[0])
        while len(nodes) <= _LONGEST and (step := x.producer()) is not None and sole_reader(x) is nodes[0]:
            source = _variable(step) if step.graph is node.graph else None
            # A constant for each channel may be what gives the tensor its channels.
            if source is None or source.shape != x.shape or x.shape is None:
                break
            if (line := _line(step, source, len(scale), layer.trailing)) is None:
                break
            x, nodes, scale, shift = source, [step, *nodes], scale * line[0], shift + scale * line[1]
        keeps_shift = shift.any() and not _takes_shift(node)
        launches = len(nodes) - 1 + sum(op(each) == _BATCH_NORM for each in nodes)  # That is a Mul and an Add.
        if launches <= keeps_shift or not _is_activation(x.producer()):
            return None
        if keeps_shift and (np.abs(shift) > np.abs(scale) * _LARGEST_SHIFT).any():
            return None
        self.require_safe(nodes, layer, scale, shift)
        bias = layer.offsets()
        if keeps_shift:
            early = np.divide(shift, scale, out=np.zeros_like(shift), where=shift != 0)
            early = early[:1].reshape(()) if np.ptp(early) == 0 else early.reshape(-1, *[1] * layer.trailing)
            addend = self.editor.constant(early.astype(np.float32), "shift")
            x = made_from(nodes[:-1], self.builder.add("Add", x, addend, shape=x.shape))
        elif shift.any():
            bias = bias + layer.response(shift)
        result = layer.rebuilt(self.builder, x, scale, bias, of_result=False)
        return self.folded([node, *nodes[:-1]], node, result)  # It goes by the layer's name.


class NormScaleIntoLayer(_Affine):
    """A norm, a Relu and a layer: positive scales pass through the Relu. The norm's Mul is then a launch less."""

    kind, roots, phase, is_optional = "norm's scale into a layer", ("Conv", "Gemm"), 3, True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        relu = _only_for(node, "LeakyRelu", "Relu")
        norm = relu and _only_for(relu, _BATCH_NORM, "InstanceNormalization")
        if relu is None or norm is None or (layer := layer_at(node)) is None or attribute(node, "transA"):
            return None
        x, *given = operands(norm)
        scale, shift = (scale_and_shift(norm) or (None, None)) if op(norm) == _BATCH_NORM else map(array, given)
        if scale is None or shift is None or len(scale) != layer.widths[0] or (scale == 1).all():
            return None
        # A small scale may be what makes the norm's input fit 16 bits.
        if not ((scale >= _SMALL_SCALE) & (np.abs(shift) <= scale * _LARGEST_SHIFT)).all():
            return None
        nodes, add, early = [node, norm, relu], self.builder.add, (shift / scale).astype(np.float32)
        self.require_safe(nodes, layer, scale, shift)
        if op(norm) == _BATCH_NORM:
            x = add("Add", x, self.editor.constant(early.reshape(-1, *[1] * layer.trailing), "shift"))
        else:
            parameters = (self.editor.constant(each, "norm_parameter") for each in (np.ones_like(early), early))
            x = add(op(norm), x, *parameters, **attributes(norm))
        x.shape = norm.outputs[0].shape
        x = made_from([relu], add(op(relu), made_from([norm], x), shape=x.shape, **attributes(relu)))
        result = layer.rebuilt(self.builder, x, scale, layer.offsets(), of_result=False)
        rewrite = self.folded(nodes, node, result)
        made_from([node], result)  # The norm and the Relu keep nodes of their own.
        return rewrite._replace(alike=[(each.outputs[0], x) for each in (norm, relu)])


def _only_for(reader: ir.Node, *ops: str) -> ir.Node | None:
    """What makes the reader's first input, if it is one of these ops and nothing else reads it."""
    node = (x := operands(reader)[0]).producer()
    is_found = node is not None and op(node) in ops and node.graph is reader.graph
    return node if is_found and sole_reader(x) is reader else None


def _variable(node: ir.Node) -> ir.Value | None:
    """The operand of arithmetic with a constant."""
    if op(node) == _BATCH_NORM:
        return operands(node)[0]
    found = [value for value in operands(node) if weight(value) is None] if op(node) in _ARITHMETIC else []
    return found[0] if len(found) == 1 else None


def _line(node: ir.Node, x: ir.Value, channels: int, trailing: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the shift that the node gives each channel of x."""
    if op(node) == _BATCH_NORM:
        line = scale_and_shift(node) if rank(x) == trailing + 2 else None
        return line if line and len(line[0]) == channels and np.isfinite(line).all() else None
    found = affine(node, lambda constant: per_channel(constant, channels, trailing, x))
    return found and (np.zeros(channels) + found[1], np.zeros(channels) + found[2])


def _takes_shift(node: ir.Node) -> bool:
    """Padding is not shifted, and a MatMul has no bias."""
    return op(node) != "MatMul" and not is_padded(node)


def _is_activation(node: ir.Node | None) -> bool:
    is_gated = node is not None and op(node) == "Mul" and any(op(each.producer()) in _GATES for each in operands(node))
    return is_gated or op(node) in _BOUNDED


def _feeds_attention(node: ir.Node) -> bool:
    moves = downstream(node.outputs, lambda each: op(each) in MOVEMENT - {"Concat", "Where"})
    ends = (reader for each in (node, *moves) for value in each.outputs for reader in readers(value))
    return any(op(each) in ("Einsum", "MatMul") and not any(map(weight, each.inputs)) for each in ends)
