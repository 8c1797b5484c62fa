"""What real kernels keep in 16 bits inside an op."""

import numpy as np
import onnx
import pytest

from amp_convert import verify_model
from helpers import convert, parse, relative_error, run_emulated, run_plain

f32 = np.float32
MHA = "com.microsoft.MultiHeadAttention<num_heads=2"
PACKED = "com.microsoft.Attention<num_heads=2"
# Each with whether a kernel keeps its scores unscaled.
FORMS = {
    "plain": (f"{MHA}>(h, h, h)", True),
    "causal": (f"{MHA}, unidirectional=1>(h, h, h)", False),
    "bias": (f'{MHA}>(h, h, h, "", "", bias)', False),
    "heads first": (f"{MHA}>(h, t, t, offsets)", True),
    "mask and causal": (f"{MHA}, unidirectional=1>(h, h, h, offsets, mask)", True),
    "packed": (f"{PACKED}>(h, w, offsets)", True),
    "packed, causal": (f"{PACKED}, unidirectional=1, qkv_hidden_sizes=[32,32,32]>(h, w, offsets)", False),
    "packed, mask and bias": (f'{PACKED}>(h, w, offsets, mask, "", bias)', True),
}


def attention(call, dtype):
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return parse(
        f"""g (float[b,3,32] x) => (float[b,3,32] y) <int64[4] heads = {{0, 0, 2, 16}}> {{ h = Cast<to={to}>(x)
            r = Reshape(h, heads)  t = Transpose<perm=[0,2,1,3]>(r)  a = {call}  y = Cast<to=1>(a) }}""",
        w=np.tile(np.eye(32), 3).astype(dtype),
        offsets=np.linspace(0, 1, 96).astype(dtype),
        bias=np.zeros((1, 1, 3, 3), dtype),
        mask=np.ones((1, 3), np.int32),
    )


@pytest.mark.parametrize("form", FORMS)
def test_attention_scores_are_rounded_and_overflow_where_a_kernel_would(form):
    call, is_unscaled = FORMS[form]
    x = np.random.default_rng(0).standard_normal((1, 3, 32)).astype(np.float16).astype(f32)

    def error(offset):
        feed = {"x": (x / 8 + offset).astype(np.float16).astype(f32)}
        found = run_emulated(attention(call, np.float16), feed)["y"]
        return relative_error(found - offset, run_plain(attention(call, f32), feed)["y"] - offset)

    assert error(0) < 1e-3 and np.isnan(error(80)) == is_unscaled and np.isnan(error(140))
    assert error(20) > 1e-2 or form.startswith("packed")


def blanket(call, opset=17):
    def model(to):
        text = f"g (float[a,b,c] x) => (float[?,?,?] y) {{ h = Cast<to={to}>(x)  r = {call}  y = Cast<to=1>(r) }}"
        return parse(text, opset, axis=np.int64(2), axes=np.array([1, 2]))

    return model(1), model(10)


@pytest.mark.parametrize(
    ("call", "opset"),
    [("ReduceMean<axes=[1,2]>(h)", 11), ("ReduceMean<axes=[1,2]>(h)", 17), ("ReduceMean(h, axes)", 18)],
)
@pytest.mark.parametrize(("side", "size", "inside"), [(16, 1, ""), (16, 900, "sum"), (256, 0.1, "count")])
def test_a_mean_stores_its_sum_and_its_count(call, opset, side, size, inside):
    x = np.random.default_rng(0).random((2, side, side)) * np.array([size, size / 2])[:, None, None]
    verdict = verify_model(*blanket(call, opset), data={"x": x})
    assert verdict.status == ("failed" if inside else "passed") and inside in verdict.first_bad_tensor


def test_a_16_bit_cumsum_is_not_called_passed():
    verdict = verify_model(*blanket("CumSum(h, axis)"))
    assert verdict.status == "unchecked" and "CumSum is not emulated" in verdict.why


def test_a_nan_that_is_masked_later_does_not_hide_that_a_node_ran():
    text = "g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  n = IsNaN(h)  y = Where(n, zero, h) }"
    x = np.random.default_rng(0).standard_normal((4, 8)) * np.array([np.nan, 1, 1, 1])[:, None]
    assert convert(parse(text, w=(8, 8), zero=f32(0)), check=True, data={"x": x}).check.status == "passed"


def test_a_form_that_only_a_gpu_has_is_not_blamed_on_the_sample():
    model = parse(f"g (float[1,3,2,3,8] x) => (float[1,3,16] y) {{ y = {MHA}>(x) }}")
    check = convert(model, check=True, force=True, data={"x": np.ones((1, 3, 2, 3, 8))}).check
    assert check.status == "unchecked" and "the original does not run on the CPU" in check.why


@pytest.mark.parametrize(("spread", "is_right"), [(0.05, True), (0.002, False)])
def test_an_embedding_norm_loses_the_squares_of_faint_tables(spread, is_right):
    text = """g (int32[B,S] ids) => (float[B,S,16] y)
        { n, count = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", gain, shift)  y = MatMul(n, w) }"""
    rng = np.random.default_rng(0)
    tables = {name: f32(rng.normal(0, spread, (32, 768))) for name in ("words", "places")}
    model = parse(text, **tables, gain=np.ones(768, f32), shift=(768,), w=(768, 16))
    feed = {"ids": rng.integers(0, 32, (2, 8), np.int32)}
    unchecked, checked = (run_emulated(convert(model, check=each).model, feed)["y"] for each in (False, True))
    expected = run_plain(model, feed)["y"]
    assert (relative_error(unchecked, expected) < 1e-2) == is_right and relative_error(checked, expected) < 1e-2
