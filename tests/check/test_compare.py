"""The error of a result, and whether its values say anything."""

import math

import numpy as np
import pytest

from amp_convert.check.compare import error, judge
from amp_convert.check.parts import Part, Partition

f32 = np.float32
NOISE = np.random.default_rng(0).standard_normal((2, 8, 4000)).astype(f32)
PROBABILITIES = Partition((Part(is_probability=True),))


def judged(expected, actual, partition=None, **more):
    blank = [None] * len(expected)
    return judge(expected, actual, 1e-2, partition or Partition(), blank, blank, **more)


def test_padded_rows_only_have_to_be_finite():
    expected, real = np.ones((1, 3, 4), f32), np.array([[False, True, True]])
    actual = expected.copy()
    actual[0, 0] = 7
    assert error(expected, actual, real) == 0 and error(expected, actual) > 1
    actual[0, 0] = np.nan
    assert error(expected, actual, real) == math.inf


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_fill_does_not_drown_the_other_entries(fill):
    assert error(f32([1, fill]), f32([2, fill])) == 1 == error(f32([1, fill]), f32([1, 0]))


@pytest.mark.parametrize("found", [-np.inf, -65504])
def test_only_a_mask_may_have_another_fill(found):
    expected, actual = [f32([0, 1, -5e9])], [f32([0, 1, found])]
    assert judged(expected, actual).error > 0.9 and judged(expected, actual, Partition(is_mask=True)).error == 0


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_a_lost_infinity_is_an_error(infinity):
    assert error(f32([1, infinity]), f32([1, 0])) == math.inf


def test_one_lost_channel_among_thousands_is_found():
    actual = np.tile(NOISE, 10)
    actual[..., 17] = 0
    assert judged([np.tile(NOISE, 10)], [actual]).error == pytest.approx(1)


def test_small_channels_beside_large_ones_are_judged_by_their_own_size():
    expected = NOISE * f32([300] * 4 + [1] * 4)[:, None]
    actual = expected * f32([1] * 4 + [1.05] * 4)[:, None]
    assert judged([expected], [actual]).error == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        (np.zeros((0, 4), f32), "is empty"),
        (np.zeros(1, f32), "is constant"),
        (np.full(9, 3, f32), "is constant"),
        (np.full(9, 3), "is constant"),
        (np.full(9, np.nan, f32), "is not finite in the original"),
        (f32([0.5]), ""),
        (NOISE, ""),
    ],
)
def test_values_that_say_nothing(values, why):
    assert judged([values], [values])[:2] == (0, why)


def test_a_result_that_ignores_the_samples_says_nothing():
    assert judged([NOISE, NOISE], [NOISE, NOISE], must_vary=True).silence == "is constant"


def test_a_signal_that_rounding_wipes_out_says_nothing():
    expected = 4000 + NOISE / 10
    assert "rounding" in judged([expected], [expected.astype(np.float16)]).silence
    assert judged([expected], [expected])[:2] == (0, "")


def test_faint_probabilities_can_fail_only_grossly():
    faint = np.abs(NOISE) * 1e-4
    assert judged([faint], [faint * 1.001], PROBABILITIES).silence == ""
    assert judged([faint], [faint * 1.05], PROBABILITIES)[:2] == (1e-2, "holds probabilities of at most 0.0005")
    assert judged([faint], [faint * 0], PROBABILITIES).error >= 1
    assert judged([faint / 100], [faint / 100], PROBABILITIES).silence
