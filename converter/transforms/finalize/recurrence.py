"""Keep TensorRT from moving a Cast into an fp32 recurrence.

It takes a Cast up from 16 bits for a request to sum in fp32, and moves it inside the loop over the steps, where its
shape no longer fits and the build fails. It sees through reshapes and transposes, but not through adding zero.
"""

import numpy as np
import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import FLOAT, is_tensor, op, operands, walk
from ...ops import MOVEMENT
from ...options import LOW_TYPES
from ..driver import Pattern, Rewrite

_RECURRENCES = ("GRU", "LSTM", "RNN", "Scan")


class RecurrenceBarrier(Pattern[ir.Node]):
    kind, roots = "recurrence barrier", ("Cast",)

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.stepped: set[ir.Value] = set()  # What a recurrence steps through, and what that was moved from.
        for node in reversed(list(walk(editor.model.graph))):
            if op(node) in _RECURRENCES:
                self.stepped.update(operands(node)[: None if op(node) == "Scan" else 1])
            elif op(node) in MOVEMENT and not self.stepped.isdisjoint(node.outputs):
                self.stepped.update(operands(node))

    def match(self, node: ir.Node) -> ir.Node | None:
        is_up = is_tensor(node.outputs[0], FLOAT) and is_tensor(node.inputs[0], *LOW_TYPES.values())
        return node if is_up and node.outputs[0] in self.stepped else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        wide, zero = self.editor.copy(match, *match.inputs), self.editor.constant(np.zeros((), np.float32), "zero")
        return Rewrite({match.outputs[0]: self.editor.add(match, "Add", wide, zero)})
