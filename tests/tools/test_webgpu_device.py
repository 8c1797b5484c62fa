import json
import os
import subprocess

import numpy as np
import onnx
import pytest

from helpers import parse, relative_error, run_plain, standard_feed
from places import WEBGPU, WEBGPU_DEVICE, on_webgpu, runs_on

# The provider has no kernel for Det.
MIXED = "g (float[4, 4] x) => (float[4, 4] y, float d) { h = MatMul(x, w)  y = Sigmoid(h)  d = Det(x) }"


def tool(*arguments, **options):
    return subprocess.run([*WEBGPU_DEVICE, *arguments], capture_output=True, text=True, **options)


@runs_on(WEBGPU)
def test_a_run_gives_outputs_placement_and_dispatches():
    model = parse(MIXED, w=(4, 4))
    opened, feed = on_webgpu(model), standard_feed(model)
    assert (opened.on_gpu, opened.on_cpu) == ({"MatMul": 1, "Sigmoid": 1}, {"Det": 1})
    for run in (opened.run(feed), opened.run(feed)):
        assert run.dispatches == 2
        assert relative_error(run.outputs["y"], run_plain(model, feed)["y"]) < 1e-5


@pytest.mark.webgpu
def test_the_command_reports_each_model_and_the_registry(tmp_path):
    onnx.save(parse(MIXED, w=(4, 4)), tmp_path / "good.onnx")
    (tmp_path / "bad.onnx").write_text("no model")
    np.savez(tmp_path / "feed.npz", x=np.ones((4, 4)))
    done = tool("bad.onnx", "good.onnx", "--inputs", "feed.npz", "--registry", "kernels.json", cwd=tmp_path)
    bad, good = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, bad["loads"], good["on_cpu"], good["dispatches"]) == (1, False, {"Det": 1}, 2)
    products = [row for row in json.loads((tmp_path / "kernels.json").read_text()) if row["op"] == "MatMul"]
    assert products and all("tensor(float16)" in row["types"]["T"] for row in products)


@pytest.mark.webgpu
def test_a_missing_installer_is_one_line(tmp_path):
    done = tool("--self-test", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PATH": str(tmp_path)})
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "install micromamba" in done.stderr
