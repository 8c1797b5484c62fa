"""A mask is spread over the rows last, so that all the work on it is done while it is small."""

import onnx_ir as ir

from ....analysis.flow import upstream
from ....analysis.shapes.grids import Grids
from ....analysis.shapes.rules import BROADCASTING
from ....graph.nodes import op, operand, operands, producer
from ....ops import BIAS_INPUT, MOVEMENT
from ...driver import Context
from ..base import Fusion, Phase, source
from .match import mask_steps

POINTWISE = BROADCASTING | {"Abs", "Cast", "Clip", "Neg", "Not"}


class NarrowMask(Fusion):
    kind, roots, is_reported = "narrow mask", POINTWISE, False
    phase = Phase.MASKS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        builder = self.builder
        self._grids, masks = Grids(builder.shapes), list[ir.Value | None]()
        for node in builder.shapes.nodes():
            if op(node) == "Softmax":
                masks += [each for step, scores in mask_steps(node) for each in step.inputs if each is not scores]
            elif op(node) in BIAS_INPUT:
                masks.append(operand(node, BIAS_INPUT[op(node)]))
        self._makers = upstream(masks, lambda node: op(node) in POINTWISE or op(node) in MOVEMENT, operands)

    def visit(self, node: ir.Node) -> None:
        self._grids.learn(node)

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        self._grids.learn(producer(new))

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        dims = self.shapes[node.outputs[0]]
        if node not in self._makers or None in node.inputs or dims is None or self.builder.sources(dims) is None:
            return None
        inputs = [_before_expand(each, node) for each in operands(node)]
        if op(node) == "And":  # One that is true throughout is left out.
            inputs = [each for each in inputs if getattr(self._grids[each], "fill", None) != 1] or inputs[:1]
        if inputs == operands(node) or any(self.shapes[each] is None for each in inputs):
            return None
        builder, result = self.builder, inputs[0]
        if len(inputs) == len(node.inputs):
            result = builder.repeat(node, *inputs)
            self._grids.learn(producer(result))
        if self.shapes[result] != dims or result in inputs:
            result = builder.add("Expand", result, builder.vector(dims))
        return result


def _before_expand(value: ir.Value, near: ir.Node) -> ir.Value:
    expand = source(value, near, "Expand")
    return value if expand is None else operands(expand)[0]
