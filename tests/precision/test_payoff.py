"""A region that would gain less than its Casts take stays fp32."""

import numpy as np
import pytest

from amp_convert import OpLists
from amp_convert.precision.cost import arithmetic
from graphs import prepared
from helpers import casts, convert, parse, precisions


def cell_in_a_loop(width=64, batch=1):
    state = f"float[{batch},{width}]"
    text = f"""g (float[T,{batch},{width}] x, {state} h0, int64 n) => ({state} y, {state} z) {{
        y, z = Loop(n, "", h0, h0) <body = b (int64 i, bool go, {state} h, {state} c) => (bool on, {state} h2, {state} c2) {{
            on = Identity(go)  step = Gather(x, i)  both = Concat<axis=1>(step, h)  m = MatMul(both, w)
            gi, gf, gg, go2 = Split<axis=1>(m)  si = Sigmoid(gi)  sf = Sigmoid(gf)  tg = Tanh(gg)  so = Sigmoid(go2)
            kept = Mul(sf, c)  new = Mul(si, tg)  c2 = Add(kept, new)  tc = Tanh(c2)  h2 = Mul(so, tc) }}> }}"""
    return parse(text, w=(2 * width, 4 * width))


def test_a_small_cell_in_a_loop_stays_fp32_and_says_why():
    result = convert(cell_in_a_loop())
    assert not casts(result.model) and "Nothing in this model gains from being 16-bit" in str(result)
    assert (result.plan.decisions["m"].rule, "its Casts" in result.plan.decisions["m"].reason) == ("cast-cost", True)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((256, 2048), {}),
        ((), {"lists_only": True}),
        ((), {"lists": OpLists.preset().move(lower_precision="MatMul")}),
        ((), {"target": "migraphx"}),
    ],
    ids=["large", "lists only", "chosen", "a compiler"],
)
def test_it_is_converted_where_it_gains_or_the_user_says_so(sizes, options):
    assert precisions(convert(cell_in_a_loop(*sizes), **options))["m"] == "fp16"


def test_a_small_region_beside_a_large_one_stays_fp32():
    text = """g (float[B,S,512] x) => (float[B,8] y) { big = MatMul(x, w)  e = Exp(big)  s = ReduceSum<keepdims=0>(e, axis)
        y = MatMul(s, v) }"""
    found = precisions(convert(parse(text, w=(512, 512), v=(512, 8), axis=np.int64([1]))))
    assert (found["big"], found["y"]) == ("fp16", "fp32")


def test_many_small_regions_stay_fp32():
    steps = " ".join(f"m{n} = MatMul(x{n}, w)  x{n + 1} = Reciprocal(m{n})" for n in range(20))
    assert not casts(convert(parse(f"g (float[4,8] x0) => (float[4,8] x20) {{ {steps} }}", w=(8, 8))).model)


def test_a_model_too_small_to_gain_is_converted_and_says_so():
    for width, is_too_small in ((8, True), (2048, False)):
        result = convert(
            parse(f"g (float[B,{width}] x) => (float[B,{width}] y) {{ y = MatMul(x, w) }}", w=(width, width))
        )
        assert (precisions(result)["y"], "too small to repay" in str(result)) == ("fp16", is_too_small)


@pytest.mark.parametrize(("rows", "expected"), [(4, ["h", "x"]), (1 << 16, ["a_fp16", "b_fp16", "c_fp16", "x"])])
def test_a_small_fork_at_the_end_of_a_region_comes_after_one_cast(rows, expected):
    result = f"float[{rows},64]"
    text = f"""g ({result} x) => ({result} a, {result} b, {result} c) {{
        h = MatMul(x, w)  a = Sigmoid(h)  b = Tanh(h)  n = Mul(a, b)  m = Mul(n, h)  k = Mul(m, a)  l = Add(k, b)  c = Mul(l, h) }}"""
    assert casts(convert(parse(text, w=(64, 64))).model) == expected


def around_an_island(first=16, last=4, rows="2", middle=16):
    text = f"g (float[{rows},{first}] x) => (float[{rows},{last}] y) {{ h = MatMul(x, w)  e = CumSum(h, axis)  y = MatMul(e, v) }}"
    return parse(text, w=(first, middle), v=(middle, last), axis=np.int64(1))


def test_a_small_model_goes_back_to_fp32_where_more_casts_would_cost_launches(tmp_path):
    model = around_an_island()
    result = convert(model, check=True)
    assert (casts(result.model), result.check.status) == (["h", "x"], "passed")
    assert "more launches" in result.plan.decisions["y"].reason
    result.save_plan(tmp_path / "plan.json")
    assert casts(convert(model, plan=tmp_path / "plan.json").model) == ["h", "x"]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((4, 16), {}),
        ((16, 4, "B"), {}),
        ((), {"lists": OpLists.preset().move(lower_precision="MatMul")}),
        ((), {"io_dtype": "low"}),
        ((), {"target": "migraphx"}),
    ],
    ids=["most of the arithmetic", "may gain on a larger batch", "chosen", "16-bit output", "a compiler"],
)
def test_its_last_layer_stays_16_bit_where_it_counts_or_the_user_says_so(sizes, options):
    assert precisions(convert(around_an_island(*sizes), check=True, **options))["y"] == "fp16"


@pytest.mark.parametrize(("width", "expected"), [(8, ["h", "x"]), (2048, ["k", "m", "q", "x"])])
def test_products_that_fp32_sums_surround_go_back_too_unless_they_repay_their_casts(width, expected):
    text = f"""g (float[64,{width}] x) => (float[64,{width}] y) {{
        h = MatMul(x, w)  q = Relu(h)  k = Sigmoid(h)  t = Transpose(k)  kv = MatMul(t, h)  m = MatMul(q, kv)
        a = CumSum(q, axis)  b = CumSum(k, axis)  y = Sum(a, b, m) }}"""
    assert sorted(casts(convert(parse(text, w=(width, width), axis=np.int64(0))).model)) == expected


def test_an_einsum_does_the_arithmetic_of_the_product_that_it_spells():
    text = """g (float[4,100] x) => (float[4,100] y, float[100,4] z) {
        y = Einsum<equation="dn,de->en">(x, w)  t = Transpose(x)  z = MatMul(t, w) }"""
    assert arithmetic(prepared(parse(text, w=(4, 4))), {}) == {"y": 1600, "z": 1600}
