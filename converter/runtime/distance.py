"""How far apart two arrays are. The check and the CUDA graphs both measure it this way."""

import sys
from collections.abc import Iterable

import numpy as np

from ..graph.edit import rms

NUDGE = 1 + 2.0**-20  # About 500 times less than fp16 rounds.
CHAOS = 1e-3  # A model is chaotic only if it magnifies the nudge a thousand times, however tight the tolerance.


def relative_error(expected: np.ndarray, actual: np.ndarray, least_scale: float = 0.0) -> float:
    """Relative L2, against an RMS of at least `least_scale`. Where both scales are zero, it is the absolute error."""
    return rms(expected.astype(np.float64) - actual) / (max(rms(expected), least_scale) or 1.0)


def agree(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    """Whether the finite floats are within this relative error, and all other entries are the same."""
    if expected.dtype.kind not in "fV":  # To numpy, bf16 is of kind V.
        return np.array_equal(expected, actual)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(expected)
    is_near = relative_error(expected[finite], actual[finite], sys.float_info.min) <= tolerance
    return is_near and np.array_equal(expected[~finite], actual[~finite], equal_nan=True)


def all_finite(results: Iterable[object]) -> bool:
    """Whether no array of floats among them holds an infinity or a NaN."""
    return all(np.isfinite(each).all() for each in results if isinstance(each, np.ndarray) and each.dtype.kind in "fV")
