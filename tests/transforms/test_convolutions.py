"""Hard activations, scales and shifts beside a layer, and the sizes of images."""

import numpy as np
import pytest

from amp_convert.analysis.shapes import Shapes
from graphs import assert_same, fused, ints, prepared
from helpers import convert, in_fp32, op_counts, parse, run_plain, worst_error

f32 = np.float32
NUMBERS = dict(zero=0, half=0.5, one=1, two=2, three=3, five=5, six=6, sixth=1 / 6, tiny=1e-7, huge=1e4, slight=-4e-5)
WEIGHTS = dict(
    w=(4, 4, 1, 1), v=(4, 4, 1, 1), k=(4, 2, 3, 3), t=(4, 2, 2, 2), m=(4, 4), b=(4,), c=f32([0.5, -2, 1.5, 0.1]).reshape(4, 1, 1), d=(1, 4, 1, 1), row=(4,),
    **{name: f32(each) for name, each in NUMBERS.items()},
)  # fmt: skip


def image_model(body, opset=17, shape="B,4,4,4"):
    return parse(
        f"g (float[{shape}] x) => (float[{','.join('?' * len(shape.split(',')))}] y) {{ {body} }}", opset, **WEIGHTS
    )


def ops_after(body, **options):
    result, _ = fused(model := image_model(body, **options))
    assert_same(result, model)
    return " ".join(node.op_type for node in result.graph.node)


RAMP = "a = Add(x, three)  r = Clip(a, zero, six)"


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        (f"{RAMP}  y = Div(r, six)", "HardSigmoid"),
        (f"{RAMP}  p = Mul(x, r)  y = Div(p, six)", "HardSwish"),
        (f"{RAMP}  p = Mul(sixth, r)  y = Mul(p, x)", "HardSwish"),
        (f"{RAMP}  p = Div(x, six)  y = Mul(p, r)", "HardSwish"),
        ("a = Add(three, x)  r = Relu(a)  s = Min(r, six)  p = Mul(x, s)  y = Mul(p, sixth)", "HardSwish"),
        ("p = Div(x, five)  a = Add(p, half)  r = Min(one, a)  y = Max(r, zero)", "HardSigmoid"),
        ("g = HardSigmoid(x)  y = Mul(x, g)", "HardSigmoid Mul"),
        (f"{RAMP}  y = Div(r, five)", "Add Clip Div"),
        (f"{RAMP}  p = Div(r, six)  y = Sub(p, r)", "Add Clip Div Sub"),
        ("a = Add(x, three)  r = Clip(a, one, six)  y = Div(r, six)", "Add Clip Div"),
    ],
)
def test_hard_activations(body, ops):
    assert ops_after(body) == ops


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("h = Conv(x, w)  s = Mul(c, h)  a = Add(s, d)  e = Div(a, two)  y = Sub(one, e)", "Conv"),
        ("h = Conv<group=2, pads=[1,1,1,1]>(x, k, b)  s = Mul(h, d)  y = Sub(s, c)", "Conv"),
        ("h = ConvTranspose<group=2>(x, t)  a = Add(h, c)  y = Mul(a, d)", "ConvTranspose"),
        ("h = MatMul(x, m)  a = Add(b, h)  s = Mul(a, row)  y = Add(s, two)", "MatMul Add"),
        ("r = Relu(x)  s = Mul(r, c)  a = Add(s, d)  y = Conv<group=2>(a, k, b)", "Relu Conv"),
        ("r = Relu(x)  s = Mul(r, c)  a = Add(s, two)  y = Conv<group=2, pads=[1,1,1,1]>(a, k)", "Relu Add Conv"),
        ("r = Relu(x)  s = Mul(r, row)  y = MatMul(s, m)", "Relu MatMul"),
        # Along another axis, read twice, not linear, with shared weights, or not safe in 16 bits:
        ("h = Conv(x, w)  y = Mul(h, row)", "Conv Mul"),
        ("h = MatMul(x, m)  y = Mul(h, c)", "MatMul Mul"),
        ("h = Conv(x, w)  s = Mul(h, c)  y = Add(s, h)", "Conv Mul Add"),
        ("h = Conv(x, w)  y = Div(two, h)", "Conv Div"),
        ("h = Conv(x, w)  y = Mul(h, tiny)", "Conv Mul"),
        ("h = Conv(x, w)  y = Add(h, huge)", "Conv Add"),
        ("h = Conv(x, w)  s = Mul(h, c)  y = Conv(s, w)", "Conv Mul Conv"),
        ("s = Div(x, five)  y = Conv(s, w)", "Div Conv"),
    ],
)
def test_scales_and_shifts_go_into_the_layer_beside_them(body, ops):
    assert ops_after(body) == ops


@pytest.mark.parametrize("form", ["", "<transB=1, alpha=2.0, beta=0.5>"])
def test_a_gemm_takes_them_on_both_sides(form):
    body = f"r = Relu(x)  s = Mul(r, row)  a = Add(s, b)  h = Gemm{form}(a, m, b)  p = Mul(h, row)  y = Add(p, one)"
    assert ops_after(body, shape="B,4") == "Relu Gemm"


def test_a_shape_keeps_no_replaced_layer_alive():
    body = """h = Conv<strides=[2,2]>(x, w, b)  s = Shape(h)  p = Mul(h, c)  g = Conv<strides=[2,2]>(x, v, row)
        a = Add(p, g)  e = Expand(c, s)  y = Mul(a, e)"""
    result, _ = fused(model := image_model(body, shape="B,4,S,T"))
    assert_same(result, model)
    assert sorted(len(node.input) for node in result.graph.node if node.op_type == "Conv") == [2, 3]


def test_an_excluded_scale_stays_a_node():
    assert in_fp32(convert(image_model("h = Conv(x, w)  y = Mul(h, c)"), exclude=["y"])) == {"y"}


@pytest.mark.parametrize(
    ("rest", "is_epsilon"),
    [
        ("y = Sqrt(e)", True),
        ("p = Mul(e, two)  y = Div(h, p)", True),
        ("y = Div(e, two)", False),
        ("y = Tanh(e)", False),
    ],
)
@pytest.mark.parametrize("number", ["tiny", "slight"])
def test_a_small_number_is_an_epsilon_only_before_a_root_a_log_or_a_division(rest, is_epsilon, number):
    result = convert(image_model(f"h = Conv(x, w)  r = Abs(h)  e = Add(r, {number})  {rest}"))
    assert ("e" in in_fp32(result)) == is_epsilon


def test_the_opset_is_raised_for_clip_or_else_the_flag_is_named():
    model = image_model("h = Conv(x, w)  r = Clip(h, zero, six)  g = Conv(r, w)  y = Softmax<axis=1>(g)", 11)
    assert convert(model).summary()["casts"] == 2 and "raised from 11 to 12" in str(convert(model))
    assert "Only the opset keeps 1 Clip in fp32. opset=12 lifts that." in str(convert(model, opset=11))


def test_an_exclusion_holds_for_all_that_a_later_opset_makes_of_a_node():
    body = f"h = Conv(x, w)  {RAMP.replace('(x', '(h')}  p = Mul(h, r)  s = Div(p, six)  y = Softmax<axis=1>(s)"
    result = convert(image_model(body, 11), exclude=["y"])
    assert op_counts(result.model)["HardSwish"] == 1
    assert [each.rule for each in result.plan.decisions.values() if each.op == "Softmax"] == ["excluded"]


HALVED = "p = Conv<strides=[2,2], group=2, pads=[1,1,1,1]>(x, k)"


@pytest.mark.parametrize(
    ("body", "is_same"),
    [
        (f"{HALVED}  q = Conv<strides=[2,2]>(x, w)", True),
        (f'{HALVED}  q = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)', True),
        (f"{HALVED}  q = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)", True),
        (f"{HALVED}  q = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)", False),
        (f'{HALVED}  s = Shape(p)  q = Resize(x, "", "", s)', True),
        (f"{HALVED}  s = Shape(x)  a = Sub(s, less)  h = Div(a, by)  n = Add(h, less)  q = ConstantOfShape(n)", True),
        ('p = Relu(x)  h = Resize(x, "", twice)  q = Conv<strides=[2,2]>(h, w)', True),
        ('p = Relu(x)  h = Conv<strides=[2,2]>(x, w)  q = Resize(h, "", twice)', False),
        ("h = Conv<strides=[2,2]>(x, w)  p = Conv<strides=[2,2]>(h, w)  q = Conv<strides=[4,4]>(x, w)", True),
    ],
)
def test_two_ways_to_an_image_agree_in_size_only_if_they_always_do(body, is_same):
    text = f"g (float[B,4,S,T] x) => (float[?,?,?,?] p, float[?,?,?,?] q) {{ {body} }}"
    model = parse(text, **WEIGHTS, twice=f32([1, 1, 2, 2]), less=ints(0, 0, 1, 1), by=ints(1, 1, 2, 2))
    shapes = Shapes(graph := prepared(model))
    runs = (run_plain(model, {"x": np.ones((1, 4, size, size + 3), f32)}) for size in range(2, 7))
    first, second = (shapes[value] for value in graph.graph.outputs)
    assert (first == second) == all(each["p"].shape == each["q"].shape for each in runs) == is_same


@pytest.mark.parametrize(
    ("mean", "pools"), [("<axes=[-1,-2]>", 1), ("<axes=[2,3], keepdims=0>", 1), ("<axes=[1,2]>", 0)]
)
def test_the_mean_over_a_feature_map_is_a_pool_in_16_bits(mean, pools):
    model = image_model(f"h = Conv(x, w)  r = Relu(h)  p = ReduceMean{mean}(r)  y = Mul(r, p)", shape="4,4,4,4")
    result = convert(model)
    assert (op_counts(result.model)["GlobalAveragePool"], not in_fp32(result)) == (pools, pools)
    assert worst_error(model, result.model) < 2e-3
