"""What a decode step does on the CUDA provider, under the dry run's stand-ins."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from amp_convert import InputError, Session, convert_model
from amp_convert.runtime.tensors import upload
from decoders import WORDS, decoder, step, write_export
from helpers import session_runs
from places import clear_events, cuda, events, runs_on

pytestmark = runs_on(cuda(75), cuda(90))


def events_of(steps, feed):
    clear_events()
    steps.step(feed)
    return Counter(line.split()[0] for line in events())


def tokens(batch, count=1):
    return {"input_ids": np.ones((batch, count), np.int64)}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_one_graph_serves_every_length_and_the_next_text(dtype):
    session = Session(convert_model(decoder(), cache="shared", dtype=dtype, check=False), "cuda")
    if dtype == "bf16" and session._device.capability < 80:
        pytest.skip("bf16 needs sm80")
    steps = session.decode(40)
    for batch, captures in ((1, 1), (1, 0), (3, 1)):
        steps.reset()
        steps.step(tokens(batch, 5))
        assert events_of(steps, tokens(batch))["capture"] == captures
        assert all(events_of(steps, tokens(batch)) == {"replay": 1, "readback": 1} for _ in range(30))
    assert steps.step(tokens(3), on_gpu=True)["logits"].numpy().shape == (3, 1, WORDS)


@pytest.mark.parametrize(("graphs", "beside", "alone"), [(None, 0, 1), ("auto", 1, 0), (0, 0, 0)])
def test_a_step_captures_beside_another_thread_only_when_asked(graphs, beside, alone):
    steps = Session(convert_model(decoder(), cache="shared", check=False), "cuda", cuda_graphs=graphs).decode(40)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(steps.step, tokens(1, 5)).result()  # Its thread lives until the block ends.
        assert sum(events_of(steps, tokens(1))["capture"] for _ in range(4)) == beside
    assert sum(events_of(steps, tokens(1))["capture"] for _ in range(4)) == alone


def test_no_step_builds_a_plan_and_a_replay_is_one_run(monkeypatch):
    steps = Session(convert_model(decoder(gated=True), cache="shared", check=False), "cuda").decode(40)
    for prompt in (5, 6, 9):
        steps.reset()
        assert [events_of(steps, tokens(1, count))["plan"] for count in (prompt, 1, 3, 1)] == [0] * 4
    calls = session_runs(monkeypatch)
    assert events_of(steps, tokens(1))["replay"] == len(calls) == 1


def test_a_growing_cache_stays_on_the_gpu_and_gets_no_graph():
    steps = Session(convert_model(decoder(), cache="low", check=False), "cuda").decode(40)
    for _ in range(4):
        steps.reset()
        found = [events_of(steps, tokens(2)) for _ in range(3)]
        assert [(each["readback"], each["capture"]) for each in found] == [(1, 0)] * 3


def test_a_merged_decoder_runs(tmp_path):
    model = convert_model(write_export(tmp_path / "export") / "merged.onnx", cache="low", check=False)
    steps, ids = Session(model, "cuda").decode(4), {"ids": np.ones((2, 1), np.int64)}
    steps.step(ids | {"encoder_mask": np.ones((2, 5), np.int64), "encoder_states": np.zeros((2, 5, 16), "f")})
    assert events_of(steps, ids)["cublas"] and steps.length == 2


def test_a_mask_on_the_gpu_is_looked_at_too():
    session = Session(convert_model(model := decoder(), cache="shared", check=False), "cuda")
    with pytest.raises(InputError, match="padding before a token"):
        session.run(step(model, 2) | upload({"attention_mask": np.array([[0, 1]])}, session._device))
