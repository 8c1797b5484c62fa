"""Following the meaning of axes through the ops that only move data.

Each axis is a product of factors, such as heads and depth. Reshape regroups the factors, Transpose reorders them and
Expand adds one. So any chain of such ops comes down to where each factor is in the tensor at its far end.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...analysis.shapes import Dim, Dims, Shapes, divide, product
from ...analysis.shapes.rules import slice_bounds
from ...graph.nodes import TO_LAST, affine, attribute, op, operands, scalar, weight
from ...ops import RESHAPES
from ..driver import NearMiss
from .base import FusionBuilder, number

LONGEST_CHAIN = 24


@dataclass(eq=False)
class Factor:
    size: Dim
    pick: int | None = None  # The one index that is used, as when Q is cut from a packed QKV.
    parts: tuple["Factor", ...] = ()  # Set when a Reshape splits it.


Axis = list[Factor]


@dataclass(frozen=True)
class View:
    """A tensor with the factors of each axis. Times `scale`, it holds the same numbers as where the trace began."""

    value: ir.Value
    axes: list[Axis]
    scale: float = 1.0
    nodes: tuple[ir.Node, ...] = ()

    @property
    def factors(self) -> Axis:
        return leaves(*self.axes)


def leaves(*axes: Iterable[Factor]) -> Axis:
    """The smallest factors that are known by now, outermost first."""
    return [leaf for axis in axes for factor in axis for leaf in (leaves(factor.parts) or [factor])]


def extent(axis: Iterable[Factor]) -> Dim:
    return product(factor.size for factor in axis)


def fresh_axes(dims: Dims) -> list[Axis]:
    return [[] if dim == 1 else [Factor(dim)] for dim in dims]


def regroup(factors: Axis, dims: Sequence[Dim]) -> list[Axis] | None:
    """The axes after a Reshape to `dims`, unless it cuts across a factor."""
    queue, axes = leaves(factors), []
    for dim in dims:
        axis = []
        while dim != 1:
            if not queue:
                return None
            factor = queue.pop(0)
            if (rest := divide(dim, factor.size)) is None:
                if factor.pick is not None or (remainder := divide(factor.size, dim)) is None:
                    return None
                factor.parts = (Factor(dim), Factor(remainder))
                queue.insert(0, factor.parts[1])
                factor, rest = factor.parts[0], 1
            axis.append(factor)
            dim = rest
        axes.append(axis)
    return None if queue else axes


def broadcast_axes(axes: list[Axis], dims: Dims, shapes: Shapes) -> list[Axis] | None:
    """The axes of an operand that is broadcast to `axes`, unless one of its sizes may or may not be 1."""
    if len(dims) > len(axes):
        return None
    pairs = list(zip(dims, axes[len(axes) - len(dims) :], strict=True))
    if any(dim not in (1, extent(axis)) and shapes.unknowns.unclipped(dim) != extent(axis) for dim, axis in pairs):
        return None
    return [[] if dim == 1 else axis for dim, axis in pairs]


def scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The operand and the factor, if the node multiplies by a positive constant."""
    found = affine(node, number) if op(node) in ("Div", "Mul") else None
    return found[:2] if found and 0 < found[1] < float("inf") else None


def trace_back(view: View, near: ir.Node, shapes: Shapes, *, scales: bool = False) -> list[View]:
    """The view, then the same data in each tensor further back."""
    views = [view]
    while len(views) < LONGEST_CHAIN and (node := view.value.producer()) is not None and node.graph is near.graph:
        scaled = scaling(node) if scales else None
        value, factor = scaled or (node.inputs[0] if node.inputs else None, 1.0)
        if value is None or (dims := shapes[value]) is None:
            break
        axes = broadcast_axes(view.axes, dims, shapes) if scaled else _axes_before(view, node, dims, shapes)
        if axes is None:
            break
        views.append(view := View(value, axes, view.scale * factor, (*view.nodes, node)))
    return views


def whole(views: list[View]) -> list[View]:
    """Those that hold nothing besides the data that was traced."""
    return [view for view in views if all(factor.pick is None for factor in view.factors)]


def _axes_before(view: View, node: ir.Node, dims: Dims, shapes: Shapes) -> list[Axis] | None:
    name, axes = op(node), list(view.axes)
    if name in RESHAPES:
        return regroup(view.factors, dims)
    if name == "Transpose":
        order = list(attribute(node, "perm") or range(len(dims))[::-1])
        return [axes[order.index(axis)] for axis in range(len(dims))]
    if name == "Expand":
        return broadcast_axes(axes, dims, shapes)
    if name == "Tile" or (name == "Concat" and len(set(node.inputs)) == 1):
        halves = [regroup(axis, [divide(extent(axis), dim) or 0, dim]) for axis, dim in zip(axes, dims, strict=True)]
        return [half[1] for half in halves if half] if all(halves) else None
    if name == "Gather" and shapes[node.inputs[1]] == () and (pick := scalar(node.inputs[1])) is not None:
        axis = attribute(node, "axis", 0) % len(dims)
        size = dims[axis]
        return [*axes[:axis], [Factor(size, int(pick) % size)], *axes[axis:]] if isinstance(size, int) else None
    if (found := part(view.value, shapes)) is not None:
        _, axis, start, step = found
        length = extent(axes[axis])
        count, index = divide(dims[axis], length), divide(start, length)
        if step == 1 and isinstance(count, int) and isinstance(index, int):
            axes[axis] = [Factor(count, index), *axes[axis]] if count > 1 else axes[axis]
            return axes
    return None


def part(value: ir.Value, shapes: Shapes) -> tuple[ir.Value, int, int, int] | None:
    """The source, axis, start and step of a Slice or Split along one static axis."""
    node = value.producer()
    dims = shapes[node.inputs[0]] if node is not None and op(node) in ("Slice", "Split") else None
    if node is None or not dims:
        return None
    if op(node) == "Split":
        if len(node.outputs) > 16:
            return None
        axis, step = attribute(node, "axis", 0), 1
        start = sum((shapes[earlier] or dims)[axis] for earlier in node.outputs[: value.index()])
    elif (bounds := slice_bounds(shapes, node)) is not None and len(bounds) == 1:
        axis, start, _, step = bounds[0]
    else:
        return None
    size = dims[axis]
    if not (isinstance(size, int) and isinstance(start, int) and isinstance(step, int)):
        return None
    return operands(node)[0], axis % len(dims), start if start >= 0 else max(start + size, 0), step


def follow(view: View, builder: FusionBuilder) -> View:
    """The last tensor of the chain of Reshapes and Transposes that alone reads the view."""
    while len(view.nodes) < LONGEST_CHAIN and (node := builder.readers.only(view.value)) is not None:
        axes, dims = None, builder.shapes[node.outputs[0]]
        if op(node) == "Transpose":
            axes = [view.axes[axis] for axis in attribute(node, "perm") or range(len(view.axes))[::-1]]
        elif op(node) in RESHAPES and dims is not None:
            axes = regroup(view.factors, dims)
        if axes is None:
            break
        view = View(node.outputs[0], axes, view.scale, (*view.nodes, node))
    return view


def cost(view: View, axes: Sequence[Axis]) -> int:
    """The number of kernels that `arrange` needs."""
    present, wanted = view.factors, leaves(*axes)
    return (present != [factor for factor in wanted if factor in present]) + (len(present) != len(wanted))


def arrange(view: View, axes: Sequence[Axis], builder: FusionBuilder) -> ir.Value:
    """The view's data with these axes, repeated along the factors that it lacks."""
    value, present, wanted = view.value, view.factors, leaves(*axes)
    order = [present.index(factor) for factor in wanted if factor in present]
    if len(order) != len(present):
        raise NearMiss("its operands do not agree on their axes")
    if order != sorted(order):
        value = builder.reshape(value, [factor.size for factor in present])
        value = builder.add("Transpose", value, perm=order)
    if len(wanted) != len(present):
        value = builder.reshape(value, [factor.size if factor in present else 1 for factor in wanted])
        repeats = builder.vector([1 if factor in present else factor.size for factor in wanted])
        value = builder.add("Expand", value, repeats)
    return builder.reshape(value, [extent(axis) for axis in axes])


def operand_view(value: ir.Value, axes: list[Axis], builder: FusionBuilder) -> View:
    """The view of an operand that is broadcast to `axes`. Where it may or may not have size 1, it is expanded."""
    dims = builder.dims(value)
    if (own := broadcast_axes(axes, dims, builder.shapes)) is not None:
        return View(value, own)
    if len(dims) > len(axes):
        raise NearMiss("its operands do not agree on their axes")
    own = [[] if dim == 1 else axis for dim, axis in zip(dims, axes[len(axes) - len(dims) :], strict=True)]
    return View(builder.expand(value, [extent(axis) for axis in own]), own)


def moved(dims: Dims, order: list[int]) -> Dims:
    return tuple(dims[axis] for axis in order)


def in_order(views: list[View], axes: list[Axis]) -> View | None:
    """The earliest of the views that holds its data in the order of these axes."""
    return next((view for view in reversed(whole(views)) if not cost(view, axes)), None)


def padded(dims: Dims) -> Dims:
    """As it is broadcast against an image."""
    return (1,) * (4 - len(dims)) + dims


def stored_last(value: ir.Value, near: ir.Node, builder: FusionBuilder) -> ir.Value | None:
    """A tensor that already holds the image's data with its channels last, whatever its shape."""
    axes = fresh_axes(padded(dims := builder.dims(value)))
    views = trace_back(View(value, axes[4 - len(dims) :]), near, builder.shapes)
    found = in_order(views, [axes[axis] for axis in TO_LAST])
    return None if found is None else found.value


def to_last(value: ir.Value, builder: FusionBuilder) -> ir.Value:
    """An image, or what is broadcast against one, with its channels last. A Transpose before it cancels."""
    dims = padded(builder.dims(value))
    if set(dims) == {1}:
        return value
    if (tensor := weight(value)) is not None:
        sizes = (1,) * (4 - len(tensor.shape)) + tuple(tensor.shape.numpy())
        shape = [sizes[axis] for axis in TO_LAST]
        return builder.derived(value, "last", lambda contents: contents.reshape(sizes).transpose(TO_LAST), shape)
    if (found := stored_last(value, builder.node, builder)) is not None:
        return builder.reshape(found, moved(dims, TO_LAST))
    return builder.add("Transpose", builder.reshape(value, dims), perm=TO_LAST)
