"""GELU and its kin, with the bias that comes before."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..graph.nodes import FLOAT, producer
from .base import Decomposer, Decomposition, define, last_size, with_width


def plain_gelu(g: Decomposer, x: ir.Value, approximate: str) -> ir.Value:
    by_tanh = approximate == "tanh"
    if not g.has("Tanh" if by_tanh else "Erf", "Add", "Mul", "Div"):
        x = g.cast(x, FLOAT)
    if by_tanh:
        # If x * x overflows, Tanh still gives the right sign.
        slope = g.add("Add", g.add("Mul", g.add("Mul", x, x), 0.044715), 1)
        squashed = g.add("Tanh", g.add("Mul", g.add("Mul", x, math.sqrt(2 / math.pi)), slope))
    else:
        squashed = g.add("Erf", g.add("Div", x, math.sqrt(2)))
    return g.cast(g.add("Mul", g.add("Mul", x, 0.5), g.add("Add", squashed, 1)), g.dtype)


def _gelu(g: Decomposer, x: ir.Value, approximate: str = "none") -> ir.Value:
    """For a target it stays one node until the last stage."""
    return plain_gelu(g, x, approximate) if g.kernels is None else g.composite("Gelu", x, approximate=approximate)


def _bias_gelu(approximate: str) -> Decomposition:
    return lambda g: [_gelu(g, g.plus(*g.inputs(2)), approximate)]


def swish(g: Decomposer, x: ir.Value, alpha: float = 1) -> ir.Value:
    return g.add("Mul", x, g.add("Sigmoid", g.times(x, alpha)))


def _halves(g: Decomposer, value: ir.Value) -> Sequence[ir.Value]:
    return producer(g.add("Split", value, axis=-1, outputs=2)).outputs


def _split_gelu(g: Decomposer) -> list[ir.Value]:
    data, gate = _halves(g, g.plus(*g.inputs(2)))
    return [g.add("Mul", data, _gelu(g, gate))]


def _swiglu(g: Decomposer) -> list[ir.Value]:
    gate, up = g.inputs(2)
    if up is None:
        gate, up = _halves(g, gate)
    if (limit := g.setting("limit")) > 0:
        gate, up = g.add("Min", gate, limit), g.add("Max", g.add("Min", up, limit), -limit)
    activated, beta = swish(g, gate, g.setting("activation_alpha")), g.setting("activation_beta")
    if g.setting("round_activation"):
        activated = g.stored(activated)
    return [g.add("Mul", activated, g.add("Add", up, beta) if beta else up)]


def _gated_width(node: ir.Node, inputs: Sequence[Any]) -> Any:
    return inputs[0][-1] if any(node.inputs[1:2]) else last_size(inputs[0], 2)


GELU = define("com.microsoft.Gelu", decompose=_bias_gelu("none"))
BIAS_GELU = define("com.microsoft.BiasGelu", decompose=_bias_gelu("none"))
FAST_GELU = define("com.microsoft.FastGelu", decompose=_bias_gelu("tanh"))
QUICK_GELU = define("com.microsoft.QuickGelu", decompose=lambda g: [swish(g, g.x, g.setting("alpha"))])
BIAS_SOFTMAX = define("com.microsoft.BiasSoftmax")
BIAS_ADD = define("com.microsoft.BiasAdd", decompose=lambda g: [g.plus(*g.inputs(3))], runs_on_cpu=False)
BIAS_SPLIT_GELU = define(
    "com.microsoft.BiasSplitGelu",
    shapes=with_width(lambda node, inputs: last_size(inputs[0], 2)),
    decompose=_split_gelu,
    runs_on_cpu=False,
)
SWIGLU = define("com.microsoft.SwiGLU", shapes=with_width(_gated_width), decompose=_swiglu, runs_on_cpu=False)
