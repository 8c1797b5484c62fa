"""The stored plans of format 4."""

import json

import numpy as np
import onnx

from amp_convert import convert_model
from helpers import ROOT, in_fp32, relative_error, run_emulated, standard_feed, weights_of, worst_error

STORED = ROOT / "tests" / "stored" / "plans" / "format_4"


def replayed(name):
    model, plan = onnx.parser.parse_model((STORED / f"{name}.onnxtxt").read_text()), STORED / f"{name}.plan-4.json"
    result = convert_model(model, plan=plan)
    assert json.loads(plan.read_text())["format"] == 4 and result.check.status == "passed"
    return model, result


def test_a_widened_model_keeps_its_scale():
    model, result = replayed("widened")
    assert result.plan.scales["h"] > 0 and not in_fp32(result) and "16-bit already" in str(result)
    x, weights = np.float32(standard_feed(model)["x"]), weights_of(model)
    expected = np.maximum(x @ np.float32(weights["up"]), 0) @ np.float32(weights["down"])
    assert relative_error(run_emulated(result.model, {"x": x})["y"], expected) < 2e-3


def test_weights_only_keeps_its_exclusion():
    model, result = replayed("weights_only")
    types = {name: each.dtype.name for name, each in weights_of(result.model).items()}
    assert types == {"up_fp16": "float16", "down": "float32"} and worst_error(model, result.model) < 1e-3
