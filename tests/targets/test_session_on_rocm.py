"""Session on the real ROCm provider, with stand-in libraries that copy and compute nothing."""

import ml_dtypes
import numpy as np
import pytest

from amp_convert import Session, convert_model
from decoders import WORDS, decoder
from helpers import parse
from places import ROCM, runs_on

pytestmark = [runs_on(ROCM), pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_tensor_goes_to_the_gpu_stays_there_and_comes_back(kind, dtype):
    session = Session(parse(f"g ({kind}[N,2] x) => ({kind}[N,2] y) {{ y = Identity(x) }}"))
    assert session.provider == "ROCMExecutionProvider"
    rows = np.arange(6).reshape(3, 2).astype(dtype)
    on_gpu = session.run({"x": rows}, on_gpu=True)["y"]
    assert on_gpu.numpy().tolist() == session.run({"x": on_gpu})["y"].numpy().tolist() == rows.tolist()


@pytest.mark.parametrize("cache", ["keep", "low"])
def test_a_decoder_takes_a_prompt_and_then_single_tokens(cache):
    steps = Session(convert_model(decoder(), target="rocm", cache=cache, check=False), "rocm").decode(8)
    shapes = [steps.step({"input_ids": np.ones((2, count), np.int64)})["logits"].shape for count in (5, 1, 1)]
    assert shapes == [(2, 5, WORDS), (2, 1, WORDS), (2, 1, WORDS)]
