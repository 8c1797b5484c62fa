"""Reading the statistics of a norm: roots, means, variances, and the reshapes that give them their axes back."""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from ...analysis.shapes import Shapes, product
from ...analysis.shapes.rules import broadcast
from ...graph.nodes import attribute, op, operand_orders, operands, rank, reduced_axes, scalar, scalar_beside, squared
from ...ops import RESHAPES
from ..driver import Context

Axes = tuple[int, ...]  # Sorted, and counted from the end.


@dataclass(frozen=True)
class Mean:
    """`factor` times the mean of `of` over some axes."""

    of: ir.Value
    axes: Axes
    factor: float


@dataclass
class Reader:
    """Reads parts of one norm, and remembers the nodes that it has read."""

    context: Context | None = None
    """For the shapes. Without it, it reads only statistics that keep their axes."""
    nodes: list[ir.Node] = field(default_factory=list)
    is_reshaped: bool = False
    """Whether a statistic has lost or changed its axes, so that `fits` must look at its shape."""

    @property
    def shapes(self) -> Shapes:
        assert self.context is not None
        return self.context.shapes

    def split(self, value: ir.Value, *ops: str) -> list[ir.Value]:
        """The inputs of the value's producer, if it is one of these ops."""
        node = value.producer()
        if node is None or op(node) not in ops:
            return []
        self.nodes.append(node)
        return operands(node)

    def unmoved(self, value: ir.Value, ops: tuple[str, ...] = RESHAPES) -> ir.Value:
        while self.context is not None and (parts := self.split(value, *ops)):
            value, self.is_reshaped = parts[0], True
        return value

    def unexpanded(self, value: ir.Value) -> ir.Value:
        return self.unmoved(value, ("Expand",))

    def fits(self, statistic: ir.Value, x: ir.Value, axes: Axes) -> bool:
        """Whether each element of x meets the statistic of its own row, and x does not grow."""
        if self.context is None or not self.is_reshaped:
            return True
        if (dims := self.shapes[x]) is None:
            return False
        kept = tuple(1 if axis - len(dims) in axes else dim for axis, dim in enumerate(dims))
        allowed = [kept]
        if (node := statistic.producer()) is not None and op(node) == "Expand":
            allowed.append(dims)
            if not self.fits(operands(node)[0], x, axes):
                return False
        own = self.shapes[statistic]
        return own is not None and (1,) * (len(dims) - len(own)) + own in allowed

    def expands_nothing(self, expanded: ir.Value, root: ir.Value, result: ir.Value, others: list[ir.Value]) -> bool:
        """Whether a statistic keeps its expanded shape up to its root, and the others alone give the result's shape."""
        if self.context is None or self.shapes[root] is None or self.shapes[root] != self.shapes[expanded]:
            return False
        shapes = self.shapes
        known = [dims for value in others if (dims := shapes[value]) is not None]
        return len(known) == len(others) and broadcast(shapes, *known) == shapes[result]

    def power(self, value: ir.Value) -> tuple[ir.Value, float]:
        exponent = 1.0
        for _ in range(3):
            value = self.unmoved(value)
            node = value.producer()
            parts = operands(node) if node is not None else []
            match op(node):
                case "Sqrt":
                    step, base = 0.5, parts[0]
                case "Reciprocal":
                    step, base = -1.0, parts[0]
                case "Div" if scalar_beside(parts[0], parts[1]) == 1:
                    step, base = -1.0, parts[1]
                case "Pow" if (given := scalar_beside(parts[1], parts[0])) in (0.5, -0.5, -1):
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
        for rest, constant in operand_orders(node):
            if (number := scalar_beside(constant, rest)) is not None:
                self.nodes.append(node)
                return rest, number
        return None

    def reduction(self, value: ir.Value, *ops: str) -> tuple[ir.Value, Axes] | None:
        """What one of these ops reduces, and over which axes."""
        node, parts = value.producer(), self.split(value, *ops)
        if node is None or not parts:
            return None
        if not attribute(node, "keepdims", 1):
            if self.context is None:
                return None
            self.is_reshaped = True
        count = rank(parts[0]) or 0
        is_pool = op(node) == "GlobalAveragePool"
        listed = range(2, count) if is_pool else reduced_axes(node)
        if listed is None or not len(listed):
            return None
        axes = tuple(sorted({int(axis) if axis < 0 else int(axis) - count for axis in listed}))
        return (parts[0], axes) if axes[-1] < 0 and (count or is_trailing(axes)) else None

    def mean(self, value: ir.Value, of: ir.Value | None = None) -> Mean | None:
        """It may be taken one axis at a time. `of` is where that ends, should it be a mean itself."""
        factor = 1.0
        for _ in range(3):
            value = self.unmoved(value)
            if times := self.without_scalar(value, "Mul"):
                value, factor = times[0], factor * times[1]
            elif (over := self.without_scalar(value, "Div")) and over[1]:
                value, factor = over[0], factor / over[1]
        pools = ("GlobalAveragePool",) if self.context is not None else ()
        if (reduced := self.reduction(value, "ReduceMean", "ReduceSum", *pools)) is None:
            return None
        if op(value.producer()) == "ReduceSum":
            if (dims := static_dims(*reduced)) is None:
                return None
            return Mean(*reduced, factor * math.prod(dims))
        data, axes = reduced
        while data is not of and _keeps_axes(data.producer()) and (inner := self.reduction(data, "ReduceMean")):
            data, axes = inner[0], tuple(sorted({*axes, *inner[1]}))
        return Mean(data, axes, factor)

    def axes_in(self, x: ir.Value, mean: Mean) -> Axes | None:
        """The axes of x that the mean runs over. It may have been taken of x with its last axes flattened."""
        if mean.of is x:
            return mean.axes
        if self.context is None or not is_trailing(mean.axes) or self.split(mean.of, *RESHAPES)[:1] != [x]:
            return None
        self.is_reshaped = True
        dims, flat = self.shapes[x], self.shapes[mean.of]
        if dims is None or flat is None:
            return None
        rows = flat[: mean.axes[0]]
        return tuple(range(len(rows) - len(dims), 0)) if dims[: len(rows)] == rows and len(dims) > len(rows) else None

    def is_mean_of(self, value: ir.Value, x: ir.Value, axes: Axes) -> bool:
        mean = self.mean(self.unexpanded(value), x)
        if mean is None or not math.isclose(mean.factor, 1, rel_tol=1e-6):
            return False
        return self.axes_in(x, mean) == axes and self.fits(value, x, axes)

    def squared(self, value: ir.Value) -> ir.Value | None:
        self.split(value, "Mul", "Pow")
        return squared(value.producer())

    def uncentred(self, value: ir.Value, axes: Axes) -> ir.Value | None:
        """The x in `x - mean(x)`."""
        trial = Reader(self.context)
        parts = trial.split(value, "Sub")
        if not parts or not trial.is_mean_of(parts[1], parts[0], axes):
            return None
        self.nodes += trial.nodes
        return parts[0]

    def unbiased(self, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
        """The v and the integer n in `v * n / (n - 1)`, as an unbiased variance over open axes is exported."""
        trial = Reader(self.context)
        quotient = trial.split(trial.unmoved(value), "Div")
        if self.context is None or not quotient:
            return None
        less, factors = Reader().split(quotient[1], "Sub"), trial.split(quotient[0], "Mul")
        if not less or scalar(less[1]) != 1 or rank(quotient[1]) != 0 or less[0] not in factors:
            return None
        counts = Reader().split(less[0], "Cast")
        if not counts or counts[0].dtype != ir.DataType.INT64:
            return None
        self.nodes += trial.nodes
        self.is_reshaped |= trial.is_reshaped
        return factors[factors[0] is less[0]], counts[0]

    def is_count(self, count: ir.Value, x: ir.Value, axes: Axes) -> bool:
        """Whether it is the number of entries along these axes."""
        if self.context is None or (dims := self.shapes[x]) is None:
            return False
        known = self.shapes.contents(count)
        return known is not None and known.item() == product(dims[axis] for axis in axes)

    def spread(self, value: ir.Value) -> tuple[Mean, bool] | None:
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
            is_variance = is_variance and self.fits(difference[0], base, mean.axes)
            return (
                (Mean(base, mean.axes, 1), True) if is_variance and math.isclose(mean.factor, 1, rel_tol=1e-6) else None
            )
        x = self.uncentred(base, mean.axes)
        return Mean(x or base, mean.axes, mean.factor), x is not None


def _keeps_axes(node: ir.Node | None) -> bool:
    return node is not None and bool(attribute(node, "keepdims", 1))


def is_trailing(axes: Axes) -> bool:
    return axes[0] == -len(axes)


def static_dims(value: ir.Value | None, axes: Axes) -> tuple[int, ...] | None:
    """The sizes of these axes, if the value has them all and each is fixed."""
    if value is None or value.shape is None or len(value.shape) < -axes[0]:
        return None
    dims = tuple(dim for axis in axes if isinstance(dim := value.shape[axis], int))
    return dims if len(dims) == len(axes) else None
