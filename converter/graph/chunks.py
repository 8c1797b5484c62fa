"""Working through a large array in pieces that fit the cache, on several cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_CHUNK = 1 << 18
_MOST_THREADS = 8


def in_chunks(work: Callable[[slice], T], size: int) -> list[T]:
    chunks = [slice(start, start + _CHUNK) for start in range(0, size, _CHUNK)]
    if len(chunks) < 2:
        return list(map(work, chunks))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(pool.map(work, chunks))


def as_type(contents: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous array of that type. Rounding to 16 bits is the slowest part of writing a model."""
    if contents.dtype == dtype or not contents.flags.c_contiguous:
        return np.asarray(contents, dtype, order="C")
    result = np.empty(contents.shape, dtype)
    source, target = contents.reshape(-1), result.reshape(-1)
    in_chunks(lambda chunk: np.copyto(target[chunk], source[chunk], casting="unsafe"), contents.size)
    return result
