"""A product with weights that are quantised in blocks, as MatMulNBits, which never writes them out in full.

ONNX Runtime makes this fusion itself for some products only, and a Cast in front of one can cost it that.
"""

import math

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, operands, weight
from ...ops.layers import MATMUL_N_BITS
from ..driver import NearMiss, Rewrite
from .base import Fusion, Phase, source

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128  # With a larger one, the kernel for one row fails.
_UINT8 = ir.DataType.UINT8


class PackedWeights(Fusion):
    kind, roots = "4-bit weights", ("MatMul",)
    phase = Phase.FIRST
    types = (ir.DataType.INT4, ir.DataType.UINT4)

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        dequantise = source(node.inputs[1], node, "DequantizeLinear")
        if dequantise is None or not self.builder.has(MATMUL_N_BITS) or not all(map(weight, operands(dequantise))):
            return None
        (matrix, scales, *zeros), block = operands(dequantise), attribute(dequantise, "block_size", 0)
        tensor = weight(matrix)
        if tensor is None or tensor.dtype not in self.types or len(tensor.shape) != 2:
            return None
        (depth, width), bits = tensor.shape.numpy(), tensor.dtype.bitwidth
        offset = -int(tensor.dtype.min)  # The op takes unsigned numbers.
        if (
            block < _SMALLEST_BLOCK
            or block.bit_count() != 1
            or depth % block
            or attribute(dequantise, "axis", 1) not in (0, -2)
        ):
            return None
        self.builder.require_type([dequantise, node])
        if not all(map(self.builder.readers.is_private, (*dequantise.outputs, matrix))):
            raise NearMiss("its weight would be stored twice")
        parts, block = max(block // _LARGEST_BLOCK, 1), min(block, _LARGEST_BLOCK)
        derive, name, blocks = self.editor.derive, f"{matrix.name}_packed", depth // block
        shape, zeros_shape = [width, blocks, block * bits // 8], [width * math.ceil(blocks * bits / 8)]

        def packed(numbers: np.ndarray) -> np.ndarray:
            """Each column as a row of bytes, with the earlier of two numbers in the low half."""
            rows = (numbers.astype(np.int16) + offset).astype(np.uint8).T
            if bits == 8:
                return rows
            rows = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))
            return rows[:, ::2] | rows[:, 1::2] << 4

        def packed_zeros(numbers: np.ndarray) -> np.ndarray:
            return packed(numbers.repeat(parts, 0)).ravel()

        inputs = [
            operands(node)[0],
            derive(lambda each: packed(each).reshape(shape), [matrix], name, shape=shape, dtype=_UINT8),
            derive(lambda each: each.repeat(parts, 0).T.ravel(), [scales], f"{name}_scales", shape=[width * blocks]),
        ]
        if zeros:
            inputs.append(derive(packed_zeros, zeros, f"{name}_zeros", shape=zeros_shape, dtype=_UINT8))
        elif not offset:  # Left out, they would be in the middle.
            inputs.append(self.editor.constant(np.zeros(zeros_shape, np.uint8), f"{name}_zeros"))
        return self.as_one_op([dequantise, node], MATMUL_N_BITS, *inputs, K=depth, N=width, bits=bits, block_size=block)


class PackedBytes(PackedWeights):
    kind, types = "8-bit weights", (ir.DataType.INT8, _UINT8)
