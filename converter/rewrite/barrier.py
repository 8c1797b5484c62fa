"""Keep ONNX Runtime from swallowing a Cast when it fuses a spelled-out fp32 norm.

When a Cast up to fp32 feeds only such a norm, the runtime takes the Cast into its fused op. That op then has 16-bit
data and an fp32 scale, and the session fails to load. A Reshape to the same shape, which launches nothing, stops it.
"""

import onnx_ir as ir

from ..graph.edit import Editor
from ..graph.nodes import FLOAT, LOW_TYPES, is_tensor, op, operands, walk


def shield_norms(model: ir.Model) -> None:
    if not (casts := [node for node in walk(model.graph) if _is_swallowed(node)]):
        return
    editor = Editor(model)
    for cast in casts:
        wide, uses = cast.outputs[0], list(cast.outputs[0].uses())
        shape = editor.node("Shape", [wide], name=f"{wide.name}_shape")
        same = editor.node("Reshape", [wide, shape.outputs[0]], name=f"{wide.name}_same")
        same.outputs[0].type = wide.type
        cast.append([shape, same])
        for node, index in uses:
            node.replace_input_with(index, same.outputs[0])


def _is_swallowed(cast: ir.Node) -> bool:
    if (
        op(cast) != "Cast"
        or not is_tensor(cast.outputs[0], FLOAT)
        or not is_tensor(operands(cast)[0], *LOW_TYPES.values())
    ):
        return False
    nodes = cast.outputs[0].consumers()
    if {op(node) for node in nodes} not in ({"ReduceMean", "Sub"}, {"Pow", "Div"}):
        return False
    centred = [each for node in nodes if op(node) == "Sub" for each in node.outputs[0].consumers()]
    divisions = [node for node in (*nodes, *centred) if op(node) == "Div"]
    # A core that casts back before its scale is fused soundly.
    return any(op(reader) == "Mul" for node in divisions for reader in node.outputs[0].consumers())
