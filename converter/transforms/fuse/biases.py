"""A layer's bias is a kernel of its own. The op that adds a residual to the layer's result can add the bias too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import Dims, product
from ...graph.nodes import attribute, attributes, op, operand, operands, rank, weight
from ...ops import RESHAPES, without_cpu_kernel
from ..driver import Rewrite
from .base import Fusion, FusionBuilder, is_vector, source
from .linear import split_bias

BIAS_ADD, NHWC_CONV = "com.microsoft.BiasAdd", "com.microsoft.NhwcConv"
BIAS_ADD_WIDTHS = (320, 640, 1280)  # The kernel is compiled for these alone.


class Biased(NamedTuple):
    """A tensor, and a constant along its last axis that can be taken out of it."""

    value: ir.Value
    bias: ir.Value | None = None
    maker: ir.Node | None = None
    """The Add or the layer that adds it."""

    def bare(self, before: ir.Node, builder: FusionBuilder) -> ir.Value:
        if (maker := self.maker) is None:
            return self.value
        if op(maker) == "Add":
            result = operands(maker)[maker.inputs[0] is self.bias]
        else:
            dims = builder.dims(maker.outputs[0])  # In the old layer's place, so that its sizes can be read as early.
            result = builder.fused(maker, op(maker), maker.inputs[:2], dims, [maker], **attributes(maker))
        return builder.reshape(result, builder.dims(self.value), before)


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
        bias = operand(layer, 2) if attribute(layer, "beta", 1) == 1 and builder.editor.opset >= 11 else None
    else:
        _, bias = split_bias(inner, reader, builder) or (None, None)
    is_whole = weight(bias) is not None and is_vector(bias, width) and (builder.shapes[inner] or (0,))[-1] == width
    return Biased(value, bias, inner.producer()) if is_whole else Biased(value)


def total_bias(parts: Sequence[Biased], builder: FusionBuilder) -> ir.Value | None:
    biases = [each.bias for each in parts if each.bias is not None]
    if len(biases) < 2:
        return next(iter(biases), None)
    return builder.editor.derive(lambda a, b: a.astype(np.float32) + b, biases, f"{biases[0].name}_sum")


class _Residual(NamedTuple):
    add: ir.Node
    parts: list[Biased]
    dims: Dims


class BiasAdd(Fusion[_Residual]):
    kind, roots = "bias and residual", ("Add",)

    def __init__(self, builder: FusionBuilder) -> None:
        super().__init__(builder)
        self._is_gpu_only = bool(without_cpu_kernel(builder.editor.model))

    def match(self, node: ir.Node) -> _Residual | None:
        dims, sides = self.shapes[node.outputs[0]], operands(node)
        if not dims or len(dims) < 3 or dims[-1] not in BIAS_ADD_WIDTHS or not self.builder.has(BIAS_ADD):
            return None
        # The op does not run on the CPU, so it comes only into a model that has others of that kind.
        if not self._is_gpu_only or any(weight(each) or self.shapes[each] != dims for each in sides):
            return None
        parts = [biased(each, node, self.builder) for each in sides]
        return _Residual(node, parts, dims) if any(each.bias for each in parts) else None

    def check(self, match: _Residual) -> None:
        self.builder.require_type([match.add])

    def rewrite(self, match: _Residual) -> Rewrite:
        (add, parts, dims), builder = match, self.builder
        flat = (dims[0], product(dims[1:-1]), dims[-1])
        data, skip = (builder.reshape(each.bare(add, builder), flat, add) for each in parts)
        covers = [*(each.maker for each in parts if each.maker and op(each.maker) == "Add"), add]
        result = builder.fused(add, BIAS_ADD, [data, total_bias(parts, builder), skip], flat, covers)
        return Rewrite({add.outputs[0]: builder.reshape(result, dims, add)}, BIAS_ADD, covers)


class SharedBias(Fusion[list[ir.Node]]):
    """Two convolutions whose results are added need one bias between them."""

    kind, roots, is_reported = "shared bias", ("Add",), False

    def match(self, node: ir.Node) -> list[ir.Node] | None:
        sides = (source(each, node, "Conv") for each in operands(node) if self.builder.readers.only(each) is node)
        layers = [each for each in sides if each is not None and weight(operand(each, 2))]
        forms = {(rank(each.inputs[1]), self.shapes[each.inputs[2]]) for each in layers}
        return [*layers, node] if len({*layers}) == 2 and len(forms) == 1 else None

    def check(self, match: list[ir.Node]) -> None:
        self.builder.require_type(match)

    def rewrite(self, match: list[ir.Node]) -> Rewrite:
        (first, second, add), builder = match, self.builder
        bias = total_bias([Biased(each.outputs[0], each.inputs[2]) for each in (first, second)], builder)
        sides = (
            builder.fused(
                each, "Conv", [*each.inputs[:2], own], self.shapes[each.outputs[0]], [each], **attributes(each)
            )
            for each, own in ((first, None), (second, bias))
        )
        return Rewrite({add.outputs[0]: builder.fused(add, "Add", list(sides), self.shapes[add.outputs[0]], [add])})


class CancelledBias(Fusion[ir.Node]):
    """An instance norm subtracts each channel's mean, and with it the bias of the convolution before it."""

    kind, roots = "bias before a norm", ("Conv", "ConvTranspose")

    def match(self, node: ir.Node) -> ir.Node | None:
        result = node.outputs[0]
        norm = self.builder.readers.only(result) if operand(node, 2) is not None else None
        if norm is None or result in norm.inputs[1:] or any(value.name for value in norm.outputs[1:]):
            return None
        count = rank(result) or 0
        is_over_pixels = op(norm) == "LayerNormalization" and count and attribute(norm, "axis", -1) % count >= 2
        return node if is_over_pixels or op(norm) == "InstanceNormalization" else None

    def check(self, match: ir.Node) -> None:
        self.builder.require_type([match])

    def rewrite(self, match: ir.Node) -> Rewrite:
        return Rewrite({match.outputs[0]: self.builder.editor.copy(match, *match.inputs[:2])}, op(match), [match])
