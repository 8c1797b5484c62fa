"""Keep a Transpose of the batch axis from reaching a MatMul that cannot take it in.

ONNX Runtime pushes Transposes down through most ops and merges them. If one ends at a Cast before a MatMul, it swaps
the two in order to fuse the Transpose. Where that moves the batch and the MatMul's operands differ in rank, it gives
up, is left with a Cast that has no kernel, and fails to load or crashes. The CPU provider puts such a Cast before
every 16-bit MatMul.
"""

from collections.abc import Iterable

import onnx_ir as ir

from ...analysis.flow import downstream, is_plain, sources, upstream
from ...graph.nodes import SHAPE_READERS, attribute, bodies, is_low, op, operands, walk
from ...ops import RESHAPES
from ...ops.layers import FUSED_MATMUL
from ..driver import Pattern

# With these, any Transpose may become one of the batch.
_CHANGE_AXES = ("Gather", "Reduce", "Reshape", "Squeeze", "Unsqueeze")


class TransposeBarrier(Pattern):
    kind, roots = "transpose barrier", ("MatMul", FUSED_MATMUL)

    def prepare(self) -> None:
        nodes = list(walk(self.editor.model.graph))
        self._owners = [node for node in nodes if any(bodies(node))]
        orders = {node.outputs[0]: attribute(node, "perm", (-1,)) for node in nodes if op(node) == "Transpose"}
        orders = {value: order for value, order in orders.items() if len(order) != 2}
        changed = (value for value in self._pushed_to(orders) if op(value.producer()).startswith(_CHANGE_AXES))
        moved = self._pushed_to([*changed, *(value for value, order in orders.items() if order[0] != 0)])
        self._unsafe = self._pushed_to(filter(is_low, moved))

    def _pushed_to(self, starts: Iterable[ir.Value]) -> set[ir.Value]:
        """The runtime inlines an If whose condition it can compute, so they also leave bodies."""
        found: set[ir.Value] = set()
        while fresh := set(starts) - found:
            found |= fresh | {value for node in downstream(fresh, _lets_through) for value in node.outputs}
            starts = [value for node in self._owners if not found.isdisjoint(sources(node)) for value in node.outputs]
        return found

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        pair = operands(node)
        if self._unsafe.isdisjoint(pair):
            return None
        first, second = ranks = [None if (dims := self.shapes[each]) is None else len(dims) for each in pair]
        hidden = [each for each, rank in zip(pair, ranks, strict=True) if each in self._unsafe and (rank or 3) > 2]
        # The runtime may not know the ranks, so a Cast that is there already is always hidden.
        if not hidden or (first is not None and first == second and all(op(x.producer()) != "Cast" for x in hidden)):
            return None
        return self.builder.copy(node, *(self.builder.barrier(each) if each in hidden else each for each in pair))


def _lets_through(node: ir.Node) -> bool:
    if op(node) != "Reshape":
        return is_plain(node) and op(node) not in (*SHAPE_READERS, "Flatten")
    # At fixed sizes, a run of Reshapes is merged, and taken for a Transpose if it only moves axes of size 1.
    result = node.outputs[0]
    if result.shape is None:
        return False
    run = upstream([result], lambda each: op(each) in RESHAPES, lambda each: operands(each)[:1])
    sizes = (sorted(map(str, operands(each)[0].shape or ())) for each in run)
    return sorted(map(str, result.shape)) in sizes or any(op(each) == "Reshape" for each in result.consumers())
