"""Rotary embeddings, residual norms, activations and padded matrices."""

import numpy as np
import onnx
import pytest

from amp_convert import convert_model, verify_model
from graphs import assert_same, attributes, fused, ints, reasons
from helpers import convert, dry_run, op_counts, parse, run_emulated, run_plain, worst_error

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


SIBLINGS = """a0 = MatMul(h, wa)  a = Add(a0, ba)  b = MatMul(h, wb)  c0 = MatMul(h, wc)  c = Add(bc, c0)
    joined = Concat<axis=-1>(c, b)  y = Mul(a, joined)"""
SHIFT, SCALE = np.linspace(-0.3, 0.2, 32, dtype=f32), np.linspace(0.5, 1.5, 32, dtype=f32)
NORMED = "h = LayerNormalization(x, scale, shift)"


def layers(body, outputs="", **changed):
    weights = {"wa": (32, 32), "wb": (32, 8), "wc": (32, 24), "ba": (32,), "bc": (24,), "scale": SCALE, "shift": SHIFT}
    text = f"g(float[B,S,32] raw) => (float[B,S,32] y {outputs}) {{ x = MatMul(raw, first)  {body} }}"
    return parse(text, first=(32, 32), grid=ints(0, -1, 32), **weights | changed)


def test_three_layers_on_one_tensor_are_one_product_with_one_bias():
    result, _ = fused(model := layers(f"h = Tanh(x)  {SIBLINGS}"))
    assert [op_counts(result)[each] for each in ("MatMul", "Add", "Split")] == [2, 1, 1]
    assert_same(result, model)


def test_both_biases_of_a_parallel_residual_go_into_the_norm():
    body = """t = Tanh(x)  a0 = MatMul(t, wa)  a = Add(a0, ba)  r = Relu(x)  b0 = MatMul(r, wb)  b = Add(bc, b0)
        both = Add(a, b)  sum = Add(both, x)  y = LayerNormalization(sum, scale, shift)"""
    result, _ = fused(model := layers(body, wb=(32, 32), bc=(32,)))
    assert (op_counts(result)["SkipLayerNormalization"], op_counts(result)["Add"]) == (1, 1)
    assert_same(result, model)


LAYER = "p = MatMul(h, wa)  y = Add(p, ba)"
AFTER_NORM = {
    "one layer": f"{NORMED}  {LAYER}",
    "siblings": f"{NORMED}  {SIBLINGS}",
    "no shift": f"h = LayerNormalization(x, scale)  {LAYER}",
    "a residual before": f"t = Tanh(x)  sum = Add(x, t)  h = LayerNormalization(sum, scale, shift)  {LAYER}",
    "moved rows": """n = LayerNormalization(x, scale, shift)  h = Transpose<perm=[1,0,2]>(n)  p = MatMul(h, wa)
        z = Add(p, ba)  y = Transpose<perm=[1,0,2]>(z)""",
    "a residual and a norm behind": f"""{NORMED}  p = MatMul(h, wa)  z = Add(p, ba)  t = Tanh(z)  sum = Add(h, t)
        y = LayerNormalization(sum, scale, shift)""",
}


@pytest.mark.parametrize("form", AFTER_NORM)
def test_a_layer_behind_a_layer_norm_has_its_bias_in_its_matrix(form):
    result, _ = fused(model := layers(AFTER_NORM[form]))
    assert not op_counts(result)["Add"]
    assert_same(result, model)
    low = convert(model).model
    assert not op_counts(low)["Add"] and worst_error(model, low) < 1.5e-3
    # The check compares tensors by name, and this one now holds other numbers.
    assert "h" not in {name for node in low.graph.node for name in node.output}


@pytest.mark.parametrize(
    "model",
    [
        layers(f"{NORMED}  {LAYER}", ", float[B,S,32] h"),
        layers(f"{NORMED}  p = MatMul(h, wa)  z = Add(p, ba)  y = Mul(z, h)"),
        layers(AFTER_NORM["a residual and a norm behind"], ", float[B,S,32] sum"),
        layers(f"h = LayerNormalization<axis=1>(x, scale, shift)  {LAYER}"),
        layers(f"n = LayerNormalization(x, scale, shift)  r = Relu(n)  h = Reshape(r, grid)  {LAYER}"),
        layers(f"{NORMED}  {LAYER}", scale=SCALE * (SHIFT < 0)),
        layers(f"{NORMED}  {LAYER}", shift=SHIFT * 100),
        layers(f"{NORMED}  {LAYER}", ba=np.full(32, 50, f32)),
        layers(f"{NORMED}  {LAYER}  count = Size(p)", ", int64 count"),
    ],
    ids=["output", "gate", "sum", "two axes", "activation", "scale of 0", "large shift", "large bias", "size"],
)
def test_the_bias_stays_where_the_change_would_show(model):
    result, _ = fused(model)
    assert op_counts(result)["Add"] == 1
    assert_same(result, model)


def test_nor_does_it_go_where_the_matrix_would_overflow():
    scale, bias = np.where(np.arange(32), f32(100), f32(0.001)), np.where(np.arange(32), f32(0), f32(800))
    model = layers(f"{NORMED}  {LAYER}", scale=scale, ba=bias, shift=np.zeros(32, f32))
    assert worst_error(model, convert(model).model) < 2e-3


@pytest.mark.dry_run
def test_the_runtime_gates_in_one_kernel_where_it_cannot_infer_the_sizes(tmp_path):
    gated = """h = Concat<axis=1>(x, x)  a = MatMul(h, wa)  s = Sigmoid(a)  silu = Mul(a, s)  b = MatMul(h, wb)
        z = Mul(silu, b)  y = MatMul(z, wc)"""
    model = layers(gated, wb=(32, 32), wc=(32, 32))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "T"
    convert(model).save(tmp_path / "gated.onnx")
    (found,) = dry_run(tmp_path / "gated.onnx")
    assert found["ops"]["com.microsoft.SwiGLU"] == 1


def language_model(offset, is_tied, tokens=1000):
    """All its tokens' vectors share `offset`, which the norm's shift meets."""
    rng = np.random.default_rng(0)
    table = rng.standard_normal((tokens, 32), f32) / 2 + f32(offset)
    head = "head = Transpose<perm=[1,0]>(table)" if is_tied else ""
    text = f"""g (int64[B,S] ids) => (float[B,S,{tokens}] logits) {{ e = Gather(table, ids)  n = LayerNormalization(e, scale)
        x = MatMul(n, first)  h = LayerNormalization(x, scale, shift)  {head}  logits = MatMul(h, head) }}"""
    weights = {} if is_tied else {"head": table.T.copy()}
    return parse(text, table=table, first=(32, 32), scale=np.ones(32, f32), shift=np.full(32, 4, f32), **weights)


@pytest.mark.parametrize(("is_tied", "tokens"), [(False, 1000), (True, 1000), (False, 65)])
def test_logits_around_a_thousand_keep_their_differences(is_tied, tokens):
    result = convert(model := language_model(8, is_tied, tokens), check=True)
    ids = {"ids": np.arange(64).reshape(2, 32)}
    expected, actual = run_plain(model, ids)["logits"], run_emulated(result.model, ids)["logits"]
    assert result.plan.low_heavy_ops == 2 and expected.mean() > 1000
    assert (actual - expected).std(-1).max() < 0.08  # Rounding them would give 0.14 or more.


@pytest.mark.parametrize("tokens", [65, 1000])
def test_the_check_sees_the_differences_that_a_blanket_conversion_loses(tokens):
    model = language_model(8, is_tied=False, tokens=tokens)
    verdict = verify_model(model, convert(model, lists_only=True).model)
    assert verdict.status == "failed" and verdict.error < 0.1


def test_so_it_does_where_only_some_tokens_are_asked_for():
    model = language_model(20, is_tied=False)
    model.graph.node[-1].output[0] = "all"
    model.graph.node.append(onnx.helper.make_node("Gather", ["all", "wanted"], ["logits"], axis=2))
    model.graph.input.append(onnx.helper.make_tensor_value_info("wanted", onnx.TensorProto.INT64, ["V"]))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_param = "V"
    data = {"ids": np.arange(64).reshape(2, 32), "wanted": np.arange(0, 1000, 3)}
    assert verify_model(model, convert(model, lists_only=True).model, data=data).status == "failed"


def test_a_tight_tolerance_does_not_tighten_the_bound_on_probabilities():
    model = language_model(1, is_tied=False)  # Its logits are near 128, which rounds its probabilities by 2%.
    assert verify_model(model, convert(model).model, tolerance=1e-3).status == "passed"


@pytest.mark.parametrize("end", ["y = LogSoftmax(z)", "y = Div(z, heat)"])
def test_the_large_logits_of_a_gemm_keep_their_differences(end):
    text = f"""g (float[B,32] x) => (float[B,1000] y) {{ t = MatMul(x, first)  h = LayerNormalization(t, scale, shift)
        z = Gemm<transB=1>(h, head, bias)  {end} }}"""
    head = np.random.default_rng(0).standard_normal((1000, 32), f32) / 2 + 8
    model = parse(text, first=(32, 32), scale=SCALE, shift=SHIFT + 4, head=head, bias=(1000,), heat=f32(0.9))
    x = {"x": np.random.default_rng(1).standard_normal((64, 32), f32)}
    assert (run_emulated(convert(model).model, x)["y"] - run_plain(model, x)["y"]).std(-1).max() < 0.08


def test_integers_from_a_wide_layer_are_no_logits():
    text = (
        "g (int64[B,S] ids) => (int32[B,S,1000] y) { e = Gather(table, ids)  z = MatMul(e, head)  y = Cast<to=6>(z) }"
    )
    assert "y" in convert(parse(text, table=(50, 32), head=(32, 1000)), check=True, force=True).check.errors


def test_small_logits_are_left_as_they_are():
    assert not op_counts(convert(language_model(0.1, is_tied=False)).model)["ReduceSum"]
