"""A model that passes on its samples, but magnifies rounding on a few of their rows, gets a margin for other inputs."""

import numpy as np
import pytest

from amp_convert import convert_model
from helpers import convert, emulated, in_fp32, parse, plain, relative_error, worst_error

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
    result = convert(model_of("at the start"), check=True, data=[rows(256, level=24) for _ in range(4)])
    assert 3e-3 < result.check.error < 8e-3 and not in_fp32(result)


def test_a_margin_that_does_not_help_is_dropped():
    """A large layer takes the level away, and that is more than a margin may cost."""
    body = "h = MatMul(x, turn)  s = MatMul(h, w)  t = Tanh(s)  up = Add(t, level)  y = MatMul(up, centred)"
    matrix = np.random.default_rng(0).standard_normal((512, 512), f32) / 23
    text = f"g (float[256,16] x, float[256,1] level) => (float[256,512] y) {{ {body} }}"
    model = parse(text, centred=matrix - matrix.mean(0), **WEIGHTS)
    result = convert(model, check=True, data=[rows(4, level=110) for _ in range(4)])
    assert 5e-3 < result.check.error < 1e-2 < result.check.worst_stretch
    assert not any("other inputs" in each.reason for each in result.plan.decisions.values())


def test_one_sample_that_passes_by_luck_is_helped_by_generated_ones():
    """The tokens' offsets are added and taken away again. The sample has only tokens with small ones."""
    body = f"h = Gather(table, ids)  level = Gather(offsets, ids)  {LEVEL}  {WIDE}"
    offsets = np.where(np.arange(64)[:, None] < 8, f32(24), f32(400))
    text = f"g (int64[256] ids) => (float[256,64] y) {{ {body} }}"
    model = parse(text, table=np.random.default_rng(0).standard_normal((64, 16), f32), offsets=offsets, **WEIGHTS)
    data, unseen = {"ids": np.arange(256) % 8}, {"ids": np.arange(256) % 64}
    as_told = convert(model, check=True, data=data, tolerance=0.011)
    assert 5e-3 < as_told.check.error < 1e-2 and worst_error(model, as_told.model, unseen) > 2e-2
    result = convert(model, check=True, data=data)
    assert worst_error(model, result.model, unseen) < 2e-3 and result.summary()["arithmetic_share"] > 0.96


def test_a_metric_gets_only_the_users_samples():
    def metric(expected, actual):
        assert len(expected["y"]) == 7
        return relative_error(actual["y"], expected["y"])

    text = f"g (float[N,16] x, float[N,1] level) => (float[N,64] y) {{ {FORMS['at the start']} }}"
    data = {name: each[:7] for name, each in rows(256, level=24).items()}
    assert 5e-3 < convert(parse(text, **WEIGHTS), check=True, data=data, metric=metric).check.error < 1e-2


def test_a_small_model_near_its_tolerance_is_checked_on_more_samples():
    """Each of its layers magnifies rounding, by more on some inputs than on others."""
    layers = "  ".join(f"a{n} = MatMul(h{n}, w{n})  h{n + 1} = Tanh(a{n})" for n in range(14))
    rng = np.random.default_rng(3)
    weights = {f"w{n}": f32(rng.standard_normal((32, 32)) * 2.2 / 32**0.5) for n in range(14)}
    model = parse(f"g (float[1,10,32] h0) => (float[1,10,32] h14) {{ {layers} }}", **weights)
    runs = plain(model), emulated(convert(model, check=True).model)
    feeds = [{"h0": rng.standard_normal((1, 10, 32), f32)} for _ in range(50)]
    assert max(relative_error(runs[1](feed)["h14"], runs[0](feed)["h14"]) for feed in feeds) < 1e-2


def test_a_plan_with_a_margin_replays(tmp_path):
    result = convert(model := model_of("at the start"), check=True, data=[rows(4)])
    result.save_plan(tmp_path / "plan.json")
    assert in_fp32(result) and convert_model(model, plan=tmp_path / "plan.json").model.graph == result.model.graph
