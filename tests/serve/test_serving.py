"""The server in docs/serving.md, as it is printed there."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import onnx
import pytest

from helpers import ROOT, parse

TABLE = np.random.default_rng(0).standard_normal((100, 8)).astype(np.float16)
ENCODER = """g (int64[B, sequence_length] input_ids, int64[B, sequence_length] attention_mask,
    int64[B, sequence_length] token_type_ids) => (float[B, sequence_length, 8] last_hidden_state) {
    rows = Gather(table, input_ids) last_hidden_state = Cast<to=1>(rows) }"""


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    page = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
    (folder / "server.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    onnx.save(parse(ENCODER, table=TABLE), folder / "model.onnx")
    # The socket listens before the server starts, so early requests wait and no port is raced for.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "server:app", "--fd", str(listener.fileno()), "--log-level", "warning"],
            cwd=folder,
            env=os.environ | {"MODEL": "model.onnx", "PROVIDER": "cpu"},
            pass_fds=[listener.fileno()],
        )

    def request(ids):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/embed", json.dumps({"ids": ids}), {"content-type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)

    yield request
    server.terminate()
    server.wait()


def test_concurrent_requests_get_their_own_answers(post):
    rng = np.random.default_rng(1)
    texts = [rng.integers(0, 100, length).tolist() for length in [1, 32, 33, 200, 512] * 16]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(post, texts))
    for ids, (status, body) in zip(texts, answers, strict=True):
        assert status == 200
        np.testing.assert_allclose(body["embedding"], TABLE[ids].astype(np.float32).mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("ids", [[], [1] * 513, [100], [2**70], ["word"]])
def test_a_bad_request_is_refused_and_the_server_goes_on(post, ids):
    assert post(ids)[0] == 422
    assert post([1])[0] == 200
