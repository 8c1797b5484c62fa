"""What CUDA's attention kernels keep in 16 bits inside. The node stays, and the emulation rounds that beside it."""

import onnx_ir as ir

from ..graph.nodes import FLOAT, operand, operands, rank
from .base import Decomposer

_BIAS = 5  # The input of both ops that is added to the scores.
_SLICES_SINCE = 10  # From this opset, Slice takes bounds that are computed.


def packed_kernel(g: Decomposer) -> list[ir.Value]:
    if g.opset < _SLICES_SINCE:
        return []
    packed = g.add("MatMul", *g.node.inputs[:2])
    if (bias := operand(g.node, 2)) is not None:
        packed = g.add("Add", packed, bias)
    g.watched(packed, "Q, K and V")
    widths = g.setting("qkv_hidden_sizes")
    width = g.constant(widths[:1]) if widths else g.add("Div", g.size(packed, [2]), 3)
    q, k = (_columns(g, packed, start, width) for start in (g.constant([0]), width))
    _round_scores(g, q, k, operand(g.node, 3), is_whole=operand(g.node, 4) is None and not g.setting("do_rotary"))
    return []


def separate_kernel(g: Decomposer) -> list[ir.Value]:
    if g.opset < _SLICES_SINCE or operand(g.node, 2) is None:  # The CPU has no kernel for a packed Q, K and V.
        return []
    q, k = operands(g.node)[:2]
    if (bias := operand(g.node, 3)) is not None:
        width = g.size(q, [2])
        q = g.add("Add", q, _columns(g, bias, g.constant([0]), width))
        # Keys that have their heads first have had their bias.
        lacks_bias = g.cast(g.add("Sub", 4, _rank(g, k)), FLOAT)
        k = g.add("Add", k, g.add("Mul", _columns(g, bias, width, g.size(k, [-1])), lacks_bias))
    _round_scores(g, q, k, operand(g.node, 4), is_whole=operand(g.node, 6) is None)
    return []


def _round_scores(g: Decomposer, q: ir.Value, k: ir.Value, mask: ir.Value | None, *, is_whole: bool) -> None:
    """The unfused kernel stores the scores: scaled, or unscaled if it has a mask of more than lengths.

    With no bias, the TensorRT kernels sum the unscaled ones in 16 bits. If `is_whole`, these are the op's very
    scores, and what rounding does to them is added to its bias. Otherwise they can only show an overflow.
    """
    q, bias = _by_head(g, q), operand(g.node, _BIAS)
    raw = g.add("MatMul", q, g.add("Transpose", _by_head(g, k), perm=[0, 1, 3, 2]))
    if (mask is not None and rank(mask) != 1) or (bias is None and not g.setting("unidirectional")):
        g.watched(raw, "unscaled scores")
    if scale := g.setting("scale"):
        scores = g.add("Mul", raw, scale)
    else:
        scores = g.add("Div", raw, g.add("Sqrt", g.cast(g.size(q, [3]), FLOAT)))
    change = g.add("Sub", g.watched(scores, "scores"), scores)
    if is_whole:
        g.node.resize_inputs(max(len(g.node.inputs), _BIAS + 1))
        g.node.replace_input_with(_BIAS, change if bias is None else g.add("Add", change, bias))


def _by_head(g: Decomposer, value: ir.Value) -> ir.Value:
    """As [batch, heads, tokens, depth], from that or from [batch, tokens, heads * depth].

    The rank may not be known, so both are read as [batch, heads or 1, tokens, 1 or heads, depth].
    """
    heads, axes = g.setting("num_heads"), _rank(g, value)
    outer, inner = g.add("Gather", [0, 0, 0, 1, heads], axes), g.add("Gather", [0, 0, 0, heads, 1], axes)
    batch, tokens, depth = g.size(value, [0]), g.size(value, [-2]), g.add("Div", g.size(value, [-1]), inner)
    apart = g.reshape_exactly(value, g.add("Concat", batch, outer, tokens, inner, depth, axis=0))
    moved = g.add("Transpose", apart, perm=[0, 1, 3, 2, 4])
    return g.reshape_exactly(moved, g.add("Concat", batch, [heads], tokens, depth, axis=0))


def _rank(g: Decomposer, value: ir.Value) -> ir.Value:
    return g.add("Shape", g.add("Shape", value))


def _columns(g: Decomposer, value: ir.Value, start: ir.Value, count: ir.Value) -> ir.Value:
    return g.add("Slice", value, start, g.add("Add", start, count), [-1])
