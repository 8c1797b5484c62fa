"""The fused ops of an optimised model, written in plain ops for TensorRT."""

import numpy as np
import onnx
import pytest

from amp_convert import convert_model
from helpers import convert, op_counts, parse, relative_error, run_plain, standard_feed, worst_error

X, Y = "float[B,S,16] x", "float[B,S,16] y"
W = dict(w=(16, 48), b=(48,), g=(16,), c=(16,), d=(16,), m=(16, 16))
QKV = "q = MatMul(x, m) k = Relu(x) v = Neg(x)"
PAST = "float[B,2,3,8] pk, float[B,2,3,8] pv"
PRESENT = "float[B,2,T,8] nk, float[B,2,T,8] nv"
TABLES = dict(words=(9, 16), places=(8, 16), kinds=(2, 16))
ms = "com.microsoft"

# Inputs, outputs, nodes, and more weights.
FORMS = {
    "Gelu": (X, Y, f"y = {ms}.Gelu(x)", {}),
    "BiasGelu": (X, Y, f"y = {ms}.BiasGelu(x, c)", {}),
    "FastGelu": (X, Y, f"h = {ms}.FastGelu(x, c) y = {ms}.FastGelu(h)", {}),
    "QuickGelu": (X, Y, f"h = {ms}.QuickGelu(x) y = {ms}.QuickGelu<alpha=1.0>(h)", {}),
    "Skip norm": (X, f"{Y}, float[B,S,16] s", f'k = Relu(x) y, "", "", s = {ms}.SkipLayerNormalization<epsilon=0.1>(x, k, g, c, d)', {}),
    "Skip norm, bare": (X, Y, f"k = Relu(x) y = {ms}.SkipLayerNormalization(x, k, g)", {}),
    "Skip RMS norm": (X, f"{Y}, float[B,S,16] s", f'k = Relu(x) y, "", "", s = {ms}.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, k, g, d)', {}),
    "RMS norm": (X, Y, "y = SimplifiedLayerNormalization<axis=2, epsilon=0.1>(x, g)", {}),
    "embeddings": ("int32[B,S] ids, int32[B,S] mask", f"{Y}, int32[B] n, float[B,S,16] s", f"y, n, s = {ms}.EmbedLayerNormalization(ids, mask, words, places, kinds, g, c, mask)", TABLES),
    "embeddings with positions": ("int32[B,S] ids, int32[B,S] mask", Y, f'y, n = {ms}.EmbedLayerNormalization(ids, "", words, places, "", g, c, "", mask)', TABLES),
    "FusedMatMul": (X, "float[B,S,S] y", f"h = {ms}.FusedMatMul<transB=1>(x, m) y = {ms}.FusedMatMul<transB=1, alpha=0.3>(h, x)", {}),
    "FusedMatMul, batch moved": (X, "float[S,16,16] y", f"y = {ms}.FusedMatMul<transBatchA=1, transBatchB=1, transA=1>(x, x)", {}),
    "FusedGemm": ("float[B,16] x", "float[B,16] y", f'y = {ms}.FusedGemm<transB=1, alpha=0.5, activation="LeakyRelu", activation_alpha=0.2>(x, m, c)', {}),
    "FusedConv": ("float[B,16,6,6] x", "float[B,16,6,6] y", f'y = {ms}.FusedConv<pads=[1,1,1,1], activation="Clip", activation_params=[0.0,6.0]>(x, f, c, x)', dict(f=(16, 16, 3, 3))),
    "Attention": (X, Y, f"y = {ms}.Attention<num_heads=2>(x, w, b)", {}),
    "Attention, lengths": (f"{X}, int32[B] lengths", Y, f"y = {ms}.Attention<num_heads=2, scale=0.7>(x, w, b, lengths)", {}),
    "Attention, ends and starts": (f"{X}, int32[10] bounds", Y, f"y = {ms}.Attention<num_heads=2>(x, w, b, bounds)", {}),
    "Attention, key mask": (f"{X}, int32[B,S] mask", Y, f"y = {ms}.Attention<num_heads=2, mask_filter_value=-2.0>(x, w, b, mask)", {}),
    "Attention, square mask and bias": (f"{X}, int32[B,S,S] square, float[B,2,S,S] bias", Y, f'y = {ms}.Attention<num_heads=2>(x, w, b, square, "", bias)', {}),
    "Attention, causal and padded": (f"{X}, int32[B,S] mask", Y, f"y = {ms}.Attention<num_heads=2, unidirectional=1, mask_filter_value=-9.0>(x, w, b, mask)", {}),
    "Attention, past": (f"{X}, float[2,B,2,3,8] past", f"{Y}, float[2,B,2,T,8] present", f'y, present = {ms}.Attention<num_heads=2, unidirectional=1>(x, w, b, "", past)', {}),
    "Attention, wider V": (X, "float[B,S,32] y", f"y = {ms}.Attention<num_heads=2, qkv_hidden_sizes=[8,8,32]>(x, w, b)", {}),
    "MultiHeadAttention": (f"{X}, int32[B,S] mask, float[1,2,S,S] bias", Y, f"{QKV} y = {ms}.MultiHeadAttention<num_heads=2>(q, k, v, b, mask, bias)", {}),
    "MultiHeadAttention, cross": (f"{X}, {PAST}", Y, f"y = {ms}.MultiHeadAttention<num_heads=2>(x, pk, pv, b)", {}),
    "MultiHeadAttention, past": (f"{X}, {PAST}", f"{Y}, {PRESENT}", f'{QKV} y, nk, nv = {ms}.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, b, "", "", pk, pv)', {}),
    "rotary": (f"{X}, int64[B,S] ids", Y, f"y = {ms}.RotaryEmbedding(x, ids, cos, sin)", dict(cos=(9, 4), sin=(9, 4))),
    "rotary, interleaved in part": (X, Y, f"y = {ms}.RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=4>(x, first, cos, sin)", dict(cos=(9, 2), sin=(9, 2), first=np.array([2]))),
    "rotary, by head": ("float[B,2,S,8] x, int64[B,S] ids", "float[B,2,S,8] y", f"y = {ms}.RotaryEmbedding(x, ids, cos, sin)", dict(cos=(9, 4), sin=(9, 4))),
}  # fmt: skip
HEADS = "q_num_heads=2, kv_num_heads=2"
STANDARD = {
    "causal": (X, Y, f"{QKV} y = Attention<{HEADS}, is_causal=1>(q, k, v)", {}),
    "bool mask with an empty row": (f"{X}, bool[B,1,S,S] keeps", Y, f"{QKV} y = Attention<{HEADS}, is_causal=1>(q, k, v, keeps)", {}),
    "present, with no past": ("float[B,2,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v", f"float[B,2,S,8] y, {PRESENT}", "y, nk, nv = Attention(q, k, v)", {}),
    "float mask": (f"{X}, float[S,S] bias", Y, f"{QKV} y = Attention<{HEADS}, scale=0.2>(q, k, v, bias)", {}),
    "grouped, with a past": (f"float[B,4,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v, {PAST}", f"float[B,4,S,8] y, {PRESENT}", 'y, nk, nv = Attention<is_causal=1>(q, k, v, "", pk, pv)', {}),
    "mask over a past": (f"{X}, float[S,8] bias, {PAST}", f"{Y}, {PRESENT}", f"{QKV} y, nk, nv = Attention<{HEADS}>(q, k, v, bias, pk, pv)", {}),
}  # fmt: skip
CASES = [*((name, opset) for name in FORMS for opset in (12, 18)), *((name, opset) for name in STANDARD for opset in (23, 24))]  # fmt: skip


def model_of(inputs, outputs, nodes, weights, opset=17):
    weights = {name: each for name, each in (W | weights).items() if f" {name}" in nodes.replace("(", " ")}
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", opset, 8 if opset < 23 else 11, **weights)


def feed_of(model):
    """Five rows of five tokens, padded on either side."""
    feed, rng = standard_feed(model, dynamic=5), np.random.default_rng(2)
    mask = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [1, 0, 0, 0, 0], [1, 1, 1, 1, 0]])
    given = dict(mask=mask, lengths=mask.sum(1), ids=rng.integers(0, 8, (5, 5)), square=mask[:, None] * mask[:, :, None] | np.eye(5, dtype=int))  # fmt: skip
    given["bounds"] = np.array([5, 2, 5, 4, 3, 0, 1, 2, 3, 0])
    given["keeps"] = np.broadcast_to(mask[:, None, None], (5, 1, 5, 5))
    return {name: given.get(name, each).astype(each.dtype) for name, each in feed.items()}


def is_plain(model):
    return not any(node.domain for node in model.graph.node) and op_counts(model).keys().isdisjoint(("Attention", "SimplifiedLayerNormalization"))  # fmt: skip


@pytest.mark.parametrize(("name", "opset"), CASES)
def test_it_is_exact_in_fp32_and_close_in_fp16(name, opset):
    model = model_of(*(FORMS | STANDARD)[name], opset)
    feed, wide = feed_of(model), convert_model(model, target="tensorrt", exclude="*", check=False).model
    onnx.checker.check_model(wide, full_check=True)
    assert is_plain(wide) and [each.domain for each in wide.opset_import] == [""]
    actual = run_plain(wide, feed)
    for output, expected in run_plain(model, feed).items():
        assert relative_error(actual[output], expected) < 1e-5, output
    assert worst_error(model, convert_model(model, target="tensorrt", check=False).model, feed) < 1e-2


@pytest.mark.tensorrt
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", FORMS | STANDARD)
def test_it_builds(name, dtype):
    model = model_of(*(FORMS | STANDARD)[name], 24 if name in STANDARD else 17)
    summary = convert_model(model, target="tensorrt", dtype=dtype, data=feed_of(model)).summary()
    assert (summary["engine"]["status"], summary["check"]["status"]) == ("built", "passed"), summary["engine"]["why"]
    assert summary["heavy_ops"]["low"] == summary["heavy_ops"]["total"], summary["notices"]


def test_ops_with_no_cpu_kernel_equal_their_definitions():
    fused = f"s = {ms}.BiasAdd(x, c, x) y = {ms}.BiasSplitGelu(s, d)"
    plain = "h = Sum(x, c, x, d) l, r = Split<axis=2, num_outputs=2>(h) a = Gelu(r) y = Mul(l, a)"
    model, reference = (model_of(X, "float[B,S,8] y", nodes, {}, 20) for nodes in (fused, plain))
    feed = feed_of(model)
    actual = run_plain(convert(model, target="tensorrt", exclude="*").model, feed)
    assert relative_error(actual["y"], run_plain(reference, feed)["y"]) < 1e-5


@pytest.mark.parametrize(
    ("inputs", "outputs", "nodes", "why"),
    [
        (X, Y, f"y = {ms}.Attention<num_heads=2, do_rotary=1>(x, w, b)", "it has do_rotary"),
        (f"{X}, {PAST}", Y, f"y = {ms}.MultiHeadAttention<num_heads=2, unidirectional=1>(x, pk, pv)", "other keys"),
        (X, f"{Y}, float[B,S,1] mean", f"y, mean = {ms}.SkipLayerNormalization(x, x, g)", "'mean' is read"),
    ],
)
def test_a_form_with_no_exact_spelling_stays_whole_and_is_named(inputs, outputs, nodes, why):
    model = model_of(inputs, outputs, nodes, {})
    result = convert(model, target="tensorrt")
    assert op_counts(result.model) == op_counts(model)
    assert why in str(result) and f"TensorRT has no {ms}.{model.graph.node[0].op_type}" in str(result)


def test_a_row_of_the_lowest_float_is_masked_as_onnx_runtime_has_it():
    model = model_of(*STANDARD["float mask"], 23)
    (feed := feed_of(model))["bias"][1] = np.finfo(np.float32).min
    assert worst_error(model, convert_model(model, target="tensorrt", check=False).model, feed) < 1e-2


@pytest.mark.parametrize("call", ["unidirectional=1>(x, w, b, mask)", "scale=0.5>(x, w, b, lengths)"])
def test_a_row_with_no_key_keeps_its_scores_under_a_mild_fill(call):
    model = model_of(f"{X}, int32[B,S] mask, int32[B] lengths", Y, f"y = {ms}.Attention<num_heads=2, {call}", {})
    (feed := feed_of(model))["lengths"][0] = 0
    assert worst_error(model, convert_model(model, target="tensorrt", check=False).model, feed) < 3e-3


@pytest.mark.parametrize("target", ["cuda", "tensorrt"])
def test_the_opset_rises_past_the_runtimes_own_norms(target):
    model = model_of(
        X, Y, "h = MatMul(x, m) n = LayerNormalization(h, g, c) y = SimplifiedLayerNormalization(n, g)", {}, 14
    )
    result = convert_model(model, target=target, opset=20)
    assert (result.check.status, result.model.opset_import[0].version) == ("passed", 20)


def test_other_targets_keep_the_fused_ops():
    assert "BiasGelu" in op_counts(convert(model_of(*FORMS["BiasGelu"])).model)
