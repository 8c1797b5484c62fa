"""Padding requests up to a few sizes, and cutting their results back. On every call's path."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product

import numpy as np
import onnx_ir as ir

from ..errors import AmpConvertError, InputError
from ..runtime.cpu import Feed
from ..samples.sizes import axis_names
from .validation import is_count

Place = tuple[str, int]  # A tensor's name, and one of its axes.


def named_axes(model: ir.Model) -> dict[str, list[Place]]:
    """Where each dynamic axis that has a name is in the inputs."""
    places: dict[str, list[Place]] = {}
    for value in (each for each in model.graph.inputs if not each.is_initializer()):
        for axis, name in enumerate(axis_names(value)):
            if name:
                places.setdefault(name, []).append((str(value.name), axis))
    return places


class Buckets:
    """`padding_proof` fills in `masks`, `unmasked`, `lowest` and `cuts`."""

    def __init__(self, model: ir.Model, buckets: Mapping[str, Iterable[int]]) -> None:
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        places = named_axes(model)
        if not isinstance(buckets, Mapping):
            raise InputError('buckets must give sizes by the name of an axis, as in {"sequence_length": [32, 128]}')
        if unknown := [name for name in buckets if name not in places]:
            choices = f"choose from {', '.join(places)}" if places else "it has none with a name, so leave them out"
            raise InputError(f"buckets: the model has no dynamic axis {unknown[0]!r}: {choices}")
        self.sizes = {name: _sizes(name, each) for name, each in buckets.items()}
        self.places = {name: places[name] for name in buckets}
        self.masks: dict[str, int] = {}
        """By input whose last axis is padded: the value that marks padding."""
        self.unmasked: dict[str, int] = {}
        """By mask: how many of each row's first tokens it must keep."""
        self.lowest: dict[str, dict[str, int]] = {}
        """By dynamic axis: the inputs that point into it, with 0 for those that hold indices and 1 for lengths."""
        self.cuts: dict[str, list[Place]] = {name: [] for name in buckets}
        """By dynamic axis: where it is in the outputs."""
        self._ranks = {str(value.name): len(value.shape or ()) for value in inputs}

    @property
    def smallest(self) -> dict[str, int]:
        return {name: sizes[0] for name, sizes in self.sizes.items()}

    def pad(self, feed: Feed) -> tuple[Feed, dict[str, int]]:
        """The padded feed, and the size that each padded axis had. What the proof does not cover is left as it is."""
        # Attention spreads the weight of a row with no token over all its keys, however many there are.
        empty_rows = ((feed[name] != 1 - padding).all(-1).any() for name, padding in self.masks.items())
        hidden = ((feed[name][..., :count] == self.masks[name]).any() for name, count in self.unmasked.items())
        if len(feed) != len(self._ranks) or any(empty_rows) or any(hidden):
            return feed, {}
        had = {}
        for name, sizes in self.sizes.items():
            size, *others = {feed[tensor].shape[axis] for tensor, axis in self.places[name]}
            if others or not 0 < size < sizes[-1] or self._points_outside(feed, name, size):
                continue
            if size != (bucket := sizes[bisect_left(sizes, size)]):
                feed, had[name] = self.resized(feed, name, bucket), size
        return feed, had

    def _points_outside(self, feed: Feed, name: str, size: int) -> bool:
        """A length past the end would count the padding as real, and a negative index would pick from it."""
        return any(((feed[each] < low) | (feed[each] >= low + size)).any() for each, low in self.lowest[name].items())

    def resized(self, feed: Feed, name: str, size: int) -> Feed:
        """Along one axis. Its last entry is repeated, which is sure to be a valid one, and a mask hides the repeats."""
        feed = dict(feed)
        for tensor, axis in self.places[name]:
            had, entries = feed[tensor].shape[axis], np.arange(size)
            if not had:
                raise InputError(f"input {tensor!r} is empty along {name!r}, so it cannot be padded: give it an entry")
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

    def run(self, feed: Feed, run: Callable[[Feed], Feed]) -> Feed:
        padded, had = self.pad(feed)
        if had:
            with suppress(AmpConvertError):  # If the request itself is at fault, the error is in its own sizes.
                return self.cut(run(padded), had)
        return run(feed)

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
