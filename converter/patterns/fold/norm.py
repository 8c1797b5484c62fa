"""LayerNorm and RMSNorm, however they are spelled.

The match starts at the node that divides by the root. The root may be taken with Sqrt, Pow, Reciprocal or 1 / x; the
mean with ReduceMean, or ReduceSum and a factor; the variance as the mean of squared deviations, or as the mean square
less the squared mean. The scale may come before or after the division.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import (
    FLOAT,
    UNIT_DOMAIN,
    array,
    attribute,
    is_tensor,
    op,
    operand,
    operands,
    rank,
    scalar,
    size,
    sole_reader,
    weight,
)
from ...graph.notes import PINNED
from ..driver import Rewrite
from .base import Fold, Region


@dataclass(frozen=True)
class _Mean:
    """`factor` times the mean of `of` over its last `axes` axes."""

    of: ir.Value
    axes: int
    factor: float


@dataclass
class _Reader:
    """Reads parts of one norm, and remembers the nodes that it has read."""

    nodes: list[ir.Node] = field(default_factory=list)

    def split(self, value: ir.Value, *ops: str) -> list[ir.Value]:
        """The inputs of the value's producer, if it is one of these ops."""
        node = value.producer()
        if node is None or op(node) not in ops:
            return []
        self.nodes.append(node)
        return operands(node)

    def power(self, value: ir.Value) -> tuple[ir.Value, float]:
        exponent = 1.0
        for _ in range(3):
            node = value.producer()
            parts = operands(node) if node is not None else []
            match op(node):
                case "Sqrt":
                    step, base = 0.5, parts[0]
                case "Reciprocal":
                    step, base = -1.0, parts[0]
                case "Div" if scalar(parts[0]) == 1:
                    step, base = -1.0, parts[1]
                case "Pow" if (given := scalar(parts[1])) in (0.5, -0.5, -1):
                    step, base = given or 1.0, parts[0]
                case _:
                    break
            self.split(value, op(node))
            value, exponent = base, exponent * step
        return value, exponent

    def without_scalar(self, value: ir.Value, kind: str) -> tuple[ir.Value, float] | None:
        """The two sides of an Add, Mul, Max or Div that has a number on one side (a Div's right)."""
        node = value.producer()
        if node is None or op(node) != kind or len(node.inputs) != 2:
            return None
        first, second = operands(node)
        for rest, constant in [(first, second)] + [(second, first)] * (kind != "Div"):
            if (number := scalar(constant)) is not None and (rank(constant) or 0) <= (rank(rest) or 1):
                self.nodes.append(node)
                return rest, number
        return None

    def mean(self, value: ir.Value) -> _Mean | None:
        factor = 1.0
        for _ in range(3):
            if times := self.without_scalar(value, "Mul"):
                value, factor = times[0], factor * times[1]
            elif (over := self.without_scalar(value, "Div")) and over[1]:
                value, factor = over[0], factor / over[1]
        node, parts = value.producer(), self.split(value, "ReduceMean", "ReduceSum")
        if node is None or not parts or not attribute(node, "keepdims", 1):
            return None
        listed = attribute(node, "axes", array(operand(node, 1)))
        if listed is None or not len(listed):
            return None
        axes = sorted(int(axis) if axis < 0 else int(axis) - (rank(parts[0]) or 0) for axis in listed)
        if axes != list(range(-len(axes), 0)):
            return None
        if op(node) == "ReduceSum":
            if (dims := _last_dims(parts[0], len(axes))) is None:
                return None
            factor *= math.prod(dims)
        return _Mean(parts[0], len(axes), factor)

    def is_mean_of(self, value: ir.Value, x: ir.Value, axes: int) -> bool:
        mean = self.mean(value)
        return mean is not None and mean.of is x and mean.axes == axes and math.isclose(mean.factor, 1, rel_tol=1e-6)

    def squared(self, value: ir.Value) -> ir.Value | None:
        parts = self.split(value, "Mul", "Pow")
        if parts and (parts[0] is parts[1] if op(value.producer()) == "Mul" else scalar(parts[1]) == 2):
            return parts[0]
        return None

    def uncentred(self, value: ir.Value, axes: int) -> ir.Value | None:
        """The x in `x - mean(x)`."""
        trial = _Reader()
        parts = trial.split(value, "Sub")
        if not parts or not trial.is_mean_of(parts[1], parts[0], axes):
            return None
        self.nodes += trial.nodes
        return parts[0]

    def spread(self, value: ir.Value) -> tuple[_Mean, bool] | None:
        """The variance of a tensor (True) or its mean square (False)."""
        if (floored := self.without_scalar(value, "Max")) is not None:
            if floored[1] != 0:
                return None
            value = floored[0]
        difference = self.split(value, "Sub")
        mean = self.mean(difference[0] if difference else value)
        if mean is None or mean.factor <= 0 or (base := self.squared(mean.of)) is None:
            return None
        if difference:
            centre = self.squared(difference[1])
            is_variance = centre is not None and self.is_mean_of(centre, base, mean.axes)
            return (
                (_Mean(base, mean.axes, 1), True)
                if is_variance and math.isclose(mean.factor, 1, rel_tol=1e-6)
                else None
            )
        x = self.uncentred(base, mean.axes)
        return _Mean(x or base, mean.axes, mean.factor), x is not None


@dataclass(frozen=True)
class _Found(Region):
    mean: _Mean
    is_centred: bool
    dims: tuple[int, ...]
    epsilon: float
    scale: ir.Value | None
    bias: ir.Value | None
    is_by_instance: bool = False
    """Whether it runs over all axes but the first two, of open size. `dims` is then the size of the second."""


class Norm(Fold[_Found]):
    kind, roots = "norm", ("Div", "Mul")

    def match(self, node: ir.Node) -> _Found | None:
        if not is_tensor(node.outputs[0], FLOAT):
            return None
        first, second = operands(node)
        return _find(node, first, second) or (_find(node, second, first) if op(node) == "Mul" else None)

    def rewrite(self, match: _Found) -> Rewrite:
        mean, editor = match.mean, self.editor
        if match.is_by_instance:
            ones = np.ones(match.dims, np.float32)
            parameters = (editor.constant(ones * each, "norm_parameter") for each in (mean.factor**-0.5, 0))
            result = editor.add(
                match.last, "InstanceNormalization", mean.of, *parameters, epsilon=match.epsilon / mean.factor
            )
            return self.folded(match, result)
        inputs = [mean.of, _parameter(match.scale, match.dims, mean.factor**-0.5, editor)]
        inputs += [_parameter(match.bias, match.dims, 1, editor)] if match.bias is not None else []
        name = f"{UNIT_DOMAIN}.{'LayerNormalization' if match.is_centred else 'RMSNormalization'}"
        unit = editor.add(match.last, name, *inputs, axis=-mean.axes, epsilon=match.epsilon / mean.factor)
        return self.folded(match, unit)


def _find(last: ir.Node, data: ir.Value, root: ir.Value) -> _Found | None:
    match, scaled_root = _Reader([last]), root
    scale = bias = None
    if op(last) == "Mul" and op(root.producer()) == "Mul":
        root, scale = sorted(match.split(root, "Mul"), key=lambda value: value.producer() is None)
    base, exponent = match.power(root)
    if exponent != (0.5 if op(last) == "Div" else -0.5):
        return None
    base, epsilon = match.without_scalar(base, "Add") or (base, 0.0)
    if (spread := match.spread(base)) is None or epsilon < 0:
        return None
    mean, centred = spread
    x, axes = mean.of, mean.axes
    if centred and data is x:
        if (shifted := _shift_by_mean(match, last, scaled_root, mean)) is None:
            return None
        last, bias = shifted
    elif (match.uncentred(data, axes) if centred else data) is not x:
        return None

    def absorb(kind: str) -> ir.Value | None:
        nonlocal last
        reader = sole_reader(last.outputs[0])
        if reader is None or op(reader) != kind or reader.graph is not last.graph or PINNED.of(reader):
            return None
        others = [value for value in operands(reader) if value is not last.outputs[0]]
        if not others or not _suits(others[0], x, axes, mean.factor if kind == "Mul" else 1):
            return None
        match.nodes.append(last := reader)
        return others[0]

    if scale is not None and not _suits(scale, x, axes, mean.factor):
        return None
    if bias is None:
        scale = scale or absorb("Mul")
        bias = absorb("Add") if centred else None
    given = (value for value in (x, scale, bias) if value is x or size(value) != 1)
    dims = next(filter(None, (_last_dims(value, axes) for value in given)), None)
    if dims is None and centred and scale is bias is None and x.shape is not None and len(x.shape) == axes + 2:
        groups = x.shape[1]
        if isinstance(groups, int) and op(x.producer()) == "Reshape":  # A GroupNorm, spelled with means.
            return _Found(match.nodes[::-1], last, mean, centred, (groups,), epsilon, None, None, is_by_instance=True)
    return None if dims is None else _Found(match.nodes[::-1], last, mean, centred, dims, epsilon, scale, bias)


def _shift_by_mean(match: _Reader, node: ir.Node, root: ir.Value, mean: _Mean) -> tuple[ir.Node, ir.Value] | None:
    """Keras's form, `x * r + (bias - mean(x) * r)`: its last node and its bias."""
    last = sole_reader(node.outputs[0])
    if last is None or op(last) != "Add" or op(node) != "Mul":
        return None
    shift = [part for value in operands(last) if value is not node.outputs[0] for part in match.split(value, "Sub")]
    factors = match.split(shift[1], "Mul") if shift else []
    if root not in factors or not match.is_mean_of(factors[factors[0] is root], mean.of, mean.axes):
        return None
    match.nodes.append(last)
    return (last, shift[0]) if _suits(shift[0], mean.of, mean.axes, 1) else None


def _last_dims(value: ir.Value | None, count: int) -> tuple[int, ...] | None:
    dims = list(value.shape)[-count:] if value is not None and value.shape is not None else []
    static = tuple(dim for dim in dims if isinstance(dim, int))
    return static if len(static) == count else None


def _suits(value: ir.Value, x: ir.Value, axes: int, factor: float) -> bool:
    """Whether a value can be the norm's scale or bias: it varies along the normalised axes only."""
    count, dims, wanted = size(value), _last_dims(value, axes), _last_dims(x, axes)
    if count is None or (rank(value) or 0) > (rank(x) or axes):
        return False
    is_constant = weight(value) is not None
    if is_constant and count == 1:
        return wanted is not None
    if dims is None or math.prod(dims) != count or wanted not in (None, dims):
        return False
    # A tensor that is computed or fed cannot be reshaped or scaled here.
    return is_constant or (rank(value) == axes and factor == 1 and count > 1)


def _parameter(value: ir.Value | None, dims: tuple[int, ...], factor: float, editor: Editor) -> ir.Value:
    if value is None:
        return editor.constant(np.full(dims, factor, np.float32), "norm_scale")
    if factor == 1 and value.shape == dims:
        return value
    return editor.derive(lambda given: np.resize(given * factor, dims), [value], f"{value.name}_folded", shape=dims)
