"""Attention within a sliding window, block by block."""

import numpy as np
import pytest
from transforms.test_attention import PADDING, POSITIONS, attention

from graphs import attributes, feed, fixed, fused, session
from helpers import op_counts, relative_error

DISTANCE = f"{POSITIONS}  d = Sub(at, row)"
WINDOWS = {
    "both sides": f"{DISTANCE}  far = Abs(d)  seen = LessOrEqual(far, reach)",
    "causal": f"{DISTANCE}  back = Neg(d)  a = Less(back, reach)  b = LessOrEqual(at, row)  seen = And(a, b)",
    "ahead": f"{DISTANCE}  a = LessOrEqual(d, reach)  b = GreaterOrEqual(d, i0)  seen = And(a, b)",
}


def windowed(window, reach, padded=True):
    masked = f"{PADDING}  both = And(seen, keep)" if padded else "both = Identity(seen)"
    middle = f"{WINDOWS[window]}  {masked}  m = Where(both, zero, lowest)  t = Add(s, m)  p = Softmax(t)"
    return attention(middle, reach=np.int64(reach))


def bias_shape(model, arrays):
    model.graph.output.add(name=(name := attributes(model, "Attention")["inputs"][3]))
    return session(model).run([name], arrays)[0].shape


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("reach", [3, 64, 100])
@pytest.mark.parametrize("window", WINDOWS)
def test_it_equals_the_original_at_every_length(window, reach, padded):
    model = windowed(window, reach, padded)
    ours, theirs = session(fused(model)[0]), session(model)
    for length, side in zip((1, 7, 64, 72, 73, 192, 193, 328, 329, 515), ("left", "right") * 5, strict=True):
        arrays = feed(model, {"B": 2, "S": length, "P": 0}, side)
        actual, real = ours.run(None, arrays)[0], arrays["mask"] == 1
        assert np.isfinite(actual).all() and relative_error(actual[real], theirs.run(None, arrays)[0][real]) < 1e-5


@pytest.mark.parametrize("is_fixed", [True, False])
def test_its_bias_grows_with_the_window_and_not_with_the_square_of_the_length(is_fixed):
    sizes = {"B": 2, "S": 2048, "P": 0}
    model = windowed("both sides", 64)
    result = fused(fixed(model, sizes) if is_fixed else model)[0]
    assert bias_shape(result, feed(model, sizes)) == (2 * 32, 1, 64, 192)


def test_a_mask_with_a_token_that_sees_all_is_no_window():
    middle = f"""{WINDOWS["both sides"]}  first = Equal(at, i0)  any = Or(seen, first)
        t = Where(any, s, lowest)  p = Softmax(t)"""
    model = attention(middle, reach=np.int64(3))
    result, arrays = fused(model)[0], feed(model, {"B": 1, "S": 300, "P": 0})
    assert op_counts(result)["Attention"] == 1
    assert relative_error(session(result).run(None, arrays)[0], session(model).run(None, arrays)[0]) < 1e-5
