import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import ROOT, parse, standard_feed
from places import WEBGPU_DEVICE


@pytest.mark.webgpu
def test_the_table_has_a_row_for_each_converter_installed_or_not(tmp_path):
    model = parse("g (float[8, 512] x) => (float[8, 512] y) { y = MatMul(x, w) }", w=(512, 512))
    onnx.save(model, tmp_path / "product.onnx")
    np.savez(tmp_path / "product.npz", **standard_feed(model))
    command = [*WEBGPU_DEVICE, "--exec", sys.executable, ROOT / "benchmarks" / "webgpu.py", tmp_path / "product.onnx"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    original, _, _, ours = ([cell.strip() for cell in line.split("|")[2:-1]] for line in lines[2:])
    assert float(original[1]) < 1e-5 and original[2:] == ["1", "0", "1.0", ""]
    assert 1e-4 < float(ours[1]) < 1e-2 and (ours[0], ours[3:]) == ("amp-convert", ["0", "0.5", "100%"])
