"""A Hub id becomes a folder that the usual libraries for embeddings load."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from amp_convert.cli.main import main
from helpers import fetched

pytestmark = pytest.mark.real

TEXTS = ["Why is the sky blue?", "Hi", "The harbour was quiet that morning, and the boats lay along the wall. " * 5]


def test_sentence_transformers_and_fastembed_give_the_originals_embeddings(tmp_path):
    packages, converted = fetched("clients", ""), tmp_path / "converted"
    assert main(["Xenova/all-MiniLM-L6-v2", "-o", str(converted), "--require-check"]) == 0
    assert (converted / "onnx/model.onnx").stat().st_size < 0.51 * fetched("minilm").stat().st_size
    original = shutil.copytree(converted, tmp_path / "original")
    shutil.copyfile(fetched("minilm"), original / "onnx/model.onnx")

    command = [sys.executable, Path(__file__).with_name("in_clients.py"), original, converted]
    environment = os.environ | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}
    found = json.loads(subprocess.check_output(command, input=json.dumps(TEXTS), text=True, env=environment))
    assert len(found) == 2
    for expected, actual in np.array(found):
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert actual.shape == (len(TEXTS), 384) and errors.min() > 0 and errors.max() < 5e-3
