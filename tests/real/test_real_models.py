"""The models of models/fetch.py, converted with the plain command's defaults. Each is skipped if it was not fetched."""

import numpy as np
import onnx
import pytest

from amp_convert import convert_model, verify_model
from amp_convert.runtime.emulation import run_emulated
from helpers import REAL, dry_run, gpu_session, op_counts, relative_error

# The most launches in the dry run: fused, and unfused (those of ONNX Runtime's own float16 conversion of
# the same file, as in docs/benchmarks.md).
LAUNCHES = {
    "resnet50": (177, 177),
    "bert": (145, 331),
    "vit": (145, 288),
    "gpt2": (145, 306),
    "minilm": (66, 154),
    "t5": (190, None),
    "smollm2": (550, None),
}

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("real models")]


def fetched(name):
    if not (path := REAL / f"{name}.onnx").exists():
        pytest.skip(f"run: python models/fetch.py {name}")
    return path


@pytest.fixture(scope="module", params=LAUNCHES)
def real(request, tmp_path_factory):
    """The original's path, the result of a conversion with no data, and the converted file."""
    path = fetched(request.param)
    result, output = convert_model(path), tmp_path_factory.mktemp("real") / path.name
    result.save(output)
    yield path, result, output
    output.unlink()


def test_every_heavy_op_is_fp16_in_half_the_bytes_and_close_on_real_inputs(real):
    path, result, output = real
    summary = result.summary()
    assert summary["heavy_ops"]["low"] == summary["heavy_ops"]["total"] > 40
    assert output.stat().st_size <= 0.52 * path.stat().st_size
    assert summary["casts"] <= (7 if path.stem in ("t5", "smollm2") else 2)
    assert "Softmax" not in op_counts(onnx.load(output))
    onnx.checker.check_model(output, full_check=True)
    assert verify_model(path, output, data=path.with_suffix(".npz")).error < 5e-3


def assert_runs_on_cuda(output, feed, most):
    (found,) = dry_run(output, "--inputs", feed)
    assert (found["loads"], found["cpu_float"], found["run"]["status"]) == (True, {}, "ok")
    assert found["run"]["launches"] <= most


@pytest.mark.dry_run
def test_launches_and_cuda_graph(real):
    path, _, output = real
    assert_runs_on_cuda(output, path.with_suffix(".npz"), LAUNCHES[path.stem][0])
    assert dry_run(output, "--option", "enable_cuda_graph=1")[0]["loads"]


@pytest.mark.dry_run
@pytest.mark.parametrize("name", [name for name, most in LAUNCHES.items() if most[1]])
def test_launches_unfused(name, tmp_path):
    convert_model(fetched(name), fuse=False, check=False).save(output := tmp_path / "model.onnx")
    assert_runs_on_cuda(output, REAL / f"{name}.npz", LAUNCHES[name][1])
    output.unlink()


def test_piper_meets_the_tolerance_with_most_of_its_arithmetic_in_fp16():
    result = convert_model(fetched("piper"), data=REAL / "piper.npz")
    assert result.check.error < 1e-2 and not result.check.chaotic and result.summary()["arithmetic_share"] > 0.85


@pytest.mark.parametrize("name", ["t5", "smollm2"])
def test_verify_fails_a_blanket_conversion_and_names_the_overflow(name, tmp_path):
    float16 = pytest.importorskip("onnxruntime.transformers.float16")
    onnx.save(
        float16.convert_float_to_float16(onnx.load(fetched(name)), keep_io_types=True),
        output := tmp_path / "model.onnx",
    )
    verdict = verify_model(fetched(name), output)
    output.unlink()
    assert verdict.status == "failed" and verdict.first_bad_tensor and "overflows" in verdict.why


@pytest.mark.gpu
def test_on_a_gpu_the_outputs_agree_with_fp32_and_the_emulator(real):
    path, _, output = real
    feed, session = dict(np.load(path.with_suffix(".npz"))), gpu_session(output)
    assert verify_model(path, output, data=feed, provider=session.provider).error < 1e-2
    rows = feed["attention_mask"] == 1 if "attention_mask" in feed else slice(None)
    actual = session.run(feed)
    for name, expected in run_emulated(output, feed).items():
        assert relative_error(actual[name][rows], expected[rows]) < 1e-2
