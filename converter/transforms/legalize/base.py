"""What all respellings share."""

from typing import Any

import numpy as np
import onnx_ir as ir

from amp_lists.targets import KernelTable

from ...graph.edit import Editor
from ...graph.nodes import FLOAT, label, producer
from ...graph.notes import EXCLUDED, PINNED
from ..driver import NearMiss, Pattern, Rewrite

BOOL = ir.DataType.BOOL


class Respelling(Pattern[ir.Node]):
    """The match is the node that is replaced."""

    def __init__(self, editor: Editor, kernels: KernelTable) -> None:
        self.editor, self.kernels = editor, kernels

    def check(self, match: ir.Node) -> None:
        if PINNED.of(match) and not EXCLUDED.of(match):
            raise NearMiss(f"you put {label(match)} in a list")

    def rewrite(self, match: ir.Node) -> Rewrite:
        return Rewrite({match.outputs[0]: self.spell(Speller(match, self.editor, self.kernels))})

    def spell(self, speller: "Speller") -> ir.Value:
        raise NotImplementedError


class Speller:
    """Adds nodes in front of one, of ops that the target has at the model's opset. They share its exclusion."""

    def __init__(self, node: ir.Node, editor: Editor, kernels: KernelTable) -> None:
        self.node, self.editor, self.kernels = node, editor, kernels
        assert node.inputs[0] is not None
        self.x = node.inputs[0]

    def __call__(self, op: str, *inputs: ir.Value | None, dtype: ir.DataType | None = None, **given: Any) -> ir.Value:
        if not self.kernels.has_kernel(op, self.editor.opset, {}):
            raise NearMiss(f"the target has no {op} at opset {self.editor.opset}")
        result = self.editor.add(self.node, op, *inputs, dtype=dtype, **given)
        producer(result).meta.update(self.node.meta)
        return result

    def number(self, number: float) -> ir.Value:
        return self.editor.constant(np.array(number, (self.x.dtype or FLOAT).numpy()), "number")

    def reduce(self, op: str, value: ir.Value, axes: list[int], *, keepdims: int = 1) -> ir.Value:
        inputs, given = self.editor.axes(op, axes)
        return self(op, value, *inputs, **given, keepdims=keepdims)
