"""Padding requests up to a few sizes, and cutting their results back. This is on every call's path."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..samples.synthetic import axis_names
from .arguments import is_count

Feed = dict[str, Any]
Place = tuple[str, int]  # A tensor's name, and one of its axes.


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
        for name in (each for each in buckets if each not in places):
            choices = f"choose from {', '.join(places)}" if places else "it has none with a name, so leave them out"
            raise InputError(f"buckets: the model has no dynamic axis {name!r}: {choices}")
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
        if len(feed) != len(self._ranks) or any(
            self._has_empty_row(feed[name], each) for name, each in self.masks.items()
        ):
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

    @staticmethod
    def _has_empty_row(mask: np.ndarray, padding: int) -> bool:
        """Attention spreads such a row's weight over all its keys, however many there are."""
        return bool((mask == padding).all(-1).any())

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
