"""Arithmetic on weights alone, such as DeBERTa's projections of its table of positions, in fp32 between Casts.

ONNX Runtime computes such nodes once, with their Casts, when it loads the model. It does so with its CPU kernels, which
mostly lack 16 bits: left in that type, they would run in every call.
"""

import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import FLOAT, bodies, is_tensor, op, operands, weight
from ...ops import DEQUANTISERS, ELEMENTWISE, MOVEMENT, RANDOM, RESHAPES
from ...options import LOW_TYPES
from ..driver import Pattern, Rewrite

_NEVER_FOLDED = {*DEQUANTISERS, *RANDOM, "Dropout"}
_ANY_TYPE = {*RESHAPES, "Cast", "Concat", "ConstantOfShape", "Expand", "Gather", "Slice", "Split", "Transpose"}
_ARITHMETIC = ("Add", "Conv", "Div", "Einsum", "Gemm", "LayerNormalization", "MatMul", "Mul", "Softmax", "Sub")


class ConstantWork(Pattern[ir.Node]):
    kind, roots = "constant work", (*_ARITHMETIC, *ELEMENTWISE, *MOVEMENT, "Cast")

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._constant: set[ir.Value] = set()
        self._results: set[ir.Value] = set()  # Of the rewrites. Each is cast from fp32.
        self._casts: dict[ir.Value, ir.Value] = {}

    def visit(self, node: ir.Node) -> None:
        if node.domain or op(node) in _NEVER_FOLDED or any(bodies(node)):
            return
        can_fold = op(node) in _ANY_TYPE or op(node) in self.roots or not _is_low(node.outputs[0])
        if can_fold and all(value in self._constant or weight(value) is not None for value in operands(node)):
            self._constant.update(node.outputs)

    def match(self, node: ir.Node) -> ir.Node | None:
        result, continues = node.outputs[0], not self._results.isdisjoint(node.inputs)
        if op(node) == "Cast":
            return node if continues and result.dtype == FLOAT else None
        if result not in self._constant or len(node.outputs) > 1 or not _is_low(result):
            return None
        # What the CPU does in any type is widened only within a chain, where that saves two Casts.
        return node if continues or op(node) not in _ANY_TYPE else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        editor, old = self.editor, match.outputs[0]
        inputs = [self._widened(value) if value is not None and _is_low(value) else value for value in match.inputs]
        if op(match) == "Cast":
            result = editor.add(match, "Identity", *inputs)
        else:
            wide = editor.copy(match, *inputs)
            wide.type = ir.TensorType(FLOAT)
            result = editor.add(match, "Cast", wide, dtype=old.dtype, to=old.dtype)
            self._results.add(result)
        self._constant.add(result)
        return Rewrite({old: result})

    def _widened(self, value: ir.Value) -> ir.Value:
        """The tensor that it was cast from, or else its one Cast, which comes as early as it can."""
        maker = value.producer()
        if maker is not None and op(maker) == "Cast" and is_tensor(source := operands(maker)[0], FLOAT):
            return source
        if value in self._casts:
            return self._casts[value]
        cast = self.editor.node("Cast", [value], name=f"{value.name}_fp32", to=FLOAT)
        self._casts[value] = cast.outputs[0]
        cast.outputs[0].type = ir.TensorType(FLOAT)
        if maker is not None:
            maker.append(cast)
        else:
            (value.graph or self.editor.model.graph)[0].prepend(cast)
        return cast.outputs[0]


def _is_low(value: ir.Value) -> bool:
    return is_tensor(value, *LOW_TYPES.values())
