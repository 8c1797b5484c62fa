"""Session on the CUDA provider: under the stand-ins everywhere, and on a GPU where there is one."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import amp_convert
from amp_convert.serve.session import Session
from helpers import DRY_RUN, ROOT, dry_run, fetched, parse, relative_error

NETWORK = """g (float[N, 64] x) => (float[N, 64] y) {
    a = Gemm(x, w, b) r = Relu(a) c = Concat<axis=1>(r, x) m = MatMul(c, v) y = Softmax(m) }"""


def network():
    return parse(NETWORK, w=(64, 64), b=(64,), v=(128, 64))


@pytest.mark.dry_run
def test_the_dry_run_counts_a_captured_run_once(tmp_path):
    onnx.save(network(), model := tmp_path / "model.onnx")
    np.savez(feed := tmp_path / "feed.npz", x=np.ones((2, 64)))
    plain, captured = (dry_run(model, "--inputs", feed, f"--option=enable_cuda_graph={on}")[0]["run"] for on in (0, 1))
    assert 0 < captured["launches"] <= plain["launches"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 1e-2), ("bf16", 5e-2)])
def test_threads_get_the_fp32_results(dtype, tolerance):
    original = Session(network(), "cpu")
    converted = Session(amp_convert.convert_model(network(), target_dtype=dtype), "cuda", cuda_graphs="auto")
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.standard_normal((batch, 64))} for batch in [1, 8, 300, 2, 5, 4000] * 20]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(converted.run, feeds))
    for feed, result in zip(feeds, results, strict=True):
        assert relative_error(result["y"], original.run(feed)["y"]) < tolerance


@pytest.mark.gpu
def test_torch_tensors_go_in_and_out():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    on_cpu, on_gpu = Session(network(), "cpu"), Session(network(), cuda_graphs="auto")
    inputs = [torch.randn(4, 64, device="cuda") for _ in range(8)]
    results = [torch.from_dlpack(on_gpu.run({"x": x})["y"]) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert y.is_cuda
        assert relative_error(y.cpu(), on_cpu.run({"x": x.cpu()})["y"]) < 1e-2


@pytest.mark.gpu
def test_random_numbers_stay_random():
    session = Session(parse("g (float[8] x) => (float[8] y) { y = RandomNormalLike(x) }"), "cuda", cuda_graphs="auto")
    assert len({session.run({"x": np.zeros(8)})["y"].tobytes() for _ in range(8)}) == 8


@pytest.mark.gpu
@pytest.mark.real
@pytest.mark.parametrize("name", ["minilm", "resnet50", "bert", "gpt2"])
def test_real_models_replay_on_new_inputs(name, caplog):
    path = fetched(name)
    caplog.set_level("INFO", "amp_convert")
    original, converted = Session(path, "cpu"), Session(amp_convert.convert_model(path), "cuda", cuda_graphs="auto")
    feed = dict(np.load(path.with_suffix(".npz")))
    for shift in range(6):
        rolled = {key: np.roll(array, shift, axis=0) for key, array in feed.items()}
        (actual,), (expected,) = converted.run(rolled).values(), original.run(rolled).values()
        real = rolled["attention_mask"] == 1 if "attention_mask" in rolled else ...
        assert relative_error(actual[real], expected[real]) < 1e-2
    assert "captured a CUDA graph" in caplog.text


@pytest.mark.dry_run
@pytest.mark.real
@pytest.mark.parametrize("sm", [75, 80])
def test_after_the_warm_up_each_request_is_a_replay_of_fused_attention(sm):
    benchmark = [sys.executable, ROOT / "benchmarks" / "serving.py", fetched("minilm"), "--count-only"]
    command = [*DRY_RUN, f"--sm={sm}", "--exec", *benchmark, "--buckets", "16", "40", "64"]
    counts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (counts["graphs"], counts["other launches"]) == (3, 0)
    assert counts["replays"] == 1000
    assert list(counts["attention"]) == ["EFFICIENT_ATTENTION"]
    assert 1 <= counts["MiB"]["warmed up"] / counts["MiB"]["weights"] < 1.5


@pytest.mark.gpu
@pytest.mark.real
def test_padded_replays_give_the_fp32_results():
    path = fetched("minilm")
    original, sample = Session(path, "cpu"), dict(np.load(path.with_suffix(".npz")))
    session = Session(amp_convert.convert_model(path), "cuda", buckets={"sequence_length": [16, 64]})
    session.warm_up()
    feeds = [{name: each[:1, :length] for name, each in sample.items()} for length in range(1, 40)]
    with ThreadPoolExecutor(8) as pool:
        for feed, results in zip(feeds, pool.map(session.run, feeds), strict=True):
            assert all(relative_error(results[name], each) < 1e-2 for name, each in original.run(feed).items())
