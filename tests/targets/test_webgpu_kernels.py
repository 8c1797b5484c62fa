"""Where the WebGPU provider computes otherwise than the graph says: inside a shader, or by a rewrite of its own."""

import numpy as np
import pytest

from amp_convert import verify_model
from helpers import convert, op_counts, parse, relative_error, run_plain
from places import WEBGPU, on_webgpu, runs_on

pytestmark = runs_on(WEBGPU)
IMAGES = "g (float[b,8,p,q] x) => (float[b,8,p,q] y) { %s }"
TOKENS = "g (float[b,s,64] x) => (float[b,s,64] y) { %s }"
ONES = np.ones(64, np.float32)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_true(model, x, **options):
    result = convert(model, **{"target": "webgpu", "check": True, "data": [{"x": x}]} | options)
    real = relative_error(on_webgpu(result.model).run({"x": x}).outputs["y"], run_plain(model, {"x": x})["y"])
    assert result.check.status == "passed" and real <= min(1e-2, 3 * max(result.check.error, 5e-4))
    return result


@pytest.mark.parametrize("target", ["webgpu", "onnx"])
@pytest.mark.parametrize(("gain", "epsilon"), [(1e5, 1e-5), (1e-2, 1e-3)])
def test_each_instance_norm_has_its_own_epsilon(gain, epsilon, target):
    """With the large gain, it is the rescaling that changes the first one."""
    text = f"""h = Conv(x, v)  n = InstanceNormalization<epsilon={epsilon}>(h, c, c)
        g = Conv(n, w)  y = InstanceNormalization(g, c, c)"""
    kernel = normal(8, 8, 1, 1)
    model = parse(IMAGES % text, v=kernel * gain, w=kernel / 1000, c=np.ones(8, np.float32))
    assert_true(model, normal(2, 8, 6, 6), target=target)


def test_instance_norms_that_agree_on_their_epsilon_keep_it_for_any_runtime():
    text = "h = Conv(x, v)  n = InstanceNormalization<epsilon=1e-6>(h, c, c)  y = Conv(n, v)"
    result = convert(parse(IMAGES % text, v=normal(8, 8, 1, 1), c=np.ones(8, np.float32)), target="onnx")
    assert (op_counts(result.model)["InstanceNormalization"], op_counts(result.model)["Mul"]) == (1, 0)


@pytest.mark.parametrize(
    ("gate", "shift", "target"),
    [("s = Sigmoid(a)", -6, "webgpu"), ("k = Mul(a, alpha)  s = Sigmoid(k)", -3.5, "onnx")],
)
def test_the_check_sees_the_quick_gelu_that_the_runtime_makes(gate, shift, target):
    text = f"h = MatMul(x, v)  a = Add(h, shift)  {gate}  m = Mul(a, s)  y = MatMul(m, w)"
    model = parse(TOKENS % text, v=normal(64, 64) / 40, shift=ONES * shift, alpha=np.float32(1.702), w=(64, 64))
    assert_true(model, normal(2, 8, 64), target=target)


@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 1, 1)])
def test_the_check_sees_the_factor_that_the_runtime_folds_into_a_convolution(shape):
    text, kernel = "h = Conv(x, v)  m = Mul(h, factor)  y = Conv(m, w)", normal(8, 8, 1, 1) / 3
    model = parse(IMAGES % text, v=kernel / 1000, factor=np.full(shape, 1e-3, np.float32), w=kernel)
    assert_true(model, normal(2, 8, 6, 6) * 3000)


@pytest.mark.parametrize(
    ("norm", "target"),
    [
        ("n = RMSNormalization<epsilon=1e-12>(h, one)", "webgpu"),
        ("a = Add(h, x)  n = LayerNormalization<epsilon=1e-12>(a, one, one)", "onnx"),
    ],
)
def test_a_flat_row_that_no_sample_has_is_no_nan(norm, target):
    model = parse(TOKENS % f"h = MatMul(x, w)  {norm}  y = MatMul(n, w)", 23, 10, w=(64, 64), one=ONES)
    result = convert(model, target=target, fuse=False, check=True, data=[{"x": normal(2, 8, 64)}])
    flat = {"x": normal(2, 8, 64) * np.float32([[[0]], [[1]]])}
    assert relative_error(on_webgpu(result.model).run(flat).outputs["y"], run_plain(model, flat)["y"]) < 1e-2


def test_the_onnx_target_allows_for_a_tanh_that_loses_small_values():
    model = parse(TOKENS % "h = MatMul(x, v)  t = Tanh(h)  y = MatMul(t, w)", v=normal(64, 64) / 4000, w=(64, 64))
    assert_true(model, normal(2, 8, 64), target="onnx")


@pytest.mark.parametrize("axis", [0, -1])
def test_the_check_sees_the_error_of_a_long_smooth_softmax(axis):
    text = "g (float[b,4] x) => (float[m,n] y) { h = MatMul(x, w)  t = Transpose<perm=%s>(h)  y = Softmax<axis=%d>(t) }"
    ramp = np.tile(np.linspace(0, 0.5, 8191, dtype=np.float32), (4, 1))
    assert_true(parse(text % ([0, 1] if axis else [1, 0], axis), w=ramp), abs(normal(4, 4)) + 0.5)


def test_the_check_sees_the_sum_of_a_trace():
    text = """g (float[700,4] x) => (float y) { h = MatMul(x, w)  a = Abs(h)  y = Einsum<equation="ii">(a) }"""
    assert_true(parse(text, w=normal(4, 700)), normal(700, 4))


def test_the_check_sees_the_sum_of_a_mean_that_the_user_makes_16_bit():
    model = parse("g (float[4,60000] x) => (float[4,1] y) { y = ReduceMean<axes=[1]>(x) }")
    x = normal(4, 60000) / 100 + 0.7
    low = convert(model, target="webgpu", target_dtype_ops=["ReduceMean"]).model
    real = relative_error(on_webgpu(low).run({"x": x}).outputs["y"], x.mean(1, keepdims=True))
    assert real > 1e-2 and verify_model(model, low, data=[{"x": x}]).status == "failed"
