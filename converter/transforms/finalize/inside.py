"""Put 16-bit ops that sum between Casts, for a compiler that does not say how they sum, and folds the Casts in."""

import math

import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import FLOAT, attribute, is_tensor, op
from ...options import LOW_TYPES
from ..driver import Pattern, Rewrite

_FEW_TERMS = 16


class Fp32Inside(Pattern[ir.Node]):
    kind = "fp32 inside"
    roots = (
        "AveragePool",
        "Einsum",
        "GlobalAveragePool",
        "LogSoftmax",
        "RMSNormalization",
        "ReduceMean",
        "ReduceSum",
        "Softmax",
    )

    def __init__(self, editor: Editor) -> None:
        self.editor = editor

    def match(self, node: ir.Node) -> ir.Node | None:
        is_summed_low = {
            "AveragePool": math.prod(attribute(node, "kernel_shape", ())) > _FEW_TERMS,
            "Einsum": len(node.inputs) != 2,  # A product of two is a fusion's matter.
            "RMSNormalization": attribute(node, "stash_type", FLOAT) != FLOAT,
        }.get(op(node), True)
        return node if is_summed_low and is_tensor(node.outputs[0], *LOW_TYPES.values()) else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        if op(match) == "RMSNormalization":
            return Rewrite({match.outputs[0]: self.editor.copy(match, *match.inputs, stash_type=FLOAT)})
        return Rewrite({match.outputs[0]: self.editor.widened(match)})
