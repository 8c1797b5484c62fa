"""A product with packed 4-bit weights, as the standard DequantizeLinear in blocks and a MatMul."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import weight
from ..driver import NearMiss
from .writer import Spelling, Writer

MATMUL_N_BITS, BLOCKS_SINCE = "com.microsoft.MatMulNBits", 21
_MIDDLE = 8  # The zero point of unsigned weights that have none stored.


def _product(add: Writer) -> list[ir.Value]:
    x, packed, scales, zeros, groups, bias = add.inputs(6)
    depth, width, block = map(add.setting, ("K", "N", "block_size"))
    add.refuse("weight_prepacked")
    if add.editor.opset < BLOCKS_SINCE:
        raise NearMiss(f"that needs --opset {BLOCKS_SINCE} or later")
    if add.setting("bits") != 4 or zeros is not None or groups is not None:
        raise NearMiss("its weights are not symmetric 4-bit numbers in their own order")
    if not (weight(packed) and weight(scales)) or depth % block:
        raise NearMiss("its weights are not constants in whole blocks")

    def unpacked(pairs: np.ndarray) -> np.ndarray:
        numbers = np.stack([pairs & 15, pairs >> 4], -1).reshape(width, depth)
        return numbers.T.astype(np.int8) - _MIDDLE

    derive = add.editor.derive
    matrix = derive(unpacked, [packed], f"{packed.name}_int4", shape=[depth, width], dtype=ir.DataType.INT4)
    steps = derive(
        lambda each: each.reshape(width, -1).T, [scales], f"{scales.name}_blocks", shape=[depth // block, width]
    )
    full = add("DequantizeLinear", matrix, steps, dtype=add.dtype, axis=0, block_size=block)
    return [add.plus(add("MatMul", x, full), bias)]


SPELLINGS: dict[str, Spelling] = {MATMUL_N_BITS: _product}
