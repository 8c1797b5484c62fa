"""Keep ONNX Runtime from folding constants into a layer where fp16 does not hold the result.

When it loads a model, it:

1. multiplies the scalars around a MatMul into one alpha, which its kernel rounds;
2. multiplies a Conv's weights by the factors after it;
3. makes a MatMulNBits of a DequantizeLinear and its product. That kernel rounds scale x zero point, and all the weights
   of a column share the error.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...analysis.flow import downstream
from ...graph.nodes import (
    FLOAT,
    FLOAT16,
    array,
    attribute,
    is_tensor,
    op,
    operand,
    operands,
    size,
    sole_reader,
    walk,
    weight,
)
from ...ops.layers import FUSED_MATMUL
from ...targets.base import is_normal_fp16
from ..driver import Pattern
from ..fuse.base import uncast

_MOVES = ("Dropout", "Identity", "Transpose")  # The runtime takes these out of the way.
_LEAST_WEIGHTS = 2.0**-16  # Subnormal weights of this size are rounded by 0.1%.
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_ARITHMETIC = ("Add", "Div", "Mul", "Sub")


class FactorBarrier(Pattern):
    kind, roots = "factor barrier", ("Conv", "DequantizeLinear", "MatMul", FUSED_MATMUL)

    def prepare(self) -> None:
        self._computed: set[ir.Value] = set()  # From constants alone, and so at load.
        for node in walk(self.editor.model.graph):
            if node.inputs and all(map(self._is_constant, operands(node))):
                self._computed.update(node.outputs)

    def _is_constant(self, value: ir.Value) -> bool:
        return value in self._computed or weight(value) is not None

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if not is_tensor(node.outputs[0], FLOAT16):
            return None
        if op(node) in ("MatMul", FUSED_MATMUL):
            return self._product(node)
        is_unsafe = self._spoils_weights(node) if op(node) == "Conv" else _has_rounded_offset(node)
        return (self._spelled_out(node) or self.builder.behind_barrier(node)) if is_unsafe else None

    def _spelled_out(self, node: ir.Node) -> ir.Value | None:
        """For bytes in blocks, which CUDA's own DequantizeLinear does not take."""
        if not (block := attribute(node, "block_size", 0)) or not is_tensor(node.inputs[0], *_BYTES):
            return None
        (numbers, scales, zeros), builder, axis = operands(node), self.builder, attribute(node, "axis", 1)
        rows = builder.add("Div", builder.add("Range", 0, builder.size(numbers, axis), 1), block)
        offsets, steps = (builder.add("Gather", builder.cast(each, FLOAT), rows, axis=axis) for each in (zeros, scales))
        weights = builder.add("Mul", builder.add("Sub", builder.cast(numbers, FLOAT), offsets), steps)
        return builder.cast(weights, FLOAT16)

    def _product(self, node: ir.Node) -> ir.Value | None:
        first, second, after = (
            [abs(each.item()) for each in self._factors(value, is_after=value is node.outputs[0], most=1) if each]
            for value in (*operands(node), node.outputs[0])
        )
        sizes = [abs(attribute(node, "alpha", 1.0)) or 1, *first, *second, *after]
        # It may take in only some of them.
        if all(is_normal_fp16(math.prod(pick(each, 1) for each in sizes)) for pick in (min, max)):
            return None
        pairs = zip(operands(node), (first, second), strict=True)
        inputs = [self.builder.barrier(each) if found else each for each, found in pairs]
        return self.builder.behind_barrier(node, *inputs) if after else self.builder.copy(node, *inputs)

    def _spoils_weights(self, conv: ir.Node) -> bool:
        factors, kernel = list(self._factors(conv.outputs[0], is_after=True)), weight(uncast(operands(conv)[1]))
        if not factors or kernel is None:
            return False
        peak = typical = 1.0
        for index, each in enumerate((np.abs(kernel.numpy().astype(np.float64)), *map(np.abs, factors))):
            peak, typical = peak * each.max(initial=0), typical * math.sqrt(np.mean(each**2))
            if index and peak and (typical < _LEAST_WEIGHTS or peak > float(FLOAT16.max)):
                return True
        return False

    def _factors(self, value: ir.Value, *, is_after: bool, most: float = math.inf) -> Iterator[np.ndarray]:
        """Those of at most so many entries, in a chain before or after the value."""
        while (node := sole_reader(value) if is_after else value.producer()) is not None:
            data = operands(node)[0]
            if op(node) in _ARITHMETIC:
                data, constant = sorted(operands(node), key=self._is_constant)
                if not self._is_constant(constant) or (size(constant) or 1) > most:
                    return
                if op(node) == "Div" and constant is not node.inputs[1]:
                    return
                if op(node) in ("Div", "Mul"):
                    yield _factor(node, constant)
            elif op(node) not in _MOVES:
                return
            value = node.outputs[0] if is_after else data


def _factor(node: ir.Node, constant: ir.Value) -> np.ndarray:
    """What a Mul or a Div multiplies by. One that is computed at load counts as infinite."""
    if (numbers := array(uncast(constant))) is None:
        return np.array(math.inf)
    with np.errstate(divide="ignore"):
        return numbers.astype(np.float64) ** (1 if op(node) == "Mul" else -1)


def _has_rounded_offset(dequantise: ir.Node) -> bool:
    """Whether it makes a product's weights, with a zero point that is no power of two once it is unsigned."""
    zeros, result = weight(operand(dequantise, 2)), dequantise.outputs[0]
    if zeros is None or not zeros.dtype.is_integer():
        return False
    moved = (node.outputs[0] for node in downstream([result], lambda node: op(node) in _MOVES))
    if not any(op(node) in ("Gemm", "MatMul") for value in (result, *moved) for node in value.consumers()):
        return False
    unsigned = zeros.numpy().astype(np.int64) - int(zeros.dtype.min)
    return bool((unsigned & (unsigned - 1)).any())
