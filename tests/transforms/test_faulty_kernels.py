"""Forms that are right in fp32, and whose 16-bit CUDA kernel is not. The emulation cannot show any of these."""

from itertools import product

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from amp_convert.transforms.normalise import normalise
from helpers import convert, dry_run, in_fp32, on_every_card, parse, precisions, relative_error, run_plain, worst_error

HEADS = "com.microsoft.MultiHeadAttention<num_heads=2"


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def nodes_of(result, *ops):
    normalise(model := ir.from_proto(result.model))
    return [node for node in model.graph if node.op_type in ops]


def cross(attention, inputs="", outputs="", sizes=(2, 32, 32), depth=64):
    batch, rows, keys = sizes
    text = f"""g (float[{batch},{rows},64] x, float[{batch},{keys},64] e{inputs}) => (float[{batch},{rows},64] y{outputs})
        {{ q = MatMul(x, wq)  k = MatMul(e, wk)  v = MatMul(e, wq)  {attention}  y = MatMul(a, wo) }}"""
    return parse(text, wq=(64, 2 * depth), wk=(64, 2 * depth), wo=(2 * depth, 64))


def kernels(result, feed, folder):
    """The attention kernels that run on the older cards. Every run must succeed."""
    result.save(path := folder / "model.onnx")
    found = on_every_card([path], {"one": feed}, folder, (75, 80, 89))
    return {name for each in found for run in each["runs"] for name in run["attention"]}


@pytest.mark.dry_run
@pytest.mark.parametrize("fuse", [True, False])
def test_key_lengths_never_reach_the_kernel_that_splits_a_row_at_them(fuse, tmp_path):
    model = cross(f'a = {HEADS}>(q, k, v, "", lengths)', ", int32[2] lengths")
    feed = {"x": normal(2, 32, 64), "e": normal(2, 32, 64)[::-1].copy(), "lengths": np.int32([32, 12])}
    result = convert(model, fuse=fuse)
    assert kernels(result, feed, tmp_path) == {"memory-efficient" if fuse else "unfused"}
    assert worst_error(model, result.model, feed) < 5e-3


@pytest.mark.dry_run
@pytest.mark.parametrize(("is_causal", "kernel"), [(0, "memory-efficient"), (1, "unfused")])
def test_a_bias_runs_with_aligned_rows_on_any_past(is_causal, kernel, tmp_path):
    model = cross(
        f'a, keys, values = {HEADS}, unidirectional={is_causal}>(q, k, v, "", "", bias, past_keys, past_values)',
        ", float[B,2,S,T] bias, float[B,2,P,64] past_keys, float[B,2,P,64] past_values",
        ", float[B,2,T,64] keys, float[B,2,T,64] values",
        sizes="BSS",
    )
    feed = {"x": normal(2, 8, 64), "e": normal(2, 8, 64), "bias": normal(2, 2, 8, 11)}
    feed |= dict.fromkeys(("past_keys", "past_values"), normal(2, 2, 3, 64))
    result = convert(model)
    assert kernels(result, feed, tmp_path) == {kernel} and worst_error(model, result.model, feed) < 5e-3


@pytest.mark.parametrize(("scale", "depth", "rank"), [(0.3, 64, 4), (0, 20, 4), (0, 64, 3), (0.125, 64, 3)])
def test_only_the_usual_scale_and_aligned_heads_take_the_layout_of_the_cross_attention_kernel(scale, depth, rank):
    model = cross(f"a = {HEADS}, scale={float(scale)}>(q, k, v)", sizes=(2, 32, 77), depth=depth)
    result = convert(model)
    (attention,) = nodes_of(result, "MultiHeadAttention")
    assert len(attention.inputs[1].shape) == rank and not in_fp32(result)
    assert worst_error(model, result.model) < 5e-3
    assert (precisions(convert(model, fuse=False))["a"] == "fp32") == (rank == 4)


def grouped(settings="", more=""):
    text = f"""g (float[1,S,64] x, int32[1] lengths, int32 total, float[1,2,S,S] bias)
        => (float[1,S,64] y, float[1,2,S,32] keys, float[1,2,S,32] values) {{
        q = MatMul(x, w)  a, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2{settings}>
        (q, q, q, "", "", lengths, total{more})  y = MatMul(a, w) }}"""
    return parse(text, w=(64, 64), sinks=(2,))


@pytest.mark.parametrize(
    ("settings", "more", "precision"),
    [
        ("", "", "fp16"),
        ("", ', "", "", "", bias', "fp16"),
        ("", ', "", "", "", "", sinks', "fp32"),
        (", smooth_softmax=1", ', "", "", "", bias', "fp32"),
        (", qk_output=2", "", "fp32"),
    ],
)
def test_grouped_attention_is_16_bit_only_in_the_forms_that_every_card_takes(settings, more, precision):
    assert precisions(convert(grouped(settings, more)))["a"] == precision


def test_sinks_stay_on_the_gpu_where_the_original_is_16_bit():
    model = grouped(more=', "", "", "", "", sinks')
    for value in (model.graph.input[0], model.graph.input[3], *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float16(onnx.numpy_helper.to_array(tensor)), tensor.name))
    assert precisions(convert(model))["a"] == "fp16"


SPELLED = """<float half = {0.5}, float one = {1}, float c = {0.044715}, float s = {0.7978845608}, float three = {3}> {
    h = MatMul(x, w)  p = Pow(h, three)  m = Mul(p, c)  i = Add(h, m)  j = Mul(i, s)  t = Tanh(j)  u = Add(t, one)
    d = Mul(h, half)  a = Mul(d, u)"""
GELUS = {
    "fused": ("{ h = MatMul(x, w)  a = com.microsoft.FastGelu(h)", 17),
    "standard": ('{ h = MatMul(x, w)  a = Gelu<approximate="tanh">(h)', 20),
    "spelled out": (SPELLED, 17),
}


@pytest.mark.parametrize(("batch", "width", "bits"), [("B", 33, 32), ("2", 33, 16), ("B", 32, 16)])
@pytest.mark.parametrize(
    ("form", "target"), [*product(GELUS, ("cuda", "rocm")), ("standard", "onnx"), ("spelled out", "onnx")]
)
def test_a_tanh_gelu_is_16_bit_only_on_an_even_number_of_entries(form, batch, width, bits, target):
    body, opset = GELUS[form]
    text = f"g (float[{batch},16] x) => (float[{batch},16] y) {body}  y = MatMul(a, v) }}"
    model = parse(text, opset, 9, w=(16, width), v=(width, 16))
    result = convert(model, target=target)
    assert [node.inputs[0].dtype.bitwidth for node in nodes_of(result, "FastGelu", "Gelu", "Tanh")] == [bits]
    assert worst_error(model, result.model) < 5e-3


def after_loading(model, folder):
    """The ops that the CUDA provider has once it has made its own fusions."""
    result = convert(model)
    result.save(path := folder / "model.onnx")
    assert not in_fp32(result) and worst_error(model, result.model) < 5e-3
    return dry_run(path)[0]["ops"]


@pytest.mark.dry_run
@pytest.mark.parametrize(("width", "is_fused"), [(33, False), (32, True)])
def test_the_runtime_fuses_a_gelu_of_short_constants_only_on_an_even_number_of_entries(width, is_fused, tmp_path):
    text = """g (float[B,16] x) => (float[B,16] y) <float half = {0.5}, float one = {1}, float c = {0.0447}, float s = {0.798}>
        { h = MatMul(x, w)  p = Mul(h, c)  q = Mul(p, h)  i = Add(q, one)  k = Mul(h, s)  j = Mul(k, i)  t = Tanh(j)
        u = Add(t, one)  d = Mul(h, half)  a = Mul(d, u)  y = MatMul(a, v) }"""
    assert ("com.microsoft.FastGelu" in after_loading(parse(text, w=(16, width), v=(width, 16)), tmp_path)) == is_fused


@pytest.mark.dry_run
@pytest.mark.parametrize("batch", ["B", "2"])
@pytest.mark.parametrize(("first", "last", "is_joined"), [(255, 1024, False), (1 / 300, 100, False), (4, 8, True)])
def test_the_runtime_joins_a_products_factors_only_where_fp16_holds_that(first, last, is_joined, batch, tmp_path):
    text = f"""g (float[{batch},16,64] x) => (float[{batch},16,16] y) {{ h = MatMul(x, w)  r = Relu(h)  a = Div(r, first)
        t = Transpose<perm=[0,2,1]>(a)  m = MatMul(a, t)  y = Div(m, last) }}"""
    model = parse(text, w=normal(64, 64) * np.float32(first / 8), first=np.float32(first), last=np.float32(last))
    assert after_loading(model, tmp_path).get("Div", 0) == (0 if is_joined else 2)


@pytest.mark.dry_run
@pytest.mark.parametrize(
    "scaling",
    ["a = Div(r, n)", "f = Clip(small, zero)  a = Mul(r, f)", "d = Div(r, n)  a = Add(d, tiny)"],
    ids=["transposed twice", "a computed factor", "a sum that rounds to nothing"],
)
def test_a_products_factors_stay_apart_in_any_spelling(scaling, tmp_path):
    text = f"""g (float[16,2,64] x) => (float[2,16,16] y) <float n = {{1e4}}, float small = {{1e-4}}, float zero = {{0}},
        float tiny = {{1e-8}}> {{ h = MatMul(x, w)  r = Relu(h)  {scaling}
        q = Transpose<perm=[1,0,2]>(a)  k = Transpose<perm=[1,2,0]>(a)  y = MatMul(q, k) }}"""
    assert not after_loading(parse(text, w=normal(64, 64) * 200), tmp_path).keys().isdisjoint(("Div", "Mul"))


@pytest.mark.dry_run
@pytest.mark.parametrize(
    ("gain", "factor", "step", "is_folded"),
    [
        (1e-3, 1e-4, "Identity", False),
        (1e-3, 1e-4, "Relu", False),
        (30, 2e3, "Identity", False),
        (1, 0.5, "Identity", True),
    ],
)
def test_the_runtime_folds_a_factor_into_a_convolution_only_if_it_fits(gain, factor, step, is_folded, tmp_path):
    text = f"""g (float[B,8,8,8] x) => (float[B,8,8,8] y) {{ p = Conv(x, first)  r = Relu(p)  c = Conv(r, w)  f = {step}(factor)
        a = Transpose<perm=[0,2,3,1]>(c)  u = Mul(a, f)  m = Transpose<perm=[0,3,1,2]>(u)  t = Relu(m)  y = Conv(t, v) }}"""
    kernel = normal(8, 8, 1, 1) / 3
    model = parse(text, first=kernel / gain, w=kernel * gain * 3, factor=np.full(8, factor, np.float32), v=kernel)
    assert ("Mul" not in after_loading(model, tmp_path)) == is_folded


@pytest.mark.dry_run
@pytest.mark.parametrize("shape", [(), (64,)], ids=["by tensor", "by column"])
@pytest.mark.parametrize(("zero", "is_fused"), [(np.uint8(117), False), (np.int8(5), False), (np.int8(0), True)])
def test_quantised_weights_reach_the_kernel_that_rounds_their_offset_only_if_it_is_exact(
    zero, is_fused, shape, tmp_path
):
    text = (
        """g (float[B,768] x) => (float[B,64] y) { d = DequantizeLinear<axis=1>(q, scale, zero)  y = MatMul(x, d) }"""
    )
    numbers = np.random.default_rng(0).integers(0, 127, (768, 64)).astype(zero.dtype)
    model = parse(text, 21, 10, q=numbers, scale=np.full(shape, 3e-4, np.float32), zero=np.full(shape, zero))
    assert ("com.microsoft.MatMulNBits" in after_loading(model, tmp_path)) == is_fused


def test_a_fed_mask_swallows_scores_that_come_from_a_layer_in_fp32_too():
    """The runtime makes one kernel of the Add and the Softmax, which holds their sum in fp32."""
    text = """g (float[B,16,64] x, float[B,16] mask) => (float[B,1,64] y) { h = MatMul(x, w)  t = Tanh(h)
        s = MatMul(t, query)  u = Squeeze(s, last)  z = Add(u, mask)  p = Softmax(z)  e = Unsqueeze(p, one)  y = MatMul(e, h) }"""
    model = parse(text, w=(64, 64), query=normal(64, 1) / 3, one=np.array([1]), last=np.array([2]))
    feed = {"x": normal(2, 16, 64), "mask": np.float32(np.arange(16) >= [[9], [0]]) * np.float32(-1e9)}
    result = convert(model).model
    # The CPU provider computes all of it in fp32.
    assert relative_error(run_plain(result, feed)["y"], run_plain(model, feed)["y"]) < 5e-3
    assert worst_error(model, result, feed) < 5e-3


@pytest.mark.parametrize("step", ["Identity(z)", "Div(z, two)"])
def test_a_fed_bias_on_logits_keeps_its_digits(step):
    text = f"""g (float[B,64] x, float[B,8] bias) => (float[B,8] y) <float two = {{2}}> {{
        h = MatMul(x, w)  r = Relu(h)  s = MatMul(r, v)  z = Add(s, bias)  t = {step}  y = Softmax(t) }}"""
    model, feed = parse(text, w=(64, 64), v=(64, 8)), {"x": normal(4, 64), "bias": normal(4, 8)}
    feed["bias"] += np.float32([[0], [300], [1000], [-1e4]])
    result = convert(model, check=True)
    assert precisions(result)["s"] == "fp16" and worst_error(model, result.model, feed) < 5e-3


def test_a_product_of_two_vectors_takes_a_barrier():
    text = "g (float[256] x) => (float y) { h = MatMul(x, w)  r = Relu(h)  q = MatMul(r, h)  y = Mul(q, small) }"
    model = parse(text, w=(256, 256), small=np.float32(1e-5))
    assert worst_error(model, convert(model).model) < 5e-3
