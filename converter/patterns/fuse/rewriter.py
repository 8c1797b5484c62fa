"""What every fusion works with: the target, the type, the shapes, and the record of what was and was not fused."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from amp_lists.targets import Target

from ...graph.edit import Editor
from ...graph.nodes import FLOAT, SHAPE_READERS, TYPE_NAMES, is_tensor, key, op, origins, scalar, weight
from ...graph.shapes import Builder, Dim, Dims, Shapes


@dataclass(frozen=True)
class Fusion:
    """A fusion that was made, or a near miss."""

    kind: str
    at: str  # The output of the node that the pattern is built around.
    op: str = ""  # Empty for a near miss.
    why: str = ""  # Empty unless it is a near miss.
    nodes: tuple[str, ...] = ()


class NearMiss(Exception):
    """The pattern is there, but must be left alone. The message says why."""


class Rewriter(Builder):
    """One pass over the model. Nodes that a near miss leaves behind have no readers, and are swept."""

    def __init__(self, editor: Editor, shapes: Shapes, target: Target, dtype: ir.DataType) -> None:
        super().__init__(editor, shapes)
        self.target, self.dtype = target, dtype

    def has(self, name: str) -> bool:
        return self.target.supports(name, 1 if "." in name else self.editor.opset, TYPE_NAMES[self.dtype])

    def dims(self, value: ir.Value | None) -> Dims:
        if (dims := self.shapes[value]) is None:
            raise NearMiss("a shape in it is not known")
        return dims

    def require_type(self, nodes: Iterable[ir.Node]) -> None:
        """Exclusions and repairs cannot reach inside a fused op, so every node must have the type already."""
        for node in sorted(nodes, key=lambda node: op(node) == "Cast"):
            if op(node) == "Cast" or node.outputs[0].dtype not in (self.dtype, ir.DataType.BOOL):
                what = "changes the type" if op(node) == "Cast" else f"is not {TYPE_NAMES[self.dtype]}"
                raise NearMiss(f"{op(node)} {origins(node)[0]} {what}")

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
        self.declare(value, dims)
        producer(value).meta["origins"] = names(covers)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        self.editor.replace(old, new)
        self.shapes[new] = self.shapes[old]


def made(kind: str, anchor: str, name: str, covers: Sequence[ir.Node]) -> Fusion:
    return Fusion(kind, anchor, name, nodes=names(covers))


def missed(kind: str, node: ir.Node, miss: NearMiss) -> Fusion:
    return Fusion(kind, key(node), why=str(miss), nodes=origins(node))


def names(nodes: Iterable[ir.Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in origins(node)))


def producer(value: ir.Value | None) -> ir.Node:
    node = None if value is None else value.producer()
    assert node is not None
    return node


def source(value: ir.Value | None, near: ir.Node, *ops: str) -> ir.Node | None:
    """The value's producer, if it is one of these ops and in the same graph as `near`."""
    node = None if value is None else value.producer()
    return node if node is not None and node.graph is near.graph and op(node) in ops else None


def few_readers(value: ir.Value) -> list[ir.Node] | None:
    """The nodes that read the value's contents. None if it is an output, or has too many to be part of a pattern."""
    # `uses()` would copy them all, which takes quadratic time on a wide fan-out.
    if value.is_graph_output() or len(value._uses) > 16:
        return None
    return [node for node in value.consumers() if op(node) not in SHAPE_READERS]


def only_reader(value: ir.Value) -> ir.Node | None:
    nodes = few_readers(value) or []
    return nodes[0] if len(nodes) == 1 and (value.is_initializer() or nodes[0].graph is value.graph) else None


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
