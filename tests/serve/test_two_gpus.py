"""Session on the second of two GPUs, under the dry run's stand-ins."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from amp_convert import CannotRunError, InputError, Session
from amp_convert.runtime.device import Device
from amp_convert.runtime.tensors import upload
from amp_convert.serve import timing
from amp_convert.targets import PROVIDERS
from helpers import parse
from places import clear_events, cuda, events, runs_on

pytestmark = runs_on(cuda(gpus=2))

MODEL = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")


def noted(*kinds):
    return {line for line in events() if line.startswith(kinds)}


def in_a_new_thread(call, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments).result()


@pytest.mark.parametrize("graphs", [0, 2])
def test_every_thread_waits_on_the_sessions_gpu_and_the_other_is_never_touched(graphs):
    session = Session(MODEL, "cuda", provider_options={"device_id": 1}, cuda_graphs=graphs)
    on_gpu = upload({"x": np.ones(4, np.float32)}, Device(PROVIDERS["cuda"], 1))
    for feed in [{"x": np.ones(3)}, on_gpu] * 5:
        in_a_new_thread(session.run, feed)
    in_a_new_thread(timing.session_call(session, {"x": np.ones(4, np.float32)}))
    del session
    gc.collect()
    assert noted("synchronize") == {"synchronize 1"}
    assert not noted("context 0")
    assert bool(noted("replay")) == bool(graphs)


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(CannotRunError, match="device_id 2"):
        Session(MODEL, "cuda", provider_options={"device_id": 2})
    with pytest.raises(InputError, match="device_id is 'cuda:1'"):
        Session(MODEL, "cuda", provider_options={"device_id": "cuda:1"})
    assert not noted("context 0")


def test_a_replay_waits_for_other_work_only_if_it_is_given_gpu_tensors():
    session, feed = Session(MODEL, "cuda", provider_options={"device_id": 1}), {"x": np.ones(3, np.float32)}
    session.warm_up(feed)
    clear_events()
    session.run(feed)
    result = session.run(feed, on_gpu=True)["y"]
    assert not noted("synchronize") and not noted("context 0")
    session.run({"x": result})
    assert sum(line.startswith("synchronize") for line in events()) == 1
