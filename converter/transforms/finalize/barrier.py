"""Keep ONNX Runtime from swallowing a Cast when it fuses a spelled-out fp32 norm.

When a Cast up to fp32 feeds only such a norm, the runtime takes the Cast into its fused op. That op then has 16-bit
data and an fp32 scale, and the session fails to load. A Reshape to the same shape, which launches nothing, stops it.
"""

import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import FLOAT, is_tensor, op, operands
from ...options import LOW_TYPES
from ..driver import Pattern, Rewrite


class NormBarrier(Pattern[ir.Node]):
    kind, roots = "norm barrier", ("Cast",)

    def __init__(self, editor: Editor) -> None:
        self.editor = editor

    def match(self, node: ir.Node) -> ir.Node | None:
        return node if _is_swallowed(node) else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        wide = self.editor.copy(match, *match.inputs)
        shape = self.editor.add(match, "Shape", wide, dtype=ir.DataType.INT64)
        return Rewrite({match.outputs[0]: self.editor.add(match, "Reshape", wide, shape)})


def _is_swallowed(cast: ir.Node) -> bool:
    if not is_tensor(cast.outputs[0], FLOAT) or not is_tensor(operands(cast)[0], *LOW_TYPES.values()):
        return False
    nodes = cast.outputs[0].consumers()
    if {op(node) for node in nodes} not in ({"ReduceMean", "Sub"}, {"Pow", "Div"}):
        return False
    centred = [each for node in nodes if op(node) == "Sub" for each in node.outputs[0].consumers()]
    divisions = [node for node in (*nodes, *centred) if op(node) == "Div"]
    # A core that casts back before its scale is fused soundly.
    return any(op(reader) == "Mul" for node in divisions for reader in node.outputs[0].consumers())
