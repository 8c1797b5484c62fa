"""A mask is spread over the rows last, so that all the work on it is done while it is small."""

from typing import NamedTuple

import onnx_ir as ir

from ....analysis.flow import upstream
from ....analysis.shapes import Builder, Dims
from ....analysis.shapes.grids import Grids
from ....analysis.shapes.rules import BROADCASTING
from ....graph.nodes import attributes, op, operand, operands, producer
from ....ops import BIAS_INPUT, MOVEMENT
from ...driver import Rewrite
from ..base import Fusion, FusionBuilder, source
from .scores import mask_steps

POINTWISE = BROADCASTING | {"Abs", "Cast", "Clip", "Neg", "Not"}


class _Spread(NamedTuple):
    node: ir.Node
    inputs: list[ir.Value]
    """Each as it was before it was spread. One that is true throughout is left out of an And."""
    dims: Dims


class NarrowMask(Fusion[_Spread]):
    kind, roots, is_reported = "narrow mask", POINTWISE, False

    def __init__(self, builder: FusionBuilder) -> None:
        super().__init__(builder)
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
        super().replaced(old, new)
        self._grids.learn(producer(new))

    def match(self, node: ir.Node) -> _Spread | None:
        dims = self.shapes[node.outputs[0]]
        if node not in self._makers or None in node.inputs or dims is None or self.builder.sources(dims, node) is None:
            return None
        inputs = [operands(found)[0] if (found := source(each, node, "Expand")) else each for each in operands(node)]
        if op(node) == "And":
            inputs = [each for each in inputs if not ((grid := self._grids[each]) and grid.fill == 1)] or inputs[:1]
        is_known = all(self.shapes[each] is not None for each in inputs)
        return _Spread(node, inputs, dims) if is_known and inputs != operands(node) else None

    def rewrite(self, match: _Spread) -> Rewrite:
        (node, inputs, dims), builder = match, self.builder
        result = inputs[0]
        if len(inputs) == len(node.inputs):
            result = Builder.add(builder, node, op(node), *inputs, dtype=node.outputs[0].dtype, **attributes(node))
            self._grids.learn(producer(result))
        if self.shapes[result] != dims or result in inputs:
            result = builder.add(node, "Expand", result, builder.vector(dims, node))
        return Rewrite({node.outputs[0]: result})
