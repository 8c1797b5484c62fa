"""Rotary embeddings, residual norms, activations and padded matrices."""

import numpy as np
import pytest

from amp_convert import convert_model
from graphs import assert_same, attributes, fused, ints, reasons
from helpers import op_counts, parse

f32 = np.float32


def rotary(tables, *, positions="at = Identity(each)", turned="high", opset=17):
    return parse(
        f"""g(float[B,S,4,8] heads) => (float[B,S,4,8] y) {{
            head = Gather<axis=2>(heads, first)  each = Gather<axis=2>(head, one)  {positions}
            x = Transpose<perm=[0,2,1,3]>(heads)  half = Mul(at, rates)  {tables}
            lifted = Unsqueeze(angles, one)  cos = Cos(lifted)  sin = Sin(lifted)
            low, high = Split<axis=3>(x, halves)  minus = Neg({turned})  r = Concat<axis=-1>(minus, low)
            a = Mul(cos, x)  b = Mul(r, sin)  z = Add(b, a)  y = Transpose<perm=[0,2,1,3]>(z) }}""",
        opset,
        10,
        rates=(4,),
        first=np.int64(0),
        zero=ints(0),
        one=ints(1),
        halves=ints(4, 4),
    )


@pytest.mark.parametrize("positions", ["at = Identity(each)", "at = Gather(each, zero)"])
@pytest.mark.parametrize(("to", "opset"), [("cuda", 17), ("onnx", 23)])
def test_rotary_embedding(positions, to, opset):
    model = rotary("angles = Concat<axis=-1>(half, half)", positions=positions, opset=opset)
    result, _ = fused(model, to)
    assert op_counts(result)["RotaryEmbedding"] == 1 and not op_counts(result)["Neg"]
    assert_same(result, model)


def test_pairs_that_turn_by_different_angles_are_no_rotation():
    result, fusions = fused(rotary("other = Abs(half)  angles = Concat<axis=-1>(half, other)"))
    assert not op_counts(result)["RotaryEmbedding"] and "same angle" in reasons(fusions)


def test_the_wrong_half_is_no_rotation():
    assert fused(rotary("angles = Concat<axis=-1>(half, half)", turned="low"))[1] == []


def residual(norm, *, shape="B,S,16", skip="Neg(x)", outputs="", opset=17):
    return parse(
        f"""g(float[{shape}] x) => (float[{shape}] y {outputs}) {{
            skip = {skip}  h = MatMul(x, w)  biased = Add(bias, h)  sum = Add(skip, biased)  {norm} }}""",
        opset,
        10,
        w=(16, 16),
        bias=(16,),
        scale=(16,),
        shift=(16,),
    )


LAYER_NORM = "y = LayerNormalization<epsilon=0.1>(sum, scale, shift)"


@pytest.mark.parametrize(
    ("model", "op"),
    [
        (residual(LAYER_NORM), "SkipLayerNormalization"),
        (residual("y = LayerNormalization(sum, scale)"), "SkipLayerNormalization"),
        (residual(LAYER_NORM, outputs=", float[B,S,16] sum"), "SkipLayerNormalization"),
        (residual(LAYER_NORM, skip="ReduceMax<axes=[0], keepdims=0>(x)"), "SkipLayerNormalization"),
        (residual(LAYER_NORM, shape="B,S,T,16", outputs=", float[B,S,T,16] sum"), "SkipLayerNormalization"),
        (residual("y = RMSNormalization<epsilon=0.1>(sum, scale)", opset=23), "SkipSimplifiedLayerNormalization"),
    ],
)
def test_residual_bias_and_norm(model, op):
    result, _ = fused(model)
    assert op_counts(result)[op] == 1 and not op_counts(result)["Add"]
    assert_same(result, model)


def test_a_sum_that_is_read_before_the_norm():
    model = residual("early = Relu(sum)  n = LayerNormalization(sum, scale, shift)  y = Mul(n, early)")
    result, _ = fused(model)
    assert op_counts(result)["SkipLayerNormalization"] == 1
    assert_same(result, model)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (residual(LAYER_NORM, skip="ReduceMax<axes=[1]>(x)"), "one shape"),
        (residual("y = LayerNormalization<axis=1>(sum, scale)", shape="B,1,16"), "last axis"),
        (residual("y, mean = LayerNormalization(sum, scale)", outputs=", float[B,S,1] mean"), "statistics"),
    ],
)
def test_a_norm_that_the_kernel_cannot_do_is_left_alone(model, why):
    result, fusions = fused(model)
    assert op_counts(result)["LayerNormalization"] == 1 and why in reasons(fusions)


@pytest.mark.parametrize("options", [{"exclude": ["residual"]}, {"target": "migraphx"}])
def test_a_residual_that_needs_fp32_stays_apart(options):
    model = residual(LAYER_NORM)
    model.graph.node[3].name, model.graph.node[3].input[0] = "residual", "h"
    assert op_counts(convert_model(model, check=False).model)["SkipLayerNormalization"] == 1
    assert not op_counts(convert_model(model, check=False, **options).model)["SkipLayerNormalization"]


def activation(nodes, outputs=""):
    text = f"g(float[B,S,16] x) => (float[B,S,16] y {outputs}) {{ h = Add(x, bias)  {nodes} }}"
    return parse(text, 20, 10, bias=(16,), alpha=f32(1.702))


@pytest.mark.parametrize(
    ("nodes", "ops"),
    [
        ("y = Gelu(h)", {"BiasGelu"}),
        ('y = Gelu<approximate="tanh">(h)', {"FastGelu"}),
        ("s = Sigmoid(h)  g = Mul(s, h)  y = Mul(g, x)", {"Add", "QuickGelu", "Mul"}),
        ("a = Mul(alpha, h)  s = Sigmoid(a)  y = Mul(h, s)", {"Add", "QuickGelu"}),
        ("s = Sigmoid(h)  y = Mul(s, x)", {"Add", "Sigmoid", "Mul"}),
    ],
)
def test_activations(nodes, ops):
    model = activation(nodes)
    result, _ = fused(model)
    assert set(op_counts(result)) == ops
    assert_same(result, model)


def test_a_bias_that_is_read_twice_stays_apart():
    result, fusions = fused(activation("y = Gelu(h)", ", float[B,S,16] h"))
    assert set(op_counts(result)) == {"Add", "Gelu"} and "read elsewhere" in reasons(fusions)


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_flattened_gemm_gives_its_bias_to_the_next_op(transposed):
    model = parse(
        f"""g(float[B,S,16] x) => (float[B,S,8] y) {{
            rows = Reshape(x, flat)  h = Gemm<transB={transposed}>(rows, w, bias)
            lead = Shape<end=2>(x)  shape = Concat<axis=0>(lead, width)  back = Reshape(h, shape)  y = Gelu(back) }}""",
        20,
        10,
        w=(8, 16) if transposed else (16, 8),
        bias=(8,),
        flat=ints(-1, 16),
        width=ints(8),
    )
    result, _ = fused(model)
    assert op_counts(result) == {"MatMul": 1, "BiasGelu": 1}
    assert_same(result, model)


@pytest.mark.parametrize(("shape", "width"), [((64, 16411), 16448), ((64, 16408), 16408), ((64, 101), 101)])
def test_only_a_large_misaligned_matrix_is_padded(shape, width):
    model = parse(f"g(float[B,S,64] x) => (float[B,S,{shape[1]}] y) {{ y = MatMul(x, w) }}", w=shape)
    result, _ = fused(model)
    assert [list(each.dims) for each in result.graph.initializer if len(each.dims) == 2] == [[64, width]]
    assert_same(result, model)


def test_a_tied_matrix_is_padded_and_stored_once():
    model = parse(
        "g(int64[B,S] ids) => (float[B,S,16411] y) { x = Gather(table, ids)  w = Transpose(table)  y = MatMul(x, w) }",
        table=(16411, 64),
    )
    result, fusions = fused(model)
    assert [each.kind for each in fusions] == ["padded matrix"] and attributes(result, "Concat")["axis"] == 1
    assert result.ByteSize() < 1.01 * model.ByteSize()
    assert_same(result, model)
