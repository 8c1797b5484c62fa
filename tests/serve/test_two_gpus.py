"""Session on the second of two GPUs, under the dry run's stand-ins."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from amp_convert import CannotRunError, InputError, Session
from amp_convert.runtime.device import Device
from amp_convert.runtime.tensors import to_value, upload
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


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_result_that_another_library_dropped_is_reused_only_after_a_wait(is_warm):
    mover = parse("g (float[N] x) => (float[N] y) { y = Identity(x) }")
    session = Session(mover, "cuda", provider_options={"device_id": 1})
    if is_warm:
        session.warm_up({"x": np.zeros(4)})
    addresses = set()
    for number in range(20):
        result = session.run({"x": np.full(4, number)}, on_gpu=True)["y"]
        theirs = onnxruntime.OrtValue(onnxruntime.capi._pybind_state.OrtValue.from_dlpack(result.__dlpack__()))
        assert (theirs.shape(), theirs.data_type(), theirs.device_name()) == ([4], "tensor(float)", "cuda")
        addresses.add(address := theirs.data_ptr())
        del result, theirs
        clear_events()
        # A kernel that they queued would still read this. Here is a call that another thread has under way.
        with mock.patch.object(Device, "reclaim"):
            assert to_value("y", session.run({"x": -np.ones(4)}, on_gpu=True)["y"]).data_ptr() != address
        assert list((ctypes.c_float * 4).from_address(address)) == [number] * 4
        session.run({"x": -np.ones(4)})
        assert noted("synchronize") == {"synchronize 1"}
    assert len(addresses) <= 2
