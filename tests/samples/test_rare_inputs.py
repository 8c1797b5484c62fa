"""Inputs that random samples miss, or that they get wrong. Each result is judged on inputs that the check did not see."""

from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest

from amp_convert.analysis.roles import roles_of
from amp_convert.analysis.states import states_of
from amp_convert.analysis.tables import extreme_keys
from amp_convert.files.load import load
from amp_convert.samples.generate import generate_samples
from amp_convert.transforms.normalise import normalise
from helpers import convert, emulated, low_heavy_ops, parse, plain, relative_error, standard_feed, worst_error

f32 = np.float32
HEAD = "h = MatMul(z, w)  r = Relu(h)  y = MatMul(r, v)"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, f32)


def typed(proto):
    normalise(model := load(proto))
    return model


def assert_right(model, feed):
    result = convert(model, check=True)
    assert result.check.status == "passed" and worst_error(model, result.model, feed) < 1e-2
    return result


KEYS = [f"k{each}" for each in range(200)]
ENCODER = f"keys_strings={KEYS}, values_int64s={list(range(200))[::-1]}".replace("'", '"')
LOOKUPS = {
    "ids": ("int64[b]", "z = Gather(table, x)", np.arange(200)),
    "strings": ("string[1]", f"i = ai.onnx.ml.LabelEncoder<{ENCODER}>(x)  z = Gather(table, i)", np.array(["k122"])),
    "a column": ("int64[b,2]", "i = Gather<axis=1>(x, one)  z = Gather(table, i)", np.array([[0, 77]])),
    "one-hot": ("int64[b]", "o = OneHot(x, depth, pair)  z = MatMul(o, table)", np.arange(200)),
}


@pytest.mark.parametrize(("lookup", "large"), [*((each, 5e4) for each in LOOKUPS), ("ids", -3e5)])
def test_one_large_row_of_a_table(lookup, large):
    kind, body, keys = LOOKUPS[lookup]
    table = normal(200, 2)
    table[77, 0] = large
    numbers = dict(one=np.int64(1), depth=np.int64(200), pair=f32([0, 1]))
    model = parse(
        f"g ({kind} x) => (float[?,4] y) {{ {body}  {HEAD} }}", table=table, w=normal(2, 32), v=(32, 4), **numbers
    )
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    assert_right(model, {"x": keys})


@pytest.mark.parametrize(("factor", "keys"), [(1, ()), (50, ((77,),))])
def test_only_a_row_that_stands_out_is_an_outlier(factor, keys):
    table = normal(500, 32)
    table[77] *= factor
    model = typed(parse("g (int64[b,s] x) => (float[b,s,32] y) { y = Gather(table, x) }", table=table))
    assert extreme_keys(model.graph.inputs[0], only_outliers=True) == keys


GUARDS = {
    "none": "k = Identity(x)",
    "clip": "k = Clip(x, low, high)",
    "max and min": "j = Max(low, x)  k = Min(j, high)",
    "by column": "j = Max(x, least)  k = Min(j, most)",
    "not negative": "k = Relu(x)",
    "imputer": "gap = IsNaN(x)  k = Where(gap, mean, x)",
    "sentinel in a slice": "j = Gather<axis=1>(x, columns)  known = Greater(j, low)  k = Where(known, j, mean)",
}


def raw(width):
    rng = np.random.default_rng(0)
    return rng.uniform(500, 3000, width).astype(f32), rng.uniform(1, 4, width).astype(f32)


@pytest.mark.parametrize(
    ("guard", "width"), [*product(list(GUARDS)[1:], (4, 48)), ("none", 600), ("clip", 3000), ("by column", 3000)]
)
def test_raw_features_behind_a_guard_or_in_many_columns(guard, width):
    (mean, deviation), w = raw(width), normal(width, 32) / f32(width**0.5)
    text = f"g (float[b,{width}] x) => (float[b,4] y) {{ {GUARDS[guard]}  h = Gemm(k, w, c)  r = Tanh(h)  y = Gemm(r, v) }}"
    numbers = dict(low=f32(0), high=f32(5000), mean=mean, columns=np.arange(width))
    numbers |= dict(least=mean - 2 * deviation, most=mean + 3 * deviation)
    model = parse(text, w=w / deviation[:, None], c=-(mean / deviation) @ w, v=(32, 4), **numbers)
    assert_right(model, {"x": mean + deviation * normal(50, width)})


BALANCED = {
    "pairs": np.vstack([normal(8, 32), -normal(8, 32)]),
    "centred": normal(16, 32) - normal(16, 32).mean(0),
    "nearly centred": normal(16, 32) - normal(16, 32).mean(0) * f32(0.998),
}


@pytest.mark.parametrize("weights", BALANCED)
def test_raw_features_whose_shared_level_the_weights_cancel(weights):
    text = "g (float[b,16] x) => (float[b,4] y) { h = MatMul(x, w)  r = Tanh(h)  s = MatMul(r, u)  y = MatMul(s, v) }"
    model = parse(text, w=BALANCED[weights] / 12, u=(32, 32), v=(32, 4))
    assert low_heavy_ops(assert_right(model, {"x": 2000 + 3 * normal(50, 16)}).model) == (2, 3)


def test_a_wide_scaler_of_its_own():
    mean, deviation = raw(5000)
    text = f"g (float[b,5000] x) => (float[b,4] y) {{ c = Sub(x, mean)  z = Div(c, deviation)  {HEAD} }}"
    model = parse(text, mean=mean, deviation=deviation, w=(5000, 8), v=(8, 4))
    result = assert_right(model, {"x": mean + deviation * normal(9, 5000)})
    assert low_heavy_ops(result.model) == (2, 2)


ONE_HOTS = {
    "op": "o = OneHot<axis=0>(segment, depth, pair)",
    "comparison": "e = Equal(segment, all)  o = Cast<to=1>(e)",
    "identity matrix": "e = Gather(eye, segment)  o = Transpose(e)",
}


@pytest.mark.parametrize("one_hot", ONE_HOTS)
def test_a_mean_by_segments_takes_all_rows_in_one(one_hot):
    text = f"""g (float[n,8] x, int64[n] segment) => (float[5,4] y) {{
        h = MatMul(x, w)  r = Relu(h)  {ONE_HOTS[one_hot]}  total = MatMul(o, r)
        count = ReduceSum(o, last)  some = Max(count, one)  mean = Div(total, some)  y = MatMul(mean, v) }}"""
    numbers = dict(depth=np.int64(5), pair=f32([0, 1]), all=np.arange(5)[:, None], eye=np.eye(5, dtype=f32))
    model = parse(text, w=normal(8, 16), v=(16, 4), last=[1], one=f32(1), **numbers)
    assert_right(model, {"x": normal(30000, 8) + 1, "segment": np.zeros(30000, np.int64)})


STREAMS = {
    "picture": parse(
        """g (float[1,3,8,8] x, float[1,3,8,8] state) => (float[1,3,8,8] y, float[1,3,8,8] next) {
            new = Conv(x, first)  g = Conv(x, faint, slow)  gate = Sigmoid(g)  kept = Mul(gate, state)
            rest = Sub(one, gate)  added = Mul(rest, new)  next = Add(kept, added)  y = Conv(next, first) }""",
        first=(3, 3, 1, 1),
        faint=normal(3, 3, 1, 1) / 10,
        slow=np.full(3, 7.5, f32),
        one=f32(1),
    ),
    "linear": parse(
        """g (float[1,8] x, float[1,16] state) => (float[1,16] next) {
            new = MatMul(x, w)  kept = MatMul(state, transition)  next = Add(new, kept) }""",
        w=(8, 16),
        transition=np.eye(16, dtype=f32) * f32(0.9993) + normal(16, 16) * f32(3e-5),
    ),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_a_state_that_looks_like_a_frame_is_right_after_many_steps(stream):
    model, states = STREAMS[stream], []
    frame, start = (np.zeros(each.shape.numpy(), f32) for each in load(model).graph.inputs)
    for run in (emulated(convert(model, check=True).model), plain(model)):
        state = start
        for x in normal(1000, *frame.shape) + 0.5:
            state = run({"x": x, "state": state})["next"]
        states.append(state)
    assert relative_error(*states) < 1e-2


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ((1, 16), "p = MatMul(a, w)  q = MatMul(b, w)  y = Add(p, q)"),
        ((1, 3, 8, 8), "both = Add(a, b)  noise = Conv(both, k)  y = Sub(a, noise)"),
        ((1, 3, 8, 8), "d = Sub(a, b)  c = Conv(d, k)  gate = Sigmoid(c)  part = Mul(gate, b)  y = Add(part, a)"),
    ],
    ids=["two layers", "denoiser", "blend"],
)
def test_a_result_in_the_shape_of_two_inputs_is_no_state(shape, body):
    kind = f"float{list(shape)}"
    model = typed(parse(f"g ({kind} a, {kind} b) => ({kind} y) {{ {body} }}", w=(16, 16), k=(3, 3, 1, 1)))
    assert not states_of(model, roles_of(model), dict.fromkeys("aby", shape))


PICKS = {
    "a column": ("int64[n,1]", "p = GatherElements<axis=1>(y, at)", 6),
    "a row": ("int64[k,1]", "p = GatherND(y, at)", 9),
    "an entry": ("int64[k,2]", "p = GatherND(y, at)", 6),
    "rows": ("int64[k]", "p = Gather(y, at)", 9),
}


@pytest.mark.parametrize("pick", PICKS)
def test_an_index_stays_within_the_axis_that_it_picks_from(pick):
    kind, body, length = PICKS[pick]
    text = f"g (float[n,8] z, {kind} at) => (float[?,?] o) {{ {HEAD}  {body}  o = Flatten(p) }}"
    model = parse(text, w=(8, 8), v=(8, 6))
    samples = generate_samples(typed(model), {"n": 9} if "n" in kind[5:] else {"n": 9, "k": 99})
    assert max(each["at"].max() for each in samples) == length - 1
    assert convert(model, check=True).check.status == "passed"


def test_a_graph_network_with_a_hub_needs_no_data():
    case = Path(__file__).parents[1] / "cases/kernels/scatter_add_hub_node"
    model = onnx.parser.parse_model(case.with_suffix(".onnxtxt").read_text())
    assert low_heavy_ops(assert_right(model, dict(np.load(case.with_suffix(".npz")))).model)[0] >= 2


FIELDS = {
    "offsets": ("int64[b,3] x", "i = Add(x, offsets)", [[5, 77, 9]]),
    "floats": ("float[b,3] x", "n = Cast<to=7>(x)  i = Add(offsets, n)", [[5, 77, 9]]),
    "hashed": ("int64[b,3] x", "m = Mul(x, seven)  n = Mod(m, sizes)  i = Add(n, offsets)", [[5, 11, 9]]),
    "from one": ("int64[b,3] x", "m = Sub(x, one)  n = Clip(m, zero)  i = Add(n, offsets)", [[5, 78, 9]]),
    "in turns": ("int64[b,3] x", "m = Mul(x, four)  i = Add(m, turns)", [[5, 269, 9]]),
    "unknown ids": ("int64[b,3] x", "k = Less(x, sizes)  n = Where(k, x, zero)  i = Add(n, offsets)", [[5, 77, 9]]),
    "an input each": (
        "int64[b,1] p, int64[b,1] x, int64[b,1] q",
        "n = Concat<axis=1>(p, x, q)  i = Add(n, offsets)",
        [[77]],
    ),
}


@pytest.mark.parametrize("field", FIELDS)
def test_one_large_row_of_a_table_that_columns_share(field):
    inputs, body, ids = FIELDS[field]
    table = normal(3000, 2)
    table[1077, 0] = 5e4
    text = f"""g ({inputs}, float[b,2] dense) => (float[b,4] y) {{
        {body}  e = Gather(table, i)  f = Flatten(e)  z = Concat<axis=1>(f, dense)  {HEAD} }}"""
    numbers = dict(offsets=[0, 1000, 2500], sizes=[1000, 1500, 500], seven=[7], one=[1], zero=np.int64(0))
    numbers |= dict(four=[4], turns=[0, 1, 2])
    model = parse(text, table=table, w=normal(8, 32), v=(32, 4), **numbers)
    feed = standard_feed(model, 1)
    assert_right(model, feed | {"x": np.array(ids, feed["x"].dtype)})


def test_each_column_keeps_to_its_own_part_of_a_shared_table():
    text = "g (int64[b,3] x) => (float[b,3,2] y) { i = Add(x, offsets)  y = Gather(table, i) }"
    samples = generate_samples(typed(parse(text, table=(40, 2), offsets=[0, 4, 30])), {"b": 50})
    assert [set(column) for column in samples[0]["x"].T] == [set(range(each)) for each in (4, 26, 10)]


SUMS = {
    "sum": "new = MatMul(r, v)  next = Add(state, new)",
    "inside a Gemm": "next = Gemm(r, v, state)",
    "read by a layer": "new = MatMul(r, v)  t = Add(state, new)  a = MatMul(t, faint)  next = Add(t, a)",
}


@pytest.mark.parametrize("total", SUMS)
def test_a_running_sum_is_right_after_many_steps(total):
    text = (
        f"g (float[1,8] x, float[1,16] state) => (float[1,16] next) {{ h = MatMul(x, w)  r = Relu(h)  {SUMS[total]} }}"
    )
    model, states = parse(text, w=(8, 16), v=(16, 16), faint=normal(16, 16) / 1e4), []
    for run in (emulated(convert(model, check=True).model), plain(model)):
        state = np.zeros((1, 16), f32)
        for x in normal(3000, 1, 8) / 3 + 0.5:
            state = run({"x": x, "state": state})["next"]
        states.append(state)
    assert relative_error(*states) < 1e-2


@pytest.mark.parametrize(
    ("first", "scale"),
    [
        ("n = LayerNormalization(a, gain)", 1),
        ("s = Sigmoid(a)  m = Mul(a, s)  n = LayerNormalization(m, gain)", 1),
        ("n = Relu(a)", 2e-5),
    ],
)
def test_incomes_pass_a_first_layer_with_a_norm_behind_it_or_folded_in(first, scale):
    rng = np.random.default_rng(0)
    text = f"g (float[B,6] x) => (float[B,8] y) {{ a = Gemm(x, w, bias)  {first}  h = MatMul(n, v)  y = MatMul(h, u) }}"
    matrix = rng.standard_normal((6, 64), np.float32) * scale / 3
    model = parse(text, w=matrix, bias=(64,), gain=(64,), v=(64, 64), u=(64, 8))
    result, feed = convert(model, check=True), {"x": np.float32(rng.lognormal(10.8, 0.7, (100, 6)))}
    assert result.summary()["heavy_ops"]["low"] == 2 and worst_error(model, result.model, feed) < 2e-3


@pytest.mark.parametrize(("features", "width"), [(6, 64), (30, 16)])
def test_incomes_pass_a_shallow_model_with_a_norm(features, width):
    text = f"g (float[B,{features}] x) => (float[B,3] y) {{ h = MatMul(x, w)  r = Relu(h)  n = LayerNormalization(r, gain)  y = MatMul(n, v) }}"
    model = parse(text, w=(features, width), gain=(width,), v=(width, 3))
    feed = {"x": np.float32(np.random.default_rng(0).lognormal(10.8, 0.7, (100, features)))}
    result = convert(model, check=True)
    assert worst_error(model, result.model, feed) < 2e-3 and "use_tf32" not in str(result)


@pytest.mark.parametrize("spread", [1e-5, 1e-6, 1e-7])
def test_huge_first_weights_are_tried_on_tiny_features(spread):
    rng = np.random.default_rng(0)
    text = """g (float[B,5] x) => (float[B,8] y) { a = Gemm(x, w, bias)  r = Relu(a)  h = MatMul(r, v)  k = Relu(h)
        g = MatMul(k, v)  y = MatMul(g, u) }"""
    model = parse(text, w=np.float32(rng.standard_normal((5, 64)) / 4 / spread), bias=(64,), v=(64, 64), u=(64, 8))
    result, feed = convert(model, check=True), {"x": np.float32(rng.standard_normal((64, 5)) * spread)}
    assert result.plan.low_heavy_ops and worst_error(model, result.model, feed) < 1e-2


def test_ratios_of_an_inputs_entries_are_tried_on_prices():
    text = """g (float[B,T] x) => (float[B,8,?] y) <int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1},
        int64[1] end = {9223372036854775807}> { later = Slice(x, second, end, second)  earlier = Slice(x, first, last, second)
        ratio = Div(later, earlier)  r = Log(ratio)  u = Unsqueeze(r, second)  y = Conv(u, w) }"""
    model, rng = parse(text, w=(8, 1, 3)), np.random.default_rng(0)
    result, feed = convert(model, check=True), {"x": np.float32(9e4 + 100 * rng.standard_normal((2, 50)).cumsum(1))}
    assert result.check.status == "passed" and worst_error(model, result.model, feed) < 2e-3


def test_an_image_that_the_graph_brings_up_to_bytes_is_not_sampled_as_bytes():
    text = """g (float[B,3,H,W] image) => (float[B,8,H,W] y) <float top = {255}, float mean = {120}> {
        bytes = Mul(image, top)  centred = Sub(bytes, mean)  y = Conv(centred, w) }"""
    assert convert(parse(text, w=(8, 3, 1, 1)), check=True).plan.low_heavy_ops == 1
