"""Ops that the target lacks, in ops that it has."""

from collections.abc import Callable
from functools import reduce

import onnx_ir as ir

from ...graph.nodes import FLOAT, attribute, is_tensor, op, rank
from ..driver import NearMiss
from .base import BOOL, Respelling, Speller

INT64 = ir.DataType.INT64


def _is_nan(add: Speller) -> ir.Value:
    if add.editor.opset < 11:
        raise NearMiss("Equal takes floats from opset 11")
    return add("Not", add("Equal", add.x, add.x, dtype=BOOL))


def _is_inf(add: Speller) -> ir.Value:
    """In 16 bits the largest finite number is another, so the planner keeps these comparisons in fp32."""
    largest = float(FLOAT.max)
    sides = (("detect_positive", "Greater", largest), ("detect_negative", "Less", -largest))
    tests = [
        add(name, add.x, add.number(bound), dtype=BOOL) for flag, name, bound in sides if attribute(add.node, flag, 1)
    ]
    return reduce(lambda a, b: add("Or", a, b), tests or [add("Less", add.x, add.x, dtype=BOOL)])


def _size(add: Speller) -> ir.Value:
    return add.reduce("ReduceProd", add("Shape", add.x, dtype=INT64), [0], keepdims=0)


def _shrink(add: Speller) -> ir.Value:
    x, bound, bias = add.x, attribute(add.node, "lambd", 0.5), add.number(attribute(add.node, "bias", 0.0))
    above = add(
        "Where", add("Greater", x, add.number(bound), dtype=BOOL), add("Sub", x, bias), add.number(0), dtype=FLOAT
    )
    return add("Where", add("Less", x, add.number(-bound), dtype=BOOL), add("Add", x, bias), above, dtype=FLOAT)


def _global_lp_pool(add: Speller) -> ir.Value:
    if (count := rank(add.x)) is None:
        raise NearMiss("its rank is not known")
    power = attribute(add.node, "p", 2)
    total = add.reduce("ReduceSum", add("Pow", add("Abs", add.x), add.number(power)), list(range(2, count)))
    return add("Pow", total, add.number(1 / power))


def _mean_variance_normalization(add: Speller) -> ir.Value:
    axes = list(attribute(add.node, "axes", (0, 2, 3)))
    centred = add("Sub", add.x, add.reduce("ReduceMean", add.x, axes))
    deviation = add("Sqrt", add.reduce("ReduceMean", add("Mul", centred, centred), axes))
    return add("Div", centred, add("Add", deviation, add.number(1e-9)))


def _hardmax(add: Speller) -> ir.Value:
    """The first of the largest: the one at which the running count of them is 1."""
    if add.editor.opset < 13:
        raise NearMiss("before opset 13 it flattens its input")
    axis = attribute(add.node, "axis", -1)
    is_top = add("Equal", add.x, add.reduce("ReduceMax", add.x, [axis]), dtype=BOOL)
    count = add("CumSum", add("Cast", is_top, dtype=INT64, to=INT64), add.editor.integers(axis))
    is_first = add("And", is_top, add("Equal", count, add.editor.integers(1), dtype=BOOL))
    return add("Cast", is_first, dtype=FLOAT, to=FLOAT)


_SPELLINGS: dict[str, Callable[[Speller], ir.Value]] = {
    "GlobalLpPool": _global_lp_pool,
    "Hardmax": _hardmax,
    "IsInf": _is_inf,
    "IsNaN": _is_nan,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "Mish": lambda add: add("Mul", add.x, add("Tanh", add("Softplus", add.x))),
    "Shrink": _shrink,
    "Size": _size,
}


class MissingOp(Respelling):
    kind, roots = "missing op", tuple(_SPELLINGS)

    def match(self, node: ir.Node) -> ir.Node | None:
        is_missing = not self.kernels.has_kernel(op(node), self.editor.opset, {})
        return node if is_missing and (op(node) == "Size" or is_tensor(node.inputs[0], FLOAT)) else None

    def spell(self, speller: Speller) -> ir.Value:
        return _SPELLINGS[op(speller.node)](speller)
