"""An activation as one kernel, with the bias before it."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import divide, product
from ...graph.nodes import attribute, op, operand_orders, operands, other_operand, producer, sole_reader
from ...ops.activations import BIAS_GELU, BIAS_SPLIT_GELU, FAST_GELU, QUICK_GELU, SWIGLU
from ..driver import NearMiss, Rewrite
from .base import Fusion, FusionBuilder, Linear, Phase, linear, source, split_bias
from .layout import part, scaling

SPLIT_GELU_WIDTHS = (2560, 5120, 6144, 10240, 12288)  # The kernel is compiled for these alone.


class BiasGelu(Fusion):
    kind, roots = "bias and GELU", ("Gelu",)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        name = FAST_GELU if attribute(node, "approximate") == "tanh" else BIAS_GELU
        cast = source(node.inputs[0], node, "Cast")
        biased = operands(cast or node)[0]
        if (parts := split_bias(biased, node, self.builder)) is None:
            return None
        is_private = self.builder.readers.only(biased) is node
        rewrite = self.as_one_op([producer(biased), *filter(None, [cast]), node], name, *parts)
        if rewrite is not None and not is_private:
            raise NearMiss("the sum with the bias is also read elsewhere")
        return rewrite


class _Gated(NamedTuple):
    data: ir.Value
    alpha: float
    covers: list[ir.Node]


class Swish(Fusion):
    """`x * Sigmoid(alpha * x)`: the SiLU of a gated feed-forward, or CLIP's GELU."""

    kind, roots = "SiLU", ("Mul",)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        found = swish(node, self.builder)
        return found and self.as_one_op(found.covers, QUICK_GELU, found.data, alpha=found.alpha)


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


class HardSwish(Fusion):
    kind, roots = "hard swish", ("Mul",)
    phase = Phase.FIRST

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        gate = hard_swish_gate(node)
        return None if gate is None else self.as_one_op([gate, node], "HardSwish", *operands(gate))


def hard_swish_gate(node: ir.Node) -> ir.Node | None:
    """The HardSigmoid, if the node is `x * HardSigmoid(x)` with HardSwish's own slope."""
    for data, value in permutations(operands(node)) if op(node) == "Mul" else ():
        gate = source(value, node, "HardSigmoid")
        if gate is not None and gate.inputs[0] is data and sole_reader(value) is node:
            line = attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)
            return gate if np.allclose(line, (1 / 6, 0.5), rtol=5e-6, atol=0) else None
    return None


class BiasSplitGelu(Fusion):
    """The gated feed-forward of a diffusion model: the first half of a layer's result times the GELU of the second."""

    kind, roots = "bias and gated GELU", ("Gelu",)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        builder, shapes, gate = self.builder, self.shapes, operands(node)[0]
        last, second = builder.readers.only(node.outputs[0]), part(gate, shapes)
        if last is None or op(last) != "Mul" or second is None or attribute(node, "approximate") == "tanh":
            return None
        both, data = second[0], other_operand(last, node.outputs[0])
        dims, parts = builder.dims(both), split_bias(both, node, builder)
        if parts is None or dims[-1] not in SPLIT_GELU_WIDTHS or len(dims) < 3 or not builder.has(BIAS_SPLIT_GELU):
            return None
        half, axis = divide(dims[-1], 2), len(dims) - 1
        if (part(data, shapes), second) != ((both, axis, 0, 1), (both, axis, half, 1)):
            return None
        if any(shapes[each] != (*dims[:-1], half) for each in (data, gate)):
            return None
        covers = [*dict.fromkeys(map(producer, (both, data, gate))), node, last]
        builder.require_type(covers)
        builder.require_read_by((value for each in covers[:-1] for value in each.outputs), covers)
        rows = dims[:2] if len(dims) == 3 else (1, product(dims[:-1]))
        builder, result_dims = builder.at(last), builder.dims(last.outputs[0])
        inputs = [builder.reshape(parts[0], (*rows, dims[-1])), parts[1]]
        result = builder.fused(BIAS_SPLIT_GELU, inputs, (*rows, result_dims[-1]), covers)
        return Rewrite({last.outputs[0]: builder.reshape(result, result_dims)}, BIAS_SPLIT_GELU, covers)


class SwiGlu(Fusion):
    """`SiLU(x @ gate) * (x @ up)` as one product, whose halves one kernel gates."""

    kind, roots, absorbs = "gated feed-forward", ("Mul",), Swish.kind
    phase = Phase.AFTER_EPILOGUES
    needs_shared_cache = True  # The op needs ONNX Runtime 1.32, as a shared cache does anyway.

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        for activated, other in operand_orders(node) if self.builder.has(SWIGLU) else ():
            if (activation := source(activated, node, QUICK_GELU)) is None:
                continue
            gate, up = (linear(value, node, self.builder) for value in (operands(activation)[0], other))
            if gate is not None and up is not None and gate.data is up.data and gate.matrix is not up.matrix:
                return self._gated(gate, up, activation)
        return None

    def _gated(self, gate: Linear, up: Linear, activation: ir.Node) -> Rewrite | None:
        builder = self.builder
        covers = [*gate.nodes, *up.nodes, activation, builder.node]
        builder.require_type(covers)
        if builder.dims(gate.matrix) != builder.dims(up.matrix) or (gate.bias is None) != (up.bias is None):
            raise NearMiss("its two projections differ in their width or their bias")
        for value in (gate.matrix, up.matrix, *(node.outputs[0] for node in covers[:-1])):
            if builder.readers.only(value) is None or not builder.readers.is_private(value):
                raise NearMiss(f"{value.name} is also read elsewhere")
        both = builder.add("MatMul", gate.data, self._joined(gate.matrix, up.matrix))
        if gate.bias is not None and up.bias is not None:
            both = builder.add("Add", both, self._joined(gate.bias, up.bias))
        return self.as_one_op(covers, SWIGLU, both, activation_alpha=attribute(activation, "alpha", 1.702))

    def _joined(self, gate: ir.Value, up: ir.Value) -> ir.Value:
        *depth, width = (size for size in self.builder.dims(gate) if isinstance(size, int))
        return self.editor.derive(
            lambda *arrays: np.concatenate(arrays, -1), [gate, up], f"{gate.name}_gate_up", shape=[*depth, 2 * width]
        )
