"""What each spelling writes with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from amp_lists.signatures import signature
from amp_lists.targets import KernelTable

from ...analysis.shapes import Dims, Shapes
from ...analysis.types import opset_of
from ...graph.edit import Editor
from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, attribute, op, operand, producer
from ..driver import NearMiss
from ..legalize.base import Speller

INT64 = ir.DataType.INT64
END = 2**31 - 1


class Writer(Speller):
    """Whatever it writes means the same from opset 11 on."""

    has_empty_rows = True
    """Whether a query may see no key."""

    def __init__(self, node: ir.Node, editor: Editor, kernels: KernelTable, shapes: Shapes) -> None:
        super().__init__(node, editor, kernels)
        self.shapes, self.dtype = shapes, node.outputs[0].dtype or FLOAT

    def inputs(self, count: int) -> list[Any]:
        """None for each that is left out. The spelling knows no later input, so the node must have none."""
        if any(value is not None for value in self.node.inputs[count:]):
            raise NearMiss(f"it has more than {count} inputs")
        return [operand(self.node, index) for index in range(count)]

    def setting(self, name: str, default: Any = None) -> Any:
        formal = signature(op(self.node), opset_of(self.node, self.editor.model))
        stated = formal.attributes[name].default if formal and name in formal.attributes else None
        return attribute(self.node, name, default if stated is None else stated)

    def refuse(self, *settings: str) -> None:
        for name in settings:
            if self.setting(name):
                raise NearMiss(f"it has {name}")

    def dims(self, value: ir.Value, *ranks: int) -> Dims:
        if (dims := self.shapes[value]) is None:
            raise NearMiss("the rank of an input is not known")
        if ranks and len(dims) not in ranks:
            raise NearMiss(f"an input has {len(dims)} axes")
        return dims

    def width(self, value: ir.Value) -> int:
        if not isinstance(size := self.dims(value)[-1], int):
            raise NearMiss("the last axis of an input is not fixed")
        return size

    def number(self, number: float) -> ir.Value:
        return self.editor.constant(np.array(number, self.dtype.numpy()), "number")

    def unit(self, name: str, *inputs: ir.Value | None, **given: Any) -> ir.Value:
        present = (value for value in inputs if value is not None)
        result = self.editor.add(self.node, f"{COMPOSITE_DOMAIN}.{name}", *present, **given)
        producer(result).meta.update(self.node.meta)
        return result

    def plus(self, first: ir.Value, *others: ir.Value | None) -> ir.Value:
        for other in others:
            first = first if other is None else self("Add", first, other)
        return first

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self("Cast", value, dtype=dtype, to=dtype)

    def reshape(self, value: ir.Value, *sizes: int) -> ir.Value:
        return self("Reshape", value, self.editor.integers(sizes, "shape"))

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        if self.editor.opset >= 13:
            return self("Unsqueeze", value, self.editor.integers(axes, "axes"))
        return self("Unsqueeze", value, axes=list(axes))

    def part(self, value: ir.Value, start: int, end: int, step: int = 1) -> ir.Value:
        """Of the last axis."""
        return self("Slice", value, *(self.editor.integers([each]) for each in (start, end, -1, step)))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Gather", self("Shape", value, dtype=INT64), self.editor.integers(axis))

    def count(self, size: ir.Value) -> ir.Value:
        return self("Range", self.editor.integers(0), size, self.editor.integers(1))


# Gives the node's results, in order. None is one that it does not make.
Spelling = Callable[[Writer], Sequence[ir.Value | None]]
