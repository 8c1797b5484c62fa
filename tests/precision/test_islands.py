"""Sums that are no norm, between convolutions: cost volumes, demodulation and linear attention take few Casts."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from amp_convert.targets import TARGETS
from amp_convert.transforms.finalize import finalize
from amp_convert.transforms.fuse import fuse
from amp_convert.transforms.legalize import legalize
from graphs import ints, prepared
from helpers import (
    casts,
    convert,
    dry_run,
    in_fp32,
    op_counts,
    parse,
    relative_error,
    run_plain,
    standard_feed,
    worst_error,
)

CUDA, f32 = TARGETS["cuda"], np.float32
WEIGHTS = dict(
    w=(32, 32, 3, 3),
    pair=(32, 2, 1, 1),
    qkv=(96, 32, 1, 1),
    affine0=(32, 32),
    affine1=(32, 32),
    one=f32(1),
    eps=f32(1e-8),
    tiny=f32(1e-12),
    bias=(32,),
    first=ints(0),
    channels=ints(1),
    rows=ints(2),
    last=ints(-1),
    far=ints(1000),
    pixels=ints(2, 3),
    per_filter=ints(1, 3, 4),
    filters=ints(2, 3, 4),
    heads=ints(0, 2, 48, -1),
    thirds=ints(16, 16, 16),
)


def in_fp32_form(model):
    """With CUDA's respellings and fusions."""
    graph = prepared(model)
    legalize(graph, CUDA)
    fuse(graph, CUDA, ir.DataType.FLOAT)
    finalize(graph, CUDA)
    onnx.checker.check_model(result := ir.to_proto(graph), full_check=True)
    return result


def assert_equal(result, model, feed):
    actual, expected = (run_plain(each, feed)["y"] for each in (result, model))
    assert actual.shape == expected.shape and relative_error(actual, expected) < 1e-5


def cost_volume(mean="ReduceMean<axes=[1]>(#)", tail="y = Conv(r, pair)", opset=17):
    body = f"""a = Conv(x, w)  b = Relu(a)  p = Mul(a, b)  q = Sub(a, b)  m = {mean.replace("#", "p")}
        n = {mean.replace("#", "q")}  c = Concat<axis=1>(m, n)  r = LeakyRelu(c)  {tail}"""
    return parse(f"g (float[B,32,H,W] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **WEIGHTS)


@pytest.mark.parametrize("size", [(1, 32, 3, 3), (1, 32, 9, 4), (3, 32, 5, 7)])
def test_a_mean_over_channels_that_a_layer_rounds_is_a_16_bit_pool(size):
    model, feed = cost_volume(), {"x": np.random.default_rng(0).standard_normal(size, f32)}
    assert_equal(in_fp32_form(model), model, feed)
    result = convert(model).model
    assert op_counts(result)["AveragePool"] == 2 and len(casts(result)) == 2 and worst_error(model, result, feed) < 2e-3


@pytest.mark.parametrize("start", ["channels", "far"], ids=["some pixels", "no pixel"])
def test_the_pool_may_drop_its_axis_and_takes_an_empty_tensor(start):
    text = f"""g (float[B,32,H,W] x) => (float[?,?,?,?] y) {{ a = Conv(x, w)  s = Slice(a, {start}, far, last)
        m = ReduceMean<axes=[1], keepdims=0>(s)  u = Unsqueeze(m, channels)  t = Slice(a, first, channels, channels)
        c = Concat<axis=3>(u, t)  r = Concat<axis=1>(c, c)  y = Conv(r, pair) }}"""
    model = parse(text, **WEIGHTS)
    result = in_fp32_form(model)
    assert op_counts(result)["AveragePool"] == 1
    assert_equal(result, model, standard_feed(model, 6))


@pytest.mark.parametrize(
    "model",
    [
        cost_volume(tail="y = Exp(r)"),
        cost_volume("ReduceMean<axes=[2]>(#)", "t = Slice(r, first, rows, channels)  y = Conv(t, pair)"),
        cost_volume(opset=13),
    ],
    ids=["no layer reads it", "an open axis", "no allowzero"],
)
def test_any_other_mean_is_no_pool(model):
    assert op_counts(in_fp32_form(model))["ReduceMean"] == 2


def demodulated(inverse, epsilon="Add(total, eps)"):
    """Two layers of StyleGAN2, with the style on the features."""
    layer = f"""s# = Gemm(z, affine#, bias)  style# = Add(s#, one)  f# = Unsqueeze(style#, per_filter)  k# = Mul(w, f#)
        sq# = Mul(k#, k#)  total# = ReduceSum<keepdims=0>(sq#, filters)  e# = {epsilon.replace("total", "total#")}
        r# = Sqrt(e#)  i# = {inverse}  d# = Unsqueeze(i#, pixels)  u# = Unsqueeze(style#, pixels)
        m# = Mul(IN, u#)  h# = Conv(m#, w)  OUT = Mul(h#, d#)"""
    ends = enumerate([("x", "t"), ("t", "y")])
    body = " ".join(layer.replace("#", str(n)).replace("IN", a).replace("OUT", b) for n, (a, b) in ends)
    return parse(f"g (float[B,32,H,W] x, float[B,32] z) => (float[B,32,?,?] y) {{ {body} }}", **WEIGHTS)


INVERSES = ["Div(one, r#)", "Reciprocal(r#)"]


@pytest.mark.parametrize("inverse", INVERSES)
def test_a_demodulation_behind_its_conv_leaves_the_features_in_16_bits(inverse):
    model = demodulated(inverse)
    result, feed = in_fp32_form(model), standard_feed(model, 6)
    assert op_counts(result)["Pow"] == 2 and not op_counts(result)["Sqrt"]
    assert_equal(result, model, feed)
    converted = convert(model)
    assert in_fp32(converted).isdisjoint({"m0", "t", "m1"}) and worst_error(model, converted.model, feed) < 4e-3


def test_an_inverse_root_that_may_overflow_is_not_rounded():
    assert "t" in in_fp32(convert(demodulated("Reciprocal(r#)", "Add(total, tiny)")))


def test_the_inverse_root_of_a_sum_over_open_axes_is_not_rounded():
    text = """g (float[B,32,H,W] x) => (float[B,32,?,?] y) { h = Conv(x, w)  sq = Mul(x, x)  s = ReduceSum(sq, pixels)
        r = Sqrt(s)  i = Reciprocal(r)  t = Mul(h, i)  y = Conv(t, w) }"""
    assert "t" in in_fp32(convert(parse(text, **WEIGHTS)))


def test_an_excluded_root_stays_as_it_is():
    assert op_counts(convert(demodulated("Reciprocal(r#)"), exclude="r0").model)["Sqrt"] == 1


def test_linear_attention_over_open_tokens_has_one_cast_on_each_side():
    text = """g (float[B,32,H,W] x) => (float[B,32,?,?] y) { h = Conv(x, qkv)  f = Reshape(h, heads)
        a, b, v = Split<axis=2>(f, thirds)  q = Relu(a)  k = Relu(b)  kt = Transpose<perm=[0,1,3,2]>(k)
        kv = MatMul(v, kt)  top = MatMul(kv, q)  ks = ReduceSum<keepdims=1>(kt, rows)  total = MatMul(ks, q)
        e = Add(total, eps)  o = Div(top, e)  s = Shape(x)  t = Reshape(o, s)  y = Conv(t, w) }"""
    model = parse(text, **WEIGHTS)
    result = convert(model, check=True)
    assert {"kv", "top", "total"} <= in_fp32(result) and len(casts(result.model)) == 4
    assert worst_error(model, result.model, standard_feed(model, 6)) < 4e-3


@pytest.mark.dry_run
@pytest.mark.parametrize("model", [cost_volume(), *map(demodulated, INVERSES)], ids=["cost volume", *INVERSES])
def test_it_launches_no_more_than_the_original(model, tmp_path):
    onnx.save(model, tmp_path / "original.onnx")
    convert(model).save(tmp_path / "converted.onnx")
    np.savez(tmp_path / "feed.npz", **standard_feed(model, 6))
    original, converted = dry_run(
        tmp_path / "original.onnx", tmp_path / "converted.onnx", "--inputs", tmp_path / "feed.npz"
    )
    assert converted["run"]["launches"] <= original["run"]["launches"] + len(model.graph.input) + 1
    assert not converted["memcpy"]
