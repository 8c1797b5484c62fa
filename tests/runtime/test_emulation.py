import numpy as np
import pytest

from helpers import parse, run_emulated


def run(text, **feed):
    return run_emulated(parse(text), {name: np.float32(each) for name, each in feed.items()})["y"]


def test_an_overflow_that_the_cpu_provider_hides_shows():
    assert run("g (float16 x) => (float16 y) { s = Mul(x, x)  y = Div(s, x) }", x=300) == np.inf


@pytest.mark.parametrize(("to", "rounded"), [(10, 1.0009765625), (16, 1.0)])
def test_a_cast_pair_rounds(to, rounded):
    assert run(f"g (float x) => (float y) {{ h = Cast<to={to}>(x)  y = Cast<to=1>(h) }}", x=1.001) == rounded


@pytest.mark.parametrize(("to", "result"), [(11, "double"), (7, "int64"), (1, "float")])
def test_a_cast_out_of_16_bits_sees_the_rounded_value(to, result):
    assert (
        run(f"g (float16 x) => ({result} y) {{ s = Add(x, x)  t = Add(s, x)  y = Cast<to={to}>(t) }}", x=2047) == 6140
    )


def test_bf16_has_fp32s_range_and_few_digits():
    assert run("g (bfloat16[1,1] x) => (bfloat16[1,1] y) { y = MatMul(x, x) }", x=[[301]]) == 90112


def test_a_kernel_computes_in_fp32_inside():
    assert (
        run(
            "g (float16[1,2] x, float16[2,1] w) => (float16[1,1] y) { y = MatMul(x, w) }",
            x=[[300, 300]],
            w=[[300], [-299]],
        )
        == 300
    )


def test_bodies_round_too():
    text = """g (float16 x) => (float16 y) <int64 n = {8}> { y = Loop(n, "", x) <body = b (int64 i, bool c, float16 s)
        => (bool d, float16 t) <float16 one = {15360}> { d = Identity(c)  t = Add(s, one) }> }"""
    assert run(text, x=2044) == 2048


def test_sequences_and_contrib_ops_round():
    text = """g (float16[1] x) => (float16[1] y) <int64 first = {0}> {
        g = com.microsoft.BiasGelu(x, x)  s = SequenceConstruct(g)  y = SequenceAt(s, first) }"""
    assert run(text, x=[40000]) == np.inf
