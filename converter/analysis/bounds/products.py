"""Rules for matrix products and convolutions. Any part of a sum must fit too, since a kernel may store it."""

import math
from dataclasses import replace

import numpy as np

from ...graph.nodes import op
from .bound import ANY, ZERO, Bound, Image, add, around, between, in_blocks, scaled, times, union
from .site import NotKnownError, Site, known, rule

_AIMS = 2


def product(at: Site, x: Bound, matrix: np.ndarray) -> Bound:
    """Of rows times a constant matrix. Each column gets the lesser of what the intervals and the ball allow."""
    x, depth = x.trailing(1), len(matrix)
    has_ball = x.ball is not None and math.isfinite(x.ball.centre.peak + x.ball.scale.max())
    boxes = [x] if math.isfinite(x.peak) else []
    boxes += [x.ball.centre] if x.ball is not None and has_ball else []
    if not boxes or not matrix.size:
        return ANY if matrix.size else ZERO
    vectors = [[(each.low + each.high) / 2, (each.high - each.low) / 2, each.magnitude] for each in boxes]
    table = np.array([[np.broadcast_to(vector, depth) for vector in each] for each in vectors], np.float32)
    scale = np.broadcast_to(x.ball.scale if x.ball is not None and has_ball else 0, depth)
    squares = np.square(scale, dtype=np.float64) / (unit := scale.max() or 1) ** 2
    middle, spread, total, length = np.zeros((4, len(boxes), matrix.shape[1]))
    start = 0
    for block in in_blocks(matrix):
        rows, sizes = slice(start, start := start + len(block)), np.abs(block)
        middle += table[:, 0, rows] @ block
        spread += table[:, 1, rows] @ sizes
        total += table[:, 2, rows] @ sizes
        if has_ball:  # By Cauchy and Schwarz.
            length[-1] += squares[rows].astype(np.float32) @ np.square(sizes, out=sizes)
    reach, error = np.sqrt(length) * unit, at.sum_error(depth)
    terms = np.nan_to_num(total + reach, nan=np.inf, posinf=np.inf).min(0)
    ends = between((middle - spread - reach).max(0) - error * terms, (middle + spread + reach).min(0) + error * terms)
    if has_ball and math.isfinite(ends.peak):
        centre = between(middle[-1] - spread[-1] - error * terms, middle[-1] + spread[-1] + error * terms)
        image = Image(centre, np.arange(matrix.shape[1]), lambda columns: matrix[:, columns] * scale[:, None])
        ends = replace(ends, image=image)
    at.stores("partial sums", terms.max() * (1 + error))
    at.aims += [matrix[:, column].astype(np.float32) * (scale if has_ball else 1) for column in _largest(ends)]
    return ends


def _largest(bound: Bound) -> np.ndarray:
    return np.argsort(-bound.magnitude)[:_AIMS]


def _of_tensors(at: Site, a: Bound, b: Bound, depth: object) -> Bound:
    """Of two operands with at least two axes each. Intervals stay apart along the batch axes and the columns."""
    terms = depth if isinstance(depth, int) else math.inf
    a, b = a.with_rank(2).merged([-2]), b.with_rank(2)
    if a.image is not None and b.image is not None and isinstance(depth, int):  # Queries and keys.
        result = around(times(a.lengths(depth)[..., None], _swapped(b).lengths(depth)[..., None, :]))
    elif a.mass < math.inf:  # A weighted mean.
        columns = union(b.merged([-2]), ZERO)
        result = scaled(columns if a.low.min() >= 0 else around(columns.magnitude), a.mass)
    else:
        a, b = a.at_most(1 << 12), b.at_most(1 << 13)
        each = times(np.swapaxes(a.with_rank(2).magnitude, -1, -2), b.with_rank(2).magnitude)
        result = around(times(each.mean(-2, keepdims=True), terms))
    at.stores("partial sums", result := result.widened(at.sum_error(terms)))
    return add(result, around(result.magnitude * at.sum_error(terms)))


def _two_operands(at: Site, swaps_a: bool, swaps_b: bool) -> Bound:
    a, dims = _swapped(at[0]) if swaps_a else at[0], at.dims()
    if not math.isfinite(min(a.peak, a.mass)) and a.ball is None:
        return ANY
    if len(at.dims(1)) == 2 and (matrix := at.constant(1)) is not None:
        return product(at, a, matrix.T if swaps_b else matrix)
    depth, b = dims[-2 if swaps_a else -1], _swapped(at[1]) if swaps_b else at[1]
    if min(len(dims), len(at.dims(1))) < 2:
        return _of_tensors(at, a.trailing(0), b.trailing(0), depth).trailing(0)
    return _of_tensors(at, a, b, depth if isinstance(depth, int) else at.dims(1)[-1 if swaps_b else -2])


def _swapped(x: Bound) -> Bound:
    return x.across_rows.with_rank(2).moved(lambda each: np.swapaxes(each, -1, -2))


@rule("Gemm MatMul ms.FusedMatMul ms.TransposeMatMul")
def _matrix_product(at: Site) -> Bound:
    if at.setting("transBatchA", 0) or at.setting("transBatchB", 0):
        raise NotKnownError
    result = _two_operands(at, at.setting("transA", 0), at.setting("transB", 0))
    if op(at.node) == "MatMul":
        return result
    at.stores("factors", max(abs(at.setting("alpha", 1)), abs(at.setting("beta", 1))))
    result = scaled(result, at.setting("alpha", 1)).widened(at.rounding)
    return with_offset(at, result, scaled(at[2].plain, at.setting("beta", 1))) if at.has(2) else result


def with_offset(at: Site, result: Bound, bias: Bound) -> Bound:
    """A kernel may start its sum from the bias."""
    at.stores("partial sums", max(at.inside.get("partial sums", 0), result.peak) + bias.peak)
    return add(result, bias.widened(at.sum_error(1) if not at.sums_in_16_bits else 1))


@rule("Conv ConvTranspose ms.NhwcConv")
def _convolution(at: Site) -> Bound:
    """Any tap may meet padding, so each input channel is taken to hold zero too."""
    if not math.isfinite(at[0].peak):
        return ANY
    weights, groups, is_last = known(at.constant(1)), at.setting("group", 1), op(at.node).endswith("NhwcConv")
    rank, x = weights.ndim, union(at[0], ZERO)
    if is_last:
        weights, x = np.moveaxis(weights, -1, 1), x.trailing(1)
    else:
        x = x.with_rank(rank).merged(axis for axis in range(-rank, 0) if axis != 1 - rank)
    by_tap = weights.reshape(*weights.shape[:2], -1).astype(np.float32)
    # Each as [group, channel of the result, channel of the input].
    rising, falling = (
        part.sum(-1, dtype=np.float64).reshape(groups, -1, weights.shape[1])
        for part in (np.maximum(by_tap, 0), np.minimum(by_tap, 0))
    )
    if op(at.node) == "ConvTranspose":
        rising, falling = np.swapaxes(rising, 1, 2), np.swapaxes(falling, 1, 2)
    count = groups * rising.shape[2]
    low, high = (np.broadcast_to(each.ravel(), count).reshape(groups, -1, 1) for each in (x.low, x.high))
    result = between((rising @ low + falling @ high).ravel(), (rising @ high + falling @ low).ravel())
    result = add(result, around((result.high - result.low) * at.sum_error(rising.shape[2] * by_tap.shape[2])))
    at.stores("partial sums", result)
    result = with_offset(at, result, at[2].plain) if at.has(2) else result
    return result if is_last else result.moved(lambda each: each.reshape(-1, *[1] * (rank - 2)))
