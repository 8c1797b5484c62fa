"""Padding requests up to a few sizes, cutting their results back, and watching for a change. On every call's path."""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import product

import numpy as np
import onnx_ir as ir

from ..errors import AmpConvertError, InputError
from ..options import DEFAULT_TOLERANCE, LOW_TYPES
from ..runtime import traits
from ..runtime.cpu import Feed
from ..runtime.distance import agree
from ..samples.sizes import axis_names
from ..spelling import warn
from .validation import is_count

Place = tuple[str, int]  # A tensor's name, and one of its axes.
FIRST_CALLS = 8  # Of each combination of buckets. After those, each call whose number is a power of two.
_FP32_NOISE = 1e-4


class Buckets:
    """`padding_proof` fills in `masks`, `lengths` and `cuts`."""

    def __init__(self, model: ir.Model, buckets: Mapping[str, Iterable[int]]) -> None:
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        places: dict[str, list[Place]] = {}
        for value in inputs:
            for axis, name in enumerate(axis_names(value)):
                if name:
                    places.setdefault(name, []).append((str(value.name), axis))
        if not isinstance(buckets, Mapping):
            raise InputError('buckets must give sizes by the name of an axis, as in {"sequence_length": [32, 128]}')
        if unknown := [name for name in buckets if name not in places]:
            choices = f"choose from {', '.join(places)}" if places else "it has none with a name, so leave them out"
            raise InputError(f"buckets: the model has no dynamic axis {unknown[0]!r}: {choices}")
        self.sizes = {name: _sizes(name, each) for name, each in buckets.items()}
        self.places = {name: places[name] for name in buckets}
        self.masks: dict[str, int] = {}
        """By input whose last axis is padded: the value that marks padding."""
        self.lengths: list[str] = []
        """The inputs that say how much of each row is real."""
        self.cuts: dict[str, list[Place]] = {name: [] for name in buckets}
        """By dynamic axis: where it is in the outputs."""
        self._ranks = {str(value.name): len(value.shape or ()) for value in inputs}

    @property
    def smallest(self) -> dict[str, int]:
        return {name: sizes[0] for name, sizes in self.sizes.items()}

    def pad(self, feed: Feed, *, cycles: bool = False) -> tuple[Feed, dict[str, int]]:
        """The padded feed, and the size that each padded axis had. What the proof does not cover is left as it is."""
        # Attention spreads the weight of a row with no token over all its keys, however many there are.
        empty_rows = ((feed[name] == padding).all(-1).any() for name, padding in self.masks.items())
        if len(feed) != len(self._ranks) or any(empty_rows):
            return feed, {}
        had = {}
        for name, sizes in self.sizes.items():
            size, *others = {feed[tensor].shape[axis] for tensor, axis in self.places[name]}
            if others or not 0 < size < sizes[-1] or self._reaches_past(feed, name, size):
                continue
            if size != (bucket := sizes[bisect_left(sizes, size)]):
                feed, had[name] = self.resized(feed, name, bucket, cycles=cycles), size
        return feed, had

    def _reaches_past(self, feed: Feed, name: str, size: int) -> bool:
        """Such a length would count the padding as real."""
        return any((each, 0) not in self.places[name] and (feed[each] > size).any() for each in self.lengths)

    def resized(self, feed: Feed, name: str, size: int, *, cycles: bool = False) -> Feed:
        """Along one axis. Its last entry is repeated, which is sure to be a valid one, and a mask hides the repeats.

        With `cycles`, all its other entries are repeated in turn. No result may tell the two apart.
        """
        feed = dict(feed)
        for tensor, axis in self.places[name]:
            had, entries = feed[tensor].shape[axis], np.arange(size)
            if not had:
                raise InputError(f"input {tensor!r} is empty along {name!r}, so it cannot be padded: give it an entry")
            if cycles:
                entries[had:] = (entries[had:] - had) % max(had - 1, 1)
            feed[tensor] = array = feed[tensor].take(entries, axis, mode="clip")
            if self.hides(tensor, axis):
                array[..., had:] = self.masks[tensor]
        return feed

    def hides(self, tensor: str, axis: int) -> bool:
        return tensor in self.masks and axis == self._ranks[tensor] - 1

    def cut(self, results: Feed, had: Mapping[str, int]) -> Feed:
        results = dict(results)
        for name, size in had.items():
            for tensor, axis in self.cuts[name]:
                if tensor in results:
                    results[tensor] = np.ascontiguousarray(results[tensor][(slice(None),) * axis + (slice(size),)])
        return results

    def real_entries(self, tensor: str, feed: Feed, shape: tuple[int, ...]) -> np.ndarray:
        """Of a result: all but those of tokens that the request's own mask hides, which have no meaning."""
        kept = np.ones(shape, bool)
        for name, places in self.places.items():
            for mask in (each for each, axis in places if self.hides(each, axis)):
                real = feed[mask] != self.masks[mask]
                for axis in (axis for each, axis in self.cuts[name] if each == tensor and axis):
                    if real.shape == (shape[0], shape[axis]):
                        kept &= np.expand_dims(real, [each for each in range(1, len(shape)) if each != axis])
        return kept

    def every_size(self, feed: Feed) -> Iterator[Feed]:
        """The feed at each combination of buckets."""
        for sizes in product(*self.sizes.values()):
            each = feed
            for name, size in zip(self.sizes, sizes, strict=True):
                each = self.resized(each, name, size)
            yield each


def _sizes(name: str, given: Iterable[int]) -> tuple[int, ...]:
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or not all(is_count(each) and each > 0 for each in sizes):
        raise InputError(f"buckets: {name!r} has {given!r}: give a list of whole numbers above 0, such as [32, 128]")
    return tuple(sorted(set(map(int, sizes))))


class PaddingWatch:
    """Pads real requests, and checks on some that it changes nothing: the proof saw only synthetic ones.

    A call is now and then run again with other padding. That has the same shapes, and needs no new graph, kernel or
    engine as a plain run would.
    """

    def __init__(self, buckets: Buckets, model: ir.Model) -> None:
        self.buckets, self.is_trusted = buckets, True
        # The same kernels run both times, but some add up in any order.
        lows = (DEFAULT_TOLERANCE[name] / 5 for name, dtype in LOW_TYPES.items() if traits.uses(model, dtype))
        self._noise = max(lows, default=_FP32_NOISE)
        self._calls: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def run(self, feed: Feed, run: Callable[[Feed], Feed]) -> Feed:
        padded, had = self.buckets.pad(feed) if self.is_trusted else (feed, {})
        if not had:
            return run(feed)
        # One entry can be repeated in only one way.
        key = tuple((name, padded[tensor].shape[axis]) for name in had for tensor, axis in self.buckets.places[name])
        is_due = max(had.values()) > 1 and self._is_due(key)
        try:
            results = self.buckets.cut(run(padded), had)
            other = self.buckets.cut(run(self.buckets.pad(feed, cycles=True)[0]), had) if is_due else {}
        except AmpConvertError:
            return run(feed)  # If the request itself is at fault, the error is in its own sizes.
        if changed := next((name for name in other if self._differs(name, feed, results[name], other[name])), None):
            self.is_trusted = False
            warn(
                f"padding {' and '.join(map(repr, had))} changes output {changed!r} for this request, so it and all "
                "later ones run unpadded. Earlier ones may have been changed: leave that out of buckets"
            )
            return run(feed)
        with self._lock:
            self._calls[key] += is_due and self._calls[key] < FIRST_CALLS
        return results

    def _is_due(self, key: Hashable) -> bool:
        """Each of the first calls counts only once it has passed, so that none slips by on another thread."""
        with self._lock:
            if self._calls[key] < FIRST_CALLS:
                return True
            self._calls[key] += 1
            return self._calls[key].bit_count() == 1

    def _differs(self, name: str, feed: Feed, first: np.ndarray, second: np.ndarray) -> bool:
        if first.shape != second.shape:
            return True
        kept = self.buckets.real_entries(name, feed, first.shape)
        return not agree(first[kept], second[kept], self._noise)
