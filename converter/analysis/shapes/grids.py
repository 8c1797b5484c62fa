"""Tensors whose elements follow from their own indices: positions, index grids, and masks made of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, op, operand, operands, scalar, weight
from ...ops import RESHAPES
from .contents import NUMERIC
from .dims import Dim, Dims, is_size, is_unwieldy
from .infer import Shapes
from .rules import slice_bounds

INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
NOT_REAL = (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
# a OP b holds where sign * (a - b) + shift >= 0.
COMPARISONS = {"Greater": (1, -1), "GreaterOrEqual": (1, 0), "Less": (-1, -1), "LessOrEqual": (-1, 0)}
POINTWISE: dict[str, Callable[..., Any]] = {**NUMERIC, "Cast": np.asarray, "Where": np.where}
TABLE_LIMIT = 1 << 24


@dataclass(frozen=True)
class Grid:
    """Each element is `offset + steps . index`. With `levels`, it is the first where that is >= 0, else the second."""

    offset: Dim
    steps: Dims
    levels: tuple[float, float] | None = None

    @property
    def fill(self) -> float | None:
        """The number in every element, if there is just one."""
        if self.levels is None:
            return self.offset if isinstance(self.offset, int) and not any(self.steps) else None
        if self.levels[0] == self.levels[1] or all(map(is_size, (self.offset, *self.steps))):
            return self.levels[0]
        return self.levels[1] if all(is_size(-each) for each in (self.offset + 1, *self.steps)) else None

    def plus(self, other: "Grid", times: Dim = 1) -> "Grid":
        steps = tuple(a + b * times for a, b in zip(self.steps, other.steps, strict=True))
        return Grid(self.offset + other.offset * times, steps)


class Grids:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._known: dict[ir.Value | None, Grid | None] = {None: None}

    def __getitem__(self, value: ir.Value | None) -> Grid | None:
        if value is not None and value not in self._known:
            self._known[value] = self._single(value)
        return self._known[value]

    def learn(self, node: ir.Node) -> None:
        dims = self.shapes[node.outputs[0]] if len(node.outputs) == 1 and not node.domain else None
        grid = None if dims is None or self._single(node.outputs[0]) else self._result(node, dims)
        if dims is not None and grid is not None and not any(map(is_unwieldy, (grid.offset, *grid.steps))):
            steps = tuple(0 if dim == 1 else step for dim, step in zip(dims, grid.steps, strict=True))
            grid, result = replace(grid, steps=steps), node.outputs[0]
            self._known[result] = grid if grid.fill is None else _filled(grid.fill, result, len(dims))

    def stored(self, value: ir.Value | None) -> Grid | None:
        """Like `[]`, but it also looks through a larger constant for a triangle."""
        tensor = weight(value)
        if self[value] is None and tensor is not None and 1 < tensor.size <= TABLE_LIMIT:
            shape = tensor.shape.numpy()
            if len(shape) > 1 and tensor.size == shape[-1] ** 2 == shape[-2] ** 2 and tensor.dtype not in NOT_REAL:
                self._known[value] = _triangle(tensor.numpy())
        return self[value]

    def indices(self, node: ir.Node) -> list[Grid] | None:
        """The index that a GatherND uses on each axis of its data."""
        stack, data = node.inputs[1], self.shapes[node.inputs[0]]
        concat, rank = None if stack is None else stack.producer(), len(self.shapes[stack] or ())
        if concat is None or op(concat) != "Concat" or attribute(concat, "axis") not in (-1, rank - 1):
            return None
        grids = [self[part] for part in concat.inputs if (self.shapes[part] or ())[-1:] == (1,)]
        found = [Grid(grid.offset, grid.steps[:-1]) for grid in grids if grid and not grid.levels]
        fits = data is not None and len(found) == len(concat.inputs) == len(data) and not attribute(node, "batch_dims")
        return found if fits and all(is_size(each) for grid in found for each in (grid.offset, *grid.steps)) else None

    def _single(self, value: ir.Value) -> Grid | None:
        if value.dtype in INTEGERS:
            items, dims = self.shapes.elements(value) or [], self.shapes[value] or ()
            return Grid(items[0], (0,) * len(dims)) if len(items) == 1 and items[0] is not None else None
        if value.dtype in NOT_REAL or (number := scalar(value)) is None:
            return None
        return _filled(number, value, len(self.shapes[value] or ()))

    def _result(self, node: ir.Node, dims: Dims) -> Grid | None:
        name, source = node.op_type, operand(node, 0)
        if name == "ConstantOfShape":
            fill = attribute(node, "value")
            return _filled(0 if fill is None else fill.numpy().item(), node.outputs[0], len(dims))
        if name in POINTWISE:
            grids = [self._broadcast(value, dims) for value in operands(node)]
            return _combine(node, [grid for grid in grids if grid], len(dims)) if all(grids) else None
        grid, before = self.stored(source) if name == "Slice" else self[source], self.shapes[source]
        if grid is None or before is None:
            return None
        fill = grid.fill
        if fill is not None and name in (*RESHAPES, "Expand", "Gather", "GatherND", "Slice", "Tile", "Transpose"):
            return _filled(fill, node.outputs[0], len(dims))
        match name:
            case "Range" if not grid.levels and (step := self[node.inputs[2]]):
                return Grid(grid.offset, (step.offset,))
            case "Expand":
                return self._broadcast(source, dims)
            case "Transpose":
                order = attribute(node, "perm") or range(len(dims))[::-1]
                return replace(grid, steps=tuple(grid.steps[axis] for axis in order))
            case "Slice" if bounds := slice_bounds(self.shapes, node):
                if all(step == 1 and start is not None and is_size(start) for _, start, _, step in bounds):
                    return replace(grid, offset=sum((grid.steps[a] * start for a, start, *_ in bounds), grid.offset))
            case "Resize" if fill is not None and attribute(node, "mode", "nearest") == "nearest":
                if attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
                    return _filled(fill, node.outputs[0], len(dims))
            case "CumSum" if fill == 0:
                return grid
            case "Concat" if len(node.inputs) == 2 and not grid.levels:
                return self._joined(node, grid, before)
            case "GatherND" if not grid.levels and (indices := self.indices(node)):
                result = Grid(grid.offset, (0,) * len(dims))
                for index, stride in zip(indices, grid.steps, strict=True):
                    result = result.plus(index, stride)
                return result
            case "Trilu" if fill is not None:
                shift = self[operand(node, 1)] if operand(node, 1) is not None else Grid(0, ())
                sign = 1 if attribute(node, "upper", 1) else -1
                return shift and Grid(shift.offset * -sign, (*(0 for _ in dims[2:]), -sign, sign), (fill, 0))
            case _ if name in RESHAPES and [dim for dim in before if dim != 1] == [dim for dim in dims if dim != 1]:
                steps = iter([step for dim, step in zip(before, grid.steps, strict=True) if dim != 1])
                return replace(grid, steps=tuple(0 if dim == 1 else next(steps) for dim in dims))
        return None

    def _broadcast(self, value: ir.Value | None, dims: Dims) -> Grid | None:
        grid, own, unclipped = self[value], self.shapes[value], self.shapes.unknowns.unclipped
        if grid is None or own is None:
            return None
        # An axis of another size may turn out to be 1, and then the element would not follow the index.
        if any(
            step and unclipped(a) != unclipped(b)
            for step, a, b in zip(grid.steps[::-1], own[::-1], dims[::-1], strict=False)
        ):
            return None
        return replace(grid, steps=(0,) * (len(dims) - len(own)) + grid.steps)

    def _joined(self, node: ir.Node, first: Grid, before: Dims) -> Grid | None:
        """One element in front of a ramp that carries it on, as `torch.diff` has with `prepend`."""
        second, axis = self[node.inputs[1]], attribute(node, "axis") % len(before)
        if second is None or second.levels or self.shapes.unknowns.unclipped(before[axis]) != 1:
            return None
        # The element is a slice of the ramp itself, so it is missing only if the whole result is empty.
        rest = (self.shapes[node.inputs[1]] or before)[axis]
        if before[axis] not in (1, self.shapes.unknowns.result("Slice", rest, 0, 1)):
            return None
        same = all(a == b or place == axis for place, (a, b) in enumerate(zip(first.steps, second.steps, strict=True)))
        return Grid(first.offset, second.steps) if same and first.offset + second.steps[axis] == second.offset else None


def _filled(number: float, value: ir.Value, rank: int) -> Grid:
    return Grid(int(number), (0,) * rank) if value.dtype in INTEGERS else Grid(0, (0,) * rank, (number, number))


def _triangle(table: np.ndarray) -> Grid | None:
    square = table.reshape(table.shape[-2:])
    below, above = square[0, 0], square[0, 1]
    if not np.array_equal(square, np.where(np.tri(len(square), dtype=bool), below, above)):
        return None
    return Grid(0, (*(0,) * (table.ndim - 2), 1, -1), (float(below), float(above)))


def _combine(node: ir.Node, grids: list[Grid], rank: int) -> Grid | None:
    """The result of an op that works element by element."""
    name, dtype, zero = node.op_type, node.outputs[0].dtype, Grid(0, (0,) * rank)
    a, b = grids[0], grids[-1]
    if not any(grid.levels for grid in grids):
        if name in ("Add", "Sub"):
            return a.plus(b, 1 if name == "Add" else -1)
        if name == "Mul" and not (any(a.steps) and any(b.steps)):
            return zero.plus(a, b.offset) if any(a.steps) else zero.plus(b, a.offset)
        if name == "Cast" and dtype in INTEGERS:
            return a
        if name in COMPARISONS:
            sign, shift = COMPARISONS[name]
            return replace(Grid(shift, zero.steps).plus(a, sign).plus(b, -sign), levels=(1, 0))
    varying = {(grid.offset, grid.steps) for grid in grids if grid.fill is None}
    if len(varying) > 1 or dtype is None or dtype in NOT_REAL:
        return None
    levels = [grid.levels if grid.fill is None else (grid.fill, grid.fill) for grid in grids]
    if None in levels:
        return None
    with np.errstate(all="ignore"):
        first, second = POINTWISE[name](*(np.array(each, float) for each in levels)).astype(dtype.numpy()).tolist()
    if dtype in INTEGERS and max(abs(first), abs(second)) > 1 << 24:
        return None
    return Grid(*(varying.pop() if varying else (0, zero.steps)), (first, second))
