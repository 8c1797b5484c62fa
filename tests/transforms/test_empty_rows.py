"""A query that keeps no key gives what it gives in the original."""

import numpy as np
import onnx
import pytest

from helpers import ROOT, convert, on_every_card, op_counts, parse, worst_error

f32 = np.float32
LEAST = np.finfo(f32).min
MASKING = {
    "product": "f = Cast<to=1>(keep)  n = Sub(one, f)  bias = Mul(n, fill)  m = Add(s, bias)  p = Softmax(m)",
    "added": "m = Add(s, keep)  p = Softmax(m)",
    "filled": "m = Where(keep, s, fill)  p = Softmax(m)",
    "guarded": "b = Where(keep, zero, fill)  m = Add(s, b)  r = Softmax(m)  bad = IsNaN(r)  p = Where(bad, zero, r)",
}
# The source of the keys, and the mask's axes.
KINDS = {
    "cross": ("context", "B,1,1,K"),
    "graph": ("x", "B,1,T,T"),
    "padded": ("x", "B,1,1,T"),
    "fed": ("context", "B,1,?,K"),
}
SIZES = {"B": 2, "T": 5, "K": 7, "1": 1}


def attention(kind, masking="product", fill=LEAST, scale=1.5):
    source, axes = KINDS[kind]
    dtype = "float" if masking == "added" else "bool"
    text = f"""g (float[B,T,16] x, float[B,K,16] context, {dtype}[{axes}] keep) => (float[B,T,16] y)
        <int64[4] heads = {{0, 0, 2, 8}}, int64[3] flat = {{0, 0, 16}}, float one = {{1}}, float zero = {{0}}> {{
        q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
        k0 = MatMul({source}, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm=[0,2,3,1]>(k1)
        v0 = MatMul({source}, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm=[0,2,1,3]>(v1)
        raw = MatMul(q, k)  s = Mul(raw, scale)  {MASKING[masking]}
        o = MatMul(p, v)  o1 = Transpose<perm=[0,2,1,3]>(o)  o2 = Reshape(o1, flat)  y = MatMul(o2, wo) }}"""
    weights = dict.fromkeys(("wq", "wk", "wv", "wo"), (16, 16))
    return parse(text, fill=f32(fill), scale=f32(scale), **weights)


def with_an_empty_row(kind):
    rng = np.random.default_rng(0)
    keep = rng.random([SIZES[axis] for axis in KINDS[kind][1].split(",")]) < 0.7
    keep[..., 0], keep[1, :, 0] = True, False
    return {"x": rng.standard_normal((2, 5, 16), f32), "context": rng.standard_normal((2, 7, 16), f32), "keep": keep}


def is_fused(model):
    return any("Attention" in name for name in op_counts(model))


@pytest.mark.parametrize("options", [{}, {"target": "onnx", "opset": 23}], ids=["cuda", "onnx"])
@pytest.mark.parametrize("kind", ["cross", "graph"])
@pytest.mark.parametrize(
    ("masking", "fill"),
    [("product", LEAST), ("product", -1e9), ("product", -1e4), ("filled", -1e4), ("guarded", -np.inf)],
)
def test_a_fused_attention_gives_the_same_for_an_empty_row(masking, fill, kind, options):
    result = convert(model := attention(kind, masking, fill), **options).model
    assert is_fused(result) and worst_error(model, result, with_an_empty_row(kind)) < 3e-3


@pytest.mark.parametrize("options", [{"fuse": False}, {"target": "migraphx"}], ids=["unfused", "migraphx"])
@pytest.mark.parametrize("fill", [LEAST, -1e4])
def test_the_check_mends_an_empty_row_of_an_attention_that_is_not_fused(fill, options):
    model, feed = attention("cross", fill=fill, scale=4), with_an_empty_row("cross")
    assert worst_error(model, convert(model, **options).model, feed) > 1e-2
    result = convert(model, check=True, data=feed, **options)
    assert result.plan.low_heavy_ops >= 4 and worst_error(model, result.model, feed) < 1e-2


@pytest.mark.parametrize("rows", [1, 5])
def test_a_fed_bias_that_may_be_broadcast_has_its_empty_rows_found(rows):
    model, feed = attention("fed", "added"), with_an_empty_row("cross")
    feed["keep"] = np.where(feed["keep"], f32(0), LEAST).repeat(rows, 2)
    result = convert(model).model
    assert is_fused(result) and worst_error(model, result, feed) < 3e-3


def test_self_attention_under_padding_pays_nothing_for_it():
    counts = op_counts(convert(attention("padded")).model)
    assert (counts["Attention"], counts["Greater"], counts["MatMul"]) == (1, 0, 1)


def test_a_classifier_stays_fused_and_is_right_on_a_sequence_that_is_all_padding():
    model, ids = onnx.load(ROOT / "models" / "tiny.onnx"), np.arange(27).reshape(3, 9)
    feed = {"input_ids": ids, "attention_mask": (np.arange(9) < np.array([[9], [4], [0]])).astype(np.int64)}
    result = convert(model, check=True, data=feed)
    assert op_counts(result.model)["Softmax"] == 0 and worst_error(model, result.model, feed) < 3e-3


@pytest.mark.dry_run
def test_it_runs_on_every_card(tmp_path):
    for kind, masking, fill in (("cross", "product", LEAST), ("graph", "guarded", -np.inf)):
        convert(attention(kind, masking, fill)).save(path := tmp_path / f"{kind}.onnx")
        found = on_every_card([path], {"feed": with_an_empty_row(kind)}, tmp_path)
        assert not any("unfused" in each["run"]["attention"] for each in found)
