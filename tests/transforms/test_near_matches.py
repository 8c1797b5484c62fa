"""Graphs on which a rewrite almost holds, or whose sizes are not what onnx says. No check is there to catch a miss."""

import numpy as np
import pytest

from amp_convert import InputError
from helpers import convert, op_counts, parse, relative_error, run_emulated, run_plain

f32 = np.float32
RESIZED = "float[1,4,10,10] x) => (float[N,C,H,W] y) { h = Conv(x, kernel)"
MEAN = "size = Shape<start=2>(r)  count = ReduceProd(size)  n = Cast<to=1>(count)  t = Relu(r)  y = Div(t, n)"
ROWS = "float[N,8] x) => (float[1,N,8] y) {"
SPREAD = "m = ReduceMean<axes=[-1]>(s)  e = Add(m, eps)"
PROJECTED = "float[B,H,K,8] x) => (float[B,H,K,8] y) { h = MatMul(x, w)"
# The graph, from its first input on, the shapes of the inputs that it is run on, and its opset.
CASES = {
    "10 x 0.7 is 7": (f'{RESIZED}  r = Resize<mode="linear">(h, "", shrink)  {MEAN}', [(1, 4, 10, 10)], 17),
    "an aspect ratio with negative axes": (
        f"""{RESIZED.replace("10]", "20]")}
        r = Resize<axes=[-2,-1], keep_aspect_ratio_policy="not_larger">(h, "", "", box)  {MEAN}""",
        [(1, 4, 10, 20)],
        19,
    ),
    "an output padding that is dropped": (
        f"""{RESIZED}
        r = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2], output_padding=[1,1]>(h, wide)  {MEAN}""",
        [(1, 4, 10, 10)],
        17,
    ),
    "axes whose product alone is the same": (
        "float[N,M,8] x, float[N,M,8] z) => (float[A,B,8] y) { h = MatMul(x, w)  s = Shape(z)  r = Reshape(h, s)  y = Relu(r)",
        [(2, 3, 8), (3, 2, 8)],
        17,
    ),
    "a square that adds an axis": (f"{ROWS} s = Pow(x, two3)  {SPREAD}  r = Sqrt(e)  y = Div(x, r)", [(3, 8)], 17),
    "a root that adds an axis": (f"{ROWS} s = Mul(x, x)  {SPREAD}  r = Pow(e, half3)  y = Div(x, r)", [(3, 8)], 17),
    "a reciprocal that adds an axis": (
        f"{ROWS} s = Mul(x, x)  {SPREAD}  r = Sqrt(e)  i = Div(one3, r)  y = Mul(x, i)",
        [(3, 8)],
        17,
    ),
    "a hard sigmoid of a scalar that gains an axis": (
        "float x) => (float[1] y) { a = Add(x, three1)  c = Clip(a, zero, six)  y = Div(c, six)",
        [()],
        17,
    ),
    "a skip norm with an empty axis": (
        f"{PROJECTED}  s = Add(h, x)  y = LayerNormalization(s, g, g)",
        [(2, 0, 3, 8)],
        17,
    ),
    "a unit length with an empty axis": (
        f"{PROJECTED}  s = ReduceL2<axes=[2,3]>(h)  e = Max(s, eps)  y = Div(h, e)",
        [(2, 0, 3, 8)],
        17,
    ),
    "a slice that is clipped to one row": (
        """float[B,S,8] x) => (float[B,S,8] y) { h = MatMul(x, w)  n = Shape<start=1, end=2>(x)  end = Add(n, start)
        p = Slice(table, start, end, axis)  s = Add(h, p)  y = LayerNormalization(s, g, g)""",
        [(2, 4, 8)],
        17,
    ),
    "an output with a traced size": (
        f"""float[B,8,S] x) => (float[B,8,4] h, float[B,8,S] y) {{
        h = MatMul(w, x)  s = Mul(h, h)  {SPREAD}  r = Sqrt(e)  y = Div(h, r)""",
        [(1, 8, 8)],
        17,
    ),
}
WEIGHTS = {"w": (8, 8), "g": (8,), "kernel": (4, 4, 1, 1), "wide": (4, 4, 3, 3), "table": (1, 4, 8)}
WEIGHTS |= {"shrink": f32([1, 1, 0.7, 0.7]), "box": np.array([8, 8]), "start": np.array([3]), "axis": np.array([1])}
WEIGHTS |= {"one3": f32([[[1]]]), "two3": f32([[[2]]]), "half3": f32([[[0.5]]]), "three1": f32([3])}
WEIGHTS |= {"eps": f32(1e-5), "zero": f32(0), "six": f32(6)}


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_the_originals(name):
    (text, shapes, opset), rng = CASES[name], np.random.default_rng(0)
    model = parse(f"main ({text} }}", opset, 9, **WEIGHTS)
    feed = {each.name: rng.standard_normal(shape, f32) for each, shape in zip(model.graph.input, shapes, strict=True)}
    result = convert(model).model
    actual, wanted = run_emulated(result, feed)["y"], run_plain(model, feed)["y"]
    assert actual.shape == wanted.shape and relative_error(actual, wanted) < 5e-3
    assert [each.type for each in result.graph.output] == [each.type for each in model.graph.output]


def test_a_tied_output_matrix_takes_an_empty_sequence():
    table = np.random.default_rng(0).standard_normal((64, 32), f32)
    text = "g (int64[B,S] ids) => (float[B,S,64] y) { e = Gather(table, ids)  h = Tanh(e)  y = MatMul(h, turned) }"
    result = convert(parse(text, table=table, turned=table.T.copy())).model
    assert op_counts(result)["Gemm"] and run_emulated(result, {"ids": np.ones((2, 0), int)})["y"].shape == (2, 0, 64)


def test_a_gated_gelu_of_rank_4_takes_an_empty_batch():
    text = """g (float[B,H,S,8] x) => (float[B,H,S,1280] y) { h = MatMul(x, w)  s = Add(h, bias)
        a, b = Split<axis=-1, num_outputs=2>(s)  gate = Gelu(b)  y = Mul(a, gate) }"""
    result = convert(parse(text, 20, 10, w=(8, 2560), bias=(2560,))).model
    assert op_counts(result)["BiasSplitGelu"]
    assert run_emulated(result, {"x": np.ones((0, 3, 2, 8), f32)})["y"].shape == (0, 3, 2, 1280)


def test_a_weight_that_is_compared_exactly_keeps_its_digits():
    table = np.random.default_rng(0).standard_normal((32, 16), f32)
    model = parse("g (float[32,16] x) => (float[32,16] y) { e = Equal(x, table)  y = Cast<to=1>(e) }", table=table)
    assert run_plain(convert(model, weights_only=True).model, {"x": table})["y"].all()


def test_a_16_bit_number_that_is_compared_exactly_is_widened_as_it_is():
    sixth = np.float16(1 / 6)
    text = "g (float16[8,8] x) => (float16[8,8] y) { h = MatMul(x, w)  e = Equal(x, sixth)  y = Where(e, sixth, h) }"
    result = convert(parse(text, w=np.ones((8, 8), np.float16), sixth=sixth), weights_only=True).model
    assert relative_error(run_emulated(result, {"x": np.full((8, 8), sixth, f32)})["y"], np.full((8, 8), sixth)) < 1e-3


def test_bf16_is_not_written_at_an_opset_that_lacks_it():
    text = "g (float[4,64] x) => (float[4,64] y) { h = MatMul(x, w)  d, unread = Dropout(h)  y = MatMul(d, w) }"
    model = parse(text, 9, w=(64, 64))
    assert not op_counts(convert(model, dtype="bf16", target="onnx").model)["Cast"]
    with pytest.raises(InputError, match="opset 9 has no bf16 inputs or outputs"):
        convert(model, dtype="bf16", io_dtype="low")
