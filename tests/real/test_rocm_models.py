"""The models of models/fetch.py, converted for ROCm and run on that provider with stand-in libraries."""

import pytest
from targets.rocm_support import compared

from amp_convert import convert_model
from helpers import fetched

pytestmark = [pytest.mark.real, pytest.mark.dry_run]

TEXT = ("bert", "deberta", "gpt2", "minilm", "modernbert", "qwen2_past", "smollm2", "smollm2_past", "t5")
IMAGES = ("detr", "dinov2", "layout", "ocr_detector", "resnet50", "unet", "unet_dynamo", "vae_decoder", "vit")
SOUND = ("basic_pitch", "nemo80", "silero", "wav2vec2", "wespeaker")


def on_rocm(name, folder):
    convert_model(fetched(name), target="rocm", check=False).save(output := folder / "model.onnx")
    (pair,) = compared((fetched(name), output, fetched(name, ".npz")))
    output.unlink()
    return pair


@pytest.mark.parametrize("name", [*TEXT, *IMAGES, *SOUND])
def test_it_runs_no_more_nodes_than_its_original(name, tmp_path):
    pair = on_rocm(name, tmp_path)
    assert pair.converted["runs"], pair.converted["error"]
    assert not pair.moved_to_the_cpu
    assert pair.extra_nodes <= 0


def test_piper_loads(tmp_path):
    """It cannot run here, since the length of its output is computed on the GPU."""
    assert on_rocm("piper", tmp_path).converted["loads"]
