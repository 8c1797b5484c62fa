"""A Conv, Gemm or MatMul with constant weights, and how a scale and a shift for each channel go into them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.nodes import (
    FLOAT,
    array,
    attribute,
    is_tensor,
    op,
    operand,
    operands,
    producer,
    rank,
    sole_reader,
    weight,
)
from ...ops import LAYERS


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    kernel: ir.Value
    tensor: ir.TensorProtocol
    bias: ir.Value | None
    adder: ir.Node | None = None
    """The Add that holds a MatMul's bias."""

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.node, *filter(None, [self.adder])]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    @property
    def trailing(self) -> int:
        """The number of axes after the channels, in its input and its result."""
        return len(self.sizes) - 2

    @property
    def _outputs_first(self) -> bool:
        return op(self.node) == "Conv" or bool(attribute(self.node, "transB", 0))

    @property
    def widths(self) -> tuple[int, int]:
        """The channels of its input and of its result."""
        first, second = self.sizes[0], self.sizes[1] * attribute(self.node, "group", 1)
        return (second, first) if self._outputs_first else (first, second)

    def scaled(self, weights: np.ndarray, scale: np.ndarray, *, of_result: bool) -> np.ndarray:
        if of_result == self._outputs_first:
            return weights * scale.reshape(-1, *[1] * (weights.ndim - 1))
        groups = attribute(self.node, "group", 1)
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weights.shape)

    def response(self, shift: np.ndarray) -> np.ndarray:
        """What a Conv or a Gemm adds to each channel of its result, when its whole input is shifted."""
        terms = self.scaled(self.tensor.numpy(), shift, of_result=False)
        total = terms.reshape(len(terms), -1).sum(1) if self._outputs_first else terms.sum(0)
        return total * attribute(self.node, "alpha", 1.0)

    def offsets(self) -> np.ndarray:
        """The bias of each channel."""
        stored = 0 if (tensor := weight(self.bias)) is None else tensor.numpy().astype(np.float64)
        return np.zeros(self.widths[1]) + np.ravel(stored) * attribute(self.node, "beta", 1.0)

    def rebuilt(
        self, builder: Builder, x: ir.Value, scale: np.ndarray, bias: np.ndarray, *, of_result: bool
    ) -> ir.Value:
        """The layer on `x`, with the channels of its input or its result scaled, and this bias."""
        node, kernel, name = self.node, self.kernel, self.kernel.name
        builder, editor = builder.at(node), builder.editor
        if (scale != 1).any():
            kernel = editor.derive(
                lambda each: self.scaled(each, scale, of_result=of_result), [kernel], f"{name}_folded"
            )
        has_bias = self.bias is not None or bias.any()
        biases = [editor.constant(bias.astype(np.float32), f"{name}_bias")] if has_bias else []
        settings: dict[str, Any] = {name: each for name, each in node.attributes.items() if name != "beta"}
        inside = [] if op(node) == "MatMul" else biases
        result = builder.add(op(node), x, kernel, *inside, shape=node.outputs[0].shape, **settings)
        producer(result).name = node.name
        return result if inside == biases else builder.add("Add", result, *biases)


def is_padded(node: ir.Node) -> bool:
    return any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")


def pads_with_constant(node: ir.Node) -> bool:
    """Whether it is a Pad or a Conv that frames its input, which gives a flat one a contrast."""
    if op(node) == "Pad":
        return attribute(node, "mode", "constant") == "constant"
    return op(node) == "Conv" and is_padded(node)


def layer_at(node: ir.Node | None) -> Layer | None:
    if node is None or op(node) not in LAYERS or not is_tensor(node.outputs[0], FLOAT):
        return None
    kernel, bias = operands(node)[1], operand(node, 2)
    if not all(map(weight, operands(node)[1:])) or rank(bias) not in (None, 0, 1):
        return None
    is_shaped = (rank(kernel) or 0) > 2 if op(node).startswith("Conv") else rank(kernel) == 2
    return Layer(node, kernel, tensor, bias) if is_shaped and (tensor := weight(kernel)) and tensor.size else None


def layer_behind(value: ir.Value, reader: ir.Node) -> Layer | None:
    """The layer whose result is the value, which only `reader` reads."""
    node = value.producer()
    if node is None or node.graph is not reader.graph or sole_reader(value) is not reader:
        return None
    for product, bias in (operands(node), operands(node)[::-1]) if op(node) == "Add" else ():
        is_product = op(product.producer()) == "MatMul" and rank(bias) == 1
        layer = layer_behind(product, node) if is_product else None
        if layer is not None and per_channel(bias, layer.widths[1], 0, product) is not None:
            return replace(layer, bias=bias, adder=node)
    return layer_at(node)


def per_channel(constant: ir.Value, channels: int, trailing: int, beside: ir.Value) -> np.ndarray | None:
    """The constant's number for each channel, if it is finite and varies along no other axis of `beside`."""
    contents = array(constant, channels)
    if contents is None or contents.ndim > (rank(beside) or trailing + 1) or not np.isfinite(contents).all():
        return None
    if contents.size != 1 and not (contents.ndim > trailing and contents.shape[-trailing - 1] == channels):
        return None
    return np.zeros(channels) + contents.ravel() if contents.size else None
