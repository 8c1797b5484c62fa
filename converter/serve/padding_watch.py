"""Padding real requests, and checking on some of them that it changes nothing.

The proof saw only made-up requests. So a call is now and then run again with other padding. That has the same shapes,
and needs no new graph, kernel or engine as a plain run would.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from ..errors import AmpConvertError
from ..options import DEFAULT_TOLERANCE, LOW_TYPES
from ..runtime import traits
from .buckets import Buckets, Feed
from .loaded import notify

FIRST_CALLS = 8  # Of each combination of buckets. After those, each call whose number is a power of two.
_FP32_NOISE = 1e-4


class PaddingWatch:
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
            notify(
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
        if first.dtype.kind in "biuOSU":
            return not np.array_equal(first[kept], second[kept])
        first, second = first[kept].astype(np.float64), second[kept].astype(np.float64)
        finite = np.isfinite(first)
        is_near = np.linalg.norm(first[finite] - second[finite]) <= self._noise * np.linalg.norm(first[finite])
        return not is_near or not np.array_equal(first[~finite], second[~finite], equal_nan=True)
