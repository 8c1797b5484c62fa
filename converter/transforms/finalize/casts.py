"""Casts that a runtime's own rewrites would move to where the model no longer loads."""

import onnx_ir as ir

from ...analysis.flow import downstream
from ...graph.nodes import FLOAT, attribute, is_low, is_tensor, op, operands, size, walk
from ...graph.notes import EXCLUDED
from ...ops import MOVEMENT
from ...ops.layers import FUSED_MATMUL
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
        return self.builder.barrier(self.builder.copy(node, *node.inputs))


class CastOrder(Pattern):
    """Cast before a Transpose that feeds a MatMul.

    ONNX Runtime swaps the two itself, to fuse the Transpose into the MatMul. If it then finds that it cannot, as when
    the batch axis moves, it is left with a Cast that has no kernel, and the session fails to load.
    """

    kind, roots = "cast order", ("Cast",)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        earlier = operands(node)[0].producer()
        if earlier is None or op(earlier) != "Transpose" or earlier.graph is not node.graph:
            return None
        # The runtime first merges Transposes, so the order that it will find is not known.
        order, products = attribute(earlier, "perm", ()), ("MatMul", FUSED_MATMUL)
        if len(order) <= 2 or not any(op(each) in products for each in node.outputs[0].consumers()):
            return None
        if EXCLUDED.of(earlier):  # It must stay fp32, so it is hidden from the runtime.
            return self.builder.barrier(self.builder.copy(node, *node.inputs))
        return self.builder.add("Transpose", self.builder.copy(node, *earlier.inputs), perm=order)


class TransposeBarrier(Pattern):
    """Hide a Transpose of the batch axis from a MatMul whose other operand has another rank, as a weight does.

    No provider can fuse those two, but with a Cast between them it tries, as in `CastOrder`. The CPU provider puts its
    own Cast there, and then crashes the process.
    """

    kind, roots = "transpose barrier", ("Transpose",)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if not _moves_batch_inwards(node):
            return None
        path = [node.outputs[0], *(each.outputs[0] for each in downstream(node.outputs, _is_taken_out))]
        products = (each for value in path for each in value.consumers() if op(each) in ("MatMul", FUSED_MATMUL))
        if not any(map(is_low, path)) or all(map(self._has_equal_ranks, products)):
            return None
        return self.builder.barrier(self.builder.copy(node, *node.inputs))

    def _has_equal_ranks(self, product: ir.Node) -> bool:
        first, second = (self.shapes[each] for each in operands(product))
        return first is not None and second is not None and len(first) == len(second)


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


def _is_taken_out(node: ir.Node) -> bool:
    """Whether the runtime may remove it from in front of a MatMul, or move it."""
    is_factor = op(node) in ("Div", "Mul") and 1 in map(size, node.inputs)
    return is_factor or op(node) in ("Cast", "Dropout", "Identity")


def _moves_batch_inwards(transpose: ir.Node) -> bool:
    """Whether the first axis becomes one of the last two, and the others keep their order."""
    order = list(attribute(transpose, "perm", ()))
    others = [axis for axis in order if axis]
    return len(order) > 2 and 0 in order[-2:] and order[0] == 1 and others == sorted(others)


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
