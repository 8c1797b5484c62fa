"""Bounds on every tensor that hold for all inputs, by abstract interpretation.

They start from constants, norms and saturating ops, and from the ranges that the caller states for inputs. They allow
for each node's rounding, and hold as long as no earlier tensor has overflowed. An op with no rule bounds nothing.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ...graph.nodes import BOOL, attribute, bodies, op, operands, walk, weight
from ...targets import Target
from ..shapes import shapes_of
from . import elementwise, fused, movement, norms, products  # noqa: F401 (each registers its rules)
from .bound import ANY, FLAG, Bound, between, of_contents, union
from .site import EXACT, FP32_ROUNDING, ROUNDING, RULES, Aims, NotKnownError, Site

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, *ROUNDING)
_EXACT_INTEGERS = 2.0**62  # Near the end of int64, a float64 cannot tell whether a number is still inside.
_MAY_WRAP = ("Abs", "Add", "Cast", "CumSum", "Div", "Mul", "Neg", "ReduceSum", "Sub")
# The rules take a node to be well-formed. One that is not may be in a branch that never runs, and gets no bound.
_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)


class Bounds:
    def __init__(self, model: ir.Model, target: Target, ranges: Mapping[str, tuple[float, float]]) -> None:
        """`ranges` are by input."""
        self.ends: dict[ir.Value, tuple[float, float]] = {}
        """Of each input and result."""
        self.inside: dict[ir.Node, dict[str, float]] = {}
        self.aims: dict[ir.Node, Aims | None] = {}
        self._shapes, self._target = shapes_of(model), target
        self._live: dict[ir.Value, Bound] = {}
        with np.errstate(all="ignore"):
            for value in model.graph.inputs:
                stated = between(*ranges[str(value.name)]) if value.name in ranges else None
                self._set(value, _of_input(value) if stated is None else _rounded(stated, value))
            unread = Counter(value for node in walk(model.graph) for value in operands(node))
            for node in model.graph:
                self._visit(node)
                for value in operands(node):
                    unread[value] -= 1
                    if not unread[value]:
                        self._live.pop(value, None)

    def peak(self, value: ir.Value) -> float:
        """The largest magnitude. Infinite if there is no bound."""
        return max(map(abs, self.ends.get(value, (math.inf,))))

    def _get(self, value: ir.Value) -> Bound:
        if value not in self._live and (tensor := weight(value)) is not None:
            is_number = tensor.dtype in _FLOATS or (tensor.dtype.is_integer() and tensor.dtype.bitwidth >= 8)
            self._set(value, of_contents(tensor.numpy()) if is_number or tensor.dtype == BOOL else ANY)
        return self._live.get(value, ANY)

    def _set(self, value: ir.Value, bound: Bound) -> None:
        if value.dtype is not None and value.dtype not in _FLOATS:
            # An integer that leaves its type's range wraps around.
            whole = _of_type(value.dtype)
            fits = whole.low <= bound.low.min(initial=0) and bound.high.max(initial=0) <= whole.high
            fits &= bound.peak < _EXACT_INTEGERS or op(value.producer()) not in _MAY_WRAP
            bound = bound if fits and (value.dtype.is_integer() or weight(value)) else whole
        self._live[value] = bound = bound.at_most() if bound.low.size else between(0, 0)
        self.ends[value] = float(bound.low.min()), float(bound.high.max())

    def _visit(self, node: ir.Node) -> None:
        found: Sequence[Bound | None] = ()
        if any(bodies(node)):
            found = self._control_flow(node)
        elif op(node) in RULES and node.outputs[0].dtype != BOOL:
            self._shapes.unknowns.enter(node.graph)
            site = Site(node, self._shapes, self._target, self._get)
            with suppress(NotKnownError, *_MALFORMED):
                result = RULES[op(node)](site)
                found = [result] if isinstance(result, Bound) else result
                self.inside[node], self.aims[node] = site.inside, site.aims
            if op(node) not in EXACT:
                found = [each and _rounded(each, value) for each, value in zip(found, node.outputs, strict=False)]
        for value, bound in zip(node.outputs, [*found, *[None] * len(node.outputs)], strict=False):
            self._set(value, bound or ANY)

    def _run(self, body: ir.Graph, given: Sequence[Bound] = ()) -> list[Bound]:
        for value, bound in zip(body.inputs, [*given, *[ANY] * len(body.inputs)], strict=False):
            self._set(value, bound)
        for node in body:
            self._visit(node)
        return [self._get(value) for value in body.outputs]

    def _control_flow(self, node: ir.Node) -> list[Bound]:
        """A state is first taken to be anything. What the body then makes of it bounds it at every step."""
        results = [self._run(body) for body in bodies(node)]
        if op(node) == "If":
            return [self._either(value, *each) for value, *each in zip(node.outputs, *results, strict=False)]
        if op(node) not in ("Loop", "Scan") or (op(node) == "Scan" and self._shapes.model.opset_imports[""] < 9):
            return []
        # A Loop's body first takes the step's number and a flag, and first returns a flag.
        counters, flags = ([between(0, math.inf), FLAG], 1) if op(node) == "Loop" else ([], 0)
        given = [self._get(value).plain.trailing(0) for value in node.inputs[len(counters) :] if value is not None]
        count = len(given) - attribute(node, "num_scan_inputs", 0)
        made = [each.trailing(0) for each in results[0][flags:]]
        states = [union(*pair) for pair in zip(given[:count], made, strict=False)]
        made = self._run(attribute(node, "body"), [*counters, *states, *given[count:]])[flags:]
        return [*states, *(each.plain.trailing(0) for each in made[count:])]

    def _either(self, result: ir.Value, *branches: Bound) -> Bound:
        """The branches may differ in shape."""
        self._shapes.unknowns.enter(result.graph)
        dims = self._shapes[result]
        return union(*(each.trailing(1 if dims and isinstance(dims[-1], int) else 0) for each in branches))


def _of_type(dtype: ir.DataType) -> Bound:
    if dtype == BOOL:
        return FLAG
    return between(float(dtype.min), float(dtype.max)) if dtype.is_integer() else ANY


def _of_input(value: ir.Value) -> Bound:
    """The caller can give a 16-bit input no finite value that overflows."""
    if value.dtype in ROUNDING and value.dtype is not None:
        return between(float(value.dtype.min), float(value.dtype.max))
    return ANY


def _rounded(bound: Bound, value: ir.Value) -> Bound:
    if value.dtype is None or value.dtype not in _FLOATS:
        return bound
    dtype = value.dtype if value.dtype in ROUNDING else ir.DataType.FLOAT
    return bound.widened(ROUNDING.get(dtype, FP32_ROUNDING), float(ml_dtypes.finfo(dtype.numpy()).smallest_subnormal))
