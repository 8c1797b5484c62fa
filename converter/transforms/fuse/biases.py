"""A layer's bias is a kernel of its own. The op that adds a residual to the layer's result can add the bias too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import product
from ...graph.nodes import attribute, attributes, op, operand, operands, other_operand, rank, weight
from ...ops import RESHAPES, without_cpu_kernel
from ...ops.activations import BIAS_ADD
from ...ops.layers import NHWC_CONV
from ..driver import Rewrite
from .base import Fusion, FusionBuilder, Phase, is_vector, source, split_bias

BIAS_ADD_WIDTHS = (320, 640, 1280)  # The kernel is compiled for these alone.


class Biased(NamedTuple):
    """A tensor, and a constant along its last axis that can be taken out of it."""

    value: ir.Value
    bias: ir.Value | None = None
    maker: ir.Node | None = None
    """The Add or the layer that adds it."""

    def bare(self, builder: FusionBuilder) -> ir.Value:
        if (maker := self.maker) is None:
            return self.value
        if op(maker) == "Add":
            result = other_operand(maker, self.bias)
        else:
            dims = builder.dims(maker.outputs[0])  # In the old layer's place, so that its sizes can be read as early.
            result = builder.at(maker).fused(op(maker), maker.inputs[:2], dims, [maker], **attributes(maker))
        return builder.reshape(result, builder.dims(self.value))


def biased(value: ir.Value, reader: ir.Node, builder: FusionBuilder, *, may_be_shared: bool = False) -> Biased:
    """With no bias, unless `reader` alone reads the value. It is found through reshapes that keep the width."""
    inner, width = value, builder.dims(value)[-1]
    while may_be_shared or builder.readers.is_private(inner):
        if (move := source(inner, reader, *RESHAPES)) is None:
            break
        inner, may_be_shared = operands(move)[0], False
    else:
        return Biased(value)
    if (layer := source(inner, reader, "Gemm", NHWC_CONV)) is not None:
        bias = operand(layer, 2) if attribute(layer, "beta", 1) == 1 and builder.opset >= 11 else None
    else:
        _, bias = split_bias(inner, reader, builder) or (None, None)
    is_whole = weight(bias) is not None and is_vector(bias, width) and (builder.shapes[inner] or (0,))[-1] == width
    return Biased(value, bias, inner.producer()) if is_whole else Biased(value)


def total_bias(parts: Sequence[Biased], builder: FusionBuilder) -> ir.Value | None:
    biases = [each.bias for each in parts if each.bias is not None]
    if len(biases) < 2:
        return next(iter(biases), None)
    return builder.editor.derive(lambda a, b: a.astype(np.float32) + b, biases, f"{biases[0].name}_sum")


class BiasAdd(Fusion):
    kind, roots = "bias and residual", ("Add",)
    phase = Phase.AFTER_EPILOGUES

    def prepare(self) -> None:
        self._is_gpu_only = bool(without_cpu_kernel(self.editor.model))

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        dims, sides = self.shapes[node.outputs[0]], operands(node)
        if not dims or len(dims) < 3 or dims[-1] not in BIAS_ADD_WIDTHS or not self.builder.has(BIAS_ADD):
            return None
        # The op does not run on the CPU, so it comes only into a model that has others of that kind.
        if not self._is_gpu_only or any(weight(each) or self.shapes[each] != dims for each in sides):
            return None
        builder, parts = self.builder, [biased(each, node, self.builder) for each in sides]
        if not any(each.bias for each in parts):
            return None
        builder.require_type([node])
        flat = (dims[0], product(dims[1:-1]), dims[-1])
        data, skip = (builder.reshape(each.bare(builder), flat) for each in parts)
        covers = [*(each.maker for each in parts if each.maker and op(each.maker) == "Add"), node]
        result = builder.fused(BIAS_ADD, [data, total_bias(parts, builder), skip], flat, covers)
        return Rewrite({node.outputs[0]: builder.reshape(result, dims)}, BIAS_ADD, covers)


class SharedBias(Fusion):
    """Two layers whose results are added need one bias between them, as beside a ResNet's or GPT-NeoX's residual."""

    kind, roots, is_reported = "shared bias", ("Add",), False
    phase = Phase.FIRST

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        return self._of_convolutions(node) or self._of_products(node)

    def _of_products(self, node: ir.Node) -> Rewrite | None:
        builder, dims, sides = self.builder, self.shapes[node.outputs[0]], operands(node)
        if not dims or any(self.shapes[each] != dims for each in sides) or node.outputs[0].dtype != builder.dtype:
            return None
        parts = [biased(each, node, builder) for each in sides]
        if any(op(each.maker) != "Add" for each in parts):
            return None
        covers = [*filter(None, (each.maker for each in parts)), node]
        total = builder.fused("Add", [each.bare(builder) for each in parts], dims, [node])
        return Rewrite({node.outputs[0]: builder.fused("Add", [total, total_bias(parts, builder)], dims, covers)})

    def _of_convolutions(self, node: ir.Node) -> Rewrite | None:
        sides = (source(each, node, "Conv") for each in operands(node) if self.builder.readers.only(each) is node)
        layers = [each for each in sides if each is not None and weight(operand(each, 2))]
        forms = {(rank(each.inputs[1]), self.shapes[each.inputs[2]]) for each in layers}
        if len({*layers}) != 2 or len(forms) != 1:
            return None
        builder, results = self.builder, []
        builder.require_type([*layers, node])
        total = total_bias([Biased(each.outputs[0], each.inputs[2]) for each in layers], builder)
        for layer, bias in zip(layers, (None, total), strict=True):
            inputs, dims = [*layer.inputs[:2], bias], self.shapes[layer.outputs[0]]
            results.append(builder.at(layer).fused("Conv", inputs, dims, [layer], **attributes(layer)))
        return Rewrite({node.outputs[0]: builder.fused("Add", results, self.shapes[node.outputs[0]], [node])})


class CancelledBias(Fusion):
    """An instance norm subtracts each channel's mean, and with it the bias of the convolution before it."""

    kind, roots = "bias before a norm", ("Conv", "ConvTranspose")
    phase = Phase.BEFORE_LAYOUT

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        result = node.outputs[0]
        norm = self.builder.readers.only(result) if operand(node, 2) is not None else None
        if norm is None or result in norm.inputs[1:] or any(value.name for value in norm.outputs[1:]):
            return None
        count = rank(result) or 0
        is_over_pixels = op(norm) == "LayerNormalization" and count and attribute(norm, "axis", -1) % count >= 2
        if not is_over_pixels and op(norm) != "InstanceNormalization":
            return None
        self.builder.require_type([node])
        bare = self.builder.copy(node, *node.inputs[:2])
        return Rewrite({result: bare}, op(node), [node], shifted=[bare])
