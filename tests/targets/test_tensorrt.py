"""The tensorrt target. The marked tests ask NVIDIA's own parser and builder; no engine is run."""

import importlib
import json
import os
import re
import tomllib

import numpy as np
import onnx
import pytest

from amp_convert import Session, convert_model
from amp_convert.cli.main import main
from amp_convert.errors import CannotRunError, ToleranceError
from amp_convert.pipeline import building
from amp_convert.runtime.engine import Profile, build_engine
from amp_convert.runtime.providers import choose
from amp_convert.runtime.worker import Worker
from amp_convert.targets import TARGETS
from amp_lists.targets import target
from helpers import (
    CASES,
    REAL,
    ROOT,
    convert,
    fetched,
    in_fp32,
    op_counts,
    parse,
    relative_error,
    run_emulated,
    run_plain,
    standard_feed,
    sweep_types,
    weights_of,
    worst_error,
)

TINY = ROOT / "models" / "tiny.onnx"
EXPECT = {name: each for path in CASES.glob("*/expect.toml") for name, each in tomllib.loads(path.read_text()).items()}
ALL = sorted(path for path in CASES.glob("*/*.onnxtxt") if EXPECT.get(path.stem, {}).get("outcome") != "refused")
REAL_MODELS = "bert dinov2 gpt2 minilm piper qwen2_past resnet50 smollm2 smollm2_past t5 vit"
both_types = pytest.mark.parametrize("dtype", ["fp16", "bf16"])
F16, F32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT

RMS_NORM = "s = Mul(h, h) m = ReduceMean<axes=[-1]>(s) e = Add(m, eps) r = Sqrt(e) n = Div(h, r) y = Mul(n, g)"
GELU = "d = Div(h, root) e = Erf(d) p = Add(e, one) m = Mul(h, p) y = Mul(m, half)"
NUMBERS = {name: np.float32(each) for name, each in dict(eps=1e-5, root=2**0.5, one=1, half=0.5).items()}


def after_a_matmul(nodes, opset=13):
    weights = {name: each for name, each in (NUMBERS | {"g": (16,)}).items() if f" {name})" in nodes}
    return parse(f"g (float[4,16] x) => (float[4,16] y) {{ h = MatMul(x, w) {nodes} }}", opset, w=(16, 16), **weights)


def recurrence(op="LSTM", gates=4):
    """With the lengths of its sequences, which TensorRT takes in fp32 only."""
    nodes = f'h = MatMul(x, m) [cell] y = {op}<hidden_size=8>(h, w, r, "", lengths)'
    weights = dict(m=(8, 8), w=(1, 8 * gates, 8), r=(1, 8 * gates, 8), lengths=np.array([3, 2], np.int32))
    return parse(f"g (float[3,2,8] x) => (float[3,1,2,8] y) {{ {nodes} }}", 14, **weights)


def types_of(model, op):
    """Of the results of that op."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return {types[node.output[0]] for node in graph.node if node.op_type == op}


def built(path, feed):
    with Worker() as worker:
        return worker.call(build_engine, str(path), Profile.of(feed), seconds=600)


@pytest.fixture
def unforeseen(monkeypatch):
    """The target no longer knows which form of an LSTM the builder refuses."""
    monkeypatch.delitem(TARGETS["tensorrt"].refuses, "LSTM")
    monkeypatch.delitem(TARGETS["tensorrt"].hazards, "LSTM")


@pytest.mark.parametrize(("nodes", "op", "opset"), [(GELU, "Gelu", 20), (RMS_NORM, "RMSNormalization", 23), ("y = Relu(h)", "Relu", 13)])  # fmt: skip
def test_the_opset_rises_just_as_far_as_the_standard_op_needs(nodes, op, opset):
    result = convert(model := after_a_matmul(nodes), target="tensorrt").model
    assert op_counts(result).keys() == {"Cast", "MatMul", op}
    assert [(each.domain, each.version) for each in result.opset_import] == [("", opset)]
    assert worst_error(model, result) < 3e-3


def test_an_opset_that_is_given_is_kept():
    result = convert(model := after_a_matmul(RMS_NORM), target="tensorrt", opset=17).model
    assert result.opset_import[0].version == 17 and types_of(result, "ReduceMean") == {F32}
    assert "Reshape" not in op_counts(result) and worst_error(model, result) < 3e-3


def test_the_opset_does_not_rise_to_where_the_check_cannot_run():
    model = after_a_matmul(
        RMS_NORM.replace("y =", "u = RandomUniformLike(h) t = Mul(u, n) y =").replace("(n, g)", "(t, g)")
    )
    assert convert(model, target="tensorrt", check=True).check.status == "passed"


@pytest.mark.parametrize("settings", ["", "<transB=1>", "<transA=1, alpha=0.3, beta=-2.0>"])
def test_an_fp16_gemm_sums_in_fp32_with_its_factors_and_bias_outside(settings):
    model = parse(f"g (float[16,16] x) => (float[16,16] y) {{ y = Gemm{settings}(x, w, b) }}", w=(16, 16), b=(16,))
    result = convert(model, target="tensorrt").model
    assert (types_of(result, "MatMul"), types_of(result, "Add")) == ({F32}, {F16})
    assert {each.dtype for each in weights_of(result).values()} == {np.dtype(np.float16)}
    assert worst_error(model, result) < 2e-3


def test_a_padded_matrix_sums_in_fp32_too():
    model = parse("g (float[4,256] x) => (float[4,9001] y) { y = MatMul(x, w) }", w=(256, 9001))
    result = convert(model, target="tensorrt").model
    assert "Slice" in op_counts(result) and types_of(result, "MatMul") == {F32} and worst_error(model, result) < 2e-3


def test_a_factor_that_fp16_cannot_hold_stays_in_its_gemm():
    model = parse("g (float[4,16] x) => (float[4,16] y) { y = Gemm<beta=1e-7>(x, w, b) }", w=(16, 16), b=(16,))
    assert types_of(convert(model, target="tensorrt").model, "Gemm") == {F32}


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, F32), ({"fuse": False}, F32), ({"lists_only": True}, F32), ({"dtype": "bf16"}, onnx.TensorProto.BFLOAT16)],
)
def test_products_sum_in_fp32_with_or_without_fusions_and_are_bare_only_in_bf16(options, wanted):
    result = convert(after_a_matmul("y = Softmax(h)"), target="tensorrt", **options)
    assert (types_of(result.model, "MatMul"), types_of(result.model, "Softmax")) == ({wanted}, {F32})
    assert result.plan.low_heavy_ops == 1


def test_log_softmax_takes_its_logarithm_in_fp32():
    result = convert(after_a_matmul("l = LogSoftmax(h) y = MatMul(l, w)"), target="tensorrt")
    assert types_of(result.model, "LogSoftmax") == {F32} and not in_fp32(result)


@pytest.mark.parametrize(("axis", "is_moved"), [(-1, True), (1, False)])
def test_a_nan_guard_moves_past_the_product_only_if_whole_rows_are_nan(axis, is_moved):
    text = f"""g (float[2,4,4] x, float[2,4,4] bias, float[2,4,8] v) => (float[2,4,8] y) {{
        c = Add(x, bias) s = Softmax<axis={axis}>(c) n = IsNaN(s) p = Where(n, zero, s) y = MatMul(p, v) }}"""
    model = parse(text, zero=np.float32(0))
    feed = standard_feed(model)
    feed["bias"][0, 1, :] = feed["bias"][1, :, 2] = -np.inf
    result = convert(model, target="tensorrt").model
    assert {node.input[0] != "s" for node in result.graph.node if node.op_type == "IsNaN"} == {is_moved}
    assert worst_error(model, result, feed) < 2e-3
    feed["v"][:, :2, 3] = 7e4, -7e4
    assert not np.isfinite(run_emulated(result, feed)["y"][0, 0, 3])


@pytest.mark.parametrize(
    ("call", "is_widened"),
    [
        ("AveragePool<kernel_shape=[4]>(h)", False),
        ("AveragePool<kernel_shape=[32]>(h)", True),
        ('Einsum<equation="abc->ab">(h)', True),
    ],
)
def test_a_long_sum_is_asked_for_in_fp32(call, is_widened):
    model = parse(f"g (float[2,4,32] x) => (float[?,?,?] h) {{ h = MatMul(x, w)  y = {call} }}", w=(32, 32))
    model.graph.output.add(name="y").type.tensor_type.elem_type = F32
    nodes = convert_model(model, target="tensorrt", check=False).model.graph.node
    source = next(node.input[0] for node in nodes if call.startswith(node.op_type))
    assert (next(node for node in nodes if source in node.output).attribute[0].i == F32) == is_widened


def test_rms_norm_names_the_tensorrt_that_it_needs_and_sums_in_fp32():
    model = parse(
        "g (float[2,8] x) => (float[2,8] y) { h = MatMul(x, w)  y = RMSNormalization<stash_type=10>(h, g) }",
        23,
        11,
        w=(8, 8),
        g=(8,),
    )
    result = convert_model(model, target="tensorrt", check=False)
    assert "TensorRT 10.15" in str(result)
    assert [each.i for node in result.model.graph.node for each in node.attribute if each.name == "stash_type"] == [F32]


@pytest.mark.parametrize("domain", ["trt.plugins", ""])
def test_a_plugin_keeps_its_types(domain):
    model = after_a_matmul(f"p = {domain}{'.' * bool(domain)}Special_TRT(h) y = MatMul(p, w)")
    model.opset_import.extend([onnx.helper.make_opsetid(domain, 1)] if domain else [])
    result = convert_model(model, target="tensorrt", check=False)
    makers = {node.output[0]: node for node in result.model.graph.node}
    assert makers[makers["p"].input[0]].attribute[0].i == F32
    assert result.summary()["heavy_ops"] == {"low": 2, "total": 2}
    assert "Without a plugin, TensorRT has no" in str(result) and "Special_TRT" in str(result)


def test_without_the_extra_the_summary_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(building, "is_installed", lambda: False)
    result = convert_model(after_a_matmul(GELU), target="tensorrt")
    assert result.check.status == "passed" and "NO ENGINE" in str(result) and "[tensorrt]" in str(result)


def test_other_targets_build_nothing_and_point_here():
    result = convert_model(TINY, check=False)
    assert "engine" not in result.summary() and "target='tensorrt'" in str(result)


@pytest.mark.tensorrt
@sweep_types
@pytest.mark.parametrize("path", ALL, ids=lambda path: path.stem)
def test_a_case_builds_if_its_original_does(path, dtype, tmp_path):
    model = onnx.parser.parse_model(path.read_text())
    result = convert_model(model, target="tensorrt", dtype=dtype, force=True)
    engine = result.summary()["engine"]
    if engine["status"] != "built":
        onnx.save(model, tmp_path / "original.onnx")
        assert built(tmp_path / "original.onnx", standard_feed(model)).refusal
        assert engine["status"] == "unbuilt"
        # The builder names no node for these.
        assert "refuses the model" not in engine["why"] or re.search("reduction type|data type", engine["why"])
    assert not any("TensorRT" in each.reason for each in result.plan.decisions.values())


@pytest.mark.tensorrt
@pytest.mark.real
@sweep_types
@pytest.mark.parametrize("name", REAL_MODELS.split())
def test_a_real_model_builds_with_16_bit_weights_if_its_original_builds(name, dtype, tmp_path):
    path, output = fetched(name), tmp_path / "model.onnx"
    feed = dict(np.load(REAL / f"{name}.npz"))
    convert_model(path, target="tensorrt", dtype=dtype, check=False).save(output)
    result = built(output, feed)
    output.unlink()
    if result.refusal:
        assert result.op == built(path, feed).op != ""
    else:
        assert result.weight_bytes < 0.53 * path.stat().st_size


@pytest.mark.tensorrt
def test_the_summary_gives_the_sizes_and_the_memory_and_claims_no_run():
    nodes = "g (float[B,256] x, int64[2] shape) => (float[M,N] y) { h = MatMul(x, w) y = Reshape(h, shape) }"
    samples = [{"x": np.ones((rows, 256), np.float32), "shape": np.array([256, rows])} for rows in (2, 5, 3)]
    result = convert_model(parse(nodes, w=(256, 256)), target="tensorrt", data=samples)
    assert "built by TensorRT-RTX for x 5x256, shape 2, and not run" in str(result)
    assert result.summary()["engine"]["weight_bytes"] == pytest.approx(2 * 256 * 256, rel=0.05)


@pytest.mark.tensorrt
@both_types
@pytest.mark.parametrize("guard", ["p = Identity(s)", "n = IsNaN(s) p = Where(n, zero, s)"])
def test_attention_is_fused_so_that_no_scores_are_stored(guard, dtype):
    text = f"""g (float[2,8,1024,64] q, float[2,8,64,1024] k, float[2,8,1024,64] v, float[2,1,1,1024] bias) => (float[2,8,1024,64] y) {{
        a = MatMul(q, k) b = Mul(a, scale) c = Add(b, bias) s = Softmax(c) {guard} y = MatMul(p, v) }}"""
    model = parse(text, scale=np.float32(0.125), zero=np.float32(0))
    engine = convert_model(model, target="tensorrt", dtype=dtype).summary()["engine"]
    assert engine["activation_bytes"] < 2 * 8 * 1024 * 1024 * 2


@pytest.mark.tensorrt
def test_an_original_that_does_not_build_is_no_failure_and_its_op_is_named():
    result = convert_model(
        after_a_matmul("u = Transpose(h) t = MatMul(h, u) [odd] d = Det(t) y = Mul(h, d)"), target="tensorrt"
    )
    assert result.check.status == "passed"
    assert "refuses Det 'odd'" in str(result) and "does not build the original either" in str(result)


@pytest.mark.tensorrt
@both_types
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrence_with_lengths_stays_fp32(op, gates, dtype):
    result = convert_model(recurrence(op, gates), target="tensorrt", dtype=dtype)
    assert result.summary()["engine"]["status"] == "built" and in_fp32(result) == {"y"}


@pytest.mark.tensorrt
@pytest.mark.parametrize("inner", ["o = MatMul(row, w)", "o = Exp(row)"])
def test_a_scan_builds_after_a_16_bit_layer(inner):
    body = f"body (float[2,8] old, float[2,8] row) => (float[2,8] new, float[2,8] o) {{ {inner} new = Add(old, o) }}"
    nodes = f"h = MatMul(x, m) t = Transpose<perm=[1,0,2]>(h) last, y = Scan<num_scan_inputs=1, body={body}>(first, t)"
    model = parse(
        f"g (float[2,3,8] x, float[2,8] first) => (float[3,2,8] y, float[2,8] last) {{ {nodes} }}", m=(8, 8), w=(8, 8)
    )
    assert convert_model(model, target="tensorrt").summary()["engine"]["status"] == "built"


@pytest.mark.tensorrt
def test_a_form_that_only_the_builder_refuses_goes_back_to_fp32_and_a_plan_keeps_that(unforeseen, tmp_path):
    result = convert_model(model := recurrence(), target="tensorrt")
    assert (result.summary()["engine"]["status"], result.check.status, in_fp32(result)) == ("built", "passed", {"y"})
    assert "TensorRT-RTX does not build this form of it in fp16" in str(result)
    result.save_plan(tmp_path / "plan.json")
    assert convert_model(model, plan=tmp_path / "plan.json").model == result.model


@pytest.mark.tensorrt
def test_a_result_that_does_not_build_fails_if_its_original_builds(unforeseen, tmp_path, capsys):
    model, feed = recurrence(), standard_feed(recurrence())
    with pytest.raises(ToleranceError, match=r"refuses LSTM 'cell' .* though it builds the original.*exclude="):
        convert_model(model, target="tensorrt", lists_only=True, data=feed)
    onnx.save(model, path := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", **feed)
    command = [
        str(path),
        "-o",
        str(output := tmp_path / "out.onnx"),
        "--target=tensorrt",
        "--lists-only",
        f"--data={data}",
    ]
    assert main(command) == 1 and not output.exists()
    assert main([*command, "--exclude=cell"]) == 0
    capsys.readouterr()
    assert main([*command, "--force", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["engine"]["status"] == "failed"


def test_a_crash_of_the_builder_does_not_end_the_conversion(monkeypatch):
    class Crashing(Worker):
        def call(self, *_, seconds):
            return super().call(os.abort, seconds=seconds)

    monkeypatch.setattr(building, "Worker", Crashing)
    monkeypatch.setattr(building, "is_installed", lambda: True)
    result = convert_model(after_a_matmul(GELU), target="tensorrt")
    assert result.check.status == "passed" and "it crashed (SIGABRT)" in result.summary()["engine"]["why"]


@pytest.mark.tensorrt
def test_the_table_is_what_the_builder_says(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    ops, table = ("ConvTranspose", "Det", "HardSwish", "MatMul", "MeanVarianceNormalization"), target("tensorrt")
    asked = importlib.import_module("make_tensorrt_table").ask(ops)
    for op in ops:
        rows = asked[op][max(asked[op])] if op in asked else []
        for dtype, name in (("fp32", "float"), ("fp16", "float16"), ("bf16", "bfloat16")):
            assert table.supports(op, 24, dtype) == any(f"tensor({name})" in row["T"] for row in rows), (op, dtype)
    assert table.supports("ConvTranspose", 24, "fp16") and not table.supports("ConvTranspose", 24, "bf16")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 1e-2), ("bf16", 5e-2)])
def test_on_a_gpu_the_engine_agrees_with_fp32(dtype, tolerance, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    try:
        choose("tensorrt")
    except CannotRunError as error:
        pytest.skip(str(error))
    session = Session(convert_model(TINY, target="tensorrt", dtype=dtype), "tensorrt")
    actual = session.run(feed := dict(np.load(TINY.with_suffix(".npz"))))
    for name, expected in run_plain(str(TINY), feed).items():
        assert relative_error(actual[name], expected) < tolerance
    assert list(tmp_path.rglob("*.engine"))
