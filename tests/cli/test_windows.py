"""What differs on Windows, brought about on any system."""

import os
import subprocess
import sys

import onnx

from helpers import parse


def test_any_name_can_be_printed_to_a_pipe_with_a_code_page(tmp_path):
    onnx.save(parse("g (float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }", w=(8, 8)), tmp_path / "in.onnx")
    command = [sys.executable, "-m", "amp_convert", "in.onnx", "-o", "模型.onnx", "--no-check"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0 and "Wrote 模型.onnx" in done.stdout.decode()


def test_a_scratch_folder_that_is_still_in_use_goes_at_exit(tmp_path):
    script = """if True:
        from unittest.mock import patch
        from amp_convert.files.save import Scratch
        scratch = Scratch().__enter__()
        (scratch.folder / "weights.data").touch()
        with patch("os.unlink", side_effect=PermissionError):
            scratch.__exit__()
        assert scratch.folder.exists()
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)
    assert not list(tmp_path.glob("amp-convert*"))
