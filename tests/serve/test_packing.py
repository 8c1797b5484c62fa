"""Skipping padding, on fused models in fp32, where each real token's result must equal the original's."""

import numpy as np
import onnx
import pytest

from amp_convert import InputError, Session, convert_model
from amp_convert.serve.packing import TokenLayout
from graphs import fused, ints, session
from helpers import parse, relative_error

f32 = np.float32
EMBEDDINGS = {
    "sliced table": "places = Slice(table, first, lengths, first)  x0 = Add(words, places)",
    "ramp": "places = Gather(table, at)  x0 = Add(words, places)",
    "counted": "count = CumSum(mask, i1)  places = Gather(table, count)  x0 = Add(words, places)",
}
KEEP = "m1 = Unsqueeze(mask, one_two)  keep = Cast<to=9>(m1)"
BIASES = {
    "padding": f"{KEEP}  bias = Where(keep, zero, lowest)",
    "arithmetic": "m1 = Unsqueeze(mask, one_two)  f = Cast<to=1>(m1)  g = Sub(unit, f)  bias = Mul(g, mild)",
    "causal": f"{KEEP}  seen = LessOrEqual(at, row)  both = And(keep, seen)  bias = Where(both, zero, lowest)",
    "relative": f"""{KEEP}  d = Sub(at, row)  near = Clip(d, least, most)  r = Gather<axis=1>(relative, near)
        bias = Where(keep, r, lowest)""",
}
WEIGHTS = "mu = Unsqueeze(mask, two)  weights = Cast<to=1>(mu)"
HEADS = {
    "tokens": ("B,S,32", "y = Tanh(x2)"),
    "token scores": ("B,S", "z = MatMul(x2, column)  y = Squeeze(z, two)"),
    "first token": ("B,32", "y = Gather<axis=1>(x2, i0)"),
    "mean": ("B,32", f"{WEIGHTS}  z = Mul(x2, weights)  y = ReduceSum<keepdims=0>(z, one)"),
    "max": ("B,32", f"{WEIGHTS}  on = Cast<to=9>(mu)  z = Where(on, x2, mild)  y = ReduceMax<axes=[1], keepdims=0>(z)"),
    "masked tokens": ("B,S,32", f"{WEIGHTS}  y = Mul(x2, weights)"),
}
LAYER = """
    q{0} = MatMul(x{0}, wq)  qh{0} = Reshape(q{0}, heads)  qt{0} = Transpose<perm=[0,2,1,3]>(qh{0})
    k{0} = MatMul(x{0}, wk)  kh{0} = Reshape(k{0}, heads)  kt{0} = Transpose<perm=[0,2,3,1]>(kh{0})
    v{0} = MatMul(x{0}, wv)  vh{0} = Reshape(v{0}, heads)  vt{0} = Transpose<perm=[0,2,1,3]>(vh{0})
    s{0} = MatMul(qt{0}, kt{0})  t{0} = Add(s{0}, bias)  p{0} = Softmax(t{0})  o{0} = MatMul(p{0}, vt{0})
    ot{0} = Transpose<perm=[0,2,1,3]>(o{0})  om{0} = Reshape(ot{0}, merged)  r{0} = Add(om{0}, x{0})
    n{0} = LayerNormalization(r{0}, gamma)"""


def encoder(embedding="ramp", bias="padding", head="tokens", between="x1 = Identity(n0)"):
    dims, ending = HEADS.get(head, head)
    return parse(
        f"""g(int64[B,S] ids, int64[B,S] mask) => (float[{dims}] y) {{
        shape = Shape(ids)  length = Gather(shape, i1)  lengths = Unsqueeze(length, first)  at = Range(i0, length, i1)
        row = Unsqueeze(at, one)  words = Gather(vocabulary, ids)  {EMBEDDINGS[embedding]}  {BIASES.get(bias, bias)}
        {LAYER.format(0)}  {between}  {LAYER.format(1)}  x2 = Identity(n1)  {ending} }}""",
        **dict.fromkeys(["wq", "wk", "wv"], (32, 32)),
        **dict(vocabulary=(64, 32), table=(130, 32), gamma=(32,), column=(32, 1), relative=(4, 9), kernel=(32, 32, 3)),
        **dict(
            heads=ints(0, 0, 4, 8), merged=ints(0, 0, 32), first=ints(0), one=ints(1), two=ints(2), one_two=ints(1, 2)
        ),
        **dict(i0=np.int64(0), i1=np.int64(1), least=np.int64(-4), most=np.int64(4), last=np.int64(-1)),
        **dict(zero=f32(0), unit=f32(1), lowest=np.finfo(f32).min, mild=f32(-1e4)),
    )


def batch(side="right", seed=0):
    rng, at = np.random.default_rng(seed), np.arange(100)
    lengths = np.array([100, *rng.integers(1, 30, 11)])[:, None]
    masks = {"right": at < lengths, "left": at[::-1] < lengths, "holes": rng.permuted(at < lengths, axis=1)}
    return {"ids": rng.integers(0, 64, (12, 100)), "mask": masks[side].astype(np.int64)}


def is_packed(served, feed, monkeypatch):
    """And the results."""
    plain, run = [], served._model.run
    with monkeypatch.context() as patch:
        patch.setattr(served._model, "run", lambda *arguments, **more: plain.append(1) or run(*arguments, **more))
        results = served.run(feed)
    return not plain, results["y"]


@pytest.mark.parametrize("bias", BIASES)
@pytest.mark.parametrize("embedding", EMBEDDINGS)
def test_real_tokens_get_the_originals_results_with_padding_anywhere(embedding, bias, monkeypatch):
    original = encoder(embedding, bias)
    served, reference = Session(fused(original)[0], "cpu", skip_padding=True), session(original)
    for side in ("right", "left", "holes"):
        feed = batch(side)
        (packed, actual), real = is_packed(served, feed, monkeypatch), feed["mask"] == 1
        assert packed and not actual[~real].any()
        assert relative_error(actual[real], reference.run(None, feed)[0][real]) < 1e-5


@pytest.mark.parametrize(("to", "opset"), [("cuda", 17), ("rocm", 17), ("onnx", 23)])
@pytest.mark.parametrize("head", HEADS)
def test_it_is_the_default_just_where_no_result_changes(head, to, opset, monkeypatch):
    original, feed = encoder(head=head), batch()
    original.opset_import[0].version, original.ir_version = (17 if head == "max" else opset), 10
    model, expected = fused(original, "cuda" if head == "max" else to)[0], session(original).run(None, feed)[0]
    packed, actual = is_packed(Session(model, "cpu"), feed, monkeypatch)
    assert packed == (head not in ("tokens", "token scores")) and relative_error(actual, expected) < 1e-5
    packed, actual = is_packed(Session(model, "cpu", skip_padding=True), feed, monkeypatch)
    real = feed["mask"] == 1 if head in ("tokens", "token scores") else slice(None)
    assert packed and relative_error(actual[real], expected[real]) < 1e-5
    assert not is_packed(Session(model, "cpu", skip_padding=False), feed, monkeypatch)[0]


def test_a_call_that_the_proof_does_not_cover_runs_as_it_is(monkeypatch):
    model = fused(encoder("sliced table", "arithmetic", "first token"))[0]
    plain = session(model)
    empty_row, other_number = batch(), batch()
    empty_row["mask"][3], other_number["mask"][3, 0] = 0, 2
    full = batch() | {"mask": np.ones((12, 100), np.int64)}
    for feed in (batch("left"), empty_row, other_number, full):
        packed, actual = is_packed(Session(model, "cpu"), feed, monkeypatch)
        assert not packed and relative_error(actual, plain.run(None, feed)[0]) < 1e-5
    with pytest.raises(Exception, match="cannot run the model"):
        Session(model, "cpu").run({name: np.pad(each, ((0, 0), (0, 50))) for name, each in batch().items()})


@pytest.mark.parametrize("head", ["first token", "tokens", "masked tokens"])
def test_an_overflow_in_one_text_does_not_reach_another(head):
    original, feed = encoder(head=head), batch()
    vocabulary = next(each for each in original.graph.initializer if each.name == "vocabulary")
    vocabulary.raw_data = np.full(32, np.inf, f32).tobytes() + vocabulary.raw_data[128:]
    feed["ids"] = np.maximum(feed["ids"], 1)
    feed["ids"][5, 0] = 0
    actual = Session(fused(original)[0], "cpu", skip_padding=True).run(feed)["y"].reshape(12, -1)
    assert np.isfinite(actual).all(1).tolist() == [row != 5 for row in range(12)]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"head": ("B,32", "y = ReduceMean<axes=[1], keepdims=0>(x2)")}, "read only real tokens"),
        ({"between": "a = Transpose<perm=[0,2,1]>(n0)  b = Conv<pads=[1,1]>(a, kernel)  x1 = Transpose<perm=[0,2,1]>(b)"}, "read only real tokens"),
        ({"between": "a = Slice(n0, first, one, one)  x1 = Add(n0, a)"}, "read only real tokens"),
        ({"head": ("B,T,32", "y = Slice(x2, one, lengths, one)")}, "read only real tokens"),
        ({"bias": f"{KEEP}  bias = Where(keep, unit, zero)"}, "hide padding"),
        ({"bias": f"{KEEP}  seen = Less(at, row)  both = And(keep, seen)  bias = Where(both, zero, lowest)"}, "hide padding"),
        ({"bias": "seen = LessOrEqual(at, row)  bias = Where(seen, zero, lowest)"}, "no mask"),
    ],
)  # fmt: skip
def test_a_model_whose_padding_matters_is_refused_with_the_reason(changes, why, monkeypatch):
    model = fused(encoder(**{"head": "first token"} | changes))[0]
    with pytest.raises(InputError, match=f"{why}.*leave out skip_padding"):
        Session(model, "cpu", skip_padding=True)
    assert not is_packed(Session(model, "cpu"), batch(), monkeypatch)[0]


LAST_REAL = "count = ReduceSum(mask, one)  end = Sub(count, i1)  z = GatherND<batch_dims=1>(x2, end)"


@pytest.mark.parametrize(
    ("ending", "real_side"),
    [
        ("y = Gather<axis=1>(x2, last)", "left"),
        (f"{LAST_REAL}  y = Relu(z)", "right"),
        (f"{LAST_REAL}  b = Greater(z, zero)  y = Cast<to=1>(b)", "right"),
    ],
)
def test_a_call_is_packed_only_if_the_token_that_is_picked_is_real(ending, real_side, monkeypatch):
    original = encoder(bias="padding", head=("B,32", ending))
    for side in ("left", "right"):
        served, expected = Session(fused(original)[0], "cpu"), session(original).run(None, batch(side))[0]
        packed, actual = is_packed(served, batch(side), monkeypatch)
        assert packed == (side == real_side) and relative_error(actual, expected) < 1e-5
        assert (served._packing._pause > 0) == (side != real_side)


@pytest.mark.filterwarnings("ignore:the CPU provider")
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 5e-3), ("bf16", 5e-2)])
def test_a_converted_model_with_buckets_and_a_warm_up(dtype, tolerance, monkeypatch):
    original, feed = encoder(head="mean"), batch()
    result = convert_model(original, dtype=dtype, io_dtype="low", check=False)
    served = Session(result, "cpu", buckets={"S": [128]}, skip_padding=True)
    served.warm_up(feed)
    packed, actual = is_packed(served, feed, monkeypatch)
    assert packed and relative_error(actual, session(original).run(None, feed)[0]) < tolerance


@pytest.mark.parametrize("seed", range(20))
def test_each_token_has_a_place_of_its_own_in_one_row_with_its_text(seed):
    rng = np.random.default_rng(seed)
    is_real = rng.random((rng.integers(1, 40), rng.integers(1, 900))) < rng.random((1, 1)) ** 2
    is_real[:, 0] = True
    layout = TokenLayout(is_real, has_graphs=seed % 2)
    texts, tokens, positions, slots = map(layout.indices().get, ("texts", "tokens", "positions", "slots"))
    assert all(np.count_nonzero((texts == text).any(1)) == 1 for text in range(len(is_real)))
    assert np.array_equal(tokens.ravel()[slots[is_real]], np.flatnonzero(is_real))
    assert np.array_equal(texts.ravel()[slots[is_real]], is_real.nonzero()[0])
    assert (texts >= 0).sum() == is_real.sum() and (slots[~is_real] == layout.size).all()
    assert is_real.ravel()[tokens].all() and np.array_equal(positions, tokens % is_real.shape[1])
    assert layout.size < 2 * is_real.sum() + layout.width


def test_masked_tokens_may_go_through_a_convolution_between_layers(monkeypatch):
    between = """mb = Unsqueeze(mask, two)  fb = Cast<to=1>(mb)  hidden = Mul(n0, fb)  a = Transpose<perm=[0,2,1]>(hidden)
        b = Conv<pads=[1,1]>(a, kernel)  x1 = Transpose<perm=[0,2,1]>(b)"""
    original, feed = encoder(head="mean", between=between), batch("holes")
    packed, actual = is_packed(Session(fused(original)[0], "cpu"), feed, monkeypatch)
    assert packed and relative_error(actual, session(original).run(None, feed)[0]) < 1e-5


def test_by_default_the_model_is_analysed_at_the_first_call_with_much_padding(monkeypatch):
    served = Session(fused(encoder(head="mean"))[0], "cpu")
    served.run({name: each[:2, :40] for name, each in batch().items()})
    served.run({name: np.ones_like(each) for name, each in batch().items()})
    assert served._packing._form is None
    assert is_packed(served, batch(), monkeypatch)[0]


@pytest.mark.parametrize("head", ["mean", "first token"])
def test_by_default_a_call_that_names_only_the_pooled_output_is_packed(head):
    original, feed = encoder(head=head), batch()
    original.graph.output.append(onnx.helper.make_tensor_value_info("x2", onnx.TensorProto.FLOAT, ["B", "S", 32]))
    model, real = fused(original)[0], feed["mask"] == 1
    pooled, tokens = session(original).run(None, feed)
    served = Session(model, "cpu")
    assert relative_error(served.run(feed)["x2"], tokens) < 1e-5 and served._packing._parts is None
    assert relative_error(served.run(feed, "y")["y"], pooled) < 1e-5 and served._packing._parts
    both = Session(model, "cpu", skip_padding=True).run(feed)
    assert relative_error(both["y"], pooled) < 1e-5 and relative_error(both["x2"][real], tokens[real]) < 1e-5
    assert list(both) == ["y", "x2"] and not both["x2"][~real].any()
