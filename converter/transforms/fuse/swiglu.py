"""A gated feed-forward's two projections as one product, whose halves one kernel gates."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, operands
from ..driver import NearMiss, Rewrite
from .activation import SWISH
from .base import Fusion, source
from .linear import Linear, linear

SWIGLU = "com.microsoft.SwiGLU"


class _FeedForward(NamedTuple):
    gate: Linear
    up: Linear
    activation: ir.Node
    product: ir.Node

    @property
    def nodes(self) -> list[ir.Node]:
        return [*self.gate.nodes, *self.up.nodes, self.activation, self.product]


class SwiGlu(Fusion[_FeedForward]):
    """`SiLU(x @ gate) * (x @ up)`, after the SiLU has become one op."""

    kind, roots = "gated feed-forward", ("Mul",)

    def match(self, node: ir.Node) -> _FeedForward | None:
        builder = self.builder
        for activated, other in permutations(operands(node)):
            activation = source(activated, node, SWISH)
            if activation is None or not builder.has(SWIGLU):
                continue
            gate, up = (linear(value, node, builder) for value in (operands(activation)[0], other))
            if gate is not None and up is not None and gate.data is up.data and gate.matrix is not up.matrix:
                return _FeedForward(gate, up, activation, node)
        return None

    def check(self, match: _FeedForward) -> None:
        builder, gate, up = self.builder, match.gate, match.up
        builder.require_type(match.nodes)
        if builder.dims(gate.matrix) != builder.dims(up.matrix) or (gate.bias is None) != (up.bias is None):
            raise NearMiss("its two projections differ in their width or their bias")
        for value in (gate.matrix, up.matrix, *(node.outputs[0] for node in match.nodes[:-1])):
            if builder.readers.only(value) is None or not builder.readers.is_private(value):
                raise NearMiss(f"{value.name} is also read elsewhere")

    def rewrite(self, match: _FeedForward) -> Rewrite:
        builder, (gate, up, activation, last) = self.builder, match
        both = builder.add(last, "MatMul", gate.data, self._joined(gate.matrix, up.matrix))
        if gate.bias is not None and up.bias is not None:
            both = builder.add(last, "Add", both, self._joined(gate.bias, up.bias))
        dims, alpha = self.shapes[last.outputs[0]], attribute(activation, "alpha", 1.702)
        result = builder.fused(last, SWIGLU, [both], dims, match.nodes, activation_alpha=alpha)
        return Rewrite({last.outputs[0]: result}, SWIGLU, match.nodes)

    def _joined(self, gate: ir.Value, up: ir.Value) -> ir.Value:
        *depth, width = (size for size in self.builder.dims(gate) if isinstance(size, int))
        return self.builder.editor.derive(
            lambda *arrays: np.concatenate(arrays, -1), [gate, up], f"{gate.name}_gate_up", shape=[*depth, 2 * width]
        )
