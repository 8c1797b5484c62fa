"""cuBLAS may cut a deep sum into parts, and join those in 16 bits."""

import numpy as np
import pytest

from helpers import convert, in_fp32, parse, relative_error, run_emulated, worst_error

f16, f32 = np.float16, np.float32
RNG = np.random.default_rng(0)
HALVES = np.repeat(f32([1, -1]), 4096)[:, None]


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("call", "form"),
    [("MatMul(x, w)", HALVES), ("MatMul(x, w)", HALVES[:, 0]), ("Gemm<transB=1>(x, w, zero)", HALVES.T)],
    ids=["matrix", "vector", "Gemm"],
)
def test_the_parts_are_rounded(call, form, opset):
    x = f16(RNG.uniform(1, 2, (5, 8192)))
    model = parse(f"g (float16[5,8192] x) => (float16[] y) {{ y = {call} }}", opset, w=f16(form), zero=f16([0]))
    terms, expected = x.astype(np.float64) * HALVES.T, f16(0)
    for part in np.split(terms, 8, axis=1):
        expected = expected + f16(part.sum(1))
    assert np.array_equal(run_emulated(model, {"x": f32(x)})["y"].ravel(), expected)
    assert relative_error(expected, terms.sum(1)) > 1e-2


@pytest.mark.parametrize(("last", "held"), [(HALVES / 64, {"y"}), ((8192, 1), set())], ids=["two means", "random"])
def test_only_a_product_whose_parts_cancel_stays_fp32(last, held):
    text = """g (float[32,256] x) => (float[32,1] y) {
        h = MatMul(x, w)  s = Sigmoid(h)  y = MatMul(s, last) }"""
    model = parse(text, w=f32(RNG.normal(0, 0.01, (256, 8192))), last=last)
    result = convert(model, check=True)
    assert in_fp32(result) == held and worst_error(model, result.model) < 1e-2
