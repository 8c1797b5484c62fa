"""The layout of a folder that is converted for transformers.js."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from amp_convert import InputError, convert_folder
from amp_convert.targets import TARGETS


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Returns the files that were written."""
    monkeypatch.setitem(TARGETS, "onnx", replace(TARGETS["onnx"], for_transformers_js=True))

    def run(**arguments):
        convert_folder(tmp_path / "in", out := tmp_path / "out", target="onnx", check=False, **arguments)
        return sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.onnx", "onnx/model_fp16.onnx"),
        ("onnx/decoder_model_merged.onnx", "onnx/decoder_model_merged_fp16.onnx"),
        ("onnx/model_q4.onnx", "onnx/model_q4f16.onnx"),
        ("onnx/model_fp16.onnx", "onnx/model_fp16.onnx"),
    ],
)
def test_a_model_gets_the_name_for_its_type(store, convert, tmp_path, name, expected):
    store(f"in/{name}")
    (tmp_path / "in/config.json").write_text("{ }")
    assert convert() == ["config.json", expected] and (tmp_path / "out/config.json").read_text() == "{ }"


def test_a_data_file_gets_its_name_and_is_declared(store, convert, tmp_path):
    original = store("in/onnx/model.onnx", "weights")
    (tmp_path / "in/config.json").write_text('{"model_type": "bert"}')
    assert convert() == ["config.json", "onnx/model_fp16.onnx", "onnx/model_fp16.onnx_data"]
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == {
        "model_type": "bert",
        "transformers.js_config": {"use_external_data_format": {"model_fp16.onnx": 1}},
    }
    feed = {"x": np.ones((1, 32), np.float32)}
    results = [
        onnxruntime.InferenceSession(each).run(None, feed) for each in (original, tmp_path / "out/onnx/model_fp16.onnx")
    ]
    np.testing.assert_allclose(*results, rtol=5e-3)


@pytest.mark.parametrize("declared", [True, {"model_fp16.onnx": 2}])
def test_the_publishers_fp16_is_replaced_with_its_data(store, convert, tmp_path, declared):
    store("in/onnx/model.onnx")
    store("in/onnx/model_fp16.onnx", "model_fp16.onnx_data")
    (tmp_path / "in/config.json").write_text(
        json.dumps({"transformers.js_config": {"use_external_data_format": declared}})
    )
    with pytest.warns(RuntimeWarning, match="takes the place of 'onnx/model_fp16.onnx'"):
        assert convert(only="model.onnx") == ["config.json", "onnx/model_fp16.onnx"]
    settings = json.loads((tmp_path / "out/config.json").read_text())["transformers.js_config"]
    assert settings == {"use_external_data_format": {"model_fp16.onnx": 0}}
    onnx.checker.check_model(tmp_path / "out/onnx/model_fp16.onnx")


def test_two_models_for_one_name_are_refused(store, convert):
    store("in/model.onnx")
    store("in/onnx/model.onnx")
    with pytest.raises(InputError, match=r"would each become onnx/model_fp16\.onnx"):
        convert()
