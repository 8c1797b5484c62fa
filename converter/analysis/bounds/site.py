"""What a rule is given, and how it is registered."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, op, operand, operands, weight
from ...targets import Target
from ..shapes import Shapes
from .bound import Bound

# The error that is allowed for in a result: a few roundings, and a kernel's approximations.
ROUNDING = {ir.DataType.FLOAT16: 2.0**-9, ir.DataType.BFLOAT16: 2.0**-6}
FP32_ROUNDING = 2.0**-20
LONGEST_SUM = 1 << 20  # What rounding is allowed for along an axis of no fixed size.
_FEW_ROUNDINGS = 4  # A long sum may be stored in parts, and an fp32 product may run as TF32.
_WORST_SUM = 3  # Adding a term never errs by more than the term, and sums are taken in at most two levels.

Aims = Callable[[int], np.ndarray]
"""Gives so many directions of an input's row, those that make the result largest. It reads the weights again."""


@dataclass
class Site:
    """One node, with what is known of its inputs."""

    node: ir.Node
    shapes: Shapes
    target: Target
    lookup: Callable[[ir.Value], Bound]
    inside: dict[str, float] = field(default_factory=dict)
    """The most that the kernel keeps besides its results, by what it is."""
    aims: Aims | None = None

    def __getitem__(self, index: int) -> Bound:
        value = operand(self.node, index)
        assert value is not None
        return self.of(value)

    def of(self, value: ir.Value) -> Bound:
        bound = self.lookup(value)
        if bound.has_minus_inf and op(self.node) not in _TAKES_MINUS_INF:
            return Bound(np.full_like(bound.low, -np.inf), bound.high)
        return bound

    def has(self, index: int) -> bool:
        return operand(self.node, index) is not None

    def setting(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def dims(self, index: int = 0) -> tuple[Any, ...]:
        return known(self.shapes[operand(self.node, index)])

    def axis(self, axis: int) -> int:
        """One of the first input's, counted from the end."""
        return axis if axis < 0 else axis - len(self.dims())

    def count(self, axes: Iterable[int]) -> float:
        """Of the first input's entries along these axes. Infinite unless it is fixed."""
        return entries([self.dims()[axis] for axis in axes])

    def keeps_rows(self, source: ir.Value | None) -> bool:
        """Whether the result's rows are as long as those of this input."""
        before, after = self.shapes[source], self.shapes[self.node.outputs[0]]
        return bool(before and after and before[-1] is not None and before[-1] == after[-1])

    def broadcast(self, value: ir.Value) -> Bound:
        """Of an operand that is broadcast to the result. Repeating an entry makes a row longer."""
        return self.of(value) if self.keeps_rows(value) else self.of(value).across_rows

    @property
    def head_size(self) -> int:
        """The length of the result's rows, if it is laid out as an attention's heads are. Otherwise 0."""
        dims = self.shapes[self.node.outputs[0]] or ()
        return dims[-1] if len(dims) == 4 and isinstance(dims[-1], int) else 0

    def stores(self, what: str, size: Bound | float) -> None:
        peak = size.peak if isinstance(size, Bound) else float(size)
        self.inside[what] = max(peak * (1 + self.rounding), self.inside.get(what, 0))

    @property
    def rounding(self) -> float:
        return ROUNDING.get(self.node.outputs[0].dtype or ir.DataType.FLOAT, FP32_ROUNDING)

    @property
    def sums_in_16_bits(self) -> bool:
        """A kernel that the target does not know may, and so may a reduction over some axes."""
        name, known_kernels = op(self.node), self.target.arithmetic
        is_wide = name in known_kernels and not self.target.sums_in_16_bits(name)
        return self.rounding > FP32_ROUNDING and (not is_wide or name in ("ReduceMean", "ReduceSum"))

    def sum_error(self, terms: float) -> float:
        """The most that a sum errs by, as a share of the magnitudes of its terms."""
        each = self.rounding / 4 if self.sums_in_16_bits else 2.0**-24
        few = _FEW_ROUNDINGS * max(self.rounding, ROUNDING[ir.DataType.FLOAT16])
        return few + min(each * min(terms, LONGEST_SUM), _WORST_SUM)

    def constant(self, index: int) -> np.ndarray | None:
        """An input that is a weight, also if it is transposed or widened on its way."""
        return _constant(operand(self.node, index))


class NotKnownError(Exception):
    """A rule lacks a shape, or does not cover this form of its op. The result is then not bounded."""


def entries(dims: Sequence[Any]) -> float:
    """Infinite unless the sizes are fixed."""
    return math.prod(dims) if all(isinstance(each, int) for each in dims) else math.inf


def known(found: Any) -> Any:
    if found is None:
        raise NotKnownError
    return found


def _constant(value: ir.Value | None) -> np.ndarray | None:
    steps = []
    while value is not None and (node := value.producer()) is not None and op(node) in _CARRY_WEIGHTS:
        if op(node) == "Cast" and value.dtype not in (ir.DataType.FLOAT, *ROUNDING):
            return None
        steps.append(node)
        value = operands(node)[0]
    if (tensor := weight(value)) is None:
        return None
    contents = tensor.numpy()
    for node in reversed(steps):
        if op(node) == "Transpose":
            contents = contents.transpose(attribute(node, "perm"))
        elif op(node) == "Cast" and (dtype := node.outputs[0].dtype) in ROUNDING:
            contents = contents.astype(dtype.numpy())
    return contents


Rule = Callable[[Site], Bound | Sequence[Bound | None]]
"""Gives the bound of the first result, or of each. Rounding the results is not its job."""
RULES: dict[str, Rule] = {}
EXACT: set[str] = set()
"""The ops that round nothing."""
_TAKES_MINUS_INF: set[str] = set()
_CARRY_WEIGHTS = ("Cast", "Identity", "Transpose")


def rule(ops: str, *, is_exact: bool = False, takes_minus_inf: bool = False) -> Callable[[Rule], Rule]:
    """`ms.` stands for `com.microsoft.`. With `takes_minus_inf`, the rule minds `Bound.has_minus_inf` itself."""
    names = ops.replace("ms.", "com.microsoft.").split()

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        EXACT.update(names if is_exact else ())
        _TAKES_MINUS_INF.update(names if takes_minus_inf else ())
        return function

    return register


def register(rules: Mapping[str, Rule], *, is_exact: bool = False, takes_minus_inf: bool = False) -> None:
    for ops, function in rules.items():
        rule(ops, is_exact=is_exact, takes_minus_inf=takes_minus_inf)(function)
