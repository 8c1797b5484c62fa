"""What every fusion works with: the target, the type and the shapes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...analysis.flow import Readers
from ...analysis.shapes import Builder, Dim, Dims, Shapes
from ...graph.edit import Editor
from ...graph.nodes import FLOAT, TYPE_NAMES, is_tensor, label, op, producer, scalar, stands_for, weight
from ...graph.notes import ORIGINS
from ...targets import Target
from ..driver import Match, NearMiss, Pattern


class FusionBuilder(Builder):
    """For one pass over the model. What it cannot build on the target is a near miss."""

    def __init__(self, editor: Editor, shapes: Shapes, target: Target, dtype: ir.DataType) -> None:
        super().__init__(editor, shapes)
        self.target, self.dtype, self.readers = target, dtype, Readers()
        self._derived: dict[tuple[ir.Value, str], ir.Value] = {}

    def has(self, name: str, later_opset: int = 0) -> bool:
        opset = 1 if "." in name else max(self.editor.opset, later_opset)
        return self.target.kernels.supports(name, opset, TYPE_NAMES[self.dtype])

    def dims(self, value: ir.Value | None) -> Dims:
        if (dims := self.shapes[value]) is None:
            raise NearMiss("a shape in it is not known")
        return dims

    def require_type(self, nodes: Iterable[ir.Node]) -> None:
        """Exclusions and repairs cannot reach inside a fused op, so every node must have the type already."""
        for node in sorted(nodes, key=lambda node: op(node) == "Cast"):
            if op(node) == "Cast" or node.outputs[0].dtype not in (self.dtype, ir.DataType.BOOL):
                what = "changes the type" if op(node) == "Cast" else f"is not {TYPE_NAMES[self.dtype]}"
                raise NearMiss(f"{label(node)} {what}")

    def add(
        self, before: ir.Node, op: str, *inputs: ir.Value, dtype: ir.DataType | None = None, **attributes: Any
    ) -> ir.Value:
        if (dtype or inputs[0].dtype) == self.dtype and not self.has(op):
            raise NearMiss(f"the target has no {TYPE_NAMES[self.dtype]} {op} at opset {self.editor.opset}")
        return super().add(before, op, *inputs, dtype=dtype, **attributes)

    def vector(self, dims: Sequence[Dim], before: ir.Node) -> ir.Value:
        if self.sources(dims, before) is None:
            raise NearMiss("one of its sizes cannot be read from an earlier tensor")
        return super().vector(dims, before)

    def derived(
        self, value: ir.Value, form: str, function: Callable[[np.ndarray], np.ndarray], shape: Sequence[int]
    ) -> ir.Value:
        """Another form of a constant, which is stored once however many nodes ask for it."""
        if (value, form) not in self._derived:
            self._derived[value, form] = self.editor.derive(function, [value], f"{value.name}_{form}", shape=shape)
        return self._derived[value, form]

    def fused(
        self,
        before: ir.Node,
        name: str,
        inputs: Sequence[ir.Value | None],
        dims: Sequence[Dim] | None,
        covers: Sequence[ir.Node],
        **attributes: Any,
    ) -> ir.Value:
        """A new node that stands for `covers`."""
        inputs = list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        value = self.editor.add(before, name, *inputs, dtype=self.dtype, **attributes)
        for limit in self.target.limits_of(name, producer(value)):
            if dims and isinstance(dims[0], int) and dims[0] > limit.most:
                raise NearMiss(f"its batch is over {limit.most}, the most that some card's kernel takes")
        self.declare(value, dims)
        ORIGINS.set(producer(value), stands_for(*covers))
        return value


class Fusion(Pattern[Match]):
    def __init__(self, builder: FusionBuilder) -> None:
        self.builder, self.shapes = builder, builder.shapes

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        self.shapes[new] = self.shapes[old]


def source(value: ir.Value | None, near: ir.Node, *ops: str) -> ir.Node | None:
    """The value's producer, if it is one of these ops and in the same graph as `near`."""
    node = None if value is None else value.producer()
    return node if node is not None and node.graph is near.graph and op(node) in ops else None


def uncast(value: ir.Value | None) -> ir.Value | None:
    """The fp32 constant behind a Cast to 16 bits, which is how weights arrive when they are kept in fp32."""
    node = None if value is None else value.producer()
    if node is None or op(node) != "Cast" or node.outputs[0].dtype not in TYPE_NAMES:
        return value
    return node.inputs[0] if is_tensor(node.inputs[0], FLOAT) and weight(node.inputs[0]) is not None else value


def number(value: ir.Value | None) -> float | None:
    return scalar(uncast(value))


def is_vector(value: ir.Value | None, length: Dim) -> bool:
    """Whether it is a constant of that one axis."""
    tensor = weight(uncast(value))
    return tensor is not None and tuple(tensor.shape.numpy()) == (length,)
