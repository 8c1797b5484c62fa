"""Cast before a Transpose that feeds a MatMul.

ONNX Runtime swaps the two itself, to fuse the Transpose into the MatMul. If it then finds that it cannot, as when the
batch axis moves, it is left with a Cast that has no kernel, and the session fails to load.
"""

import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import attribute, op, operands, producer
from ..driver import Pattern, Rewrite


class CastOrder(Pattern[ir.Node]):
    kind, roots = "cast order", ("Cast",)

    def __init__(self, editor: Editor) -> None:
        self.editor = editor

    def match(self, node: ir.Node) -> ir.Node | None:
        earlier = operands(node)[0].producer()
        if earlier is None or op(earlier) != "Transpose" or earlier.graph is not node.graph:
            return None
        # The runtime first merges Transposes, so the order that it will find is not known.
        is_product = any(op(each) in ("MatMul", "com.microsoft.FusedMatMul") for each in node.outputs[0].consumers())
        return node if is_product and len(attribute(earlier, "perm", ())) > 2 else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        transpose = producer(match.inputs[0])
        cast = self.editor.copy(match, *transpose.inputs)
        return Rewrite({match.outputs[0]: self.editor.add(match, "Transpose", cast, perm=attribute(transpose, "perm"))})
