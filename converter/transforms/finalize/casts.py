"""Casts that a runtime's own rewrites would move to where the model no longer loads."""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import downstream, is_plain, upstream
from ...graph.nodes import FLOAT, attribute, is_low, is_tensor, op, operands, producer, size, walk
from ...ops import MOVEMENT, RESHAPES
from ...ops.layers import FUSED_MATMUL
from ..driver import Pattern

_RECURRENCES = ("GRU", "LSTM", "RNN", "Scan")
_LAYOUT = ("Transpose", *RESHAPES)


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


class TransposeBarrier(Pattern):
    """Hide a Transpose of the batch axis from a MatMul that cannot take it in.

    ONNX Runtime moves a Cast from between the two in order to fuse them. If it then finds that the MatMul's operands
    differ in rank, it is left with a Cast that has no kernel, and fails to load or crashes. The CPU provider puts such
    a Cast before every 16-bit MatMul.
    """

    kind, roots = "transpose barrier", ("Transpose",)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        path = [node.outputs[0], *(each.outputs[0] for each in downstream(node.outputs, _is_taken_out))]
        products = [each for value in path for each in value.consumers() if op(each) in ("MatMul", FUSED_MATMUL)]
        # The runtime inlines an If whose condition it can compute.
        may_go_on = node.graph is not self.editor.model.graph and any(value.is_graph_output() for value in path)
        if all(map(is_low, path)):
            products = [each for each in products if not self._has_equal_ranks(each)]
        is_in_reach = may_go_on or (products and any(map(is_low, path)))
        if not is_in_reach or not any(map(_moves_batch_inwards, _merged_orders(node))):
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


def _merged_orders(transpose: ir.Node) -> Iterator[list[int]]:
    """Its order of axes, and those that it gets if the runtime pushes an earlier Transpose down into it."""
    yield (order := list(attribute(transpose, "perm", ())))
    between = upstream(transpose.inputs, lambda node: is_plain(node) and op(node) not in _LAYOUT, operands)
    for value in (value for node in (transpose, *between) for value in operands(node)):
        if op(value.producer()) == "Transpose" and len(earlier := attribute(producer(value), "perm", ())) == len(order):
            yield [earlier[axis] for axis in order]


def _moves_batch_inwards(order: list[int]) -> bool:
    """Whether the first axis becomes one of the last two, and the others keep their order."""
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
