"""The metadata of converted models, as earlier releases stored it."""

import onnx
import pytest

from amp_convert import InputError, convert_model
from amp_convert.files.load import load
from amp_convert.graph import metadata
from amp_convert.graph.metadata import SharedCache, SizeLimit
from amp_convert.targets import CPU, TARGETS
from decoders import decoder

# The first seven are what the first release wrote for this decoder. The others come from later stages.
STORED = {
    "amp_convert.dtype": "fp16",
    "amp_convert.error": "unchecked",
    "amp_convert.limits": '[{"most":65535,"terms":[[1,[["input_ids",0]]]],"below_sm":0}]',
    "amp_convert.oldest_runtime": "1.32",
    "amp_convert.shared_cache": '{"mask":"attention_mask","tokens":"input_ids","past":"past0k","positions":["position_ids"],"longest":262144,"longest_below_sm80":262144,"refuses":"left padding, any padding after the first step, several new tokens on a past in a batch, \'position_ids\' that do not count from 0, or more than 262144 tokens"}',
    "amp_convert.target": "cuda",
    "amp_convert.version": "0.1.0",
    "amp_convert.card": "NVIDIA H100 sm90",
    "amp_convert.settings": "fuse_conv_bias=1 cuda_graphs=0",
    "amp_convert.padding": '["size_8", "size_18"]',
    "amp_convert.tf32": "off",
}
KEYS = [each for each in vars(metadata).values() if isinstance(each, metadata.Key)]


def marked(properties):
    onnx.helper.set_model_props(model := decoder(), properties)
    return load(model)


def test_stored_metadata_is_read_whole():
    model = marked(STORED)
    assert {key.name: key.of(model) for key in KEYS} == {
        "weights_only": "",
        "dtype": "fp16",
        "error": "unchecked",
        "limits": [SizeLimit(65535, ((1, (("input_ids", 0),)),), 0)],
        "oldest_runtime": "1.32",
        "shared_cache": SharedCache("attention_mask", "input_ids", "past0k", ("position_ids",), 262144, 262144),
        "target": "cuda",
        "tf32": "off",
        "version": "0.1.0",
        "card": "NVIDIA H100 sm90",
        "settings": "fuse_conv_bias=1 cuda_graphs=0",
        "padding": ["size_8", "size_18"],
    }
    assert metadata.marked_shared_cache(model).longest == 262144
    assert metadata.marked_limits(model, TARGETS["cuda"].provider) and not metadata.marked_limits(model, CPU)


def test_it_is_still_written_in_that_form():
    old, new = marked(STORED), load(convert_model(decoder(), cache="shared", check=False).model)
    for key in (metadata.VERSION, metadata.TUNED_GPU, metadata.TUNED_SETTINGS, metadata.PADDING, metadata.TF32):
        key.set(new, key.of(old))
    assert new.metadata_props == STORED


@pytest.mark.parametrize("key", [metadata.LIMITS, metadata.PADDING, metadata.SHARED_CACHE], ids=lambda key: key.name)
@pytest.mark.parametrize("text", ["", "[1]", "{}", '{"other":' + "[" * 100_000], ids=lambda text: text[:9])
def test_a_damaged_value_is_refused_and_the_others_are_still_read(key, text):
    model = marked(STORED | {f"amp_convert.{key.name}": text})
    with pytest.raises(InputError, match=f"amp_convert.{key.name} .* is damaged; convert its original again"):
        key.of(model)
    assert metadata.DTYPE.of(model) == "fp16"
