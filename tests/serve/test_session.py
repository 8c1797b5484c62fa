"""Session on the CPU provider."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from amp_convert import convert_model
from amp_convert.errors import CannotRunError, InputError
from amp_convert.serve.session import Session
from helpers import parse, relative_error, standard_feed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
BF16 = ml_dtypes.bfloat16


def doubler():
    return parse("g (float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }")


class Result:
    def save(self, path):
        onnx.save(doubler(), path)


@pytest.mark.parametrize("form", ["str", "path", "text", "proto", "ir", "result"])
def test_each_form_of_model(form, tmp_path):
    onnx.save(doubler(), path := tmp_path / "model.onnx")
    onnx.save(doubler(), text := tmp_path / "model.onnxtxt")
    forms = {"str": str(path), "path": path, "text": text, "proto": doubler(), "ir": ir.load(path), "result": Result()}
    session = Session(forms[form], "cpu")
    assert session.provider == "CPUExecutionProvider"
    assert session.run({"x": [[1, 2]]})["y"].tolist() == [[2, 4]]


def test_its_temporary_file_goes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    session = Session(doubler(), "cpu")
    assert list(tmp_path.iterdir())
    del session
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_bf16_is_emulated_with_a_notice_and_keeps_its_types():
    model = parse("g (bfloat16[N, 2] x) => (bfloat16[N, 1] y) { y = MatMul(x, w) }", w=np.ones((2, 1), BF16))
    with pytest.warns(RuntimeWarning, match="bf16.*emulated"):
        session = Session(model, "cpu")
    for x in (np.array([[256, 2], [1, 3]], BF16).T, np.array([[256.0, 1], [2, 3]])):
        y = session.run({"x": x})["y"]
        assert (y.dtype, y.tolist()) == (BF16, [[256], [5]])  # bf16 has no 257.


def test_bf16_between_fp32_inputs_and_outputs_is_emulated_too():
    model = parse("g (float[1] x) => (float[1] y) { a = Cast<to=16>(x) b = Mul(a, a) y = Cast<to=1>(b) }")
    with pytest.warns(RuntimeWarning, match="emulated"):
        assert Session(model, "cpu").run({"x": [17]})["y"].tolist() == [288]


def test_fp16_is_emulated_only_if_it_does_not_load():
    assert Session(parse("g (float16[1] x) => (float16[1] y) { y = Neg(x) }"), "cpu").run({"x": [1]})["y"] == -1
    model = parse(
        "g (float16[2] x) => (float16[2] y) { n = RandomNormal<shape=[2], dtype=10, mean=9.0>() y = Add(x, n) }"
    )
    with pytest.warns(RuntimeWarning, match="fp16.*emulated"):
        y = Session(model, "cpu").run({"x": [100, 100]})["y"]
    assert y.dtype == np.float16
    assert (abs(y - 109) < 8).all()


def test_torch_tensors_on_the_host():
    torch = pytest.importorskip("torch")
    session = Session(doubler(), "cpu")
    for x in (torch.ones(2, 3, requires_grad=True).T, torch.ones(3, 2, dtype=torch.bfloat16)):
        assert session.run({"x": x})["y"].tolist() == [[2, 2]] * 3


def test_strings_sequences_and_overridden_initializers():
    text = """g (string[N] s, seq(float) q, float[1] k) => (string[N] t, seq(float) r) {
        t = Identity(s) r = SequenceInsert(q, k) }"""
    session = Session(parse(text, k=np.array([5], np.float32)), "cpu")
    feed = {"s": ["é", "b"], "q": [np.zeros(1, np.float32)]}
    assert session.run(feed)["t"].tolist() == ["é", "b"]
    assert session.run(feed)["r"] == [0, 5]
    assert session.run(feed | {"k": [6]})["r"] == [0, 6]


def test_threads_get_their_own_results():
    session = Session(doubler(), "cpu")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: session.run({"x": np.full((1 + n % 3, 2), n)})["y"], range(200)))
    assert all((result == 2 * n).all() for n, result in enumerate(results))


class OnGpu:
    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "'x' is missing: the model takes x"),
        ({"x": [[1, 2]], "z": 1}, "no input 'z'"),
        ({"x": [[1, 2, 3]]}, r"shape \[1, 3\]: give one of shape \[\?, 2\]"),
        ({"x": [1, 2]}, r"shape \[2\]"),
        ({"x": [["a", "b"]]}, "not an array of numbers"),
        ({"x": [[1], [1, 2]]}, "not an array of numbers"),
        ({"x": [[1e300, 1]]}, "float32 cannot hold"),
        ({"x": OnGpu()}, "on a GPU"),
    ],
)
def test_bad_feeds(feed, message):
    with pytest.raises(InputError, match=message):
        Session(doubler(), "cpu").run(feed)


@pytest.mark.parametrize("ids", [[0.5], [2**40], [7]])
def test_integers_are_never_truncated_or_out_of_range(ids):
    session = Session(parse("g (int32[N] ids) => (float[N] y) { y = Gather(table, ids) }", table=(4,)), "cpu")
    with pytest.raises(InputError, match=r"int32 cannot hold|out of data bounds"):
        session.run({"ids": ids})


def test_a_model_that_does_not_load_is_one_line():
    with pytest.raises(CannotRunError, match=r"^CPUExecutionProvider cannot load the model: [^\n]*Nothing[^\n]*$"):
        Session(parse("g (float[1] x) => (float[1] y) { y = com.microsoft.Nothing(x) }"), "cpu")


@pytest.mark.parametrize("keywords", [{"cuda_graphs": -1}, {"provider_options": {"enable_cuda_graph": 1}}])
def test_bad_graph_settings(keywords):
    with pytest.raises(InputError, match="cuda_graphs"):
        Session(doubler(), **keywords)


def test_an_old_runtime_is_warned_of():
    model = doubler()
    onnx.helper.set_model_props(model, {"amp_convert.oldest_runtime": "1.9"})
    Session(model, "cpu")
    onnx.helper.set_model_props(model, {"amp_convert.oldest_runtime": "1.100"})
    with pytest.warns(RuntimeWarning, match=r"needs ONNX Runtime 1\.100"):
        Session(model, "cpu")


def test_a_conversion_runs_as_it_is():
    model = parse("g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    feed = standard_feed(model)
    with pytest.warns(RuntimeWarning) as notices:  # An old runtime adds one of its own.
        converted = Session(convert_model(model, target_dtype="bf16", check=False), "cpu")
    assert "emulated" in str(notices[-1].message)
    assert 1e-3 < relative_error(converted.run(feed)["y"], Session(model, "cpu").run(feed)["y"]) < 1e-2


def test_outputs_can_be_selected():
    session = Session(parse("g (float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Abs(x) }"), "cpu")
    assert {name: each.tolist() for name, each in session.run({"x": [-1]}, "z").items()} == {"z": [1]}
    assert list(session.run({"x": [1]}, ["z", "y", "z"])) == ["z", "y"]
    for outputs in (["w"], []):
        with pytest.raises(InputError, match="choose from y, z"):
            session.run({"x": [1]}, outputs)
    with pytest.raises(InputError, match="leave out on_gpu"):
        session.run({"x": [1]}, on_gpu=True)


def test_session_options_are_used_and_not_changed(tmp_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("N", 3)
    with pytest.warns(RuntimeWarning, match="emulated"):  # For which the runtime's optimiser is turned off.
        Session(parse("g (bfloat16[N] x) => (bfloat16[N] y) { y = Neg(x) }"), "cpu", session_options=options)
    assert options.graph_optimization_level == onnxruntime.SessionOptions().graph_optimization_level
    plain = Session(doubler(), "cpu", session_options=options)._model.loaded.plain
    assert (plain.get_session_options().intra_op_num_threads, plain.get_inputs()[0].shape) == (1, [3, 2])
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    Session(doubler(), "cpu", session_options=options)
    assert onnx.load(tmp_path / "optimised.onnx").graph.node[0].op_type == "Add"
    with pytest.raises(InputError, match="SessionOptions"):
        Session(doubler(), "cpu", session_options={})


@pytest.mark.parametrize(
    "keywords", [{"cuda_graphs": "2"}, {"cuda_graphs": 1.5}, {"custom_ops": [1]}, {"provider_options": "a"}]
)
def test_an_argument_of_the_wrong_type(keywords):
    with pytest.raises(InputError, match=f"{next(iter(keywords))} is .*: give"):
        Session(doubler(), "cpu", **keywords)


def test_a_call_with_the_wrong_types():
    session = Session(doubler(), "cpu", custom_ops=None)
    for call in (session.run, session.warm_up):
        with pytest.raises(InputError, match="the feed is a list: give a dict"):
            call([1])
    with pytest.raises(InputError, match="there is no output 0"):
        session.run({}, 0)
