"""Session, the commands and onnxruntime-web on the real WebGPU provider, with a software device."""

import contextlib
import io
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from amp_convert import InputError, Session, convert_model
from amp_convert.cli.main import main
from helpers import ROOT, parse, relative_error, run_plain
from places import WEBGPU, WEBGPU_DEVICE, runs_on

PROVIDER = "WebGpuExecutionProvider"
TINY = ROOT / "models" / "tiny.onnx"
SQUARE = "g (float16[n] x) => (float16[n] y) { square = Mul(x, x)  y = Div(square, x) }"


def tokens(seed=0):
    """More than 32 of them, from where the provider's fused attention is wrong."""
    ids = np.random.default_rng(seed).integers(0, 16, (2, 40))
    return {"input_ids": ids, "attention_mask": (np.arange(40) < [[40], [33]]).astype(np.int64)}


@runs_on(WEBGPU)
def test_it_is_used_only_when_it_is_named():
    assert Session(parse(SQUARE), "webgpu").run({"x": [2, 300]})["y"].tolist() == [2, np.inf]
    assert Session(parse(SQUARE)).provider == "CPUExecutionProvider"  # Though the runtime now lists the plugin.


@runs_on(WEBGPU)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_threads_share_sessions():
    result = convert_model(TINY, target="webgpu", check=False)
    sessions, feeds = [Session(result, "webgpu") for _ in range(2)], [tokens(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda session, feed: session.run(feed)["logits"], sessions * 4, feeds)
    for feed, actual in zip(feeds, outputs, strict=True):
        assert relative_error(actual, run_plain(TINY, feed)["logits"]) < 1e-2


@runs_on(WEBGPU)
@pytest.mark.parametrize(
    "command", ["run {1}", "bench {0} {1} --runs=1", "bench {1} --runs=1 --plain", "verify {0} {1}"]
)
def test_the_commands_take_it(command, tmp_path):
    original, converted = tmp_path / "original.onnx", tmp_path / "converted.onnx"
    onnx.save(parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(64, 64)), original)
    convert_model(original, target="webgpu", check=False).save(converted)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*(each.format(original, converted) for each in command.split()), "--provider=webgpu"]) == 0
    assert PROVIDER in printed.getvalue()


@runs_on(WEBGPU)
def test_fused_attention_is_warned_of_and_never_packed():
    model = parse(
        "g (float[b, s, 64] x) => (float[b, s, 64] y) { y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x) }"
    )
    with pytest.warns(RuntimeWarning, match="MultiHeadAttention is wrong from 32 tokens"):
        Session(model, "webgpu")
    with pytest.raises(InputError, match=f"which {PROVIDER} gets wrong"):
        Session(model, "webgpu", skip_padding=True)


@pytest.mark.webgpu
def test_a_converted_folder_runs_in_onnxruntime_web(tmp_path):
    (source := tmp_path / "source" / "onnx").mkdir(parents=True)
    shutil.copy(TINY, source / "model.onnx")
    assert main([str(source), "-o", str(tmp_path / "out"), "--target=webgpu"]) == 0
    converted = tmp_path / "out" / "onnx" / "model_fp16.onnx"

    feed = tokens()
    request = {
        name: {"type": "int64", "dims": each.shape, "data": each.ravel().tolist()} for name, each in feed.items()
    }
    command = [*WEBGPU_DEVICE, "--web", converted]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, timeout=600)
    if done.returncode == 2 and not os.environ.get("REQUIRE_NODE"):
        pytest.skip(f"no onnxruntime-web: {done.stderr[-500:]}")
    assert done.returncode == 0, done.stderr[-2000:]
    answer = json.loads(done.stdout)
    logits = np.reshape(answer["outputs"]["logits"]["data"], answer["outputs"]["logits"]["dims"])
    # An error of fp32's size would mean that it did not compute in 16 bits.
    assert answer["dispatches"] > 17 and 1e-4 < relative_error(logits, run_plain(TINY, feed)["logits"]) < 1e-2
