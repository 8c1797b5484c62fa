"""GELU and its kin, with the bias that comes before."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..graph.nodes import FLOAT
from .base import Decomposer, define, last_size, with_width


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
    if by_tanh or g.stores != ir.DataType.BFLOAT16:  # That kernel takes the normal distribution's integral whole.
        squashed = g.stored(squashed)
    return g.cast(g.add("Mul", g.add("Mul", x, 0.5), g.add("Add", squashed, 1)), g.dtype)


def _gelu(g: Decomposer, x: ir.Value, approximate: str = "none") -> ir.Value:
    """For a target it stays one node until the last stage."""
    return plain_gelu(g, x, approximate) if g.kernels is None else g.composite("Gelu", x, approximate=approximate)


def _bias_gelu(name: str, approximate: str) -> str:
    """A modelled kernel stores the sum, and the Erf or Tanh before it adds 1 to that."""

    def write(g: Decomposer) -> list[ir.Value]:
        return [_gelu(g, g.plus(*g.inputs(2)), approximate)]

    return define(name, decompose=write, emulate=write)


def swish(g: Decomposer, x: ir.Value, alpha: float = 1) -> ir.Value:
    return g.add("Mul", x, g.add("Sigmoid", g.times(x, alpha)))


def coarse_sigmoid(g: Decomposer, x: ir.Value) -> ir.Value:
    """A kernel that adds exp(-|x|) to 1 in 16 bits moves in the steps that numbers have just above 1."""
    return g.add("Sub", g.stored(g.add("Add", g.add("Sigmoid", x), 1)), 1)


def coarse_swish(g: Decomposer) -> list[ir.Value]:
    return [g.add("Mul", g.x, coarse_sigmoid(g, g.times(g.x, g.setting("alpha"))))]


def coarse_softplus(g: Decomposer) -> ir.Value:
    """The exponential is added to 1 before the logarithm is taken, which loses the tail."""
    total = g.stored(g.add("Add", g.add("Exp", g.add("Neg", g.add("Abs", g.x))), 1))
    return g.add("Add", g.add("Relu", g.x), g.add("Log", total))


def _split_gelu(g: Decomposer) -> list[ir.Value]:
    data, gate = g.parts(g.plus(*g.inputs(2)), 2)
    return [g.add("Mul", data, _gelu(g, gate))]


def _swiglu(g: Decomposer) -> list[ir.Value]:
    gate, up = g.inputs(2)
    if up is None:
        gate, up = g.parts(gate, 2)
    if (limit := g.setting("limit")) > 0:
        gate, up = g.add("Min", gate, limit), g.add("Max", g.add("Min", up, limit), -limit)
    activated, beta = swish(g, gate, g.setting("activation_alpha")), g.setting("activation_beta")
    if g.setting("round_activation"):
        activated = g.stored(activated)
    return [g.add("Mul", activated, g.add("Add", up, beta) if beta else up)]


def _gated_width(node: ir.Node, inputs: Sequence[Any]) -> Any:
    return inputs[0][-1] if any(node.inputs[1:2]) else last_size(inputs[0], 2)


GELU = _bias_gelu("com.microsoft.Gelu", "none")
BIAS_GELU = _bias_gelu("com.microsoft.BiasGelu", "none")
FAST_GELU = _bias_gelu("com.microsoft.FastGelu", "tanh")
QUICK_GELU = define(
    "com.microsoft.QuickGelu", decompose=lambda g: [swish(g, g.x, g.setting("alpha"))], emulate=coarse_swish
)
BIAS_SOFTMAX = define("com.microsoft.BiasSoftmax")
BIAS_ADD = define("com.microsoft.BiasAdd", decompose=lambda g: [g.plus(*g.inputs(3))], runs_on_cpu=False)
BIAS_SPLIT_GELU = define(
    "com.microsoft.BiasSplitGelu",
    shapes=with_width(lambda node, inputs: last_size(inputs[0], 2)),
    decompose=_split_gelu,
    runs_on_cpu=False,
)
SWIGLU = define("com.microsoft.SwiGLU", shapes=with_width(_gated_width), decompose=_swiglu, runs_on_cpu=False)
