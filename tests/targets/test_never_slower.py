"""With default options, a result launches no more than its original, but for one Cast for each float input and output."""

from collections import Counter

import numpy as np
import onnx
import pytest
from conversions import converted
from targets.conflicts import AROUND_FP32, CENTRED, CONFLICTS, COPIES_A_SIZE, fewest_inner_casts, float_ends

from helpers import CASES, REAL, case_feed, dry_run, fetched, standard_feed

pytestmark = pytest.mark.dry_run

REFUSED = ("all_outputs_chaotic", "softmax_axis_out_of_range")
# The dry run takes no strings.
UNRUNNABLE = ("string_input_large_lookup",)
# The cases that miss, and by how many launches. One that no longer does must be taken out.
MISSES = {
    **AROUND_FP32,
    **CENTRED,
    # Padding the keys for the fused attention, and guarding its empty rows, take more launches than that kernel saves.
    "cross_attention_no_kept_key": 1,
    "cross_attention_odd_key_count": 7,
    "mask_fully_masked_row": 2,
    "mask_rebuilt_per_layer_with_cache": 11,
    "shared_cache_packed_positions": 5,
    "shared_cache_prefix_from_other_input": 6,
    "shared_cache_window_on_new_tokens": 3,
}
# With the flags that tests/real gives them.
PLAIN = "bert deberta dinov2 gpt2 minilm modernbert qwen2_past resnet50 smollm2 smollm2_past t5 vit wav2vec2"
WITH_DATA = "basic_pitch detr layout nemo80 ocr_detector silero unet unet_dynamo vae_decoder wespeaker"
MODELS = f"{PLAIN} {WITH_DATA}"
EXPORTS = ("flan_t5_small", "whisper_tiny")
# These compute sizes from values, which the dry run lacks.
CANNOT_RUN = ("piper",)
# Smaller siblings of bert and t5, for the WebGPU benchmark. CI does not fetch them.
SIBLINGS = ("distilbert", "t5_small")
# For exports that come with no sample. Any other open axis is 4.
WHISPER_SIZES = {"feature_size": 80, "encoder_sequence_length": 3000}


def on_cuda(path, output, feed, folder):
    """The dry run's results for the original and the converted model."""
    np.savez(folder / "feed.npz", **feed)
    return dry_run(path, output, "--inputs", folder / "feed.npz")


def excess(model, original, result):
    assert [each["run"].get("error") for each in (original, result)] == [None, None]
    return result["run"]["launches"] - original["run"]["launches"] - float_ends(model)


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(CASES.glob("*/*.onnxtxt")) if path.stem not in (*REFUSED, *UNRUNNABLE)],
    ids=lambda path: path.stem,
)
def test_case(path, tmp_path):
    model = onnx.parser.parse_model(path.read_text())
    original, result = on_cuda(path, converted(path).output, case_feed(path), tmp_path)
    found = excess(model, original, result)
    if path.stem in CONFLICTS:
        assert found == CONFLICTS[path.stem] == fewest_inner_casts(path.stem, "cuda")
    elif path.stem in COPIES_A_SIZE:
        assert (found, original["memcpy"], result["memcpy"]) == (COPIES_A_SIZE[path.stem], 1, 0)
    elif path.stem in MISSES:
        assert 0 < found <= MISSES[path.stem]
    else:
        assert found <= 0


@pytest.mark.real
@pytest.mark.parametrize("name", MODELS.split())
def test_real_model(name, tmp_path):
    path = fetched(name)
    feed = dict(np.load(path.with_suffix(".npz")))
    flags = ("--data", f"{name}.npz") if name in WITH_DATA.split() else ()
    found = on_cuda(path, converted(path, *flags).output, feed, tmp_path)
    assert excess(onnx.load(path, load_external_data=False), *found) <= 0


@pytest.mark.real
@pytest.mark.parametrize("name", CANNOT_RUN)
def test_a_real_model_that_cannot_run_here_has_no_more_nodes_on_the_gpu(name, tmp_path):
    def on_the_gpu(found):
        placed = Counter(found["ops"]) - Counter(found["cpu_integer"])
        return sum(count for op, count in placed.items() if op not in ("Reshape", "Shape", "Squeeze", "Unsqueeze"))

    path = fetched(name)
    feed = dict(np.load(path.with_suffix(".npz")))
    original, result = on_cuda(path, converted(path, "--no-check").output, feed, tmp_path)
    assert original["run"]["status"] == "not possible here" and on_the_gpu(result) <= on_the_gpu(original)


@pytest.mark.real
@pytest.mark.parametrize("part", ["encoder_model", "decoder_model", "decoder_with_past_model"])
@pytest.mark.parametrize("name", EXPORTS)
def test_real_export(name, part, tmp_path):
    path = fetched(name, "") / f"{part}.onnx"
    model = onnx.load(path, load_external_data=False)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim if value.name == "input_features" else ():
            dim.dim_value = WHISPER_SIZES.get(dim.dim_param, dim.dim_value or 4)
    output = converted(path.parent).output / path.name
    assert excess(model, *on_cuda(path, output, standard_feed(model, 4), tmp_path)) <= 0


@pytest.mark.real
def test_no_fetched_model_is_left_out():
    fetched("minilm")
    found = {path.stem for path in REAL.glob("*.onnx")} | {path.parent.name for path in REAL.glob("*/config.json")}
    assert found <= {*MODELS.split(), *CANNOT_RUN, *EXPORTS, *SIBLINGS}
