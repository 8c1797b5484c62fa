"""Standard ops that some target lacks, or whose kernel keeps something in 16 bits inside."""

from functools import reduce

import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import FLOAT, INT64, attributes, op, rank
from .base import Decomposer, define

# These round their running sum at each step, which the emulation does not.
UNEMULATED = ("CumSum",)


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
    return [g.add("Div", centred, g.add("Add", deviation, 1e-9))]


def _hardmax(g: Decomposer) -> list[ir.Value]:
    """The first of the largest: the one at which the running count of them is 1."""
    if g.opset < 13:
        raise NearMiss("before opset 13 it flattens its input")
    is_top = g.add("Equal", g.x, g.add("ReduceMax", g.x, axes=[g.setting("axis")]))
    count = g.add("CumSum", g.cast(is_top, INT64), g.setting("axis"))
    return [g.cast(g.add("And", is_top, g.add("Equal", count, 1)), FLOAT)]


def _sum_first(g: Decomposer) -> list[ir.Value]:
    """The sum is stored before it is divided or its log is taken, and a mean's divisor has 16 bits too."""
    total = g.watched(g.add("ReduceSum", *g.node.inputs, **attributes(g.node)), "sum")
    if op(g.node) == "ReduceMean":
        whole, results = (g.cast(g.add("Size", each), FLOAT) for each in (g.x, total))
        g.watched(g.add("Div", whole, g.add("Max", results, 1)), "count")
    return []


OFTEN_MISSING = tuple(
    define(name, is_fused=False, decompose=decompose)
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
define("ReduceLogSum", is_fused=False, emulate=_sum_first)
define("ReduceMean", is_fused=False, emulate=_sum_first)
