"""Models that are 16-bit already."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from amp_convert import convert_model, verify_model
from amp_convert.files.weights import WeightFile
from amp_convert.passes import FinishPass, FusePass, PrecisionPass, PreparePass
from helpers import (
    ROOT,
    convert,
    dry_run,
    fetched,
    interface,
    op_counts,
    parse,
    relative_error,
    run_emulated,
    run_plain,
    weights_of,
    worst_error,
)

TINY = ROOT / "models" / "tiny.onnx"
STORED = ROOT / "tests" / "stored" / "plans" / "half"
FP32, FP16, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
RNG = np.random.default_rng(0)
W = (RNG.standard_normal((64, 64)) / 8).astype(np.float32)
X = RNG.standard_normal((3, 64)).astype(np.float16).astype(np.float32)


def twins(body, to=FP16, signature="(T[n,64] x) => (T[n,64] y)", **weights):
    """A model in fp32, and with every `T` and weight in 16 bits. A Cast to `T` is written `to=TO`."""

    def typed(name, code):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        text = f"g {signature} {{ {body} }}".replace("T[", f"{name}[").replace("=TO", f"={code}")
        return parse(text, **{key: np.asarray(each, np.float32).astype(dtype) for key, each in weights.items()})

    return typed("float", FP32), typed({FP16: "float16", BF16: "bfloat16"}[to], to)


def blanket(path, **options):
    float16 = pytest.importorskip("onnxruntime.transformers.float16")
    return float16.convert_float_to_float16(onnx.load(path), **options)


def types(model):
    return [value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)]


def overflowing(between="r = Identity(h)", **more):
    body = f"h = MatMul(x, up)  {between}  y = MatMul(r, down)"
    return twins(body, up=W * 1e5, down=W / 1e2, **more)


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_a_blanket_conversion_is_fused_like_its_original(keep_io_types):
    result = convert(blanket(TINY, keep_io_types=keep_io_types), check=True)
    assert result.summary()["fused"] == convert_model(TINY).summary()["fused"] != {}
    assert verify_model(TINY, result.model).status == "passed" and "16-bit already" in str(result)


def test_an_overflow_is_found_by_verify_and_repaired():
    full, half = overflowing()
    assert verify_model(half, half).first_bad_tensor == "h"
    result = convert(half, check=True)
    assert result.plan.scales and result.plan.low_heavy_ops == 2
    assert worst_error(full, result.model, {"x": X}) < 2e-3
    assert verify_model(half, result.model).status == "passed"


def test_a_clamp_against_overflow_goes():
    clamp = """i = IsNaN(h)  k = Cast<to=7>(i)  m = ReduceMax<keepdims=0>(k)  b = Cast<to=9>(m)
        c = Where(b, less, most)  low = Neg(c)  r = Clip(h, low, c)"""
    result = convert(overflowing(clamp, less=64504, most=65504)[1], check=True)
    assert worst_error(overflowing()[0], result.model, {"x": X}) < 2e-3


def test_a_clip_to_a_constant_stays():
    full, half = overflowing("r = Clip(h, least, most)", least=-65504, most=65504)
    assert worst_error(full, convert(half, check=True).model, {"x": X}) < 2e-3


def test_an_output_that_overflows_becomes_fp32():
    full, half = twins("y = MatMul(x, w)", w=W * 1e5)
    result = convert_model(half)
    assert types(result.model) == [FP16, FP32] and "now fp32" in str(result)
    assert worst_error(full, result.model, {"x": X}) < 2e-3


@pytest.mark.parametrize(
    ("given", "options", "expected"),
    [
        (FP16, {}, FP16),
        (FP16, {"dtype": "bf16"}, FP16),
        (FP16, {"dtype": "bf16", "io_dtype": "low"}, BF16),
        (FP16, {"exclude": "*"}, FP16),
        (FP16, {"weights_only": True}, FP16),
        (BF16, {"dtype": "bf16"}, BF16),
        (BF16, {}, FP32),
        (BF16, {"io_dtype": "low"}, FP16),
    ],
    ids=str,
)
def test_the_types_of_inputs_and_outputs(given, options, expected):
    full, half = twins("h = MatMul(x, w)  y = Relu(h)", given, w=W)
    result = convert_model(half, data={"x": X}, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert types(result.model) == [expected] * 2 and ("now fp32" in str(result)) == (expected == FP32)
    assert result.check.status == "passed" and worst_error(full, result.model, {"x": X}) < 1e-2


def test_the_rounding_of_an_input_is_no_error():
    body = "a = Mul(x, fast)  s = Sin(a)  y = MatMul(s, w)"
    result = convert(twins(body, w=W, fast=1000)[1], check=True)
    assert result.check.error < 1e-3 and result.plan.low_heavy_ops == 1


@pytest.mark.parametrize("to", [FP16, BF16])
def test_gelu_is_known_by_its_rounded_constants(to):
    body = "h = MatMul(x, w)  d = Div(h, root)  e = Erf(d)  p = Add(e, one)  m = Mul(h, p)  y = Mul(m, half)"
    result = convert_model(twins(body, to, w=W, root=2**0.5, one=1, half=0.5)[1], check=False)
    assert op_counts(result.model)["Erf"] == 0


def test_buckets_of_positions_keep_their_edges():
    body = "l = Log(x)  d = Div(l, base)  m = Mul(d, eight)  y = Cast<to=7>(m)"
    full, half = twins(body, signature="(T[n] x) => (int64[n] y)", base=np.log(16), eight=8)
    feed = {"x": np.arange(8, 129, dtype=np.float32) / 8}
    assert (run_emulated(convert(half).model, feed)["y"] == run_plain(full, feed)["y"]).all()


def test_a_clamped_fill_still_swallows_the_scores_of_a_masked_row():
    body = "s = MatMul(x, w)  f = Mul(padding, fill)  m = Add(s, f)  y = Softmax(m)"
    signature = "(T[n,64] x, T[n,64] padding) => (T[n,64] y)"
    half = twins(body, signature=signature, w=W, fill=-65504)[1]
    actual = run_emulated(convert(half, check=True).model, {"x": X, "padding": np.ones_like(X)})["y"]
    assert relative_error(actual, np.full_like(X, 1 / 64)) < 1e-3


def test_a_model_with_mismatched_types_is_mended_and_said_not_to_load():
    full, half = twins("c = Cast<to=1>(x)  y = MatMul(c, w)", w=W)
    result = convert(half, check=True)
    assert "input itself does not load" in str(result) and worst_error(full, result.model, {"x": X}) < 2e-3


def test_a_missing_cpu_kernel_is_no_fault_of_the_input():
    assert "does not load" not in str(convert_model(twins("y = MatMul(x, w)", BF16, w=W)[1]))


def test_control_flow_and_a_weight_that_can_be_overridden():
    body = """s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (T[n,64] p) { q = MatMul(x, w)  p = Cast<to=TO>(q) },
                   else_branch = b () => (T[n,64] r) { r = MatMul(x, v) }>"""
    full, half = twins(body, signature="(T[n,64] x, T[64,64] v) => (T[n,64] y)", w=W, v=W.T, zero=0)
    result = convert(half, check=True).model
    assert weights_of(result)["v"].dtype == np.float16
    assert max(worst_error(full, result, {"x": sign * X}) for sign in (1, -1)) < 2e-3


def test_an_unknown_op_keeps_its_types():
    model = twins("h = MatMul(x, w)  u = mine.Op(h, v)  y = MatMul(u, w)", w=W, v=W.T)[1]
    model.opset_import.add(domain="mine", version=1)
    result = convert(model).model
    (unknown,) = (node for node in result.graph.node if node.domain == "mine")
    inferred = {each.name: each.type.tensor_type.elem_type for each in result.graph.value_info}
    assert [inferred[name] for name in (unknown.input[0], *unknown.output)] == [FP16, FP16]
    assert weights_of(result)[unknown.input[1]].dtype == np.float16 and op_counts(result)["Cast"] == 0


def test_an_fp32_model_that_rounds_on_purpose_goes_on_doing_so():
    model = parse("g (float[n,64] x) => (float[n,64] y) { h = Cast<to=10>(x)  r = Cast<to=1>(h)  y = Sub(x, r) }")
    feed = {"x": W}
    assert relative_error(run_emulated(convert(model).model, feed)["y"], W - W.astype(np.float16)) == 0


def test_a_sequence_of_16_bit_tensors_is_left_as_it_is():
    model = parse("g (float16[2] x) => (seq(float16[2]) y) { y = SequenceConstruct(x, x) }")
    assert "left as it is" in str(convert(model))


def test_no_large_weight_is_kept_in_memory(tmp_path, monkeypatch):
    onnx.save(twins("y = MatMul(x, w)", w=W)[1], path := tmp_path / "model.onnx")
    reads, read = [], WeightFile.read
    monkeypatch.setattr(WeightFile, "read", lambda *arguments: reads.append(1) or read(*arguments))
    result = convert_model(path, check=False)
    reads.clear()
    assert (weights_of(result.model)["w"] == W.astype(np.float16)).all() and reads


def test_the_passes_widen_too():
    model = ir.from_proto(half := blanket(TINY))
    result = ir.to_proto(ir.passes.Sequential(PreparePass(), PrecisionPass(), FusePass(), FinishPass())(model).model)
    assert interface(result) == interface(half) and op_counts(result) == op_counts(convert(half).model)


def test_a_plan_repeats_it(tmp_path):
    first = convert_model(half := overflowing()[1])
    first.save_plan(plan := tmp_path / "plan.json")
    again = convert_model(half, plan=plan, check=False)
    assert (again.model, again.check) == (first.model, first.check) and json.loads(plan.read_text())["format"] == 4


def test_a_plan_of_format_3_leaves_the_16_bit_part_alone(tmp_path):
    model = STORED / "section.onnxtxt"
    result = convert_model(model, plan=STORED / "section.plan-3.json")
    assert result.check.status == "passed" and "left as it is" in str(result)
    result.save_plan(plan := tmp_path / "plan.json")
    assert convert_model(model, plan=plan).model == result.model


@pytest.mark.real
@pytest.mark.dry_run
@pytest.mark.parametrize("name", ["minilm", pytest.param("flan_t5_small/encoder_model", marks=pytest.mark.slow)])
def test_a_real_blanket_conversion_ends_as_right_and_as_fast_as_its_original_would(name, tmp_path):
    paths, original = [tmp_path / "from_fp32.onnx", tmp_path / "from_fp16.onnx"], fetched(name)
    convert_model(original).save(paths[0])
    convert_model(blanket(original)).save(paths[1])
    assert verify_model(original, paths[1]).error < 1e-2
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((2, 32), np.int64))
    np.savez(feed := tmp_path / "feed.npz", **inputs)
    usual, ours = (each["run"]["launches"] for each in dry_run(*paths, "--inputs", feed))
    assert ours <= 1.1 * usual
