"""The convolutional, detection and diffusion models of models/fetch.py, converted with their samples as data."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
from conversions import converted

from amp_convert import verify_model
from helpers import fetched, gpu_session, on_every_card, op_counts, relative_error, run_emulated, run_plain


class Expected(NamedTuple):
    """As measured for docs/benchmarks.md."""

    launches: int
    attentions: int
    lacks: tuple[str, ...]


DIFFUSION = ("Conv", "InstanceNormalization")
EXPECTED = {
    "unet": Expected(192, 8, DIFFUSION),
    "unet_dynamo": Expected(193, 8, DIFFUSION),
    "vae_decoder": Expected(63, 1, DIFFUSION),
    "layout": Expected(340, 0, ("Clip", "Div")),
    "ocr_detector": Expected(231, 0, ("Clip", "Div", "BatchNormalization")),
    "detr": Expected(466, 18, ("Softmax",)),
}
pytestmark = [pytest.mark.real, pytest.mark.xdist_group("vision models")]


@pytest.fixture(scope="module", params=EXPECTED)
def real(request):
    """The original's path, its sample, the result and the converted file."""
    feed = dict(np.load((path := fetched(request.param)).with_suffix(".npz")))
    result = converted(path, "--data", f"{path.stem}.npz")
    return path, feed, result, result.output


def test_every_heavy_op_is_fp16_and_the_result_is_close_on_real_inputs(real):
    path, feed, result, output = real
    heavy, counts = result.summary["heavy_ops"], op_counts(onnx.load(output))
    assert result.summary["check"]["status"] == "passed" and heavy["low"] == heavy["total"]
    assert counts.keys().isdisjoint(EXPECTED[path.stem].lacks) and (not counts["NhwcConv"] or counts["Transpose"] == 2)
    actual = run_emulated(output, feed)
    assert max(relative_error(actual[name], wanted) for name, wanted in run_plain(path, feed).items()) < 1e-2


@pytest.mark.dry_run
def test_launches_on_every_card(real, tmp_path):
    path, feed, _, output = real
    expected = EXPECTED[path.stem]
    results = {each["sm"]: each for each in on_every_card([output], {"sample": feed}, tmp_path)}
    assert results[90]["run"]["launches"] <= expected.launches
    assert {(each["memcpy"], sum(each["run"]["attention"].values())) for each in results.values()} == {
        (0, expected.attentions)
    }


@pytest.mark.gpu
def test_on_a_gpu_the_outputs_agree_with_fp32(real):
    path, feed, _, output = real
    assert verify_model(path, output, data=feed, provider=gpu_session(output).provider).error < 1e-2
