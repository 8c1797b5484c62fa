"""Session on the real CUDA provider, on a GPU or under the dry run's stand-ins.

The models only move data, which the stand-ins really do, so the results are held to the same values in both.
"""

import ctypes
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from amp_convert.errors import CannotRunError, InputError
from amp_convert.runtime import tensors
from amp_convert.runtime.device import Device
from amp_convert.runtime.tensors import Copier, to_array, to_value, upload
from amp_convert.serve import cuda_graphs, timing
from amp_convert.serve.session import Session
from amp_convert.targets import PROVIDERS
from helpers import parse, session_runs
from places import GPU, cuda, events, has_stand_ins, runs_on

pytestmark = runs_on(cuda(), GPU)

CUDA = PROVIDERS["cuda"]
stand_ins_only = runs_on(cuda())  # These count the stand-ins' events.
capturing = partial(Session, cuda_graphs="auto")


def mover(kind="float"):
    return parse(f"g ({kind}[N, 2] x) => ({kind}[M] y) {{ flat = Reshape(x, s) y = Identity(flat) }}", s=np.array([-1]))


def rows(count, start=0):
    return np.arange(start, start + 2 * count, dtype=np.float32).reshape(count, 2)


def download(tensor):
    values = {"x": to_value("x", tensor)}
    return to_array(Copier(values, Device(CUDA, 0)).copy(values, None)["x"])


def convolutions(kind):
    weights = np.ones((8, 8, 1, 1), {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32}[kind])
    text = f"g ({kind}[N, 8, 4, 4] x) => ({kind}[N, 8, 4, 4] y) {{ a = Conv(x, w) b = Relu(a) y = Conv(b, w) }}"
    return parse(text, opset=22, ir_version=10, w=weights)


class Foreign:
    """Another framework's GPU tensor: nothing but the DLPack protocol."""

    def __init__(self, array):
        tensor = upload({"x": array}, Device(CUDA, 0))["x"]
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def noted(kind):
    return sum(line.startswith(kind) for line in events())


def captures(caplog):
    return caplog.text.count("captured a CUDA graph")


def test_cuda_is_the_default():
    assert Session(mover()).provider == "CUDAExecutionProvider"


@stand_ins_only
def test_by_default_only_the_warm_up_captures():
    session = Session(mover())
    for start in range(120):
        assert session.run({"x": rows(3, start)})["y"].tolist() == list(range(start, start + 6))
    assert noted("capture") == 0
    session.warm_up({"x": rows(3)})
    before = noted("replay")
    for count in [3, 4] * 10:
        session.run({"x": rows(count)})
    assert (noted("capture"), noted("replay") - before) == (1, 10)


def test_a_replay_reads_new_inputs_and_leaves_old_results_alone(caplog):
    session = capturing(mover())
    results = [session.run({"x": rows(3, start)})["y"] for start in range(8)]
    assert captures(caplog) == 1
    assert [result.tolist() for result in results] == [list(range(start, start + 6)) for start in range(8)]


@stand_ins_only
def test_a_captured_shape_costs_one_replay_from_any_thread():
    session = capturing(mover())
    for _ in range(3):
        session.run({"x": rows(3)})
    before = noted("replay")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(session.run, [{"x": rows(3)}] * 20))
    assert (noted("capture"), noted("replay") - before) == (1, 20)


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("bfloat16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize(("case", "runs"), [("usual", 1), ("older runtime", 3), ("large", 3)])
def test_a_replay_on_host_arrays_is_one_run_where_it_can_be(kind, dtype, case, runs, monkeypatch):
    if case == "older runtime":
        monkeypatch.setattr(tensors, "_updates_from_values", lambda: False)
    if case == "large":
        monkeypatch.setattr(tensors, "_DIRECT_BYTES", 4)
        monkeypatch.setattr(cuda_graphs, "_ARRAY_BYTES", 4)
    if case == "older runtime" and kind == "float":
        runs -= 1  # Every release fills a buffer from one of numpy's own types.
    session = Session(mover(kind))
    session.warm_up({"x": rows(3)})
    calls = session_runs(monkeypatch)
    results = [session.run({"x": rows(3, start).astype(dtype)})["y"] for start in range(5)]
    assert len(calls) == 5 * runs
    del session
    gc.collect()
    assert [each.tolist() for each in results] == [list(range(start, start + 6)) for start in range(5)]


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_second_model_reads_the_firsts_outputs_before_and_after_capture(kind, dtype, caplog):
    text = f"g ({kind}[M] a, {kind}[M] b) => ({kind}[M] c, {kind}[M] d) {{ c = Identity(a) d = Identity(b) }}"
    sessions = capturing(mover(kind)), Session(parse(text), cuda_graphs=0)
    first, second = (each._model for each in sessions)

    def request(number):
        x, b = rows(3, number).astype(dtype), -rows(3, number).ravel().astype(dtype)
        results = first.run_into({"x": x}, lambda outputs: second.run_within({"a": outputs["y"], "b": b}, ["c", "d"]))
        return results["c"].tolist(), (-results["d"]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(request, range(60))) == [([*range(start, start + 6)],) * 2 for start in range(60)]
    assert captures(caplog) == 1


@pytest.mark.parametrize("graphs", [0, 4])
def test_gpu_tensors_stay_on_the_gpu_and_are_never_overwritten(graphs, caplog):
    session = Session(mover(), cuda_graphs=graphs)
    results = [session.run({"x": Foreign(rows(2, start))})["y"] for start in range(8)]
    assert captures(caplog) == bool(graphs)
    del session
    gc.collect()
    assert {(result.__dlpack_device__(), result.shape) for result in results} == {((2, 0), (4,))}
    assert [download(each).tolist() for each in results] == [list(range(start, start + 4)) for start in range(8)]


@stand_ins_only
def test_dlpack_shares_memory_and_nothing_is_read_back():
    tensor = Foreign(rows(2))
    assert to_value("x", tensor).data_ptr() == to_value("x", tensor).data_ptr()
    result = Session(mover()).run({"x": tensor})["y"]
    assert noted("readback") == 0
    assert list((ctypes.c_float * 4).from_address(to_value("y", result).data_ptr())) == [0, 1, 2, 3]


@pytest.mark.parametrize(("kind", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("float16", np.float16), ("bool", bool)])
def test_each_type_goes_in_and_out_before_and_after_capture(kind, dtype, caplog):
    session = capturing(mover(kind))
    strided = np.array([[0, 1, 1], [1, 0, 1]], dtype).T
    for _ in range(5):
        result = session.run({"x": strided})["y"]
        assert (result.dtype, result.tolist()) == (dtype, [0, 1, 1, 0, 1, 1])
    assert captures(caplog) == 1


def test_threads_with_many_shapes_and_two_sessions_get_their_own_results(caplog):
    sessions = [Session(mover(), cuda_graphs=3) for _ in range(2)]

    def request(number):
        array = rows(1 + number % 5, number)
        return sessions[number % 2].run({"x": array})["y"], array.ravel()

    with ThreadPoolExecutor(8) as pool:
        pairs = list(pool.map(request, range(600)))
    assert all(np.array_equal(*pair) for pair in pairs)
    assert "no further" not in caplog.text
    assert 2 <= captures(caplog) <= 6


@stand_ins_only
def test_a_much_busier_shape_evicts_a_graph():
    session = Session(mover(), cuda_graphs=1)
    for count in [1] * 3 + [2] * 50:
        session.run({"x": rows(count)})
    assert (noted("capture"), noted("release")) == (1, 0)
    for count in [2] * 60 + [1] * 60:
        assert session.run({"x": rows(count)})["y"].tolist() == list(range(2 * count))
    assert (noted("capture"), noted("release")) == (2, 1)


def test_a_shape_that_comes_from_values_is_never_replayed(caplog):
    session = capturing(parse("g (float[N, 2] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }"))
    for shape in [(2, 3)] * 5 + [(6, 1)]:
        assert session.run({"x": rows(3), "s": shape})["y"].shape == shape
    assert "depends on input values" in caplog.text


def test_an_overridden_initializer_is_never_replayed():
    session = capturing(parse("g (float[N, 2] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }", s=[1, -1]))
    for shape in [(2, 3)] * 5 + [(6, 1)]:
        assert session.run({"x": rows(3), "s": shape})["y"].shape == shape


def test_an_output_that_the_host_makes_is_never_replayed(caplog):
    session = capturing(parse("g (float[N, 2] x) => (int64[2] y) { y = Shape(x) }"))
    assert [session.run({"x": rows(3)})["y"].tolist() for _ in range(5)] == [[3, 2]] * 5
    assert "on the CPU" in caplog.text


def test_a_refused_capture_falls_back_once(caplog):
    session = capturing(
        parse("g (float[N, 2] x) => (float[N, 2] y) { a = Acosh(x) y = Identity(a) }")
    )  # No CUDA kernel.
    for start in range(1, 9):
        np.testing.assert_allclose(session.run({"x": rows(2, start)})["y"], np.arccosh(rows(2, start)), rtol=1e-5)
    assert (captures(caplog), caplog.text.count("CUDA graphs")) == (0, 1)


def test_a_replay_that_disagrees_is_dropped(caplog, monkeypatch):
    monkeypatch.setattr(cuda_graphs.Copier, "overwrite", lambda *_: None)
    session = capturing(mover())
    assert [session.run({"x": rows(1, 7)})["y"].tolist() for _ in range(5)] == [[7, 8]] * 5
    assert "did not give the results" in caplog.text


def test_a_replaced_file_is_not_captured(tmp_path, caplog):
    onnx.save(mover(), path := tmp_path / "model.onnx")
    session = capturing(path)
    os.utime(path, (0, 0))
    assert [session.run({"x": rows(1)})["y"].tolist() for _ in range(5)] == [[0, 1]] * 5
    assert "has changed" in caplog.text
    path.unlink()
    with pytest.raises(CannotRunError, match="gone since the session began"):
        session.warm_up({"x": rows(1)})


def test_a_warm_up_that_captures_nothing_says_so(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_is_same_result", lambda *_: False)
    with pytest.warns(RuntimeWarning, match="could not capture"):
        Session(mover()).warm_up({"x": rows(1)})


def test_bad_input_is_an_error_and_does_not_end_capturing(caplog):
    session = capturing(mover())
    for _ in range(5):
        with pytest.raises(InputError, match=r"has shape \[2, 3\]"):
            session.run({"x": np.zeros((2, 3))})
        with pytest.raises(InputError, match=r"float16.*cast it"):
            session.run({"x": Foreign(rows(2).astype(np.float16))})
        session.run({"x": rows(2)})
    assert captures(caplog) == 1


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [("float16", {}, "1"), ("float16", {"prefer_nhwc": 0}, "0"), ("bfloat16", {}, "0"), ("float", {}, "0")],
)
def test_layout(kind, options, expected):
    session = Session(convolutions(kind), provider_options=options, cuda_graphs=0)
    assert session._model.loaded.plain.get_provider_options()[session.provider]["prefer_nhwc"] == expected
    result = session.run({"x": np.ones((2, 8, 4, 4))})["y"]
    assert result.shape == (2, 8, 4, 4)
    assert has_stand_ins() or (result == 64).all()


@pytest.mark.parametrize(
    ("mark", "given", "expected"), [("", {}, "1"), ("off", {}, "0"), ("off", {"use_tf32": 1}, "1")]
)
def test_tf32_is_off_for_a_model_whose_products_need_their_digits(mark, given, expected):
    onnx.helper.set_model_props(model := convolutions("float"), {"amp_convert.tf32": mark} if mark else {})
    session = Session(model, provider_options=given)
    assert session._model.loaded.plain.get_provider_options()[session.provider]["use_tf32"] == expected


def test_a_bad_option_is_an_error_and_not_the_cpu():
    with pytest.raises(CannotRunError, match="CUDAExecutionProvider"):
        Session(mover(), provider_options={"no_such_option": 1})


def test_timed_calls_keep_their_data_on_the_gpu(tmp_path, caplog):
    onnx.save(mover(), path := tmp_path / "model.onnx")
    calls = [timing.plain_call(path, CUDA, {"x": rows(2)}), timing.session_call(capturing(path), {"x": rows(2)})]
    assert min(timing.median_ms(calls, 3)) > 0
    assert captures(caplog) == 1
    assert download(calls[1]()["y"]).tolist() == [0, 1, 2, 3]


@stand_ins_only
@pytest.mark.parametrize(("provider", "last_line"), [(None, "CPUExecutionProvider"), ("cuda", "CannotRunError")])
def test_the_gpu_build_without_cuda_says_so(provider, last_line, tmp_path):
    onnx.save(mover(), path := tmp_path / "model.onnx")
    code = f"from amp_convert import Session; print(Session({str(path)!r}, {provider!r}).provider)"
    environment = os.environ | {"LD_LIBRARY_PATH": ""}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "onnxruntime-gpu[cuda,cudnn]" in done.stderr
    assert last_line in (done.stderr + done.stdout).splitlines()[-1]


@pytest.mark.parametrize("graphs", [0, 4])
def test_chosen_outputs_stay_on_the_gpu_or_come_back(graphs):
    text = (
        "g (bfloat16[N, 2] x, float[N, 2] v) => (bfloat16[N, 2] y, float[N, 2] z) { y = Identity(x) z = Identity(v) }"
    )
    session = Session(parse(text), cuda_graphs=graphs)
    for start in range(5):
        ((name, result),) = session.run({"x": rows(2, start), "v": rows(2)}, ["y"], on_gpu=True).items()
        assert (name, result.dtype, result.__dlpack_device__()) == ("y", ml_dtypes.bfloat16, (2, 0))
        assert (result.numpy().dtype, result.numpy().tolist()) == (result.dtype, rows(2, start).tolist())
        back = session.run({"x": result, "v": rows(2, start)}, "z", on_gpu=False)
        assert {name: each.tolist() for name, each in back.items()} == {"z": rows(2, start).tolist()}


@pytest.mark.parametrize(("end", "expected"), [("Identity(all)", 0), ("Slice(all, one, far, one)", 1)])
def test_only_a_cache_that_keeps_its_size_is_captured(end, expected, caplog):
    text = f"g (float[1, P, 2] c, float[1, 1, 2] x) => (float[1, Q, 2] d) {{ all = Concat<axis=1>(c, x) d = {end} }}"
    session = capturing(parse(text, one=np.array([1]), far=np.array([1 << 30])))
    for _ in range(5):
        session.run({"c": np.zeros((1, 3, 2)), "x": np.zeros((1, 1, 2))})
    assert (captures(caplog), "grows with each call" in caplog.text) == (expected, not expected)


def taken_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


@stand_ins_only
@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_graphs_share_one_copy_of_the_weights(kind, dtype, caplog):
    weights, options = np.ones((4096, 4096), dtype), onnxruntime.SessionOptions()
    model, before = (
        parse(f"g ({kind}[N, 4096] x) => ({kind}[N, 4096] y) {{ y = MatMul(x, w) }}", w=weights),
        taken_bytes(),
    )
    session = Session(model, session_options=options)
    for count in range(1, 7):
        session.warm_up({"x": np.zeros((count, 4096))})
    assert captures(caplog) == 6 and 1 <= (taken_bytes() - before) / weights.nbytes < 2
    assert (
        ctypes.string_at(session._model.loaded._settings.weights["w"].data_ptr(), weights.nbytes) == weights.tobytes()
    )
    del session
    gc.collect()
    assert taken_bytes() - before < weights.nbytes / 2
    options.add_initializer("w", onnxruntime.OrtValue.ortvalue_from_numpy(np.ones(1)))  # They have none of that name.


def test_warmed_graphs_are_never_evicted(caplog):
    session = Session(
        parse("g (float[N, 2] x) => (float[N, 2] y) { y = Identity(x) }"), buckets={"N": [4]}, cuda_graphs=1
    )
    session.warm_up()
    assert captures(caplog) == 1
    for count in [3, 1] + [9] * 120:
        assert session.run({"x": rows(count, count)})["y"].tolist() == rows(count, count).tolist()
    assert captures(caplog) == 1


@pytest.mark.parametrize(("free", "expected"), [(0.9, 6), (0.1, 4)])
def test_past_four_graphs_the_card_must_have_room(free, expected, caplog, monkeypatch):
    monkeypatch.setattr(Device, "memory", lambda _: (free * 2**30, 2**30))
    session = capturing(mover())
    for count in [*range(1, 7)] * 4:
        session.run({"x": rows(count)})
    assert captures(caplog) == expected


def test_the_layout_never_adds_a_copy_through_the_host(caplog):
    text = """g (float16[N, 8, H, W] x) => (float16[N, 8, H, W] y) { h = Conv(x, w) r = Reshape(h, groups)
        n = InstanceNormalization(r, scale, scale) s = Shape(h) b = Reshape(n, s) y = Conv(b, w) }"""
    weights = {"w": np.ones((8, 8, 1, 1), np.float16), "scale": np.ones(2, np.float16), "groups": np.array([0, 2, -1])}
    session = Session(parse(text, **weights))
    assert session._model.loaded.plain.get_provider_options()[session.provider]["prefer_nhwc"] == "0"
    assert "copies to or from the host" in caplog.text


@pytest.mark.parametrize(
    ("is_here", "given", "expected"), [(1, {}, "1"), (0, {}, "0"), (1, {"fuse_conv_bias": 0}, "0")]
)
def test_tuned_settings_hold_on_their_card_and_only_known_ones(is_here, given, expected, recwarn):
    model, card = convolutions("float16"), Device(CUDA, 0).name if is_here else "another card"
    settings = "fuse_conv_bias=1 cuda_graphs=0 user_compute_stream=64 prefer_nhwc=maybe"
    onnx.helper.set_model_props(model, {"amp_convert.card": card, "amp_convert.settings": settings})
    session = Session(model, provider_options=given)
    options = session._model.loaded.plain.get_provider_options()[session.provider]
    assert (options["fuse_conv_bias"], options["user_compute_stream"], options["prefer_nhwc"]) == (expected, "0", "1")
    assert (session._model.graphs is None, len(recwarn)) == (is_here, is_here)


def test_a_transposed_convolution_keeps_the_layout_and_refuses_a_fused_bias():
    text = """g (float16[1, 64, 4, 4] x) => (float16[1, 64, 4, 4] y) {
        a = Conv(x, w) c = Conv(a, w) y = ConvTranspose(c, v, b) }"""
    weights = np.ones((64, 64, 1, 1), np.float16)
    model = parse(text, w=weights, v=weights * 2, b=np.ones(64, np.float16))
    with pytest.raises(InputError, match="ConvTranspose with a bias"):
        Session(model, provider_options={"fuse_conv_bias": True})
    marks = {"amp_convert.card": Device(CUDA, 0).name, "amp_convert.settings": "fuse_conv_bias=1"}
    onnx.helper.set_model_props(model, marks)
    with pytest.warns(RuntimeWarning, match="ConvTranspose with a bias"):
        session = Session(model)
    assert session._model.loaded.plain.get_provider_options()[session.provider]["prefer_nhwc"] == "1"
    assert session.run({"x": np.ones((1, 64, 4, 4))})["y"].shape == (1, 64, 4, 4)


def test_a_kernel_that_is_an_input_keeps_the_usual_layout():
    text = """g (float16[1, 8, 4, 4] x, float16[8, 8, 1, 1] w) => (float16[1, 8, 4, 4] y) {
        a = Conv(x, w) y = Conv(a, w) }"""
    session = Session(parse(text))
    assert session._model.loaded.plain.get_provider_options()[session.provider]["prefer_nhwc"] == "0"


def test_sessions_that_share_an_allocator_have_no_graphs(caplog):
    (options := onnxruntime.SessionOptions()).add_session_config_entry("session.use_env_allocators", "1")
    Session(mover(), session_options=options, cuda_graphs=2).warm_up({"x": rows(1)})
    assert captures(caplog) == 0 and "use_env_allocators" in caplog.text


@stand_ins_only
def test_weights_that_the_runtime_folds_count_against_the_limit(caplog, monkeypatch):
    text = "g (float16[N, 2048] x) => (float16[N, 2048] y) { t = Transpose(w) a = MatMul(x, w) y = MatMul(a, t) }"
    monkeypatch.setattr(cuda_graphs, "PRIVATE_BYTES", 12 << 20)
    session = capturing(parse(text, w=np.ones((2048, 2048), np.float16)))
    for count in [1, 2, 3] * 3:
        session.run({"x": np.zeros((count, 2048))})
    assert list(session._model.loaded._settings.weights) == ["w"] and captures(caplog) == 1
