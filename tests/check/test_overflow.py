"""The overflow proof: what it claims, rescaling by the bound, and the samples that are aimed where it fails."""

import json

import numpy as np
import onnx
import pytest

from amp_convert import convert_model, verify_model
from amp_convert.cli.main import main
from helpers import convert, in_fp32, parse, relative_error, run_emulated, run_plain

WIDTH, TOKENS, RARE = 256, 600, 417
LAYERS = """e = Gather(table, ids)  n = LayerNormalization(e, one)  h = MatMul(n, up)  r = Relu(h)
    d = MatMul(r, down)  s = Add(d, e)  m = LayerNormalization(s, one)  y = MatMul(m, out)"""
SQUARE = (WIDTH, WIDTH)


def encoder(up=1.0, down=1.0, layers=LAYERS, *, has_rare_token=False):
    """The rare token's row is as long as any other, but it points along a column of `up`."""
    rng = np.random.default_rng(0)
    table, first, second = (rng.standard_normal(shape).astype("f") for shape in ((TOKENS, WIDTH), SQUARE, SQUARE))
    first, second = first * up / 16, second * down / 16
    if has_rare_token:
        first[:, 0] = table[RARE] * 300
    text = f"g (int64[b,t] ids) => (float[b,t,{WIDTH}] y) {{ {layers} }}"
    return parse(text, table=table, up=first, down=second, out=SQUARE, one=np.ones(WIDTH, "f"))


def linear(kind="float"):
    text = (
        f"g ({kind}[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{ f = Cast<to=1>(x)  h = MatMul(f, w)  y = MatMul(h, w) }}"
    )
    return parse(text, w=SQUARE)


def overflow(result):
    return result.summary()["overflow"]


def error_on_every_token(model, result):
    feed = {"ids": np.arange(TOKENS).reshape(-1, 1)}
    pairs = zip(run_emulated(result.model, feed)["y"], run_plain(model, feed)["y"], strict=True)
    return max(relative_error(*each) for each in pairs)


def test_tables_and_norms_give_a_proof_for_every_input():
    result = convert(encoder(), check=True)
    assert overflow(result) == {
        "proved": True,
        "text": "proved impossible for every input",
        "unproved": 0,
        "first": "",
        "ranges": {},
    }
    assert "Overflow   proved impossible for every input\n" in str(result)
    assert not result.plan.scales and not in_fp32(result)
    [row] = result.explain("h")
    assert max(map(abs, row["range"])) < row["bound"] < 20


def test_a_float_input_needs_a_range():
    free = overflow(convert(linear(), check=True))
    assert (free["proved"], free["unproved"], free["first"]) == (False, 3, "x")
    assert free["text"].startswith("3 tensors rest on samples; the first is 'x', which has no bound without")
    ranged = overflow(convert(linear(), check=True, ranges={"x": (0, 255)}))
    assert ranged["proved"] and "'x' from 0 to 255" in ranged["text"] and ranged["ranges"] == {"x": [0, 255]}
    assert overflow(convert(linear("uint8")))["text"] == "proved impossible for every input"


def test_a_16_bit_input_may_be_any_16_bit_number():
    assert overflow(convert(linear(), io_dtype="low"))["first"] == "h"


def test_a_bound_past_the_limit_is_rescaled_if_that_costs_nothing(tmp_path):
    result = convert(model := encoder(20, 20), check=True)
    assert max(each["range"][1] for each in result.explain("d")) < 4000
    assert overflow(result)["proved"] and result.plan.scales["d"] == 1 and not in_fp32(result)
    result.save_plan(tmp_path / "plan.json")
    replay = convert_model(model, plan=tmp_path / "plan.json")
    assert replay.model == result.model and overflow(replay)["proved"]


def test_the_proof_costs_no_speed_when_there_are_samples():
    """No factor passes a Tanh."""
    result = convert(
        encoder(20, 20, LAYERS.replace("s = Add(d, e)", "t = Tanh(d)  s = Add(t, e)")),
        check=True,
        force=True,
        tolerance=1,
    )
    assert not in_fp32(result) and not result.plan.scales
    assert (overflow(result)["proved"], overflow(result)["first"]) == (False, "d")


def test_with_no_check_the_bound_rescales():
    result = convert(model := encoder(200, 200))
    assert overflow(result)["proved"] and not in_fp32(result)
    assert error_on_every_token(model, result) < 1e-2


def test_with_no_check_what_cannot_be_rescaled_stays_fp32():
    result = convert(model := encoder(200, 200, LAYERS.replace("s = Add(d, e)", "t = Softsign(d)  s = Add(t, e)")))
    assert overflow(result)["proved"] and result.plan.decisions["d"].rule == "bound"
    assert np.isfinite(error_on_every_token(model, result))


@pytest.mark.parametrize("data", [None, [{"ids": np.arange(64).reshape(2, 32)}]], ids=["generated", "given"])
def test_a_rare_token_that_overflows_is_found(data):
    model = encoder(layers=LAYERS.replace("r = Relu(h)", "r = Softsign(h)"), has_rare_token=True)
    result = convert(model, check=True, data=data)
    assert "h" in in_fp32(result)
    assert error_on_every_token(model, result) < 1e-2


def test_a_corner_of_a_range_that_overflows_is_found():
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), SQUARE)
    body = "h = MatMul(x, w)  t = Softsign(h)  g = MatMul(t, v)  y = MatMul(g, v)"
    model = parse(f"g (float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{ {body} }}", w=signs, v=SQUARE)
    result = convert(model, check=True, ranges={"x": (-300, 300)}, force=True)
    assert np.isfinite(run_emulated(result.model, {"x": 300 * signs.T})["y"]).all()


def test_verify_gives_the_line_for_any_converter(tmp_path, capsys):
    model = encoder(20, 20)
    blanket = convert(model, lists_only=True, fp32_ops=[]).model
    del blanket.metadata_props[:]
    assert verify_model(model, blanket).overflow["first"] == "d"
    assert verify_model(model, convert(model).model).overflow["proved"]
    for name, each in (("a", model), ("b", blanket)):
        onnx.save(each, tmp_path / name)
    command = ["verify", str(tmp_path / "a"), str(tmp_path / "b")]
    main(command)
    assert "Overflow   1 tensor rests on samples; the first is 'd'" in capsys.readouterr().out
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["overflow"]["proved"] is False


def test_a_16_bit_input_must_hold_its_range():
    model = parse(
        "g (float[n,64] x) => (float[n,64] y) { n = LayerNormalization(x, g)  y = MatMul(n, w) }", g=(64,), w=(64, 64)
    )
    assert overflow(convert(model, io_dtype="low", ranges={"x": (0, 1e4)}))["proved"]
    assert overflow(convert(model, io_dtype="low", ranges={"x": (0, 1e5)}))["first"] == "x"


@pytest.mark.parametrize(
    ("body", "number", "is_proved"),
    [
        ("t = Tanh(h)  r = Div(t, c)", 1e4, True),
        ("t = Tanh(h)  r = Div(t, c)", 1e5, False),
        ("t = Tanh(h)  a = Add(t, c)  r = Softmax(a)", -np.inf, True),
        ("t = Tanh(h)  a = Add(t, c)  r = Softmax(a)", -1e5, False),
        ("r = InstanceNormalization(h, o, o)", 1, True),
        ("r = InstanceNormalization<epsilon=1e-8>(h, o, o)", 1, False),
    ],
)
def test_verify_claims_nothing_of_a_number_that_fp16_has_lost(body, number, is_proved):
    def model(dtype, code):
        with np.errstate(over="ignore"):
            weights = {"c": np.float32([1, 1, number]).astype(dtype), "o": np.ones(2, dtype)}
        text = f"g (float[n,2,3] x) => (float[n,2,3] y) {{ s = Sin(x)  h = Cast<to={code}>(s)  {body}  y = Cast<to=1>(r) }}"
        return parse(text, **weights)

    assert verify_model(model("f", 1), model("e", 10)).overflow["proved"] == is_proved
