"""The one way to add nodes to a graph."""

from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from .edit import Editor
from .nodes import BOOL, COMPARISONS, FLOAT, INT64, SHAPE_READERS, op, operands, producer, rank, stands_for
from .notes import ORIGINS

# A number becomes a constant of the type of the tensor beside it, and a list becomes a vector of int64.
Operand = ir.Value | float | Sequence[int] | None

# The attributes that became inputs, in the order of those inputs, and the opset at which they did.
_INPUTS_SINCE = {
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd"), (18, ("axes",))),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, ("axes",))),
    "Clip": (11, ("min", "max")),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
}


class NearMiss(Exception):
    """A rewrite would apply here, but must not or cannot be made. The message says why."""


class Builder:
    """Adds nodes at one place of a graph, in the form that the model's opset has.

    Give what was once an attribute as a keyword, at any opset: `builder.add("ReduceSum", x, axes=[1])`.
    """

    dtype = FLOAT
    """Of a number that has no tensor beside it."""

    def __init__(self, editor: Editor, before: ir.Node | None = None) -> None:
        """With no node to go in front of, new nodes go at the end of the main graph."""
        self.editor, self.opset = editor, editor.opset
        self._graph, self._before = editor.model.graph, before
        self._behind: ir.Node | None = None
        self._stands_for = before
        self._constants: dict[Hashable, ir.Value] = {}

    @property
    def node(self) -> ir.Node:
        """The one that new nodes go in front of."""
        assert self._before is not None
        return self._before

    def at(self, node: ir.Node) -> Self:
        """This builder, in front of another node. New nodes stand for that one in the report."""
        return self._moved(before=node, stands_for=node)

    def after(self, value: ir.Value) -> Self:
        """This builder, at the first place where the value can be read."""
        if (maker := value.producer()) is not None:
            return self._moved(behind=maker, stands_for=maker)
        graph = value.graph or self.editor.model.graph
        return self._moved(before=next(iter(graph), None), graph=graph)

    def at_end(self, graph: ir.Graph) -> Self:
        return self._moved(graph=graph)

    def _moved(self, **place: Any) -> Self:
        moved = copy(self)
        moved._before, moved._behind, moved._stands_for = map(place.get, ("before", "behind", "stands_for"))
        moved._graph = place.get("graph", self._graph)
        return moved

    def add(
        self,
        op: str,
        *inputs: Operand,
        name: str | None = None,
        dtype: ir.DataType | None = None,
        shape: ir.Shape | Sequence[int] | None = None,
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Value:
        """The first result of a new node. `op` may have a domain, as in `com.microsoft.Gelu`."""
        since, moved = _INPUTS_SINCE.get(op, (0, ()))
        if self.opset >= since:
            inputs += tuple(attributes.pop(each) for each in moved if each in attributes)
        if op == "Split" and self.opset >= 18 and len(inputs) == 1:
            attributes["num_outputs"] = outputs
        domain, _, op_type = op.rpartition(".")
        if domain:
            self.editor.model.opset_imports.setdefault(domain, 1)
        if name is None:
            name = op_type if self._stands_for is None else f"{self._stands_for.outputs[0].name}_{op_type}"
        values = self.values(op, inputs)
        dtype = dtype or result_type(op, values, attributes)
        results = [ir.val(self.editor.name(name), dtype) for _ in range(outputs)]
        results[0].shape = None if shape is None else ir.Shape(shape)
        node_name = self.editor.name(f"{name}_node")
        self._insert(ir.node(op_type, values, attributes, domain=domain, outputs=results, name=node_name))
        return results[0]

    def values(self, op: str, inputs: Sequence[Operand]) -> list[ir.Value | None]:
        """The operands as tensors."""
        tensors = [each for each in inputs[op == "Where" :] if isinstance(each, ir.Value)]
        like = (tensors[0].dtype if tensors else None) or self.dtype

        def value(operand: Operand) -> ir.Value | None:
            if operand is None or isinstance(operand, ir.Value):
                return operand
            if isinstance(operand, Sequence):
                return self.constant(list(operand))
            return self.constant(operand, INT64 if op == "Gather" else like)

        return list(map(value, inputs))

    def _insert(self, node: ir.Node) -> None:
        if self._behind is not None:
            self._behind.append(node)
            self._behind = node
        elif self._before is not None:
            self._before.prepend(node)
        else:
            self._graph.append(node)
        if self._stands_for is not None:
            ORIGINS.set(node, stands_for(self._stands_for))
        self.editor.drafted[node] = None

    def constant(self, numbers: Any, dtype: ir.DataType = INT64) -> ir.Value:
        """A small constant, stored once. For a weight, see `Editor.constant`."""
        contents = np.array(numbers, dtype.numpy())
        key = dtype, contents.shape, contents.tobytes()
        if key not in self._constants or not self._constants[key].is_initializer():  # A sweep may have taken it.
            self._constants[key] = self.editor.constant(contents, "constant")
        return self._constants[key]

    def reshape_exactly(self, value: ir.Value, sizes: ir.Value) -> ir.Value:
        """To sizes that are computed, where a 0 is an empty axis and copies none. Only from opset 14 can it say so."""
        if self.opset < 14:
            return self.add("Reshape", value, sizes)
        return self.add("Reshape", value, sizes, allowzero=1)

    def barrier(self, value: ir.Value) -> ir.Value:
        """The same tensor, behind nodes that launch nothing and stop a runtime's fusions.

        At fixed sizes, ONNX Runtime would merge a lone Reshape into a Transpose.
        """
        flat = self.add("Flatten", value, axis=min(rank(value) or 0, 1))
        return self.reshape_exactly(flat, self.add("Shape", value))

    def behind_barrier(self, node: ir.Node, *inputs: ir.Value) -> ir.Value:
        """A one-output node again, perhaps with other inputs of the same shapes, and a barrier after it."""
        result = self.copy(node, *(inputs or node.inputs))
        result.shape = node.outputs[0].shape
        return self.barrier(result)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.add("Cast", value, shape=value.shape, to=dtype)

    def size(self, value: ir.Value, axis: int | Sequence[int]) -> ir.Value:
        """The size of an axis at run time: a scalar for one axis, and a vector for a list."""
        return self.add("Gather", self.add("Shape", value), axis)

    def copy(self, node: ir.Node, *inputs: Operand, **changed: Any) -> ir.Value:
        """A one-output node again, with other inputs or attributes, to take the place of the first."""
        settings: dict[str, Any] = {**node.attributes, **changed}
        result = Builder.add(self.at(node), op(node), *inputs, dtype=node.outputs[0].dtype, **settings)
        twin = producer(result)
        twin.name, twin.doc_string = node.name, node.doc_string
        twin.meta.update(node.meta)
        twin.metadata_props.update(node.metadata_props)
        return result

    def widened(self, node: ir.Node) -> ir.Value:
        """A one-output node again, in fp32 between Casts, to take the place of the 16-bit one."""
        builder, low = Builder(self.editor, node), node.outputs[0].dtype
        casts = {value: builder.cast(value, FLOAT) for value in dict.fromkeys(operands(node)) if value.dtype == low}
        wide = builder.copy(node, *(value and casts.get(value, value) for value in node.inputs))
        wide.type, wide.shape = ir.TensorType(FLOAT), node.outputs[0].shape
        producer(wide).domain = node.domain  # A composite stays one.
        return builder.add("Cast", wide, to=low)


def result_type(op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> ir.DataType | None:
    if op == "Cast":
        return ir.DataType(attributes["to"])
    if op in SHAPE_READERS:
        return INT64
    if op in COMPARISONS or op in ("IsInf", "IsNaN"):
        return BOOL
    return next((each.dtype for each in inputs[op == "Where" :] if each is not None), None)
