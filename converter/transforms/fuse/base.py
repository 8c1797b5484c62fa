"""What every fusion works with: the target, the type and the shapes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from ...analysis.flow import Readers
from ...analysis.shapes import Dim, Dims, ShapeBuilder, Shapes
from ...graph.builder import Operand
from ...graph.edit import Editor
from ...graph.nodes import (
    BOOL,
    FLOAT,
    TYPE_NAMES,
    is_tensor,
    label,
    op,
    operand_orders,
    operands,
    producer,
    scalar,
    stands_for,
    weight,
)
from ...graph.notes import ORIGINS
from ...targets import Target
from ..driver import NearMiss, Pattern, Rewrite


class Phase(IntEnum):
    """The passes over the model, in order. Each matches what the one before it has left."""

    FIRST = auto()
    SHARED_CACHE = auto()
    MASKS = auto()
    ATTENTION = auto()
    AFTER_ATTENTION = auto()
    BEFORE_LAYOUT = auto()
    LAYOUT = auto()
    EPILOGUES = auto()  # What follows a layer: its bias, its activation, the residual and the norm.
    AFTER_EPILOGUES = auto()
    LAST = auto()


class FusionBuilder(ShapeBuilder):
    """For one pass over the model. What it cannot build on the target is a near miss."""

    def __init__(self, editor: Editor, shapes: Shapes, target: Target, dtype: ir.DataType) -> None:
        super().__init__(editor, shapes)
        self.target, self.dtype, self.readers = target, dtype, Readers()
        self._derived: dict[tuple[ir.Value, str], ir.Value] = {}

    def has(self, name: str, later_opset: int = 0) -> bool:
        opset = 1 if "." in name else max(self.opset, later_opset)
        return self.target.kernels.supports(name, opset, TYPE_NAMES[self.dtype])

    def dims(self, value: ir.Value | None) -> Dims:
        if (dims := self.shapes[value]) is None:
            raise NearMiss("a shape in it is not known")
        return dims

    def require_type(self, nodes: Iterable[ir.Node]) -> None:
        """Exclusions and repairs cannot reach inside a fused op, so every node must have the type already."""
        for node in sorted(nodes, key=lambda node: op(node) == "Cast"):
            if op(node) == "Cast" or node.outputs[0].dtype not in (self.dtype, BOOL):
                what = "changes the type" if op(node) == "Cast" else f"is not {TYPE_NAMES[self.dtype]}"
                raise NearMiss(f"{label(node)} {what}")

    def require_read_by(self, values: Iterable[ir.Value], nodes: Iterable[ir.Node]) -> None:
        """A fusion gains nothing if the old nodes must stay for another reader."""
        inside = set(nodes)
        for value in values:
            if not inside.issuperset(self.readers.few(value) or [None]):
                raise NearMiss(f"{value.name} is also read elsewhere")

    def add(self, op: str, *inputs: Operand, **settings: Any) -> ir.Value:
        value = super().add(op, *inputs, **settings)
        if value.dtype == self.dtype and not self.has(op):
            raise NearMiss(f"the target has no {TYPE_NAMES[self.dtype]} {op} at opset {self.opset}")
        return value

    def vector(self, dims: Sequence[Dim]) -> ir.Value:
        if self.sources(dims) is None:
            raise NearMiss("one of its sizes cannot be read from an earlier tensor")
        return super().vector(dims)

    def expand(self, value: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        return self.declare(self.add("Expand", value, self.vector(dims)), dims)

    def derived(
        self, value: ir.Value, form: str, function: Callable[[np.ndarray], np.ndarray], shape: Sequence[int]
    ) -> ir.Value:
        """Another form of a constant, which is stored once however many nodes ask for it."""
        if (value, form) not in self._derived:
            self._derived[value, form] = self.editor.derive(function, [value], f"{value.name}_{form}", shape=shape)
        return self._derived[value, form]

    def fused(
        self,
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
        value = self.new(name, *inputs, dtype=self.dtype, **attributes)
        for limit in self.target.limits_of(name, producer(value)):
            if dims and isinstance(dims[0], int) and dims[0] > limit.most:
                raise NearMiss(f"its batch is over {limit.most}, the most that some card's kernel takes")
        ORIGINS.set(producer(value), stands_for(*covers))
        return self.declare(value, dims)

    def sum_output(self, result: ir.Value, index: int) -> ir.Value:
        """Let the fused norm that gives `result` also return the sum that it normalises."""
        node = producer(result)
        node.resize_outputs(index + 1)
        for skipped in node.outputs[1:index]:
            skipped.name = ""
        node.outputs[index].name, node.outputs[index].dtype = self.editor.name("sum"), self.dtype
        return self.declare(node.outputs[index], self.shapes[result])


FUSIONS: list[type["Fusion"]] = []


class Fusion(Pattern):
    """Each subclass in this folder is found, and runs for the targets that name that kind."""

    builder: FusionBuilder
    phase: ClassVar[Phase] = Phase.EPILOGUES
    needs_shared_cache: ClassVar[bool] = False
    absorbs: ClassVar[str] = ""
    """The kind of an earlier fusion that is not reported where this one takes it in."""

    def __init_subclass__(cls) -> None:
        FUSIONS.append(cls)

    def as_one_op(self, covers: Sequence[ir.Node], name: str, *inputs: ir.Value, **attributes: Any) -> Rewrite | None:
        """One node in the place of `covers`, whose last gives the result. None if the target lacks the op."""
        if not self.builder.has(name):
            return None
        self.builder.require_type(covers)
        old = covers[-1].outputs[0]
        result = self.builder.at(covers[-1]).fused(name, inputs, self.shapes[old], covers, **attributes)
        return Rewrite({old: result}, name, covers)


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


@dataclass(frozen=True)
class Linear:
    """`data @ matrix + bias`."""

    data: ir.Value
    matrix: ir.Value
    bias: ir.Value | None
    nodes: tuple[ir.Node, ...]


def split_bias(value: ir.Value, near: ir.Node, builder: FusionBuilder) -> tuple[ir.Value, ir.Value] | None:
    """The two operands, if the value is a tensor plus a constant along its last axis."""
    if (node := source(value, near, "Add")) is not None:
        for data, bias in operand_orders(node):
            if (dims := builder.shapes[data]) and is_vector(bias, dims[-1]):
                return data, bias
    return None


def with_bias(product: ir.Value, builder: FusionBuilder) -> tuple[ir.Value, ir.Value | None]:
    """The sum and the bias, if the product is read only to add a stored one. If not, the product itself."""
    adder = builder.readers.only(product) if builder.readers.is_private(product) else None
    parts = None if adder is None else split_bias(adder.outputs[0], adder, builder)
    if adder is None or parts is None or parts[0] is not product or weight(parts[1]) is None:
        return product, None
    return adder.outputs[0], parts[1]


def linear(value: ir.Value, near: ir.Node, builder: FusionBuilder) -> Linear | None:
    result, bias = split_bias(value, near, builder) or (value, None)
    node = source(result, near, "MatMul")
    if node is None or (matrix := weight(node.inputs[1])) is None or len(matrix.shape) != 2:
        return None
    if bias is not None and weight(bias) is None:
        return None
    nodes = (node, source(value, near, "Add")) if bias is not None else (node,)
    return Linear(operands(node)[0], operands(node)[1], bias, tuple(each for each in nodes if each is not None))
