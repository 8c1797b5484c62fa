"""Casts that a runtime's own rewrites would move to where the model no longer loads."""

import onnx_ir as ir

from ...graph.nodes import FLOAT, is_low, is_tensor, op, operands, walk
from ...ops import MOVEMENT
from ..driver import Pattern

_RECURRENCES = ("GRU", "LSTM", "RNN", "Scan")


class NormBarrier(Pattern):
    """Keep ONNX Runtime from swallowing a Cast when it fuses a decomposed fp32 norm.

    When a Cast up to fp32 feeds only such a norm, the runtime takes the Cast into its fused op. That op then has
    16-bit data and an fp32 scale, and fails to load.
    """

    kind, roots = "norm barrier", ("Cast",)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if not _widens(node) or not _feeds_only_a_norm(node.outputs[0]):
            return None
        return self.builder.behind_barrier(node)


class RecurrenceBarrier(Pattern):
    """Keep TensorRT from moving a Cast into an fp32 recurrence.

    It takes a Cast up from 16 bits for a request to sum in fp32, and moves it inside the loop over the steps, where its
    shape no longer fits and the build fails. It sees through reshapes and transposes, but not through adding zero.
    """

    kind, roots = "recurrence barrier", ("Cast",)

    def prepare(self) -> None:
        self.stepped: set[ir.Value] = set()  # What a recurrence steps through, and what that was moved from.
        for node in reversed(list(walk(self.editor.model.graph))):
            if op(node) in _RECURRENCES:
                self.stepped.update(operands(node)[: None if op(node) == "Scan" else 1])
            elif op(node) in MOVEMENT and not self.stepped.isdisjoint(node.outputs):
                self.stepped.update(operands(node))

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if not _widens(node) or node.outputs[0] not in self.stepped:
            return None
        return self.builder.add("Add", self.builder.copy(node, *node.inputs), 0)


def _widens(cast: ir.Node) -> bool:
    return is_tensor(cast.outputs[0], FLOAT) and is_low(cast.inputs[0])


def _feeds_only_a_norm(value: ir.Value) -> bool:
    nodes = value.consumers()
    if {op(node) for node in nodes} not in ({"ReduceMean", "Sub"}, {"Pow", "Div"}):
        return False
    centred = [each for node in nodes if op(node) == "Sub" for each in node.outputs[0].consumers()]
    divisions = [node for node in (*nodes, *centred) if op(node) == "Div"]
    # A core that casts back before its scale is fused soundly.
    return any(op(reader) == "Mul" for node in divisions for reader in node.outputs[0].consumers())
