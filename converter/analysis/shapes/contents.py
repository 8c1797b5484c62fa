"""What small tensors hold. Constants are plain arrays; an array of objects holds sizes, with None where unknown."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute
from ...ops import RESHAPES
from .dims import Dim, divide, is_size, is_unwieldy
from .unknowns import Unknowns

Cuts = list[tuple[int, Any, Any, Any]]  # The axis, start, end and step of each.
LIMIT = 8192
SYMBOLIC_LIMIT = 32

# fmt: off
NUMERIC: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Ceil": np.ceil, "Equal": np.equal, "Exp": np.exp,
    "Floor": np.floor, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Max": lambda *all: reduce(np.maximum, all),
    "Min": lambda *all: reduce(np.minimum, all), "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not,
    "Or": np.logical_or, "Pow": np.float_power, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt, "Sub": np.subtract,
}
# fmt: on
KNOWN_OPS = frozenset(
    {*NUMERIC, *RESHAPES, "Cast", "Concat", "ConstantOfShape", "Div", "Expand", "Gather", "Mod", "Range"}
    | {"NonZero", "ReduceMax", "ReduceProd", "Slice", "Transpose", "Where"}
)


def evaluate(node: ir.Node, inputs: list[Any], shape: tuple[int, ...], cuts: Cuts, unknowns: Unknowns) -> Any:
    """The node's result or None, given its inputs' contents, the result's shape, and the cuts if it is a Slice."""
    symbolic = any(each is not None and each.dtype == object for each in inputs)
    result = _move(node, inputs, shape, cuts)
    if result is None:
        with np.errstate(all="ignore"):
            result = _on_sizes(node, inputs, unknowns) if symbolic else _on_numbers(node, inputs)
    # A node that fails on these inputs may be in a branch that never runs.
    if result is None or np.size(result) != math.prod(shape):
        return None
    return np.asarray(result, object if symbolic else None).reshape(shape)


def _move(node: ir.Node, inputs: list[Any], shape: tuple[int, ...], cuts: Cuts) -> Any:
    data, *others = inputs
    match node.op_type:
        case name if name in RESHAPES:
            return data
        case "Concat":
            return np.concatenate(inputs, attribute(node, "axis"))
        case "Transpose":
            return data.transpose(attribute(node, "perm"))
        case "Expand":
            return np.broadcast_to(data, shape)
        case "Where" if data.dtype == bool:
            return np.where(*inputs)
        case "Gather" if others[0].dtype != object:
            length = data.shape[axis := attribute(node, "axis", 0)]
            return np.take(data, others[0], axis) if ((-length <= others[0]) & (others[0] < length)).all() else None
        case "Slice" if all(each is None or each.dtype != object for each in others):
            index = [slice(None)] * data.ndim
            for axis, start, end, step in cuts:
                index[axis] = constant_slice(start, end, step, data.shape[axis])
            return data[tuple(index)]
    return None


def constant_slice(start: int, end: int, step: int, length: int) -> slice:
    # Going backwards, ONNX moves a start before the first element onto it, where Python gives nothing.
    return slice(max(start, -length), end, step)


def _on_numbers(node: ir.Node, inputs: list[Any]) -> Any:
    first = inputs[0]
    match node.op_type:
        case "Cast":
            return first
        case "ConstantOfShape":
            fill = attribute(node, "value")
            return np.full(first, 0 if fill is None else fill.numpy().item())
        case "Range" if first.dtype.kind == "i":
            return np.arange(*(each.item() for each in inputs))
        case "Div" if first.dtype.kind == "f":
            return first / inputs[1]
        case "Div" if inputs[1].all():
            return (first - np.fmod(*inputs)) // inputs[1]
        case "Mod" if inputs[1].all():
            return np.fmod(*inputs) if attribute(node, "fmod") else np.mod(*inputs)
        case "NonZero":
            return np.array(np.nonzero(first)) if first.ndim else None
        case "ReduceMax" if first.ndim == 1 and first.size and not attribute(node, "noop_with_empty_axes"):
            return first.max()
        case "ReduceProd" if first.ndim == 1 and not attribute(node, "noop_with_empty_axes"):
            return first.prod()
    return NUMERIC[node.op_type](*inputs) if node.op_type in NUMERIC else None


def _on_sizes(node: ir.Node, inputs: list[Any], unknowns: Unknowns) -> Any:
    name = node.op_type
    if name == "Cast":
        return inputs[0] if attribute(node, "to") in (ir.DataType.INT64, ir.DataType.INT32) else None
    if name == "ReduceProd" and inputs[0].ndim == 1 and not attribute(node, "noop_with_empty_axes"):
        return None if None in inputs[0].tolist() else math.prod(inputs[0].tolist())
    if name == "Neg":
        name, inputs = "Mul", [inputs[0], np.array(-1)]
    if len(inputs) != 2 or any(each is None or each.dtype.kind not in "iO" for each in inputs):
        return None

    def apply(a: Dim | None, b: Dim | None) -> Dim | None:
        result = None if a is None or b is None else _arithmetic(name, a, b, unknowns)
        return None if result is None or is_unwieldy(result) else result

    return np.frompyfunc(apply, 2, 1)(*(each.astype(object) for each in inputs))


def _arithmetic(name: str, a: Dim, b: Dim, unknowns: Unknowns) -> Dim | None:
    at_least, at_most = is_size(a - b), is_size(b - a)
    above, below = is_size(a - b - 1), is_size(b - a - 1)
    match name:
        case "Add" | "Mul" | "Sub":
            return getattr(operator, name.lower())(a, b)
        case "Div" if (quotient := divide(a, b)) is not None:
            return quotient
        case "Div" if isinstance(b, int) and b > 0 and is_size(a):
            return unknowns.quotient(a, b)
        case "Div" if isinstance(b, int) and b > 0 and unknowns.is_never_negative(a):
            return unknowns.quotient(a + b, b) - 1  # As in `(height - 1) / 2 + 1`, the size after a stride.
        case "Div" if is_size(a) and is_size(b) and b != 0:
            return unknowns.result(name, a, b)
        case "Max" | "Min" if at_least or at_most:
            return a if at_least == (name == "Max") else b
        case "Equal" if a == b or above or below:
            return a == b
        case "Less" | "GreaterOrEqual" if below or at_least:
            return below == (name == "Less")
        case "Greater" | "LessOrEqual" if above or at_most:
            return above == (name == "Greater")
    return None
