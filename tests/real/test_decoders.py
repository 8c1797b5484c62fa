"""Optimum's exports with a cache, from models/fetch.py, converted with no data."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from conversions import converted

from amp_convert import Session
from helpers import all_nodes, fetched, on_every_card, relative_error, run_emulated

# The heavy ops and the layers; and by the form of the cache, the launches of a step as in docs/benchmarks.md.
DECODERS = {
    "qwen2_past": (20, 2, {"keep": 66, "low": 58, "shared": 52}),
    "smollm2_past": (272, 30, {"keep": 712, "low": 592, "shared": 358}),
}

pytestmark = pytest.mark.real


def cache_flags(cache):
    """None for the default, so that other tests share that conversion."""
    return () if cache == "keep" else ("--cache", cache)


def sized(feed, length, past):
    """Inputs of one row, for that many new tokens on that many cached ones."""

    def shape(name, array):
        if name.startswith("past"):
            return 1, array.shape[1], past, array.shape[3]
        return 1, length + past * (name == "attention_mask")

    return {name: np.ones(shape(name, array), array.dtype) for name, array in feed.items()}


def greedy(run, feed, count):
    """The tokens that follow a step, and that step's logits."""
    tokens, logits = [], []
    for _ in range(count):
        results = run(feed)
        logits.append(results["logits"])
        tokens.append(logits[-1][:, -1:].argmax(-1))
        feed = {
            name.replace("present", "past_key_values"): each for name, each in results.items() if each.ndim == 4
        } | {
            "input_ids": tokens[-1],
            "attention_mask": np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1),
            "position_ids": feed["position_ids"] + 1,
        }
    return np.ravel(tokens).tolist(), logits[0]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, cache), id=f"{name}-{cache}", marks=pytest.mark.xdist_group(f"{name}-{cache}"))
        for name in DECODERS
        for cache in ("keep", "low", "shared")
    ],
)
def decoder(request):
    name, cache = request.param
    result = converted(fetched(name), *cache_flags(cache))
    return name, cache, result, result.output, dict(np.load(fetched(name, ".npz")))


def test_all_but_the_angles_are_fp16_and_the_greedy_text_is_the_originals(decoder):
    name, cache, result, output, feed = decoder
    assert result.summary["check"]["status"] == "passed" and ("may be one buffer" in result.out) == (cache == "shared")
    assert result.summary["heavy_ops"] == {"low": DECODERS[name][0] - 1, "total": DECODERS[name][0]}
    expected, logits = greedy(Session(fetched(name), "cpu").run, feed, 4)
    actual, emulated = greedy(lambda each: run_emulated(output, each), feed, 4)
    assert actual == expected and relative_error(emulated, logits) < 5e-3


@pytest.mark.dry_run
def test_it_runs_fused_on_every_card(decoder, tmp_path):
    name, cache, _, output, feed = decoder
    _, layers, launches = DECODERS[name]
    lengths = (*range(1, 18), 77, 128) if layers < 10 else (7, 8)
    # A first step, a step on a cache, and eight tokens on a cache, which picks the kernel that tests the keys.
    sizes = [each for length in lengths for each in ((length, 0), (1, length), (8, length))]
    feeds = {f"{new} on {past}": sized(feed, new, past) for new, past in (*sizes, (1, 2048))}
    results = on_every_card([output], feeds, tmp_path)
    assert {sum(run["attention"].values()) for each in results for run in each["runs"]} == {layers}
    assert not any(run["plans"] or "unfused" in run["attention"] for each in results for run in each["runs"])
    (step,) = (run for each in results for run in each["runs"] if each["sm"] == 90 and "1 on 2048" in run["inputs"])
    assert step["launches"] <= launches[cache]
    assert cache != "shared" or {run["plans"] for each in results for run in each["runs"]} == {0}


@pytest.mark.parametrize("cache", ["keep", "low"])
@pytest.mark.parametrize("name", ["flan_t5_small", "whisper_tiny"])
def test_a_folder_passes_in_half_the_bytes(name, cache):
    result = converted(fetched(name, ""), *cache_flags(cache))
    assert result.code == 0
    for summary in result.summary:
        assert summary["check"]["status"] == "passed" and summary["bytes"]["after"] < 0.51 * summary["bytes"]["before"]
        nodes = all_nodes(onnx.load(summary["output"], load_external_data=False).graph)
        cast = {
            each.partition(".")[0] for node in nodes if node.op_type == "Cast" for each in (*node.input, *node.output)
        }
        is_encoder = Path(summary["output"]).name.startswith("encoder")
        assert cast.isdisjoint(("past_key_values", "present")) == (cache == "low" or is_encoder)
