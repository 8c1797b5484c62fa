"""Giving each real token of a padded batch a place in a few rows of one width. This is on every packed call's path."""

from bisect import bisect_left, insort
from functools import cached_property

import numpy as np

# Few widths make for few shapes, and so for CUDA graphs that are used again.
_NARROWEST, _LAST_DOUBLED, _STEP = 32, 512, 256


class TokenLayout:
    def __init__(self, is_real: np.ndarray) -> None:
        """`is_real` is [batch, length], with a token in each row."""
        self.is_real, self._lengths = is_real, is_real.sum(1)
        self.width = _width(int(self._lengths.max()))
        self._starts, self.rows = _best_fit(self._lengths.tolist(), self.width)
        self.size = self.rows * self.width

    # A call that is not worth packing needs only `size`, so the indices are worked out when they are read.
    @cached_property
    def _real(self) -> np.ndarray:
        return np.flatnonzero(self.is_real)

    @cached_property
    def _places(self) -> np.ndarray:
        lengths = self._lengths
        return np.repeat(np.array(self._starts) - (lengths.cumsum() - lengths), lengths) + np.arange(len(self._real))

    @cached_property
    def _tokens(self) -> np.ndarray:
        """A spare place gets a copy of a real token, so that it brings no value that the model would not have had."""
        return self._filled(self._real, self._real[0])

    def _filled(self, entries: np.ndarray, spare: int) -> np.ndarray:
        places = np.full(self.size, spare, np.int64)
        places[self._places] = entries
        return places.reshape(self.rows, self.width)

    def index(self, name: str) -> np.ndarray:
        """One of the INDICES of `patterns/pack/layout.py`."""
        length = self.is_real.shape[1]
        match name:
            case "texts":
                return self._filled(self._real // length, -1).astype(np.int32)
            case "tokens":
                return self._tokens
            case "positions":
                return self._tokens % length
            case "slots":
                slots = np.full(self.is_real.shape, self.size, np.int64)
                slots[self.is_real] = self._places
                return slots
        bounds = range(0, self.size + 1, self.width)
        return np.array([*[self.width] * self.rows, *bounds, *bounds], np.int32)

    def packed(self, array: np.ndarray) -> np.ndarray:
        """From [batch, length, ...] to [rows, width, ...]."""
        return array.reshape(self.is_real.size, *array.shape[2:])[self._tokens]

    def unpacked(self, tokens: np.ndarray, fill: float | None) -> np.ndarray:
        """From [places, ...] to [batch * length, ...]."""
        shape = (self.is_real.size, *tokens.shape[1:])
        result = np.full(shape, fill, tokens.dtype) if fill else np.zeros(shape, tokens.dtype)
        first = 0
        for start, length in zip(self._starts, self._lengths.tolist(), strict=True):
            result[self._real[first : first + length]] = tokens[start : start + length]
            first += length
        return result


def _width(longest: int) -> int:
    if longest > _LAST_DOUBLED:
        return longest + -longest % _STEP
    return max(_NARROWEST, 1 << (longest - 1).bit_length())


def _best_fit(lengths: list[int], width: int) -> tuple[list[int], int]:
    """Each text's first place, and the number of rows. From the longest on, each goes where least room is left."""
    starts, rooms = [0] * len(lengths), list[tuple[int, int]]()  # The room that is left in a row, and its number.
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        found = bisect_left(rooms, (lengths[text], 0))
        room, row = rooms.pop(found) if found < len(rooms) else (width, len(rooms))
        starts[text] = (row + 1) * width - room
        insort(rooms, (room - lengths[text], row))
    return starts, len(rooms)
