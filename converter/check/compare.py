"""How far one model's results are from another's, and whether they say anything. Each part has its own scale.

Rows of padding may be left out: a kernel may fill those as it likes, if all their keys are masked. An axis of the
mask's length need not be one of tokens. It is if its rows change with what the padding holds.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.roles import Role
from ..graph.edit import rms
from ..graph.nodes import MASKING
from ..runtime.cpu import Feed
from ..runtime.distance import relative_error
from .parts import Part, Partition

Metric = Callable[[Mapping[str, Any], Mapping[str, Any]], float]

# An output of fewer numbers may be near zero by chance, so it is held against its size over all samples.
_FEW = 16
# Indices flip at near ties in any precision, so this share of them may differ for each unit of tolerance.
FLIPS = 5
# Values that are this many times smaller than all the others of their tensor are another kind of result.
_GAP = 16
# No rounding puts a channel this far off, however many sound ones it hides among.
_GROSS = 0.5
_MILDEST_FILL = -50
# An axis of up to this many channels is a list of results, each of which counts.
_LISTED = 32
# Probabilities below the first say that nothing was found. Below the second, fp16 has few digits for them.
_FAINT, _SUBNORMAL = 1e-2, 2.0**-14
# A result is cut into this many stretches, of at least as many numbers each.
_STRETCHES = 64
# A language model's probabilities may be off by this many times the tolerance, and always by the second number.
# GPT-2's are off by 2% from rounding its logits alone.
_PROBABILITIES, _HARMLESS = 10, 0.05


class Finding(NamedTuple):
    error: float
    silence: str = ""
    """Why the values prove nothing, if they do not."""
    judged: tuple[str, ...] = ()
    """The tensors, of those that it is put together from, whose values do prove something."""
    worst_stretch: float = 0.0
    """See `_worst_stretch`."""


class Pair(NamedTuple):
    """One tensor of one sample."""

    expected: np.ndarray
    actual: np.ndarray
    counted: np.ndarray | bool = True


def judge(
    expected: Sequence[Any],
    actual: Sequence[Any],
    tolerance: float,
    partition: Partition,
    labels: Sequence[np.ndarray | None],
    real: Sequence[np.ndarray | None],
    *,
    must_vary: bool = False,
) -> Finding:
    """One result over all samples. `real` marks, for each, the tokens that are not padding.

    With `must_vary`, the samples differ in all their data, so a result that is the same for each says nothing.
    """
    by_part: list[list[Pair]] = [[] for _ in partition.parts]
    worst = 0.0
    for wanted, found, label, tokens in zip(map(_arrays, expected), map(_arrays, actual), labels, real, strict=True):
        if [each.shape for each in wanted] != [each.shape for each in found]:
            return Finding(math.inf)
        for pair in map(Pair, wanted, found):
            counted, fill_error = _counted(pair, tokens, partition.is_mask)
            worst = max(worst, fill_error)
            off = _probability_error(pair, counted) / _PROBABILITIES if partition.is_logits else 0.0
            if off > max(tolerance / 2, _HARMLESS / _PROBABILITIES):
                worst = max(worst, off)
            for number, pairs in enumerate(by_part):
                pairs.append(pair._replace(counted=counted if label is None else counted & (label == number)))
    with np.errstate(all="ignore"):
        findings = [
            _judge_part(pairs, part, tolerance, must_vary) for pairs, part in zip(by_part, partition.parts, strict=True)
        ]
    silent = [
        each.silence for each, part in zip(findings, partition.parts, strict=True) if each.silence and part.is_computed
    ]
    subject = "" if len(silent) == len(findings) else "has a part that "
    parts = zip(findings, partition.parts, strict=True)
    judged = tuple(part.tensor for each, part in parts if not (each.silence and part.is_computed))
    worst, stretch = max(worst, *(each.error for each in findings)), max(each.worst_stretch for each in findings)
    return Finding(worst, subject + silent[0] if silent else "", judged, stretch)


def error(expected: np.ndarray, actual: np.ndarray, real: np.ndarray | None = None) -> float:
    """Of one tensor of one sample. Infinite if the shapes differ, or if a finite entry became infinite or NaN."""
    return judge([expected], [actual], 1.0, Partition(), [None], [real]).error


def finds_nothing(result: Any, labels: np.ndarray | None, partition: Partition) -> bool:
    """Whether a whole map of probabilities, for one row of the batch, is too small for fp16."""
    if not isinstance(result, np.ndarray) or result.ndim < 2:
        return False
    numbers = [number for number, part in enumerate(partition.parts) if part.may_find_nothing and part.is_computed]
    rows = (
        row if labels is None else row[labels[index] == number]
        for number in numbers
        for index, row in enumerate(result)
    )
    return any(row.size >= _FEW and row.max() < _SUBNORMAL for row in rows)


def _counted(pair: Pair, real: np.ndarray | None, is_mask: bool) -> tuple[np.ndarray, float]:
    """The entries that are judged together, and the error of the rest: infinities, and fills that drown others."""
    expected, actual, _ = pair
    rows = real_rows(real, expected.shape)
    judged = np.ones(expected.shape, bool) if rows is None else np.broadcast_to(rows, expected.shape)
    if expected.dtype.kind != "f":
        return judged, 0.0
    finite = np.isfinite(expected)
    counted = judged & finite
    fills = counted & (expected <= max(min(expected[counted].min(initial=0) / 2, _MILDEST_FILL), MASKING))
    if fills.any() and expected[fills].max() > -_GAP * np.abs(expected[counted & ~fills]).max(initial=0):
        fills[...] = False
    excused = (expected <= MASKING) & (actual < MASKING / 10) if is_mask else np.zeros((), bool)
    is_lost = ~excused & np.where(finite, ~np.isfinite(actual), judged & np.isinf(expected) & (actual != expected))
    if is_lost.any():
        return counted & ~is_lost, math.inf
    if not is_mask and not (counted & ~fills).any():
        return counted, 0.0
    return counted & ~fills, relative_error(expected[fills & ~excused], actual[fills & ~excused])


def _probability_error(pair: Pair, counted: np.ndarray) -> float:
    """About the relative error of the likely tokens' probabilities. A term that all logits share would hide it."""
    if pair.expected.ndim < 2 or not (rows := counted.all(-1)).any():
        return 0.0
    expected = pair.expected[rows]
    weights, off = np.exp(expected - expected.max(-1, keepdims=True)), pair.actual[rows] - expected
    weights /= weights.sum(-1, keepdims=True)
    off -= np.einsum("ij,ij->i", weights, off)[:, None]
    return math.sqrt(np.einsum("ij,ij,ij->", weights, off, off) / len(off))


def _judge_part(pairs: Sequence[Pair], part: Part, tolerance: float, must_vary: bool) -> Finding:
    flat = [(each.expected[each.counted], each.actual[each.counted]) for each in pairs]
    if not (flat := [each for each in flat if each[0].size]):
        has_lost = any(each.expected.dtype.kind == "f" and not np.isfinite(each.expected).all() for each in pairs)
        return Finding(0.0, "is not finite in the original" if has_lost else "is empty")
    expected, actual = (np.concatenate(each) for each in zip(*flat, strict=True))
    is_same = expected.size > 1 and bool((expected == expected[0]).all())
    is_same |= must_vary and len(flat) > 1 and all(np.array_equal(each, flat[0][0]) for each, _ in flat)
    silence = "is constant" if is_same or not expected.any() else ""
    if expected.dtype.kind != "f":
        return Finding(max(_lost_kind(expected, actual), *(float(np.mean(a != b)) / FLIPS for a, b in flat)), silence)
    typical = rms(expected)
    # A sample in which nothing was found has probabilities too small to be judged among themselves.
    scales = [typical if part.may_find_nothing or each.size < _FEW else 0 for each, _ in flat]
    worst = max(relative_error(*each, scale) for each, scale in zip(flat, scales, strict=True))
    if part.may_find_nothing and (peak := float(expected.max())) < _FAINT:
        if peak < _SUBNORMAL or tolerance < worst < _GROSS:
            return Finding(min(worst, tolerance), f"holds probabilities of at most {peak:.1g}")
    elif (
        worst <= tolerance
        and expected.size > 1
        and rms(expected.astype(np.float64) - actual) > float(expected.std(dtype=np.float64)) / 2
    ):
        silence = silence or "varies by no more than rounding"
    stretch = max(_worst_stretch(*each, scale) for each, scale in zip(flat, scales, strict=True))
    return Finding(worst and max([worst, *_errors_by_axis(pairs, part, typical, tolerance)]), silence, (), stretch)


def _worst_stretch(expected: np.ndarray, actual: np.ndarray, least_scale: float) -> float:
    """The error of the worst run of entries. It tells what other inputs may reach, with no further sample.

    Plain rounding spreads evenly. Where a model magnifies it on some sounds or tokens, a sample averages those with the
    rest, and another input may hold more of them.
    """
    count, scale = min(max(expected.size // _STRETCHES, 1), _STRETCHES), max(rms(expected), least_scale)
    wanted, found = (each[expected.size % count :].reshape(count, -1) for each in (expected, actual))
    sizes, offs = (np.einsum("ij,ij->i", each, each, dtype=np.float64) for each in (wanted, wanted - found))
    return math.sqrt((offs / np.maximum(sizes, wanted.shape[1] * scale**2)).max()) if scale else 0.0


def _lost_kind(expected: np.ndarray, actual: np.ndarray) -> float:
    """The share that is wrong of a class that is mostly wrong. A small object is few of a mask's entries."""
    _, kinds, counts = np.unique(expected, return_inverse=True, return_counts=True)
    shares = (np.bincount(kinds, expected != actual) / counts)[counts >= 4 * _FEW]
    return float(shares[shares > _GROSS].max(initial=0))


def _errors_by_axis(pairs: Sequence[Pair], part: Part, typical: float, tolerance: float) -> Iterator[float]:
    """The errors of channels that are off by half their size or spread, and of those far smaller than the rest."""
    sums: dict[tuple[int, int], np.ndarray] = {}
    for expected, actual, counted in pairs:
        wanted = np.where(counted, expected, 0).astype(np.float64)
        terms = (
            np.broadcast_to(counted, wanted.shape),
            wanted != 0,
            wanted,
            wanted**2,
            (wanted - np.where(counted, actual, 0)) ** 2,
        )
        for axis, size in enumerate(wanted.shape):
            others = tuple(each for each in range(wanted.ndim) if each != axis)
            sums[axis, size] = sums.get((axis, size), 0) + np.array([each.sum(others) for each in terms])
    for (axis, size), table in sums.items():
        count, filled, total, energy, off = table[:, table[0] >= 4]
        errors, sizes = (
            np.sqrt(off / np.maximum(energy, count * (10 * tolerance * typical) ** 2)),
            np.sqrt(energy / count),
        )
        yield from errors[errors > _GROSS].tolist()
        # A channel that is nearly dead has no scale of its own.
        is_alive = (filled == count) & (sizes > _SUBNORMAL) & ((size <= _LISTED) | (count >= _FEW))
        is_swamped = is_alive & (off > _GROSS**2 * (energy - total**2 / count))
        yield from np.sqrt(off[is_swamped] / energy[is_swamped]).tolist()
        order = np.argsort(sizes)
        order = order[sizes[order] > _SUBNORMAL]
        gaps = np.flatnonzero(sizes[order[1:]] > _GAP * sizes[order[:-1]]) + 1
        for small in (order[:gap] for gap in gaps if axis and not part.is_probability):
            if 8 * len(small) >= len(order) or (size <= _LISTED and is_alive[small].all()):
                yield math.sqrt(off[small].sum() / energy[small].sum())


def real_rows(real: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """The real tokens of a [batch, tokens, features] or [batch, heads, tokens, features] output, to broadcast."""
    if real is None or len(shape) < 2 or shape[0] != len(real):
        return None
    tokens = real.shape[1]
    if len(shape) == 4 and shape[2] == tokens:
        return real[:, None, :, None]
    # With a cache, the mask covers the past tokens too, and the output only the new ones.
    if shape[1] == tokens or (len(shape) == 3 and 0 < shape[1] < tokens and real[:, -1].all()):
        return real[:, -shape[1] :].reshape(*shape[:2], *[1] * len(shape[2:]))
    return None


def _arrays(result: Any) -> list[np.ndarray]:
    """A tensor, a sequence, a map or an optional, as arrays. 16-bit ones are widened."""
    if isinstance(result, dict):
        return [np.array(list(result.values()))]
    if result is None or isinstance(result, list):
        return [each for item in result or () for each in _arrays(item)]
    return [result.astype(np.float32) if "float" in result.dtype.name and result.itemsize < 4 else result]


def real_tokens(feed: Feed, roles: Mapping[ir.Value, Role]) -> np.ndarray | None:
    """None if nothing is padded. With several masks, there is no telling which one an output follows."""
    given = [(feed[str(value.name)], role.padding) for value, role in roles.items() if role.is_proven]
    masks = [mask != padding for mask, padding in given if mask.ndim == 2 and np.isin(mask, (0, 1)).all()]
    return masks[0] if len(masks) == 1 and masks[0].any() and not masks[0].all() else None


def with_other_padding(feed: Feed, roles: Mapping[ir.Value, Role], real: np.ndarray) -> Feed:
    changed = dict(feed)
    for value, role in roles.items():
        contents = feed[str(value.name)]
        if role.kind in ("ids", "other") and isinstance(contents, np.ndarray) and contents.dtype.kind in "fi":
            tokens = real[:, -contents.shape[1] :] if contents.ndim > 1 else real
            if contents.shape[:2] == tokens.shape:
                other = (contents + 1) % role.rows if role.rows else contents + np.sin(contents.cumsum(-1))
                is_real = tokens.reshape(*tokens.shape, *[1] * (contents.ndim - 2))
                changed[str(value.name)] = np.where(is_real, contents, other).astype(contents.dtype)
    return changed


def follows_padding(result: Any, changed: Any, real: np.ndarray) -> bool:
    """Whether some of the rows that would be excused did change, and none of the others."""
    if not isinstance(result, np.ndarray) or result.shape != changed.shape or result.dtype.kind not in "biuf":
        return False
    if (rows := real_rows(real, result.shape)) is None:
        return False
    moved = ~np.isclose(result, changed, rtol=1e-3, atol=1e-4, equal_nan=True)
    rows = np.broadcast_to(rows, result.shape)
    return bool(moved[~rows].any() and not moved[rows].any())
