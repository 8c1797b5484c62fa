"""Padding to buckets, on the CPU provider."""

import os
import warnings
from contextlib import nullcontext
from itertools import groupby

import numpy as np
import pytest

from amp_convert import InputError, Session, convert_model
from amp_convert.runtime import execute
from helpers import fetched, parse, relative_error, run_plain

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ENCODER = """g (int64[B, S] ids, int64[B, S] m) => (float[B, S, 8] y, float[B, 8] first, float[B, S, S] p) {
    x = Gather(table, ids) q = MatMul(x, w) k = Transpose<perm=[0, 2, 1]>(x) scores = MatMul(q, k)
    f = Cast<to=1>(m) u = Unsqueeze(f, axis) hidden = %s bias = Mul(hidden, fill) biased = Add(scores, bias)
    p = Softmax(biased) y = MatMul(p, x) first = Gather<axis=1>(y, zero) }"""
CONSTANTS = {"axis": np.array([1]), "one": np.float32(1), "zero": np.array(0), "last": np.array(-1)}


def encoder(hidden="Sub(one, u)", fill=-1e4):
    return parse(ENCODER % hidden, table=(50, 8), w=(8, 8), fill=np.float32(fill), **CONSTANTS)


def request(batch, length, real=1):
    mask = np.full((batch, length), real)
    mask[1:, length // 2 + 1 :] = 1 - real
    return {"ids": np.random.default_rng(length).integers(0, 50, (batch, length)), "m": mask}


def sizes_run(session, monkeypatch):
    seen, run = [], session._model.loaded.plain.run
    monkeypatch.setattr(
        session._model.loaded.plain, "run", lambda n, feed: seen.append(feed["ids"].shape) or run(n, feed)
    )
    return seen


@pytest.mark.parametrize(("hidden", "real"), [("Sub(one, u)", 1), ("Identity(u)", 0)])
def test_padded_results_equal_plain_ones(hidden, real, monkeypatch):
    session = Session(model := encoder(hidden), "cpu", buckets={"S": [32, 8], "B": [1, 4]})
    seen = sizes_run(session, monkeypatch)
    for shape in [(1, 1), (2, 7), (4, 8), (3, 9), (5, 32), (1, 33)]:
        feed = request(*shape, real)
        results, expected = session.run(feed), run_plain(model, request(*shape, real))
        assert all(np.array_equal(feed[name], each) for name, each in request(*shape, real).items())
        for name, result in expected.items():
            assert relative_error(results[name], result) < 1e-6 and results[name].flags.c_contiguous
    assert [each for each, _ in groupby(seen)] == [(1, 8), (4, 8), (4, 32), (5, 32), (1, 33)]
    assert session.run(request(1, 3, real), "p")["p"].shape == (1, 3, 3)


def masked(body, result="float[B, 8]"):
    """`seen` is the causal triangle, and `keys` and `rows` are the mask's flags along each axis of the scores."""
    text = f"""g (int64[B, S] ids, int64[B, S] m) => ({result} y) {{
        x = Gather(table, ids) k = Transpose<perm=[0, 2, 1]>(x) scores = MatMul(x, k)
        flags = Cast<to=9>(m) keys = Unsqueeze(flags, axis) rows = Unsqueeze(flags, end)
        size = Shape(m) count = Gather(size, step) at = Range(zero, count, step) own = Unsqueeze(at, end)
        seen = LessOrEqual(at, own) {body} }}"""
    numbers = {"end": np.array([-1]), "step": np.array(1), "both": np.array([1, 2]), "lowest": np.finfo("f").min}
    return parse(text, table=(50, 8), minus_inf=np.float32(-np.inf), **numbers, **CONSTANTS)


@pytest.mark.parametrize(("mask", "length"), [([1, 1, 1, 0, 0], 8), ([0, 0, 1, 1, 1], 5)], ids=["right", "left"])
def test_a_causal_model_is_padded_only_if_its_masked_tokens_keep_a_key(mask, length, monkeypatch):
    attention = "kept = And(keys, seen) t = Where(kept, scores, lowest) p = Softmax(t) o = MatMul(p, x)"
    session = Session(model := masked(f"{attention} y = CumSum(o, step)", "float[B, S, 8]"), "cpu", buckets={"S": [8]})
    seen, feed = sizes_run(session, monkeypatch), request(1, 5) | {"m": np.array([mask])}
    assert relative_error(session.run(feed)["y"], run_plain(model, feed)["y"]) < 1e-6 and seen == [(1, length)]


@pytest.mark.parametrize(("divisor", "is_refused"), [("Identity(n)", True), ("Max(n, tiny)", False)])
def test_a_division_by_zero_in_the_padding_is_refused(divisor, is_refused):
    text = f"""g (float[B, S, 8] x, int64[B, S] mask) => (float[B, 8] y) {{
        k = Unsqueeze(mask, end) f = Cast<to=1>(k) t = Mul(x, f) n = ReduceL2<axes=[2]>(t) d = {divisor}
        u = Div(t, d) z = Mul(u, f) y = ReduceSum<keepdims=0>(z, axis) }}"""
    model = parse(text, end=np.array([2]), tiny=np.float32(1e-12), **CONSTANTS)
    feed = {"x": np.random.default_rng(0).standard_normal((2, 5, 8), np.float32), "mask": np.ones((2, 5), int)}
    with pytest.raises(InputError, match="Div u may give NaN") if is_refused else nullcontext():
        found = Session(model, "cpu", buckets={"S": [8]}).run(feed)["y"]
        assert relative_error(found, run_plain(model, feed)["y"]) < 1e-6


def test_a_norm_with_no_epsilon_on_zeroed_padding_is_refused():
    text = """g (float[B, S, 8] x, int64[B, S] mask) => (float[B, 8] y) { k = Unsqueeze(mask, end) f = Cast<to=1>(k)
        t = Mul(x, f) u = LayerNormalization<epsilon=0.0>(t, gain) z = Mul(u, f) y = ReduceSum<keepdims=0>(z, axis) }"""
    with pytest.raises(InputError, match="LayerNormalization u may give NaN"):
        Session(parse(text, end=np.array([2]), gain=(8,), **CONSTANTS), "cpu", buckets={"S": [8]})


WEIGHINGS = {
    "w = Sqrt(d)": True,
    "w = Pow(d, half)": True,
    "w = Pow(half, d)": True,
    "a = Add(d, half) w = Log(a)": True,
    "a = Add(d, half) w = Reciprocal(a)": True,
    "w = Exp(place)": True,
    "k = Cast<to=9>(mask) a = Where(k, d, lowest) w = Mul(a, a)": True,
    "k = Cast<to=9>(mask) a = Where(k, d, minus_inf) w = Sin(a)": True,
    "k = Cast<to=9>(mask) a = Where(k, d, minus_inf) w = Sigmoid(a)": False,
    "a = Neg(place) w = Exp(a)": False,
    "a = Add(place, half) w = Reciprocal(a)": False,
    "a = Abs(d) w = Sqrt(a)": False,
    "a = Mul(d, d) b = Add(a, half) w = Log(b)": False,
    "a = Clip(d, half) w = Reciprocal(a)": False,
}


@pytest.mark.parametrize(("weighing", "is_refused"), WEIGHINGS.items())
def test_a_weight_that_may_not_be_finite_in_the_padding_is_refused(weighing, is_refused):
    """On real tokens, `d` is at least 1."""
    text = f"""g (float[B, S, 8] x, int64[B, S] mask) => (float[B, 8] y) {{
        size = Shape(mask) count = Gather(size, step) at = Range(zero, count, step) place = Cast<to=1>(at)
        f = Cast<to=1>(mask) n = ReduceSum(f, axis) d = Sub(n, place) {weighing}
        v = Mul(w, f) u = Unsqueeze(v, end) z = Mul(x, u) y = ReduceSum<keepdims=0>(z, axis) }}"""
    fills = {"lowest": np.finfo("f").min, "minus_inf": np.float32(-np.inf)}
    model = parse(text, end=np.array([2]), step=np.array(1), half=np.float32(0.5), **fills, **CONSTANTS)
    feed = {"x": np.random.default_rng(0).standard_normal((2, 5, 8), np.float32), "mask": np.ones((2, 5), int)}
    with pytest.raises(InputError, match=r"\w+ w may give NaN") if is_refused else nullcontext():
        found = Session(model, "cpu", buckets={"S": [256]}).run(feed)["y"]
        assert relative_error(found, run_plain(model, feed)["y"]) < 1e-6


@pytest.mark.parametrize(("other", "is_refused"), [("rows", True), ("seen", False)])
def test_a_padded_row_of_minus_infinity_is_refused(other, is_refused):
    attention = f"kept = And(keys, {other}) t = Where(kept, scores, minus_inf) p = Softmax(t) o = MatMul(p, x)"
    model = masked(f"{attention} f = Cast<to=1>(rows) z = Mul(o, f) y = ReduceSum<keepdims=0>(z, axis)")
    with pytest.raises(InputError, match="Softmax p may give NaN") if is_refused else nullcontext():
        found = Session(model, "cpu", buckets={"S": [8]}).run(feed := request(2, 5))["y"]
        assert relative_error(found, run_plain(model, feed)["y"]) < 1e-6


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("t = Where(rows, x, lowest) p = Softmax(t) y = ReduceSum<keepdims=0>(p, axis)", "float[B, 8]"),
        ("e = Equal(at, own) f = Cast<to=1>(e) z = Mul(scores, f) y = ReduceSum<keepdims=0>(z, both)", "float[B]"),
        ('e = Equal(at, own) f = Cast<to=1>(e) y = Einsum<equation="bij,ij->b">(scores, f)', "float[B]"),
    ],
    ids=["a Softmax along another axis", "a trace", "a trace by Einsum"],
)
def test_a_sum_whose_padding_only_seems_to_be_zero_is_refused(body, result):
    with pytest.raises(InputError, match="y may read the padding"):
        Session(masked(body, result), "cpu", buckets={"S": [8]})


def test_an_attention_with_lengths_beside_its_bias_is_refused():
    bias = "kept = Or(seen, keys) both_kept = And(kept, keys) t = Where(both_kept, one, lowest) b = Unsqueeze(t, axis)"
    call = 'com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", {}, b)'
    lengths = "f = Gather<axis=1>(ids, zero) n = Cast<to=6>(f)"
    Session(masked(f"""{bias} y = {call.format('""')}""", "float[B, S, 8]"), "cpu", buckets={"S": [8]})
    with pytest.raises(InputError, match="MultiHeadAttention y may read the padding"):
        Session(masked(f"{bias} {lengths} y = {call.format('n')}", "float[B, S, 8]"), "cpu", buckets={"S": [8]})


def test_a_row_with_no_token_is_not_padded():
    feed = request(2, 5) | {"m": np.zeros((2, 5), int)}
    result = Session(encoder(), "cpu", buckets={"S": [8]}).run(feed)["y"]
    assert relative_error(result, run_plain(encoder(), feed)["y"]) < 1e-6


def test_the_warm_up_runs_each_combination(monkeypatch):
    session = Session(encoder(), "cpu", buckets={"S": [8, 16]})
    seen = sizes_run(session, monkeypatch)
    session.warm_up()
    session.warm_up(request(3, 12))
    assert seen == [(1, 8), (1, 16), (3, 8), (3, 16)]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_converted_model_is_padded_unless_its_mask_is_weak(dtype):
    warnings.filterwarnings("ignore", "the CPU provider")
    session = Session(convert_model(encoder(), dtype=dtype, check=False), "cpu", buckets={"S": [16]})
    assert relative_error(session.run(request(2, 5))["y"], run_plain(encoder(), request(2, 5))["y"]) < 2e-2
    with pytest.raises(InputError, match="may read the padding"):  # A thousandth of each weight goes to the padding.
        Session(convert_model(encoder(fill=-7), dtype=dtype, check=False), "cpu", buckets={"S": [16]})


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = com.microsoft.Attention<num_heads=2>(x, w, b)", 17),
        ("y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, lengths)", 17),
        ('y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", lengths)', 17),
        ("t = Transpose<perm=[1, 2, 0]>(x) n, p, q, r, s = BatchNormalization(t, c, c, c, c) y = Transpose<perm=[2, 0, 1]>(n)", 9),
    ],
    ids=["packed", "causal with an empty row", "separate with an empty row", "batch norm in training"],
)  # fmt: skip
def test_an_op_that_reads_the_padding_inside_is_refused(body, opset):
    weights = {"w": (16, 48), "b": (48,), "c": np.ones(16, np.float32), "lengths": np.int32([3, 0])}
    model = parse(f"g (float[2, S, 16] x) => (float[2, S, 16] y) {{ {body} }}", opset, **weights)
    with pytest.raises(InputError, match="may read the padding"):
        Session(model, "cpu", buckets={"S": [8]})


@pytest.mark.parametrize(
    "call", ["Attention<num_heads=2, unidirectional=1>(x, w, b)", "RotaryEmbedding(x, start, r, r)"]
)
def test_an_op_that_only_looks_back_is_padded(call):
    weights = {"w": (16, 48), "b": (48,), "start": np.array([0]), "r": (16, 4)}
    model = parse(f"g (float[B, S, 16] x) => (float[B, S, 16] y) {{ y = com.microsoft.{call} }}", **weights)
    feed = {"x": np.random.default_rng(0).standard_normal((2, 5, 16), np.float32)}
    assert relative_error(Session(model, "cpu", buckets={"S": [8]}).run(feed)["y"], run_plain(model, feed)["y"]) < 1e-6


@pytest.mark.parametrize(
    ("body", "result", "reason"),
    [
        ("y = ReduceMean<axes=[1]>(x)", "float[B, 1, 4]", "change output 'y'.*no mask covers that axis"),
        ("y = Slice(x, start, end, axis)", "float[B, T, 4]", "Slice.* may read the padding"),
        ("g = Greater(x, big) c = Cast<to=1>(g) n = ReduceSum(c) y = Add(x, n)", "float[B, S, 4]", "ReduceSum"),
        ("m = ReduceMean<axes=[1]>(x) s = Add(m, big) y = Greater(s, one)", "bool[B, 1, 4]", "ReduceMean"),
        ("y = Gather<axis=1>(x, last)", "float[B, 4]", "Gather.* may read the padding"),
        ("y = Concat<axis=1>(x, x)", "float[B, T, 4]", "Concat"),
        ("y = CumSum<reverse=1>(x, first)", "float[B, S, 4]", "CumSum"),
        ("y = Softmax<axis=1>(x)", "float[B, S, 4]", "Softmax"),
        ("y = Reshape(x, flat)", "float[T, 4]", "merged with another axis"),
        ("f = Reshape(x, flat) c = CumSum(f, zero) s = Shape(x) y = Reshape(c, s)", "float[B, S, 4]", "merged"),
        ("s = Shape<start=1, end=2>(x) n = Cast<to=1>(s) y = Div(x, n)", "float[B, S, 4]", "reads its size"),
        ("s = Shape<start=1, end=2>(x) n = Neg(s) p = Slice(rows, n, far) y = Add(x, p)", "float[B, S, 4]", "its size"),
        ("y = RandomNormalLike(x)", "float[B, S, 4]", "RandomNormalLike"),
    ],
)
def test_padding_that_changes_anything_is_refused_with_the_reason(body, result, reason):
    weights = {"start": np.array([0]), "end": np.array([3]), "big": np.float32(9), "rows": (12, 4)}
    weights |= {"first": np.array(1), "flat": np.array([-1, 4]), "far": np.array([99])}
    model = parse(f"g (float[B, S, 4] x) => ({result} y) {{ {body} }}", **weights, **CONSTANTS)
    with pytest.raises(InputError, match=f"'S' cannot be padded, since .*{reason}.*leave it out"):
        Session(model, "cpu", buckets={"S": [16]})


def pooled(compared, end):
    """The first token, and the sum over the end tokens."""
    text = f"""g (int64[B, S] ids) => (float[B, 8] y) {{ x = Gather(table, ids) h = Slice(x, start, axis, axis)
        negated = Neg(ids) e = Equal({compared}, end) f = Cast<to=1>(e) u = Unsqueeze(f, last) k = Mul(x, u)
        p = Concat<axis=1>(k, h) y = ReduceSum<keepdims=0>(p, axis) }}"""
    return parse(text, table=(5000, 8), end=np.array(end), start=np.array([0]), axis=np.array([1]), last=np.array([-1]))


@pytest.mark.parametrize(("compared", "end"), [("ids", 2), ("negated", -2)])
def test_a_sum_over_tokens_that_padding_may_repeat_is_refused(compared, end):
    with pytest.raises(InputError, match="change output 'y'"):
        Session(pooled(compared, end), "cpu", buckets={"S": [16]})


def test_a_negative_index_is_not_padded_however_late_it_comes(monkeypatch):
    text = "g (int64[B, S] ids, int64[K] at) => (float[B, K, 8] y) { x = Gather(table, ids) y = Gather<axis=1>(x, at) }"
    session = Session(model := parse(text, table=(50, 8)), "cpu", buckets={"S": [16]})
    seen = sizes_run(session, monkeypatch)
    for index in (*[1] * 20, -2):
        feed = {"ids": np.array([[3, 1, 4, 5, 9]]), "at": np.array([index])}
        assert np.array_equal(session.run(feed)["y"], run_plain(model, feed)["y"])
    assert seen == [(1, 16)] * 20 + [(1, 5)]


@pytest.mark.parametrize(
    "pooling",
    [
        "k = Mul(x, u) s = ReduceSum(k, axis) n = ReduceSum(u, axis) y = Div(s, n)",
        "b = Cast<to=9>(u) k = Where(b, x, fill) y = ReduceMax<axes=[1]>(k)",
        "t = Transpose<perm=[0, 2, 1]>(u) y = MatMul(t, x)",
        "n = ReduceSum(m, axis) i = Add(n, last) j = GatherElements<axis=1>(ids, i) y = Gather(table, j)",
    ],
)
def test_pooling_under_the_mask_is_padded(pooling, monkeypatch):
    text = f"""g (int64[B, S] ids, int64[B, S] attention_mask) => (float[B, 1, 8] y) {{ m = Identity(attention_mask)
        x = Gather(table, ids) f = Cast<to=1>(m) u = Unsqueeze(f, third) {pooling} }}"""
    model = parse(text, table=(50, 8), third=np.array([2]), fill=np.float32(-1e9), **CONSTANTS)
    session, feed = Session(model, "cpu", buckets={"S": [16]}), request(3, 6)
    feed["attention_mask"], seen = feed.pop("m"), sizes_run(session, monkeypatch)
    assert relative_error(session.run(feed)["y"], run_plain(model, feed)["y"]) < 1e-6 and seen == [(3, 16)]


def test_a_length_past_the_axis_is_not_padded():
    text = """g (float[B, S] x, int64[B] lengths) => (float[B] y) { s = Shape<start=1>(x) n = Squeeze(s)
        r = Range(zero, n, step) l = Unsqueeze(lengths, axis) m = Less(r, l) k = Cast<to=1>(m) p = Mul(x, k)
        y = ReduceSum<keepdims=0>(p, axis) }"""
    session = Session(parse(text, step=np.array(1), **CONSTANTS), "cpu", buckets={"S": [32]})
    assert [session.run({"x": np.ones((1, 6)), "lengths": [n]})["y"].item() for n in (4, 6, 9)] == [4, 6, 6]


@pytest.mark.parametrize(
    ("inputs", "body", "axis", "feed"),
    [
        # The first of the largest ids, which no repeat can move.
        ("int64[B, S] x", "i = ArgMax<axis=1>(x) j = GatherElements<axis=1>(x, i) y = Gather(table, j)", "S", [4, 9]),
        # A short input leaves nothing of it.
        ("float[B, S] x", "t = Slice(x, ten, far, axis) s = ReduceSum(t, axis) y = Unsqueeze(s, axis)", "B", [1] * 20),
    ],
)
def test_padding_that_changes_nothing_is_accepted(inputs, body, axis, feed):
    vectors = {
        "flat": [-1, 8],
        "all": [-1],
        "row": [1, 8],
        "ten": [10],
        "far": [1 << 30],
        "axis": [1],
        "end": 2,
        "one": 1,
    }
    weights = {name: np.array(each) for name, each in vectors.items()}
    model = parse(f"g ({inputs}) => (float[B, 1, W] y) {{ {body} }}", table=(5000, 8), **weights)
    given = {"x": np.array([feed], np.int64 if "int" in inputs else np.float32)}
    assert (
        relative_error(Session(model, "cpu", buckets={axis: [4]}).run(given)["y"], run_plain(model, given)["y"]) < 1e-6
    )


def test_the_noise_of_a_saturated_output_is_no_change():
    text = "g (float[B, 64] x) => (float[B, 64] y) { m = MatMul(x, w) s = Sub(m, far) y = Sigmoid(s) }"
    model, feed = parse(text, w=(64, 64), far=np.float32(200)), {"x": np.ones((3, 64))}
    assert Session(model, "cpu", buckets={"B": [4]}).run(feed)["y"].shape == (3, 64)


class Abort:
    """The worker dies as it unpickles this."""

    def __reduce__(self):
        return os._exit, (1,)


def test_made_up_inputs_that_crash_the_runtime_do_not_end_the_process(monkeypatch):
    monkeypatch.setattr(execute, "run", Abort())
    with pytest.raises(InputError, match=r"crashed.*give warm_up a request"):
        Session(encoder(), "cpu").warm_up()


def test_a_made_up_sound_is_long_enough_for_a_frame():
    text = "g (float[B, 1, N] audio) => (float[B, 2, T] y) { y = Conv<strides=[160]>(audio, w) }"
    session = Session(parse(text, w=(2, 1, 400)), "cpu", buckets={"B": [4]})
    session.warm_up()
    assert session.run({"audio": np.ones((3, 1, 560))})["y"].shape == (3, 2, 2)


def test_an_empty_request_cannot_warm_up_buckets():
    with pytest.raises(InputError, match="empty along 'S'"):
        Session(encoder(), "cpu", buckets={"S": [8]}).warm_up({"ids": [[]], "m": [[]]})


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"T": [8]}, "choose from B, S"),
        ({"S": []}, "whole"),
        ({"S": 8}, "list"),
        ({"S": [0]}, "above 0"),
        ({"S": [True]}, "whole"),
        ([8], "name"),
        (np.array([8, 16]), "name"),
    ],
)
def test_bad_buckets(buckets, message):
    with pytest.raises(InputError, match=message):
        Session(encoder(), "cpu", buckets=buckets)


@pytest.mark.real
def test_minilm():
    path = fetched("minilm")
    session, sample = Session(path, "cpu", buckets={"sequence_length": [16, 32]}), np.load(path.with_suffix(".npz"))
    feed = {name: each[:, :19] for name, each in sample.items()}
    for name, expected in run_plain(path, feed).items():
        assert relative_error(session.run(feed)[name], expected) < 1e-5
