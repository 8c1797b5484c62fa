"""Signals that lie far from 0, as a pressure does, come out right with no sample of them."""

import numpy as np
import pytest

from graphs import ints
from helpers import convert, parse, worst_error

f32 = np.float32
LEVEL = 1013
PRESSURE = {"x": f32(LEVEL + np.random.default_rng(0).standard_normal((2, 4, 20)))}
KERNEL = np.random.default_rng(1).standard_normal((32, 4, 3), f32) / 3
GAINS = KERNEL.sum((1, 2))
WEIGHTS = {
    **dict(first=ints(0), second=ints(1), third=ints(2), last=ints(-1), end=ints(20), edges=ints(0, 0, 1, 0, 0, 1)),
    **dict(w=(4, 32), v=(8, 32, 3), u=(8, 8, 1), spread=(32, 4, 1), gain=(32,), steps=(20,), half=f32(0.5)),
    **dict(k=KERNEL, cancelling=-LEVEL * GAINS, high=KERNEL - KERNEL.mean(-1, keepdims=True)),
    **dict(low=np.full((4, 1, 3), 1 / 3, f32), ones=np.ones(32, f32), means=LEVEL * np.maximum(GAINS, 0)),
}
LINEAR = "t = Transpose<perm=[0,2,1]>(x)  m = MatMul(t, w)  h = Transpose<perm=[0,2,1]>(m)"
NEIGHBOURS = "a = Slice(h, second, end, third)  b = Slice(h, first, last, third)  d = Sub(a, b)"
# Each with the heavy ops that must stay fp32.
FRONTS = {
    "neighbours": (f"{LINEAR}  {NEIGHBOURS}", 1),
    "mean": ("h = Conv(x, k)  mean = ReduceMean<axes=[2]>(h)  d = Sub(h, mean)", 1),
    "norm over time": (f"{LINEAR}  s = Mul(h, half)  d = LayerNormalization(s, steps)", 1),
    "instance norm": ("h = Conv(x, k)  d = InstanceNormalization(h, gain, gain)", 0),
    "high-pass filter": ('p = Pad<mode="edge">(x, edges)  d = Conv(p, high)', 1),
    "less a low-pass filter": (
        "trend = Conv<group=4>(x, low)  inner = Slice(x, second, last, third)  s = Sub(inner, trend)  d = Conv(s, spread)",
        1,
    ),
    "folded BatchNorm": ("s = Shape(x)  same = Reshape(x, s)  d = Conv(same, k, cancelling)", 1),
    "BatchNorm behind a ReLU": ("h = Conv(x, k)  a = Relu(h)  d = BatchNormalization(a, ones, gain, means, ones)", 1),
}


def on_sensors(front):
    text = f"g (float[B,4,20] x) => (float[B,8,?] y) {{ {front}  r = Relu(d)  c = Conv(r, v)  y = Conv(c, u) }}"
    return parse(text, **WEIGHTS)


def fp32_heavy_ops(result):
    return len(result.plan.heavy) - result.plan.low_heavy_ops


@pytest.mark.parametrize("form", FRONTS)
def test_a_level_that_the_model_takes_away_costs_no_digits(form):
    front, held = FRONTS[form]
    result = convert(model := on_sensors(front), check=True)
    assert fp32_heavy_ops(result) == held and worst_error(model, result.model, PRESSURE) < 3e-3


def test_a_model_that_heeds_the_level_keeps_its_first_layer_in_16_bits():
    assert not fp32_heavy_ops(convert(on_sensors(f"e = Conv(x, k)  h = Relu(e)  {NEIGHBOURS}"), check=True))


@pytest.mark.parametrize(
    "padded", ["d = Conv<pads=[1,1]>(x, k, cancelling)", "p = Pad(x, edges)  d = Conv(p, k, cancelling)"]
)
def test_a_padded_signal_may_vary_far_less_than_its_batch_norm_suggests(padded):
    """Its variance has counted the zeros around the signal, and the next layer makes up for that."""
    weights = WEIGHTS | {"k": KERNEL / 100, "cancelling": -LEVEL * GAINS / 100, "v": 100 * KERNEL.transpose(1, 0, 2)}
    text = f"""g (float[B,4,20] x) => (float[B,8,?] y) {{ {padded}  inner = Slice(d, second, last, third)
        r = Relu(inner)  c = Conv(r, v)  y = Conv(c, u) }}"""
    result = convert(model := parse(text, **weights | {"u": (8, 4, 1)}), check=True)
    assert worst_error(model, result.model, PRESSURE) < 3e-3


def test_a_norm_with_a_tiny_epsilon_is_tried_on_a_faint_signal():
    model = on_sensors("h = Conv(x, k)  d = InstanceNormalization<epsilon=1e-20>(h, gain, gain)")
    assert worst_error(model, convert(model, check=True).model, {"x": (PRESSURE["x"] - LEVEL) * f32(1e-7)}) < 3e-3


def test_a_net_with_no_biases_is_not_tried_on_one_for_its_last_norm():
    text = """g (float[B,8] x) => (float[B,32] y) { h = MatMul(x, w)  r = Relu(h)  g = MatMul(r, v)
        y = LpNormalization(g) }"""
    assert not fp32_heavy_ops(convert(parse(text, w=(8, 32), v=(32, 32)), check=True))


LEVELS = f32([1013, 293, 45, 3300])


@pytest.mark.parametrize(
    "front",
    [
        "t = Transpose<perm=[0,2,1]>(x)  d = Conv(t, mixing, offsets)",
        """t = Transpose<perm=[0,2,1]>(x)  a = Conv(t, mixing, offsets)
            h = Conv(t, spread)  n = InstanceNormalization(h, gain, gain)  d = Add(a, n)""",
        """t = Transpose<perm=[1,0,2]>(x)  m = MatMul(t, matrix)  a = Add(m, offsets)  d = Transpose<perm=[1,2,0]>(a)""",
    ],
    ids=["channels last", "beside a norm", "time first"],
)
def test_each_sensor_has_a_level_of_its_own(front):
    text = f"g (float[B,T,4] x) => (float[B,8,?] y) {{ {front}  r = Relu(d)  c = Conv(r, v)  y = Conv(c, u) }}"
    model = parse(
        text, mixing=KERNEL[..., :1].copy(), matrix=KERNEL[..., 0].T.copy(), offsets=-KERNEL[..., 0] @ LEVELS, **WEIGHTS
    )
    feed = {"x": np.ascontiguousarray((PRESSURE["x"] - LEVEL).transpose(0, 2, 1) + LEVELS)}
    assert worst_error(model, convert(model, check=True).model, feed) < 3e-3


def test_a_signal_that_is_divided_by_its_mean_is_tried_at_a_level():
    front = "size = Abs(x)  mean = ReduceMean<axes=[2]>(size)  ratio = Div(x, mean)  d = Conv(ratio, steep, less_one)"
    text = f"g (float[B,4,20] x) => (float[B,8,?] y) {{ {front}  r = Tanh(d)  c = Conv(r, v)  y = Conv(c, u) }}"
    model = parse(text, steep=100 * KERNEL, less_one=-100 * GAINS, **WEIGHTS)
    feed = {"x": PRESSURE["x"] - f32(LEVEL - 100)}
    assert worst_error(model, convert(model, check=True).model, feed) < 3e-3


def test_a_long_series_of_prices_is_no_sound_that_may_be_negative():
    text = f"""g (float[B,1,T] x) => (float[B,8,1] y) {{ h = Log(x)  {NEIGHBOURS}  c = Conv(d, wave)  r = Abs(c)
        e = Conv(r, v)  y = GlobalAveragePool(e) }}"""
    result = convert(model := parse(text, **WEIGHTS | {"wave": (32, 1, 3), "end": ints(1 << 30)}), check=True)
    assert result.check.status == "passed" and worst_error(model, result.model, {"x": PRESSURE["x"][:, :1]}) < 3e-3


def test_a_waveform_with_no_channel_axis_is_centred_too():
    text = """g (float[B,T] x) => (float[B,8,?] y) { one = Unsqueeze(x, second)  h = Conv(one, wave)
        d = InstanceNormalization(h, gain, gain)  r = Relu(d)  y = Conv(r, v) }"""
    assert not fp32_heavy_ops(convert(parse(text, wave=(32, 1, 10), **WEIGHTS), check=True))


def test_an_attentions_keys_are_not_raised():
    text = """g (float[B,T,16] q, float[B,S,8] keys, float[B,S,16] v) => (float[B,T,16] y) { k = MatMul(keys, w)
        t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v) }"""
    assert not fp32_heavy_ops(convert(parse(text, w=(8, 16)), check=True))


def test_incomes_beside_other_features_are_not_taken_for_an_input_whose_level_is_ignored():
    rng = np.random.default_rng(0)
    text = """g (float[B,8] x, float[B,4] incomes) => (float[B,8] y) { a = MatMul(x, w)  b = Gemm(incomes, small, shift)
        h = Add(a, b)  r = Relu(h)  g = MatMul(r, v)  y = MatMul(g, u) }"""
    small = rng.standard_normal((4, 64), f32) / 2e4
    model = parse(text, w=(8, 64), small=small, shift=-6e4 * small.sum(0), v=(64, 64), u=(64, 8))
    feed = {"x": rng.standard_normal((64, 8), f32), "incomes": f32(rng.lognormal(11, 0.4, (64, 4)))}
    assert worst_error(model, convert(model, check=True).model, feed) < 3e-3


def test_incomes_before_a_norm_are_found_beside_another_tower():
    rng = np.random.default_rng(0)
    text = """g (float[B,8] x, float[B,32] incomes) => (float[B,8] y) { a = MatMul(x, w)  p = Relu(a)
        b = Gemm(incomes, small, shift)  n = LayerNormalization(b, gain)  q = Relu(n)  h = Add(p, q)  y = MatMul(h, u) }"""
    small = rng.standard_normal((32, 32), f32) / 1e5
    model = parse(text, w=(8, 32), small=small, shift=-1e5 * small.sum(0), gain=(32,), u=(32, 8))
    feed = {"x": rng.standard_normal((64, 8), f32), "incomes": f32(rng.normal(1e5, 2e4, (64, 32)))}
    assert worst_error(model, convert(model, check=True).model, feed) < 3e-3


def test_a_regression_that_gives_zero_at_its_features_means_stays_in_16_bits():
    rng = np.random.default_rng(0)
    text = """g (float[B,16] x) => (float[B,4] y) { d = Sub(x, mean)  z = Div(d, deviation)  h = Gemm(z, w, bias)
        r = Relu(h)  y = Gemm(r, u, zeroing) }"""
    bias, u = rng.standard_normal(64, f32), rng.standard_normal((64, 4), f32)
    scaler = {"mean": np.full(16, 50, f32), "deviation": np.full(16, 10, f32)}
    model = parse(text, w=(16, 64), bias=bias, u=u, zeroing=-np.maximum(bias, 0) @ u, **scaler)
    assert not fp32_heavy_ops(convert(model, check=True))
