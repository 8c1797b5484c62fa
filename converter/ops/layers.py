"""Matrix products, convolutions and tables with something fused in, or with packed 4-bit weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import FLOAT, INT32, attributes, rank, weight
from .base import Decomposer, define, rounded_factors, with_width
from .roundings import convolve

BLOCKS_SINCE = 21  # The opset from which DequantizeLinear takes blocks.
_MIDDLE = 8  # The zero point of unsigned 4-bit weights that have none stored.
_LANES = 256
_OTHER_ROUNDINGS = 6  # Of a dequantised weight, and of the sums as they are joined.
# With the attributes that their parameters stand for.
_ACTIVATIONS = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",), "Relu": (), "Sigmoid": (), "Tanh": ()}


def _own_attributes(g: Decomposer) -> dict[str, Any]:
    return {name: each for name, each in attributes(g.node).items() if not name.startswith("activation")}


def _activate(g: Decomposer, value: ir.Value, parameters: list[float | None]) -> ir.Value:
    if not (name := g.setting("activation")):
        return value
    if name == "Clip" and len(parameters) == 2 and None not in parameters:
        return g.add("Clip", value, *parameters)
    given: dict[str, Any] = dict(zip(_ACTIVATIONS.get(name, ()), [*parameters, None, None], strict=False))
    if name not in _ACTIVATIONS or None in given.values():
        raise NearMiss(f"its activation is {name}")
    return g.add(name, value, **given)


def _conv(g: Decomposer) -> list[ir.Value]:
    x, weights, bias, skip = g.inputs(4)
    result = g.add("Conv", x, weights, bias, **_own_attributes(g))
    return [_activate(g, g.plus(result, skip), list(g.setting("activation_params", ())))]


def _channels_last_conv(g: Decomposer) -> list[ir.Value]:
    x, weights, bias = g.inputs(3)
    count = rank(weights) or rank(x) or len(g.setting("kernel_shape", (0, 0))) + 2
    to_first, to_last = [0, count - 1, *range(1, count - 1)], [0, *range(2, count), 1]
    x, weights = (g.add("Transpose", each, perm=to_first, shape=ir.Shape([None] * count)) for each in (x, weights))
    return [g.add("Transpose", convolve(g, "Conv", x, weights, bias), perm=to_last)]


def _gemm(g: Decomposer) -> list[ir.Value]:
    result = g.add("Gemm", *g.inputs(3), **_own_attributes(g))
    return [_activate(g, result, [g.setting("activation_alpha"), g.setting("activation_beta")])]


def _matmul(g: Decomposer) -> list[ir.Value]:
    def side(value: ir.Value, letter: str) -> ir.Value:
        moves_batch, swaps = g.setting(f"transBatch{letter}"), g.setting(f"trans{letter}")
        if not (moves_batch or swaps) or len(g.dims(value)) < 2:
            return value
        order = list(range(len(g.dims(value))))
        if moves_batch:
            order = [*order[1:-1], 0, order[-1]]
        return g.add("Transpose", value, perm=[*order[:-2], order[-1], order[-2]] if swaps else order)

    if g.setting("transA") and len(g.dims(g.inputs(2)[1])) == 1:
        raise NearMiss("it is transposed for a vector")
    return [g.times(g.add("MatMul", *map(side, g.inputs(2), "AB")), g.setting("alpha"))]


def _four_bit_product(g: Decomposer) -> list[ir.Value]:
    """As the standard DequantizeLinear in blocks, and a MatMul."""
    x, packed, scales, zeros, groups, bias = g.inputs(6)
    depth, width, block = map(g.setting, ("K", "N", "block_size"))
    g.refuse("weight_prepacked")
    g.require_opset(BLOCKS_SINCE)
    if g.setting("bits") != 4 or zeros is not None or groups is not None:
        raise NearMiss("its weights are not symmetric 4-bit numbers in their own order")
    if not (weight(packed) and weight(scales)) or depth % block:
        raise NearMiss("its weights are not constants in whole blocks")

    def unpacked(pairs: np.ndarray) -> np.ndarray:
        numbers = np.stack([pairs & 15, pairs >> 4], -1).reshape(width, depth)
        return numbers.T.astype(np.int8) - _MIDDLE

    derive, blocks = g.editor.derive, [depth // block, width]
    matrix = derive(unpacked, [packed], f"{packed.name}_int4", shape=[depth, width], dtype=ir.DataType.INT4)
    steps = derive(lambda each: each.reshape(width, -1).T, [scales], f"{scales.name}_blocks", shape=blocks)
    full = g.add("DequantizeLinear", matrix, steps, dtype=g.dtype, axis=0, block_size=block)
    return [g.plus(g.add("MatMul", x, full), bias)]


def _lane_sums(g: Decomposer) -> list[ir.Value]:
    """For a few rows, the kernel keeps 256 running sums in 16 bits. Samples seldom have so few, so all rows get this.

    Each sum's errors add up as a random walk. The result's own rounding error is scaled to the size that they reach.
    """
    x, packed, scales, zeros, groups, bias = g.inputs(6)
    exact = g.copy(g.node, x, packed, scales, zeros, groups)
    growth = math.sqrt(_OTHER_ROUNDINGS + g.setting("K") / _LANES / 2)
    total = g.add("Add", exact, g.times(g.add("Sub", g.stored(exact), exact), growth))
    if zeros is not None:
        total = g.add("Add", total, _zero_point_error(g, scales, zeros, groups))
    return [total if bias is None else g.add("Add", g.stored(total), bias)]


def _zero_point_error(g: Decomposer, scales: ir.Value, zeros: ir.Value, groups: ir.Value | None) -> ir.Value:
    """The kernels round a block's scale times its zero point. All its weights share that error, so it adds up."""
    depth, width, block, bits = map(g.setting, ("K", "N", "block_size", "bits"))
    blocks, points = -(-depth // block), g.add("Reshape", g.cast(zeros, FLOAT), [width, -1, 1])
    if zeros.dtype == ir.DataType.UINT8:  # The earliest number is in a byte's lowest bits.
        shifted = g.add("Floor", g.add("Div", points, g.constant(2.0 ** np.arange(0, 8, bits), FLOAT)))
        points = g.add("Sub", shifted, g.times(g.add("Floor", g.times(shifted, 2.0**-bits)), 2.0**bits))
    points = g.add("Slice", g.add("Reshape", points, [width, -1]), starts=[0], ends=[blocks], axes=[1])
    offsets = g.add("Mul", g.add("Reshape", scales, [width, blocks]), points)
    errors = g.add("Transpose", g.add("Sub", offsets, g.stored(offsets)), perm=[1, 0])
    groups = groups or g.constant(np.arange(depth) // block, INT32)
    members = g.add("Equal", g.add("Reshape", groups, [-1, 1]), g.constant(np.arange(blocks), INT32))
    return g.add("MatMul", g.add("MatMul", g.x, g.cast(members, FLOAT)), errors)


def _gathered_blocks(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """A table of bytes holds several numbers in each, along its last axis."""
    table, indices, data = inputs[0], inputs[1], node.inputs[0]
    if not table or indices is None or data is None:
        return [None]
    axis, bits = node.attributes.get_int("gather_axis", 0) % len(table), node.attributes.get_int("bits", 4)
    table = (*table[:-1], table[-1] * (8 // max(bits, 1) if data.dtype == ir.DataType.UINT8 else 1))
    return [(*table[:axis], *indices, *table[axis + 1 :])]


FUSED_CONV = define("com.microsoft.FusedConv", shapes=None, decompose=_conv)
FUSED_GEMM = define("com.microsoft.FusedGemm", shapes=None, decompose=_gemm)
FUSED_MATMUL = define(
    "com.microsoft.FusedMatMul", shapes=None, decompose=_matmul, emulate=rounded_factors, is_heavy=True
)
NHWC_CONV = define(
    "com.microsoft.NhwcConv", shapes=None, decompose=_channels_last_conv, is_heavy=True, runs_on_cpu=False
)
MATMUL_N_BITS = define(
    "com.microsoft.MatMulNBits",
    shapes=with_width(lambda node, inputs: node.attributes.get_int("N")),
    decompose=_four_bit_product,
    emulate=_lane_sums,
    is_heavy=True,
)
GATHER_BLOCKS = define("com.microsoft.GatherBlockQuantized", shapes=_gathered_blocks)
