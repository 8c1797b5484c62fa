"""The shapes that go into and come out of If, Loop and Scan."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ...graph.nodes import attribute, bodies, op
from .dims import Dims, unknowns
from .known import Known
from .rules import Result

# A body is read this often before its state's sizes are given up. Only a few loops deep, as the readings multiply.
_READINGS, _DEEPEST = 4, 3


class ControlFlow:
    def __init__(self, shapes: Known, visit: Callable[[ir.Graph, ir.Graph | None], None]) -> None:
        self.shapes, self._visit, self._depth = shapes, visit, 0

    def results(self, node: ir.Node) -> list[Result]:
        graphs, first_unknown = list(bodies(node)), self.shapes.unknowns.count
        body, given = graphs[0], [self.shapes[value] for value in node.inputs]
        if op(node) == "If" and len(graphs) == 2:
            return list(map(_common, *(self._read(node, graph, []) for graph in graphs)))
        if op(node) == "Loop" and len(body.inputs) == len(given) >= 2 and len(body.outputs) == len(node.outputs) + 1:
            states, steps = self._iterate(node, body, given[2:], before=[None, None], skipped=1)
            return [*states, *(_stacked(_outer(dims, first_unknown), 0) for dims in steps)]
        count = len(given) - attribute(node, "num_scan_inputs", 0)
        if op(node) == "Scan" and len(body.inputs) == len(given) > count >= 0 and len(body.outputs) >= count:
            axes = attribute(node, "scan_input_axes") or [0] * len(given)
            slices = list(map(_sliced, given[count:], axes))
            states, steps = self._iterate(node, body, given[:count], after=slices)
            places = attribute(node, "scan_output_axes") or [0] * len(steps)
            return [*states, *map(_stacked, (_outer(dims, first_unknown) for dims in steps), places)]
        for graph in graphs:
            self._read(node, graph, [])
        return []

    def _iterate(
        self,
        node: ir.Node,
        body: ir.Graph,
        states: Sequence[Result],
        *,
        before: Sequence[Result] = (),
        after: Sequence[Result] = (),
        skipped: int = 0,
    ) -> tuple[list[Result], list[Dims | None]]:
        """The shapes of the state in every iteration, and of the body's other results.

        By induction: a size holds throughout if the body, given it, gives it back.
        """
        self._depth += 1
        for left in reversed(range(_READINGS if self._depth <= _DEEPEST else 1)):
            assumed: list[Result] = list(states) if left else [None] * len(states)
            found = self._read(node, body, [*before, *assumed, *after])[skipped:]
            if (states := list(map(_common, assumed, found))) == assumed:
                break
        self._depth -= 1
        return assumed, found[len(assumed) :]

    def _read(self, node: ir.Node, body: ir.Graph, inputs: Sequence[Result]) -> list[Dims | None]:
        """The shapes of the body's results. An input whose shape is not given has its declared rank."""
        self.shapes.forget(body)
        for index, value in enumerate(body.inputs):
            dims = inputs[index] if index < len(inputs) else None
            if dims is None and value.shape is not None and isinstance(value.type, ir.TensorType):
                dims = [None] * len(value.shape)
            self.shapes[value] = dims
        self._visit(body, node.graph)
        found = [self.shapes[value] for value in body.outputs]
        self.shapes.unknowns.enter(node.graph)
        return found


def _common(first: Result, second: Result) -> Result:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _outer(dims: Dims | None, first_unknown: int) -> Result:
    """The sizes that mean something outside the body."""
    return dims and [dim if max(unknowns(dim), default=-1) < first_unknown else None for dim in dims]


def _sliced(dims: Dims | None, axis: int) -> Result:
    return [dim for place, dim in enumerate(dims) if place != axis % len(dims)] if dims else None


def _stacked(dims: Result, axis: int) -> Result:
    if dims is None:
        return None
    axis %= len(dims) + 1
    return (*dims[:axis], None, *dims[axis:])
