"""The samples that a graph calls for. Each result is judged on inputs that the check did not see."""

import numpy as np
import onnx
import pytest

from amp_convert import ToleranceError
from amp_convert.analysis.roles import roles_of
from amp_convert.analysis.states import states_of
from amp_convert.analysis.windows import windows_of
from amp_convert.check.checker import Checker
from amp_convert.check.probes import RangeProbes
from amp_convert.check.reference import Criteria
from amp_convert.files.load import load
from amp_convert.files.save import Scratch
from amp_convert.transforms.normalise import normalise
from helpers import convert, emulated, parse, plain, relative_error, worst_error

f32 = np.float32
HEAD = "h = MatMul(z, w)  r = Relu(h)  y = MatMul(r, v)"


def typed(proto):
    normalise(model := load(proto))
    return model


def with_ml(text, **weights):
    model = parse(text, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    return model


def trials(proto, **criteria):
    with Scratch() as scratch:
        return Checker(typed(proto), Criteria(1e-2, **criteria), scratch).reference.trials


def samples_of(name, proto, **criteria):
    return [each.feed[name] for each in trials(proto, **criteria)]


def test_a_plain_model_gets_only_the_usual_samples():
    model = parse(f"g (float[n,8] z) => (float[n,8] y) {{ {HEAD} }}", w=(8, 8), v=(8, 8))
    assert {each.kind for each in trials(model)} == {"usual"}


def test_each_column_gets_the_keys_of_its_own_table():
    text = f"""g (string[n,2] x) => (float[n,8] y) {{
        a = ai.onnx.ml.ArrayFeatureExtractor(x, first)  b = Gather<axis=1>(x, second)
        c = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "blue"], zeros=0>(a)
        d = ai.onnx.ml.OneHotEncoder<cats_strings=["S", "M", "L"], zeros=0>(b)
        e = Concat<axis=-1>(c, d)  z = Flatten(e)  {HEAD} }}"""
    model = with_ml(text, first=[0], second=[1], w=(5, 8), v=(8, 8))
    rows = np.concatenate(samples_of("x", model))
    assert (set(rows[:, 0]), set(rows[:, 1])) == ({"red", "blue"}, {"S", "M", "L"})
    assert convert(model, check=True).check.status == "passed"


@pytest.mark.parametrize(("key", "default", "last"), [("k77", 1, 3e6), ("unlisted", 3e6, 1)])
def test_the_largest_entry_of_a_long_table_and_its_default_are_tried(key, default, last):
    keys, values = [f"k{each}" for each in range(200)], np.linspace(1, 2, 200)
    values[77] = last
    table = f"keys_strings={keys}, values_floats={values.tolist()}, default_float={default:.1f}".replace("'", '"')
    text = f"g (string[1,1] x) => (float[1,8] y) {{ z = ai.onnx.ml.LabelEncoder<{table}>(x)  {HEAD} }}"
    model = with_ml(text, w=f32([np.linspace(-1e-3, 1e-3, 8)]), v=(8, 8))
    assert worst_error(model, convert(model, check=True).model, {"x": np.array([[key]])}) < 1e-2


def test_a_string_that_no_table_lists_gives_no_evidence_unless_it_is_only_handed_on():
    text = f"g (string[n] s, float[n,8] z) => ({{}}[n] t, float[n,8] y) {{{{ t = {{}}  {HEAD} }}}}"
    named = parse(text.format("string", "Identity(s)"), w=(8, 8), v=(8, 8))
    assert "y" in convert(named, check=True).check.errors
    matched = parse(text.format("bool", 'RegexFullMatch<pattern="a+">(s)'), 20, 9, w=(8, 8), v=(8, 8))
    with pytest.raises(ToleranceError, match="no table lists its strings"):
        convert(matched, check=True)


MEAN, DEVIATION = f32([2010, 47.5, 3e4]), f32([6, 0.1, 9e3])
SCALERS = {
    "spelled out": "c = Sub(x, mean)  s = Div(c, deviation)  a = MatMul(s, first)",
    "one op": f"s = ai.onnx.ml.Scaler<offset={MEAN.tolist()}, scale={(1 / DEVIATION).tolist()}>(x)  a = MatMul(s, first)",
    "folded": "p = MatMul(x, folded)  a = Add(p, bias)",
}


@pytest.mark.parametrize("scaler", SCALERS)
def test_raw_features_lie_where_the_graph_cancels_them(scaler):
    first = np.random.default_rng(0).normal(0, 0.5, (3, 16)).astype(f32)
    folded = first / DEVIATION[:, None]
    text = f"g (float[1,3] x) => (float[1,4] y) {{ {SCALERS[scaler]}  z = Relu(a)  {HEAD} }}"
    constants = dict(mean=MEAN, deviation=DEVIATION, first=first, folded=folded, bias=-MEAN @ folded)
    model = with_ml(text, w=(16, 16), v=(16, 4), **constants)
    raw = np.concatenate([each.feed["x"] for each in trials(model) if each.kind == "features"])
    assert (np.abs(raw.mean(0) - MEAN) < 2 * DEVIATION).all()
    assert worst_error(model, convert(model, check=True).model, {"x": MEAN[None] + 0.7 * DEVIATION}) < 1e-2


def test_features_under_a_logarithm_are_positive():
    model = parse(f"g (float[n,16] x) => (float[n,8] y) {{ z = Log(x)  {HEAD} }}", w=(16, 8), v=(8, 8))
    assert convert(model, check=True).check.status == "passed"


def test_integers_are_also_one_hot_and_all_equal():
    text = f"g (int64[n,8] x) => (float[n,8] y) {{ z = Cast<to=1>(x)  {HEAD} }}"
    samples = samples_of("x", parse(text, w=(8, 8), v=(8, 8)))
    assert any((each.sum(1) == 1).all() for each in samples) and any((each == each[:, :1]).all() for each in samples)


@pytest.mark.parametrize(("axis", "is_tried"), [(1, True), (2, False)])
def test_tokens_are_all_equal_where_the_graph_sums_over_them(axis, is_tried):
    text = f"""g (int64[n,s] x) => (float[?,?,8] y) {{
        e = Gather(table, x)  m = ReduceMean<axes=[{axis}]>(e)  z = Add(e, m)  {HEAD} }}"""
    samples = samples_of("x", parse(text, table=(99, 8), w=(8, 8), v=(8, 8)))
    assert any((each == each[:, :1]).all() for each in samples) == is_tried


def test_a_scatter_gets_spread_indices_and_many_updates_to_one():
    text = f"""g (float[nodes,8] x, int64[edges,1] to, float[edges,8] u) => (float[nodes,8] y) {{
        z = ScatterND<reduction="add">(x, to, u)  {HEAD} }}"""
    samples = samples_of("to", parse(text, w=(8, 8), v=(8, 8)))
    assert any(len(np.unique(each)) > 8 for each in samples)
    assert any(each.size > 20000 and not each.any() for each in samples)


@pytest.mark.parametrize(("kind", "cast"), [("bool", "Cast<to=1>"), ("float", "Identity"), ("int64", "Cast<to=1>")])
def test_a_gate_on_probabilities_keeps_little_or_nothing(kind, cast):
    text = f"""g (float[n,8] z, {kind}[n,64] legal) => (float[n,64] o) {{
        {HEAD}  p = Softmax(y)  k = {cast}(legal)  o = Mul(p, k) }}"""
    kept = {int(row.sum()) for each in samples_of("legal", parse(text, w=(8, 8), v=(8, 64))) for row in each}
    assert kept >= {0, 2, 62, 64}


def test_axes_that_may_differ_do():
    text = "g (float[b,s,8] q, float[b,t,8] k) => (float[b,s,t] y) { u = Transpose<perm=[0,2,1]>(k)  y = MatMul(q, u) }"
    assert any(each.feed["q"].shape != each.feed["k"].shape for each in trials(parse(text)))
    assert {each.shape[1] for each in samples_of("k", parse(text), shapes={"t": 32})} == {32}


BANDS = {
    "comparison": "i = Range(zero, count, one)  c = Unsqueeze(i, last)  d = Sub(c, i)  near = Less(d, window)",
    "triangle": "both = Concat<axis=0>(size, size)  all = Expand(yes, both)  near = Trilu<upper=0>(all, window)",
}


@pytest.mark.parametrize("band", BANDS)
def test_a_sample_is_longer_than_the_window(band):
    text = f"""g (float[1,s,8] x) => (float[1,s,8] y) {{ size = Shape<start=1, end=2>(x)  count = Squeeze(size)
        {BANDS[band]}  m = Cast<to=1>(near)  z = MatMul(m, x)  {HEAD} }}"""
    numbers = dict(zero=np.int64(0), one=np.int64(1), window=np.int64(200), last=[1], yes=np.True_)
    model = parse(text, w=(8, 8), v=(8, 8), **numbers)
    assert windows_of(typed(model), ()) == [200]
    assert max(each.shape[1] for each in samples_of("x", model)) > 202


LEAKY = parse(
    """g (float[1,8] x, float[1,32] state) => (float[1,8] y, float[1,32] next) {
        a = MatMul(x, w)  b = Add(a, slow)  gate = Sigmoid(b)  kept = Mul(gate, state)
        c = MatMul(x, u)  new = Abs(c)  next = Add(kept, new)  y = MatMul(next, v) }""",
    w=np.random.default_rng(0).normal(0, 0.003, (8, 32)).astype(f32),
    slow=np.linspace(6, 8, 32, dtype=f32),
    u=(8, 32),
    v=(32, 8),
)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_state_is_right_after_many_steps(is_given):
    frames, start = np.random.default_rng(5).standard_normal((1000, 1, 8), f32), np.zeros((1, 32), f32)
    data = [{"x": frame, "state": start} for frame in -frames[:9]] if is_given else None
    states = []
    for run in (emulated(convert(LEAKY, check=True, data=data).model), plain(LEAKY)):
        state = start
        for frame in frames:
            state = run({"x": frame, "state": state})["next"]
        states.append(state)
    assert relative_error(*states) < 1e-2


def test_a_chaotic_state_is_run_only_while_it_can_be_judged():
    text = """g (float[1,8] x, float[1,64] state) => (float[1,8] y, float[1,64] next) {
        a = MatMul(x, w)  b = MatMul(state, u)  c = Add(a, b)  next = Tanh(c)  y = MatMul(next, v) }"""
    model = parse(text, w=(8, 64), u=np.random.default_rng(0).normal(0, 0.6, (64, 64)).astype(f32), v=(64, 8))
    assert all(each.lead_in is None or each.lead_in.steps < 1000 for each in trials(model))
    assert convert(model, check=True).check.status == "passed"


def test_a_second_operand_of_the_result_s_shape_is_no_state():
    text = f"g (float[1,8] z, float[1,8] skip) => (float[1,8] o) {{ {HEAD}  o = Add(y, skip) }}"
    model = typed(parse(text, w=(8, 8), v=(8, 8)))
    assert not states_of(model, roles_of(model), dict.fromkeys(("z", "skip", "o"), (1, 8)))


def test_the_work_is_linear_in_the_samples(monkeypatch):
    reads, made = [], RangeProbes.made
    monkeypatch.setattr(RangeProbes, "made", lambda *arguments: reads.append(1) or made(*arguments))
    model = parse(f"g (float[n,8] z) => (float[n,8] y) {{ {HEAD} }}", w=(8, 8), v=(8, 8))
    data = [{"z": each} for each in np.random.default_rng(0).standard_normal((60, 4, 8))]
    assert convert(model, check=True, data=data).check.status == "passed" and 60 <= len(reads) < 5 * 60


@pytest.mark.parametrize(("length", "padded"), [("s", 64000), ("800", 800)])
def test_a_sound_is_also_mostly_padding(length, padded):
    text = f"g (float[n,1,{length}] x) => (float[n,4,?] y) {{ y = Conv<strides=[100]>(x, k) }}"
    sound = samples_of("x", parse(text, k=(4, 1, 100)))[-1]
    assert sound.shape[-1] == padded and sound.any() and not sound[..., padded // 4 :].any()


@pytest.mark.parametrize("kind", ["uint8", "int64", "float"])
def test_categories_fit_their_type(kind):
    text = f"g ({kind}[n] x) => (float[n,8] y) {{ i = Cast<to=7>(x)  z = OneHot(i, depth, pair)  {HEAD} }}"
    model = parse(text, depth=np.int64(300), pair=f32([0, 1]), w=(300, 8), v=(8, 8))
    assert set(np.concatenate(samples_of("x", model))) >= {0, 1, 15 if kind == "uint8" else 299}


def test_unnamed_axes_that_must_be_equal_stay_so():
    text = f"g (float[?,?,8] a, float[?,?,8] b) => (float[?,?,8] y) {{ z = Add(a, b)  {HEAD} }}"
    assert convert(parse(text, w=(8, 8), v=(8, 8)), check=True).check.status == "passed"
