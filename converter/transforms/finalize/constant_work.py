"""Arithmetic on weights alone, such as DeBERTa's projections of its table of positions, in fp32 between Casts.

ONNX Runtime computes such nodes once, with their Casts, when it loads the model. It does so with its CPU kernels, which
mostly lack 16 bits: left in that type, they would run in every call.
"""

import onnx_ir as ir

from ...graph.nodes import FLOAT, bodies, is_low, is_tensor, op, operands, weight
from ...ops import DEQUANTISERS, ELEMENTWISE, MOVEMENT, RANDOM, RESHAPES
from ..driver import Pattern

_NEVER_FOLDED = {*DEQUANTISERS, *RANDOM, "Dropout"}
_ANY_TYPE = {*RESHAPES, "Cast", "Concat", "ConstantOfShape", "Expand", "Gather", "Slice", "Split", "Transpose"}
_ARITHMETIC = ("Add", "Conv", "Div", "Einsum", "Gemm", "LayerNormalization", "MatMul", "Mul", "Softmax", "Sub")


class ConstantWork(Pattern):
    kind, roots = "constant work", (*_ARITHMETIC, *ELEMENTWISE, *MOVEMENT, "Cast")

    def prepare(self) -> None:
        self._constant: set[ir.Value] = set()
        self._results: set[ir.Value] = set()  # Of the rewrites. Each is cast from fp32.
        self._casts: dict[ir.Value, ir.Value] = {}

    def visit(self, node: ir.Node) -> None:
        if node.domain or op(node) in _NEVER_FOLDED or any(bodies(node)):
            return
        can_fold = op(node) in _ANY_TYPE or op(node) in self.roots or not is_low(node.outputs[0])
        if can_fold and all(value in self._constant or weight(value) is not None for value in operands(node)):
            self._constant.update(node.outputs)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        old, continues = node.outputs[0], not self._results.isdisjoint(node.inputs)
        if op(node) == "Cast":
            if not continues or old.dtype != FLOAT:
                return None
            result = self.builder.add("Identity", self._widened(operands(node)[0]))
        # What the CPU does in any type is widened only within a chain, where that saves two Casts.
        elif (
            old in self._constant
            and len(node.outputs) == 1
            and is_low(old)
            and (continues or op(node) not in _ANY_TYPE)
        ):
            wide = self.builder.copy(
                node, *(self._widened(each) if each and is_low(each) else each for each in node.inputs)
            )
            wide.type = ir.TensorType(FLOAT)
            result = self.builder.add("Cast", wide, to=old.dtype)
            self._results.add(result)
        else:
            return None
        self._constant.add(result)
        return result

    def _widened(self, value: ir.Value) -> ir.Value:
        """The tensor that it was cast from, or else its one Cast, which comes as early as it can."""
        maker = value.producer()
        if maker is not None and op(maker) == "Cast" and is_tensor(source := operands(maker)[0], FLOAT):
            return source
        if value not in self._casts:
            self._casts[value] = self.builder.after(value).add("Cast", value, name=f"{value.name}_fp32", to=FLOAT)
        return self._casts[value]
