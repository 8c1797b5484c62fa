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
from tokenizers import Tokenizer, models, pre_tokenizers, processors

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
    (folder / "onnx").mkdir()
    onnx.save(parse(ENCODER, table=TABLE), folder / "onnx" / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(100)}, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("w0 $A", special_tokens=[("w0", 0)])
    tokenizer.enable_padding(length=128)  # As that of all-MiniLM-L6-v2 does.
    tokenizer.save(str(folder / "tokenizer.json"))
    # The socket listens before the server starts, so early requests wait and no port is raced for.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "server:app", "--fd", str(listener.fileno()), "--log-level", "warning"],
            cwd=folder,
            env=os.environ | {"MODEL": ".", "PROVIDER": "cpu"},
            pass_fds=[listener.fileno()],
        )

    def request(text):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/embed", json.dumps({"text": text}), {"content-type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)

    yield request
    server.terminate()
    server.wait()


def test_concurrent_requests_get_their_own_answers(post):
    rng = np.random.default_rng(1)
    texts = [rng.integers(0, 100, length).tolist() for length in [1, 31, 32, 200, 512] * 16]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(post, (" ".join(f"w{each}" for each in ids) for ids in texts)))
    for ids, (status, body) in zip(texts, answers, strict=True):
        mean = TABLE[[0, *ids[:255]]].astype(np.float32).mean(axis=0)
        assert status == 200
        np.testing.assert_allclose(body["embedding"], mean / np.linalg.norm(mean), atol=1e-5)


@pytest.mark.parametrize("text", ["", "w" * 100_001, [101, 102], None], ids=["empty", "long", "ids", "none"])
def test_a_bad_request_is_refused_and_the_server_goes_on(post, text):
    assert post(text)[0] == 422
    assert post("Größe?")[0] == 200
