"""A target says how its 16-bit kernels compute: the emulation rounds there, and what is not safe stays fp32.

Each expected value is worked out in numpy's own float16, step by step as the kernel does it.
"""

from dataclasses import replace

import numpy as np
import pytest
from onnx import load_model
from onnx.parser import parse_model

from amp_convert import verify_model
from amp_convert.ops.base import OPS
from amp_convert.ops.shaders import MODELS
from amp_convert.targets import TARGETS
from helpers import (
    CASES,
    ROOT,
    convert,
    in_fp32,
    op_counts,
    parse,
    relative_error,
    run_emulated,
    run_plain,
    worst_error,
)

f16, f32 = np.float16, np.float32
RNG = np.random.default_rng(0)


def on_the_kernel(call, x, opset=18, **weights):
    """The emulated result of an fp16 node that reads `x`."""
    text = f"g (float16[{','.join('?' * x.ndim)}] x) => (float16[] y) {{ y = {call} }}"
    return run_emulated(parse(text, opset, **weights), {"x": f16(x).astype(f32)})["y"]


def between_layers(nodes, opset=18, **weights):
    return parse(
        f"g (float[n,16] x) => (float[n,16] y) {{ h = MatMul(x, w)  {nodes}  y = MatMul(a, w) }}",
        opset,
        w=(16, 16),
        **weights,
    )


def test_elu_rounds_its_exponential():
    x = f16(np.linspace(-0.003, 0.003, 25))
    expected = np.where(x > 0, x, f16(np.exp(f32(x))) - f16(1))
    assert np.array_equal(on_the_kernel("Elu(x)", x), expected) and relative_error(expected, np.expm1(f32(x))) > 1e-2


@pytest.mark.parametrize("call", ["com.microsoft.BiasGelu(x, b)", "com.microsoft.Gelu(x)"])
def test_gelu_rounds_its_erf_and_so_loses_the_tail(call):
    assert not on_the_kernel(call, np.full((1, 2), -4), b=np.zeros(2, f16)).any()


def test_a_layer_that_lives_in_the_tail_of_gelu_keeps_it_in_fp32():
    text = "g (float[n,64] x) => (float[n,64] y) { h = MatMul(x, u)  s = Add(h, b)  a = Gelu(s)  y = MatMul(a, v) }"
    u, v = f32(RNG.normal(0, 1 / 32, (64, 64))), f32(RNG.normal(0, 30, (64, 64)))
    assert "a" in in_fp32(convert(parse(text, 20, u=u, v=v, b=np.full(64, -3.5, f32)), check=True))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "com.microsoft.NhwcConv"])
def test_a_convolution_rounds_its_sum_before_the_bias(op):
    shape = (1, 1, 1, 2) if "Nhwc" in op else (1, 2, 1, 1)
    w = np.ones((2, 1, 1, 1) if op == "ConvTranspose" else shape, f16)
    assert on_the_kernel(f"{op}(x, w, b)", np.reshape([2048, 0.5], shape), w=w, b=f16([-2048])) == 0


def test_so_does_a_deformable_one():
    weights = {"w": np.ones((1, 2, 1, 1), f16), "offsets": np.zeros((1, 2, 1, 1), f16), "b": f16([-2048])}
    assert on_the_kernel("DeformConv(x, w, offsets, b)", np.reshape([2048, 0.5], (1, 2, 1, 1)), 19, **weights) == 0


@pytest.mark.parametrize(
    ("call", "opset"), [('Upsample<mode="{}">(x, scales)', 9), ('Upsample<mode="{}", scales=[1.0,1.0,8.0,8.0]>(x)', 7)]
)
@pytest.mark.parametrize(
    ("mode", "step", "is_finite"), [("linear", 5000, True), ("linear", 12000, False), ("nearest", 12000, True)]
)
def test_a_linear_upsample_multiplies_a_step_by_its_scale(call, opset, mode, step, is_finite):
    found = on_the_kernel(call.format(mode), np.reshape([0, step], (1, 1, 1, 2)), opset, scales=f32([1, 1, 8, 8]))
    assert np.isfinite(found).all() == is_finite


def test_a_factor_after_a_convolution_is_rounded_into_its_weights():
    text = "g (float16[1,1,1,1] x) => (float16[1,1,1,1] y) { h = Conv(x, w)  y = Mul(h, factor) }"
    model = parse(text, w=np.full((1, 1, 1, 1), 1e-4, f16), factor=f16(1e-4))
    assert run_emulated(model, {"x": np.full((1, 1, 1, 1), 6e4, f16)})["y"] == 0


def test_a_silu_in_plain_ops_loses_its_tail_as_the_quick_gelu_that_the_runtime_makes_of_it():
    text = "g (float16[1] x) => (float16[1] y) { h = Neg(x)  s = Sigmoid(h)  y = Mul(h, s) }"
    assert run_emulated(parse(text), {"x": f16([10])})["y"] == 0


def test_gemm_rounds_its_factor():
    found = on_the_kernel("Gemm<alpha=4e-8>(x, w)", np.full((1, 1), 1024), w=np.full((1, 1), 1024, f16))
    assert found == 2.0**-24 * 1024**2


@pytest.mark.parametrize(("op", "shape"), [("ScatterElements", (-1,)), ("ScatterND", (-1, 1))])
def test_a_scatter_rounds_after_each_update(op, shape):
    updates, places = f16(RNG.random(3000) + 1), RNG.choice(3, 3000, p=[0.9, 0.1, 0])
    np.add.at(expected := np.ones(3, f16), places, updates)
    found = on_the_kernel(
        f'{op}<reduction="add">(start, places, x)', updates, start=np.ones(3, f16), places=places.reshape(shape)
    )
    assert np.array_equal(found, expected) and expected[0] != f16(1 + f32(updates)[places == 0].sum())


@pytest.mark.parametrize(("equation", "is_low"), [("ij,jk->ik", True), ("ij,jk", True), ("ij,kl->il", False)])
def test_an_einsum_that_sums_one_operand_alone_stays_fp32(equation, is_low):
    result = convert(between_layers(f'a = Einsum<equation="{equation}">(h, w)'))
    assert result.plan.decisions["a"].is_low == is_low


def test_einsum_stores_the_product_of_its_first_two_operands():
    weights = {"large": np.full((2, 2), 200, f16), "small": np.full((2, 2), 2**-10, f16)}
    x = np.full((2, 2), 200)
    assert np.isinf(on_the_kernel('Einsum<equation="ij,jk,kl->il">(x, large, small)', x, **weights)).all()
    assert (on_the_kernel('Einsum<equation="ij,jk,kl->il">(x, small, large)', x, **weights) == 156.25).all()


def test_instance_norm_stores_its_variance_only_for_a_batch():
    x, call = np.tile([-512, 512], (2, 1, 4)), "InstanceNormalization(x, one, zero)"
    weights = {"one": np.ones(1, f16), "zero": np.zeros(1, f16)}
    assert np.array_equal(on_the_kernel(call, x[:1], **weights), x[:1] / 512)
    assert not on_the_kernel(call, x, **weights).any()


def test_a_recurrence_rounds_its_state():
    # The gates are i, o, f, c. Each step adds 2^-12 to the cell, which is half a step of fp16 from 0.5 on.
    bias = f16([[-np.log(4095), 20, 20, 20, 0, 0, 0, 0]])
    call, zeros = "LSTM<hidden_size=1>(x, w, w, b)", np.zeros((1, 4, 1), f16)
    assert on_the_kernel(call, np.zeros((4096, 1, 1)), w=zeros, b=bias)[-1] == f16(np.tanh(0.5))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM<", 4), ("GRU<linear_before_reset=1, ", 3), ("RNN<", 1)])
def test_the_model_of_a_recurrence_computes_that_recurrence(op, gates, direction):
    ways = 2 if direction == "bidirectional" else 1
    weights = {
        name: f32(RNG.normal(0, 0.4, (ways, *shape)))
        for name, shape in dict(w=(4 * gates, 3), r=(4 * gates, 4), b=(8 * gates,)).items()
    }
    call = f'{op}hidden_size=4, direction="{direction}">(x, w, r, b, lengths)'
    text = f"g (float[5,2,3] x) => (float[5,{ways},2,4] y, float[{ways},2,4] last) {{ y, last = {call} }}"
    model = parse(text, lengths=np.int32([5, 3]), **weights)
    result = convert(model, target_dtype_ops=[op.partition("<")[0]])
    assert not in_fp32(result) and 0 < worst_error(model, result.model) < 3e-3


@pytest.mark.parametrize("target", TARGETS)
def test_each_modelled_op_has_a_model(target):
    modelled = [name for name, each in TARGETS[target].arithmetic.items() if each.is_modelled and not each.model]
    assert {each.model for each in TARGETS[target].arithmetic.values()} <= {"", *MODELS}
    assert modelled and all(OPS[name].emulate or not OPS[name].runs_on_cpu for name in modelled)


def test_an_op_that_the_target_says_nothing_of_stays_fp32(monkeypatch):
    model = between_layers("a = Tanh(h)")
    low = convert(model)
    assert not in_fp32(low)
    known = {name: each for name, each in TARGETS["cuda"].arithmetic.items() if name != "Tanh"}
    monkeypatch.setitem(TARGETS, "cuda", replace(TARGETS["cuda"], arithmetic=known))
    result = convert(model)
    assert in_fp32(result) == {"a"} and "not known how its fp16 kernel rounds" in result.plan.decisions["a"].reason
    verdict = verify_model(model, low.model)
    assert verdict.status == "unchecked" and "16-bit Tanh is not emulated" in verdict.why


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", ["Elu", "Selu"])
def test_quiet_inputs_are_right_with_no_sample_of_them(op, target):
    model = between_layers(f"a = {op}(h)")
    result = convert(model, target=target)
    assert (
        in_fp32(result) == {"a"} and worst_error(model, result.model, {"x": f32(RNG.normal(0, 2e-3, (8, 16)))}) < 2e-3
    )


@pytest.mark.parametrize("nodes", ["e = Elu(h)  a = Add(e, one)", "n = LayerNormalization(h, g)  a = Elu(n)"])
def test_an_elu_whose_small_values_do_not_count_is_16_bit(nodes):
    assert not in_fp32(convert(between_layers(nodes, one=f32(1), g=(16,))))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max"])
@pytest.mark.parametrize(("op", "shape"), [("ScatterElements", (1, 16)), ("ScatterND", (1, 1))])
def test_a_result_with_a_scatter_runs_on_the_cpu_provider(op, shape, reduction):
    model = between_layers(
        f'r = Gather(h, row)  a = {op}<reduction="{reduction}">(h, places, r)',
        row=np.array([1]),
        places=np.zeros(shape, np.int64),
    )
    result, feed = convert(model), {"x": RNG.standard_normal((4, 16), f32)}
    assert ("a" in in_fp32(result), result.plan.low_heavy_ops) == (reduction != "none", 2)
    assert relative_error(run_plain(result.model, feed)["y"], run_plain(model, feed)["y"]) < 3e-3


@pytest.mark.parametrize("equation", ["ij,jk,kl->il", "...j,jk,kl->...l", "ij,jk,kl", "ij,jk,ml->il"])
def test_an_einsum_of_three_becomes_two(equation):
    model = between_layers(f'a = Einsum<equation="{equation}">(h, w, u)', u=(16, 16))
    result = convert(model).model
    assert op_counts(result)["Einsum"] == 2 and worst_error(model, result) < 3e-3


@pytest.mark.parametrize("path", sorted(CASES.glob("kernels/*.onnxtxt")), ids=lambda path: path.stem)
def test_a_case_is_right_with_no_check_and_no_data(path):
    model = parse_model(path.read_text())
    result = convert(model)
    assert worst_error(model, result.model, dict(np.load(path.with_suffix(".npz")))) < 1e-2


@pytest.mark.parametrize(
    ("nodes", "options", "is_off"),
    [
        ("a = Relu(h)", {}, False),
        ("a = Sin(h)", {"exclude": ["h"]}, True),
        ("a = Gemm<alpha=4e-8>(h, w)", {}, False),
        ("t = Transpose(h)  m = MatMul(h, t)  f = Floor(m)  a = MatMul(f, h)", {}, True),
    ],
)
def test_tf32_is_marked_off_only_where_a_product_is_fp32_for_its_digits(nodes, options, is_off):
    result = convert(between_layers(nodes), **options)
    marks = {each.key: each.value for each in result.model.metadata_props}
    assert (marks.get("amp_convert.tf32"), "use_tf32" in str(result)) == ("off" if is_off else None, is_off)


def test_a_transformer_has_no_node_that_its_kernel_keeps_in_fp32():
    result = convert(load_model(ROOT / "models" / "tiny.onnx"))
    assert {each.rule for each in result.plan.decisions.values()}.isdisjoint({"kernel", "rounds-inside"})
    assert op_counts(result.model)["Attention"] == 2 and not op_counts(result.model)["Greater"]
