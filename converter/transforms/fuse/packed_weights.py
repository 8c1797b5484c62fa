"""A product with 4-bit weights that are quantised in blocks, as MatMulNBits, which never writes them out in full.

ONNX Runtime makes this fusion itself for some products only, and a Cast in front of one can cost it that.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, operands, weight
from ..driver import NearMiss, Rewrite
from .base import Fusion, source

MATMUL_N_BITS = "com.microsoft.MatMulNBits"
_OFFSETS = {ir.DataType.INT4: 8, ir.DataType.UINT4: 0}  # The op takes unsigned numbers.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128  # With a larger one, the kernel for one row fails.
_UINT8 = ir.DataType.UINT8


class _Product(NamedTuple):
    dequantise: ir.Node
    node: ir.Node
    depth: int
    width: int
    block: int


class PackedWeights(Fusion[_Product]):
    kind, roots = "4-bit weights", ("MatMul",)

    def match(self, node: ir.Node) -> _Product | None:
        dequantise = source(node.inputs[1], node, "DequantizeLinear")
        if dequantise is None or not self.builder.has(MATMUL_N_BITS) or not all(map(weight, operands(dequantise))):
            return None
        matrix, block = weight(dequantise.inputs[0]), attribute(dequantise, "block_size", 0)
        if matrix is None or matrix.dtype not in _OFFSETS or len(matrix.shape) != 2:
            return None
        if block < _SMALLEST_BLOCK or block.bit_count() != 1:
            return None
        depth, width = matrix.shape.numpy()
        is_along_depth = attribute(dequantise, "axis", 1) in (0, -2) and not depth % block
        return _Product(dequantise, node, depth, width, block) if is_along_depth else None

    def check(self, match: _Product) -> None:
        self.builder.require_type(match[:2])
        if not all(map(self.builder.readers.is_private, (*match.dequantise.outputs, operands(match.dequantise)[0]))):
            raise NearMiss("its weight would be stored twice")

    def rewrite(self, match: _Product) -> Rewrite:
        (dequantise, node, depth, width, block), editor = match, self.builder.editor
        matrix, scales, *zeros = operands(dequantise)
        parts, block = max(block // _LARGEST_BLOCK, 1), min(block, _LARGEST_BLOCK)
        offset, blocks, name = _OFFSETS[matrix.dtype or ir.DataType.UINT4], depth // block, f"{matrix.name}_packed"

        def packed(numbers: np.ndarray) -> np.ndarray:
            """Each column as a row of bytes, with the earlier of two numbers in the low half."""
            rows = (numbers.astype(np.int8) + offset).astype(np.uint8).T
            rows = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))
            return rows[:, ::2] | rows[:, 1::2] << 4

        shape, count = [width, blocks, block // 2], (blocks + 1) // 2
        inputs = [
            node.inputs[0],
            editor.derive(lambda each: packed(each).reshape(shape), [matrix], name, shape=shape, dtype=_UINT8),
            editor.derive(
                lambda each: each.repeat(parts, 0).T.ravel(), [scales], f"{name}_scales", shape=[width * blocks]
            ),
        ]
        if zeros:
            inputs += [
                editor.derive(
                    lambda each: packed(each.repeat(parts, 0)).ravel(),
                    zeros,
                    f"{name}_zeros",
                    shape=[width * count],
                    dtype=_UINT8,
                )
            ]
        elif not offset:  # Left out, they would be 8.
            inputs += [editor.constant(np.zeros(width * count, np.uint8), f"{name}_zeros")]
        dims, covers = self.shapes[node.outputs[0]], [dequantise, node]
        result = self.builder.fused(
            node, MATMUL_N_BITS, inputs, dims, covers, K=depth, N=width, bits=4, block_size=block
        )
        return Rewrite({node.outputs[0]: result}, MATMUL_N_BITS, covers)
