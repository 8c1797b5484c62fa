import numpy as np
import pytest

from amp_convert.files.load import load
from amp_convert.precision.rescale import apply_scales
from amp_convert.transforms.normalise import normalise
from helpers import convert, in_fp32, op_counts, parse, weights_of, worst_error

RNG = np.random.default_rng(2)
WEIGHTS = {
    "loud": np.float32(RNG.standard_normal((16, 16)) * 60),
    "quiet": np.float32(RNG.standard_normal((16, 16)) / 300),
    "bias": np.float32(RNG.standard_normal(16) * 1e5),
    "table": np.float32(RNG.standard_normal((16, 16))),
    "w": (16, 16),
    "g": (16,),
    "eps": np.float32(1e8),
    "gain": np.float32(400),
}
RMS = "sq = Mul(r, r)  v = ReduceMean<axes=[-1]>(sq)  e = Add(v, eps)  sd = Sqrt(e)  n = Div(r, sd)"
START = "x = Gather(table, ids)  h = MatMul(x, loud)"


def graph(body):
    return parse(f"g (int64[8] ids) => (float[8,16] y) {{ {START}  {body} }}", **WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(f"f = MatMul(h, loud)  r = Add(x, f)  {RMS}  y = MatMul(n, w)", id="residual stream"),
        pytest.param("f = Gemm(h, loud, bias)  r = Add(x, f)  y = LayerNormalization<epsilon=1e9>(r, g, g)", id="bias"),
        pytest.param("f = MatMul(h, loud)  a = Relu(f)  y = MatMul(a, quiet)", id="linear reader"),
        pytest.param("t = Transpose(loud)  f = MatMul(h, t)  u = Transpose(quiet)  y = MatMul(f, u)", id="transposed"),
        pytest.param("s = Abs(h)  k = Softsign(s)  a = Mul(h, gain)  m = Mul(k, a)  y = MatMul(m, quiet)", id="gate"),
        pytest.param(
            "k = com.microsoft.Gelu(h)  l = MatMul(w, loud)  u = MatMul(x, l)  m = Mul(u, k)  y = MatMul(m, quiet)",
            id="product",
        ),
    ],
)
def test_an_overflow_is_scaled_away_exactly_and_at_no_cost(body):
    model = graph(body)
    result, static = convert(model, check=True, fuse=False), convert(model, fuse=False)
    unscaled = convert(model, lists_only=True)
    assert result.plan.scales and not in_fp32(result)
    assert op_counts(result.model).total() <= op_counts(static.model).total()
    assert in_fp32(unscaled) or not worst_error(model, unscaled.model, {"ids": np.arange(8)}) < 1
    assert all(worst_error(model, each.model, {"ids": np.arange(8)}) < 3e-3 for each in (result, static))


def test_scaling_is_exact_in_fp32():
    model = graph("f = Gemm(h, loud, bias)  r = Add(x, f)  y = LayerNormalization<epsilon=1e9>(r, g, g)")
    scaled = load(model)
    normalise(scaled)
    apply_scales(scaled, convert(model, check=True).plan.scales)
    assert worst_error(model, scaled) < 1e-7


@pytest.mark.parametrize(
    "output_layer",
    [
        "t = Transpose(table)  y = MatMul(n, t)",
        "y = Gemm<transB=1>(n, table)",
        "i = Neg(ids)  z = Gather(table, i)  k = LayerNormalization(z, g)  y = Add(n, k)",
    ],
)
def test_a_tied_table_is_still_stored_once(output_layer):
    table = np.float32(RNG.standard_normal((16, 16)))
    text = (
        f"g (int64[8] ids) => (float[8,16] y) {{ {START}  f = MatMul(h, loud)  r = Add(x, f)  {RMS}  {output_layer} }}"
    )
    model = parse(text, **WEIGHTS | {"table": table})
    result = convert(model, check=True)
    assert len([name for name in weights_of(result.model) if "table" in name]) == 1
    assert worst_error(model, result.model) < 3e-3


@pytest.mark.parametrize("reader", ["y = Identity(f)", "y = Softsign(f)"])
def test_where_no_constant_can_cancel_the_factor_the_smallest_region_stays_fp32(reader):
    result = convert(graph(f"f = MatMul(h, loud)  {reader}"), check=True)
    assert not result.plan.scales and in_fp32(result) <= {"f", "y"} and result.check.status == "passed"


def test_an_excluded_node_keeps_its_values():
    result = convert(graph("f = MatMul(h, loud)  a = Relu(f)  y = MatMul(a, quiet)"), check=True, exclude="a")
    assert "a" not in result.plan.scales and result.check.status == "passed"
