"""Models with a Loop or a Scan: their states, their ends and their share of the arithmetic."""

import numpy as np
import pytest

from helpers import convert, parse, precisions, worst_error

LAYERS = "a = MatMul(h, wide)  r = Relu(a)  f = MatMul(r, narrow)  next = Tanh(f)"
WEIGHTS = {"w": (256, 256), "wide": (256, 1024), "narrow": (1024, 256), "most": np.array(100), "yes": np.array(True)}


def loop(end, result):
    text = f"""g (float[64,256] x) => (float[T,64,256] y) {{
        last, steps = Loop<body = b (int64 i, bool c, float[64,256] h) => (bool more, float[64,256] next, float[64,256] o)
            {{ {LAYERS}  o = Identity(next)  {end} }}>(most, yes, x)
        {result}  y = MatMul(z, w) }}"""
    return parse(text, **WEIGHTS, least=np.float32(0.01), first=np.array([0]))


@pytest.mark.parametrize(("result", "holds"), [("z = Identity(steps)", True), ("z = Unsqueeze(last, first)", False)])
def test_a_loop_with_a_limit_converges_in_fp32_if_its_steps_show(result, holds):
    model = loop("d = Sub(next, h)  m = ReduceMax<keepdims=0>(d)  more = Greater(m, least)", result)
    assert (convert(model).plan.decisions["a"].rule == "convergence") == holds


def test_a_body_counts_for_each_of_its_steps():
    result = convert(loop("more = Identity(c)", "z = Identity(steps)"), exclude=["a", "f"], check=True)
    assert precisions(result)["y"] == "fp16" and "11.1% of the arithmetic" in str(result)


@pytest.mark.parametrize("inputs", ["float[T,B,256] x, float[B,256] h0", "float[B,256] h0, float[T,B,256] x"])
def test_the_sequence_of_a_scan_is_not_fed_back_as_its_state(inputs):
    text = f"""g ({inputs}) => (float[T,B,256] y, float[B,256] end) {{ p = MatMul(x, w)
        last, steps = Scan<num_scan_inputs=1, body = b (float[B,256] h, float[B,256] e) => (float[B,256] n, float[B,256] o)
            {{ a = MatMul(h, u)  s = Add(a, e)  n = Tanh(s)  o = Identity(n) }}>(h0, p)
        y = MatMul(steps, v)  end = MatMul(last, v) }}"""
    rng = np.random.default_rng(0)
    model = parse(text, w=(256, 256), v=(256, 256), u=rng.standard_normal((256, 256), np.float32) * 0.035)
    result = convert(model, check=True)
    assert precisions(result)["y"] == "fp16" and worst_error(model, result.model) < 2e-3
