"""Padding to buckets, on the CPU provider."""

import warnings

import numpy as np
import pytest

from amp_convert import InputError, Session, convert_model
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
    seen, run = [], session._loaded.plain.run
    monkeypatch.setattr(session._loaded.plain, "run", lambda n, feed: seen.append(feed["ids"].shape) or run(n, feed))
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
    assert seen == [(1, 8), (4, 8), (4, 8), (4, 32), (5, 32), (1, 33)]
    assert session.run(request(1, 3, real), "p")["p"].shape == (1, 3, 3)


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
def test_rounding_is_not_taken_for_a_change_and_hides_none(dtype):
    warnings.filterwarnings("ignore", "the CPU provider")
    session = Session(convert_model(encoder(), dtype=dtype, check=False), "cpu", buckets={"S": [16]})
    assert relative_error(session.run(request(2, 5))["y"], run_plain(encoder(), request(2, 5))["y"]) < 2e-2
    with pytest.raises(InputError, match="changes output"):  # A thousandth of each weight goes to the padding.
        Session(convert_model(encoder(fill=-7), dtype=dtype, check=False), "cpu", buckets={"S": [16]})


@pytest.mark.parametrize(
    ("body", "result", "reason"),
    [
        ("y = ReduceMean<axes=[1]>(x)", "float[B, 1, 4]", "changes output 'y'.*no input is a mask"),
        ("y = ReduceMax<axes=[1]>(x)", "float[B, 1, 4]", "changes output 'y'"),  # A repeated entry alone would pass.
        ("y = Gather<axis=1>(x, last)", "float[B, 4]", "changes output 'y'"),
        ("y = Concat<axis=1>(x, x)", "float[B, T, 4]", r"goes from \[3, 10, 4\] to \[3, 32, 4\]"),
        ("y = Slice(x, start, end, axis)", "float[B, T, 4]", "from size 1 to 16"),
        ("m = ReduceMean<axes=[1]>(x) s = Add(m, big) y = Greater(s, one)", "bool[B, 1, 4]", "'y' is made from"),
        ("s = Sub(x, big) y = Relu(s)", "float[B, S, 4]", "nothing can be shown"),
        ("y = RandomNormalLike(x)", "float[B, S, 4]", "RandomNormalLike"),
        ("s = Shape<start=1, end=2>(x) p = Slice(rows, start, s) y = Add(x, p)", "float[B, S, 4]", "at size 16"),
    ],
)
def test_padding_that_changes_anything_is_refused_with_the_reason(body, result, reason):
    weights = {"start": np.array([0]), "end": np.array([3]), "big": np.float32(9), "rows": (12, 4)}
    model = parse(f"g (float[B, S, 4] x) => ({result} y) {{ {body} }}", **weights, **CONSTANTS)
    with pytest.raises(InputError, match=f"'S' cannot be padded, since .*{reason}.*leave it out"):
        Session(model, "cpu", buckets={"S": [16]})


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"T": [8]}, "choose from B, S"),
        ({"S": []}, "whole"),
        ({"S": 8}, "list"),
        ({"S": [0]}, "above 0"),
        ([8], "name"),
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
