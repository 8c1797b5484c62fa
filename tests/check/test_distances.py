"""An anomaly score is large on generated samples, and cancels to nearly nothing on real ones."""

import numpy as np
import pytest

from amp_convert import ToleranceError
from helpers import convert, in_fp32, parse

BASIS = np.linalg.qr(np.random.default_rng(0).standard_normal((32, 4)))[0].astype(np.float32)
WEIGHTS = {
    "down": BASIS,
    "up": BASIS.T,
    "other": (32, 32),
    "third": (32, 32),
    "centre": (32,),
    "centres": (5, 1, 32),
    "two": np.float32(2),
    "one": np.float32(1),
    "last": np.array([-1]),
}
SCORES = {
    "reconstruction": "d = Sub(r, x)  s = Pow(d, two)  y = ReduceMean<axes=[-1]>(s)",
    "scaled": "d = Sub(r, x)  e = Sub(r, x)  a = Div(d, centre)  s = Mul(a, e)  y = ReduceMean<axes=[-1]>(s)",
    "covariance": "d = Sub(r, x)  a = MatMul(d, other)  s = Mul(a, d)  y = ReduceMean<axes=[-1]>(s)",
    "cosine": """a = LpNormalization(r)  b = LpNormalization(x)  m = Mul(a, b)  c = ReduceSum(m, last)
        y = Sub(one, c)""",
    "in a branch": """d = Sub(r, x)  top = ReduceMax<keepdims=0>(x)  is_large = Greater(top, one)
        y = If(is_large) <then_branch = a () => (float[B,1] ya) { ya = ReduceL2<axes=[-1]>(d) },
            else_branch = b () => (float[B,1] yb) { yb = ReduceL1<axes=[-1]>(d) }>""",
    "relative": "d = Sub(r, x)  a = Abs(x)  b = Add(a, one)  q = Div(d, b)  y = ReduceL2<axes=[-1]>(q)",
    "squashed": "d = Sub(r, x)  s = ReduceL2<axes=[-1]>(d)  n = Neg(s)  e = Exp(n)  y = Sub(one, e)",
    "centre": "d = Sub(centre, r)  y = ReduceL2<axes=[-1]>(d)",
    "second network": "t = MatMul(x, other)  d = Sub(r, t)  s = Mul(d, d)  m = ReduceMax<axes=[-1]>(s)  y = Sqrt(m)",
}


def scorer(body, inputs="", outputs="float[B,1] y"):
    return parse(
        f"g (float[B,32] x{inputs}) => ({outputs}) {{ h = MatMul(x, down)  r = MatMul(h, up)  {body} }}", **WEIGHTS
    )


@pytest.mark.parametrize("outputs", ["float[B,1] y", "float[B,1] y, float[B,32] r"])
@pytest.mark.parametrize("kind", SCORES)
def test_generated_samples_do_not_judge_it(kind, outputs):
    with pytest.raises(ToleranceError, match=r"'y' is a distance.*give data="):
        convert(scorer(SCORES[kind], outputs=outputs), check=True)


def test_real_samples_do():
    rng, model = np.random.default_rng(1), scorer(SCORES["reconstruction"])
    clean, noise = rng.standard_normal((64, 4)) @ BASIS.T * 3, rng.standard_normal((64, 32))
    result = convert(model, check=True, data=[{"x": clean + noise / 10}])
    assert result.check.status == "passed" and not in_fp32(result) & {"h", "r"}
    with pytest.raises(ToleranceError, match="is off by"):
        convert(model, check=True, data=[{"x": clean + noise / 1000}])


@pytest.mark.parametrize(
    ("body", "inputs", "outputs"),
    [
        ("d = Sub(r, centres)  y = ReduceL2<axes=[-1]>(d)", "", "float[5,B,1] y"),
        ("d = Sub(r, target)  y = ReduceL2<axes=[-1]>(d)", ", float[B,32] target", "float[B,1] y"),
        ("m = ReduceMean<axes=[-1]>(r)  d = Sub(r, m)  y = ReduceL2<axes=[-1]>(d)", "", "float[B,1] y"),
        ("d = Sub(r, x)  a = Abs(d)  y = MatMul(a, other)", "", "float[B,32] y"),
        ("d = Sub(r, centre)  a = MatMul(d, other)  s = Mul(a, d)  y = ReduceSum(s, last)", "", "float[B,1] y"),
        ("d = Sub(r, x)  a = Abs(d)  g = Sigmoid(a)  y = Mul(g, r)", "", "float[B,32] y"),
        ("a = MatMul(r, other)  b = MatMul(r, third)  d = Sub(a, b)  y = Abs(d)", "", "float[B,32] y"),
    ],
    ids=["many centres", "another input", "a deviation", "features", "a mean", "a gate", "two heads"],
)
def test_other_distances_need_no_data(body, inputs, outputs):
    assert convert(scorer(body, inputs, outputs), check=True).check.status == "passed"
