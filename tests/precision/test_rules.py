"""The safety rules, with no data."""

import numpy as np
import pytest

from amp_convert import OpLists
from helpers import (
    casts,
    convert,
    in_fp32,
    op_counts,
    parse,
    precisions,
    run_emulated,
    run_plain,
    weights_of,
    worst_error,
)

NUMBERS = {
    name: np.float32(each) for name, each in dict(one=1, zero=0, half=0.5, two=2, ten=10, eps=1e-5, big=1e9).items()
}


def graph(body, result="float[4,4]", inputs="", **weights):
    text = f"g (float[4,4] x{inputs}) => ({result} y) {{ h = MatMul(x, w)  {body} }}"
    return parse(text, **{"w": (4, 4), "axes": np.int64([0])} | NUMBERS | weights)


def ruled(model, rule, **options):
    return {name for name, each in convert(model, **options).plan.decisions.items() if each.rule == rule}


@pytest.mark.parametrize(
    ("body", "result", "rule", "nodes"),
    [
        ("s = Mul(h, h)  t = Transpose(s)  y = ReduceSum(t, axes)", "float[1,4]", "sums", "sy"),
        ("r = Relu(h)  a = Mul(h, h)  b = Mul(r, r)  c = Add(a, b)  y = Sqrt(c)", "float[4,4]", "sums", "ab"),
        ("r = Relu(h)  s = Mul(r, r)  y = MatMul(s, w)", "float[4,4]", "sums", ""),
        ("a = Abs(h)  e = Add(a, eps)  y = Div(h, e)", "float[4,4]", "epsilons", "e"),
        ("s = Sigmoid(h)  m = Mul(s, ten)  y = Cast<to=7>(m)", "int64[4,4]", "indices", "smy"),
        ("m = Mul(h, ten)  r = Round(m)  y = MatMul(r, w)", "float[4,4]", "indices", "hmr"),
        ("k = MatMul(h, w)  m = Mul(k, ten)  y = Atan(m)", "float[4,4]", "angles", "my"),
        ("m = Mul(h, ten)  y = Sin(m)", "float[4,4]", "angles", "hmy"),
        ("p = Sigmoid(h)  q = Sub(one, p)  y = Log(q)", "float[4,4]", "log_of_probabilities", "pqy"),
        ("p = Softmax(h)  q = Clip(p, eps, one)  y = Log(q)", "float[4,4]", "log_of_probabilities", "pqy"),
        ("p = Softmax(h)  k = MatMul(p, w)  a = Abs(k)  y = Log(a)", "float[4,4]", "log_of_probabilities", ""),
    ],
)
def test_a_rule_follows_the_flow_and_no_further(body, result, rule, nodes):
    assert ruled(graph(body, result), rule) == set(nodes)


def test_a_spelled_out_cross_entropy_gets_advice():
    assert "logits form" in str(convert(graph("p = Softmax(h)  y = Log(p)")))


def test_the_users_list_outranks_a_rule():
    model = graph("m = Mul(h, ten)  y = Sin(m)")
    assert precisions(convert(model, lists=OpLists.preset().move(lower_precision="MatMul")))["h"] == "fp16"


def test_after_the_division_the_model_goes_on_in_16_bits():
    result = convert(graph("s = ReduceSum(h, axes)  m = Div(s, ten)  d = Sub(h, m)  y = MatMul(d, w)"))
    assert in_fp32(result) == {"s", "m"}


def test_the_last_node_is_fp32_if_all_that_it_reads_is_at_hand_in_fp32():
    assert "y" in in_fp32(convert(graph("s = ReduceSum(h, axes)  m = Div(s, ten)  y = Sub(h, m)")))


def test_a_layer_that_reads_large_integers_stays_fp32_and_one_that_reads_bytes_does_not():
    body = "f = Cast<to=1>(n)  t = Transpose(f)  y = MatMul(t, h)"
    assert ruled(graph(body, inputs=", int64[4,4] n"), "large_integers") == {"y"}
    assert not in_fp32(convert(graph(body, inputs=", uint8[4,4] n")))


def test_all_that_predicts_a_length_stays_fp32():
    body = """e = Exp(h)  c = Ceil(e)  s = ReduceSum<keepdims=0>(c)  r = Range(zero, s, one)  u = Unsqueeze(r, last)
              k = MatMul(x, w)  m = ReduceMax<axes=[0]>(k)  y = Mul(u, m)"""
    text = f"g (float[4,8] x) => (float[n,8] y) {{ h = MatMul(x, w)  {body} }}"
    assert convert(parse(text, w=(8, 8), last=np.int64([1]), **NUMBERS)).plan.decisions["h"].rule == "lengths"


def test_a_single_predicted_count_does_not_hold_its_encoder():
    body = """p = Sigmoid(h)  s = ReduceSum<keepdims=0>(p)  c = Floor(s)  r = Range(zero, c, one)  u = Unsqueeze(r, last)
              m = ReduceMax<axes=[0]>(h)  y = Mul(u, m)"""
    text = f"g (float[4,8] x) => (float[n,8] y) {{ h = MatMul(x, w)  {body} }}"
    assert "h" not in in_fp32(convert(parse(text, w=(8, 8), last=np.int64([1]), **NUMBERS)))


@pytest.mark.parametrize(
    "product", ["MatMul(points, turn)", 'Einsum<equation="nhwi,ij->nhwj">(points, turn)', "MatMul(points, fixed)"]
)
def test_the_products_that_make_a_sampling_grid_stay_fp32(product):
    text = f"""g (float[1,2,8,8] x, float[1,8,8,3] points, float[3,2] turn) => (float[1,2,8,8] y) {{
        c = Conv(x, k)  moved = {product}  grid = Mul(moved, half)  y = GridSample(c, grid) }}"""
    assert in_fp32(convert(parse(text, k=(2, 2, 1, 1), fixed=(3, 2), **NUMBERS))) == {"moved", "grid", "y"}


def test_a_conv_that_smooths_a_flow_of_many_pixels_stays_fp32():
    text = """g (float[1,4,8,512] x, float[1,2,8,512] flow) => (float[1,4,8,512] y) { c = Conv(x, k)
        smooth = Conv(flow, mix)  grid = Transpose<perm=[0,2,3,1]>(smooth)  y = GridSample(c, grid) }"""
    model, rng = parse(text, k=(4, 4, 1, 1), mix=np.eye(2, dtype=np.float32)[..., None, None]), np.random.default_rng(0)
    feed = {"x": rng.standard_normal((1, 4, 8, 512), np.float32), "flow": rng.random((1, 2, 8, 512), np.float32)}
    result = convert(model)
    assert "c" not in in_fp32(result) and worst_error(model, result.model, feed) < 2e-3


@pytest.mark.parametrize(
    ("pads", "mode", "held"),
    [("0,0,0,0", "linear", {"r"}), ("1,1,1,1", "linear", set()), ("0,0,0,0", "nearest", set())],
)
def test_an_image_that_may_be_blank_is_interpolated_in_fp32_before_an_instance_norm(pads, mode, held):
    text = f"""g (float[1,3,20,20] x) => (float[1,8,?,?] y) <float[4] scales = {{1, 1, 1.5, 1.5}}> {{
        c = Conv<pads=[{pads}]>(x, k)  r = Resize<mode="{mode}">(c, , scales)  d = Conv(r, v)
        y = InstanceNormalization(d, gain, gain) }}"""
    assert ruled(parse(text, k=(8, 3, 3, 3), v=(8, 8, 1, 1), gain=(8,)), "flat_images") == held


def test_a_filter_bank_on_a_faint_spectrum_stays_fp32_on_its_way_into_a_log():
    text = """g (float[B,64] power) => (float[B,8] y) { bands = MatMul(power, bank)  floored = Add(bands, tiny)
        logs = Log(floored)  y = MatMul(logs, w) }"""
    rng = np.random.default_rng(0)
    result = convert(model := parse(text, bank=rng.random((64, 16), np.float32), tiny=np.float32(1e-12), w=(16, 8)))
    feed = {"power": rng.random((4, 64), np.float32) * np.float32(1e-8)}
    assert result.plan.low_heavy_ops == 1 and worst_error(model, result.model, feed) < 2e-3


def test_it_does_not_where_a_floor_hides_the_faint_values():
    text = "g (float[B,64] power) => (float[B,16] y) { bands = MatMul(power, bank)  f = Add(bands, one)  y = Log(f) }"
    assert not ruled(parse(text, bank=np.ones((64, 16), np.float32), **NUMBERS), "spectra")


def test_the_layer_that_predicts_a_transform_stays_fp32_and_those_before_it_do_not():
    text = """g (float[1,2,8,8] x, float[1,16] f) => (float[1,2,8,8] y) { h = MatMul(f, w)  r = Relu(h)  t = MatMul(r, head)
        theta = Reshape(t, matrix)  grid = AffineGrid(theta, size)  y = GridSample(x, grid) }"""
    model = parse(text, 20, w=(16, 16), head=(16, 6), matrix=np.int64([1, 2, 3]), size=np.int64([1, 2, 8, 8]))
    assert "t" in ruled(model, "coordinates") and "h" not in ruled(model, "coordinates")


def test_roi_align_and_its_boxes_stay_fp32():
    text = """g (float[1,2,8,8] x, float[1,4] f, int64[1] b) => (float[1,2,1,1] y) {
        c = Conv(x, k)  d = MatMul(f, w)  s = Sigmoid(d)  boxes = Mul(s, ten)  y = RoiAlign(c, boxes, b) }"""
    assert in_fp32(convert(parse(text, k=(2, 2, 1, 1), w=(4, 4), **NUMBERS))) == {"s", "boxes", "y"}


def test_a_rule_of_the_users_own():
    def gates(model):
        for node in model.graph.all_nodes():
            if node.op_type == "Tanh":
                yield node, "our gates saturate"

    decision = convert(graph("y = Tanh(h)"), rules=[gates]).plan.decisions["y"]
    assert (decision.precision, decision.rule, decision.reason) == ("fp32", "gates", "our gates saturate")


MASKS = {
    "multiplied": "f = Cast<to=1>(keep)  i = Sub(one, f)  m = Mul(i, fill)  s = Add(h, m)",
    "subtracted": "f = Cast<to=1>(keep)  i = Sub(one, f)  m = Mul(i, big)  s = Sub(h, m)",
    "positive factor": "f = Cast<to=1>(keep)  i = Sub(f, one)  m = Mul(big, i)  s = Add(m, h)",
    "selected": "b = Cast<to=9>(keep)  s = Where(b, h, fill)",
    "summed thrice": "b = Cast<to=9>(keep)  m = Where(b, zero, third)  t = Transpose(m)  a = Sum(m, t, m)  s = Add(h, a)",
    "scaled after": "b = Cast<to=9>(keep)  m = Where(b, zero, third)  a = Add(h, m)  s = Mul(a, two)",
    "masked fill": "f = Cast<to=1>(keep)  i = Sub(one, f)  b = Cast<to=9>(i)  m = Where(b, fill, i)  s = Add(h, m)",
    "filled": "z = Shape(h)  k = ConstantOfShape<value=float[1] {-3.4e38}>(z)  m = Trilu(k)  s = Add(h, m)",
    "compared": "b = Cast<to=9>(keep)  m = Where(b, zero, fill)  e = Equal(m, fill)  g = Where(e, m, zero)  s = Add(h, g)",
    "fed": "a = MatMul(h, x)  s = Add(a, bias)",  # On other logits than a product of activations, it stays fp32.
}
KEEP = np.int64([[0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]])


@pytest.mark.parametrize("body", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bf16"}, {"keep_fp32_weights": True}, {"lists_only": True}, {"check": True}], ids=str
)
def test_a_mask_keeps_its_meaning_and_attention_stays_16_bit(body, options):
    fills = {"fill": np.finfo(np.float32).min, "third": np.float32(-1e9)}
    model = graph(f"{body}  p = Softmax(s)  y = MatMul(p, w)", inputs=", int64[4,4] keep, float[4,4] bias", **fills)
    result = convert(model, **options)
    assert "s" not in in_fp32(result) and ("p" in in_fp32(result)) == ("lists_only" in options)
    x = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    feed = {"x": x, "keep": KEEP, "bias": np.where(KEEP, 0, fills["fill"])}
    expected, actual = run_plain(model, feed)["y"], run_emulated(result.model, feed)["y"]
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[1:], expected[1:], atol=2e-2 if "dtype" in options else 2e-3)


def test_a_simple_mask_costs_no_node():
    model = graph(
        f"{MASKS['multiplied']}  p = Softmax(s)  y = MatMul(p, w)", inputs=", int64[4,4] keep", fill=np.float32(-3.4e38)
    )
    converted = convert(model).model
    assert casts(converted) == ["keep", "x", "y_fp16"] and "Clip" not in op_counts(converted)
    assert weights_of(converted)["fill"] == -32768


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(h, big)  y = Softmax(s)",
        "b = Less(h, zero)  y = Where(b, fill, h)",
        "r = Relu(x)  s = Mul(r, fill)  a = Add(s, h)  y = Softmax(a)",
    ],
)
def test_a_huge_constant_that_is_no_mask_is_not_cut(body):
    model = graph(body, fill=np.float32(-1e9))
    result = convert(model)
    assert [abs(each) for each in weights_of(result.model).values() if each.dtype == np.float32 and each] == [1e9]
    assert not result.plan.mask_limits and worst_error(model, result.model) < 2e-3


@pytest.mark.parametrize(
    "body",
    [
        "r = Add(x, h)  y = LayerNormalization(r, g)",
        "e = Add(x, g)  n = LayerNormalization(e, g)  k = MatMul(n, w)  r = Add(e, k)  y = Neg(r)",
    ],
)
def test_an_fp32_input_does_not_widen_a_residual_stream(body):
    assert precisions(convert(graph(body, g=(4,))))["r"] == "fp16"
    assert precisions(convert(graph(body, g=(4,)), lists_only=True))["r"] == "fp32"


def test_an_interpolated_table_does_not_widen_what_it_is_added_to():
    model = graph(
        'p = Resize<mode="cubic">(table, "", "", sizes)  y = Add(h, p)', inputs=", int64[2] sizes", table=(2, 2)
    )
    assert in_fp32(convert(model)) == {"p"}


def test_a_bias_seen_to_hold_only_its_two_constants_does_not_widen_the_scores():
    body = """f = Cast<to=1>(n)  t = Transpose(f)  d = Sub(f, t)  same = Equal(d, zero)  other = Not(same)
              a = Where(other, ten, d)  b = Where(same, zero, a)  y = Add(h, b)"""
    model, feed = graph(body, inputs=", int64[4,4] n"), {"x": np.ones((4, 4)), "n": np.arange(16).reshape(4, 4)}
    assert precisions(convert(model, check=True, data=feed, io_dtype="low"))["y"] == "fp16"
    assert precisions(convert(model, io_dtype="low"))["y"] == "fp32"


@pytest.mark.parametrize("body", ["y = Add(h, b)", "y = Gemm(h, w, b)", "y = LayerNormalization(h, g, b)"])
def test_a_bias_that_training_left_near_zero_keeps_no_layer_in_fp32(body):
    model = graph(
        f"{body.replace('y =', 'a =')}  r = Relu(a)  y = MatMul(r, w)", b=np.full(4, 1e-7, np.float32), g=(4,)
    )
    result = convert(model)
    assert not in_fp32(result) and worst_error(model, result.model) < 3e-3


@pytest.mark.parametrize("norm", ["LayerNormalization<epsilon=1e-12>(r, g)", "LpNormalization(r)"])
def test_a_tiny_bias_counts_where_a_norm_magnifies_it_in_a_row_of_zeros(norm):
    model = graph(f"a = Add(h, b)  r = Abs(a)  y = {norm}", b=np.float32([1, 2, 5, 9]) * 1e-7, g=(4,))
    assert worst_error(model, convert(model).model, {"x": np.zeros((4, 4), np.float32)}) < 3e-3


def test_a_tiny_bias_counts_where_the_layers_result_is_as_small():
    body = "s = Mul(h, least)  t = MatMul(s, w)  a = Add(t, b)  r = Relu(a)  y = Mul(r, big)"
    model = graph(body, b=np.full(4, 1e-7, np.float32), least=np.float32(1e-7))
    assert worst_error(model, convert(model, check=True).model) < 3e-3


@pytest.mark.parametrize(("terms", "is_low"), [(4, True), (64, False)])
def test_a_short_sum_that_is_a_gates_logit_follows_its_input(terms, is_low):
    body = "e = MatMul(h, v)  s = ReduceSum(e, last)  g = Sigmoid(s)  m = Mul(g, h)  y = MatMul(m, w)"
    model = graph(body, v=(4, terms), last=np.int64([-1]))
    result = convert(model)
    assert ("s" not in in_fp32(result)) == is_low and worst_error(model, result.model) < 3e-3
