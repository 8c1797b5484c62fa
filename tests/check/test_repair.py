"""The check, the repair, and `verify`."""

import sys

import numpy as np
import onnx_ir as ir
import pytest

from amp_convert import InputError, ToleranceError, verify_model
from amp_convert.check.repair import nodes_to_widen
from amp_convert.check.verdict import Verdict
from amp_convert.runtime import memory
from helpers import convert, in_fp32, parse, worst_error

W = dict.fromkeys("abcde", (16, 16))
# Adding and removing 3000 leaves fp16 no digit of the signal, and no static rule or range sees it.
CANCELLING = parse(
    """g (float[8,16] x) => (float[8,16] y) <float far = {3000}> { h1 = MatMul(x, a)  h2 = MatMul(h1, b)  h3 = MatMul(h2, c)
        up = Add(h3, far)  down = Sub(up, far)  h4 = MatMul(down, d)  y = MatMul(h4, e) }""",
    **W,
)


def test_repair_moves_only_the_culprits():
    assert worst_error(CANCELLING, convert(CANCELLING).model) > 0.1
    result = convert(CANCELLING, check=True)
    assert in_fp32(result) == {"up", "down"} and result.plan.decisions["up"].rule == "repair"
    assert result.check.status == "passed" and worst_error(CANCELLING, result.model) < 3e-3


def cancelling_layers(count, rows=8, width=16):
    forms = ["u# = Add(h#, far)  d# = Sub(u#, far)", "u# = Sub(far, h#)  d# = Sub(far, u#)"]
    layers = (
        f"h# = MatMul({f'd{index - 1}' if index else 'x'}, turn)  {forms[index % 2]}  ".replace("#", str(index))
        for index in range(count)
    )
    kind, turn = f"float[{rows},{width}]", np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))[0]
    text = f"g ({kind} x) => ({kind} y) {{ {''.join(layers)} y = MatMul(d{count - 1}, turn) }}"
    return parse(text, turn=turn.astype(np.float32), far=np.float32(3000))


def test_repair_finds_places_of_several_forms_that_hide_each_other():
    result = convert(model := cancelling_layers(5), check=True)
    assert result.check.status == "passed" and worst_error(model, result.model) < 1e-2
    assert result.summary()["heavy_ops"]["low"] == 6


@pytest.mark.parametrize(("without_b", "kept"), [(8.05e-3, {"a"}), (9e-3, {"a", "b"})])
def test_repair_holds_no_node_for_a_gain_that_is_chance(without_b, kept):
    def check(held):
        error = 0.05 if "a" not in held else 7.95e-3 if "b" in held else without_b
        return Verdict("failed" if error > 1e-2 else "passed", 1e-2, {"y": error})

    costs = {"c": 20, "a": 10, "b": 1}
    assert nodes_to_widen(ir.from_proto(CANCELLING), costs, check(()), check, lambda _: []) == kept


def test_a_repair_that_leaves_nothing_to_gain_says_so():
    with pytest.raises(ToleranceError, match="too small to repay their Casts"):
        convert(cancelling_layers(20), check=True)


def test_repair_reaches_into_bodies():
    text = """g (float[8,16] x) => (float[8,16] y) <float far = {3000}, int64 n = {2}> { h = MatMul(x, a)
        y = Loop(n, "", h) <body = l (int64 i, bool go, float[8,16] s) => (bool on, float[8,16] t) {
            on = Identity(go)  m = MatMul(s, b)  up = Add(m, far)  down = Sub(up, far)  t = MatMul(down, c) }> }"""
    result = convert(parse(text, **W), check=True)
    assert "up" in in_fp32(result) and {"h", "t"}.isdisjoint(in_fp32(result))


def test_a_miss_names_the_output_and_the_tensor_unless_it_is_forced():
    choices = {"check": True, "target_dtype_ops": ["MatMul", "Add", "Sub"]}
    with pytest.raises(ToleranceError, match=r"output 'y' is off by .* first bad tensor is 'down'"):
        convert(CANCELLING, **choices)
    forced = convert(CANCELLING, force=True, **choices)
    assert forced.check.status == "failed" and "FAILED" in str(forced)
    assert any("(failed)" in each.value for each in forced.model.metadata_props)


def test_a_tolerance_that_only_fp32_meets_is_a_miss():
    with pytest.raises(ToleranceError, match="nothing in the model can be 16-bit"):
        convert(CANCELLING, check=True, tolerance=1e-7)


def test_the_users_metric_decides():
    def same_sign(expected, actual):
        return float(np.mean(np.sign(expected["y"]) != np.sign(actual["y"])))

    result = convert(CANCELLING, check=True, metric=same_sign, tolerance=0.5)
    assert not in_fp32(result) and 0 < result.check.errors["metric"] < 0.5


def test_a_chaotic_output_is_reported_and_does_not_drag_the_model_back():
    steps = "".join(f"m{i} = Mul(s{i}, s{i})  t{i} = Mul(m{i}, two)  s{i + 1} = Sub(one, t{i})  " for i in range(40))
    text = f"""g (float[8,16] x) => (float[8,16] y, float[8,16] s40) <float one = {{1}}, float two = {{2}}> {{
        h = MatMul(x, a)  y = MatMul(h, b)  s0 = Tanh(h)  {steps} }}"""
    result = convert(parse(text, **W), check=True)
    assert (result.check.status, result.check.chaotic) == ("unchecked", ("s40",))
    assert {"h", "y"}.isdisjoint(in_fp32(result)) and result.plan.decisions["m20"].rule == "unjudged"
    assert result.check.error < 1e-2 and "UNCHECKED  output 's40' is chaotic" in str(result)


def test_unseeded_random_ops_do_not_spoil_the_comparison():
    text = "g (float[8,16] x) => (float[8,16] y) { h = MatMul(x, a)  n = RandomNormalLike(h)  u = RandomUniformLike(h)  y = Sum(h, n, u) }"
    assert convert(parse(text, **W), check=True).check.error < 1e-3


def test_the_same_input_gives_the_same_bytes():
    assert len({convert(CANCELLING, check=True).model.SerializeToString() for _ in range(3)}) == 1


def test_with_no_runtime_the_result_takes_force(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ToleranceError, match=r"could not be checked: .* install .* force=True"):
        convert(CANCELLING, check=True)
    result = convert(CANCELLING, check=True, force=True)
    assert result.check.status == "unchecked" and not in_fp32(result) and "UNCHECKED" in str(result)


def test_too_little_memory_is_said_before_anything_runs(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    with pytest.raises(ToleranceError, match="GB of memory"):
        convert(CANCELLING, check=True)


def test_verify_names_the_tensor_that_overflows_in_another_converters_output():
    body = "s = Mul(h, h)  t = Sqrt(s)  r = Div(h, t)"
    original = parse(f"g (float[4] x) => (float[4] y) {{ h = Identity(x)  {body}  y = Identity(r) }}")
    blanket = parse(f"g (float[4] x) => (float[4] y) {{ h = Cast<to=10>(x)  {body}  y = Cast<to=1>(r) }}")
    assert verify_model(original, blanket).status == "passed"
    verdict = verify_model(original, blanket, data={"x": [1, 2, 300, 4]})
    assert (verdict.status, verdict.first_bad_tensor) == (
        "failed",
        "s",
    ) and "overflows (it reaches 9e+04" in verdict.why


def test_verify_looks_inside_a_fused_attention():
    def attention(to, dtype):
        weights = np.concatenate([np.eye(8) * 1000, np.eye(8) / 1000, np.eye(8)], axis=1).astype(dtype)
        text = f"""g (float[1,3,8] x) => (float[1,3,8] y) {{ h = Cast<to={to}>(x)
            a = com.microsoft.Attention<num_heads=1>(h, w, b)  y = Cast<to=1>(a) }}"""
        return parse(text, w=weights, b=np.zeros(24, dtype))

    verdict = verify_model(attention(1, np.float32), attention(10, np.float16), data={"x": np.full((1, 3, 8), 100)})
    assert verdict.status == "failed" and "Q, K and V" in verdict.first_bad_tensor


def test_verify_refuses_models_that_do_not_belong_together():
    with pytest.raises(InputError, match="'x' among its inputs"):
        verify_model(CANCELLING, parse("g (float[2] z) => (float[2] y) { y = Neg(z) }"))
