"""Values that are right on the samples, and too small for fp16 at the sizes that people use."""

import numpy as np
import pytest

from amp_convert import convert_model, verify_model
from helpers import convert, in_fp32, parse, worst_error

SHARES = {
    "softmax": "p = Softmax(f)",
    "division": "g = Sigmoid(f)  t = ReduceSum(g, last)  p = Div(g, t)",
    "inverse": "g = Sigmoid(f)  t = ReduceSum(g, last)  i = Reciprocal(t)  p = Mul(g, i)",
    "epsilon": "g = Softmax(f)  p = Add(g, eps)",
    "smoothed": "g = Softmax(f)  p = AveragePool<kernel_shape=[3], pads=[1,1]>(g)",
    "logarithm": "g = LogSoftmax(f)  p = Exp(g)",
}
FRAME = {"image": np.random.default_rng(0).standard_normal((1, 3, 1080, 1920), np.float32) / 4}


def heatmap(shares, end="y = Identity(p)", result="float[1,1,?]", size="H,W"):
    text = f"""g (float[1,3,{size}] image) => ({result} y) <int64[3] flat = {{0, 0, -1}}, int64[1] last = {{-1}},
        float eps = {{1e-10}}> {{
        c = Conv<pads=[1,1,1,1]>(image, w)  r = Relu(c)  h = Conv(r, v)  f = Reshape(h, flat)  {shares}  {end} }}"""
    return parse(
        text,
        w=(8, 3, 3, 3),
        u=(8, 8),
        queries=(1, 4, 8),
        v=np.random.default_rng(0).standard_normal((1, 8, 1, 1), np.float32) / 8,
    )


@pytest.mark.parametrize("shares", SHARES)
def test_shares_of_an_image_are_right_on_a_large_one(shares):
    result = convert(model := heatmap(SHARES[shares]), check=True)
    assert result.check.status == "passed" and result.summary()["heavy_ops"]["low"] == 2
    # The LogSoftmax stays 16-bit, and rounds logarithms near -14 by up to 0.004.
    assert worst_error(model, result.model, FRAME) < (4e-3 if shares == "logarithm" else 2e-3)


@pytest.mark.parametrize("shares", SHARES)
def test_the_product_that_pools_by_them_stays_fp32(shares, tmp_path):
    end = "t2 = Transpose<perm=[0,2,1]>(p)  e = Reshape(r, flat)  y = MatMul(e, t2)"
    result = convert(model := heatmap(SHARES[shares], end, "float[1,8,1]"), check=True)
    assert "y" in in_fp32(result) and worst_error(model, result.model, FRAME) < 2e-3
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert_model(model, plan=plan).model == result.model


def test_an_output_of_them_stays_fp32_where_the_others_are_16_bit(tmp_path):
    end = "t2 = Transpose<perm=[0,2,1]>(p)  e = Reshape(r, flat)  y = MatMul(e, t2)"
    model = heatmap(SHARES["softmax"], end, "float[1,1,?] p, float[1,8,1]")
    result = convert(model, check=True, io_dtype="low")
    assert [each.type.tensor_type.elem_type for each in result.model.graph.output] == [1, 10]
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert_model(model, plan=plan).model == result.model


def test_their_mean_over_heads_is_evidence_however_small():
    model = heatmap("e = Reshape(r, flat)  p = Softmax(e)", "y = ReduceMean<axes=[1]>(p)")
    assert convert(model, check=True, data=[FRAME]).check.status == "passed"


def test_they_stay_16_bit_at_a_small_fixed_size_and_in_bf16():
    end = "t2 = Transpose<perm=[0,2,1]>(p)  e = Reshape(r, flat)  y = MatMul(e, t2)"
    for size, dtype in (("64,64", "fp16"), ("H,W", "bf16")):
        result = convert(heatmap(SHARES["softmax"], end, "float[1,8,1]", size), check=True, dtype=dtype)
        assert "shrink" not in str(result)


def test_attention_between_an_images_pixels_stays_16_bit():
    end = """e = Reshape(r, flat)  q = Transpose<perm=[0,2,1]>(e)  s = MatMul(q, e)  a = Softmax(s)  o = MatMul(a, q)
        y = Add(o, q)"""
    assert not in_fp32(convert(heatmap("", end, "float[1,?,8]"), check=True)) & {"s", "a", "o"}


def test_a_layer_is_16_bit_once_the_shares_are_scaled_back():
    end = """n = Size(f)  a = Cast<to=1>(n)  m = Mul(p, a)  e = Reshape(r, flat)  g = Mul(e, m)
        t2 = Transpose<perm=[0,2,1]>(g)  y = MatMul(t2, u)"""
    model = heatmap(SHARES["softmax"], end, "float[1,?,8]")
    result = convert(model, check=True)
    assert "y" not in in_fp32(result) and worst_error(model, result.model, FRAME) < 5e-3


@pytest.mark.parametrize("fuse", [True, False])
def test_a_few_queries_on_all_pixels_are_16_bit_only_in_a_fused_kernel(fuse):
    end = """e = Reshape(r, flat)  b = Transpose<perm=[0,2,1]>(e)  k = MatMul(b, u)  t = Transpose<perm=[0,2,1]>(k)
        s = MatMul(queries, t)  a = Softmax(s)  y = MatMul(a, b)"""
    result = convert(model := heatmap("", end, "float[1,4,8]"), check=True, fuse=fuse)
    assert ("a" in in_fp32(result)) != fuse and worst_error(model, result.model, FRAME) < 5e-3


def test_a_product_of_two_softmaxes_is_right_on_many_points():
    text = """g (float[1,N,8] a, float[1,M,8] b) => (float[1,N,8] y) { q = MatMul(a, w)  k = MatMul(b, w)
        t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  r = Softmax<axis=1>(s)  c = Softmax(s)  p = Mul(r, c)
        y = MatMul(p, k) }"""
    model, rng = parse(text, w=np.eye(8, dtype="f") / 2), np.random.default_rng(0)
    feed = {name: rng.standard_normal((1, 3000, 8), np.float32) for name in "ab"}
    assert worst_error(model, convert(model, check=True).model, feed) < 5e-3


def test_verify_fails_a_large_flat_heatmap_beside_small_ones():
    model = heatmap(SHARES["softmax"])
    result = convert(model).model  # With no check, nothing measures how it shrinks.
    small = {"image": FRAME["image"][..., :32, :32]}
    assert verify_model(model, result, data=[small]).status == "passed"
    assert verify_model(model, result, data=[small, FRAME]).status == "failed"


ITEMS = np.random.default_rng(0).standard_normal((1_000_000, 8), np.float32)


@pytest.mark.parametrize(
    ("inputs", "result", "body"),
    [
        ("float[n,8] x", "float[1,8]", "h = MatMul(x, w)  r = Relu(h)  y = ReduceSum(r, first)"),
        ("float[1,n,8] x", "float[1,1,8]", "h = MatMul(x, w)  r = Relu(h)  y = ReduceSum(r, second)"),
        ("float[n,8] x", "float[n,8]", "h = MatMul(x, w)  t = Tanh(h)  y = Softmax<axis=0>(t)"),
        ("float[n,8] x", "float[8,n]", "h = Gemm<transB=1>(w, x)  t = Tanh(h)  y = Softmax(t)"),
    ],
)
def test_sums_and_shares_of_a_million_items_are_right(inputs, result, body):
    text = f"g ({inputs}) => ({result} y) <int64[1] first = {{0}}, int64[1] second = {{1}}> {{ {body} }}"
    result = convert(model := parse(text, w=(8, 8)), check=True)
    assert "h" not in in_fp32(result)
    assert worst_error(model, result.model, {"x": ITEMS[None] if "1,n" in inputs else ITEMS}) < 2e-3


def test_a_sum_over_the_ids_and_places_of_a_million_atoms_is_right():
    text = """g (int64[n] ids, float[n,8] x) => (float[1,8] y) <int64[1] first = {0}> { e = Gather(table, ids)
        h = MatMul(x, w)  a = Add(e, h)  r = Relu(a)  s = ReduceSum(r, first)  y = MatMul(s, w) }"""
    result = convert(model := parse(text, w=(8, 8), table=(20, 8)), check=True)
    assert worst_error(model, result.model, {"ids": np.arange(len(ITEMS)) % 20, "x": ITEMS}) < 2e-3


def test_items_that_attend_to_each_other_cannot_be_that_many():
    text = """g (float[1,n,8] x) => (float[1,n,8] y) { q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x) }"""
    assert not in_fp32(convert(parse(text, w=(8, 8)), check=True, fuse=False))


def test_rows_of_zeros_through_tiny_biases_into_a_unit_length_are_right():
    text = """g (float[b,t,16] x) => (float[b,t,16] y) { h = MatMul(x, w)  a = Add(h, bias)  r = Relu(a)
        g = MatMul(r, w)  o = Add(g, bias)  y = LpNormalization(o) }"""
    rng = np.random.default_rng(0)
    model = parse(text, w=(16, 16), bias=rng.standard_normal(16, np.float32) * 1e-7)
    feed = {"x": np.pad(rng.standard_normal((2, 10, 16), np.float32), [(0, 0), (0, 10), (0, 0)])}
    assert worst_error(model, convert(model, check=True).model, feed) < 1e-2
