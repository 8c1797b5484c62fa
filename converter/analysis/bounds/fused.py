"""Rules for fused attention, rotary embeddings and Skip norms, with all that any of their kernels stores."""

import math
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from ...graph.nodes import BOOL, op, operand
from ...ops import BIAS_INPUT, CACHE_SLOTS
from ...ops.norms import SKIP_LAYER_NORM
from .bound import ZERO, Bound, add, around, scaled, times, union, with_head_lengths
from .elementwise import total
from .norms import affine, normalised, softmax_mass
from .products import product, with_offset
from .site import NotKnownError, Site, known, rule


@rule("ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization")
def _skip_norm(at: Site) -> list[Bound | None]:
    has_shift = op(at.node) == SKIP_LAYER_NORM
    whole = total(at, *(at[index].plain for index in (0, 1, 3 + has_shift) if at.has(index)))
    at.stores("sum", whole)
    result = affine(at, normalised(at, at.count([-1])), at[2], at[3] if has_shift and at.has(3) else None)
    return [result, None, None, whole]


def _columns(x: Bound, width: int) -> Bound:
    return x.across_rows.trailing(1).moved(lambda each: np.broadcast_to(each, width))


def _parts(x: Bound, widths: list[int]) -> list[Bound]:
    spans = pairwise([0, *accumulate(widths)])
    return [_columns(x, sum(widths)).moved(itemgetter(slice(*span))) for span in spans]


def _by_head(at: Site, index: int, heads: Any, bias: Bound = ZERO) -> Bound:
    """As [heads, head size], from an input with its heads side by side, or on an axis before the tokens."""
    dims, x = at.dims(index), at[index].across_rows
    if x.has_minus_inf or len(dims) not in (3, 4) or not all(isinstance(each, int) for each in (heads, dims[-1])):
        raise NotKnownError
    if len(dims) == 3:
        return _columns(add(x, bias), dims[-1]).moved(lambda each: each.reshape(heads, -1))
    shape = (known(heads), dims[-1])
    return x.with_rank(4).merged([-4, -2]).moved(lambda each: np.broadcast_to(each[0, :, 0], shape))


def _attend(at: Site, q: Bound, k: Bound, v: Bound, *, is_flat: bool) -> Bound:
    """Each result is a weighted mean of values. A kernel may store the scores unscaled, and with their bias."""
    if any(map(at.has, CACHE_SLOTS[op(at.node)])) or at.setting("do_rotary", 0):
        raise NotKnownError
    q, k, v = (each.widened(at.rounding) for each in (q, k, v))
    at.stores("Q, K and V", max(q.peak, k.peak, v.peak))
    copies, size = len(q.low) // len(k.low), q.low.shape[1]
    raw = times(q.lengths(size), np.repeat(k.lengths(size), copies)).max() * (1 + at.sum_error(size))
    bias = operand(at.node, BIAS_INPUT[op(at.node)])
    offset = 0 if bias is None or bias.dtype == BOOL else at.of(bias).peak
    scale = abs(at.setting("scale", 0)) or size**-0.5
    at.stores("scaled Q and K", max(q.peak, k.peak) * scale)
    at.stores("unscaled scores", raw)
    at.stores("scores", raw * scale + offset)
    result = scaled(union(v, ZERO), softmax_mass(at, math.inf)).moved(lambda each: np.repeat(each, copies, 0))
    result = add(result, around(result.magnitude * at.sum_error(math.inf)))
    return result.moved(lambda each: each.ravel() if is_flat else each[:, None])


@rule("ms.Attention", takes_minus_inf=True)
def _packed_attention(at: Site) -> Bound:
    if at[0].has_minus_inf or not math.isfinite(at[0].peak):
        raise NotKnownError
    matrix = known(at.constant(1))
    packed = product(at, at[0], matrix)
    packed = with_offset(at, packed, at[2]) if at.has(2) else packed
    parts = _parts(packed, list(at.setting("qkv_hidden_sizes") or [matrix.shape[1] // 3] * 3))
    q, k, v = (each.moved(lambda ends: ends.reshape(at.setting("num_heads"), -1)) for each in parts)
    return _attend(at, q, k, v, is_flat=True)


@rule("ms.MultiHeadAttention", takes_minus_inf=True)
def _separate_attention(at: Site) -> Bound:
    heads, biases = at.setting("num_heads"), [ZERO] * 3
    if at.has(3):
        widths = [at.dims(index)[-1] for index in range(3)]
        if not all(isinstance(each, int) for each in widths) or len(at.dims(1)) != 3:
            raise NotKnownError
        biases = _parts(at[3], widths)
    q, k, v = (_by_head(at, index, heads, biases[index]) for index in range(3))
    return _attend(at, q, k, v, is_flat=True)


@rule("Attention", takes_minus_inf=True)
def _standard_attention(at: Site) -> Bound:
    is_flat = len(at.dims()) == 3
    stated = [at.setting(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    q, k, v = (_by_head(at, index, stated[index] if is_flat else at.dims(index)[1]) for index in range(3))
    return _attend(at, q, k, v, is_flat=is_flat)


@rule("RotaryEmbedding ms.RotaryEmbedding")
def _rotary(at: Site) -> Bound:
    """Pairs of a head's entries are turned, which stretches the head by at most the length of (cos, sin)."""
    first = 1 if op(at.node) == "RotaryEmbedding" else 2
    cos, sin, dims = at[first].peak, at[first + 1].peak, at.dims()
    turned = around(times(at[0].merged([-1]).magnitude, max(1, cos + sin)))
    heads = 1 if len(dims) == 4 else at.setting("num_heads", 0)
    if not heads or not isinstance(dims[-1], int):
        return turned
    size = dims[-1] // heads
    x = at[0] if len(dims) == 4 else _by_head(at, 0, heads)
    lengths = np.array([x.lengths(size).max()]) if len(dims) == 4 else x.lengths(size)
    return with_head_lengths(turned, lengths * max(1, math.hypot(cos, sin)) * (1 + at.rounding), size)
