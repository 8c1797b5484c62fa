"""What is known of a tensor's values for every input: an interval for each channel, and a limit on each row's length.

A *row* runs along the last axis.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

_MOST_INTERVALS = 1 << 17
WIDEST_HEAD, _WIDEST_LAYER = 256, 2048  # A singular value takes cubic time.


class Ball(NamedTuple):
    """Each row is `centre + scale * u`, for some `u` of length at most 1. Both vary along the last axis alone."""

    centre: "Bound"
    scale: np.ndarray


class Image(NamedTuple):
    """Each entry is `centre + factor * (u @ matrix)[column]`, with one `u` of length at most 1 for each token.

    It follows the columns through Reshapes and Transposes, and so bounds the length of an attention's head.
    """

    centre: "Bound"
    columns: np.ndarray
    """Both are laid out as the intervals are."""
    matrix: Callable[[np.ndarray], np.ndarray]
    """Gives those columns."""
    factor: float = 1.0
    group: int = 0
    """If set, each run of this many columns has a `u` of its own."""

    def stretch(self, columns: np.ndarray) -> float:
        """The most that these entries measure together, less their centre: a largest singular value."""
        part = self.matrix(columns).astype(np.float64)
        gram = part.T @ part if len(part) > len(columns) else part @ part.T
        groups = len(np.unique(columns // self.group)) if self.group else 1
        return self.factor * math.sqrt(max(np.linalg.eigvalsh(gram)[-1], 0) * groups)


@dataclass(frozen=True)
class Bound:
    low: np.ndarray
    high: np.ndarray
    """Two arrays of one shape, which broadcasts to the tensor's."""
    ball: Ball | None = None
    mass: float = math.inf
    """The most that the magnitudes in a row add up to."""
    has_minus_inf: bool = False
    """Whether entries may also be the -inf that the model stores for a mask."""
    image: Image | None = None

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def peak(self) -> float:
        return abs(float(self.magnitude.max(initial=0)))

    @property
    def plain(self) -> "Bound":
        """The intervals alone."""
        return Bound(self.low, self.high, has_minus_inf=self.has_minus_inf)

    @property
    def across_rows(self) -> "Bound":
        """What still holds when the rows are cut or rearranged."""
        return replace(self, ball=None, mass=math.inf)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Bound":
        """With the intervals rearranged as the tensor's entries are."""
        low, image = np.asarray(move(self.low)), self.image
        if image is not None and low.size <= self.low.size:
            image = image._replace(centre=image.centre.moved(move), columns=np.asarray(move(image.columns)))
            return replace(self, low=low, high=np.asarray(move(self.high)), image=image)
        return replace(self, low=low, high=np.asarray(move(self.high)), image=None)

    def with_rank(self, rank: int) -> "Bound":
        return self.moved(lambda each: each.reshape((1,) * (rank - each.ndim) + each.shape))

    def merged(self, axes: Iterable[int]) -> "Bound":
        """With one interval for all the places along these axes, which are counted from the end."""
        present = tuple({axis for axis in axes if -axis <= self.low.ndim and self.low.shape[axis] > 1})
        if not present:
            return self
        low, high = self.low.min(present, keepdims=True), self.high.max(present, keepdims=True)
        return replace(self, low=low, high=high, image=None)

    def trailing(self, count: int) -> "Bound":
        """With intervals that vary along the last `count` axes alone."""
        if (extra := self.low.ndim - count) <= 0:
            return self
        return self.merged(range(-self.low.ndim, -count)).moved(lambda each: each.reshape(each.shape[extra:]))

    def lengths(self, width: int) -> np.ndarray:
        """The most that a row of this many entries measures, for each row of the intervals."""
        found = np.sqrt(np.square(self.with_rank(1).magnitude).mean(-1) * width)
        if (image := self.image) is None or self.low.shape[-1:] != (width,) or width > WIDEST_HEAD:
            return found
        stretches = np.reshape([image.stretch(each) for each in image.columns.reshape(-1, width)], found.shape)
        return np.fmin(found, image.centre.lengths(width) + stretches)

    @property
    def as_ball(self) -> "Bound":
        """With the ball that holds its image, where that has a column for each entry of a row."""
        image = self.image
        if image is None or self.ball or not 1 < self.with_rank(1).low.shape[-1] == self.low.size <= _WIDEST_LAYER:
            return self
        return replace(self, ball=Ball(image.centre.trailing(1), np.array(image.stretch(image.columns.ravel()))))

    def at_most(self, intervals: int = _MOST_INTERVALS) -> "Bound":
        bound = self
        while bound.low.size > intervals:
            bound = bound.trailing(bound.low.ndim - 1)
        return bound

    def widened(self, relative: float, absolute: Any = 0.0) -> "Bound":
        """By an error that changes no sign."""
        low = self.low - np.abs(self.low) * relative - absolute
        high = self.high + np.abs(self.high) * relative + absolute
        ends = between(
            np.where(self.low >= 0, np.maximum(low, 0), low), np.where(self.high <= 0, np.minimum(high, 0), high)
        )
        ball = None
        if self.ball is not None:
            spread = self.ball.centre.magnitude * relative + np.max(absolute)
            ball = Ball(add(self.ball.centre, around(spread)), self.ball.scale * (1 + relative))
        if (image := self.image) is not None:
            centre = add(image.centre, around(image.centre.magnitude * relative + absolute))
            image = image._replace(centre=centre, factor=image.factor * (1 + relative))
        return Bound(ends.low, ends.high, ball, self.mass * (1 + relative), self.has_minus_inf, image)


def between(low: Any, high: Any) -> Bound:
    """An end that is NaN is not known."""
    low, high = np.broadcast_arrays(np.fmax(low, -np.inf, dtype=np.float64), np.fmin(high, np.inf, dtype=np.float64))
    return Bound(low, high)


def around(radius: Any) -> Bound:
    return between(-radius, radius)


def on_ball(radius: Any) -> Bound:
    return replace(around(radius), ball=Ball(ZERO, np.asarray(radius, np.float64)))


def with_head_lengths(x: Bound, lengths: np.ndarray, size: int) -> Bound:
    """Of rows that are heads of this size side by side, each of at most its length."""
    if size > WIDEST_HEAD or not np.isfinite(lengths).all():
        return x
    radii = np.repeat(lengths, size)
    rows = endwise(np.maximum, np.minimum, x.plain.trailing(1), around(radii))
    image = Image(around(0 * radii), np.arange(len(radii)), lambda columns: np.diag(radii[columns]), group=size)
    return replace(rows, image=image)


ZERO, ANY, FLAG = between(0, 0), around(math.inf), between(0, 1)


def of_contents(contents: np.ndarray, kept_axes: int | None = None) -> Bound:
    """Of a constant, whose last `kept_axes` axes get intervals of their own. By default, as many as is cheap."""
    if not contents.size:
        return ZERO
    kept = contents.ndim if kept_axes is None else kept_axes
    while math.prod(contents.shape[contents.ndim - kept :]) > _MOST_INTERVALS:
        kept -= 1
    low, high, has_minus_inf = np.float32(np.inf), np.float32(-np.inf), False
    is_exact_in_fp32 = contents.dtype.itemsize < 4 or contents.dtype == np.float32
    for rows in in_blocks(contents.reshape(-1, *contents.shape[contents.ndim - kept :]), is_exact_in_fp32):
        if (least := rows.min(0)).min() == -np.inf:
            rows, has_minus_inf = np.where(rows == -np.inf, 0, rows), True
            least = rows.min(0)
        low, high = np.minimum(low, least), np.maximum(high, rows.max(0))
    return replace(between(low, high), has_minus_inf=has_minus_inf)


def in_blocks(contents: np.ndarray, is_exact_in_fp32: bool = True) -> Iterable[np.ndarray]:
    """Along the first axis, in a type that numpy is quick in. No copy of a whole weight is held."""
    step = max(1, _MOST_INTERVALS * len(contents) // max(contents.size, 1))
    for start in range(0, len(contents), step):
        yield contents[start : start + step].astype(np.float32 if is_exact_in_fp32 else np.float64, copy=False)


def _aligned(a: Bound, b: Bound) -> tuple[Bound, Bound]:
    """So coarse that their broadcast is small."""
    while math.prod(shape := np.broadcast_shapes(a.low.shape, b.low.shape)) > _MOST_INTERVALS:
        a, b = a.trailing(len(shape) - 1), b.trailing(len(shape) - 1)
    return a, b


def endwise(low: Callable[..., Any], high: Callable[..., Any], a: Bound, b: Bound) -> Bound:
    """With one function of the two lower ends, and one of the two upper ends."""
    a, b = _aligned(a, b)
    return replace(between(low(a.low, b.low), high(a.high, b.high)), has_minus_inf=a.has_minus_inf or b.has_minus_inf)


def union(*bounds: Bound) -> Bound:
    return reduce(lambda a, b: endwise(np.minimum, np.maximum, a, b), bounds).plain


def add(a: Bound, b: Bound) -> Bound:
    total = endwise(np.add, np.add, a, b)
    for x, other in () if total.has_minus_inf else ((b, a.plain), (a, b.plain)):
        if x.ball is not None:
            total = replace(total, ball=Ball(add(x.ball.centre, other.trailing(1)), x.ball.scale))
        if (image := _image_in(total, x)) is not None:
            total = replace(total, image=image._replace(centre=add(image.centre, other)))
    return total


def _image_in(result: Bound, x: Bound) -> Image | None:
    """That of an operand, if broadcasting has not repeated it."""
    return x.with_rank(result.low.ndim).image if x.image and x.low.size == result.low.size else None


def with_filled_rows(x: Bound, fill: Bound) -> Bound:
    """Of a tensor whose rows are those of x, or else hold the fill."""
    whole = union(x, fill)
    if whole.has_minus_inf:
        return whole
    ball = x.ball and x.ball._replace(centre=union(x.ball.centre, fill))
    return replace(whole, ball=ball, image=x.image and x.image._replace(centre=union(x.image.centre, fill)))


def times(a: Any, b: Any) -> np.ndarray:
    """An end that is infinite stands for any finite number, so zero times it is zero."""
    return np.where((a == 0) | (b == 0), 0, np.multiply(a, b))


def multiply(a: Bound, b: Bound) -> Bound:
    x, y = _aligned(a, b)
    corners = [times(first, second) for first in (x.low, x.high) for second in (y.low, y.high)]
    product = between(reduce(np.minimum, corners), reduce(np.maximum, corners))
    for x, other in ((b, a.plain), (a, b.plain)):
        if x.ball is not None:
            factor = other.trailing(1)
            product = replace(
                product, ball=Ball(multiply(x.ball.centre, factor), times(x.ball.scale, factor.magnitude))
            )
        if (image := _image_in(product, x)) is not None:
            image = image._replace(centre=multiply(image.centre, other), factor=image.factor * other.peak)
            product = replace(product, image=image)
    return product


def scaled(a: Bound, factor: float) -> Bound:
    return multiply(a, between(factor, factor))
