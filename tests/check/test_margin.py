"""A model that passes on its samples, but magnifies rounding on a few of their rows, gets a margin for other inputs."""

import numpy as np
import pytest

from amp_convert import convert_model
from helpers import convert, in_fp32, parse, worst_error

f32 = np.float32
RNG = np.random.default_rng(0)
WIDE = "a = MatMul(d, w)  b = Tanh(a)  c = MatMul(b, u)  y = MatMul(c, v)"
WEIGHTS = {"turn": (16, 16), "w": (16, 512), "u": (512, 512), "v": (512, 64), "first": (16, 128), "back": (128, 16)}
WEIGHTS["ones"] = np.ones((1, 16), f32)
# A row's level is added and taken away again, which costs digits only where it is high.
LEVEL = "far = MatMul(level, ones)  up = Add(h, far)  d = Sub(up, far)"
FORMS = {
    "at the start": f"h = MatMul(x, turn)  {LEVEL}  {WIDE}",
    "further in": f"s = MatMul(x, turn)  e = MatMul(s, first)  h = MatMul(e, back)  {LEVEL}  {WIDE}",
}


def model_of(form):
    return parse(f"g (float[256,16] x, float[256,1] level) => (float[256,64] y) {{ {FORMS[form]} }}", **WEIGHTS)


def rows(high, level=150):
    return {"x": RNG.standard_normal((256, 16), f32), "level": f32(np.arange(256)[:, None] < high) * level}


@pytest.mark.parametrize("form", FORMS)
def test_inputs_with_more_of_the_hard_rows_are_within_the_tolerance(form):
    model, data, unseen = model_of(form), [rows(4) for _ in range(4)], rows(256)
    as_told = convert(model, check=True, data=data, tolerance=0.011)
    assert not in_fp32(as_told) and as_told.check.error < 8e-3 and worst_error(model, as_told.model, unseen) > 2e-2
    result = convert(model, check=True, data=data)
    assert result.check.status == "passed" and worst_error(model, result.model, unseen) < 2e-3
    assert result.summary()["arithmetic_share"] > 0.96 and "other inputs" in result.plan.decisions["up"].reason


def test_an_even_error_needs_no_margin():
    result = convert(model_of("at the start"), check=True, data=[rows(256, level=24)])
    assert 3e-3 < result.check.error < 8e-3 and not in_fp32(result)


def test_a_plan_with_a_margin_replays(tmp_path):
    result = convert(model := model_of("at the start"), check=True, data=[rows(4)])
    result.save_plan(tmp_path / "plan.json")
    assert in_fp32(result) and convert_model(model, plan=tmp_path / "plan.json").model.graph == result.model.graph
