"""An encoder and a decoder, converted with no flags, take real text through the CUDA provider as every card."""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conversions import converted

from amp_convert import Session
from helpers import CARDS, DRY_RUN, ROOT, fetched, gpu_session, relative_error

pytestmark = pytest.mark.real

# The licence's paragraphs have from one word to more than a hundred.
TEXTS = [" ".join(each.split()) for each in re.split(r"\n\s*\n", (ROOT / "LICENSE").read_text()) if each.strip()]
FUSED = {"flash", "memory-efficient"}


def tokenizer(name):
    return pytest.importorskip("tokenizers").Tokenizer.from_file(str(fetched(name, ".tokenizer.json")))


def with_no_flags(name):
    result = converted(fetched(name))
    assert result.summary["check"]["status"] == "passed"
    return result.output


def batch(words, texts, side):
    words.enable_padding(direction=side)
    encoded = words.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, field) for each in encoded], np.int64) for name, field in fields.items()}


def on_each_card(service, rows, model, requests, folder):
    (job := folder / "job").write_bytes(pickle.dumps((service, rows, CARDS, model, requests)))
    command = [*DRY_RUN, "--exec", sys.executable, Path(__file__).with_name("on_each_card.py"), job]
    environment = os.environ | {"DRY_RUN_EVENTS": str(folder / "events")}
    results = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert [each.get("error") for each in results] == [None] * len(rows) * len(CARDS)
    assert all(each["attention"] and set(each["attention"]) <= FUSED and not each["late_plans"] for each in results)
    return results


@pytest.fixture(scope="module")
def encoder():
    """MiniLM's converted file, and batches that are padded on either side."""
    (words := tokenizer("minilm")).enable_truncation(512)
    spans = [(first, first + size) for size in (1, 5, 12) for first in range(0, len(TEXTS) - size, 3)]
    batches = [batch(words, TEXTS[first:last], "left" if first % 2 else "right") for first, last in spans]
    return with_no_flags("minilm"), batches


@pytest.mark.dry_run
@pytest.mark.xdist_group("main job")
def test_embedding_is_fused_with_no_late_plan(encoder, tmp_path):
    results = on_each_card("minilm", ["amp-convert", "Session", "Session-skip-padding"], *encoder, tmp_path)
    assert all(each["replays"] for each in results if each["row"] == "Session-skip-padding")


def assert_embeds_as_the_original(session, batches):
    original = Session(fetched("minilm"), "cpu")
    for feed in batches:
        (actual,), (expected,) = session.run(feed).values(), original.run(feed).values()
        real = feed["attention_mask"] == 1
        assert relative_error(actual[real], expected[real]) < 5e-3


@pytest.mark.xdist_group("main job")
@pytest.mark.parametrize("skip_padding", [None, True])
def test_embeddings_are_the_originals(encoder, skip_padding):
    assert_embeds_as_the_original(Session(encoder[0], "cpu", skip_padding=skip_padding), encoder[1][-2:])


@pytest.mark.gpu
@pytest.mark.parametrize("skip_padding", [None, True])
def test_on_a_gpu_embeddings_are_the_originals(encoder, skip_padding):
    provider = gpu_session(encoder[0]).provider
    assert_embeds_as_the_original(Session(encoder[0], provider, skip_padding=skip_padding), encoder[1] * 4)


@pytest.mark.dry_run
def test_generation_is_fused_with_no_late_plan(tmp_path):
    """Two prompts, each followed by the rest of its paragraph, token by token."""
    words, requests = tokenizer("smollm2_past"), []
    for text, prompt in zip(sorted(TEXTS, key=len)[-2:], (5, 37), strict=True):
        ids = np.array([words.encode(text).ids], np.int64)
        requests += [ids[:, :prompt], *(ids[:, [place]] for place in range(prompt, prompt + 9))]
    on_each_card("smollm2", ["amp-convert", "Session"], with_no_flags("smollm2_past"), requests, tmp_path)
