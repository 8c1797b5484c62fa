"""An activation as one kernel, with the bias before it."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import divide, product
from ...graph.nodes import attribute, op, operands, producer, sole_reader
from ..driver import NearMiss, Rewrite
from .base import Fusion, FusionBuilder, source
from .layout import part, scaling
from .linear import split_bias

SWISH, SPLIT_GELU = "com.microsoft.QuickGelu", "com.microsoft.BiasSplitGelu"
SPLIT_GELU_WIDTHS = (2560, 5120, 6144, 10240, 12288)  # The kernel is compiled for these alone.


class _Biased(NamedTuple):
    name: str
    biased: ir.Value
    parts: tuple[ir.Value, ir.Value]
    covers: list[ir.Node]


class BiasGelu(Fusion[_Biased]):
    kind, roots = "bias and GELU", ("Gelu",)

    def match(self, node: ir.Node) -> _Biased | None:
        name = "com.microsoft.FastGelu" if attribute(node, "approximate") == "tanh" else "com.microsoft.BiasGelu"
        cast = source(node.inputs[0], node, "Cast")
        biased = operands(cast or node)[0]
        parts = split_bias(biased, node, self.builder)
        if parts is None or not self.builder.has(name):
            return None
        return _Biased(name, biased, parts, [producer(biased), *([cast] if cast else []), node])

    def check(self, match: _Biased) -> None:
        self.builder.require_type(match.covers)
        if self.builder.readers.only(match.biased) is not match.covers[-1]:
            raise NearMiss("the sum with the bias is also read elsewhere")

    def rewrite(self, match: _Biased) -> Rewrite:
        last = match.covers[-1]
        result = self.builder.fused(last, match.name, match.parts, self.shapes[match.biased], match.covers)
        return Rewrite({last.outputs[0]: result}, match.name, match.covers)


class _Gated(NamedTuple):
    data: ir.Value
    alpha: float
    covers: list[ir.Node]


class Swish(Fusion[_Gated]):
    """`x * Sigmoid(alpha * x)`: the SiLU of a gated feed-forward, or CLIP's GELU."""

    kind, roots = "SiLU", ("Mul",)

    def match(self, node: ir.Node) -> _Gated | None:
        return swish(node, self.builder) if self.builder.has(SWISH) else None

    def check(self, match: _Gated) -> None:
        self.builder.require_type(match.covers)

    def rewrite(self, match: _Gated) -> Rewrite:
        last, dims = match.covers[-1], self.shapes[match.data]
        result = self.builder.fused(last, SWISH, [match.data], dims, match.covers, alpha=match.alpha)
        return Rewrite({last.outputs[0]: result}, SWISH, match.covers)


def swish(node: ir.Node, builder: FusionBuilder) -> _Gated | None:
    for data, gate in permutations(operands(node)):
        sigmoid = source(gate, node, "Sigmoid")
        if sigmoid is None or builder.readers.only(gate) is not node:
            continue
        scale = None if sigmoid.inputs[0] is data else source(sigmoid.inputs[0], node, "Div", "Mul")
        origin, alpha = (scale and scaling(scale)) or (sigmoid.inputs[0], 1.0)
        if origin is data and builder.shapes[data] == builder.shapes[node.outputs[0]]:
            return _Gated(data, alpha, [*([scale] if scale else []), sigmoid, node])
    return None


class HardSwish(Fusion[list[ir.Node]]):
    kind, roots = "hard swish", ("Mul",)

    def match(self, node: ir.Node) -> list[ir.Node] | None:
        gate = hard_swish_gate(node)
        return [gate, node] if gate is not None and self.builder.has("HardSwish") else None

    def check(self, match: list[ir.Node]) -> None:
        self.builder.require_type(match)

    def rewrite(self, match: list[ir.Node]) -> Rewrite:
        gate, last = match
        result = self.builder.fused(last, "HardSwish", gate.inputs, self.shapes[last.outputs[0]], match)
        return Rewrite({last.outputs[0]: result}, "HardSwish", match)


def hard_swish_gate(node: ir.Node) -> ir.Node | None:
    """The HardSigmoid, if the node is `x * HardSigmoid(x)` with HardSwish's own slope."""
    for data, value in permutations(operands(node)) if op(node) == "Mul" else ():
        gate = source(value, node, "HardSigmoid")
        if gate is not None and gate.inputs[0] is data and sole_reader(value) is node:
            line = attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)
            return gate if np.allclose(line, (1 / 6, 0.5), rtol=5e-6, atol=0) else None
    return None


class _Halves(NamedTuple):
    biased: ir.Value
    parts: tuple[ir.Value, ir.Value]
    covers: list[ir.Node]


class BiasSplitGelu(Fusion[_Halves]):
    """The gated feed-forward of a diffusion model: the first half of a layer's result times the GELU of the second."""

    kind, roots = "bias and gated GELU", ("Gelu",)

    def match(self, node: ir.Node) -> _Halves | None:
        builder, shapes, gate = self.builder, self.shapes, operands(node)[0]
        last, second = builder.readers.only(node.outputs[0]), part(gate, shapes)
        if last is None or op(last) != "Mul" or second is None or attribute(node, "approximate") == "tanh":
            return None
        both, data = second[0], operands(last)[last.inputs[0] is node.outputs[0]]
        dims, parts = builder.dims(both), split_bias(both, node, builder)
        if parts is None or dims[-1] not in SPLIT_GELU_WIDTHS or len(dims) < 3 or not builder.has(SPLIT_GELU):
            return None
        half, axis = divide(dims[-1], 2), len(dims) - 1
        if (part(data, shapes), second) != ((both, axis, 0, 1), (both, axis, half, 1)):
            return None
        if any(shapes[each] != (*dims[:-1], half) for each in (data, gate)):
            return None
        return _Halves(both, parts, [*dict.fromkeys(map(producer, (both, data, gate))), node, last])

    def check(self, match: _Halves) -> None:
        self.builder.require_type(match.covers)
        for value in (value for node in match.covers[:-1] for value in node.outputs):
            if not {*match.covers}.issuperset(self.builder.readers.few(value) or [None]):
                raise NearMiss(f"{value.name} is also read elsewhere")

    def rewrite(self, match: _Halves) -> Rewrite:
        builder, last, (data, bias) = self.builder, match.covers[-1], match.parts
        dims, result_dims = builder.dims(match.biased), builder.dims(last.outputs[0])
        rows = dims[0], product(dims[1:-1])
        inputs = [builder.reshape(data, (*rows, dims[-1]), last), bias]
        result = builder.fused(last, SPLIT_GELU, inputs, (*rows, result_dims[-1]), match.covers)
        return Rewrite({last.outputs[0]: builder.reshape(result, result_dims, last)}, SPLIT_GELU, match.covers)
