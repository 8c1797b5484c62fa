"""Standard ops that some target lacks."""

from functools import reduce

import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import FLOAT, INT64, rank
from .activations import coarse_softplus
from .base import Decomposer, define, rounded_factors


def _is_nan(g: Decomposer) -> list[ir.Value]:
    if g.opset < 11:
        raise NearMiss("Equal takes floats from opset 11")
    return [g.add("Not", g.add("Equal", g.x, g.x))]


def _is_inf(g: Decomposer) -> list[ir.Value]:
    """In 16 bits the largest finite number is another, so the planner keeps these comparisons in fp32."""
    sides = (("detect_positive", "Greater", float(FLOAT.max)), ("detect_negative", "Less", float(FLOAT.min)))
    tests = [g.add(name, g.x, bound) for flag, name, bound in sides if g.setting(flag)]
    return [reduce(lambda a, b: g.add("Or", a, b), tests or [g.add("Less", g.x, g.x)])]


def _shrink(g: Decomposer) -> list[ir.Value]:
    bound, bias = g.setting("lambd"), g.setting("bias")
    above = g.add("Where", g.add("Greater", g.x, bound), g.add("Sub", g.x, bias), 0)
    return [g.add("Where", g.add("Less", g.x, -bound), g.add("Add", g.x, bias), above)]


def _global_lp_pool(g: Decomposer) -> list[ir.Value]:
    if (count := rank(g.x)) is None:
        raise NearMiss("its rank is not known")
    total = g.add("ReduceSum", g.add("Pow", g.add("Abs", g.x), g.setting("p")), axes=list(range(2, count)))
    return [g.add("Pow", total, 1 / g.setting("p"))]


def _mean_variance_normalization(g: Decomposer) -> list[ir.Value]:
    axes = list(g.setting("axes", (0, 2, 3)))
    centred = g.add("Sub", g.x, g.add("ReduceMean", g.x, axes=axes))
    deviation = g.add("Sqrt", g.add("ReduceMean", g.add("Mul", centred, centred), axes=axes))
    return [g.add("Div", centred, g.add("Add", deviation, g.setting("epsilon", 1e-9)))]


def _hardmax(g: Decomposer) -> list[ir.Value]:
    """The first of the largest: the one at which the running count of them is 1."""
    if g.opset < 13:
        raise NearMiss("before opset 13 it flattens its input")
    is_top = g.add("Equal", g.x, g.add("ReduceMax", g.x, axes=[g.setting("axis")]))
    count = g.add("CumSum", g.cast(is_top, INT64), g.setting("axis"))
    return [g.cast(g.add("And", is_top, g.add("Equal", count, 1)), FLOAT)]


_ROUNDINGS = {"Mish": lambda g: [g.add("Mul", g.x, g.add("Tanh", coarse_softplus(g)))], "Shrink": rounded_factors}
OFTEN_MISSING = tuple(
    define(name, is_fused=False, decompose=decompose, emulate=_ROUNDINGS.get(name))
    for name, decompose in {
        "GlobalLpPool": _global_lp_pool,
        "Hardmax": _hardmax,
        "IsInf": _is_inf,
        "IsNaN": _is_nan,
        "MeanVarianceNormalization": _mean_variance_normalization,
        "Mish": lambda g: [g.add("Mul", g.x, g.add("Tanh", g.add("Softplus", g.x)))],
        "Shrink": _shrink,
        "Size": lambda g: [g.add("ReduceProd", g.add("Shape", g.x), axes=[0], keepdims=0)],
    }.items()
)
