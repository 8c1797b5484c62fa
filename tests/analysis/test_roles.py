"""What an input is for, and the samples that it then gets."""

import numpy as np
import pytest

from amp_convert import InputError
from amp_convert.analysis.roles import roles_of
from amp_convert.files.load import load
from amp_convert.samples.generate import generate_samples
from amp_convert.transforms.normalise import normalise
from helpers import convert, in_fp32, parse

f32 = np.float32
NUMBERS = dict(zero=f32(0), one=f32(1), fill=f32(-1e4), byte=f32(255), none=np.int64(0), rate=np.int64(16000))


def model_of(kind, body, name="a"):
    text = f"g ({kind} {name}, float[b,s] x) => (float[?,?] y) {{ a_ = Identity({name})  {body} }}"
    normalise(model := load(parse(text, image=(4, 3, 3, 3), sound=(4, 1, 9), first=np.array([1]), **NUMBERS)))
    return model


def role(*arguments):
    return next(iter(roles_of(model_of(*arguments)).values()))


@pytest.mark.parametrize(
    ("kind", "body", "padding"),
    [
        ("int64[b,s]", "k = Cast<to=9>(a_)  t = Where(k, x, fill)", 0),
        ("int64[b,s]", "k = Equal(a_, none)  t = Where(k, fill, x)", 0),
        ("bool[b,s]", "t = Where(a_, fill, x)", 1),
        ("int64[b,s]", "f = Cast<to=1>(a_)  n = Sub(one, f)  m = Mul(n, fill)  t = Add(x, m)", 0),
        ("int64[b,s]", "f = Cast<to=1>(a_)  n = Sub(f, one)  m = Mul(n, byte)  t = Add(x, m)", 0),
        ("float[b,s]", "m = Mul(a_, fill)  t = Add(x, m)", 1),
    ],
)
def test_a_mask_and_its_padding_are_told_from_the_graph(kind, body, padding):
    for name in ("a", "padding_mask"):
        found = role(kind, f"{body}  y = Softmax(t)", name)
        assert (found.kind, found.padding, found.is_proven) == ("mask", padding, True)


@pytest.mark.parametrize("name", ["timestamps", "attention_mask"])
def test_numbers_that_reach_a_softmax_are_no_mask_whatever_their_name(name):
    assert role("int64[b,s]", "f = Cast<to=1>(a_)  d = Abs(f)  t = Add(x, d)  y = Softmax(t)", name).kind == "number"


def test_samples_of_zeros_and_ones_do_not_make_a_mask_of_an_input():
    text = "g (int64[2,8] n, float[2,8] x) => (float[2,8] y) { f = Cast<to=1>(n)  h = MatMul(x, w)  y = Mul(h, f) }"
    data = {"n": np.eye(2, 8), "x": np.eye(2, 8)}
    assert "f" in in_fp32(convert(parse(text, w=(8, 8)), check=True, data=data))


def first_inputs(*arguments, **more):
    return [each["a"] for each in generate_samples(model_of(*arguments), {}, **more)]


@pytest.mark.parametrize(("test", "values"), [("Equal", {8000, 16000}), ("Less", {15999, 16000, 16001})])
def test_an_integer_takes_each_side_of_its_comparison(test, values):
    assert {int(each) for each in first_inputs("int64", f"k = {test}(a_, rate)  y = Where(k, x, zero)")} == values


def test_each_bool_takes_both_values_with_each_of_another():
    model = load(parse("g (bool a, bool[1] b) => (bool[1] y) { y = And(a, b) }"))
    assert len({(bool(each["a"]), bool(each["b"][0])) for each in generate_samples(model, {})}) == 4


def test_a_loop_runs_for_many_steps():
    body = 'y = Loop(a_, "", x) <body = l (int64 i, bool go, float[b,s] h) => (bool on, float[b,s] t) { on = Identity(go)  t = Neg(h) }>'
    assert max(first_inputs("int64", body)) == 1000


@pytest.mark.parametrize(
    ("kind", "body", "axis", "top"),
    [
        ("float[b,3,h,w]", "y = Conv(a_, image)", 1, 2.6),
        ("float[b,c,h,w]", "y = Conv(a, image)", 1, 2.6),
        ("float[b,h,w,3]", "t = Transpose<perm=[0,3,1,2]>(a_)  d = Div(t, byte)  y = Conv(d, image)", 3, 255),
        ("uint8[b,3,h,w]", "f = Cast<to=1>(a_)  y = Conv(f, image)", 1, 255),
    ],
)
def test_an_image_is_smooth_and_of_the_range_that_the_graph_expects(kind, body, axis, top):
    pixels = np.moveaxis(first_inputs(kind, body)[0], axis, 1)[0].astype(f32)
    assert pixels.shape == (3, 64, 64) and top * 0.5 < pixels.max() <= top
    assert np.corrcoef(pixels[..., 1:].ravel(), pixels[..., :-1].ravel())[0, 1] > 0.8


def test_audio_is_long_and_tonal_with_pauses_and_once_quiet():
    loud, _, quiet = (each[0] for each in first_inputs("float[b,n]", "u = Unsqueeze(a_, first)  y = Conv(u, sound)"))
    power = np.sort(np.abs(np.fft.rfft(loud)) ** 2)
    assert len(loud) == 16000 and np.abs(loud).max() <= 1 and np.abs(quiet).max() < 0.03
    assert power[-800:].sum() > 0.9 * power.sum() and np.mean(np.abs(loud) < 1e-3) > 0.1


@pytest.mark.parametrize("kind", ["float[b,s]", "int32[b,s]", "float"])
def test_a_stated_range_is_kept_and_both_its_ends_are_tried(kind):
    values = np.array(first_inputs(kind, "f = Cast<to=1>(a_)  y = Add(f, x)", ranges={"a": (-3, 255)}))
    assert (values.min(), values.max()) == (-3, 255)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [({"z": (0, 1)}, "no input is called 'z'"), ({"x": (2, 1)}, "the lower first"), ({"x": (0, 300)}, "cannot hold")],
)
def test_a_wrong_range_is_an_error(ranges, message):
    with pytest.raises(InputError, match=message):
        convert(parse("g (uint8[2] x) => (float[2] y) { y = Cast<to=1>(x) }"), ranges=ranges)


def test_a_cache_is_the_models_own():
    text = """g (float[b,new,8] x, float[b,old,8] keys) => (float[b,new,all] y, float[b,all,8] grown) {
        k = MatMul(x, tiny)  grown = Concat<axis=1>(keys, k)  t = Transpose<perm=[0,2,1]>(grown)  y = MatMul(x, t) }"""
    result = convert(parse(text, tiny=np.eye(8, dtype=f32) / 100), check=True)
    assert max(map(abs, result.explain("grown")[0]["range"])) < 0.1 and "old 0" in str(result)


def test_ids_of_a_quantised_table_are_drawn_from_all_its_rows():
    text = """g (int64[b,s] a) => (float[b,s,32] y) {
        y = com.microsoft.GatherBlockQuantized<block_size=32, gather_axis=0, quantize_axis=1>(table, a, scales) }"""
    normalise(model := load(parse(text, table=np.zeros((500, 16), np.uint8), scales=np.ones((500, 1), f32))))
    (found,) = roles_of(model).values()
    assert (found.kind, found.rows) == ("ids", 500)
