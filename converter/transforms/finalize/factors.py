"""Keep ONNX Runtime from joining the factors around a MatMul where fp16 does not hold their product.

When it loads a model, it multiplies them into one alpha, and its kernel rounds that to the type of the tensors.
"""

import math
from collections.abc import Callable, Iterator

import onnx_ir as ir

from ...graph.nodes import FLOAT16, affine, attribute, is_tensor, op, operands, scalar, sole_reader
from ...ops.layers import FUSED_MATMUL
from ...targets.base import is_normal_fp16
from ..driver import Pattern


class FactorBarrier(Pattern):
    kind, roots = "factor barrier", ("MatMul", FUSED_MATMUL)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if not is_tensor(node.outputs[0], FLOAT16):
            return None
        before = [list(_factors(each, ir.Value.producer, _data)) for each in operands(node)]
        after = list(_factors(node.outputs[0], sole_reader, lambda reader: reader.outputs[0]))
        # It may take in only some of them.
        sizes = [abs(each) for each in (attribute(node, "alpha", 1.0), *before[0], *before[1], *after) if each]
        least, most = (math.prod(pick(each, 1) for each in sizes) for pick in (min, max))
        if is_normal_fp16(least) and is_normal_fp16(most):
            return None
        builder = self.builder
        inputs = (builder.barrier(each) if found else each for each, found in zip(operands(node), before, strict=True))
        product = builder.copy(node, *inputs)
        return builder.barrier(product) if after else product


def _factors(
    value: ir.Value, node_of: Callable[[ir.Value], ir.Node | None], beyond: Callable[[ir.Node], ir.Value]
) -> Iterator[float]:
    """Those of a chain of scalings and of the moves that the runtime takes out, in one direction."""
    while (node := node_of(value)) is not None:
        if op(node) in ("Div", "Mul") and (found := affine(node, scalar)) is not None:
            yield found[1]
        elif op(node) not in ("Dropout", "Identity", "Transpose"):
            return
        value = beyond(node)


def _data(node: ir.Node) -> ir.Value:
    return next((each for each in operands(node) if scalar(each) is None), operands(node)[0])
