"""The tensors whose padding may be NaN or infinite, which a factor of zero does not hide.

Padding that is a copy of a real entry is as finite as that. Where it is made from a mask, a length or a position, it
may hold what no real entry does. There each op that is not finite everywhere must be shown to get no such number.
"""

import math
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from ...graph.nodes import (
    BOOL,
    FLOAT,
    TYPE_NAMES,
    array,
    attribute,
    label,
    op,
    operand,
    operands,
    scalar,
    squared,
    weight,
)
from ...ops import BIAS_INPUT, MOVEMENT, NORMS
from ...ops.attention import ATTENTION
from ..fills import CARRIERS, FillFinder, floor_of
from ..flow import downstream
from .entries import Entries


class Sign(IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2

    @classmethod
    def of(cls, numbers: np.ndarray | float) -> "Sign":
        if np.all(numbers > 0):
            return cls.POSITIVE
        return cls.NOT_NEGATIVE if np.all(numbers >= 0) else cls.ANY


# By op: the input that must have a sign, and that sign.
_DOMAINS = {
    "Div": (1, Sign.POSITIVE),
    "Log": (0, Sign.POSITIVE),
    "Mod": (1, Sign.POSITIVE),
    "Reciprocal": (0, Sign.POSITIVE),
    "Sqrt": (0, Sign.NOT_NEGATIVE),
}
_NEVER_SURE = ("Acos", "Acosh", "Asin", "Atanh", "Cosh", "ReduceLogSum", "ReduceProd", "Sinh")
_NOT_NEGATIVE = ("Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu", "Sigmoid", "Softmax", "Softplus")
_KEEP_SIGN = (MOVEMENT - {"Pad", "Trilu"}) | {
    *("Cast", "CumSum", "Div", "Min", "Mul", "Pow", "Reciprocal", "Sqrt"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
}
_JOINING = ("Add", "Concat", "Div", "Max", "Min", "Mul", "Where")  # The others take their data from one input.
_TAKE_FILLS = {*CARRIERS, *BIAS_INPUT, "Clip", "Exp", "HardSigmoid", "ReduceMax", "Relu", "Sigmoid", "Softmax", "Tanh"}
_DEEPEST = 16  # Nodes.


class Nans:
    def __init__(self, entries: Entries) -> None:
        self._entries, self._fills, self._causes = entries, FillFinder(), dict[ir.Value, str]()
        counts = (node.outputs[0] for node in entries.shapes.model.graph if op(node) in ("CumSum", "Range"))
        starts = [*entries.contract.masks, *entries.contract.lengths, *counts]
        self._no_copies = {*starts, *(each for node in downstream(starts) for each in node.outputs)}

    def learn(self, node: ir.Node, result: ir.Value) -> None:
        """For each result that has padding, in the graph's order."""
        if result.dtype is not None and not result.dtype.is_floating_point():
            return
        if cause := self.read_by(node):
            self._causes[result] = cause
        elif self._leaves_domain(node) or self._computes_with_fill(node) or self._has_empty_row(node):
            self._causes[result] = label(node)

    def read_by(self, node: ir.Node) -> str | None:
        """The label of a node that may have put NaN into the padding of one of this node's inputs."""
        return next(filter(None, map(self._causes.get, operands(node))), None)

    def _is_unusual(self, value: ir.Value) -> bool:
        return value in self._no_copies and bool(self._entries.layouts.get(value))

    def _leaves_domain(self, node: ir.Node) -> bool:
        if op(node) in _DOMAINS:
            index, least = _DOMAINS[op(node)]
            return self._is_unusual(value := operands(node)[index]) and self._sign(value) < least
        if not any(map(self._is_unusual, operands(node))):
            return False
        if op(node) == "Exp":
            maker = operands(node)[0].producer()
            is_negative = maker is not None and op(maker) == "Neg" and self._sign(operands(maker)[0])
            return not is_negative and op(maker) not in ("Sigmoid", "Tanh")
        if op(node) != "Pow":
            return op(node) in _NEVER_SURE or (op(node) in NORMS and attribute(node, "epsilon") == 0)
        if (power := scalar(operand(node, 1))) is None:
            return True
        least = Sign.POSITIVE if power < 0 else Sign.ANY if power.is_integer() else Sign.NOT_NEGATIVE
        return self._sign(operands(node)[0]) < least

    def _computes_with_fill(self, node: ir.Node) -> bool:
        """Whether it does more than carry or squash a mask's fill that is infinite, or whose square would be."""
        is_product = op(node) == "Mul" and not any(map(weight, node.inputs))
        if op(node) in _TAKE_FILLS and not is_product:
            return False
        for value in (each for each in operands(node) if self._is_unusual(each) and each.dtype in TYPE_NAMES):
            fills, largest = self._fills.of(value), float((value.dtype or FLOAT).max)
            is_harmless = is_product and squared(node) is None and not fills.has_infinite
            if not is_harmless and max(fills.sizes, default=0) > math.sqrt(largest):
                return True
        return False

    def _sign(self, value: ir.Value, depth: int = 0) -> Sign:
        if (contents := array(value)) is not None:
            return Sign.of(contents)
        if value.dtype == BOOL or value in self._entries.contract.masks:
            return Sign.NOT_NEGATIVE
        if (node := value.producer()) is None or depth > _DEEPEST:
            return Sign.ANY
        if op(node) == "Range":
            return min(self._sign(operands(node)[0], depth + 1), self._sign(operands(node)[2], depth + 1))
        if op(node) in _NOT_NEGATIVE or squared(node) is not None:
            return Sign.NOT_NEGATIVE
        if op(node) not in (*_KEEP_SIGN, "Add", "Clip", "Max"):
            return Sign.ANY
        data = operands(node)[op(node) == "Where" : None if op(node) in _JOINING else 1]
        signs = [self._sign(each, depth + 1) for each in data]
        if op(node) == "Max":
            return max(signs)
        if op(node) == "Clip":
            return max(signs[0], Sign.of(floor_of(node)[1]))
        if op(node) == "Add":
            return min(signs) and max(signs)
        may_give_zero = op(node) == "CumSum" or (op(node) == "Cast" and value.dtype != FLOAT)
        return min(*signs, Sign.NOT_NEGATIVE if may_give_zero else Sign.POSITIVE)

    def _has_empty_row(self, node: ir.Node) -> bool:
        """Whether a row of its scores may be all -inf."""
        entries, name = self._entries, op(node)
        if name == "Softmax" and all(op(each) != "IsNaN" for each in node.outputs[0].consumers()):
            scores, axis = node.inputs[0], attribute(node, "axis", -1)
        elif name in BIAS_INPUT and name != ATTENTION:  # The standard op gives zeros for a row of -inf.
            scores, axis = operand(node, BIAS_INPUT[name]), -1
        else:
            return False
        if scores is None or not entries.layouts.get(scores) or not self._fills.of(scores).has_infinite:
            return False
        axis %= len(entries.dims(scores))
        rows, some = [each for each in entries.layouts[scores] if each != axis], entries.shapes.unknowns.fresh()
        return not any(entries.keeps(scores, {axis: key}, key, *rows) for key in (some, 0))
